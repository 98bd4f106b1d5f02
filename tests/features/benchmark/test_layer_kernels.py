"""Tier 1 times attention, norms and passes, so that every layer of tier 2 has a kernel time."""

import json

import pytest

import tierbench
from tierbench.features.compare.audit import audit
from tierbench.measure.request import parse_problem


def test_every_layer_has_its_own_kernel_time_and_passes_the_audit():
    models = "generic-encoder-7", "generic-detector-5"
    results = tierbench.layers(*models, backends=["native"], threads=[1], budget_seconds=0.5)
    layers = [each for each in results.records if each.scope == "layer" and ":layout" not in each.name]
    assert {"attention", "norm", "movement"} <= {each.problem["kind"] for each in layers}
    assert [each.name for each in layers if not each.kernel_seconds] == []
    total = sum(network.kernel_seconds for network in results.networks)
    assert sum(each.kernel_seconds for each in layers) == pytest.approx(total)
    assert not [each for each in audit(results).findings if each.kind in ("wrong-ops", "wrong-key")]
    for kernel in (each for each in results.records if each.tier == 1):
        assert parse_problem(json.dumps(kernel.problem)).ops == kernel.ops
