"""The `devices` and `import` commands, which read datasheets and measurements that others made."""

import os
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tierbench.errors import InputError
from tierbench.features.calibrate.kit import ABOUT, MANIFEST, TIMINGS
from tierbench.features.importing.records import FLAGS, imported_records
from tierbench.features.measurements import Measurement, read_measurements
from tierbench.features.saving import JSON, open_output
from tierbench.features.settings import OnProgress
from tierbench.measure.models import PathLike
from tierbench.measure.records.gather import imported_results
from tierbench.results import Record, Results, to_json
from tierbench.results.catalogue import answers_to, catalogue, find_device, listed_device, plain_name
from tierbench.results.datasheets import Datasheet, DeviceList
from tierbench.roofline.datasheet import DatasheetDevice, few_measurements_warning
from tierbench.wording import listing

_MAX_DEVICES = 100
_LINES_SHOWN = 10
_ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".xz", ".7z")


def devices(*names: PathLike, output: PathLike | None = None) -> list[Datasheet]:
    """Return the datasheets of these catalogue names or TOML files. "all", the default, is the catalogue."""
    sheets = [
        each for name in names or ["all"] for each in (catalogue() if name == "all" else [find_device(name)])
    ]
    if file := open_output(output, names, JSON):
        file.write(to_json(DeviceList(devices=sheets)))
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
    if path.name.lower().endswith(_ARCHIVES):
        raise InputError(f"{path}: is an archive; unpack it, and import the kit's folder or the CSV file")
    saved = open_output(output, [path, device], JSON)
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
        records += imported_records(group, name, sheet, command)
        if sheet is None:
            warnings.append(
                f"{name} is not in the catalogue, so it has no bounds or estimates; give --device a TOML file"
            )
            continue
        target = DatasheetDevice(name, sheet)
        usable = [each for each in group if each.weights is not None and target.peak(each.precision)]
        if unfit := {each.line for each in group} - {each.line for each in usable}:
            warnings.append(f"{_lines([*unfit])}: not fitted, as their weights or {name}'s peak is unknown")
        fit = target.fit([(each.totals, each.batch_seconds) for each in usable]) if usable else None
        warnings += few_measurements_warning(name, fit) if fit else []
        sheets.append(sheet.model_copy(update={"fit": fit}))
    for flag, meaning in FLAGS.items():
        if lines := [record.problem["line"] for record in records if flag in record.flags]:
            warnings.append(f"{_lines(lines)}: kept, and flagged {flag}: {meaning}")

    results = imported_results(records, warnings, datasheets=sheets)
    if saved:
        saved.write(to_json(results))
    return results


def _by_device(
    path: Path, rows: Sequence[Measurement], chosen: Datasheet | None
) -> dict[str, tuple[Datasheet | None, list[Measurement]]]:
    spellings = dict.fromkeys(row.device for row in rows)
    if len(spellings) > _MAX_DEVICES:
        raise InputError(f"{path}: the limit is {_MAX_DEVICES} devices; split the file")
    if "" in spellings and (chosen is None or len(spellings) > 1):
        line = next(row.line for row in rows if not row.device)
        raise InputError(f"{path}, line {line}: it names no device; fill a column device, or give --device")
    sheets = {spelling: _sheet(path, spelling, chosen) for spelling in spellings}
    usual = {plain_name(spelling): spelling for spelling in reversed(spellings)}
    names = {text: sheet.name if sheet else usual[plain_name(text)] for text, sheet in sheets.items()}
    groups = defaultdict(list)
    for row in rows:
        groups[names[row.device]].append(row)
    if chosen is None:
        return {name: (sheets[group[0].device], group) for name, group in groups.items()}
    if len(groups) > 1 and chosen.name not in groups:
        raise InputError(f"--device {chosen.name}: is none of the devices in {path}: {', '.join(groups)}")
    return {chosen.name: (chosen, groups[chosen.name] or list(rows))}


def _sheet(path: Path, spelling: str, chosen: Datasheet | None) -> Datasheet | None:
    if chosen and answers_to(chosen, spelling):
        return chosen
    return (
        find_device(path.parent / spelling) if spelling.lower().endswith(".toml") else listed_device(spelling)
    )


def _lines(lines: Sequence[int]) -> str:
    return f"line{'s' * (len(lines) > 1)} {listing(map(str, sorted(lines)), _LINES_SHOWN)}"
