"""What `roofs` says of the processor, in words, tables and plots."""

import csv
import io

import tierbench
from fake_results import record, results, roof
from tierbench.features.benchmark.view.processor import memory_plots, processor_summary
from tierbench.render.sections import Heading, Table, Text
from tierbench.results import to_json
from tierbench.results.machine import CacheSize, CoreCache
from tierbench.results.schema import Clock, MemoryCurve, MemoryPoint
from views import plot_texts, sections_of

KIB, MIB = 2**10, 2**20
WHERE = {
    "device": "cpu",
    "backend": "native",
    "isa": "avx512",
    "threads": 1,
    "cpus": [0],
    "basis": "measured",
}
CACHES = {"L1": 32 * KIB, "L2": MIB, "L3": 32 * MIB}
SIZES = [8 * KIB << shift for shift in range(15)]


def clock(precision, gigahertz, ops_per_cycle=None, **changes):
    fields = WHERE | {"core_type": "core", "busy_cores": 1, "status": "ok"} | changes
    return Clock(precision=precision, hertz=gigahertz * 1e9, ops_per_cycle=ops_per_cycle, **fields)


def curve(kind, largest_bytes=SIZES[-1]):
    def point(size):
        if size > largest_bytes:
            return MemoryPoint(working_set_bytes=size, status="skipped", reason="raise --budget")
        seconds = [1e-9, 4e-9, 12e-9, 100e-9][sum(size > held for held in CACHES.values())]
        figures = {"latency_seconds": seconds} if kind == "latency" else {"bytes_per_second": 200 / seconds}
        return MemoryPoint(working_set_bytes=size, status="ok", **figures)

    caches = [CacheSize(name=name, capacity_bytes=size) for name, size in CACHES.items()]
    return MemoryCurve(kind=kind, caches=caches, huge_pages=False, points=list(map(point, SIZES)), **WHERE)


def described(**changes):
    caches = [
        CoreCache(core_type="core", name=name, capacity_bytes=size, cores=8 if name == "L3" else 1)
        for name, size in CACHES.items()
    ]
    facts = {
        "microarchitecture": "Zen 4",
        "virtual_machine": True,
        "hypervisor": "KVM",
        "core_caches": caches,
    }
    fields = {
        "host": results().host.model_copy(update=facts),
        "records": [],
        "clocks": [clock(None, 4), clock("fp32", 3, 64)],
        "memory_curves": [curve("bandwidth"), curve("latency")],
    }
    return results(**fields | changes)


def table(document, title):
    return next(each for each in sections_of(document) if isinstance(each, Table) and title in each.title)


def test_a_disturbed_working_set_does_not_stand_for_its_level():
    latency = curve("latency")
    spike = {"latency_seconds": 84e-9}
    points = [
        each.model_copy(update=spike if each.working_set_bytes == 4 * MIB else {}) for each in latency.points
    ]
    document = described(memory_curves=[latency.model_copy(update={"points": points})])
    assert "12.0 ns from L3" in sections_of(document)[1].lines[-1]


def test_the_answer_comes_before_any_table():
    terminal, page = sections_of(described()), sections_of(described(), page=True)
    assert terminal[1].lines == [
        "The microarchitecture is Zen 4, in a virtual machine (KVM).",
        "One core runs scalar code at up to 4.00 GHz.",
        "Its operations per cycle, on avx512, are 64.0 in fp32 at 3.00 GHz.",
        "Each core has 32 KiB of L1, 1 MiB of L2 and 32 MiB of L3 that 8 cores share.",
        "A load takes 1.00 ns from L1, 4.00 ns from L2, 12.0 ns from L3 and 100 ns from DRAM.",
    ]
    assert isinstance(page[1], Heading) and isinstance(page[2], Text) and page[2].lines == terminal[1].lines
    assert table(described(), "Latency")["cycles"] == ["4.00", "16.0", "48.0", "400"]
    assert not processor_summary(results())


def test_each_core_type_is_described_and_a_unit_without_a_probe_is_named():
    both = {"core_type": "P-core", "busy_cores": 2, "threads": 2, "cpus": [0, 1]}
    clocks = [
        clock(None, 4.5, **both),
        clock(None, 5, core_type="P-core"),
        clock("int8", 5, 128, core_type="P-core"),
        clock(None, 3, core_type="E-core", cpus=[1]),
    ]
    roofs = [roof("int8", 6.4e11).model_copy(update={"unprobed_units": ["SME"]})]
    document = described(clocks=clocks, roofs=roofs)
    fast, per_cycle, slow = processor_summary(document).lines[1:4]
    assert "P-core" in fast and "5.00 GHz" in fast and "E-core" in slow and "3.00 GHz" in slow
    assert "leave out SME" in per_cycle
    assert table(document, "Clock").rows == [
        ["scalar", "4.50", "5.00", "-", "3.00"],
        ["int8", "-", "5.00", "128", "-"],
    ]


def test_what_is_unknown_is_said_to_be_and_is_never_a_number():
    failed = clock(None, 1, status="failed", reason="the worker crashed").model_copy(update={"hertz": None})
    document = described(host=results().host, clocks=[failed], memory_curves=[curve("latency", MIB)])
    text = " ".join(processor_summary(document).lines)
    assert "is unknown" in text and "Nothing says whether" in text and "no measured clock" in text
    assert "caches are unknown" in text and "DRAM" not in text
    assert table(document, "Latency")["latency"] == ["1.00 ns", "4.00 ns", "-", "-"]
    (plot,) = memory_plots(document)
    assert "7 working sets: raise --budget" in plot.notes[0] and plot_texts(plot)
    assert not list(memory_plots(described(memory_curves=[curve("latency", 0)])))


def test_the_plot_marks_each_cache_and_states_the_pages():
    (plot,) = memory_plots(described())
    texts = plot_texts(plot)
    assert [texts.count(mark) for mark in ("L1, 32 KiB", "L2, 1 MiB", "L3, 32 MiB")] == [2, 2, 2]
    assert "on ordinary pages. TLB misses are included" in plot.notes[0]


def test_a_saved_file_is_drawn_and_exported(tmp_path):
    large_gemms = [record(), record(key="1", precision="int8")]  # these could make a plot of precisions
    (saved := tmp_path / "roofs.json").write_text(to_json(described(records=large_gemms)))
    assert "latency of a load, ns" in tierbench.report(saved, output=tmp_path / "memory.svg").read_text()
    points, clocks = (
        list(csv.DictReader(io.StringIO(tierbench.export(saved, table=name))))
        for name in ("memory", "clocks")
    )
    last = [points[-1][key] for key in ("kind", "working_set_bytes", "latency_seconds", "bytes_per_second")]
    assert last == ["latency", str(128 * MIB), "1e-07", ""]
    assert [each["ops_per_cycle"] for each in clocks] == ["", "64.0"]
