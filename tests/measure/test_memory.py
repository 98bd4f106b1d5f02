import tracemalloc

import pytest

from tierbench.host.preemption import PreemptionDetector
from tierbench.measure.jobs import KernelJob, NetworkJob, Target, Task
from tierbench.measure.memory import need, split
from tierbench.measure.worker.kernel import Kernel, Operands
from tierbench.models.spec import ModelSpec
from tierbench_kernels.problem import AttentionProblem, ConvProblem, GemmProblem
from tierbench_kernels.registry import open_backend


def tasks(size, precisions=("fp32", "int8")):
    problems = [GemmProblem(m=size, n=size, k=size, precision=precision) for precision in precisions]
    return [Task(Target(spec), KernelJob(problem)) for spec in ("a", "b") for problem in problems]


def test_groups_fit_and_keep_a_shape_together():
    shapes = [tasks(100), tasks(101), tasks(102)]
    interleaved = [task for rivals in zip(*shapes, strict=True) for task in rivals]
    groups, too_large = split(interleaved, need(shapes[0] + shapes[1]).peak_bytes)
    assert (groups, too_large) == ([shapes[0] + shapes[1], shapes[2]], {})


def test_a_large_shape_splits_by_precision_and_never_by_backend():
    groups, _ = split(tasks(100), need(tasks(100, ["fp32"])).peak_bytes)
    assert groups == [tasks(100, ["fp32"]), tasks(100, ["int8"])]


def test_what_fits_nowhere_is_set_aside():
    groups, too_large = split(tasks(10**6) + tasks(10), 10**9)
    assert (groups, set(too_large)) == ([tasks(10)], set(tasks(10**6)))


@pytest.mark.parametrize(
    "problem",
    [
        GemmProblem(m=1, n=1000, k=1000),
        GemmProblem(m=1000, n=1000, k=2),
        GemmProblem(m=1000, n=2, k=1000),
        ConvProblem(height=60, width=60, channels=32, filters=4, kernel=(5, 5), padding=(2, 2, 2, 2)),
        ConvProblem(height=60, width=60, channels=64, filters=64, groups=64, kernel=(3, 3)),
    ],
    ids=str,
)
def test_the_estimate_covers_what_is_really_allocated(problem):
    job, backend = KernelJob(problem, cache="cold"), open_backend("numpy")
    tracemalloc.start()
    try:
        Kernel(backend, job, Operands(problem, 0), lambda: 1.0, PreemptionDetector())
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes <= need([Task(Target("numpy"), job)]).peak_bytes <= 3 * peak_bytes


def test_a_large_network_on_our_executor_needs_under_three_copies_of_its_weights():
    job = NetworkJob(ModelSpec("large.onnx"), ops=1, weight_bytes=3 * 10**9, activation_bytes=0)
    native, library = (need([Task(Target(name), job)]).peak_bytes for name in ("native", "onnxruntime"))
    assert 2 * job.weight_bytes < native < 3 * job.weight_bytes < library


def test_attention_is_not_charged_for_scores_that_nothing_stores():
    sizes = {"queries": 8192, "keys": 8192, "key_depth": 64, "value_depth": 64}
    problem = AttentionProblem(heads=8, key_heads=8, scale=1, **sizes)
    assert need([Task(Target("native"), KernelJob(problem))]).peak_bytes < 10**9
