"""A library's steps for int8 networks are predicted from those of other networks."""

from collections import Counter

import pytest

from tierbench.models.spec import ModelSpec
from tierbench.roofline.costs import Observation
from tierbench.roofline.costs.library import library_kernels
from tierbench.roofline.costs.observations import library_rules
from tierbench.runtimes.onnxruntime.session import OnnxRuntimeSession
from tierbench.runtimes.session import Model
from tierbench_kernels.backend import Options


def observed(name):
    spec = ModelSpec(f"generic-{name}")
    session = OnnxRuntimeSession(Options(threads=1), Model(spec, 0, None))
    return Observation(spec.graph(), None, session.facts.steps)


@pytest.mark.parametrize(
    ("family", "held_out", "operators"),
    [
        ("staticmobile", 7, ("QuantizeLinear", "DequantizeLinear", "QLinearConv", "QLinearMul")),
        ("dynamicencoder", 7, ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")),
    ],
)
def test_conversions_and_integer_paths_are_predicted(family, held_out, operators):
    rules, _ = library_rules([observed(f"{family}-{number}") for number in range(1, 5)])
    network = observed(f"{family}-{held_out}")
    ran = Counter(step.variant.split()[0] for step in network.steps)
    predicted = Counter(kernel.path.partition(" ")[0] for kernel in library_kernels(network.graph, rules))
    assert ran[operators[0]]
    assert [predicted[name] for name in operators] == [ran[name] for name in operators]
