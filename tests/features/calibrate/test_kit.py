"""A small kit goes out, is timed where tierbench cannot be imported, and comes back whole or spoilt."""

import csv
import importlib.util
import json
import os
import pickle
import runpy
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import tierbench
from decoder_configs import LLAMA, saved
from tierbench.features.calibrate import kit as kits
from tierbench.features.calibrate.kit_import import About, read_about
from tierbench.models.trained import FOLDER
from tierbench.results import read_results
from tierbench.runtimes.reference import Expected, kit_mismatch
from views import print_document

NAMES = [f"generic-tiny-{number}" for number in range(5)] + ["generic-stem-0", "generic-dense-0"]
FIRST, SECOND, THIRD = NAMES[:3]
PROXY = "proxy-1-fashion-mlp-64-fp32"
HIDDEN = "import sys\nsys.modules['tierbench'] = sys.modules['tierbench_kernels'] = None\n"
UNRULY_SDK = f"""
class YourSdk(OnnxRuntime):
    def __init__(self, model, inputs, threads):
        if model.stem == {FIRST!r}:
            raise ValueError("no such operator")
        if model.stem == {SECOND!r}:
            os._exit(3)
        super().__init__(model, inputs, threads)


SDKS: """


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sent") / "kit"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kits, "kit_names", lambda seed: NAMES)
        tierbench.calibrate(kit=folder, proxies=[FOLDER / "fashion-mlp-64-fp32.onnx"], seed=3)
    return folder


@pytest.fixture(scope="module")
def timed(sent, tmp_path_factory):
    folder = shutil.copytree(sent, tmp_path_factory.mktemp("timed") / "kit")
    run_script(folder, "--sdk", "onnxruntime", "--device", "Acme <b>X1</b>")
    return folder


@pytest.fixture
def kit(timed, tmp_path):
    return shutil.copytree(timed, tmp_path / "kit")


def run_script(folder, *arguments):
    """Its worker process inherits the hiding too."""
    (folder.parent / "sitecustomize.py").write_text(HIDDEN)
    hidden = {"env": os.environ | {"PYTHONPATH": str(folder.parent)}, "capture_output": True, "timeout": 120}
    assert subprocess.run([sys.executable, "-c", "import tierbench"], **hidden).returncode
    done = subprocess.run([sys.executable, folder / "time_kit.py", "--seconds", "0.01", *arguments], **hidden)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def sheet(folder):
    with (folder / "timings.csv").open() as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def write_sheet(folder, rows):
    lines = [",".join(row.values()) for row in rows.values()]
    (folder / "timings.csv").write_text("\n".join(["case,latency_ms,precision,note", *lines]))


def output(folder, case):
    return folder / "outputs" / f"{case}.0.npy"


def reasons(results, status="failed"):
    return {record.name: record.reason for record in results.records if record.status == status}


def test_a_kit_is_plain_onnx_and_holds_no_answers(sent):
    files = {path.relative_to(sent).as_posix() for path in sent.rglob("*.*")}
    assert files == {"README.md", "time_kit.py", "kit.json", "timings.csv", "about.csv"} | {
        name for case in (*NAMES, PROXY) for name in (f"models/{case}.onnx", f"inputs/{case}.0.npy")
    }
    for path in sent.glob("models/*"):
        onnx.checker.check_model(path)
    with pytest.raises(tierbench.InputError, match="no case has a time"):
        tierbench.import_(sent)


def test_what_comes_back_is_a_profile_that_says_whose_word_it_is(kit, tmp_path, capsys):
    shutil.rmtree(kit / "inputs")
    for name in NAMES:
        (kit / "models" / f"{name}.onnx").unlink()
    tierbench.import_(kit, output=tmp_path / "acme.json")
    results = read_results(tmp_path / "acme.json")
    stated = {name: pytest.approx(float(row["latency_ms"]) / 1000) for name, row in sheet(kit).items()}
    assert {record.name: record.seconds for record in results.records} == stated
    assert {(record.basis, record.device) for record in results.records} == {("imported", "Acme <b>X1</b>")}
    (model,) = results.cost_models
    assert (model.backend, model.observations) == ("onnxruntime", len(NAMES))
    assert model.reported.sdk.startswith("ONNXRuntime 1.")
    assert (model.reported.precisions, model.reported.transfers_timed) == (["fp32"], True)

    (prediction,) = tierbench.predict("generic-stem-0", device=results).predictions
    assert prediction.estimate_seconds and prediction.bound_basis == "imported"
    assert "self-reported" in " ".join(prediction.notes)
    compared = tierbench.compare(tmp_path / "acme.json", "orin-nano", models=["generic-stem-0"])
    assert compared.sources[0].bases == ["imported"] and not compared.flags
    assert len(compared.contests) == 1 and "self-reported" in " ".join(compared.warnings)
    assert compared.forecasts[0].prediction.bound_basis == "imported"
    print_document(results)
    assert PROXY in capsys.readouterr().out


def test_a_language_model_on_it_says_whose_word_it_is_too(kit, tmp_path):
    config, results = saved(tmp_path, LLAMA), tierbench.import_(kit)
    own, other = tierbench.predict(config, device=results, precisions=["fp32", "int8"]).generations
    assert "self-reported" in " ".join(own.notes)
    assert "its kit was not timed in int8" in other.reason


def test_openvino_runs_it_in_fp32_whatever_its_default(sent, tmp_path):
    if importlib.util.find_spec("openvino") is None:
        pytest.skip("needs the openvino extra")
    kit = shutil.copytree(sent, tmp_path / "kit")
    run_script(kit, "--sdk", "openvino")
    (model,) = tierbench.import_(kit).cost_models
    assert (model.backend, model.precision, model.observations) == ("openvino", "fp32", len(NAMES))
    assert model.reported.transfers_timed is False


def test_the_script_outlives_an_error_and_a_crash_and_keeps_to_its_memory(kit):
    script, earlier = kit / "time_kit.py", (kit / "timings.csv").read_text()
    script.write_text(script.read_text().replace("\nSDKS: ", UNRULY_SDK))
    total_bytes = sum(case["memory_bytes"] for case in json.loads((kit / "kit.json").read_text())["cases"])
    said = run_script(kit, "--sdk", "yours", "--memory-mb", str(0.99 * total_bytes / 1e6))
    assert said.count("timing cases") == 2
    assert earlier in [path.read_text() for path in kit.glob("timings.*.csv")]
    results = tierbench.import_(kit)
    assert reasons(results, "skipped") == {FIRST: "ValueError: no such operator", SECOND: "the SDK crashed"}
    assert results.cost_models[0].observations == len(NAMES) - 2


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_each_spoilt_case_is_named_and_left_out(kit, tmp_path):
    wrong, missing, constant, swapped, altered, pickled, linked = NAMES
    values = np.load(output(kit, wrong))
    values.flat[-1] += 0.002 * np.abs(values).max()
    np.save(output(kit, wrong), values)
    output(kit, missing).unlink()
    np.save(output(kit, constant), np.full_like(values := np.load(output(kit, constant)), values.mean()))
    shutil.copy(output(kit, linked), output(kit, swapped))
    model = onnx.load(kit / "models" / f"{altered}.onnx")
    model.graph.node.pop()
    onnx.save(model, kit / "models" / f"{altered}.onnx")
    np.save(output(kit, pickled), np.array([Trap(tmp_path / "sprung")]), allow_pickle=True)
    output(kit, linked).rename(tmp_path / "outside.npy")
    output(kit, linked).symlink_to(tmp_path / "outside.npy")

    results = tierbench.import_(kit)
    words = ("is off by", "is missing", "is constant", "has shape", "was altered", "not a whole", "leads out")
    assert all(word in reasons(results)[name] for name, word in zip(NAMES, words, strict=True))
    assert not results.cost_models and not (tmp_path / "sprung").exists()
    assert [record.name for record in results.records if record.seconds] == [PROXY]
    assert all(name in results.warnings[0] for name in NAMES)

    output(kit, PROXY).write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    with pytest.raises(tierbench.InputError, match="no timed case is right"):
        tierbench.import_(kit)
    assert not (tmp_path / "sprung").exists()


def test_outputs_are_held_to_the_precision_that_is_stated(kit):
    for name in NAMES:
        np.save(output(kit, name), np.load(output(kit, name)).astype(ml_dtypes.bfloat16).astype(np.float32))
    rows = sheet(kit)
    for name in NAMES[1:]:
        rows[name]["precision"] = "BFloat16"
    write_sheet(kit, rows)
    results = tierbench.import_(kit)
    assert [*reasons(results)] == [FIRST] and "it would pass as" in reasons(results)[FIRST]
    (model,) = results.cost_models
    assert (model.precision, model.reported.fitted, model.reported.cases) == ("bf16", 6, 7)
    (narrowed,) = tierbench.predict(FIRST, device=results).predictions
    assert narrowed.precision == "bf16" and narrowed.estimate_seconds and narrowed.bound_seconds
    (wide,) = tierbench.predict(FIRST, device=results, precisions=["fp32"]).predictions
    assert wide.estimate_seconds is None and "timed in bf16, not in fp32" in wide.reason


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16", "int8"])
def test_no_tolerance_passes_what_only_has_the_right_range(precision):
    generator = np.random.default_rng(0)
    values = 10 + generator.standard_normal(500) / 100
    expected = [Expected("y", values, np.array(0.003))]
    assert kit_mismatch([values.astype(np.float32)], expected, precision) is None
    for guess in (generator.permutation(values), np.full(500, 10.0), np.full(500, np.nan)):
        assert kit_mismatch([guess], expected, precision)


def test_missing_rows_lower_the_coverage_in_a_sheet_as_a_spreadsheet_saves_it(kit):
    lines = ["Acme's times;;", ";;", "Case;Latency (\u00b5s);Precision", f"{FIRST}.onnx;1.250,5;Float32"]
    lines += [f"{SECOND};error 12;", f"{THIRD};2 ms;", "resnet50;9;fp32", f"{NAMES[3]};#DIV/0!;"]
    (kit / "timings.csv").write_text("\r\n".join(lines), "utf-16")
    (kit / "about.csv").unlink()
    results = tierbench.import_(kit)
    times = {record.name: record.seconds for record in results.records if record.seconds}
    assert times == pytest.approx({FIRST: 1250.5e-6, THIRD: 2e-3})
    assert reasons(results, "skipped")[SECOND] == "error 12"
    reported = results.cost_models[0].reported
    assert (reported.fitted, reported.cases, reported.sdk, reported.transfers_timed) == (2, 7, None, None)
    assert "not in this kit: resnet50" in " ".join(results.warnings)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("timings.csv", f"case,latency_ms\n{FIRST},1\n{FIRST},2", "line 3: .* another time on line 2"),
        ("timings.csv", f"case,latency_ms\n{FIRST},-1", "line 2: .* above 0"),
        ("timings.csv", f"case,latency\n{FIRST},1", "no known unit"),
        ("timings.csv", f"case,latency_ms,precision\n{FIRST},1,fp9", "choose from fp32"),
        ("about.csv", "device,sdk,transfers_timed\nX1,Acme,maybe", "yes or no"),
        ("kit.json", "{", "line 1: not valid JSON"),
    ],
)
def test_what_cannot_be_read_is_refused_by_its_line(kit, name, text, message):
    (kit / name).write_text(text)
    with pytest.raises(tierbench.InputError, match=message):
        tierbench.import_(kit)


@pytest.mark.parametrize(
    ("name", "message"), [("timings.csv", "import its folder"), ("kit.zip", "unpack it")]
)
def test_a_sheet_or_an_archive_in_place_of_the_folder_gets_advice(sent, name, message):
    with pytest.raises(tierbench.InputError, match=message):
        tierbench.import_(sent / name)


def test_an_about_sheet_with_its_row_cleared_says_nothing(tmp_path):
    (tmp_path / "about.csv").write_text("device,sdk,threads,transfers_timed\n,,,\n")
    assert read_about(tmp_path) == About()


def test_the_script_says_once_that_its_sdk_is_not_installed(sent, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.setattr(sys, "argv", ["time_kit.py", "--sdk", "openvino"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(sent / "time_kit.py"), run_name="__main__")
    assert capsys.readouterr().err.count("pip install openvino") == 1


def test_a_case_cannot_be_named_after_a_path(kit):
    (kit / "kit.json").write_text((kit / "kit.json").read_text().replace(FIRST, "../../other"))
    with pytest.raises(tierbench.InputError, match="is damaged"):
        tierbench.import_(kit)


def test_nothing_is_written_over_or_left_half_written(kit, tmp_path, monkeypatch):
    monkeypatch.setattr(kits, "kit_names", lambda seed: NAMES)
    before = {path: path.stat().st_mtime_ns for path in kit.rglob("*")}
    with pytest.raises(tierbench.InputError, match="exists already"):
        tierbench.calibrate(kit=kit)
    with pytest.raises(tierbench.InputError, match="part of the kit"):
        tierbench.import_(kit, output=kit / "kit.json")
    assert {path: path.stat().st_mtime_ns for path in kit.rglob("*")} == before
    with pytest.raises(tierbench.InputError, match="no such file"):
        tierbench.calibrate(kit=tmp_path / "new", proxies=[tmp_path / "absent.onnx"])
    with pytest.raises(tierbench.InputError, match="takes only"):
        tierbench.calibrate(kit=tmp_path / "new", threads=[1])
    assert [case.name for case in tierbench.calibrate(kit=tmp_path / "new", cases=1).cases] == [FIRST]
