from operator import itemgetter

import numpy as np
import pytest

from tierbench.results.statistics import pareto_front, quantile, quiet_canary_seconds, roof_seconds, summarize


def noisy_run(seed, quiet_share, count=200):
    """A one-second call on a machine that, in spells of ten samples, is 20% to 70% slower."""
    rng = np.random.default_rng(seed)
    spells = rng.uniform(1.2, 1.7, count // 10)
    spells[rng.permutation(len(spells))[: round(quiet_share * len(spells))]] = 1
    slowdown = np.repeat(spells, 10)
    samples, canaries = (slowdown * (1 + rng.exponential(0.01, count)) for _ in range(2))
    return summarize(list(samples), list(canaries), quiet_canary_seconds(list(canaries)))


@pytest.mark.parametrize("quiet_share", [1, 0.4, 0.05])
def test_the_estimate_is_the_undisturbed_time(quiet_share):
    assert [noisy_run(seed, quiet_share).seconds for seed in range(20)] == pytest.approx([1] * 20, rel=0.02)


def test_the_median_and_tail_still_show_the_disturbance():
    summary = noisy_run(0, 0.05)
    assert 1.2 < summary.median_seconds < summary.p90_seconds


def test_intervals_of_repeats_overlap_and_widen_with_noise():
    quiet, noisy = ([noisy_run(seed, share).interval_seconds for seed in range(20)] for share in (1, 0.05))
    assert max(low for low, _ in quiet) < min(high for _, high in quiet)
    assert all(high / low < 1.08 for low, high in quiet)
    assert all(high / low > 1.1 for low, high in noisy)


def test_the_interval_of_a_run_with_a_boosted_clock_holds_the_usual_time():
    rng = np.random.default_rng(0)
    samples = list(np.where(np.arange(100) % 5, 1.0, 0.85) * (1 + rng.exponential(0.005, 100)))
    summary = summarize(samples, samples, quiet_canary_seconds(samples))
    low, high = summary.interval_seconds
    assert low < summary.seconds < 0.87 and 1 < high < 1.05


def test_one_sample_is_its_own_summary():
    summary = summarize([2.0], [1.0], 1.0)
    assert (summary.seconds, summary.interval_seconds) == (2, (2, 2))


def test_a_roof_is_no_slower_than_a_kernel_with_the_same_samples():
    samples = [1.4] * 50 + [1.0]
    assert roof_seconds(samples) == 1 < summarize(samples, [1.0] * 51, 1.0).seconds


def test_quantile_agrees_with_numpy():
    values = list(np.random.default_rng(0).random(17))
    for share in (0, 0.1, 0.5, 1):
        assert quantile(values, share) == pytest.approx(np.quantile(values, share))


def front_of(points, **options):
    return pareto_front(points, accuracy=itemgetter(0), cost=itemgetter(1), **options)


def test_front_runs_from_the_cheapest_to_the_most_accurate():
    points = [(0.9, 5.0), (0.8, 1.0), (0.85, 6.0), (0.88, 2.0), (0.8, 1.5), (0.7, 1.0)]
    assert front_of(points) == [(0.8, 1.0), (0.88, 2.0), (0.9, 5.0)]
    assert front_of(points, maximize=True) == [(0.85, 6.0), (0.9, 5.0)]


def test_unknown_figures_are_left_out():
    assert front_of([(None, 1.0), (0.99, None), (0.99, float("nan")), (0.0, 2.0)]) == [(0.0, 2.0)]
    assert front_of([]) == []


@pytest.mark.parametrize("seed", range(10))
def test_front_is_what_nothing_dominates(seed):
    points = [tuple(row) for row in np.random.default_rng(seed).integers(0, 6, (25, 2)).tolist()]
    expected = [p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points)]
    assert front_of(points) == sorted(expected)
