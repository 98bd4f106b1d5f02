"""What the contract doesn't cover in the TVM backend: other processors, its caches, threads and tuning."""

import ctypes
import json
import mmap
import os
import subprocess
import sys
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

from tierbench_kernels.backend import Constants, Options, UnavailableError
from tierbench_kernels.backends.tvm.cpu import Cpu, runnable_cpus
from tierbench_kernels.problem import ConvProblem, GemmProblem
from tierbench_kernels.reference import answer, random_operands
from tierbench_kernels.registry import open_backend
from tierbench_kernels.testing.checks import check, run

PRECISIONS = ["fp32", "int8", "ternary", "binary"]
SMALL = GemmProblem(m=24, n=40, k=70, precision="int8")

try:
    open_backend("tvm")
except UnavailableError as error:
    needs_tvm = pytest.mark.skip(reason=str(error))
else:
    from tierbench_kernels.backends.tvm import arithmetic, ir, pipeline, product, schedule, search, tuning
    from tierbench_kernels.backends.tvm.backend import TvmBackend

    needs_tvm = pytest.mark.usefixtures("own_cache")


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tvm")


@pytest.fixture
def own_cache(shared_folder, monkeypatch):
    """Kernels are shared between these tests, and the outcomes of searches are not."""
    monkeypatch.setenv("TIERBENCH_CACHE", str(shared_folder))
    for path in shared_folder.glob("*/*.json"):
        path.unlink()


def prepare(problem, **options):
    return open_backend("tvm", **options).prepare(problem, random_operands(problem, seed=1)[1])


def conv(precision, channels, filters, **more):
    shape = {"height": 9, "width": 11, "kernel": (3, 3), "padding": (1, 2, 0, 1)}
    return ConvProblem(channels=channels, filters=filters, precision=precision, **shape | more)


def in_a_new_process(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_without_tvm_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm", None)
    with pytest.raises(UnavailableError, match=r'pip install "\.\[tvm\]"'):
        open_backend("tvm")


def test_a_selector_is_refused():
    with pytest.raises(ValueError, match="no selector"):
        open_backend("tvm:avx2")


@needs_tvm
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("cpu", runnable_cpus(), ids=lambda cpu: cpu.isa)
def test_lesser_processors_get_the_same_answers(cpu, precision):
    backend = TvmBackend(Options(), replace(cpu, features=()))
    check(backend, conv(precision, 70, 61))
    check(backend, conv(precision, 3, 61))
    deep = GemmProblem(m=88, n=61, k=2100, precision=precision)  # every count of bits reaches its limit
    low, high = deep.types.weights.limits or (-1, 1)
    x, w = (np.full(o.shape, v, o.element.dtype) for o, v in ((deep.inputs[0], low), (deep.weights, high)))
    assert np.unique(run(backend, deep, [x], Constants(w))).tolist() == [deep.k * low * high]


@needs_tvm
@pytest.mark.parametrize(
    ("precision", "instruction"), [("fp32", "fmla"), ("int8", "sdot"), ("ternary", "cnt"), ("binary", "cnt")]
)
def test_arm_kernels_compile_to_the_right_instruction(precision, instruction):
    cpu = Cpu("neon", 4, 32, features=("dotprod",))
    op = arithmetic.arithmetic_for(precision, cpu, lanewise=False)
    target = cpu.target | {"mtriple": "aarch64-linux-gnu"}
    module = ir.build(product.product, (op, schedule.Tile(4, 2, True), False), target)
    assert module.inspect_source("asm").count(f"\t{instruction}\t") >= 8


@needs_tvm
@pytest.mark.parametrize("precision", PRECISIONS)
def test_arrays_may_be_misaligned_and_inputs_read_only(precision):
    def misaligned(values):
        memory = np.empty(values.nbytes + 128, np.uint8)
        start = -memory.ctypes.data % 64 + values.itemsize
        copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
        copy[...] = values
        return copy

    problem = GemmProblem(m=24, n=64, k=128, constant=False, precision=precision)
    inputs, constants = random_operands(problem, seed=1)
    inputs = [misaligned(values) for values in inputs]
    for values in inputs:
        values.flags.writeable = False
    output = misaligned(np.zeros(problem.output.shape, problem.output.element.dtype))
    prepare(problem).bind(inputs, output)()
    assert answer(problem, inputs, constants).mismatch(output) is None


def before_a_guard_page(values):
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - values.nbytes : size].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@needs_tvm
@pytest.mark.parametrize("precision", PRECISIONS)
def test_ragged_edges_stay_within_their_arrays(precision):
    for problem in [
        GemmProblem(m=23, n=61, k=37, constant=False, precision=precision),
        conv(precision, 3, 61, padding=(0, 0, 0, 0)),
        conv(precision, 61, 61, groups=61, padding=(0, 0, 0, 0)),
    ]:
        inputs, constants = random_operands(problem, seed=1)
        weights = None if constants.weights is None else before_a_guard_page(constants.weights)
        output = before_a_guard_page(np.zeros(problem.output.shape, problem.output.element.dtype))
        step = open_backend("tvm").prepare(problem, Constants(weights))
        step.bind([before_a_guard_page(values) for values in inputs], output)()
        assert answer(problem, inputs, constants).mismatch(output) is None


@needs_tvm
@pytest.mark.parametrize(("precision", "bits"), [("fp32", 32), ("ternary", 2), ("binary", 1)])
def test_weights_are_stored_at_their_width_and_once_for_any_rows(precision, bits):
    backend = open_backend("tvm")
    problems = [GemmProblem(m=m, n=192, k=256, precision=precision) for m in (1, 24)]
    constants = random_operands(problems[0], seed=1)[1]
    for problem in problems:
        assert backend.prepare(problem, constants).weight_bytes == 192 * (256 * bits // 8 + 4)
        check(backend, problem, (random_operands(problem, seed=1)[0], constants))
    assert len(constants._packed) == 1


COUNT_COMPILATIONS = """
import json, os, sys
import numpy as np
import tierbench_kernels as tk
from tierbench_kernels.registry import open_backend

def state():
    return sys.excepthook, dict(os.environ), getattr(os, "sched_getaffinity", int)(0), "torch" in sys.modules

before = state()
open_backend("tvm")
from tierbench_kernels.backends.tvm import ir
built, build = [], ir.build
ir.build = lambda kernel, *rest: built.append(kernel.__name__) or build(kernel, *rest)
y = tk.Gemm(np.ones((9, 5)), backend="tvm", threads=2)(np.ones((1, 9)))
assert y.tolist() == [[9] * 5] and state() == before
print(json.dumps(sorted(built)))
"""


@needs_tvm
def test_a_second_process_compiles_only_what_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("TIERBENCH_CACHE", str(tmp_path))
    assert in_a_new_process(COUNT_COMPILATIONS) == ["pack", "product"]
    (library,) = tmp_path.glob("*/product-*.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert in_a_new_process(COUNT_COMPILATIONS) == ["product"]
    assert in_a_new_process(COUNT_COMPILATIONS) == []


@needs_tvm
def test_compile_time_goes_to_the_step_that_needed_the_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("TIERBENCH_CACHE", str(tmp_path))
    first, other_shape = (prepare(GemmProblem(m=1, n=3, k=k)) for k in (5, 900))
    assert first.compile_seconds > other_shape.compile_seconds == 0


@needs_tvm
@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="hardware: no affinity on this system")
def test_each_backend_has_its_own_threads_on_its_own_cpus():
    def threads():
        return set(map(int, os.listdir("/proc/self/task")))  # noqa: PTH208

    mine, backends = os.sched_getaffinity(0), []
    for count in (2, 5):
        cpus = [sorted(mine)[i % len(mine)] for i in range(count)]
        backends.append(open_backend("tvm", count, cpus))
        before = threads()
        backends[-1].time([])
        assert sorted(tuple(os.sched_getaffinity(t)) for t in threads() - before) == sorted(zip(cpus))
        check(backends[-1], SMALL)
    assert os.sched_getaffinity(0) == mine


AFTER_A_FORK = """
import os, signal
import numpy as np
import tierbench_kernels as tk

dense = tk.Gemm(np.ones((9, 5)), backend="tvm", threads=2)
if os.fork() == 0:
    signal.alarm(60)
    print(dense(np.ones((1, 9))).tolist(), flush=True)
    os._exit(0)
os.wait()
"""


@needs_tvm
def test_a_forked_process_starts_its_own_threads():
    assert in_a_new_process(AFTER_A_FORK) == [[9] * 5]


@needs_tvm
def test_a_real_search_is_kept_and_reused():
    tuned = prepare(SMALL, tune_trials=10)
    assert tuned.tune_seconds > 0 and tuned.variant.endswith(("hand", "tuned"))
    for trials in (0, 10):
        again = prepare(SMALL, tune_trials=trials)
        assert (again.variant, again.tune_seconds) == (tuned.variant, 0)
    check(open_backend("tvm"), SMALL)


def search_finds(monkeypatch, seconds_by_hand, seconds_found):
    """The search proposes one schedule, and a fake clock decides the final."""
    found = schedule.Schedule(schedule.Tile(3, 1, False), block_rows=6, block_steps=5)
    times = cycle([seconds_by_hand, seconds_found])
    monkeypatch.setattr(search, "search", lambda *_: [found])
    monkeypatch.setattr(tuning, "_seconds", lambda *_: next(times))


@needs_tvm
@pytest.mark.parametrize(("seconds", "origin"), [(0.5, "tuned"), (0.999, "hand"), (2.0, "hand")])
def test_the_faster_schedule_is_kept_for_that_problem_and_thread_count(monkeypatch, seconds, origin):
    search_finds(monkeypatch, 1.0, seconds)
    assert prepare(SMALL, tune_trials=1).variant.endswith(origin)
    assert prepare(SMALL).variant.endswith(origin)
    assert prepare(SMALL, threads=2).variant.endswith("hand")
    check(open_backend("tvm"), SMALL)


@needs_tvm
@pytest.mark.parametrize("damage", [('"block_steps": 5', '"block_steps": 0'), ("}", "")])
def test_a_damaged_record_gives_way_to_the_hand_schedule(monkeypatch, shared_folder, damage):
    search_finds(monkeypatch, 1.0, 0.5)
    assert prepare(SMALL, tune_trials=1).variant.endswith("tuned")
    (record,) = shared_folder.glob("*/*.json")
    record.write_text(record.read_text().replace(*damage))
    assert prepare(SMALL).variant.endswith("hand")


@needs_tvm
def test_a_schedule_that_computes_nothing_fails_the_search(monkeypatch):
    search_finds(monkeypatch, 1.0, 0.5)
    blocking = pipeline.blocking
    monkeypatch.setattr(
        pipeline,
        "blocking",
        lambda s, *rest: blocking(s, *rest) | ({} if s.tile.prefetch else {"row_blocks": 0}),
    )
    with pytest.warns(UserWarning, match="outputs are wrong"):
        assert prepare(SMALL, tune_trials=1).variant.endswith("hand (search failed)")
    assert prepare(SMALL).variant.endswith("hand")


@needs_tvm
def test_without_xgboost_the_hand_schedule_stays(monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.warns(UserWarning, match="xgboost"):
        assert prepare(SMALL, tune_trials=1).variant.endswith("hand (search failed)")
