"""`compare` on invented runs whose right answers are known."""

import itertools
import json

import numpy as np
import onnx
import pytest

import fake_results
import tierbench
from decoder_configs import LLAMA_70B, saved
from fake_runs import run, timed
from onnx_text import model
from tierbench import InputError
from tierbench.features.scorecard.scoring import add_results
from tierbench.measure.models import load_models
from tierbench.models.trained import TEST_DATA, TRAINED_NAMES
from tierbench.results import to_json
from tierbench.results.schema import Evaluation, case_key

_seeds = itertools.count(1000)


def edited(results, **changes):
    """Its first record, changed."""
    first, *rest = results.records
    return results.model_copy(update={"records": [first.model_copy(update=changes), *rest]})


def on(cpu, results):
    return results.model_copy(update={"host": results.host.model_copy(update={"cpu": cpu})})


def net(seconds, batch=1, top1=None, family="f", data="d", **changes):
    digest = f"{family}{batch}{changes.get('precision')}"
    samples = seconds * (1 + np.random.default_rng(next(_seeds)).exponential(0.002, 100))
    fields = {
        "key": case_key(3, digest, ["cpu", "native", "avx2", None, 1], [changes.get("retyped"), 1]),
        "tier": 3,
        "scope": "network",
        "name": "net",
        "problem": {"kind": "network", "digest": digest},
        "family": family,
        "batch": batch,
        "top1": top1,
        "evaluation": top1 and Evaluation(dataset="clothes", digest=data, preprocessing="", inputs=100),
    }
    return timed(samples, **fields | changes)


def device(cpu, *records):
    return on(cpu, fake_results.results(records=list(records), measured_seconds=1000))


def verdicts(found):
    return [cell.verdict for case in found.cases for cell in case.cells[1:]]


def test_each_file_is_compared_with_the_baseline():
    runs = [run(0, cases=3), run(1, 2, cases=3), run(2, 0.7, cases=3)]
    found = tierbench.compare(*runs)
    assert verdicts(found) == ["slower", "faster"] * 3
    assert [each.speedup for each in found.sources[1:]] == pytest.approx([0.5, 1 / 0.7], rel=0.06)
    cell = found.cases[0].cells[1]
    assert cell.interval[0] < cell.speedup < cell.interval[1] < 1
    assert not (found.flags or found.unmatched or found.contests)
    assert set(verdicts(tierbench.compare(*runs, baseline=runs[1]))) == {"faster"}


def test_names_play_no_part_in_matching():
    first, second = run(0, cases=2), run(1, cases=3)
    swapped = [second.records[1], second.records[2].model_copy(update={"name": first.records[0].name})]
    swapped[0] = swapped[0].model_copy(update={"name": "renamed"})
    found = tierbench.compare(first, second.model_copy(update={"records": swapped}))
    assert [case.shape for case in found.cases] == ["101x100x100"]
    assert [(each.shape, each.missing_from) for each in found.unmatched] == [
        ("100x100x100", [1]),
        ("102x100x100", [0]),
    ]
    namesakes = tierbench.compare(device("A", net(1e-3)), device("B", net(1e-3, family="other")))
    assert not namesakes.cases and [len(each.standings) for each in namesakes.contests] == [1, 1]


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"cache": "cold"}, "another cache state: cold, not warm"),
        ({"isa": "avx512"}, "another instruction set"),
        ({"threads": 2}, "another thread count: 2, not 1"),
        ({"retyped": "fp32"}, "retyped"),
        ({"basis": "simulated"}, "simulated, while the baseline is measured"),
        ({"basis": "imported"}, "self-reported"),
        ({"status": "inexact", "reason": "wrong"}, "inexact: wrong"),
        ({"status": "failed", "reason": "crashed", "seconds": None}, "failed: crashed"),
        ({"ops": 5}, "operations"),
    ],
)
def test_an_unlike_case_says_why_and_fails_the_gate(changes, why):
    found = tierbench.compare(run(0, cases=2), edited(run(1, cases=2), **changes), fail_slower_percent=50)
    cell = found.cases[0].cells[1]
    assert (cell.verdict, cell.speedup) == ("not comparable", None) and why in cell.reason
    assert not found.gate.passed and why in found.conclusion[0]


def test_differing_conditions_are_listed():
    first = run(0, cases=1, foreign_share=0.01)
    found = tierbench.compare(first, on("B", run(1, cases=1, foreign_share=0.3, distribution="sparse")))
    assert {each.name: each.values for each in found.conditions} == {
        "CPU": ["Invented CPU", "B"],
        "input distribution": ["dense", "sparse"],
        "seed": ["0", "1"],
        "other programs' CPU time": ["under 5%", "30%"],
    }
    assert verdicts(found) == ["not comparable"] == [found.contests[0].standings[1].verdict]


def test_the_gate_holds_its_threshold():
    runs = run(0, cases=2), run(1, 1.5, cases=2)
    assert [tierbench.compare(*runs, fail_slower_percent=each).gate.passed for each in (30, 70)] == [
        False,
        True,
    ]


def test_the_gate_never_passes_without_evidence():
    first = run(0, cases=2)
    failed = timed([1], m=7, status="failed", reason="hung", seconds=None)
    more = run(1, cases=2)
    for others, why in [
        ([], "nothing could be compared"),
        (["l4"], "nothing could be compared"),
        ([first.model_copy()], "nothing could be compared"),
        ([run(1, cases=2), fake_results.results(records=[])], "nothing could be compared"),
        ([run(1, cases=1)], "is missing"),
        ([more.model_copy(update={"records": [*more.records, failed]})], "failed: hung"),
    ]:
        gate = tierbench.compare(first, *others, fail_slower_percent=50).gate
        assert not gate.passed and why in gate.failures[0]


def test_a_stated_time_is_not_believed():
    found = tierbench.compare(run(0, cases=1), edited(run(1, 2, cases=1), seconds=2.1e-5))
    assert verdicts(found) == ["slower"] and found.flags[0].source == 1


@pytest.fixture(scope="module")
def rivals():
    """The small one has the lower latency; the large one, the higher throughput."""
    return (
        device("small", net(2e-3, top1=0.9), net(16e-3, 8, 0.9), net(1e-3, top1=0.8, precision="int8")),
        device("large", net(4e-3, top1=0.9), net(8e-3, 32, 0.9), net(1e-4, retyped="binary")),
    )


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, {"large": 10000, "small": 1000}),
        ({"min_accuracy": 0.5}, {"large": 4000, "small": 1000}),
        ({"min_accuracy": 0.5, "max_latency_seconds": 5e-3}, {"small": 1000, "large": 250}),
        ({"min_accuracy": 0.9, "max_latency_seconds": 5e-3}, {"small": 500, "large": 250}),
        ({"min_accuracy": 0.9, "max_latency_seconds": 3e-3}, {"small": 500, "large": 0}),
    ],
)
def test_each_device_gives_its_best_within_the_limits(rivals, limits, expected):
    found = tierbench.compare(*rivals, **limits)
    (contest,) = found.contests
    rates = {each.device: each.best.per_second if each.best else 0 for each in contest.standings}
    assert list(rates) == list(expected) and rates == pytest.approx(expected, rel=0.01)
    (leader, first), (_, second) = expected.items()
    assert leader in found.conclusion[0]
    if second:
        assert contest.standings[1].verdict == "slower"
        assert contest.standings[1].speedup == pytest.approx(second / first, rel=0.01)
    else:
        assert "accuracy is unknown" in contest.standings[1].reason


def test_equal_throughput_at_different_batch_sizes_is_a_tie():
    found = tierbench.compare(device("A", net(1e-3)), device("B", net(8e-3, 8)))
    assert found.contests[0].standings[1].verdict == "same" and "cannot be told apart" in found.conclusion[0]


def test_models_scored_on_the_same_data_compete():
    records = net(1e-3, top1=0.8), net(2e-3, top1=0.9, family="g"), net(5e-4, top1=1, family="h", data="e")
    task, *models = tierbench.compare(device("A", *records), min_accuracy=0.85).contests
    assert (task.name, task.standings[0].best.top1, len(models)) == ("any model on clothes", 0.9, 3)
    assert [(each.on_front, each.on_accuracy_front) for each in task.points] == [(True, True), (False, True)]


@pytest.mark.parametrize("basis", ["simulated", "estimated", "datasheet", "imported"])
def test_only_what_was_measured_is_ranked(basis):
    found = tierbench.compare(device("claimed", net(1e-4, basis=basis)), device("real", net(1e-2)))
    real, claimed = found.contests[0].standings
    assert (real.device, real.rank, claimed.rank, claimed.speedup) == ("real", 1, None, None)
    assert [each.device for each in found.contests[0].points if each.on_front] == ["real"]
    assert found.conclusion[0].endswith(f"claimed, at {claimed.best.per_second:,.0f} inputs/s ({basis}).")


def test_prices_give_throughput_per_dollar(rivals):
    found = tierbench.compare(*rivals, min_accuracy=0.5, prices={"Small": 100, "large": 2000})
    values = [each.best.per_second_per_dollar for each in found.contests[0].standings]
    assert values == pytest.approx([2, 10], rel=0.01) and "Per dollar, small" in found.conclusion[0]
    with pytest.raises(InputError, match=r"--price medium: matches no .* small, large"):
        tierbench.compare(*rivals, prices={"medium": 1})


def test_a_model_gets_what_predict_gives():
    profile = fake_results.profile()
    found = tierbench.compare(profile, "l4", fake_results.results(roofs=[]), models=["mlp"], prices={"l4": 4})
    estimate, bound = tierbench.predict("mlp", device=[profile, "l4"]).predictions
    expected = [1 / estimate.estimate_seconds, bound.bound_inputs_per_second]
    assert [each.per_second for each in found.forecasts] == expected
    assert found.forecasts[1].per_second_per_dollar == expected[1] / 4
    assert "not measured" in found.conclusion[0] and "has no roofs" in found.warnings[0]


def test_a_family_spans_batch_sizes_but_not_other_shapes():
    one, eight = (each.graph for each in load_models(["lstm"], batches=[1, 8]))
    other = load_models(["mlp"])[0].graph
    assert one.family == eight.family != other.family and one.digest != eight.digest


def test_an_overlay_is_predicted_beside_the_other_devices():
    model, devices = "fashion-cnn-32-binary", ["l4", "fpga:32x128@300"]
    found = tierbench.compare(*devices, models=[model])
    predicted = tierbench.predict(model, device=devices).predictions
    assert [each.prediction for each in found.forecasts] == [
        each.model_copy(update={"layers": []}) for each in predicted
    ]
    with pytest.raises(tierbench.InputError, match=r"^fpga:7x7: "):
        tierbench.compare("l4", "fpga:7x7", models=[model])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"system_seconds": 4e-3, "inputs_per_second": 120}, 120),
        ({"system_seconds": 4e-3, "batch": 2, "streams": 3}, 1500),  # it had no sustained run
    ],
)
def test_a_record_has_one_throughput_in_every_view(changes, expected, tmp_path):
    results = device("A", net(1e-3, **changes))
    assert tierbench.compare(results).contests[0].standings[0].best.per_second == expected
    assert f">{expected:,}</td>" in tierbench.report(results, output=tmp_path / "a.html").read_text()
    assert json.loads(tierbench.export(results, format="json"))["rows"][0]["inputs_per_second"] == expected
    scored = {}
    add_results(scored, results, "a")
    figures = {series.unit: cases for each in scored.values() for series, cases in each.figures.items()}
    assert list(figures["inputs/s"].values()) == [expected]


def test_losing_its_sustained_run_does_not_make_a_device_the_leader():
    quiet = device("quiet", net(1e-3, system_seconds=1e-3, inputs_per_second=650))
    busy = device("busy", net(1.25e-3, system_seconds=1.25e-3))
    standings = tierbench.compare(busy, quiet).contests[0].standings
    assert [each.device for each in standings] == ["quiet", "busy"]
    assert [each.best.per_second for each in standings] == pytest.approx([1000, 800], rel=0.01)


def test_repeats_have_their_median_throughput(tmp_path):
    for rate in (100, 400, 900):
        (tmp_path / f"{rate}.json").write_text(to_json(device("A", net(1e-3, inputs_per_second=rate))))
    assert tierbench.compare(tmp_path).contests[0].standings[0].best.per_second == 400


@pytest.mark.parametrize(
    ("seconds", "system_seconds", "rate", "verdict"),
    [(1e-4, 4e-3, 240, "slower"), (1e-3, 2e-3, 470, "same"), (1e-3, 2e-3, 240, "inconclusive")],
    ids=["slow transfers", "alike", "a slow spell"],
)
def test_a_verdict_on_throughput_needs_the_system_latency_to_agree(seconds, system_seconds, rate, verdict):
    first = device("A", net(1e-3, system_seconds=2e-3, inputs_per_second=480))
    second = device("B", net(seconds, system_seconds=system_seconds, inputs_per_second=rate))
    _, standing = tierbench.compare(second, first).contests[0].standings
    assert (standing.device, standing.verdict, standing.speedup) == ("B", verdict, rate / 480)
    assert standing.interval[0] <= standing.speedup <= standing.interval[1]


def refused():
    return net(1).model_copy(
        update={
            "backend": "picky",
            "status": "unsupported",
            "reason": "no Cos",
            "seconds": None,
            "samples": [],
        }
    )


@pytest.mark.parametrize(
    ("limits", "changes"),
    [({"max_latency_seconds": 1e-4}, {}), ({"min_accuracy": 0.5}, {}), ({}, {"basis": "simulated"})],
)
def test_one_backends_refusal_hides_nothing_that_ran(limits, changes, tmp_path):
    ran = [net(1e-3, inputs_per_second=777, **changes), net(8e-3, 4, inputs_per_second=444, **changes)]
    found = tierbench.compare(device("A", refused(), *ran), device("B", refused()), **limits)
    assert "777 inputs/s" in found.conclusion[0] and "no Cos" not in found.conclusion[0]
    first, second = found.contests[0].standings
    assert "no Cos" not in first.reason and "no Cos" in second.reason
    page = tierbench.report(found, output=tmp_path / "a.html").read_text()
    assert page.index(">777</td>") < page.index("no Cos")


def test_a_refusal_is_the_answer_where_nothing_ran():
    assert "no Cos" in tierbench.compare(device("A", refused())).conclusion[0]


def test_a_network_that_does_not_fit_is_not_the_best_prediction(tmp_path):
    config = saved(tmp_path, LLAMA_70B)
    found = tierbench.compare(
        "l4", "mi300x", models=[config], precisions=["bf16"], dims={"sequence": 1, "blocks": 20}
    )
    assert [bool(each.excluded) for each in found.forecasts] == [True, False]


def test_a_backend_that_did_not_open_is_no_device():
    absent = refused().model_copy(update={"device": "unknown", "status": "skipped"})
    found = tierbench.compare(device("A", net(1e-3), absent))
    assert found.sources[0].devices == ["A"] == [each.device for each in found.contests[0].standings]


def test_two_retypings_that_ran_in_one_precision_are_both_compared():
    def both(int8_seconds):
        return device(
            "A", net(1e-3, retyped="fp32"), net(int8_seconds, retyped="int8", model_precision="int8")
        )

    assert verdicts(tierbench.compare(both(1e-3), both(3e-3))) == ["same", "slower"]


@pytest.mark.parametrize("limits", [{}, {"max_latency_seconds": 0.01}])
def test_the_users_model_comes_before_the_shipped_ones(limits):
    shipped = [net(1e-4, top1=0.9, family=name, name=name) for name in TRAINED_NAMES[:4]]
    shipped = [
        each.model_copy(update={"evaluation": each.evaluation.model_copy(update={"dataset": TEST_DATA})})
        for each in shipped
    ]
    found = tierbench.compare(device("A", *shipped, net(0.1, name="mine")), **limits)
    assert found.conclusion[0].startswith("For mine") and found.contests[0].name == "mine"


def test_an_estimate_of_part_of_a_network_meets_no_limit(tmp_path):
    text = "(float[1,64] x) => (float[] y) { m = MatMul(x, w) y = custom.Mystery(m) }"
    onnx.save(model(text, w=(64, 64)), path := tmp_path / "partial.onnx")
    profile = fake_results.profile()
    assert tierbench.predict(path, device=profile).predictions[0].estimate_seconds
    found = tierbench.compare(profile, models=[path], max_latency_seconds=1)
    assert "no device qualifies: its estimate leaves out" in found.conclusion[0]


def test_a_value_sets_the_work_that_is_predicted(tmp_path):
    text = """(float[1,2000,8] x, int64[1] length) => (float[] y) {
        kept = Slice(x, zero, length, one) y = MatMul(kept, w)
    }"""
    onnx.save(model(text, zero=np.int64([0]), one=np.int64([1]), w=(8, 8)), path := tmp_path / "cut.onnx")
    (found,) = tierbench.compare("l4", models=[path], values={"length": 100}).forecasts
    assert found.prediction.ops == 2 * 100 * 64
