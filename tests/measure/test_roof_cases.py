"""Whole runs on invented machines, whose CPUs stand for real ones so that workers can be pinned to them."""

import shlex

import psutil
import pytest

import fake_backend
import fake_machines
import tierbench
from fake_backend import CURSED_M, OPS_PER_SECOND, UNIT_OPS_PER_SECOND
from fake_results import roof as fake_roof
from tierbench.cli import main
from tierbench.measure import backends, roof_cases
from tierbench.measure.cases import open_cases
from tierbench.measure.library_roofs import time_large_gemms
from tierbench.measure.records import gather, roofs
from tierbench.measure.request import Request
from tierbench.results import read_results
from tierbench_kernels.backend import UnavailableError
from tierbench_kernels.caches import allowed_cpus
from tierbench_kernels.problem import GemmProblem
from tierbench_kernels.registry import open_backend

pytestmark = pytest.mark.skipif(
    not backends.can_pin() or len(allowed_cpus()) < 2, reason="hardware: needs two CPUs to pin workers to"
)
FIRST, SECOND = (allowed_cpus() * 2)[:2]
PLAIN = fake_machines.sockets([[FIRST], [SECOND]])
HYBRID = PLAIN | {"sys/devices/cpu_core/cpus": SECOND, "sys/devices/cpu_atom/cpus": FIRST}
NUMA = fake_machines.sockets([[FIRST]], [[SECOND]])
SME = PLAIN | fake_machines.cpuinfo("sme", "Features")
QUICK = {"precisions": ["int8"], "budget_seconds": 0.01}


@pytest.fixture(autouse=True)
def diary(tmp_path, monkeypatch):
    monkeypatch.delenv("TIERBENCH_ISA", raising=False)
    monkeypatch.setattr(roofs, "installed", lambda name: False)
    monkeypatch.setenv("FAKE_SLOW_CPU", str(FIRST))
    return fake_backend.install(tmp_path, monkeypatch)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def machine(files):
        monkeypatch.setattr(
            backends, "read_host", lambda allowed=None: fake_machines.host(tmp_path / "root", files, allowed)
        )

    return machine


def int8_roofs(results, source="probe"):
    return [roof for roof in results.roofs if (roof.name, roof.source) == ("int8", source)]


def test_each_core_type_has_its_own_roofs_and_the_curve_starts_on_the_fastest(machine):
    machine(HYBRID)
    results = tierbench.roofs(backends=["fake:cpu"], **QUICK)
    assert [(r.placement, r.cpus, r.work_per_second / OPS_PER_SECOND) for r in int8_roofs(results)] == [
        ("1 P-core", [SECOND], 1),
        ("1 P-core, 1 E-core", [SECOND, FIRST], 1.5),
        ("1 E-core", [FIRST], 0.5),
    ]
    assert [(p.name, p.threads, p.speedup, p.efficiency) for p in results.scaling if p.threads > 1] == [
        ("DRAM", 2, 1, 0.5),
        ("int8", 2, 1.5, 0.75),
    ]


def test_each_node_has_its_own_roofs_once_and_another_device_only_those_asked_for(machine):
    machine(NUMA)
    results = tierbench.roofs(backends=["fake:cpu", "fake"], **QUICK)
    memory = [(roof.device, roof.placement) for roof in results.roofs if roof.name == "DRAM"]
    assert [where for device, where in memory if device == "cpu"] == ["node 0", "nodes 0-1", "node 1"]
    assert [where for device, where in memory if device == "fake"] == ["node 0", "nodes 0-1"]


def test_a_set_that_is_only_on_the_curve_probes_little_and_has_no_roofs(machine, monkeypatch):
    machine(PLAIN)
    one, two = backends.CpuSet(1, (FIRST,)), backends.CpuSet(2, (FIRST, SECOND))
    monkeypatch.setattr(
        roof_cases, "cpu_sets_to_measure", lambda host, threads: {one: "asked", two: "scaling"}
    )
    results = tierbench.roofs(backends=["fake:cpu"], budget_seconds=0.01)
    assert {roof.threads for roof in results.roofs} == {1}
    assert {point.name for point in results.scaling if point.threads == 2} == {"fp32", "DRAM"}


def test_workers_take_shifts_in_little_memory_and_a_set_that_cannot_fit_is_named(machine, monkeypatch):
    machine(NUMA)
    monkeypatch.setattr(roof_cases, "free_bytes", lambda host: 15 * 10**9)
    monkeypatch.setattr(roof_cases, "dram_buffer_bytes", lambda cpus: len(cpus) * 10**10)
    before, most_open = len(psutil.Process().children()), 0

    def count(progress):
        nonlocal most_open
        most_open = max(most_open, (len(psutil.Process().children()) - before) / 3)  # each has two guards

    results = tierbench.roofs(backends=["fake:cpu"], progress=count, **QUICK)
    assert [(roof.placement, roof.status) for roof in int8_roofs(results)] == [
        ("node 0", "ok"),
        ("node 1", "ok"),
    ]
    assert most_open == 1
    assert "have no roofs: their workers need about 20," in results.warnings[0]


def test_a_case_is_pinned_keyed_bounded_and_reproduced_by_its_own_cpus(machine, diary, tmp_path):
    def timed(files, **choice):
        machine(files)
        return tierbench.kernels(gemms=["200x200x200"], backends=["fake:cpu"], **choice, **QUICK).records[0]

    plain, fast, slow = timed(PLAIN, threads=[1]), timed(HYBRID, threads=[1]), timed(HYBRID, cpus=[FIRST])
    assert (slow.threads, slow.cpus, slow.placement) == (1, [FIRST], "1 E-core")
    assert diary("open")[-1]["cpus"] == [FIRST]
    assert plain.key == fast.key != slow.key
    assert slow.bound_seconds == pytest.approx(2 * fast.bound_seconds)

    assert main([*shlex.split(slow.command)[1:], "--budget", "0.01", "-o", str(tmp_path / "r.json")]) == 0
    (again,) = read_results(tmp_path / "r.json").records
    assert (again.key, again.cpus) == (slow.key, slow.cpus)


@pytest.fixture
def fast_library(monkeypatch):
    monkeypatch.setitem(roofs.LIBRARIES, "fake:unit", ("int8",))
    monkeypatch.setattr(roofs, "installed", lambda name: name == "fake:unit")


@pytest.mark.usefixtures("fast_library")
@pytest.mark.parametrize(("files", "units"), [(SME, ["SME"]), (PLAIN, [])], ids=["a unit", "none detected"])
def test_roofs_times_a_large_gemm_whose_rate_is_the_device_s_roof(machine, files, units):
    machine(files)
    results = tierbench.roofs(threads=[1], precisions=["int8"], budget_seconds=0.01)
    (record,), (probe,), (shown,) = results.records, int8_roofs(results), int8_roofs(results, "library")
    assert (record.shape, record.precision, record.status) == ("1024x1024x1024", "int8", "ok")
    assert (shown.backend, shown.record_key, shown.unprobed_units) == ("fake", record.key, units)
    assert shown.work_per_second == pytest.approx(UNIT_OPS_PER_SECOND)
    assert (probe.backend, probe.unprobed_units, probe.caveat) == ("native", units, None)

    def bound(device):
        return tierbench.predict("resnet18", precisions=["int8"], device=device).predictions[0].bound_seconds

    probes_alone = [roof for roof in results.roofs if roof.source == "probe"]
    assert bound(results) < bound(results.model_copy(update={"roofs": probes_alone}))


@pytest.mark.usefixtures("fast_library")
def test_a_profile_has_the_library_s_roof_which_lowers_its_bounds_and_leaves_its_estimates(machine):
    machine(PLAIN)
    profile = tierbench.calibrate(backends=["native"], threads=[1], **QUICK)
    (shown,) = int8_roofs(profile, "library")
    assert shown.work_per_second == pytest.approx(UNIT_OPS_PER_SECOND)
    assert {record.tier for record in profile.records} == {3}
    plain = profile.model_copy(update={"roofs": [roof for roof in profile.roofs if roof.source == "probe"]})
    raised, probed = (
        tierbench.predict(
            profile.records[0].model, precisions=["int8"], batches=[64], device=each
        ).predictions[0]
        for each in (profile, plain)
    )
    assert raised.bound_seconds < probed.bound_seconds
    assert raised.estimate_seconds == pytest.approx(probed.estimate_seconds, rel=0.05)


@pytest.mark.usefixtures("fast_library")
@pytest.mark.parametrize(("spec", "gemms"), [("native", 1), ("native:portable", 0)])
def test_no_library_is_timed_for_native_held_to_an_instruction_set(machine, spec, gemms):
    machine(PLAIN)
    with open_cases(Request(backends=[spec], budget_seconds=0.01), None) as cases:
        cases.backends.open(spec, backends.CpuSet(1, (FIRST,)))
        assert len(time_large_gemms(cases, [fake_roof("int8", 1e9, cpus=[FIRST])], ["fake:unit"])) == gemms


def test_a_library_s_network_that_beats_its_bound_has_the_library_s_gemm_timed(machine, monkeypatch):
    """ONNX Runtime is real, and the probes are made to look a thousand times too slow."""

    def slowed(cases, log):
        return [
            (target, roof.model_copy(update={"work_per_second": roof.work_per_second / 1e3}))
            if roof.kind == "compute"
            else (target, roof)
            for target, roof in roofs.probed_roofs(cases, log)
        ]

    machine(PLAIN)
    monkeypatch.setattr(roofs, "installed", lambda name: True)
    monkeypatch.setattr(gather, "probed_roofs", slowed)
    results = tierbench.network("mlp", backends=["onnxruntime"], threads=[1], budget_seconds=0.01)
    (record,), (shown,) = results.records, (roof for roof in results.roofs if roof.source == "library")
    assert (shown.backend, shown.name) == ("onnxruntime", "fp32")
    assert record.bound_seconds < 10 * record.seconds


def test_native_is_held_to_a_faster_library_s_roof_and_an_inexact_library_sets_no_roof(machine):
    def timed(files, m):
        machine(files)
        problems = [GemmProblem(m=m, n=256, k=256)]
        return tierbench.kernels(problems=problems, backends=["native", "fake:unit"], threads=[1], **QUICK)

    results = timed(PLAIN, 256)
    (native, library), (probe,) = results.records, int8_roofs(results)
    (shown,) = int8_roofs(results, "library")
    assert shown.work_per_second > probe.work_per_second
    for record in (native, library):  # the roof is so high that memory is their limit
        assert record.limit != "compute"

    wrong = timed(SME, CURSED_M)
    assert (wrong.records[1].status, int8_roofs(wrong, "library")) == ("inexact", [])
    assert "Install the openvino or torch extra" in int8_roofs(wrong)[0].caveat


@pytest.mark.parametrize("name", list(roofs.LIBRARIES))
def test_the_table_of_libraries_matches_what_they_offer(name):
    try:
        backend = open_backend(name)
    except UnavailableError as error:
        pytest.skip(str(error))
    offered, listed = set(backend.capabilities.precisions["gemm"]), set(roofs.LIBRARIES[name])
    assert listed - {"bf16", "fp16"} <= offered <= listed  # 16-bit floats depend on the processor


def test_the_large_gemm_grows_with_the_threads_up_to_a_limit():
    assert [roof_cases.large_gemm("int8", threads).m for threads in (1, 4, 192)] == [1024, 2048, 4096]
