"""Turns a language model's config.json into its two phases: prefill of a prompt, and decode of a token."""

import dataclasses
import itertools
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from tierbench.errors import InputError
from tierbench.graph import Graph
from tierbench.host.facts import free_bytes, read_host
from tierbench.measure.models import Model, ModelChoice, PathLike, check_sweep, load_models
from tierbench.measure.request import DecodePass, ProblemToTime, is_product
from tierbench.models.decoders.architecture import Architecture, half_type
from tierbench.models.spec import ModelSpec
from tierbench.results.predictions import Generation
from tierbench.roofline.device import Device
from tierbench.roofline.language import LanguageModel, Pass, generation_of
from tierbench_kernels.precision import BLOCK_PRECISIONS, FORMATS, NETWORK_PRECISIONS, PRECISIONS
from tierbench_kernels.problem import GemmProblem

# These are the default context lengths, in tokens.
PREDICT_CONTEXTS = (128, 1024, 8192)
DIAGNOSE_CONTEXTS = (1024,)
MEASURED_CONTEXTS = (128,)
_LONGEST_CONTEXT = 2**24


def language_model_configs(
    models: Sequence[ModelChoice], contexts: Sequence[int], *bindings: Mapping[str, object] | None
) -> list[ModelChoice]:
    """Returns the models that are language models' configs, and checks `contexts`.

    `bindings` are the --input, --dim and --value options. With any of them, a config counts as an ordinary
    network, and none is returned.
    """
    paths = [each[0] if isinstance(each, tuple) else each for each in models]
    found = [
        model
        for model, path in zip(models, paths, strict=True)
        if isinstance(path, str | os.PathLike) and ModelSpec.of(path).format.generates_tokens
    ]
    if contexts and not found:
        raise InputError("--context is for a language model's config.json; bind another's axes with --dim")
    if contexts and any(bindings):
        raise InputError("--context sets a language model's axes, as --dim and --input do; leave one out")
    for context in contexts:
        if not 1 <= context <= _LONGEST_CONTEXT:
            raise InputError(f"--context must be from 1 to {_LONGEST_CONTEXT:,} tokens, not {context:,}")
    return [] if any(bindings) else found


def generations(
    choices: Sequence[ModelChoice],
    devices: Sequence[Device],
    precisions: Sequence[str],
    batches: Sequence[int],
    contexts: Sequence[int],
    default_contexts: Sequence[int] = PREDICT_CONTEXTS,
) -> Iterator[tuple[LanguageModel, Device, Generation]]:
    """Predicts every combination of the lists. A choice may pair a config with its own precision."""
    pairs = [each if isinstance(each, tuple) else (each, None) for each in choices]
    check_sweep([*precisions, *(override for _, override in pairs if override)], batches, FORMATS)
    models = {os.fspath(path): _language_model(path) for path, _ in pairs}
    names = [model.name for model in models.values()]
    for path, override in dict.fromkeys((os.fspath(path), override) for path, override in pairs):
        model = models[path]
        if names.count(model.name) > 1:
            model = dataclasses.replace(model, name=path)
        retypings: Sequence[str | None] = precisions if precisions and not override else [override]
        lengths = _context_lengths(contexts, default_contexts, model.architecture.longest_context)
        cases = itertools.product(devices, dict.fromkeys(retypings), dict.fromkeys(batches or [1]), lengths)
        for device, precision, batch, context in cases:
            yield model, device, generation_of(model, device, precision, batch, context)


def phase_models(
    path: PathLike,
    precisions: Sequence[str],
    batches: Sequence[int],
    contexts: Sequence[int],
    blocks: int | None = None,
) -> Iterator[tuple[str, Model]]:
    """Yields the name of each decode and prefill phase, with a network that runs it.

    `blocks` limits the number of transformer blocks in the network.
    """
    arch = ModelSpec.of(path).format.architecture()
    # This check only fails early. The run itself skips each case that needs more memory than is free.
    if not blocks and arch.network_bytes > free_bytes(read_host()):
        raise InputError(
            f"{path}: its weights take {arch.network_bytes / 1e9:,.1f} GB in fp32, more than is free here; "
            "give --device with a profile or a catalogue name, or time its shapes with `tierbench kernels`"
        )
    for context in _context_lengths(contexts, MEASURED_CONTEXTS, arch.longest_context):
        for phase, tokens in ((f"decode at {context}", 1), (f"prefill of {context}", context)):
            dims = Pass(tokens, context, 1, "", "").dims | ({"blocks": blocks} if blocks else {})
            for model in load_models([path], None, dims, precisions, batches):
                graph = dataclasses.replace(model.graph, name=f"{model.graph.name}, {phase}")
                yield phase, dataclasses.replace(model, graph=graph)


def phase_problems(
    path: PathLike, precisions: Sequence[str], batches: Sequence[int], contexts: Sequence[int]
) -> list[ProblemToTime]:
    """Returns the GEMMs of one transformer block and of the output head, by default in the stored precision.

    For a precision in which no whole network runs, only the GEMMs with weights are returned. A GGUF format
    gets only those of decode, because its kernels are made for few rows.
    """
    arch = ModelSpec.of(path).format.architecture()
    precisions = _timed_precisions(arch, precisions, batches)
    network_precisions = [name for name in precisions if name in NETWORK_PRECISIONS]
    models = phase_models(path, network_precisions, batches, contexts, blocks=1) if network_precisions else ()
    found = [
        ProblemToTime(
            f"{phase}: {layer.name.rpartition('/')[2]}",  # a narrow table keeps a name's end
            dataclasses.replace(work.problem, epilogue=None),
            model.graph.batch,
        )
        for phase, model in models
        for layer in model.graph.layers
        for work in layer.work
        if is_product(work.problem)
    ]
    lengths = _context_lengths(contexts, MEASURED_CONTEXTS, arch.longest_context)
    for precision, batch in itertools.product(precisions, batches or [1]):
        if precision in network_precisions:
            continue
        prefills = (
            {} if precision in BLOCK_PRECISIONS else {f"prefill of {tokens}": tokens for tokens in lengths}
        )
        for phase, tokens in ({"decode": 1} | prefills).items():
            products = _weight_gemms(arch.stored_as(precision), batch, tokens)
            found += [ProblemToTime(f"{phase}: {name}", problem, batch) for name, problem, _ in products]
    return found


def decode_passes(path: PathLike, precisions: Sequence[str], batches: Sequence[int]) -> list[DecodePass]:
    """Counts the calls of each weight GEMM in one decode step, for each precision and batch size."""
    arch, passes = ModelSpec.of(path).format.architecture(), []
    for precision in _timed_precisions(arch, precisions, batches):
        model = arch.stored_as(precision)
        notes = model.notes[len(arch.notes) :]
        if (head := model.storage.head.name) != precision and not notes:
            notes = (f"its output head is {head}",)
        for batch in dict.fromkeys(batches or [1]):
            calls: Counter[GemmProblem] = Counter()
            for _, problem, count in _weight_gemms(model, batch, 1):
                calls[problem] += count
            passes.append(DecodePass(model.name, precision, batch, calls, model.weight_bytes, notes))
    return passes


def _timed_precisions(model: Architecture, given: Sequence[str], batches: Sequence[int]) -> list[str]:
    check_sweep(given, batches, PRECISIONS)
    arithmetic = model.storage.main.arithmetic
    default = arithmetic if arithmetic in NETWORK_PRECISIONS else half_type(model.dtype)
    return list(dict.fromkeys(given)) or [default]


def _weight_gemms(model: Architecture, batch: int, tokens: int) -> Iterator[tuple[str, GemmProblem, int]]:
    """Yields each weight GEMM's name, problem and calls per pass. All blocks must use the same formats."""
    for name, (k, n, _) in model.linears.items():
        stored = model.storage.exceptions.get((0, name), model.storage.main)
        yield name, GemmProblem(m=batch * tokens, n=n, k=k, precision=stored.name), model.blocks
    head = model.storage.head.name
    yield "logits", GemmProblem(m=batch, n=model.vocabulary, k=model.hidden, precision=head), 1


def _context_lengths(given: Sequence[int], defaults: Sequence[int], longest: int) -> list[int]:
    return sorted(set(given) or {min(context, longest) for context in defaults})


def _language_model(path: PathLike) -> LanguageModel:
    @cache
    def graph_of(work: Pass, blocks: int) -> Graph:
        precisions = [] if work.precision == "fp32" else [work.precision]
        return load_models([path], None, work.dims | {"blocks": blocks}, precisions, [work.batch])[0].graph

    architecture = ModelSpec.of(path).format.architecture()
    return LanguageModel(architecture.name, architecture, graph_of)
