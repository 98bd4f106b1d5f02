import dataclasses
import statistics

import pytest

import invented_devices as devices
from invented_devices import executor_steps, graphs, library_steps, observe, true_seconds
from tierbench.errors import InputError
from tierbench.models.spec import load_model
from tierbench.plan import make_plan
from tierbench.roofline.costs import Observation, estimate
from tierbench.runtimes import StepFacts

NO_POOLS = dataclasses.replace(
    devices.CAPABILITIES, precisions={**devices.CAPABILITIES.precisions, "pool": ()}
)


def unseen():
    return graphs(100, 5)


def errors(model, device):
    return [
        abs(estimate(graph, model).estimate_seconds / true_seconds(device, graph) - 1) for graph in unseen()
    ]


@pytest.mark.parametrize(
    ("model", "device"), [(devices.library_model, library_steps), (devices.executor_model, executor_steps)]
)
def test_unseen_networks_are_estimated_closely(model, device):
    assert statistics.median(errors(model(), device)) < 0.02
    large = load_model("resnet50")
    assert estimate(large, model()).estimate_seconds == pytest.approx(true_seconds(device, large), rel=0.04)


def test_the_profilers_overhead_stays_out_of_the_estimate():
    model = devices.library_model()
    assert model.profiler_seconds == pytest.approx(devices.PROFILER_SECONDS, rel=0.1)
    minute = load_model("generic-medley-100")
    assert estimate(minute, model).estimate_seconds == pytest.approx(
        true_seconds(library_steps, minute), rel=0.05
    )


def test_fusions_and_reorders_are_those_that_the_library_makes():
    for graph in (load_model("resnet18"), load_model("mobilenet-v2"), *unseen()[:12]):
        expected = [facts.layers for facts, _ in library_steps(graph)]
        steps = estimate(graph, devices.library_model()).layers
        assert [tuple(step.layers) for step in steps if step.kind != "call"] == expected


def test_winograd_and_the_tile_are_found():
    model = devices.executor_model()
    assert model.rules.winograd == {"winograd": 4}
    steps = estimate(load_model("mobilenet-v2"), model).layers
    terms = {step.weight_bytes // 4: step.terms for step in steps if step.cost_class == "1x1 convolution"}
    fills = {
        size: each["compute"] / (each["compute"] + each.get("padding", 0)) for size, each in terms.items()
    }
    assert fills[32 * 16] == pytest.approx(0.5, abs=0.08)  # 16 filters in a tile of 32
    assert fills[960 * 320] == pytest.approx(1, abs=0.08)


def test_a_few_disturbed_networks_change_little():
    observations = observe(library_steps, graphs())
    for index in range(0, len(observations), 11):
        observations[index] = dataclasses.replace(
            observations[index], seconds=3 * observations[index].seconds
        )
    assert statistics.median(errors(devices.fitted(observations), library_steps)) < 0.03


def test_a_slow_spell_under_the_profiler_changes_nothing():
    observations = observe(library_steps, graphs())
    for index in range(0, len(observations), 5):
        slow = tuple(1.8 * seconds for seconds in observations[index].step_seconds)
        observations[index] = dataclasses.replace(observations[index], step_seconds=slow)
    assert statistics.median(errors(devices.fitted(observations), library_steps)) < 0.02


def test_whole_times_alone_are_enough():
    def seconds(graph):
        return 5e-5 + graph.macs * 6e-11 + graph.weights * 3e-10

    model = devices.fitted([Observation(graph, seconds(graph)) for graph in graphs()])
    wrong = [abs(estimate(graph, model).estimate_seconds / seconds(graph) - 1) for graph in unseen()]
    assert statistics.median(wrong) < 0.05
    assert model.profiler_seconds == 0


def test_untimed_networks_teach_the_rules():
    seen = observe(library_steps, graphs())
    probes = [Observation(each.graph, None, each.steps) for each in seen]
    model = devices.fitted([*probes, *(Observation(each.graph, each.seconds) for each in seen[:6])])
    assert (model.rules, model.observations) == (devices.library_model().rules, 6)
    assert model.median_error is None
    assert model.spread >= 2


def test_the_interval_holds_about_nine_noisy_measurements_in_ten():
    model = devices.fitted(observe(library_steps, graphs(), noise=0.1))
    measured = observe(library_steps, unseen(), noise=0.1, seed=1)
    intervals = [estimate(each.graph, model).interval_seconds for each in measured]
    inside = [low <= each.seconds <= high for each, (low, high) in zip(measured, intervals, strict=True)]
    assert statistics.mean(inside) >= 0.8
    assert model.spread < 1.35


def test_nothing_timed_is_refused():
    with pytest.raises(InputError, match="no network was timed"):
        devices.fitted([])


def offloading(graph):
    """A device with no pools. The CPU does them, and each tensor that crosses over costs 1 ns a byte."""
    steps, places = [], {}
    for launch in make_plan(graph, NO_POOLS).program.launches:
        on_cpu = bool(launch.fallback)
        for stored, operand in zip(launch.inputs, launch.problem.inputs, strict=True):
            if on_cpu not in places.setdefault(stored.name, {on_cpu}):
                places[stored.name].add(on_cpu)
                steps.append((StepFacts(stored.name, "transfer", (), "copy"), 1e-9 * operand.dense_bytes))
        if not launch.loading:
            places[launch.output.name] = {on_cpu}
            facts = StepFacts(launch.name, launch.kind, (), "card", fallback=launch.fallback)
            steps.append((facts, 1e-5 + launch.problem.macs * devices.MAC_SECONDS))
    return steps


def test_copies_to_and_from_a_fallback_are_priced():
    model, graph = devices.fitted(observe(offloading, graphs(0, 4)), NO_POOLS), load_model("googlenet")
    copies = [step.estimate_seconds for step in estimate(graph, model).layers if step.kind == "transfer"]
    expected = [seconds for facts, seconds in offloading(graph) if facts.kind == "transfer"]
    assert len(copies) == len(expected) > 10
    assert sum(copies) == pytest.approx(sum(expected), rel=0.1)


def test_a_backend_that_skips_the_padding_is_priced_so_and_not_taken_for_winograd():
    def skipping(graph):
        launches = [
            each for each in make_plan(graph, devices.CAPABILITIES).program.launches if not each.loading
        ]
        macs = [each.problem.macs - each.problem.padding_macs for each in launches]
        return [
            (
                StepFacts(
                    each.name, each.kind, tuple(layer.name for layer in each.layers), "direct", 2 * count
                ),
                devices.CALL_SECONDS
                + count * devices.MAC_SECONDS
                + each.problem.output.size * devices.VALUE_SECONDS,
            )
            for each, count in zip(launches, macs, strict=True)
        ]

    model, network = devices.fitted(observe(skipping, graphs()), devices.CAPABILITIES), load_model("resnet18")
    assert model.rules.winograd == {}
    estimated = {step.name: step.terms for step in estimate(network, model).layers}
    last, seconds = [pair for pair in skipping(network) if pair[0].kind == "conv"][-1]  # 18% of it is padding
    assert sum(estimated[last.name].values()) == pytest.approx(seconds, rel=0.05)
