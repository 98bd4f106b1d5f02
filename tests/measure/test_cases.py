import pytest

import fake_backend
import tierbench
from tierbench.measure.backends import OpenBackend
from tierbench.measure.cases import Cases
from tierbench.measure.jobs import BackendFacts, Target
from tierbench.measure.models import load_models
from tierbench.measure.request import Request
from tierbench_kernels.backend import Capabilities
from tierbench_kernels.problem import problem_from_dict

FUSING = Capabilities({"gemm": ("fp32",), "conv": ("fp32",)}, ("scale", "bias", "residual", "clip"))


def planned(name, cache_bytes, caches=()):
    facts = BackendFacts("any", "cpu", None, "measured", FUSING, {})
    cases = Cases(Request(backends=["any"], caches=caches, budget_seconds=1), {})
    cases.add_network(load_models([name])[0], OpenBackend(Target("any"), facts, cache_bytes=cache_bytes))
    return cases.networks, [case.job for case in cases.kernels.values()]


def test_layers_are_timed_bare_and_once_per_shape():
    (network,), jobs = planned("resnet50", 2**25)
    assert any(work.problem.epilogue for step in network.plan.steps for work in step.work)
    assert {job.problem.epilogue for job in jobs} == {None}
    assert len(jobs) == 24
    assert (
        sum(term.algorithms[0].job.problem.macs for terms in network.terms for term in terms) == 4_089_184_256
    )


@pytest.mark.parametrize(
    ("cache_bytes", "asked", "states"),
    [
        (2**20, [], {"cold"}),
        (2**30, [], {"warm"}),
        (2**20, ["warm"], {"warm"}),
        (2**30, ["warm", "cold"], {"warm", "cold"}),
    ],
)
def test_the_footprint_gives_the_cache_state_unless_one_is_asked_for(cache_bytes, asked, states):
    networks, jobs = planned("resnet18", cache_bytes, asked)
    assert {network.cache for network in networks} == {job.cache for job in jobs} == states


def test_only_the_first_time_step_of_a_recurrence_is_cold():
    (network,), _ = planned("lstm", 1)
    terms = [term for terms in network.terms for term in terms]
    assert {term.calls for term in terms if term.algorithms[0].job.cache == "cold"} == {1}
    assert sum(term.calls * term.algorithms[0].job.problem.macs for term in terms) == network.plan.graph.macs


def test_steps_add_up_and_those_without_a_kernel_are_named(tmp_path, monkeypatch):
    fake_backend.install(tmp_path, monkeypatch)
    results = tierbench.kernels(
        "cnv", backends=["fake:rivals"], precisions=["fp32", "binary"], threads=[1], budget_seconds=0.01
    )
    fp32, binary = results.networks
    records = {record.key: record for record in results.records}
    used = [records[kernel.key] for step in fp32.steps for kernel in step.kernels]
    assert {record.algorithm for record in used} == {"shortcut"}
    expected = sum(fake_backend.expected_seconds(problem_from_dict(record.problem)) / 2 for record in used)
    assert fp32.kernel_seconds == pytest.approx(expected)
    assert fp32.timed_bound_seconds == pytest.approx(sum(record.bound_seconds for record in used))

    pool = next(step for step in fp32.steps if step.kind == "pool")
    assert (pool.kernel_seconds, pool.not_timed) == (None, "no pool kernel")
    assert fp32.bound_seconds >= fp32.timed_bound_seconds + pool.bound_seconds > fp32.timed_bound_seconds
    assert (binary.kernel_seconds, binary.bound_seconds) == (None, None)
    assert "unsupported: no binary conv kernel" in {step.not_timed for step in binary.steps}
