from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fake_results import roof
from tierbench.graph import Work
from tierbench.graph.retyping import retype
from tierbench.models.builder import NetworkBuilder
from tierbench.models.spec import load_model
from tierbench.roofline.bound import (
    BackendKey,
    Ceilings,
    Demand,
    Level,
    StepWork,
    above_roof,
    bound,
    ceilings_for,
    fewest_ops,
    step_bounds,
    step_works,
    total_bound,
)
from tierbench.runtimes import StepFacts
from tierbench_kernels.backends.windows import tap_positions
from tierbench_kernels.problem import ConvProblem

CEILINGS = Ceilings({"fp32": 100.0}, (Level("L1", 80, 100), Level("L2", 40, 10_000), Level("DRAM", 10, None)))
FAST_MEMORY = (Level("DRAM", 1e30, None),)


@pytest.mark.parametrize(
    ("demand", "seconds", "limit"),
    [
        (Demand("fp32", 10_000, 80, 8), 100, "compute"),
        (Demand("fp32", 2, 80, 8), 1, "L1"),
        (Demand("fp32", 2, 8_100, 8), 200, "L2"),
        (Demand("fp32", 2, 10_500, 8), 260, "L2"),  # a little over L2 is mostly still in it
        (Demand("fp32", 2, 110_100, 8), 10_000, "DRAM"),
        (Demand("fp32", 2, 80, 8, cold_bytes=8_000), 800, "DRAM"),
        (Demand("fp32", 2, 4_100, 4_100), 100, "L2"),  # stores overlap loads
        (Demand("fp32", 2, 8, 8_100), 200, "L2"),
        (Demand("int8", 0, 80, 8), 1, "L1"),  # no arithmetic needs no compute roof
    ],
)
def test_bound(demand, seconds, limit):
    assert bound(demand, CEILINGS) == (pytest.approx(seconds), limit)


@given(st.integers(1, 10**6))
def test_no_placement_of_the_data_beats_the_bound(read_bytes):
    in_l1 = min(read_bytes, 100)
    in_l2 = min(read_bytes - in_l1, 10_000)
    best_seconds = in_l1 / 80 + in_l2 / 40 + (read_bytes - in_l1 - in_l2) / 10
    assert best_seconds / 3 <= bound(Demand("fp32", 0, read_bytes, 0), CEILINGS).seconds <= best_seconds


def test_an_unknown_roof_gives_no_bound():
    assert bound(Demand("int8", 2, 8, 8), CEILINGS) is None
    roofs = [roof("fp32", 1e9), roof("L2", None, 2**20), roof("DRAM", 1e9)]
    assert (
        bound(Demand("fp32", 2, 8, 8), ceilings_for(roofs, BackendKey("cpu", 1, None, "native", "avx2")))
        is None
    )


def test_a_backend_has_its_own_roofs_and_a_library_its_devices_highest():
    roofs = [
        roof("fp32", 100),
        roof("fp32", 10, isa="portable"),
        roof("fp32", 200, threads=2),
        roof("fp32", 9000, device="card"),
        roof("fp32", 150, cpus=[7]),
    ]
    assert ceilings_for(roofs, BackendKey("cpu", 1, None, "native", "portable")).ops_per_second == {
        "fp32": 10
    }
    assert ceilings_for(roofs, BackendKey("cpu", 1, None, "numpy", None)).ops_per_second == {"fp32": 100}
    assert ceilings_for(roofs, BackendKey("cpu", 2, None, "numpy", None)).ops_per_second == {"fp32": 200}


def test_an_l3_that_is_smaller_than_all_the_l2s_lies_beyond_them():
    roofs = [roof("DRAM", 1), roof("L3", 2, 500), roof("L2", 100, 1000), roof("L1", 400, 100)]
    ceilings = ceilings_for(roofs, BackendKey("cpu", 1, None, "native", "avx2"))
    assert [level.name for level in ceilings.levels] == ["L1", "L2", "L3", "DRAM"]
    assert bound(Demand("fp32", 0, 1500, 0), ceilings) == (200, "L3")


def test_three_percent_is_tolerated():
    assert not above_roof(seconds=1.0, bound_seconds=1.029)
    assert above_roof(seconds=1.0, bound_seconds=1.031)


@pytest.fixture(scope="module")
def graph():
    return load_model("resnet18")


def unpadded_macs(graph):
    return sum(layer.macs - layer.padding_macs for layer in graph.layers)


def whole_bound(graph, steps, ceilings, streams=1, may_widen=False):
    return total_bound(step_bounds(step_works(graph, steps, streams), ceilings, may_widen))


def test_each_product_counts_once_whether_steps_claim_it_twice_or_never(graph):
    first = StepFacts("a", "conv", (graph.layers[0].name,), "")
    for steps in ([], [first], [first, first]):
        least = whole_bound(graph, steps, Ceilings({"fp32": 1e9}, FAST_MEMORY))
        assert least == (pytest.approx(2 * unpadded_macs(graph) / 1e9), "compute")


def test_executed_operations_and_streams_set_the_bound(graph):
    steps = [StepFacts(each.name, each.kind, (each.name,), "", each.macs // 2) for each in graph.layers]
    least = whole_bound(graph, steps, Ceilings({"fp32": 1e9}, FAST_MEMORY), streams=2)
    assert least.seconds == pytest.approx(graph.macs / 1e9)


def test_only_weights_beyond_the_caches_come_from_main_memory(graph):
    weight_bytes = 4 * graph.weights
    ceilings = Ceilings({"fp32": 1e30}, (Level("L3", 1e30, weight_bytes - 10**6), Level("DRAM", 1e9, None)))
    assert whole_bound(graph, [], ceilings) == (pytest.approx(1e-3, rel=1e-3), "DRAM")


def test_a_library_is_held_to_the_fastest_precision_that_it_might_use(graph):
    half, ceilings = retype(graph, "fp16"), Ceilings({"fp16": 1e9, "fp32": 2e9, "int8": 8e9}, FAST_MEMORY)
    macs = unpadded_macs(graph)
    assert whole_bound(half, [], ceilings, may_widen=True).seconds == pytest.approx(macs / 1e9)
    assert whole_bound(half, [], ceilings).seconds == pytest.approx(2 * macs / 1e9)
    assert whole_bound(half, [], Ceilings({}, FAST_MEMORY)) is None


@pytest.mark.parametrize(
    ("steps", "seconds"),
    [
        ([(0, 100)] * 3, 200),  # the cache holds the weights of one step, and not those of each
        ([(0, 100), (100, 0), (0, 100)], 100),  # the last step's weights arrive while the second computes
        ([(1000, 100), (0, 100), (0, 100), (0, 100)], 1200),  # but no more of them than the cache holds
    ],
)
def test_weights_may_be_prefetched_as_far_as_the_caches_have_room(steps, seconds):
    works = [StepWork((), "fp32", ops, ops, weight_bytes, 0, 0) for ops, weight_bytes in steps]
    dram = Level("DRAM", 1, None)
    measured = Ceilings({"fp32": 1}, (Level("L3", 1e30, 100), dram))
    datasheet = Ceilings({"fp32": 1}, (dram,), on_chip_bytes=100)
    for ceilings in (measured, datasheet):
        assert total_bound(step_bounds(works, ceilings)).seconds == pytest.approx(seconds)


@pytest.mark.parametrize(("side", "taps_on_image"), [(3, 49), (7, 361)])
def test_a_bound_leaves_out_the_padding_unless_a_kernel_reports_it(graph, side, taps_on_image):
    conv = ConvProblem(height=side, width=side, channels=8, filters=8, kernel=(3, 3), padding=(1, 1, 1, 1))
    layer = replace(graph.layers[0], work=(Work(conv),))
    steps = [StepFacts("", "conv", (layer.name,), "", ops) for ops in (None, conv.ops, 2)]
    library, overlay, winograd = (step_works(replace(graph, layers=(layer,)), [s], 2)[0] for s in steps)
    assert fewest_ops(layer.work) == 2 * 64 * taps_on_image
    assert (library.ops, library.executed_ops) == (2 * conv.ops, 2 * fewest_ops(layer.work))
    assert overlay.executed_ops == 2 * conv.ops
    assert [each.uses_fast_algorithm for each in (library, overlay, winograd)] == [False, False, True]


def test_the_macs_on_padding_are_those_that_a_walk_over_the_taps_finds():
    for side, taps, stride, dilation, before, after in product(
        (1, 2, 9), (1, 3, 5), *[(1, 3)] * 2, *[(0, 2, 7)] * 2
    ):
        if side + before + after > (taps - 1) * dilation:
            window = {"stride": (stride, 1), "dilation": (dilation, 1), "padding": (before, 1, after, 0)}
            conv = ConvProblem(
                height=side, width=4, channels=6, filters=4, groups=2, kernel=(taps, 2), **window
            )
            rows, columns = (int((tap_positions(conv, axis) >= 0).sum()) for axis in (0, 1))
            assert conv.macs - conv.padding_macs == rows * columns * 3 * 4


def test_a_separate_pad_may_be_skipped_too(tmp_path):
    net = NetworkBuilder()
    padded = net.node("Pad", net.input("x", 8, 3, 3), net.indices(0, 0, 1, 1, 0, 0, 1, 1))
    model = net.output(net.node("Conv", padded, net.random(8, 8, 3, 3)), 8, 3, 3).model(0)
    (path := tmp_path / "net.onnx").write_bytes(model.SerializeToString())
    (work,) = step_works(load_model(path), [], 1)
    assert (work.ops, work.executed_ops, work.uses_fast_algorithm) == (2 * 64 * 81, 2 * 64 * 49, False)


def test_attention_that_skips_hidden_keys_is_not_taken_for_winograd(graph):
    layer = replace(graph.layers[0], kind="attention")
    (work,) = step_works(
        replace(graph, layers=(layer,)), [StepFacts("", "attention", (layer.name,), "", 2)], 1
    )
    assert (work.saves_ops, work.uses_fast_algorithm) == (True, False)
