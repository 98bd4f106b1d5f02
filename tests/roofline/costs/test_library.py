import dataclasses

import pytest

from onnx_text import graph
from tierbench.graph import Uncounted
from tierbench.models.spec import ModelSpec
from tierbench.results.costs import Rules
from tierbench.roofline.costs.library import library_kernels
from tierbench.roofline.costs.observations import Observation, library_rules
from tierbench.runtimes.registry import open_session
from tierbench_kernels.registry import open_backend


def test_a_tensor_that_an_uncounted_node_reads_is_not_fused_away():
    plain = graph("(float[1,8,8,8] x) => (float[] y) { a = Conv(x, w) y = Relu(a) }", w=(8, 8, 1, 1))
    tapped = dataclasses.replace(plain, uncounted=(Uncounted("tap", "Custom", "unknown", inputs=("a",)),))
    assert [len(list(library_kernels(each, Rules()))) for each in (plain, tapped)] == [1, 2]


def test_onnx_runtimes_steps_are_foreseen_for_an_unseen_network():
    backend = open_backend("onnxruntime", 1)

    def opened(name):
        spec = ModelSpec(name)
        return Observation(spec.graph(), None, open_session(backend, spec).facts.steps)

    names = [f"generic-medley-{number}" for number in range(24)]
    rules, _ = library_rules([opened(name) for name in (*names, "generic-tiny-0")])
    real = opened("generic-medley-100")
    steps = list(library_kernels(real.graph, rules))
    foreseen = {step.layers for step in steps}
    made = [step.layers for step in real.steps if step.layers]
    assert len(made) < len(real.graph.layers)
    assert sum(layers in foreseen for layers in made) >= 0.8 * len(made)
    assert len(steps) == pytest.approx(len(real.steps), rel=0.15)


@pytest.mark.parametrize(("axis", "strided"), [(1, True), (-3, True), (2, False), (-1, False)])
def test_a_softmax_across_strided_values_has_its_own_path(axis, strided):
    network = graph(f"(float[2,8,8,1] x) => (float[] y) {{ y = Softmax<axis={axis}>(x) }}")
    (kernel,) = library_kernels(network, Rules())
    assert kernel.path.endswith("strided") == strided
