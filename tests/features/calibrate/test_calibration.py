import importlib
import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest

import fake_sessions
import tierbench
from tierbench.errors import InputError
from tierbench.features.calibrate import profiles
from tierbench.features.calibrate.profiles import RemainingBudget
from tierbench.measure.cases import open_cases
from tierbench.measure.jobs import NetworkJob, Target, Task
from tierbench.measure.log import Log
from tierbench.measure.loop import Loop
from tierbench.measure.records.gather import gather
from tierbench.measure.request import Request
from tierbench.models.spec import ModelSpec, load_model
from tierbench.results import read_results
from tierbench.roofline.costs import estimate

NAMES = [f"generic-{family}-{number}" for number in range(2) for family in ("tiny", "dense", "recurrent")]


@pytest.fixture
def few(monkeypatch):
    monkeypatch.setattr(profiles, "generic_names", lambda *_: NAMES)
    monkeypatch.setattr(profiles, "_LOADING_SHARE", 1e3)
    monkeypatch.setattr(RemainingBudget, "is_spent", False)
    monkeypatch.setattr(RemainingBudget, "admits", lambda *_: True)


def run_of(ops=0, weight_bytes=0):
    job = NetworkJob(ModelSpec("any"), ops, weight_bytes, 0)
    return SimpleNamespace(job=job, on_library=True, task=Task(Target("any"), job))


@pytest.mark.parametrize(("first_seconds", "admitted"), [(1e-4, True), (1e-2, False)])
def test_a_slower_device_gets_smaller_networks(first_seconds, admitted):
    remaining = RemainingBudget(loading_seconds=60, round_seconds=5, memory_bytes=2**32)
    remaining.charge(run_of(ops=10**7), first_seconds)
    assert remaining.admits(run_of(ops=10**9)) == admitted
    assert remaining.admits(run_of(ops=10**7))


def test_large_networks_never_use_up_the_memory():
    remaining, large = RemainingBudget(60, 5, memory_bytes=2**30), run_of(weight_bytes=2**25)
    while remaining.admits(large):
        remaining.charge(large, 1e-3)
    assert 0 < remaining.memory_bytes < 2**29
    assert remaining.admits(run_of(weight_bytes=2**20))


def test_the_budget_is_wall_time_with_opening_included(tmp_path, monkeypatch):
    requests = fake_sessions.install(tmp_path, monkeypatch)
    monkeypatch.setattr(
        profiles, "generic_names", lambda *_: (f"generic-tiny-{n}" for n in itertools.count())
    )

    def clock():
        return 5.0 * requests.count("load_network") + 0.2 * requests.count("visit")

    with open_cases(Request(backends=["fake"], threads=[1], budget_seconds=100), None) as cases:
        loop = Loop(cases, Log(), clock=clock)
        profiles.time_generic(loop, profiles.cost_model_targets(cases, ["fp32"])[0])
    results = gather(cases, loop.log, complete=True)
    assert len(results.records) == requests.count("load_network") == 7
    assert 85 < clock() < 100
    assert results.rounds >= 10
    for record in results.records:
        assert record.checked_after_timing and record.system_seconds is None
        assert sum(step.seconds for step in record.steps) == pytest.approx(record.seconds)
        assert [step.seconds for step in record.steps if not step.layers] == [fake_sessions.LAYOUT_SECONDS]


@pytest.mark.usefixtures("few")
def test_a_saved_profile_predicts_and_can_be_fitted_again(tmp_path, monkeypatch):
    path = tmp_path / "profile.json"
    tierbench.calibrate(backends=["native", "onnxruntime"], threads=[1], budget_seconds=0.01, output=path)
    profile = read_results(path)
    native, library = profile.cost_models
    assert profile.complete and {record.status for record in profile.records} == {"ok"}
    assert (native.backend, native.observations) == ("native", 4)  # it has no recurrent kernel
    assert (library.backend, library.observations) == ("onnxruntime", 6)
    assert any("Only 6 networks" in text for text in profile.warnings)
    assert str(tmp_path) not in path.read_text()

    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    refit, graph = importlib.import_module("refitting").refit, load_model("generic-tiny-7")
    for model in profile.cost_models:
        again = refit(profile, model)
        assert estimate(graph, again).estimate_seconds == pytest.approx(
            estimate(graph, model).estimate_seconds
        )
        assert again.disturbance == model.disturbance


@pytest.mark.usefixtures("few")
@pytest.mark.parametrize(
    ("backend", "precision", "status", "cause"),
    [
        ("fake:absent", "fp32", "skipped", "no such card"),
        ("fake:private", "fp16", "unsupported", "fp16"),
        ("fake:wrong", "fp32", "inexact", "is off by"),
    ],
)
def test_no_cost_model_comes_of_what_does_not_run_rightly(
    backend, precision, status, cause, tmp_path, monkeypatch
):
    fake_sessions.install(tmp_path, monkeypatch)
    profile = tierbench.calibrate(
        backends=[backend], precisions=[precision], threads=[1], budget_seconds=0.01
    )
    assert profile.cost_models == []
    assert {record.status for record in profile.records} == {status}
    assert profile.warnings[0].code == "no-cost-model" and cause in profile.warnings[0]


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ({"precisions": ["fp7"]}, "--precision"),
        ({"budget_seconds": 0}, "--budget"),
        ({"backends": ["native"], "provider": "cpu"}, "--provider"),
        ({"threads": [0]}, "--threads"),
    ],
)
def test_bad_input_is_refused_before_any_worker_starts(arguments, flag, tmp_path, monkeypatch):
    requests = fake_sessions.install(tmp_path, monkeypatch)
    with pytest.raises(InputError, match=flag):
        tierbench.calibrate(**arguments)
    assert requests == []
