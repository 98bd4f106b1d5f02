"""Files of format 1, as tierbench 0.1.0 wrote them, open whole and still work.

NEVER REGENERATE OR EDIT format1/. It stands for the files that users keep. If a test here fails, fix the
reader or give it a migration. A later format gets a folder of its own.

There is one of each kind of document. They ran on a busy machine, so their times say nothing of its speed.
Two full paths were shortened, and the kit lacks the large output of generic-spatial-0.
"""

import hashlib
import json
from pathlib import Path

import pytest

import tierbench
from json_schemas import DOCUMENTS
from tierbench.results import read_results, to_json

FOLDER = Path(__file__).with_name("format1")
RESULTS, PROFILE = FOLDER / "results.json", FOLDER / "profile.json"
OWN_KINDS = ("backends", "comparison", "devices", "diagnoses", "fleet", "inspection", "predictions", "proxy")
KINDS = {
    **dict.fromkeys(("results", "profile", "imported", "kit-profile", "unfinished"), "results"),
    **{name: name for name in (*OWN_KINDS, "scorecard", "sweep", "validation")},
    "measured-diagnoses": "diagnoses",
    "kit/kit": "kit",
}
ESTIMATE_SECONDS = {"native": 0.0233, "onnxruntime": 0.0382}  # of resnet18 on the profile, by 0.1.0
each_file = pytest.mark.parametrize("path", [RESULTS, PROFILE], ids=lambda path: path.stem)


def leaves(value, place=()):
    """Every value by its place, empty lists and objects included."""
    if value and isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, (*place, key))
    else:
        yield place, value


def test_the_files_are_untouched():
    contents = b"".join(path.read_bytes().strip() for path in sorted(FOLDER.rglob("*.*")))
    assert hashlib.sha256(contents).hexdigest()[:16] == "aeb6cef8f63d2b2f"


def test_there_is_one_of_every_kind():
    assert set(KINDS.values()) == DOCUMENTS.keys()


@pytest.mark.parametrize("name", KINDS)
def test_it_opens_with_nothing_dropped_or_altered(name):
    path = FOLDER / f"{name}.json"
    stored = json.loads(path.read_bytes())
    document = read_results(path) if KINDS[name] == "results" else DOCUMENTS[KINDS[name]](**stored)
    read = dict(leaves(json.loads(to_json(document))))
    stored.pop("format", None)  # a migration may raise it
    assert [place for place, value in leaves(stored) if read.get(place, ...) != value] == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("imported", "resnet18"),
        ("kit-profile", "Cost models"),
        ("unfinished", "64x64x64"),
        ("predictions", "mlp"),
        ("diagnoses", "ecode"),
        ("measured-diagnoses", "fashion-mlp-64-fp32"),
        ("sweep", "zcu104"),
        ("validation", "mlp"),
        ("comparison", "hailo-8"),
        ("scorecard", "hailo-8"),
    ],
)
def test_report_draws_it(name, words, tmp_path):
    page = tierbench.report(FOLDER / f"{name}.json", output=tmp_path / "report.html")
    assert words in page.read_text(encoding="utf-8")


def test_a_returned_kit_still_imports():
    """Its outputs are right only if a seed still draws the same networks, weights and inputs."""
    statuses = {each.name: each.status for each in tierbench.import_(FOLDER / "kit").records}
    assert statuses == {"generic-tower-0": "ok", "generic-stem-0": "ok", "generic-spatial-0": "failed"}


@pytest.mark.parametrize(("name", "precision"), [("imported", "int8"), ("kit-profile", "fp32")])
def test_imported_times_still_give_estimates(name, precision):
    found = tierbench.predict("alexnet", device=FOLDER / f"{name}.json", precisions=precision)
    assert found.predictions[0].estimate_seconds > 0


def test_saved_statistics_still_give_a_proxy(tmp_path):
    proxy = tierbench.synth(FOLDER / "statistics.json", output=tmp_path / "proxy.onnx")
    stored = json.loads((FOLDER / "proxy.json").read_bytes())
    assert proxy.total.macs.model_dump() == pytest.approx(stored["total"]["macs"])


def test_report_draws_both(tmp_path):
    page = tierbench.report(RESULTS, PROFILE, output=tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("fashion-cnn-32-int8", "Cost models", "<svg"))


@each_file
def test_compare_accepts_every_key_count_and_time(path):
    """Its audit works each of them out again, so this holds their definitions still."""
    comparison = tierbench.compare(path)
    assert {flag.flag for flag in comparison.flags} <= {"above-roof"}
    assert any(contest.standings for contest in comparison.contests)


def test_its_cases_meet_those_of_a_run_today(fresh_results):
    (today,) = [each for each in read_results(fresh_results).records if each.tier == 3]
    assert today.key in {each.key for each in read_results(RESULTS).records}
    cases = tierbench.compare(RESULTS, fresh_results).cases
    assert {1, 3} <= {case.tier for case in cases}


@each_file
def test_export_has_every_record(path):
    rows = json.loads(tierbench.export(path, format="json"))["rows"]
    assert [row["key"] for row in rows] == [each["key"] for each in json.loads(path.read_bytes())["records"]]


def test_the_profile_still_means_the_same():
    predictions = tierbench.predict("resnet18", device=PROFILE).predictions
    estimates = {each.backend: each.estimate_seconds for each in predictions}
    assert estimates == pytest.approx(ESTIMATE_SECONDS, rel=0.1)
    assert all(each.coverage == 1 and 0 < each.bound_seconds < each.estimate_seconds for each in predictions)
    assert tierbench.diagnose("resnet18", device=PROFILE).diagnoses


def test_the_results_still_give_bounds():
    predictions = tierbench.predict("resnet18", device=RESULTS, precisions="int8").predictions
    assert predictions and all(
        each.bound_seconds > 0 and each.bound_basis == "measured" for each in predictions
    )


def test_a_comparison_does_not_open_with_a_calibration_network():
    assert "generic-" not in tierbench.compare(RESULTS, PROFILE, max_latency_seconds=1).conclusion[0]
