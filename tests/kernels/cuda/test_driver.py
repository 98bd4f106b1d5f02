"""The code that drives a card, on a stand-in for CuPy; and that stand-in, against the real CuPy."""

import dataclasses
import gc
import inspect
import re
import sys
import warnings

import numpy as np
import pytest

import cupy_stand_in
from cuda_emulator import SM_80
from tierbench_kernels.backend import UnavailableError
from tierbench_kernels.backends.cuda import compiling, cupy_gpu, graph_cache
from tierbench_kernels.backends.cuda.cupy_gpu import NOTHING, open_gpu
from tierbench_kernels.backends.cuda.gpu import Kernel, Launch
from tierbench_kernels.problem import Epilogue, GemmProblem
from tierbench_kernels.registry import open_backend
from tierbench_kernels.testing.checks import check

ONE = (1, 1, 1)


@pytest.fixture
def machine(monkeypatch):
    return cupy_stand_in.install(monkeypatch, dataclasses.replace(SM_80, memory_bytes=100 << 20), count=2)


@pytest.fixture
def real():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("cupy").cuda


def empty(gpu, shared_bytes=0):
    return gpu.bind([Launch(NOTHING, ONE, ONE, (), shared_bytes)])


def test_two_cards_take_turns_with_structs_scalars_and_null_pointers(machine):
    backends = [open_backend("cuda:1"), open_backend("cuda")]
    for backend in backends:
        check(backend, GemmProblem(m=9, n=5, k=33, epilogue=Epilogue(bias=True, low=0.0)))
    assert [(each.device, each.accelerator.pci_address) for each in backends] == [
        ("cuda:1", "0000:02:00.0"),
        ("cuda:0", "0000:01:00.0"),
    ]


def test_each_timed_call_runs_once_behind_a_closed_gate(machine):
    gpu, gates = open_gpu(None), []
    calls, hold = [empty(gpu)] * 3, gpu._hold
    gpu._hold = lambda: (gates.append(gpu._gate_open.value), hold())
    assert [gpu.time(calls), gpu.time(calls)] == pytest.approx([3e-6, 3e-6])
    assert machine.ran == ["hold", *["nothing"] * 3] * 2
    assert (machine.graphs_made, gates, gpu._gate_open.value) == (1, [0, 0], 1)


def test_the_least_recently_used_graph_goes(machine, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_CALLS", 4)
    gpu = open_gpu(None)
    call = empty(gpu)
    for count in (1, 2, 1, 3, 1, 2):
        gpu.time([call] * count)
    assert machine.graphs_made == 4


def test_a_call_that_fails_ends_its_capture(machine):
    gpu = open_gpu(None)
    with pytest.raises(AssertionError, match="while capturing"):
        gpu.time([gpu.wait])
    assert gc.isenabled() and gpu.time([empty(gpu)]) > 0


def test_a_timed_call_takes_its_memory_and_its_graphs_with_it(machine):
    gpu = open_gpu(None)
    kept, before = empty(gpu), len(machine.memories)
    dropped = gpu.copy(gpu.allocate(4096), gpu.allocate(4096))
    for calls in ([kept], [dropped], [kept, dropped]):
        gpu.time(calls)
    assert (len(machine.memories), len(machine.graphs)) == (before + 2, 3)
    del dropped, calls
    assert (len(machine.memories), len(machine.graphs)) == (before, 1)


def test_a_new_call_never_gets_the_graph_of_a_dead_one(machine):
    class Slotted:  # it takes no weak reference
        __slots__ = ("call",)

        def __call__(self):
            self.call()

    gpu = open_gpu(None)
    for count in (1, 2, 3):
        slotted = Slotted()
        slotted.call = gpu.bind([Launch(NOTHING, ONE, ONE, ())] * count)
        assert [gpu.time([slotted]), gpu.time([slotted.call])] == pytest.approx([count * 1e-6] * 2)
        del slotted


def test_garbage_is_collected_before_memory_runs_out(machine):
    gpu = open_gpu(None)
    cycle = [gpu.allocate(80 << 20)]
    cycle.append(cycle)
    del cycle
    kept = gpu.allocate(70 << 20)
    with pytest.raises(MemoryError, match=r"50\.0 MiB more are needed, and 30\.0 of 100 MiB are free"):
        gpu.allocate(50 << 20)
    with pytest.raises(MemoryError):
        gpu.allocate(1 << 70)
    assert kept.nbytes == 70 << 20


def test_shared_memory_is_opted_in_to_and_never_out_of(machine):
    gpu = open_gpu(None)
    for call in [empty(gpu, 90 << 10), empty(gpu, 60 << 10)]:
        call()
    gpu.wait()
    assert machine.ran == ["nothing"] * 2


def test_a_copy_that_does_not_fit_is_refused(machine):
    gpu = open_gpu(None)
    for values in (np.zeros(17, np.int8), np.zeros(8, np.int8)[::2]):
        with pytest.raises(ValueError, match="contiguous array of at most 16"):
            gpu.write(gpu.allocate(16), values)


def test_the_flush_and_the_probes_do_what_they_are_named_for(machine, monkeypatch):
    monkeypatch.setattr(cupy_gpu, "TRANSFER_BYTES", 4096)
    gpu = open_gpu(None)
    calls = {"flush": gpu.evictor()} | {probe.name: probe.call for probe in gpu.probes()}
    gc.collect()
    done = {}
    for name, call in calls.items():
        call()
        gpu.wait()
        done[name] = machine.ran[-1]
    assert done == {
        "flush": "sweep",
        **dict.fromkeys(["pinned to device", "pageable to device"], "copy 1"),
        **dict.fromkeys(["pinned to host", "pageable to host"], "copy 2"),
        **dict.fromkeys(["queued", "round trip"], "nothing"),
    }


def test_a_fault_sticks(machine):
    gpu = open_gpu(None)
    machine.fault = 700
    with pytest.raises(RuntimeError, match=r"IllegalAddress.*only a new process"):
        gpu.wait()


@pytest.mark.parametrize(
    ("state", "spec", "reason"),
    [
        ({"fault": 35, "driver_version": 0}, "cuda", "no NVIDIA driver"),
        ({"fault": 35, "driver_version": 12040}, "cublas", "stops at CUDA 12.4"),
        ({"fault": 100}, "cuda", "NoDevice.*CUDA_VISIBLE_DEVICES"),
        ({}, "cublas:2", "no card 2: CUDA sees cards 0 to 1"),
    ],
)
def test_what_is_missing_is_named(machine, state, spec, reason):
    vars(machine).update(state)
    with pytest.raises(UnavailableError, match=reason):
        open_backend(spec)


def test_missing_libraries_and_bad_selectors(machine, monkeypatch):
    with pytest.raises(ValueError, match="by its number"):
        open_backend("cuda:-1")

    def missing():
        raise RuntimeError("CuPy failed to load libnvrtc.so.13")

    sys.modules["cupy"].cuda.nvrtc.getVersion = missing
    with pytest.raises(UnavailableError, match=r"NVRTC cannot be loaded.*cuda13"):
        open_backend("cuda")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(UnavailableError, match=r"CuPy cannot be imported.*cuda13"):
        open_backend("cuda")


def test_cards_that_nvrtc_does_not_know(machine):
    assert [compiling.target(each) for each in (80, 86, 120)] == ["sm_80", "compute_80", "compute_90"]
    with pytest.raises(UnavailableError, match="sm_75 and later, not sm_61"):
        compiling.target(61)


@pytest.mark.cupy
def test_the_cache_follows_headers_and_outlives_damage(real, tmp_path, monkeypatch):
    monkeypatch.setenv("TIERBENCH_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.cu").write_text('#include "a.cuh"\nextern "C" __global__ void a(int* x) { *x = N + M; }')

    def image(header):
        (tmp_path / "a.cuh").write_text(header)
        return compiling.compile_kernel(Kernel("a.cu", "a", (("M", 1),)), 80, tmp_path).image

    first = image("#define N 1")
    (kept,) = (tmp_path / "cache").glob("*/compiled")
    kept.write_bytes(kept.read_bytes()[:-9])
    assert first.startswith(b"\x7fELF") and image("#define N 1") == first != image("#define N 2")
    with pytest.raises(RuntimeError, match='"N" is undefined'):
        image("")


def test_the_real_cupy_opens_a_card_or_says_why_not(real):
    try:
        assert open_gpu(None).card.multiprocessors > 0
    except UnavailableError as error:
        assert re.search("driver|nvidia-smi", str(error))


def parameters(function):
    """The names of a real function's parameters, and of those without a default."""
    try:
        found = [str(each) for each in inspect.signature(function).parameters.values()]
    except ValueError:  # Cython puts the signature first in the docstring
        found = re.search(r"\((.*?)\)", function.__doc__)[1].split(",")
    found = [each for each in found if each.strip() not in ("", "self")]
    names = [re.split("[=:]", each)[0].split()[-1] for each in found]
    return names, [name for name, each in zip(names, found, strict=True) if "=" not in each]


def compare(ours, theirs, path):
    if isinstance(ours, int):
        assert ours == theirs, path
        return 1
    if isinstance(ours, type) and issubclass(ours, Exception):
        assert issubclass(theirs, RuntimeError), path
        return 1
    if inspect.isfunction(ours) or "__init__" in vars(ours) and path != "cuda.Graph":  # noqa: RUF021
        (used, _), (names, needed) = parameters(ours), parameters(theirs)
        by_keyword = any(
            each.kind == each.KEYWORD_ONLY for each in inspect.signature(ours).parameters.values()
        )
        assert set(needed) <= set(used) <= set(names) and (by_keyword or used == names[: len(used)]), path
    members = [name for name in vars(ours) if name[0] != "_" and name not in ("put", "drain")]
    return 1 + sum(compare(getattr(ours, name), getattr(theirs, name), f"{path}.{name}") for name in members)


def test_every_name_constant_and_signature_of_the_stand_in_is_cupys(real):
    assert compare(cupy_stand_in.cupy_cuda(cupy_stand_in.Machine(SM_80)), real, "cuda") > 45
    assert hasattr(real.function.Function, "ptr") and hasattr(real.Memory, "ptr")
    for status, name in cupy_stand_in.ERRORS.items():
        error = real.runtime.CUDARuntimeError(status)
        assert error.status == status and str(error).startswith(f"cudaError{name}:")
