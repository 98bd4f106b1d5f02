"""The overlay's two arrangements, against hand counts and a search of every folding."""

from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest

from tierbench.features.diagnose.probes import graph_of
from tierbench.graph.retyping import retype
from tierbench.models.builder import NetworkBuilder
from tierbench.roofline.overlay import dataflow, foldings, shared_engine, workload
from tierbench_kernels.backends.fpga.cycles import estimate
from tierbench_kernels.backends.fpga.design import Design, Platform

DESIGN, PLATFORM = Design(), Platform()


def dense(widths, precision="binary"):
    net = NetworkBuilder()
    x = net.input("x", widths[0])
    for depth, width in pairwise(widths):
        x = net.node("Gemm", x, net.random(depth, width))
    graph = retype(graph_of(net.output(x, widths[-1])), precision)
    return workload(graph, DESIGN)


def test_weights_stay_only_if_the_whole_networks_fit():
    work = dense([1024, 512, 1024])  # 16 words by 32 folds, then 8 by 64
    fitting, short = (shared_engine(work, Design(weight_words=words), PLATFORM) for words in (1024, 1023))
    assert (fitting.weight_words, fitting.resident, short.resident) == (1024, True, False)
    assert [call.busy_cycles for call in fitting.calls] == [512, 512]
    assert all(call.terms["reloads"] >= 1024 * 512 / 64 for call in short.calls)
    assert short.cycles - fitting.cycles == sum(call.terms["reloads"] for call in short.calls)


def test_stages_get_lanes_in_proportion_to_their_work():
    found = dataflow(dense([1024, 512, 512, 512]), DESIGN, PLATFORM)
    assert [stage.array_bits for stage in found.stages] == [512, 256, 256]
    assert [stage.cycles for stage in found.stages] == [1024] * 3
    assert found.input_cycles == 1024
    assert 0 < found.start_cycles + sum(stage.fill_cycles for stage in found.stages) < 500
    assert found.weight_bits == 2**20


@pytest.mark.parametrize("seed", range(8))
def test_no_folding_has_a_faster_slowest_stage(seed):
    rng = np.random.default_rng(seed)
    design = Design(int(rng.choice([4, 16, 64])), int(rng.choice([32, 128])))
    work = dense(rng.integers(3, 700, 4).tolist(), str(rng.choice(design.precisions)))
    budget = design.pe * design.simd
    every = product(*(foldings(each, design, 1) for each in work.products))
    best = min(
        max(s.cycles for s in stages) for stages in every if sum(s.array_bits for s in stages) <= budget
    )
    found = dataflow(work, design, PLATFORM)
    assert found.slowest.cycles == best
    assert sum(stage.array_bits for stage in found.stages) <= budget


def test_a_stage_is_no_faster_than_its_streams_and_a_pipeline_than_dram():
    work, wide = dense([4096, 16], "int8"), Design(128, 1024)
    found = dataflow(work, wide, PLATFORM)
    assert found.slowest.cycles == 4096 * 8 / 64
    starved = dataflow(work, wide, replace(PLATFORM, dram_bytes_per_second=PLATFORM.clock_hz))
    assert starved.input_cycles == 4096 + 16 * 4


def test_a_pipeline_needs_lanes_for_every_stage_and_room_for_its_weights():
    work = dense([256] * 4)
    assert dataflow(work, Design(2, 32), PLATFORM) is None
    assert dataflow(work, Design(weight_words=192), PLATFORM).weight_bits == 3 * 256 * 256


@pytest.mark.parametrize("precision", ["binary", "int8"])
def test_a_stage_keeps_the_pace_that_the_cycle_model_gives_its_engine(precision):
    for stage in dataflow(dense([300, 70, 500, 10], precision), DESIGN, PLATFORM).stages:
        many = estimate(replace(stage.product.problem, m=10_000), stage.design, PLATFORM, resident=True)
        assert many.resident
        assert many.cycles / 10_000 == pytest.approx(stage.cycles, rel=0.01)
