import pytest

from fake_results import network, record, results, roof, whole
from tierbench.features.diagnose.measured import diagnose_results
from tierbench.features.diagnose.probes import CHAIN_LENGTH, CHAIN_NAMES, aligned, single_layer_graph
from tierbench.results.schema import StepKernel
from tierbench_kernels.problem import ConvProblem, GemmProblem

RAGGED = ConvProblem(height=8, width=8, channels=17, filters=17, kernel=(3, 3))


def run(seconds, times, bound_seconds=1e-3, threads=1):
    """A whole run, and layers that each have this bound."""
    top = whole("net", seconds=seconds, bound_seconds=bound_seconds * len(times), threads=threads)
    ops = round(1e11 * threads * bound_seconds)
    shared = {"tier": 2, "scope": "layer", "network_key": top.key, "problem": {"kind": "conv"}}
    shared |= {"ops": ops, "executed_ops": ops, "weight_bytes": 0, "activation_bytes": 0, "threads": threads}
    layers = [
        record(key=f"{threads} {n}", name=f"conv{n}", seconds=each, bound_seconds=bound_seconds, **shared)
        for n, each in enumerate(times)
    ]
    return [top, *layers]


def last(records, **changes):
    return list(diagnose_results(results(records=records, **changes)).values())[-1]


@pytest.mark.parametrize(("unit", "expected"), [(1e-6, [3.5, 1.5]), (1, [10 / 3, 5 / 3])])
def test_a_profilers_clock_comes_off_all_steps_alike_and_a_slow_spell_in_proportion(unit, expected):
    found = last(run(5 * unit, [4 * unit, 2 * unit], bound_seconds=unit))
    assert [layer.seconds / unit for layer in found.layers] == pytest.approx(expected, rel=1e-4)
    assert found.bound_seconds + sum(loss.seconds for loss in found.losses) == pytest.approx(5 * unit)


def test_layers_that_fall_far_short_of_the_whole_are_stretched_with_a_warning():
    found = last(run(6e-3, [2e-3, 1e-3]))
    assert [layer.seconds for layer in found.layers] == pytest.approx([4e-3, 2e-3])
    assert "50% of a whole run" in found.warnings[0]


def test_overhead_comes_from_a_chain_on_the_same_backend():
    chains = [
        whole(CHAIN_NAMES["conv"], backend, seconds=CHAIN_LENGTH * each)
        for backend, each in (("other", 1e-9), ("native", 1e-6))
    ]
    found = last([*run(2.2e-6, [1.1e-6] * 2, bound_seconds=1e-8), *chains])
    assert (found.cause, found.losses[0].seconds) == ("overhead", pytest.approx(2e-6))


@pytest.mark.parametrize(("twin_seconds", "cause"), [(2e-3, "tiles"), (6.3e-3, "compute")])
def test_tiles_are_blamed_only_if_the_aligned_twin_is_faster_per_mac(twin_seconds, cause):
    top, layer = run(1.8e-3, [1.8e-3])
    kernels = [
        record(key=key, problem=problem.to_dict(), seconds=seconds)
        for key, problem, seconds in (("own", RAGGED, 1.8e-3), ("twin", aligned(RAGGED), twin_seconds))
    ]
    step = (
        network()
        .steps[0]
        .model_copy(update={"kernels": [StepKernel(key="own", calls=1)], "record_key": layer.key})
    )
    planned = network().model_copy(update={"steps": [step], "record_key": top.key})
    assert last([top, layer, *kernels], networks=[planned]).cause == cause


def test_threads_that_slow_a_network_are_its_cause_and_one_thread_a_remedy():
    roofs = [*results().roofs, roof("fp32", 4e11, threads=4), roof("DRAM", 4e10, threads=4)]
    found = last([*run(1.1e-3, [1.1e-3]), *run(3e-3, [3e-3], 0.25e-3, threads=4)], roofs=roofs)
    assert (found.threads, found.cause) == (4, "threads")
    assert (found.remedies[0].change, found.remedies[0].to, found.remedies[0].basis) == (
        "threads",
        "1",
        "measured",
    )


def test_a_run_without_layers_or_a_bound_has_no_diagnosis():
    top, layer = run(2e-3, [2e-3])
    assert not diagnose_results(results(records=[top]))
    assert not diagnose_results(results(records=[top.model_copy(update={"bound_seconds": None}), layer]))


@pytest.mark.parametrize(
    ("problem", "twin"),
    [
        (RAGGED, "1x8x8x32 to 32, 3x3"),
        (GemmProblem(m=3, n=10, k=33, precision="int8"), "3x32x64"),
        (ConvProblem(height=9, width=8, channels=3, filters=24, kernel=(3, 1)), "1x9x8x3 to 32, 3x1"),
        (
            ConvProblem(height=8, width=8, channels=24, filters=24, groups=24, kernel=(1, 1)),
            "1x8x8x32 to 32, 1x1 g32",
        ),
        (
            ConvProblem(batch=2, height=8, width=8, channels=20, filters=40, groups=2, kernel=(1, 1)),
            "2x8x8x32 to 64, 1x1 g2",
        ),
    ],
)
def test_a_twin_rounds_channels_up_and_makes_a_network_of_its_own(problem, twin):
    assert str(aligned(problem)) == twin
    assert [work.problem for layer in single_layer_graph(problem).layers for work in layer.work] == [problem]


def test_a_precision_gains_what_its_fastest_backend_does_over_the_fastest_as_it_stands():
    rivals = [
        whole("net", "onnxruntime", 2e-3),
        whole("net", "native", 1.8e-3, precision="int8"),
        whole("net", "openvino", 1.6e-3, precision="int8"),
        whole("net", "sloppy", 1e-4, precision="int8", status="inexact"),
        whole("net", "openvino", 1e-4, precision="int8", threads=2),
    ]
    remedies = last([*rivals, *run(3e-3, [3e-3])]).remedies
    backend, precision = (each for each in remedies if each.basis == "measured")
    assert (backend.speedup, precision.speedup) == pytest.approx((1.5, 1.25))
    assert (precision.to, precision.backend, precision.baseline_backend) == (
        "int8",
        "openvino",
        "onnxruntime",
    )
