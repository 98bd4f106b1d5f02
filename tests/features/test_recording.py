"""--resume, and a disk that fills."""

import errno
import json
import os
import platform
import tempfile
import time
from functools import partial
from pathlib import Path

import onnx
import pytest

import fake_backend
import tierbench
from fake_backend import CURSED_M
from saved_specs import library_model
from tierbench import InputError
from tierbench.errors import code_of
from tierbench.features import recording
from tierbench.features.calibrate import profiles
from tierbench.features.calibrate.profiles import RemainingBudget
from tierbench.measure import session
from tierbench.models.spec import ModelSpec
from tierbench.results import read_results

QUICK = {"threads": [1], "budget_seconds": 0.001, "output": "r.json"}
kernels = partial(tierbench.kernels, gemms=["100x100x100"], precisions=["fp32"], backends=["fake"], **QUICK)


@pytest.fixture(autouse=True)
def diary(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recording, "_CHEAP_SECONDS", 1e9)  # every save is made, however slow the machine
    return fake_backend.install(tmp_path, monkeypatch)


def interrupted(measure, phase, times=1, path="r.json"):
    """The file that is left by Ctrl-C, when that phase is reported for so many times."""
    seen = []

    def interrupt(progress):
        seen.append(progress.phase)
        if seen.count(phase) == times:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        measure(progress=interrupt)
    return read_results(path)


def resumed(measure):
    phases = []
    results = measure(resume=True, progress=lambda progress: phases.append(progress.phase))
    assert results.complete and results.checkpoint is None
    return results, list(dict.fromkeys(phases))


def test_a_resumed_run_keeps_whole_rounds_and_says_that_it_was_resumed():
    measure = partial(kernels, gemms=["100x100x100", f"{CURSED_M}x8x8"], backends=["fake", "fake:crash"])
    first = interrupted(measure, "round 2", times=5)  # in the middle of it
    second = interrupted(partial(measure, resume=True), "round 3")
    results, phases = resumed(measure)
    assert (first.rounds, second.rounds) == (1, 2)
    assert phases == ["starting workers", "preparing", "round 3", "checking"]
    *timed, crashed = results.records
    assert {(each.status, each.rounds, each.checked_after_timing) for each in timed} == {("ok", 3, True)}
    assert (crashed.status, crashed.reason) == ("failed", first.records[-1].reason)
    assert (results.started, len(results.resumed)) == (first.started, 2)
    assert results.measured_seconds > second.measured_seconds > first.measured_seconds
    assert list(map(code_of, read_results("r.json").warnings)).count("resumed") == 1
    assert results == read_results("r.json") and not Path("r.1.json").exists()


def test_groups_stay_as_they_were_and_a_finished_one_is_not_timed_again(monkeypatch):
    measure = partial(kernels, gemms=["100x100x100", "101x100x100", "102x100x100"])
    monkeypatch.setattr(session, "memory_budget_bytes", lambda cases: 10**6)
    first = interrupted(measure, "round 2, group 2 of 3")
    monkeypatch.setattr(session, "memory_budget_bytes", lambda cases: 10**3)
    with pytest.raises(InputError, match=r"cannot be resumed: .* MB is free now"):
        measure(resume=True)
    monkeypatch.setattr(session, "memory_budget_bytes", lambda cases: 10**9)
    results, phases = resumed(measure)
    assert phases[1:3] == ["preparing, group 2 of 3", "round 2, group 2 of 3"]
    assert results.records[0].canary_samples == first.records[0].canary_samples
    assert [each.rounds for each in results.records] == [3, 3, 3]


def test_roofs_are_resumed():
    measure = partial(tierbench.roofs, backends=["fake"], **QUICK)
    first = interrupted(measure, "round 3")
    (abandoned := Path(".tierbench-99999999.partial")).touch()
    results, _ = resumed(measure)
    assert not abandoned.exists()
    assert [2 * len(roof.samples) for roof in results.roofs] == [
        3 * len(each.samples) for each in first.roofs
    ]


def test_a_simulator_repeats_nothing(diary):
    measure = partial(kernels, gemms=["8x8x64", "9x8x64"], precisions=["int8"], backends=["fake:simulator"])
    first = interrupted(measure, "simulating fake:simulator", times=4)
    assert [each.status for each in first.records] == ["ok", "skipped"]
    calls = len(diary("simulate"))
    assert [each.status for each in resumed(measure)[0].records] == ["ok", "ok"]
    assert {entry["shape"] for entry in diary("simulate")[calls:]} == {"9x8x64", "1x1x1"}


def test_layers_keep_their_samples():
    measure = partial(tierbench.layers, "generic-tiny-0", backends=["native"], **QUICK)
    first = interrupted(measure, "round 3")
    results, _ = resumed(measure)
    assert {each.tier for each in results.records} == {1, 2, 3}
    for before, after in zip(first.records, results.records, strict=True):
        assert before.samples and after.samples[: len(before.samples)] == before.samples
        assert (after.key, after.status, after.rounds) == (before.key, "ok", 3)


def test_a_network_that_has_run_alone_does_not_again():
    model, start = "generic-tiny-0", time.time() - 5
    Path("m.csv").write_text("time,watts\n" + "".join(f"{start + n / 10:.2f},7\n" for n in range(5000)))
    alone = {"sustain_seconds": 0.02, "meter": "m.csv"}
    measure = partial(tierbench.network, "generic-tiny-1", model, backends=["native"], **alone, **QUICK)
    first = interrupted(measure, f"running {model} alone")
    results, phases = resumed(measure)
    assert phases == ["starting workers", "reading idle power", f"running {model} alone"]
    assert results.records[0].sustained == first.records[0].sustained
    assert [each.power.loaded_watts for each in results.records] == pytest.approx([7, 7])
    assert first.records[0].sustained and results.records[1].sustained and not first.records[1].sustained


def test_a_calibration_keeps_its_cost_models_and_the_rounds_of_the_next(monkeypatch):
    monkeypatch.setattr(profiles, "generic_names", lambda *_: [f"generic-tiny-{n}" for n in range(3)])
    monkeypatch.setattr(profiles, "_LOADING_SHARE", 1e3)
    monkeypatch.setattr(RemainingBudget, "is_spent", False)
    monkeypatch.setattr(RemainingBudget, "admits", lambda *_: True)
    measure = partial(tierbench.calibrate, backends=["native", "onnxruntime"], **QUICK)
    first = interrupted(measure, f"round 3, {(label := 'onnxruntime fp32 on 1 thread')}")
    results, phases = resumed(measure)
    assert phases[1:5] == [f"{phase}, {label}" for phase in ("preparing", "round 3", "checking", "fitting")]
    assert all(phase.endswith("the libraries' roofs") for phase in phases[5:])
    assert [each.backend for each in results.cost_models] == ["native", "onnxruntime"]
    assert first.cost_models == results.cost_models[:1]
    assert list(map(code_of, results.warnings)).count("few-networks") == 2
    for before, after in zip(first.records, results.records, strict=True):
        assert before.samples and after.samples[: len(before.samples)] == before.samples


def test_an_absent_file_is_begun_and_a_finished_one_left_alone(caplog):
    results, _ = resumed(kernels)
    assert not results.resumed and "r.json does not exist yet" in caplog.text
    Path("r.json").write_bytes(b"")  # as mktemp leaves it
    results, _ = resumed(kernels)
    assert results == read_results("r.json")
    content = Path("r.json").read_bytes()
    assert resumed(kernels) == (results, [])
    assert Path("r.json").read_bytes() == content and "finished already" in caplog.text
    with pytest.raises(InputError, match="--seed was 0 and is now 1"):
        kernels(resume=True, seed=1)
    with pytest.raises(InputError, match="name its file with -o"):
        kernels(resume=True, output=None)


def test_what_has_changed_is_named_and_the_file_is_left_alone(monkeypatch):
    interrupted(kernels, "round 2")
    saved = Path("r.json").read_text()

    def refused(complaint, edit=lambda data: None, measure=kernels, **changes):
        edit(data := json.loads(saved))
        Path("r.json").write_text(text := json.dumps(data))
        with pytest.raises(InputError, match=f"r.json: cannot be resumed: .*{complaint}"):
            measure(resume=True, **changes)
        assert Path("r.json").read_text() == text and not Path("r.1.json").exists()

    refused("--budget was 0.001 and is now 5", budget_seconds=5)
    refused("--precision was fp32 and is now int8", precisions=["int8"])
    refused("the list of shapes was 1 with", gemms=["100x100x101"])
    refused("--cache was absent and is now cold", caches=["cold"])
    refused("the command was kernels and is now roofs", measure=partial(tierbench.roofs, **QUICK))
    refused("the host's CPU was Z80", lambda data: data["host"].update(cpu="Z80"))
    refused("the host's memory was 1 MB", lambda data: data["host"].update(memory_bytes=10**6))
    refused("tierbench was 0.0 and", lambda data: data.update(version="0.0"))
    refused("fake's sdk was 1 and", lambda data: data["backends"][0]["versions"].update(sdk="1"))
    refused("does not record the command", lambda data: data.pop("request"))
    refused("its cases and probes are not those", lambda data: data["checkpoint"].pop("outcomes"))
    refused("was altered", lambda data: data["checkpoint"].update(groups=1))
    monkeypatch.setattr(platform, "node", lambda: "its twin")
    refused("a host of another name")


@pytest.mark.parametrize(("external", "named"), [(False, "the model's"), (True, "the external weights'")])
def test_a_model_whose_weights_have_changed_is_refused(external, named):
    def write(seed):
        Path("m.data").unlink(missing_ok=True)
        model = library_model(ModelSpec("generic-tiny-0"), seed)
        onnx.save(model, "m.onnx", save_as_external_data=external, location="m.data", size_threshold=0)

    measure = partial(tierbench.network, "m.onnx", backends=["fake:private"], **QUICK)
    write(seed=0)
    interrupted(measure, "preparing")
    write(seed=1)
    with pytest.raises(InputError, match=rf"cannot be resumed: {named} digest was \w+ and is now"):
        measure(resume=True)


def test_results_never_take_the_place_of_the_model():
    Path("r.json").write_bytes(library_model(ModelSpec("generic-tiny-0"), 0).SerializeToString())
    Path("m.onnx").symlink_to("r.json")
    with pytest.raises(InputError, match="is one of the files to be read"):
        tierbench.network("m.onnx", **QUICK)


@pytest.fixture
def fill_the_disk(tmp_path, monkeypatch):
    """For the results' folder, between these phases. The temporary folder is on another disk."""
    (other := tmp_path / "other").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(other))
    state = {"full": False}

    def fsync(_):
        if state["full"] and any(Path().glob(".*.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def between(first, last=None):
        def progress(each):
            state["full"] = each.phase == first or (state["full"] and each.phase != last)

        return progress

    monkeypatch.setattr(os, "fsync", fsync)
    return between


def test_results_that_a_full_disk_refuses_are_rescued(fill_the_disk, caplog):
    with pytest.raises(tierbench.UnsavedError, match=r"r\.json: cannot be written: No space left") as caught:
        kernels(progress=fill_the_disk("round 2"))
    (rescued,) = Path("other").glob("*/r.json")
    assert str(rescued) in str(caught.value)
    assert read_results(rescued) == caught.value.results and caught.value.results.complete
    assert read_results("r.json").rounds == 1
    assert caplog.text.count("Measuring goes on") == 1


def test_a_disk_that_is_freed_in_time_costs_nothing(fill_the_disk):
    assert kernels(progress=fill_the_disk("round 1", "round 3")) == read_results("r.json")
    assert not list(Path("other").iterdir())


def test_a_disk_that_is_full_already_is_refused_before_measuring(fill_the_disk, diary):
    Path("r.json").write_text("earlier")
    with pytest.raises(InputError, match="No space left"):
        kernels(progress=fill_the_disk("starting workers"))
    assert Path("r.json").read_text() == "earlier" and not diary("pack")


def test_an_unfinished_file_of_0_1_0_opens_but_is_not_resumed():
    first = interrupted(kernels, "round 2")
    data = json.loads(Path("r.json").read_text())
    course = {"stages": [], "finished": 0}
    data["checkpoint"] = {"machine": data["checkpoint"]["machine"], "course": course, "outcomes": {}}
    data["host"]["cpu"] = "as 0.1.0 named it"
    Path("r.json").write_text(text := json.dumps(data))
    assert read_results("r.json").records == first.records
    with pytest.raises(InputError, match="from another version of tierbench"):
        kernels(resume=True)
    assert Path("r.json").read_text() == text
