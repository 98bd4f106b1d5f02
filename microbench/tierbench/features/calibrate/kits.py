"""Calibrates a device that has its own SDK: writes a kit, then checks and fits the timings that come back."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tierbench.errors import InputError
from tierbench.features.calibrate.kit.layout import (
    ABOUT,
    FOLDERS,
    MANIFEST,
    TIMINGS,
    inside,
    model_file,
    read_manifest,
    read_output,
    sha256_of,
)
from tierbench.features.calibrate.kit.sheets import About, Timing, read_about, read_timings
from tierbench.features.calibrate.kit.writing import write_kit
from tierbench.features.saving import JSON, open_output
from tierbench.features.settings import OnProgress
from tierbench.graph import Graph
from tierbench.graph.retyping import retype
from tierbench.measure.models import PathLike
from tierbench.measure.records.gather import version
from tierbench.measure.records.imported import imported_results
from tierbench.measure.schedules.rounds import Progress
from tierbench.models.feeds import generated_inputs
from tierbench.models.generic import family_of, kit_names
from tierbench.models.spec import ModelSpec
from tierbench.results import Record, Results, to_json
from tierbench.results.costs import CostModel, Kit, KitCase, Reported
from tierbench.results.paths import public_parts
from tierbench.results.schema import Status, imported_key
from tierbench.roofline.bound import backend_key
from tierbench.roofline.costs import Observation, fit_kit
from tierbench.runtimes.reference import Reference, fault_of
from tierbench.wording import listing
from tierbench_kernels.backend import TF32

_VARIANT = "batch"
_FEW_CASES = 100
_NAMES_SHOWN = 10
_MOST_SEED = 2**32 - 1


def make_kit(
    folder: PathLike, proxies: Sequence[PathLike], cases: int | None, seed: int, progress: OnProgress
) -> Kit:
    if not 0 <= seed <= _MOST_SEED:
        raise InputError(f"--seed must be from 0 to {_MOST_SEED}, not {seed}")
    names, tell = kit_names(seed), progress or (lambda _: None)
    if cases is not None and not 1 <= cases <= len(names):
        raise InputError(f"--cases must be from 1 to {len(names)}, not {cases}")
    paths = [Path(each) for each in proxies]
    return write_kit(
        Path(folder), names[:cases], seed, paths, version(), lambda done: tell(Progress("writing", done))
    )


def import_kit(folder: Path, output: PathLike | None, progress: OnProgress) -> Results:
    kit, timings, about = read_manifest(folder), read_timings(folder), read_about(folder)
    own = [os.path.realpath(folder / name) for name in (MANIFEST, TIMINGS, ABOUT)]
    if output is not None and os.path.realpath(output) in own:
        raise InputError(f"{output}: is part of the kit; give -o another name")
    saved, tell = open_output(output, [folder / name for name in FOLDERS], JSON), progress or (lambda _: None)
    returned = _ReturnedKit(folder, kit.seed, about, shlex.join(["tierbench", "import", os.fspath(folder)]))
    checked = []
    for number, case in enumerate(kit.cases):
        tell(Progress("checking outputs", number / len(kit.cases)))
        checked.append(returned.record(case, timings.get(case.name)))
    records = [record for record, _ in checked]
    if all(record.status == "skipped" for record in records):
        raise InputError(f"{folder / TIMINGS}: no case has a time; README.md there says how to fill it in")
    tell(Progress("fitting", 0))
    models = fitted(checked, about)
    unknown_cases = sorted(timings.keys() - {case.name for case in kit.cases})
    warnings = _warnings(records, models, about, unknown_cases)
    results = imported_results(records, warnings, seed=kit.seed, cost_models=models)
    if not any(record.status == "ok" for record in records):
        first = next(record for record in records if record.status == "failed")
        raise InputError(f"{folder}: no timed case is right; the first is {first.name}: {first.reason}")
    if saved:
        saved.write(to_json(results))
    return results


@dataclass(frozen=True)
class _ReturnedKit:
    folder: Path
    seed: int
    about: About
    command: str

    def record(self, case: KitCase, timing: Timing | None) -> tuple[Record, Graph | None]:
        """Checks one case. It is `skipped` if it has no time, and `failed`, with no time kept, if wrong."""
        used, graph = timing.precision if timing else "fp32", None
        precision = "fp32" if used == TF32 else used
        if timing is None or timing.seconds is None:
            reason: str | None = timing.note if timing and timing.note else "it has no time"
            status: Status = "skipped"
        else:
            try:
                spec = self._spec(case)
                graph = spec.graph()
                reason = self._fault(case, spec, graph, used)
            except (InputError, NotImplementedError) as error:
                reason = str(error)
            status = "failed" if reason else "ok"
        seconds = timing.seconds if timing and not reason else None
        device = self.about.device or public_parts(self.folder.resolve())[-1]
        threads = self.about.threads or 1
        batch = graph.batch if graph else 1
        record = Record(
            key=imported_key(device, case.name, precision, _VARIANT, threads * batch),
            tier=3,
            scope="network",
            name=case.name,
            model=case.name,
            problem={"kind": "network", "digest": case.digest, "role": case.role}
            | ({"line": timing.line} if timing else {})
            | ({"written_in": graph.precision} if graph else {}),
            shape=f"{_VARIANT} {batch}",
            device=device,
            backend=_backend(self.about.sdk),
            algorithm=TF32 if used == TF32 else None,
            variant=_VARIANT,
            precision=precision,
            threads=threads,
            batch=batch,
            cache="warm",
            command=self.command,
            status=status,
            reason=reason,
            basis="imported",
            ops=2 * graph.macs if graph else 0,
            seconds=seconds,
            inputs_per_second=seconds and batch / seconds,
        )
        return record, graph

    def _spec(self, case: KitCase) -> ModelSpec:
        """Finds the case's model. A generic network is generated from its name, so needs no file."""
        name = model_file(case.name)
        path = inside(self.folder, name)
        if (case.role == "proxy" or path.exists()) and sha256_of(path) != case.sha256:
            raise InputError(f"{name} was altered")
        if case.role == "proxy":
            return ModelSpec(str(path.absolute()))
        if family_of(case.name) is None:
            raise InputError("this tierbench has no such network")
        return ModelSpec(case.name)

    def _fault(self, case: KitCase, spec: ModelSpec, graph: Graph, precision: str) -> str | None:
        if graph.digest != case.digest:
            return "this tierbench draws it differently; import with the version that wrote the kit"
        expected = Reference(spec, self.seed).expected(generated_inputs(spec, self.seed))
        outputs = [
            read_output(self.folder, case.name, number, each.values.shape)
            for number, each in enumerate(expected)
        ]
        return fault_of(outputs, expected, precision)


def fitted(checked: Sequence[tuple[Record, Graph | None]], about: About) -> list[CostModel]:
    """Fits a cost model for each precision that the SDK used. Proxies are left out, so they can test it."""
    cases = [(record, graph) for record, graph in checked if record.problem["role"] == "calibration"]
    verified = [(record, graph) for record, graph in cases if graph and record.status == "ok"]
    models = []
    for precision in dict.fromkeys(record.precision for record, _ in verified):
        own = [(record, graph) for record, graph in verified if record.precision == precision]
        observations = [
            Observation(graph if precision == "fp32" else retype(graph, precision), record.seconds)
            for record, graph in own
        ]
        reported = Reported(
            sdk=about.sdk,
            threads=about.threads,
            transfers_timed=about.transfers_timed,
            precisions=sorted({record.arithmetic for record, _ in own}),
            cases=len(cases),
            fitted=len(own),
        )
        model = fit_kit(observations, key=backend_key(own[0][0]), precision=precision)
        rates = dict(model.ops_per_second)
        if precision == "bf16" and "fp32" in rates:  # a cost model looks this rate up as bf16
            rates[precision] = rates["fp32"]
        models.append(model.model_copy(update={"reported": reported, "ops_per_second": rates}))
    return models


def _backend(sdk: str | None) -> str:
    """Returns the SDK's name without its version, in the form that --backend takes."""
    name = re.sub(r"\s+v?\d.*", "", (sdk or "").lower())
    return re.sub(r"[\W_]+", "", name)[:40] or "sdk"


def _warnings(
    records: Sequence[Record], models: Sequence[CostModel], about: About, unknown_cases: Sequence[str]
) -> Iterator[str]:
    for status, cause in (("failed", "Failed the check, and left out"), ("skipped", "Not timed")):
        if names := [record.name for record in records if record.status == status]:
            yield f"{cause}: {_name_list(names)}."
    if unknown_cases:
        yield f"{TIMINGS} has rows for cases that are not in this kit: {_name_list(unknown_cases)}."
    if missing := [name for name in ("device", "sdk", "transfers_timed") if getattr(about, name) is None]:
        yield f"{ABOUT} does not give {', '.join(missing)}."
    if not models:
        yield "No calibration case is both timed and right, so there is no cost model."
    for model in models:
        if model.observations < _FEW_CASES:
            yield f"The {model.precision} estimates are rough, as under {_FEW_CASES} cases were fitted."


def _name_list(names: Sequence[str]) -> str:
    return listing((ascii(name[:80])[1:-1] for name in names), _NAMES_SHOWN)
