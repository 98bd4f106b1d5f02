import math

import numpy as np
import pytest

import tierbench
from fake_results import results, roof, whole
from fake_runs import CANARY_SECONDS, run, timed
from tierbench.features.calibrate.profiles import _with_rounded_samples
from tierbench.features.compare.audit import audit, copies_across_files, summary_of
from tierbench.results.schema import Latency
from tierbench_kernels.problem import ConvProblem

SAMPLES = [4e-5 + 1e-8 * (7 * number % 40) for number in range(40)]


def kinds(document):
    return [(finding.kind, finding.record) for finding in audit(document).findings]


def edited(**changes):
    return results(records=[timed(SAMPLES).model_copy(update=changes)])


def test_the_figures_that_a_run_writes_are_never_misstated():
    random = np.random.default_rng(0)
    records = [
        timed(random.lognormal(-10, 0.3, count), CANARY_SECONDS * (1 + (random.random(count) > quiet_share)))
        for count in (*range(1, 20), 63, 64, 100, 333, 800)
        for quiet_share in (0, 0.03, 0.08, 0.5, 1)
    ]
    for record in records:
        checked = audit(results(records=[record]))
        assert "misstated" not in [finding.kind for finding in checked.findings]
        assert checked.timings[0].seconds == record.seconds


def test_samples_without_canaries_all_count_as_quiet():
    checked = audit(edited(canary_samples=[], quiet_canary_seconds=None))
    timing = checked.timings[0]
    assert checked.findings == []
    assert timing.seconds == pytest.approx(np.quantile(SAMPLES, 0.1))
    assert timing.fast_seconds == pytest.approx(np.quantile(SAMPLES, 0.02))
    assert (timing.machine.quiet_share, timing.canary_seconds, timing.canary_ratio) == (1, None, None)


@pytest.mark.parametrize(("sample", "canary"), [(1e-300, 1e300), (1e300, 1e-300)])
def test_a_ratio_to_the_canary_that_no_float_holds_is_left_out(sample, canary):
    checked = audit(results(records=[timed([sample] * 8, [canary] * 8)]))
    assert checked.timings[0].canary_ratio is None


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"seconds": 3.9e-5}, "misstated"),
        ({"interval_seconds": (4e-5, 9e-5)}, "misstated"),
        ({"interval_seconds": (3e-5, 4.01e-5)}, "misstated"),
        ({"median_seconds": 4.1e-5}, "misstated"),
        ({"p90_seconds": 4e-5}, "misstated"),
        ({"system_seconds": 5e-5, "system_samples": [6e-5, 7e-5]}, "misstated"),
        ({"samples": []}, "misstated"),
        ({"canary_samples": [CANARY_SECONDS]}, "misstated"),
        ({"key": "0" * 16}, "wrong-key"),
        ({"threads": 2}, "wrong-key"),
        ({"cache": "cold"}, "wrong-key"),
        ({"ops": 4_000_000}, "wrong-ops"),
        ({"precision": "int8"}, "wrong-ops"),
        ({"problem": {"kind": "gemm", "m": "many"}}, "wrong-ops"),
        ({"problem": {}}, "wrong-ops"),
        ({"executed_ops": 10**400}, "impossible"),
    ],
)
def test_an_edited_record_is_flagged(changes, kind):
    assert kinds(edited()) == []
    assert kinds(edited(**changes)) == [(kind, 0)]


def test_a_misstated_time_is_replaced_by_that_of_the_samples():
    checked = audit(edited(seconds=2.5e-5))
    assert checked.timings[0].seconds == timed(SAMPLES).seconds
    assert not checked.findings[0].disqualifies


@pytest.mark.parametrize(
    ("scale", "changes", "kind"),
    [
        (0.4, {}, "above-roof"),
        (0.4, {"bound_seconds": None}, "above-roof"),
        (0.1, {"flags": ["above-roof"]}, "above-roof"),
        (0.1, {"bound_seconds": 1e-9}, "impossible"),
        (1e-5, {"flags": ["above-roof"]}, "impossible"),
    ],
)
def test_times_that_are_too_short(scale, changes, kind):
    record = timed([scale * seconds for seconds in SAMPLES], **changes)
    assert kinds(results(records=[record])) == [(kind, 0)]


@pytest.mark.parametrize("value", [math.inf, math.nan, -1e-5, 0.0])
def test_a_sample_that_is_no_time(value):
    assert ("impossible", 0) in kinds(edited(samples=[value, *SAMPLES[1:]]))


def test_samples_must_fit_in_a_run_that_was_not_cut_short():
    records = [timed([0.3, 0.31 + m / 1e4], m=m) for m in (100, 101)]
    assert kinds(results(records=records, measured_seconds=2)) == []
    assert kinds(results(records=records, measured_seconds=1)) == [("impossible", None)]
    assert ("impossible", 1) in kinds(results(records=records, measured_seconds=0.5))
    assert kinds(results(records=records, measured_seconds=0, complete=False)) == []


def test_a_throughput_beyond_its_own_latency():
    latency = Latency(runs=100, p50_seconds=0.04, p90_seconds=0.05, p99_seconds=0.06)
    for rate, flagged in ((25, False), (250, True)):
        network = whole(latency=latency, inputs_per_second=rate, samples=[0.04])
        assert (("impossible", 0) in kinds(results(records=[network]))) == flagged


def test_a_roof_is_held_to_its_samples():
    assert kinds(results(records=[], roofs=[roof("fp32", 1e9, samples=[1e-6, 2e-6])])) == []
    assert kinds(results(records=[], roofs=[roof("fp32", 2e9, samples=[1e-6])])) == [("misstated", None)]


def test_repeats_within_a_file():
    again = timed([1.01 * seconds for seconds in SAMPLES])
    assert kinds(results(records=[timed(SAMPLES), again])) == [("duplicate", 1)]
    assert kinds(results(records=[timed(SAMPLES), timed(SAMPLES, m=101)])) == [("copied", 1)]
    coarse = [4e-5, 4.1e-5] * 10
    assert kinds(results(records=[timed(coarse), timed(coarse, m=101)])) == []


def test_repeats_across_files():
    first, second = run(1), run(2)
    thief = second.model_copy(update={"records": [*second.records[:3], first.records[3]], "seed": 9})
    found = copies_across_files([audit(each) for each in (first, first, thief)], ["a", "b", "c"])
    assert [[(each.kind, each.record) for each in file] for file in found] == [
        [],
        [("duplicate", None)],
        [("copied", 3)],
    ]
    assert copies_across_files([audit(first), audit(second)], ["a", "b"]) == [[], []]


def test_a_profiles_rounding_is_no_misstatement():
    """Rounding carries the fifth quiet canary over the line, and the estimator changes with it."""
    samples = [4.00004e-5] * 5 + [6e-5 + 1.23e-9 * number for number in range(75)]
    record = timed(samples, [1e-5] * 4 + [1.0497e-5] + [2e-5] * 75, quiet_seconds=0.9998e-5)
    assert summary_of(_with_rounded_samples(record)).seconds > 1.4 * record.seconds
    assert kinds(results(records=[_with_rounded_samples(record)])) == []


def test_a_real_run_of_all_three_tiers_is_clean():
    measured = tierbench.layers("fashion-mlp-64-int8", backends=["native"], threads=[1], budget_seconds=0.1)
    assert {record.tier for record in measured.records if record.seconds} == {1, 2, 3}
    marked = [index for index, record in enumerate(measured.records) if "above-roof" in record.flags]
    assert kinds(measured) == [("above-roof", index) for index in marked]


def test_an_imported_file_is_flagged_only_where_it_repeats_itself(tmp_path):
    rows = ["device,model,precision,batch,latency_ms,gop", *(f"box,net,int8,{n},5,1" for n in (1, 2, 1))]
    (tmp_path / "times.csv").write_text("\n".join(rows))
    assert kinds(tierbench.import_(tmp_path / "times.csv")) == [("duplicate", 2)]


def test_a_kernel_that_states_no_executed_operations_may_have_skipped_its_padding():
    conv = ConvProblem(height=3, width=3, channels=256, filters=256, kernel=(3, 3), padding=(1, 1, 1, 1))
    stated = {"problem": conv.to_dict(), "ops": conv.ops, "executed_ops": None, "bound_seconds": None}
    for share, is_above in ((50 / 81, False), (45 / 81, True)):
        record = timed([share * conv.ops / 1e11] * 3, **stated)
        assert (("above-roof", 0) in kinds(results(records=[record]))) == is_above
