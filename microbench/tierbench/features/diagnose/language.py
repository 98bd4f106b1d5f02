"""What would shorten each phase of a language model. Bounds are compared with bounds alone."""

from collections.abc import Iterator, Sequence

from tierbench.features.diagnose.causes import BATCH_FACTOR, PrecisionTime, precision_remedies
from tierbench.features.diagnose.document import Change, DiagnosedGeneration, Remedy
from tierbench.results import Basis
from tierbench.results.predictions import Generation, Part, Phase
from tierbench.roofline.device import Device
from tierbench.roofline.language import LanguageModel, generation_of
from tierbench_kernels.precision import FORMATS

# Those that keep activations of 8 bits or more, as language models do.
_PRECISIONS = ("fp16", "bf16", "fp8", "int8", "int4-int8", "ternary-int8")


def diagnose_generation(
    model: LanguageModel, device: Device, found: Generation, other_backends: Sequence[Device] = ()
) -> DiagnosedGeneration:
    """A change that would no longer fit in memory is no remedy. `other_backends` are on the same CPUs."""
    stored, batch, context = model.architecture, found.batch, found.context
    # A checkpoint's own format may have other blocks, and another head, than the format of that name.
    as_stored = (found.precision, found.memory.weight_bytes) == (stored.precision, stored.weight_bytes)
    precision = None if as_stored else found.precision
    own_bits = (stored.storage.main if as_stored else FORMATS[found.precision]).weight_bits
    narrower = [
        name
        for name in _PRECISIONS
        if FORMATS[name].weight_bits < own_bits and (FORMATS[name].has_kernels or name in device.precisions)
    ]
    retypings = [(device, name) for name in narrower]
    retypings += [(other, name) for other in other_backends for name in (found.precision, *narrower)]
    retyped = [generation_of(model, each, name, batch, context) for each, name in retypings]
    retyped = [each for each in retyped if each.memory.fits is not False or not found.memory.fits]
    tried: list[tuple[Change, object, tuple[str | None, int, int]]] = [
        ("batch", BATCH_FACTOR * batch, (precision, BATCH_FACTOR * batch, context))
    ]
    if context > 1:
        tried.append(("context", context // 2, (precision, batch, context // 2)))
    rivals = [(change, str(to), generation_of(model, device, *case)) for change, to, case in tried]
    rivals = [
        (change, to, rival)
        for change, to, rival in rivals
        if rival.memory.fits is not False or (change != "batch" and not found.memory.fits)
    ]

    def remedies(name: str) -> list[Remedy]:
        phase: Phase = getattr(found, name)
        figure = "estimate_seconds" if phase.estimate_seconds else "bound_seconds"
        if not (seconds := getattr(phase, figure)):
            return []
        on_paper = figure == "bound_seconds" and phase.bound_basis == "datasheet"
        basis: Basis = "datasheet" if on_paper else "estimated"

        def seconds_of(rival: Generation) -> float | None:
            other: Phase = getattr(rival, name)
            return getattr(other, figure) if other.bound_seconds else None

        times = [
            # A larger batch is priced as another class of kernel, but cannot finish sooner.
            (change, to, max(theirs, seconds) / BATCH_FACTOR if change == "batch" else theirs)
            for change, to, rival in rivals
            if (theirs := seconds_of(rival))
        ]
        by_precision = [
            PrecisionTime(rival.precision, rival.backend, theirs, basis)
            for rival in retyped
            if (theirs := seconds_of(rival))
        ]
        listed = list(
            precision_remedies(PrecisionTime(found.precision, found.backend, seconds, basis), by_precision)
        )
        listed += [
            Remedy(change=change, to=to, seconds=after, speedup=seconds / after, basis=basis)
            for change, to, after in (*times, *_doubled(phase, seconds))
        ]
        return sorted(listed, key=lambda each: -each.speedup)

    return DiagnosedGeneration(
        **dict(found), prefill_remedies=remedies("prefill"), decode_remedies=remedies("decode")
    )


def _doubled(phase: Phase, seconds: float) -> Iterator[tuple[Change, str, float]]:
    """Each part's time shrinks as its bound does."""

    def saved(part: Part, compute: float, bandwidth: float) -> float:
        if not part.bound_seconds:
            return 0.0
        after = max((part.compute_seconds or 0) / compute, (part.memory_seconds or 0) / bandwidth)
        return (part.estimate_seconds or part.bound_seconds) * (1 - after / part.bound_seconds)

    if phase.bound_seconds:
        yield "bandwidth", "2x", seconds - sum(saved(part, 1, 2) for part in phase.parts)
        yield "compute", "2x", seconds - sum(saved(part, 2, 1) for part in phase.parts)
