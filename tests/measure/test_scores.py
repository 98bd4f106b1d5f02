import numpy as np
import pytest

from tierbench.measure.scores import accuracy, agreement, top_hits, wilson_interval


@pytest.mark.parametrize(
    ("hits", "count", "low", "high"),
    [(81, 263, 0.2553, 0.3662), (15, 148, 0.0624, 0.1605), (0, 20, 0, 0.1611), (20, 20, 0.8389, 1)],
)
def test_wilson_interval(hits, count, low, high):
    assert wilson_interval(hits, count) == pytest.approx((low, high), abs=5e-5)


def test_interval_holds_the_value_and_stays_a_share():
    for count in range(1, 60):
        for hits in range(count + 1):
            low, high = wilson_interval(hits, count)
            assert 0 <= low <= hits / count <= high <= 1


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.uint8])
def test_ranks_are_those_of_a_stable_sort(dtype):
    generator = np.random.default_rng(0)
    outputs, labels = generator.integers(0, 4, (500, 10)), generator.integers(0, 10, 500)
    found = np.argsort(-outputs, axis=1, kind="stable") == labels[:, None]
    for top in (1, 5):
        assert top_hits(outputs.astype(dtype), labels, top) == found[:, :top].sum()


def test_a_model_that_always_ties_scores_as_chance_does():
    for top in (1, 5):
        found = accuracy(np.zeros((100, 10)), np.arange(100) % 10, top)
        assert found == (top / 10, wilson_interval(10 * top, 100))


def test_nan_is_wrong_wherever_it_is():
    outputs = np.eye(6)[:3]
    outputs[0, 0] = outputs[1, 5] = np.nan
    assert [top_hits(outputs, np.arange(3), top) for top in (1, 5)] == [1, 1]
    assert agreement(outputs, outputs) == 1 / 3


def test_top5_of_five_classes_is_unknown():
    assert accuracy(np.eye(5), np.arange(5), 5) == (None, None)


def test_agreement_compares_first_classes():
    assert agreement(np.array([[1, 2], [4, 3], [5, 6]]), np.array([[0, 9], [0, 9], [0, 9]])) == 2 / 3


def test_shapes_and_labels_must_fit():
    for labels in ([0], [0, 2], [0, -1]):
        with pytest.raises(ValueError, match="labels"):
            top_hits(np.eye(2), np.array(labels))
    with pytest.raises(ValueError, match="compared"):
        agreement(np.eye(2), np.eye(2)[:1])
