from dataclasses import replace

import pytest

from tierbench.features.proxy import match
from tierbench.features.proxy.layers import FusedLayer, LayerCount, Statistics
from tierbench.features.proxy.match import disclosure


def dense(rows, depth, width):
    return FusedLayer(
        "MatMul", "gemm", ((rows, depth),), (rows, width), macs=rows * depth * width, weight_bytes=100
    )


def test_a_proxy_is_judged_by_its_counts_times_the_scale():
    odd = FusedLayer("Hardmax", "norm", ((8, 8),), (8, 8), activation_bytes=1000)
    workload = Statistics(
        (
            LayerCount(dense(64, 64, 64), 6, footprint_bytes=64 << 20),
            LayerCount(dense(64, 24, 64), 4),
            LayerCount(odd, 1),
        )
    )
    proxy = Statistics((LayerCount(dense(64, 64, 64), 1), LayerCount(dense(32, 24, 64), 1)))
    overall, clusters = match.matches(workload, proxy, 5)
    assert overall.macs.error == pytest.approx(5 * (64 + 12) / (6 * 64 + 4 * 24) - 1)
    assert (overall.bytes.error, overall.layers.workload, overall.layers.proxy) == (-0.5, 11, 10)
    assert (clusters[-1].macs.error, clusters[-1].layers.error) == (None, -1)
    assert [each.workload for each in match.alignment(workload, proxy)] == [1, 0.8, 0.8, 0.8]
    assert [(each.workload, each.proxy) for each in match.memory(workload, proxy)] == [(0.4, 1), (0.6, 0)]
    [missing] = match.missing(workload, proxy, {odd})
    assert (missing.operator, missing.representable, missing.byte_share) == ("Hardmax", False, 0.5)

    found = disclosure(workload, proxy)
    assert (found.shared_shapes, found.shared_mac_share) == (["MatMul 64x64 to 64x64"], 0.8)
    assert (found.proxy_shapes, found.workload_shapes, found.shared_weight_shapes) == (2, 3, 2)
    retyped = Statistics((LayerCount(replace(dense(64, 64, 64), operator="Gemm", epilogue=("Relu",)), 1),))
    assert disclosure(workload, retyped).shared_shapes == found.shared_shapes


def test_shares_are_of_each_sides_own_total():
    def statistics(*sizes):
        made = [FusedLayer("", kind, (), (), macs=macs, weight_bytes=size) for kind, macs, size in sizes]
        return Statistics(tuple(LayerCount(layer, 1) for layer in made))

    workload = statistics(("conv", 900, 100), ("gemm", 100, 400), ("pool", 0, 500))
    proxy = statistics(("conv", 10, 1))
    kinds = match.bars_by_kind(workload, proxy)
    assert [(bar.name, bar.workload_macs, bar.proxy_macs) for bar in kinds] == [
        ("conv", 0.9, 1),
        ("gemm", 0.1, 0),
        ("pool", 0, 0),
    ]
    bands = match.bars_by_intensity(workload, proxy)
    assert [(bar.name, bar.workload_bytes, bar.proxy_bytes) for bar in bands] == [
        ("no MACs", 0.5, 0),
        ("<1", 0.4, 0),
        ("16-32", 0.1, 1),
    ]
