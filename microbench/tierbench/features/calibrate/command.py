"""Makes a device's profile: its roofs, the times of generic networks, and the cost models fitted to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, overload

from tierbench.errors import InputError
from tierbench.features.settings import OnProgress, ResultsWriter, Settings, checked
from tierbench.host.sensors import open_meter
from tierbench.measure.checkpoint import sparingly
from tierbench.measure.models import PathLike, check_sweep
from tierbench.measure.request import Request
from tierbench.measure.schedules.rounds import Progress
from tierbench.measure.worker.pool import WorkerPool
from tierbench.results import Results
from tierbench.results.costs import Kit

if TYPE_CHECKING:
    from typing_extensions import Unpack

_BACKENDS = ("native", "onnxruntime")
_BUDGET_SECONDS = 180.0
_SAVING_SHARE = 0.02  # the most of the timing budget that saving may take, since a fit needs every round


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
        from tierbench.features.calibrate.kits import make_kit

        seed = checked(settings).pop("seed", 0)
        if any((output, resume, backends, precisions, provider, budget_seconds is not None, settings)):
            raise InputError("--kit measures nothing here, so it takes only --proxy, --cases and --seed")
        return make_kit(kit, proxies, cases, seed, progress)
    if proxies or cases is not None:
        raise InputError("--proxy and --cases describe a kit; give --kit DIR")

    check_sweep(precisions, ())
    request = Request(
        backends=backends or _BACKENDS,
        provider=provider,
        budget_seconds=_BUDGET_SECONDS if budget_seconds is None else budget_seconds,
        **checked(settings),
    )
    writer, wanted = ResultsWriter(output, resume=resume), list(dict.fromkeys(precisions or ["fp32"]))
    with writer.recording("calibrate", request, wanted):
        return writer.finished or _measure_profile(request, wanted, writer, progress or (lambda _: None))


def _measure_profile(
    request: Request, precisions: Sequence[str], writer: ResultsWriter, tell: Callable[[Progress], None]
) -> Results:
    from tierbench.features.calibrate.measuring import Calibration, CostModelTarget
    from tierbench.features.calibrate.profiles import Profile

    meter = open_meter(None if request.meter is None else Path(request.meter))
    with WorkerPool(request.seed, request.timeout_seconds) as pool:
        tell(Progress("starting workers", 0))
        calibration, profile, finished = Calibration(pool, request, meter, tell), Profile(), 0
        sittings = [
            CostModelTarget(backend, name) for backend in calibration.opened_backends for name in precisions
        ]
        if (checkpoint := writer.begin(calibration.case_list)) and writer.earlier:
            calibration.restore(checkpoint, sittings)
            profile = Profile(writer.earlier.cost_models, checkpoint.course.warnings)
            finished = checkpoint.course.finished

        def save() -> None:
            if writer.paths:
                writer.save(profile.merged_with(calibration.so_far(profile.warnings)))

        for sitting in sittings[finished:]:
            save()
            runs = calibration.time_generic(sitting, sparingly(save, share=_SAVING_SHARE))
            tell(Progress(f"fitting, {sitting.label}", 0))
            results = profile.add(
                sitting, runs, calibration.results(complete=True), calibration.disturbance(runs)
            )
    return writer.save(results)
