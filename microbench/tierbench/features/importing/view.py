"""Shows datasheets, and imported measurements with the error of the fit to them."""

from collections.abc import Sequence

from tierbench.features.calibrate.view import is_kit, profile_view
from tierbench.features.importing.command import FLAG_MEANINGS
from tierbench.render.canvas import Speed, heatmap
from tierbench.render.sections import Sections, Table, Text, Title, grouped
from tierbench.render.text import capacity, count, duration, figure, percent, rate, score
from tierbench.results import Record, Results
from tierbench.results.datasheets import Arithmetic, Datasheet, DeviceList, Fact
from tierbench.roofline.datasheet import COVERAGE
from tierbench.wording import plural

_COMMON_PRECISIONS: tuple[Arithmetic, ...] = ("fp32", "bf16", "fp16", "int8")


def catalogue_view(listed: DeviceList, page: bool) -> Sections:
    def other_peaks(sheet: Datasheet) -> str:
        others = [(name, peak) for name, peak in sheet.peaks.items() if name not in _COMMON_PRECISIONS]
        return ", ".join(f"{name} {_scaled(peak, 1e12)}" for name, peak in others)

    note = "Peaks are without sparsity. `tierbench devices NAME` gives every figure with its source."
    table = Table("Devices (datasheet)", listed.devices, [note])
    table.add("device", lambda sheet: sheet.name, "word")
    table.add("kind", lambda sheet: sheet.kind, "word", wide=True)
    for name in _COMMON_PRECISIONS:
        table.add(f"{name} TOP/s", [_scaled(sheet.peaks.get(name), 1e12) for sheet in listed.devices])
    table.add("other precisions, TOP/s", other_peaks, "prose", wide=True)
    table.add("memory GB/s", lambda sheet: _scaled(sheet.bandwidth, 1e9))
    table.add("on-chip memory", lambda sheet: capacity(round(sheet.on_chip.value)) if sheet.on_chip else None)
    table.add("watts", lambda sheet: _scaled(sheet.power, 1))
    yield table


def _scaled(fact: Fact | None, unit: float) -> str:
    return figure(fact.value / unit if fact else None)


def datasheets_view(listed: DeviceList, page: bool) -> Sections:
    return [section for sheet in listed.devices for section in datasheet_view(sheet, page)]


def datasheet_view(sheet: Datasheet, page: bool) -> Sections:
    """Shows every figure with its source."""
    facts: list[tuple[str, Fact | None, str]] = [(name, peak, "OP/s") for name, peak in sheet.peaks.items()]
    facts += [("bandwidth", sheet.bandwidth, "B/s"), ("memory", sheet.memory, "B")]
    facts += [("on-chip memory", sheet.on_chip, "B"), ("power", sheet.power, "W")]
    sources = dict.fromkeys(fact.source for _, fact, _ in facts if fact)
    footnotes = {source: f"[{number}]" for number, source in enumerate(sources, 1)}
    title = f"{sheet.title or sheet.name}{', a dataflow device' if sheet.dataflow else ''} (datasheet)"
    table = Table(title, facts, [f"{mark} {text}" for text, mark in footnotes.items()], folded=False)
    table.add("figure", [name for name, _, _ in facts], "word")
    table.add("value", [_quantity(fact.value, unit) if fact else None for _, fact, unit in facts])
    table.add("source", [footnotes[fact.source] if fact else "" for _, fact, _ in facts], "word")
    table.add("note", [fact.note or "" if fact else "not known" for _, fact, _ in facts], "prose")
    yield table


def _quantity(value: float, unit: str) -> str:
    text = count(value)
    return text + unit if text[-1].isalpha() else f"{text} {unit}"


def results_view(results: Results, page: bool) -> Sections:
    """Shows any results file. One that was measured here, or with a calibration kit, has its own view."""
    if results.host or is_kit(results):
        yield from profile_view(results, page)
        return
    by_device = grouped(results.records, lambda record: record.device)
    yield Title("Imported measurements")
    yield _summary_table(results, by_device)
    yield Text(results.warnings, "warning")
    if page:
        ordered = sorted(results.records, key=lambda record: record.ops / record.batch / record.threads)
        speeds = [
            Speed(each.name, each.device, each.precision, each.throughput(), each.basis) for each in ordered
        ]
        yield heatmap(speeds, "Each is the best over batch sizes.")
        yield from map(_measurements_table, by_device.values())


def _summary_table(results: Results, by_device: dict[str, list[Record]]) -> Table[list[Record]]:
    fits = {sheet.name: sheet.fit for sheet in results.datasheets}
    errors = {name: f"{figure(fit.error_factor)}x" for name, fit in fits.items() if fit and fit.error_factor}
    prediction_kinds = {name: "estimates" if fit else "bounds" for name, fit in fits.items()}
    note = (
        f"The fit put {COVERAGE:.0%} of a device's networks within that factor, each left out of it in turn."
    )
    title = f"{plural(len(results.records), 'measurement')} (imported)"
    table = Table(title, by_device.values(), [note] if errors else [], folded=False)
    table.add("device", list(by_device), "name")
    table.add("rows", len)
    table.add("doubtful rows", lambda records: sum(bool(record.flags) for record in records))
    table.add("networks", lambda records: len({record.model for record in records}))
    table.add("precisions", lambda records: " ".join(dict.fromkeys(r.precision for r in records)), "word")
    table.add("rows vary in", lambda records: " ".join(dict.fromkeys(r.variant for r in records)), "word")
    table.add("predict gives", [prediction_kinds.get(device, "nothing") for device in by_device], "word")
    table.add("estimates within", map(errors.get, by_device))
    return table


def _measurements_table(records: Sequence[Record]) -> Table[Record]:
    table = Table(f"{records[0].device} (imported)", records)
    table.add("network", lambda record: record.name, "name")
    table.add("precision", lambda record: record.precision, "word")
    table.add("inputs at once", lambda record: record.shape, "word")
    table.add("compute latency", lambda record: duration(record.seconds))
    table.add("with transfers", lambda record: duration(record.system_seconds))
    table.add("inputs/s", lambda record: rate(record.throughput()))
    table.add("datasheet bound", lambda record: duration(record.bound_seconds))
    table.add("share of roof", lambda record: percent(record.roof_share))
    table.add("top-1 %", lambda record: score(record.top1))
    table.add("watts", lambda record: figure(record.power.loaded_watts if record.power else None))
    table.add("line of the file", lambda record: record.problem.get("line"))
    table.add(
        "doubts", lambda record: "; ".join(FLAG_MEANINGS.get(flag, flag) for flag in record.flags), "prose"
    )
    return table
