"""Imports a calibration kit that a vendor timed: checks each output, and fits cost models to the times."""

import hashlib
import os
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from tierbench.errors import InputError
from tierbench.features.calibrate.kit import ABOUT, FOLDERS, MANIFEST, TIMINGS, array_file, model_file
from tierbench.features.measurements import SECONDS_PER_UNIT, header_meaning, parse_precision, read_numbers
from tierbench.features.saving import JSON, open_output
from tierbench.features.settings import OnProgress
from tierbench.graph import Graph
from tierbench.graph.retyping import retype
from tierbench.measure.models import PathLike
from tierbench.measure.records.gather import imported_results
from tierbench.measure.request import Progress
from tierbench.models.feeds import generated_inputs
from tierbench.models.generic import family_of
from tierbench.models.spec import ModelSpec
from tierbench.reading import open_input, read_json
from tierbench.results import Record, Results, to_json
from tierbench.results.catalogue import plain_name
from tierbench.results.costs import CostModel, Kit, KitCase, Reported
from tierbench.results.paths import public_parts
from tierbench.results.schema import Status, imported_key
from tierbench.roofline.bound import backend_key
from tierbench.roofline.costs import Observation, fit_kit
from tierbench.runtimes.reference import Reference, kit_mismatch
from tierbench.table import Row, read_table
from tierbench.wording import listing
from tierbench_kernels.backend import TF32
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Shape
from tierbench_kernels.registry import MAX_THREADS

_VARIANT = "batch"  # an imported record's variant says how its inputs ran at once
_ENOUGH_CASES = 100
_NAMES_SHOWN = 10
_MAX_MANIFEST_BYTES = 2**24
_MAX_MODEL_BYTES = 2**31
_PRECISIONS = ("fp32", TF32, "fp16", "bf16", "int8")
_YES_OR_NO = dict.fromkeys(("yes", "y", "true", "1"), True) | dict.fromkeys(("no", "n", "false", "0"), False)
_STARTS_WITH_NUMBER = re.compile(r"(?!#)\W*\d")  # does not match `error 12` or a spreadsheet's #DIV/0!
_NOT_STATED = ("", "unknown", "na")
_ABOUT_COLUMNS = ("device", "sdk", "threads", "transfers_timed")
_MAX_CHARACTERS = 300
_MAX_SECONDS = 86_400


@dataclass(frozen=True)
class Timing:
    line: int  # its line in timings.csv
    seconds: float | None
    precision: str  # fp32 if none is stated; the outputs are checked against it
    note: str


@dataclass(frozen=True)
class About:
    """Holds the row of about.csv. A field is None if the vendor did not state it."""

    device: str | None = None
    sdk: str | None = None
    threads: int | None = None
    transfers_timed: bool | None = None


def import_kit(folder: Path, output: PathLike | None, progress: OnProgress) -> Results:
    kit, timings, about = read_manifest(folder), read_timings(folder), read_about(folder)
    kit_files = [os.path.realpath(folder / name) for name in (MANIFEST, TIMINGS, ABOUT)]
    if output is not None and os.path.realpath(output) in kit_files:
        raise InputError(f"{output}: is part of the kit; give -o another name")
    output_file = open_output(output, [folder / name for name in FOLDERS], JSON)
    report_progress = progress or (lambda _: None)
    returned = _ReturnedKit(folder, kit.seed, about, shlex.join(["tierbench", "import", os.fspath(folder)]))
    checked = []
    for number, case in enumerate(kit.cases):
        report_progress(Progress("checking outputs", number / len(kit.cases)))
        checked.append(returned.record(case, timings.get(case.name)))
    records = [record for record, _ in checked]
    if all(record.status == "skipped" for record in records):
        raise InputError(f"{folder / TIMINGS}: no case has a time; README.md there says how to fill it in")
    report_progress(Progress("fitting", 0))
    models = fit_cost_models(checked, about)
    unknown_cases = sorted(timings.keys() - {case.name for case in kit.cases})
    warnings = _warnings(records, models, about, unknown_cases)
    results = imported_results(records, warnings, seed=kit.seed, cost_models=models)
    if not any(record.status == "ok" for record in records):
        first = next(record for record in records if record.status == "failed")
        raise InputError(f"{folder}: no timed case is right; the first is {first.name}: {first.reason}")
    if output_file:
        output_file.write(to_json(results))
    return results


@dataclass(frozen=True)
class _ReturnedKit:
    folder: Path
    seed: int
    about: About
    command: str

    def record(self, case: KitCase, timing: Timing | None) -> tuple[Record, Graph | None]:
        """Checks one case, and returns its record and graph.

        A case with no time is `skipped`. One that fails the check is `failed`, and loses its time.
        """
        stated_precision, graph = timing.precision if timing else "fp32", None
        precision = "fp32" if stated_precision == TF32 else stated_precision
        if timing is None or timing.seconds is None:
            reason: str | None = timing.note if timing and timing.note else "it has no time"
            status: Status = "skipped"
        else:
            try:
                spec = self._spec(case)
                graph = spec.graph()
                reason = self._failure_reason(case, spec, graph, stated_precision)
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
            backend=_backend_name(self.about.sdk),
            algorithm=TF32 if stated_precision == TF32 else None,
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
        path = _path_inside_kit(self.folder, name)
        if (case.role == "proxy" or path.exists()) and _sha256(path) != case.sha256:
            raise InputError(f"{name} was altered")
        if case.role == "proxy":
            return ModelSpec(str(path.absolute()))
        if family_of(case.name) is None:
            raise InputError("this tierbench has no such network")
        return ModelSpec(case.name)

    def _failure_reason(self, case: KitCase, spec: ModelSpec, graph: Graph, precision: str) -> str | None:
        if graph.digest != case.digest:
            return "this tierbench generates it differently; import with the version that wrote the kit"
        expected = Reference(spec, self.seed).expected(generated_inputs(spec, self.seed))
        outputs = [
            read_output(self.folder, case.name, number, each.values.shape)
            for number, each in enumerate(expected)
        ]
        return kit_mismatch(outputs, expected, precision)


def fit_cost_models(checked: Sequence[tuple[Record, Graph | None]], about: About) -> list[CostModel]:
    """Fits a cost model for each precision that the SDK used. Proxies are held out, to test the fit."""
    cases = [(record, graph) for record, graph in checked if record.problem["role"] == "calibration"]
    verified = [(record, graph) for record, graph in cases if graph and record.status == "ok"]
    models = []
    for precision in dict.fromkeys(record.precision for record, _ in verified):
        in_precision = [(record, graph) for record, graph in verified if record.precision == precision]
        observations = [
            Observation(graph if precision == "fp32" else retype(graph, precision), record.seconds)
            for record, graph in in_precision
        ]
        reported = Reported(
            sdk=about.sdk,
            threads=about.threads,
            transfers_timed=about.transfers_timed,
            precisions=sorted({record.arithmetic for record, _ in in_precision}),
            cases=len(cases),
            fitted=len(in_precision),
        )
        model = fit_kit(observations, key=backend_key(in_precision[0][0]), precision=precision)
        rates = dict(model.ops_per_second)
        if precision == "bf16" and "fp32" in rates:  # a cost model looks this rate up as bf16
            rates[precision] = rates["fp32"]
        models.append(model.model_copy(update={"reported": reported, "ops_per_second": rates}))
    return models


def _backend_name(sdk: str | None) -> str:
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
        yield "No calibration case has both a time and a correct output, so there is no cost model."
    for model in models:
        if model.observations < _ENOUGH_CASES:
            yield f"The {model.precision} estimates are rough, as under {_ENOUGH_CASES} cases were fitted."


def _name_list(names: Sequence[str]) -> str:
    return listing((ascii(name[:80])[1:-1] for name in names), _NAMES_SHOWN)


def _path_inside_kit(folder: Path, name: str) -> Path:
    """Returns the path of a kit's file. A returned kit is untrusted, so a link that leads out is refused."""
    if not Path(os.path.realpath(folder / name)).is_relative_to(os.path.realpath(folder)):
        raise InputError(f"{folder / name}: is a link that leads out of the kit; put the file itself there")
    return folder / name


def _top_level_file(folder: Path, name: str) -> Path:
    """Finds a file at the top of the kit, even if its name came back in capitals."""
    spellings = (path.name for path in sorted(folder.glob("*")) if path.name.lower() == name)
    return _path_inside_kit(folder, name if os.path.lexists(folder / name) else next(spellings, name))


def read_manifest(folder: Path) -> Kit:
    path = _top_level_file(folder, MANIFEST)
    if not os.path.lexists(path):
        raise InputError(
            f"{folder}: has no {MANIFEST}; give a CSV file, or the folder that `calibrate --kit` wrote"
        )
    try:
        kit = Kit.model_validate(read_json(path, f"the {MANIFEST} that was sent", _MAX_MANIFEST_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        cause = " ".join([*map(str, first["loc"]), first["msg"]])
        raise InputError(f"{path}: is damaged ({cause}); put back the one that was sent") from None
    name, count = Counter(case.name for case in kit.cases).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path}: lists {name} twice; put back the one that was sent")
    return kit


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with open_input(path, "an ONNX file", _MAX_MODEL_BYTES) as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def read_output(folder: Path, case: str, number: int, shape: Shape) -> Array:
    """Reads an output by memory map, so nothing is unpickled, or allocated before its shape is checked."""
    name = array_file("outputs", case, number)
    path = _path_inside_kit(folder, name)
    if not os.path.isfile(path):  # noqa: PTH113 - unlike Path.is_file, this never raises
        raise InputError(f"{name} is missing")
    try:
        values = np.lib.format.open_memmap(path, mode="r")
    except Exception:  # NumPy's parser of headers raises errors of many kinds
        raise InputError(f"{name} is not a whole .npy file of numbers") from None
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} does not hold real numbers")
    sides = tuple(side for side in shape if side != 1)
    if values.squeeze().shape not in (sides, (np.prod(shape),)):  # SDKs drop and flatten axes
        raise InputError(f"{name} has shape {values.shape}, not {shape}")
    return np.array(values).reshape(shape)


def read_timings(folder: Path) -> dict[str, Timing]:
    """Returns each case's timing. A word in place of a time, such as `failed`, becomes its note."""
    path = _top_level_file(folder, TIMINGS)
    rows = read_table(
        path,
        lambda names: "case" in names and bool(_latency_columns(names)),
        "the columns case and latency_ms",
    )
    (column, unit), *others = _latency_columns(rows[0].columns)
    if others:
        raise InputError(f"{path}: {column} and {others[0][0]} both give the latency; keep one")
    timed = [row for row in rows if _STARTS_WITH_NUMBER.match(row.text(column))]
    seconds = dict(
        zip((row.line for row in timed), read_numbers(timed, column, SECONDS_PER_UNIT, unit), strict=True)
    )
    timings: dict[str, Timing] = {}
    for row in rows:
        case, time = row.text("case").lower().removesuffix(".onnx"), seconds.get(row.line)
        if time and not case:
            raise row.error("it has a time, but no case")
        if time and time > _MAX_SECONDS:
            raise row.error(f"{column} is {row.text(column)!r}, which is over a day; check its unit")
        note = row.text("note") or ("" if time else row.text(column))
        precision = (
            parse_precision(row, _stated_text(row, "precision") or "fp32", _PRECISIONS) if time else "fp32"
        )
        timing = Timing(row.line, time, precision, note[:_MAX_CHARACTERS])
        if case in timings and (earlier := timings[case]).seconds:
            if time and (time, precision) != (earlier.seconds, earlier.precision):
                raise row.error(f"{case} has another time on line {earlier.line}; keep one")
        elif case:
            timings[case] = timing
    return timings


def read_about(folder: Path) -> About:
    path = _top_level_file(folder, ABOUT)
    if not os.path.lexists(path):
        return About()
    expected = f"the columns {', '.join(_ABOUT_COLUMNS)}"
    if not (rows := read_table(path, lambda names: {"device", "sdk"} <= {*names}, expected, optional=True)):
        return About()
    row, *others = rows
    if others:
        raise others[0].error("a kit describes one device, in one row; remove the others")
    device, sdk, threads, transfers = (_stated_text(row, column) for column in _ABOUT_COLUMNS)
    count = row.integer("threads") if threads else None
    if count is not None and not 1 <= count <= MAX_THREADS:
        raise row.error(f"threads is {count}; give 1 to {MAX_THREADS}, or leave it empty")
    if transfers and plain_name(transfers) not in _YES_OR_NO:
        raise row.error(f"transfers_timed is {transfers[:40]!r}; write yes or no")
    return About(device, sdk, count, _YES_OR_NO.get(plain_name(transfers or "")))


def _latency_columns(names: Collection[str]) -> list[tuple[str, str]]:
    """Returns the name and unit of each column that holds a latency."""
    meanings = {name: header_meaning(name) for name in sorted(names)}
    return [(name, meaning[1]) for name, meaning in meanings.items() if meaning and meaning[0] == "latency"]


def _stated_text(row: Row, column: str) -> str | None:
    return None if plain_name(row.text(column)) in _NOT_STATED else row.text(column)[:_MAX_CHARACTERS]
