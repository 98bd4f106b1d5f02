"""Files of format 1, as tierbench 0.1.0 wrote them, open whole and still work.

NEVER REGENERATE OR EDIT format1/. It stands for the files that users keep. If a test here fails, fix the
reader or give it a migration. A later format gets a folder of its own.

    tierbench run fashion-cnn-32-int8 --backend native,onnxruntime --threads 1 --budget 1
    tierbench calibrate --backend native,onnxruntime --threads 1 --budget 12

They ran on a busy machine, so their times say nothing of its speed.
"""

import hashlib
import json
from pathlib import Path

import pytest

import tierbench
from tierbench.results import read_results, to_json

FOLDER = Path(__file__).with_name("format1")
RESULTS, PROFILE = FOLDER / "results.json", FOLDER / "profile.json"
DIGESTS = {RESULTS: "74dabb2f1371eebd", PROFILE: "4707b1203b9b65b2"}
ESTIMATE_SECONDS = {"native": 0.0233, "onnxruntime": 0.0382}  # of resnet18 on the profile, by 0.1.0
each_file = pytest.mark.parametrize("path", DIGESTS, ids=lambda path: path.stem)


def leaves(value, place=()):
    """Every value by its place, empty lists and objects included."""
    if value and isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, (*place, key))
    else:
        yield place, value


@each_file
def test_it_is_untouched(path):
    assert hashlib.sha256(path.read_bytes().strip()).hexdigest()[:16] == DIGESTS[path]


@each_file
def test_it_opens_with_nothing_dropped_or_altered(path):
    read = dict(leaves(json.loads(to_json(read_results(path)))))
    stored = dict(leaves(json.loads(path.read_bytes())))
    del stored["format",]  # a migration may raise it
    assert len(stored) > 5000
    assert [place for place, value in stored.items() if read.get(place, ...) != value] == []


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
