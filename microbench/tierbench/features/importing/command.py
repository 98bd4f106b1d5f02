"""The `devices` and `import` commands, which read datasheets and measurements that others made."""

import os
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from tierbench.errors import InputError
from tierbench.features.calibrate.kit import ABOUT, MANIFEST, TIMINGS
from tierbench.features.measurements import Measurement, read_measurements
from tierbench.features.saving import JSON, open_output, save_document
from tierbench.features.settings import OnProgress
from tierbench.measure.models import PathLike
from tierbench.measure.records.gather import imported_results
from tierbench.render.sections import grouped
from tierbench.results import Record, Results
from tierbench.results.catalogue import catalogue, find_device, has_name, listed_device, plain_name
from tierbench.results.datasheets import Datasheet, DeviceList
from tierbench.results.schema import Power, imported_key
from tierbench.roofline.bound import above_roof
from tierbench.roofline.datasheet import DatasheetDevice, few_measurements_warning
from tierbench.wording import listing

_MAX_DEVICES = 100
_LINES_SHOWN = 10
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".xz", ".7z")
_MAX_RATE_RATIO = 1.25  # a row is flagged if its latency and throughput disagree by more than this factor
FLAG_MEANINGS = {
    "above-roof": "faster than the datasheet allows",
    "duplicate": "the same case as another row",
    "rates-disagree": "a latency and a throughput that are over 25% apart",
}


def devices(*names: PathLike, output: PathLike | None = None) -> list[Datasheet]:
    """Return the datasheets of these catalogue names or TOML files. "all", the default, is the catalogue."""
    sheets: list[Datasheet] = []
    for name in names or ["all"]:
        sheets += catalogue() if name == "all" else [find_device(name)]
    save_document(DeviceList(devices=sheets), open_output(output, names, JSON))
    return sheets


def import_(
    file: PathLike,
    *,
    device: PathLike | None = None,
    output: PathLike | None = None,
    progress: OnProgress = None,
) -> Results:
    """Read whole-network measurements from a CSV file, and calibrate each device's datasheet on them.

    `device` is a catalogue name or a TOML file. It describes the file's one device, or picks one of several.
    If `file` is the folder of a timed calibration kit, its outputs are checked and a profile is returned.
    """
    path = Path(file)
    if os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, this never raises
        from tierbench.features.calibrate.kit_import import import_kit

        if device is not None:
            raise InputError("--device: a kit names its device in about.csv; leave the flag out")
        return import_kit(path, output, progress)
    if path.name in (MANIFEST, TIMINGS, ABOUT) and os.path.exists(path.with_name(MANIFEST)):  # noqa: PTH110
        raise InputError(f"{path}: is part of a kit; import its folder, {path.parent}")
    if path.name.lower().endswith(_ARCHIVE_SUFFIXES):
        raise InputError(f"{path}: is an archive; unpack it, and import the kit's folder or the CSV file")
    output_file = open_output(output, [path, device], JSON)
    chosen = None if device is None else find_device(device)
    rows, warnings = read_measurements(path)
    groups = _by_device(path, rows, chosen)
    if left_out := len(rows) - sum(len(group) for _, group in groups.values()):
        warnings.append(f"--device leaves out the {left_out:,} rows of other devices")

    options = [] if device is None else ["--device", os.fspath(device)]
    command = shlex.join(["tierbench", "import", os.fspath(file), *options])
    records: list[Record] = []
    sheets = []
    for name, (sheet, group) in groups.items():
        records += _records(group, name, sheet, command)
        if sheet is None:
            warnings.append(f"{name} is not in the catalogue, so it has no bounds; give --device a TOML file")
            continue
        target = DatasheetDevice(name, sheet)
        usable = [each for each in group if each.weights is not None and target.peak(each.precision)]
        if unfitted := {each.line for each in group} - {each.line for each in usable}:
            warnings.append(
                f"{_line_list([*unfitted])}: not fitted, as their weights or {name}'s peak is unknown"
            )
        fit = target.fit([(each.totals, each.batch_seconds) for each in usable]) if usable else None
        warnings += few_measurements_warning(name, fit) if fit else []
        sheets.append(sheet.model_copy(update={"fit": fit}))
    for flag, meaning in FLAG_MEANINGS.items():
        if lines := [record.problem["line"] for record in records if flag in record.flags]:
            warnings.append(f"{_line_list(lines)}: kept, and flagged {flag}: {meaning}")

    results = imported_results(records, warnings, datasheets=sheets)
    save_document(results, output_file)
    return results


def _by_device(
    path: Path, rows: Sequence[Measurement], chosen: Datasheet | None
) -> dict[str, tuple[Datasheet | None, list[Measurement]]]:
    """Returns each device's datasheet and rows, by its name. With `chosen` (--device), only that device's."""
    spellings = dict.fromkeys(row.device for row in rows)
    if len(spellings) > _MAX_DEVICES:
        raise InputError(f"{path}: the limit is {_MAX_DEVICES} devices; split the file")
    if "" in spellings and (chosen is None or len(spellings) > 1):
        line = next(row.line for row in rows if not row.device)
        raise InputError(f"{path}, line {line}: it names no device; fill a column device, or give --device")
    sheets = {spelling: _datasheet_for(path, spelling, chosen) for spelling in spellings}
    canonical = {plain_name(spelling): spelling for spelling in reversed(spellings)}
    names = {text: sheet.name if sheet else canonical[plain_name(text)] for text, sheet in sheets.items()}
    groups = grouped(rows, lambda row: names[row.device])
    if chosen is None:
        return {name: (sheets[group[0].device], group) for name, group in groups.items()}
    if len(groups) > 1 and chosen.name not in groups:
        raise InputError(f"--device {chosen.name}: is none of the devices in {path}: {', '.join(groups)}")
    return {chosen.name: (chosen, groups.get(chosen.name, list(rows)))}


def _datasheet_for(path: Path, spelling: str, chosen: Datasheet | None) -> Datasheet | None:
    if chosen and has_name(chosen, spelling):
        return chosen
    is_file = spelling.lower().endswith(".toml")
    return find_device(path.parent / spelling) if is_file else listed_device(spelling)


def _line_list(lines: Sequence[int]) -> str:
    return f"line{'s' * (len(lines) > 1)} {listing(map(str, sorted(lines)), _LINES_SHOWN)}"


def _records(rows: Sequence[Measurement], device: str, sheet: Datasheet | None, command: str) -> list[Record]:
    """Turns measurements into records. Doubtful ones are flagged, and all are kept."""
    keys = [imported_key(device, row.model, row.precision, row.counted_as, row.inputs) for row in rows]
    counts, seen = Counter(keys), Counter[str]()
    records = []
    for each, key in zip(rows, keys, strict=True):
        seen[key] += 1
        rate = each.inputs_per_second or each.inputs / each.batch_seconds
        times = each.batch_seconds, each.inputs / rate
        # Weight traffic counts only if the on-chip memory's size is known, as the weights might fit in it.
        totals = each.totals if sheet and sheet.on_chip else each.totals._replace(weights=0)
        bound = DatasheetDevice(sheet.name, sheet).totals_bound(totals) if sheet else None
        is_flagged = {
            "above-roof": bound is not None and above_roof(min(times), bound.seconds),
            "duplicate": counts[key] > 1,
            "rates-disagree": max(times) > _MAX_RATE_RATIO * min(times),
        }
        threads = each.inputs if each.counted_as == "threads" else 1  # each thread has its own input
        records.append(
            Record(
                key=key if seen[key] == 1 else f"{key}-{seen[key]}",
                tier=3,
                scope="network",
                name=each.model,
                model=each.model,
                problem={"kind": "network", "line": each.line, "weights": each.weights},
                shape=f"{each.counted_as} {each.inputs}",
                device=device,
                backend="imported",
                variant=each.counted_as,
                precision=each.precision,
                threads=threads,
                batch=each.inputs // threads,
                cache="warm",
                command=command,
                status="ok",
                basis="imported",
                ops=round(each.inputs * each.ops),
                weight_bytes=None if each.weights is None else round(each.totals.weight_bytes),
                seconds=each.batch_seconds,
                bound_seconds=bound.seconds if bound else None,
                limit=("compute" if bound.limit == "compute" else "memory") if bound else None,
                flags=[flag for flag in FLAG_MEANINGS if is_flagged[flag]],
                system_seconds=each.system_seconds,
                inputs_per_second=rate,
                top1=each.top1,
                top5=each.top5,
                power=_power(each, rate),
                notes=[] if each.seconds else ["its latency is worked out from its throughput"],
            )
        )
    return records


def _power(each: Measurement, inputs_per_second: float) -> Power | None:
    if each.watts is None:
        return None
    return Power(
        basis="imported",
        idle_watts=each.idle_watts,
        loaded_watts=each.watts,
        joules_per_input=each.watts / inputs_per_second,
        gops_per_watt=each.ops * inputs_per_second / 1e9 / each.watts,
    )
