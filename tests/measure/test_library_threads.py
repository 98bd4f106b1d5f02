"""Each library's own default thread count, on invented machines."""

import pytest

import fake_machines
import tierbench
from tierbench.measure import backends
from tierbench.measure.library_threads import default_threads
from tierbench_kernels.caches import allowed_cpus

LIBRARIES = ("numpy", "onnxruntime", "torch", "openvino")


def hybrid(fast, efficient, low_power=0):
    """The fast cores have SMT."""
    first, last = 2 * fast, 2 * fast + efficient
    cores = [
        *([cpu, cpu + 1] for cpu in range(0, first, 2)),
        *([cpu] for cpu in range(first, last + low_power)),
    ]
    types = {"core": range(first), "atom": range(first, last), "lowpower": range(last, last + low_power)}
    listed = {f"sys/devices/cpu_{name}/cpus": fake_machines.listing(cpus) for name, cpus in types.items()}
    return fake_machines.sockets(cores) | listed


@pytest.mark.parametrize(
    ("files", "allowed", "counts", "openvino_int8"),
    [
        (fake_machines.sockets([[0], [1], [2]]), None, [3, 3, 3, 3], 3),
        (fake_machines.sockets([[0, 2], [1, 3]]), None, [4, 2, 2, 2], 2),
        (fake_machines.sockets([[0, 2], [1, 3]]), [0, 1, 2], [3, 2, 2, 2], 2),
        (fake_machines.two_sockets(4), None, [16, 8, 8, 4], 4),
        (hybrid(8, 4), None, [20, 12, 12, 8], 8),
        (hybrid(8, 16), None, [32, 24, 24, 24], 8),
        (hybrid(2, 8, low_power=2), None, [14, 12, 12, 10], 10),
        (hybrid(4, 4), [8, 9, 10], [3, 3, 3, 3], 3),
    ],
    ids=["plain", "SMT", "part", "sockets", "i7-12700", "i9-13900", "Ultra 165U", "E-cores alone"],
)
def test_each_library_s_rule(tmp_path, files, allowed, counts, openvino_int8):
    host = fake_machines.host(tmp_path, files, allowed)
    assert [default_threads(name, host) for name in LIBRARIES] == counts
    assert default_threads("openvino", host, "int8") == openvino_int8


@pytest.mark.parametrize("change", [{"threads": 3}, {"threads": 3, "topology": []}], ids=["quota", "unknown"])
def test_no_count_exceeds_what_the_run_may_use(tmp_path, change):
    host = fake_machines.host(tmp_path, fake_machines.two_sockets(4)).model_copy(update=change)
    assert {default_threads(name, host) for name in LIBRARIES} == {3}


@pytest.fixture
def one_core_with_smt(tmp_path, monkeypatch):
    if not backends.can_pin() or len(allowed_cpus()) < 2:
        pytest.skip("hardware: needs two CPUs to pin workers to")
    files = fake_machines.sockets([list(allowed_cpus()[:2])])
    monkeypatch.setattr(
        backends, "read_host", lambda allowed=None: fake_machines.host(tmp_path, files, allowed)
    )


@pytest.mark.usefixtures("one_core_with_smt")
def test_a_network_runs_on_the_library_s_count_beside_ours():
    records = tierbench.network("mlp", backends=["native", "onnxruntime"], budget_seconds=0.01).records
    assert [(r.backend, r.threads) for r in records] == [
        ("native", 2),
        ("onnxruntime", 2),
        ("onnxruntime", 1),
    ]
    assert all(record.status == "ok" and record.bound_seconds for record in records)
    note = "onnxruntime takes 1 thread by default on this machine"
    assert [note in record.notes for record in records] == [False, False, True]


@pytest.mark.usefixtures("one_core_with_smt")
@pytest.mark.parametrize(("threads", "counts"), [([], [2, 1]), (["all"], [2])])
def test_a_kernel_does_too_unless_threads_are_named(threads, counts):
    records = tierbench.kernels(
        gemms=["8x8x8"], backends=["onnxruntime"], precisions=["fp32"], threads=threads, budget_seconds=0.01
    ).records
    assert [record.threads for record in records] == counts
    assert all(record.bound_seconds for record in records)
