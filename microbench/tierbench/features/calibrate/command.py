"""Makes a device's profile: its roofs, the times of generic networks, and the cost models fitted to them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, overload

from tierbench.errors import InputError
from tierbench.features.recording import ResultsWriter
from tierbench.features.settings import OnProgress, Settings, checked
from tierbench.measure.cases import open_cases
from tierbench.measure.models import PathLike, check_sweep
from tierbench.measure.request import Request
from tierbench.results import Results
from tierbench.results.costs import Kit

if TYPE_CHECKING:
    from typing_extensions import Unpack

_BACKENDS = ("native", "onnxruntime")
_BUDGET_SECONDS = 180.0


@overload
def calibrate(
    *,
    output: PathLike | None = None,
    resume: bool = False,
    backends: Sequence[str] = (),
    precisions: Sequence[str] = (),
    provider: str | None = None,
    budget_seconds: float | None = None,
    progress: OnProgress = None,
    **settings: Unpack[Settings],
) -> Results: ...


@overload
def calibrate(
    *,
    kit: PathLike,
    proxies: Sequence[PathLike] = (),
    cases: int | None = None,
    seed: int = 0,
    progress: OnProgress = None,
) -> Kit: ...


def calibrate(
    *,
    kit: PathLike | None = None,
    proxies: Sequence[PathLike] = (),
    cases: int | None = None,
    output: PathLike | None = None,
    resume: bool = False,
    backends: Sequence[str] = (),
    precisions: Sequence[str] = (),
    provider: str | None = None,
    budget_seconds: float | None = None,
    progress: OnProgress = None,
    **settings: Unpack[Settings],
) -> Results | Kit:
    """Measure a profile of this machine, from which `predict` estimates networks that never ran on it.

    The profile has a cost model for each backend, precision and thread count: by default `native` and ONNX
    Runtime, in fp32, on all threads. The budget is the wall time for each cost model, 3 minutes by default,
    including loading and checking the networks. `output` is saved as it goes, and `resume` finishes it.

    With `kit`, nothing is measured. The first `cases` networks, and any `proxies` that `synth` made, are
    written to that folder, for someone to time with their own SDK. `import_` reads what they send back.
    """
    if kit is not None:
        from tierbench.features.calibrate.kit import write_kit

        seed = checked(settings).pop("seed", 0)
        if any((output, resume, backends, precisions, provider, budget_seconds is not None, settings)):
            raise InputError("--kit measures nothing here, so it takes only --proxy, --cases and --seed")
        return write_kit(Path(kit), list(map(Path, proxies)), cases, seed, progress)
    if proxies or cases is not None:
        raise InputError("--proxy and --cases describe a kit; give --kit DIR")

    from tierbench.features.calibrate.profiles import measure_profile

    check_sweep(precisions, ())
    request = Request(
        backends=backends or _BACKENDS,
        provider=provider,
        budget_seconds=_BUDGET_SECONDS if budget_seconds is None else budget_seconds,
        **checked(settings),
    )
    writer, to_measure = ResultsWriter(output, resume=resume), list(dict.fromkeys(precisions or ["fp32"]))
    with writer.recording("calibrate", request, to_measure):
        if writer.finished:
            return writer.finished
        with open_cases(request, progress) as opened:
            return writer.save(measure_profile(opened, to_measure, writer))
