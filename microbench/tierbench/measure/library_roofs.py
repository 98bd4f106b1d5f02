"""Times the libraries' large GEMM in a short run of its own, for commands that have no such case.

A network's speed cannot serve as a roof, since nobody knows how many operations a library executed in it.
"""

from collections.abc import Collection, Sequence

from tierbench.host.sensors.meter import Meter
from tierbench.measure.backends import NATIVE, CpuSet
from tierbench.measure.cases import Cases, open_cases
from tierbench.measure.log import Log
from tierbench.measure.records import roofs
from tierbench.measure.request import Progress, Request
from tierbench.measure.roof_cases import add_large_gemms
from tierbench.measure.session import run_cases
from tierbench.results import Record, Results, Roof
from tierbench.roofline.bound import backend_key

_MOST_SECONDS = 3.0


def libraries_that_beat_their_bounds(results: Results) -> list[str]:
    """Returns the CPU libraries with a verified layer or network that beat its bound."""
    beaten = (
        record.backend
        for record in results.records
        if record.tier > 1
        and record.status == "ok"
        and "above-roof" in record.flags
        and record.device == "cpu"
    )
    return [name for name in dict.fromkeys(beaten) if name in roofs.LIBRARIES]


def time_large_gemms(cases: Cases, probed: Sequence[Roof], libraries: Collection[str]) -> list[Record]:
    """Times the installed libraries wherever `native` has a compute roof among `probed`."""
    precisions_by_cpus: dict[tuple[int, tuple[int, ...] | None], list[str]] = {}
    for roof in probed:
        if (roof.backend, roof.kind) == (NATIVE, "compute"):
            precisions_by_cpus.setdefault((roof.threads, backend_key(roof).cpus), []).append(roof.name)
    specs = list(filter(roofs.installed, libraries))
    if not (specs and precisions_by_cpus and cases.backends.probes_whole_processor()):
        return []
    request = Request(
        backends=specs,
        cpus=cases.request.cpus,
        budget_seconds=min(cases.request.budget_seconds, _MOST_SECONDS),
        timeout_seconds=cases.request.timeout_seconds,
        seed=cases.request.seed,
    )
    cases.backends.pool.pause()

    def report(progress: Progress) -> None:
        cases.progress(Progress(f"{progress.phase}, the libraries' roofs", progress.done))

    with open_cases(request, report, Meter(reason="it was not asked for")) as gemm_cases:
        for (threads, cpus), precisions in precisions_by_cpus.items():
            for spec in specs:
                add_large_gemms(gemm_cases, gemm_cases.backends.open(spec, CpuSet(threads, cpus)), precisions)
        return run_cases(gemm_cases, Log()).records
