"""An entry point is all that a runtime needs, in every command. It has no kernels, and times no steps."""

import pytest

import fake_runtime
import fake_sessions
import tierbench
from tierbench.measure.jobs import JobError, Target
from tierbench.measure.worker.server import Server, _job_error
from tierbench.runtimes import registry
from tierbench_kernels import registry as kernels

QUICK = {"threads": [1], "budget_seconds": 0.3}


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    fake_runtime.install(tmp_path, monkeypatch)
    monkeypatch.setenv("TIERBENCH_KEEP_DISTURBED", "1")


@pytest.fixture
def model(tmp_path):
    return fake_sessions.write_model(tmp_path / "small.onnx")


def test_it_is_listed_with_its_versions_or_why_it_is_missing(monkeypatch):
    monkeypatch.setattr(kernels, "backend_names", list)
    monkeypatch.setattr(registry, "_BUILT_IN", {})
    bare, broken = tierbench.backends().backends
    assert (bare.spec, bare.available, bare.device, bare.versions) == ("bare", True, "cpu", {"bare": "1.2"})
    assert (broken.spec, broken.available) == ("broken", False) and "absent" in broken.reason


def test_an_unknown_name_is_told_of_the_runtimes_too():
    with pytest.raises(JobError, match=r"choose from bare, .*native"):
        Server().open(Target("bear"))


def test_a_missing_library_skips_it():
    with pytest.raises(Exception, match="install libbare") as caught:
        Server().open(Target("bare:absent"))
    assert _job_error(caught.value).status == "skipped"


def test_a_network_is_checked_and_held_to_the_roofs_of_the_cpu(model):
    results = tierbench.network(model, backends=["bare", "bare:wrong", "bare:refuse"], **QUICK)
    right, wrong, refused = results.records
    assert (right.status, wrong.status, refused.status) == ("ok", "inexact", "unsupported")
    assert "Frobnicate" in refused.reason
    assert {(roof.device, roof.backend) for roof in results.roofs} == {("cpu", "native")}
    assert 0 < right.executed_ops <= right.ops and 0 < right.bound_seconds < right.seconds


def test_without_step_times_layers_gives_the_whole_network_and_says_so(model):
    (whole,) = tierbench.layers(model, backends=["bare"], **QUICK).records
    assert (whole.tier, whole.status) == (3, "ok")
    assert any("no step times" in note for note in whole.notes)


def test_its_kernels_are_unsupported():
    results = tierbench.kernels(gemms=["8x8x8"], precisions=["fp32"], backends=["bare", "native"], **QUICK)
    assert {each.backend: each.status for each in results.records} == {"bare": "unsupported", "native": "ok"}


def test_a_profile_gives_estimates_where_the_runtime_is_not_installed(tmp_path, monkeypatch):
    profile = tmp_path / "profile.json"
    tierbench.calibrate(backends=["bare"], threads=[1], budget_seconds=3, output=profile)
    here = tierbench.predict("mlp", device=profile).predictions
    monkeypatch.setattr(registry, "_entries", lambda: registry._BUILT_IN)
    assert tierbench.predict("mlp", device=profile).predictions == here
    assert [each.backend for each in here] == ["bare"] and here[0].estimate_seconds > 0
