import functools
import statistics

import pytest

from invented_devices import KEY, MAC_SECONDS, graphs, library_steps, true_seconds
from tierbench.errors import InputError
from tierbench.results.costs import CostModel
from tierbench.roofline.costs import Observation, estimate, fit_kit
from tierbench.roofline.costs.features import unknown_features


def fitted(networks, device=library_steps):
    observations = [Observation(graph, true_seconds(device, graph)) for graph in networks]
    return fit_kit(observations, key=KEY, precision="fp32")


@functools.cache
def model():
    return fitted(graphs())


def test_unseen_networks_are_estimated_from_whole_times_alone():
    errors = [
        estimate(each, model()).estimate_seconds / true_seconds(library_steps, each) - 1
        for each in graphs(100, 5)
    ]
    assert statistics.median(map(abs, errors)) < 0.15


def test_the_roof_is_inferred_and_the_model_can_be_stored():
    assert model().ops_per_second["fp32"] == pytest.approx(2 / MAC_SECONDS, rel=0.2)
    assert not unknown_features(CostModel.model_validate_json(model().model_dump_json()))


def test_one_network_gives_a_wide_interval():
    (graph,) = graphs()[:1]
    lone = fitted([graph])
    assert estimate(graph, lone).estimate_seconds == pytest.approx(
        true_seconds(library_steps, graph), rel=0.1
    )
    assert (lone.spread, lone.median_error) == (2, None)


def test_no_time_is_refused():
    with pytest.raises(InputError, match="no network was timed"):
        fit_kit([Observation(graphs()[0], None)], key=KEY, precision="fp32")


def test_one_mistyped_time_does_not_set_the_roof():
    observations = [Observation(graph, true_seconds(library_steps, graph)) for graph in graphs()]
    observations[0] = Observation(graphs()[0], observations[0].seconds / 1000)
    roofs = fit_kit(observations, key=KEY, precision="fp32").ops_per_second
    assert roofs["fp32"] == pytest.approx(2 / MAC_SECONDS, rel=0.2)
