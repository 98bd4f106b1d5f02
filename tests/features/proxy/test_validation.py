import shutil

import numpy as np
import pytest

from fake_results import record
from tierbench.errors import InputError
from tierbench.features.proxy.document import Standing
from tierbench.features.proxy.validation import Validator, standing_of, swaps_among, trial_of
from tierbench.features.proxy.view import validation_view
from tierbench.features.proxy.workload import statistics_of
from tierbench.features.report.command import read_document, render_page
from tierbench.measure import session
from tierbench.measure.models import load_models
from tierbench.models.trained import FOLDER, TRAINED_NAMES
from tierbench.render.canvas import plot_file
from tierbench.render.sections import Plot, Table, Text, flattened
from tierbench.render.terminal import print_sections
from tierbench.results.predictions import Prediction

SMALL, LARGE = (next(name for name in TRAINED_NAMES if name.endswith(f"mlp-{n}-fp32")) for n in (64, 256))
QUICK = {"backends": ["onnxruntime"], "threads": [1], "budget_seconds": 0.2}
HOSTILE = "<b>$x$.onnx"


def shown(found, kind):
    return [each for each in flattened(validation_view(found, True)) if isinstance(each, kind)]


def lines(found, style):
    return [line for text in shown(found, Text) if text.style == style for line in text.lines]


def validated(check, members, proxy, scale, **keywords):
    workload = statistics_of([(model.graph, weight) for model, weight in members])
    made = statistics_of([(load_models([proxy])[0].graph, 1)])
    return check.run(members, proxy, scale, (workload, made), **keywords)


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    return shutil.copyfile(FOLDER / f"{SMALL}.onnx", tmp_path_factory.mktemp("proxy") / HOSTILE)


@pytest.fixture(scope="module")
def found(proxy):
    check = Validator(
        **QUICK, devices=["raspberry-pi-5", "h100-sxm", "hailo-8"], report=proxy.with_name("v.json")
    )
    return validated(check, list(zip(load_models([SMALL, LARGE]), (2, 3), strict=True)), proxy, 14)


def test_it_compares_the_scaled_time_with_the_weighted_models(found):
    [trial] = found.trials
    small, large = trial.member_seconds
    assert trial.label == "onnxruntime, 1 thread"
    assert trial.proxy_seconds == small  # the same network under another name is timed once
    assert trial.error == pytest.approx(14 * small / (2 * small + 3 * large) - 1)
    assert not found.failed
    assert not any("bound" in warning for warning in found.warnings)


def test_it_ranks_the_devices_that_can_run_it_and_names_the_rest(found):
    assert "2 devices alike" in lines(found, "conclusion")[1]
    rows = shown(found, Table)[1].rows
    assert [row[:3] for row in rows] == [["h100-sxm", "1", "1"], ["raspberry-pi-5", "2", "2"]]
    assert any(line.startswith("Not ranked: hailo-8.") for line in lines(found, "warning"))


@pytest.mark.parametrize("disturbed", [False, True])
def test_the_verdict_itself_says_when_the_machine_was_busy(found, disturbed):
    verdict = lines(found.model_copy(update={"disturbed": disturbed}), "conclusion")[0]
    assert ("machine was busy" in verdict) == disturbed


def test_the_saved_file_gives_the_page_with_its_names_as_text(found, proxy):
    assert read_document(proxy.with_name("v.json")) == found
    page = render_page([found])
    assert "&lt;b&gt;$x$.onnx" in page
    assert HOSTILE not in page
    assert all(text in page for text in ("Keep it private", LARGE, "Share of bytes by kind", "Error of the"))


def test_models_known_only_from_statistics_leave_it_unvalidated(proxy, capsys):
    check = Validator(**QUICK, devices=["l4"])
    found = validated(check, [(load_models([LARGE])[0], 1)], proxy, 5, absent=["old.onnx"])
    [trial] = found.trials
    assert found.failed
    assert (trial.workload_seconds, trial.scaled_seconds) == (None, 5 * trial.proxy_seconds)
    assert not found.standings
    print_sections(validation_view(found, False))
    assert "only saved statistics describe old.onnx" in " ".join(capsys.readouterr().out.split())
    assert plot_file(shown(found, Plot)[0], "png").startswith(b"\x89PNG")


def test_it_says_when_memory_keeps_the_networks_out_of_the_same_rounds(proxy, monkeypatch):
    def just_the_largest(cases):
        return max(session.memory.need([task]).peak_bytes for task in cases.runs)

    monkeypatch.setattr(session, "memory_budget_bytes", just_the_largest)
    found = validated(Validator(**QUICK), [(load_models([LARGE])[0], 1)], proxy, 5)
    assert any("did not share their rounds" in warning for warning in found.warnings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backends": ["onxruntime"]}, "unknown backend 'onxruntime'"),
        ({"threads": [0]}, "--threads must be"),
        ({"budget_seconds": 0}, "--budget must be"),
        ({"devices": ["no-such-device"]}, "no-such-device"),
        ({"report": "proxy.onnx"}, "ends in .html"),
        ({"report": "saved.json", "sources": ["saved.json"]}, "saved.json: is one of the files.* --report"),
    ],
)
def test_bad_settings_are_refused_before_anything_runs(settings, message):
    with pytest.raises(InputError, match=message):
        Validator(**settings)


def timed(samples, name="a", **changes):
    samples = list(map(float, samples))
    seconds = float(np.quantile(samples, 0.1))
    return record(name=name, seconds=seconds, samples=samples, rounds=len(samples), **changes)


def test_the_error_is_of_the_scaled_time_against_the_weighted_sum():
    trial = trial_of("x", [(timed([0.1] * 9), 3), (timed([0.2] * 9), 1)], timed([0.04] * 9), 13)
    assert (trial.workload_seconds, trial.scaled_seconds) == pytest.approx((0.5, 0.52))
    assert (trial.error, trial.speedup) == pytest.approx((0.04, 12.5))
    assert trial.error_interval == pytest.approx((0.04, 0.04))


def test_a_spell_that_slows_both_alike_does_not_widen_the_interval():
    spells = np.random.default_rng(0).uniform(1, 2, 20)
    shared = trial_of("x", [(timed(spells), 1)], timed(spells / 10), 10)
    apart = trial_of("x", [(timed(spells), 1)], timed(spells[::-1] / 10), 10)
    assert shared.error_interval == pytest.approx((0, 0), abs=1e-9)
    assert np.ptp(apart.error_interval) > 0.05


def test_the_interval_usually_holds_the_true_error():
    rng = np.random.default_rng(1)

    def noisy(seconds):
        return timed(seconds * (1 + rng.exponential(0.1, 20)))

    intervals = [trial_of("x", [(noisy(1), 1)], noisy(0.105), 10).error_interval for _ in range(60)]
    assert sum(low <= 0.05 <= high for low, high in intervals) >= 50
    assert np.median([high - low for low, high in intervals]) < 0.08


def test_a_few_rounds_give_an_error_without_an_interval():
    trial = trial_of("x", [(timed([1] * 4), 1)], timed([0.1] * 4), 11)
    assert (trial.error, trial.error_interval) == (pytest.approx(0.1), None)


def test_a_network_that_did_not_run_leaves_the_error_unknown():
    lacking = record(name="b", status="unsupported", reason="no Gather kernel", seconds=None, samples=[])
    trial = trial_of("x", [(timed([1] * 9), 1), (lacking, 1)], timed([0.1] * 9), 10)
    assert (trial.workload_seconds, trial.error, trial.speedup) == (None, None, None)
    assert trial.reason == "b is unsupported: no Gather kernel"
    trial = trial_of("x", [(timed([1] * 9), 1)], lacking, 10)
    assert (trial.workload_seconds, trial.error) == (1, None)
    assert trial.reason == "the proxy is unsupported: no Gather kernel"


def test_a_wrong_answer_is_timed_and_named():
    trial = trial_of("x", [(timed([1] * 9, status="inexact", reason="saturates"), 1)], timed([0.1] * 9), 10)
    assert (trial.error, trial.notes) == (pytest.approx(0), ["a is inexact: saturates"])


def predicted(bound, estimate=None, **changes):
    case = {"model": "m", "digest": "0", "device": "d", "precision": "fp32", "batch": 1, "ops": 1}
    return Prediction(**case, bound_seconds=bound, estimate_seconds=estimate, **changes)


def test_a_standing_never_adds_a_bound_to_an_estimate():
    whole = standing_of("d", [(predicted(1, 2), 2), (predicted(3, 5), 1)], predicted(0.5, 1), 10)
    assert (whole.workload_seconds, whole.scaled_seconds, whole.is_bound) == (9, 10, False)
    mixed = standing_of("d", [(predicted(1, 2), 2), (predicted(3), 1)], predicted(0.5, 1), 10)
    assert (mixed.workload_seconds, mixed.scaled_seconds, mixed.is_bound) == (5, 5, True)
    lacking = standing_of("d", [(predicted(None, reason="no fp32; try --precision"), 1)], predicted(1), 10)
    assert (lacking.workload_seconds, lacking.reason) == (None, "m: no fp32")


def test_swaps_are_the_pairs_in_the_other_order_widest_first():
    times = {"a": (1, 3.5), "b": (2, 2), "c": (4, 3), "tied": (4, 5), "e": (8, 5)}
    standings = [
        Standing(device=name, workload_seconds=w, scaled_seconds=s) for name, (w, s) in times.items()
    ]
    swaps = swaps_among([*standings, Standing(device="unranked", reason="no fp32")])
    assert [(each.faster, each.slower, each.workload_ratio) for each in swaps] == [
        ("a", "c", 4),
        ("a", "b", 2),
    ]
