"""Where a device has a unit that no probe reaches, the best verified library rate is its roof."""

import importlib.util
import math
from collections.abc import Collection, Iterable, Sequence

from tierbench.measure.request import Subject
from tierbench.results import Host, MatrixUnit, Record, Roof
from tierbench.results.statistics import quantile, roof_seconds
from tierbench.roofline.bound import BackendKey, backend_key, ceilings_for
from tierbench_kernels.problem import GemmProblem

# The GEMM precisions of each library backend, known here so that none is imported just to ask.
LIBRARIES = {
    "numpy": ("fp32",),
    "onnxruntime": ("fp32", "int8"),
    "openvino": ("fp32", "int8"),
    "torch": ("fp32", "int8"),
}
_EXTRAS = ("openvino", "torch")  # each installs the package and backend of its name
_DEPTH = 1024  # shallow enough that a library which sums int8 in fp32 stays exact
_LARGEST_SIDE = 4096


def units_serving(precision: str, units: Iterable[MatrixUnit] | None) -> list[str]:
    return [unit.name for unit in units or () if precision in unit.precisions]


def library_roofs(
    probed: Sequence[Roof], records: Iterable[Record], units: Sequence[MatrixUnit] | None
) -> list[Roof]:
    """A roof for each device and precision that has an unprobed unit, if a library beat the probes."""
    probers = {(roof.backend, roof.isa) for roof in probed}
    missed = {(roof.device, roof.name): roof.unprobed_units for roof in probed}
    best: dict[tuple[BackendKey, str], Roof] = {}
    for record in records:
        precision = record.arithmetic
        serving = (
            units_serving(precision, units)
            if record.device == "cpu"
            else missed.get((record.device, precision))
        )
        from_library = (record.backend, record.isa) not in probers
        if not (serving and from_library and record.status == "ok" and record.executed_ops):
            continue
        holder, rate = backend_key(record), record.executed_ops / roof_seconds(record.samples)
        key = holder._replace(backend="", isa=None), precision
        probe_rate = ceilings_for(probed, holder).ops_per_second.get(precision)
        rate_to_beat = best[key].work_per_second if key in best else probe_rate
        if rate_to_beat is not None and rate > rate_to_beat:
            best[key] = Roof(
                kind="compute",
                name=precision,
                source="library",
                unprobed_units=serving,
                record_key=record.key,
                device=record.device,
                backend=record.backend,
                isa=record.isa,
                variant=f"{record.variant} on {record.shape}",
                threads=record.threads,
                cpus=record.cpus,
                placement=record.placement,
                accelerator=record.accelerator,
                status="ok",
                basis=record.basis,
                work=record.executed_ops,
                work_per_second=rate,
                median_work_per_second=record.executed_ops / quantile(record.samples, 0.5),
                samples=record.samples,
            )
    return list(best.values())


def installed(library: str) -> bool:
    return importlib.util.find_spec(library) is not None


def offering(precisions: Collection[str]) -> list[str]:
    return [name for name, offered in LIBRARIES.items() if set(offered) & set(precisions)]


def large_gemm(precision: str, threads: int) -> Subject:
    """A GEMM of about 1024 cubed per thread, capped so that its reference stays cheap."""
    side = min(256 * math.isqrt(16 * threads), _LARGEST_SIDE)
    problem = GemmProblem(m=side, n=side, k=_DEPTH, precision=precision)
    return Subject(str(problem), problem, 1)


def accelerator_gemm(precision: str) -> Subject:
    problem = GemmProblem(m=_LARGEST_SIDE, n=_LARGEST_SIDE, k=_LARGEST_SIDE, precision=precision)
    return Subject(str(problem), problem, 1)


def with_caveats(
    probed: Sequence[Roof], shown: Sequence[Roof], host: Host, tried_libraries: bool
) -> list[Roof]:
    """Marks each probed roof with the units that it misses, and a caveat unless a library covers them.

    `tried_libraries` says that the installed libraries were given the large GEMM.
    """
    marked = []
    for roof in probed:
        units = units_serving(roof.name, host.matrix_units) if roof.device == "cpu" else roof.unprobed_units
        hidden = units and all((other.device, other.name) != (roof.device, roof.name) for other in shown)
        caveat = _caveat(roof, units, tried_libraries) if hidden else None
        marked.append(roof.model_copy(update={"unprobed_units": units, "caveat": caveat}))
    return marked


def _caveat(roof: Roof, units: Sequence[str], tried_libraries: bool) -> str:
    libraries = offering([roof.name])
    if roof.device != "cpu":
        advice = (
            "No verified library case beat it; `tierbench roofs` tries the libraries that --backend names."
        )
    elif not libraries:
        advice = "None of the library backends runs this precision, so installing one would not help."
    elif missing := [name for name in libraries if name in _EXTRAS and not installed(name)]:
        advice = f"Install the {' or '.join(missing)} extra, and run `tierbench roofs`."
    elif not tried_libraries:
        advice = "`tierbench roofs` times a large GEMM on the installed libraries."
    else:
        advice = "No verified library case beat the probe."
    return f"May understate the device, as no probe reaches its {' or '.join(units)}. {advice}"
