"""The benchmark's verdicts on invented runs, and one short run of its real cases."""

import importlib
from pathlib import Path

import pytest

from fake_results import record, results
from tierbench.results import read_results, to_json


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("repeatability")


def run(seconds, margin=0.05, **changes):
    interval = seconds * (1 - margin), seconds * (1 + margin)
    return results(records=[record(**{"seconds": seconds, "interval_seconds": interval} | changes)])


def verdicts(report):
    return [line.rpartition(" ")[2].strip("*.") for line in report.splitlines()[-2:]]


@pytest.mark.parametrize(
    ("last_runs", "expected"),
    [
        ([run(1.0), run(1.029)], ["met", "met"]),
        ([run(0.98), run(1.02)], ["missed", "met"]),
        ([run(1.0), run(1.02, margin=0.01)], ["met", "met"]),
        ([run(1.02, margin=0.01)] * 2, ["met", "missed"]),
        (
            [run(1.0), results(records=[record(status="disturbed", seconds=None, interval_seconds=None)])],
            ["missed", "met"],
        ),
    ],
)
def test_each_target_has_its_own_verdict(benchmark_module, last_runs, expected):
    assert verdicts(benchmark_module.report([run(1.0)] * 8 + last_runs)) == expected


def test_only_a_compute_bound_case_must_repeat(benchmark_module):
    def runs(limits):
        moving = [record(key="b", seconds=1 + index, limit=limit) for index, limit in enumerate(limits)]
        return [results(records=[record(), each]) for each in moving]

    assert verdicts(benchmark_module.report(runs(["L3", "L3"])))[0] == "met"
    assert verdicts(benchmark_module.report(runs(["L3", "compute"])))[0] == "missed"


def test_a_folder_is_judged_again_unless_its_runs_differ(benchmark_module, tmp_path, capsys):
    arguments = ["--folder", str(tmp_path), "--runs", "2"]
    (tmp_path / "run-01.json").write_text(to_json(run(1.0)))
    (tmp_path / "run-02.json").write_text(to_json(run(1.2)))
    assert benchmark_module.main(arguments) == 0
    assert "the worst moves by 20.0%" in capsys.readouterr().out
    (tmp_path / "run-02.json").write_text(to_json(run(1.0, key="other")))
    assert benchmark_module.main(arguments) == 2
    assert "same cases" in capsys.readouterr().err


def test_a_run_times_the_gemv_warm_and_cold_beside_the_other_cases(benchmark_module, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark_module, "_NETWORK", "fashion-mlp-64-fp32")
    path = tmp_path / "run.json"
    path.write_text(to_json(benchmark_module.measure("native", 0.01)))
    records = read_results(path).records
    assert {(each.status, each.threads) for each in records} == {("ok", 1)}
    assert [each.cache for each in records if each.weight_bytes == 2**24] == ["warm", "cold"]
    assert [each.tier for each in records].count(3) == 1
