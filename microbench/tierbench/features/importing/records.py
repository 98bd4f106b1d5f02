"""Turns imported measurements into records. Doubtful ones are flagged, and all are kept."""

from collections import Counter
from collections.abc import Sequence

from tierbench.features.measurements import Measurement
from tierbench.results import Record
from tierbench.results.datasheets import Datasheet
from tierbench.results.schema import Power, imported_key
from tierbench.roofline.bound import above_roof
from tierbench.roofline.datasheet import DatasheetDevice

_MOST_RATE_RATIO = 1.25
FLAGS = {
    "above-roof": "faster than the datasheet allows",
    "duplicate": "the same case as another row",
    "rates-disagree": "a latency and a throughput that are over 25% apart",
}


def imported_records(
    measurements: Sequence[Measurement], device: str, sheet: Datasheet | None, command: str
) -> list[Record]:
    keys = [
        imported_key(device, row.model, row.precision, row.counted_as, row.inputs) for row in measurements
    ]
    counts, seen = Counter(keys), Counter[str]()
    records = []
    for each, key in zip(measurements, keys, strict=True):
        seen[key] += 1
        rate = each.inputs_per_second or each.inputs / each.batch_seconds
        times = each.batch_seconds, each.inputs / rate
        bound, limit = _bound(each, sheet)
        raised = {
            "above-roof": bound is not None and above_roof(min(times), bound),
            "duplicate": counts[key] > 1,
            "rates-disagree": max(times) > _MOST_RATE_RATIO * min(times),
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
                bound_seconds=bound,
                limit=limit,
                flags=[flag for flag in FLAGS if raised[flag]],
                system_seconds=each.system_seconds,
                inputs_per_second=rate,
                top1=each.top1,
                top5=each.top5,
                power=_power(each, rate),
                notes=[] if each.seconds else ["its latency is worked out from its throughput"],
            )
        )
    return records


def _bound(each: Measurement, sheet: Datasheet | None) -> tuple[float | None, str | None]:
    if sheet is None:
        return None, None
    # Weight traffic counts only if the on-chip memory's size is known; otherwise the weights might fit in it.
    totals = each.totals if sheet.on_chip else each.totals._replace(weights=0)
    least = DatasheetDevice(sheet.name, sheet).totals_bound(totals)
    return (least.seconds, "compute" if least.limit == "compute" else "memory") if least else (None, None)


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
