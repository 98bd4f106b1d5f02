"""Builds the tier-0 results: the roofs, and how they scale with threads.

A roof is the rate of its best probe. Where a verified library beats every probe, as Accelerate should on
Apple's matrix unit, its rate is the device's roof.
"""

import importlib.util
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tierbench.measure.cases import Cases
from tierbench.measure.jobs import ProbeJob, Target
from tierbench.measure.log import Log
from tierbench.measure.records.kernels import outcome_fields, power_of
from tierbench.results import Host, Record, Roof
from tierbench.results.machine import MatrixUnit
from tierbench.results.schema import ScalingPoint
from tierbench.results.statistics import quantile, roof_seconds
from tierbench.roofline.bound import BackendKey, backend_key, ceilings_for

# The GEMM precisions that each library may offer, known here so that none is imported just to ask.
LIBRARIES = {
    "numpy": ("fp32",),
    "onnxruntime": ("fp32", "int8"),
    "openvino": ("fp32", "bf16", "fp16", "int8"),
    "torch": ("fp32", "bf16", "fp16", "int8"),
}
_OPTIONAL_LIBRARIES = ("openvino", "torch")  # each is also the name of the pip extra that installs it
_FIELDS_FROM_RECORD = {
    "device",
    "backend",
    "isa",
    "threads",
    "cpus",
    "placement",
    "accelerator",
    "status",
    "basis",
    "samples",
}


def probed_roofs(cases: Cases, log: Log) -> list[tuple[Target, Roof]]:
    """Returns each roof from its fastest probe. If any of its probes was disturbed, the roof is unknown."""
    candidates = defaultdict(list)
    for task in cases.probes:
        probe, backend, outcome = task.job, cases.backends[task.target], log[task]
        if isinstance(probe, ProbeJob) and (outcome.rounds or outcome.error):
            fields = outcome_fields(backend, outcome, None) | vars(probe)
            if fields["status"] == "ok":
                fields |= _rates(probe.work, outcome.samples.seconds)
                ops = probe.work if probe.kind == "compute" else 0
                fields["power"] = None if probe.is_link else power_of(backend, outcome, ops, None)
            for name in probe.roofs(cases.backends.probed_precisions):
                fields["name"] = name
                roof = Roof(unprobed_units=list(probe.unreached), **fields)
                candidates[task.target, roof.kind, name].append(roof)
    return [
        (target, max(roofs, key=lambda roof: (roof.status == "disturbed", roof.work_per_second or 0)))
        for (target, _, _), roofs in candidates.items()
    ]


def _rates(work: int, samples: Sequence[float]) -> dict[str, Any]:
    return {
        "work_per_second": work / roof_seconds(samples),
        "median_work_per_second": work / quantile(samples, 0.5),
    }


def unprobed_units(precision: str, units: Iterable[MatrixUnit] | None) -> list[str]:
    """Returns the CPU's units for this precision that no probe reaches."""
    return [unit.name for unit in units or () if precision in unit.precisions and not unit.probed]


def library_roofs(
    probed: Sequence[Roof], records: Iterable[Record], units: Sequence[MatrixUnit] | None
) -> list[Roof]:
    """Returns a roof for each device, set of CPUs and precision in which a library beat the probes."""
    probe_backends = {(roof.backend, roof.isa) for roof in probed}
    unprobed_by_roof = {(roof.device, roof.name): roof.unprobed_units for roof in probed}
    best: dict[tuple[BackendKey, str], Roof] = {}
    for record in records:
        precision = record.arithmetic
        unreached = (
            unprobed_units(precision, units)
            if record.device == "cpu"
            else unprobed_by_roof.get((record.device, precision), [])
        )
        from_library = (record.backend, record.isa) not in probe_backends
        if not (from_library and record.status == "ok" and record.executed_ops):
            continue
        owner, rate = backend_key(record), record.executed_ops / roof_seconds(record.samples)
        key = owner._replace(backend="", isa=None), precision
        probe_rate = ceilings_for(probed, owner).ops_per_second.get(precision)
        rate_to_beat = best[key].work_per_second if key in best else probe_rate
        if rate_to_beat is not None and rate > rate_to_beat:
            best[key] = Roof(
                kind="compute",
                name=precision,
                source="library",
                unprobed_units=unreached,
                record_key=record.key,
                variant=f"{record.variant} on {record.shape}",
                work=record.executed_ops,
                **record.model_dump(include=_FIELDS_FROM_RECORD)
                | _rates(record.executed_ops, record.samples),
            )
    return list(best.values())


def installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def libraries_for_precisions(precisions: Collection[str]) -> list[str]:
    return [name for name, offered in LIBRARIES.items() if set(offered) & set(precisions)]


def with_caveats(
    probed: Sequence[Roof], from_libraries: Sequence[Roof], host: Host, tried_libraries: bool
) -> list[Roof]:
    """Adds to each probed roof the matrix units that no probe uses, and a caveat if no library roof does.

    `tried_libraries` says whether the installed libraries were timed on the large GEMM.
    """
    marked = []
    for roof in probed:
        units = unprobed_units(roof.name, host.matrix_units) if roof.device == "cpu" else roof.unprobed_units
        may_understate = units and all(
            (other.device, other.name) != (roof.device, roof.name) for other in from_libraries
        )
        caveat = _caveat(roof, units, tried_libraries) if may_understate else None
        marked.append(roof.model_copy(update={"unprobed_units": units, "caveat": caveat}))
    return marked


def _caveat(roof: Roof, units: Sequence[str], tried_libraries: bool) -> str:
    libraries = libraries_for_precisions([roof.name])
    if roof.device != "cpu":
        advice = "No library beat the probe; `tierbench roofs` tries those that --backend names."
    elif not libraries:
        advice = "None of the library backends runs this precision, so installing one would not help."
    elif missing := [name for name in libraries if name in _OPTIONAL_LIBRARIES and not installed(name)]:
        advice = f"Install the {' or '.join(missing)} extra, and run `tierbench roofs`."
    elif not tried_libraries:
        advice = "`tierbench roofs` times a large GEMM on the installed libraries."
    else:
        advice = "No library beat the probe."
    return f"May understate the device, as no probe reaches its {' or '.join(units)}. {advice}"


def scaling_points(roofs: Iterable[Roof], cpus: Sequence[int]) -> list[ScalingPoint]:
    """Returns thread-scaling curves of compute and of main memory, for each backend that probes the CPU.

    A curve takes CPUs in the order of `cpus`, so the separate roofs of a slower core type or another node are
    not on it. It must have a one-thread point. The compute curve uses the precision that has the most points.
    """
    curves: dict[tuple[str, str | None, str], dict[str, list[Roof]]] = defaultdict(lambda: defaultdict(list))
    for roof in roofs:
        in_order = roof.device == "cpu" and roof.cpus == list(cpus[: roof.threads])
        if in_order and roof.source == "probe" and roof.capacity_bytes is None:
            curves[roof.backend, roof.isa, roof.kind][roof.name].append(roof)
    points = []
    for by_name in curves.values():
        curve = max(by_name.values(), key=len)
        curve.sort(key=lambda roof: roof.threads)
        if len(curve) > 1 and curve[0].threads == 1:
            points += [_point(roof, curve[0]) for roof in curve]
    return points


def _point(roof: Roof, single: Roof) -> ScalingPoint:
    if roof.work_per_second is None or single.work_per_second is None:
        return ScalingPoint(**dict(roof))
    speedup = roof.work_per_second / single.work_per_second
    return ScalingPoint(**dict(roof), speedup=speedup, efficiency=speedup / roof.threads)
