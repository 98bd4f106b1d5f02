"""`calibrate`, `predict`, `diagnose`, `devices` and `import`, as a user types them."""

import json
import shlex
from pathlib import Path

import pytest

from fake_results import profile, results
from tierbench.cli import main
from tierbench.measure.loop import Loop
from tierbench.results import to_json


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    Path("profile.json").write_text(to_json(profile()))
    Path("empty.json").write_text(to_json(results(roofs=[])))


@pytest.fixture
def printed(capfd):
    def printed(line, status=0):
        assert main(shlex.split(line)) == status
        out = capfd.readouterr().out
        if "--json" in line:
            return json.loads(out)
        assert max(map(len, out.splitlines()), default=0) <= 80
        return " ".join(out.split())

    return printed


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("predict mlp", "--device"),
        ("predict --device l4", "MODEL"),
        ("predict mlp --device tx2-max", "tx2-maxn"),
        ("predict mlp --device absent.json", "absent.json"),
        ("predict mlp --device empty.json", "no roofs"),
        ("predict mlp --device profile.json --backend tvm", "has only"),
        ("predict mlp --device profile.json --threads 99999", "--threads"),
        ("predict mlp --device l4 --precision fp7", "fp7"),
        ("predict mlp --device profile.json -o profile.json", "another name"),
        ("diagnose", "MODEL"),
        ("diagnose fashion", "several models"),
        ("diagnose mlp --device l4 --budget 3", "--budget"),
        ("diagnose mlp --backend nonesuch", "nonesuch"),
        ("diagnose mlp -o profile.json/d.json", "profile.json"),
        ("calibrate --precision fp7", "fp7"),
        ("devices abacus", "abacus"),
        ("import absent.csv", "absent.csv"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_before_any_measuring(line, named, capfd, monkeypatch):
    monkeypatch.delattr(Loop, "measure")
    assert main(shlex.split(line)) == 2
    out, err = capfd.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert named in err


def test_predictions_have_the_promised_keys_and_are_no_device(printed, capfd):
    found = printed("predict mlp --device profile.json --device l4 --batch 1,8 --json -o p.json")[
        "predictions"
    ]
    assert [
        (each["device"], each["backend"], each["batch"], bool(each["estimate_seconds"])) for each in found
    ] == [
        ("profile.json", "onnxruntime", 1, True),
        ("l4", None, 1, False),
        ("profile.json", "onnxruntime", 8, True),
        ("l4", None, 8, False),
    ]
    assert all(each["precision"] == "fp32" and each["bound_seconds"] for each in found)
    assert main(["predict", "mlp", "--device", "p.json"]) == 2
    assert "holds no measurements" in capfd.readouterr().err


def test_one_network_gets_its_layers_and_several_get_a_matrix_and_a_heatmap(printed):
    assert "Layers of mlp on profile.json, onnxruntime" in printed("predict mlp --device profile.json")
    out = printed(
        "predict mlp cnv --device profile.json,tx2-maxn,edgetpu-fast --precision fp32,int8 -o p.json"
    )
    assert out.index("Bounds:") < out.index("unsupported") < out.index("Estimates:")
    assert "tierbench import" in out
    printed("report p.json profile.json -o p.html")
    page = Path("p.html").read_text()
    assert page.count("<svg") == 1 and "<script src" not in page
    assert "edgetpu-fast" in page and "onnxruntime fp32 fuses Relu" in page


def test_a_device_that_cannot_run_the_model_gives_status_2(printed):
    assert "--precision" in printed("predict mlp --device edgetpu-fast", status=2)
    assert "--precision" in printed("diagnose mlp --device edgetpu-fast", status=2)


def test_a_diagnosis_opens_with_its_conclusion_and_names_stay_text_on_its_page(printed):
    Path("<b>,1.json").write_text(to_json(profile()))
    out = printed("diagnose mlp --device '<b>,1.json' -o d.html")
    assert out.startswith("mlp on <b>,1.json") and out.index("DRAM bandwidth") < out.index("From the bound")
    page = Path("d.html").read_text()
    assert "<svg" in page and "&lt;b&gt;,1.json" in page and "<b>,1" not in page


def test_diagnose_measures_its_evidence_and_remedies_in_the_same_rounds(printed):
    document = printed("diagnose fashion-mlp-64-fp32 --threads 1 --budget 0.03 --json -o d.json")
    (found,) = document["diagnoses"]
    assert (found["backend"], found["basis"]) == ("native", "measured")
    records = document["measurements"]["records"]
    assert found["seconds"] in [pytest.approx(each["seconds"]) for each in records if each["tier"] == 3]
    assert found["bound_seconds"] + sum(each["seconds"] for each in found["losses"]) == pytest.approx(
        found["seconds"]
    )
    measured = {each["change"] for each in found["remedies"] if each["basis"] == "measured"}
    assert measured == {"precision", "batch", "backend"}
    assert any(each["name"].endswith(", aligned") for each in records)
    assert all(layer["evidence"]["overhead_seconds"] for layer in found["layers"])
    printed("report d.json")
    assert "From the bound to the measurement" in Path("report.html").read_text()


def test_devices_lists_the_catalogue_and_gives_sources_by_name(printed):
    devices = printed("devices --json")["devices"]
    listing = printed("devices")
    assert all(each["name"] in listing for each in devices)
    assert "[1]" in printed("devices tx2-maxn") and "[1]" not in listing


def test_imported_measurements_give_a_datasheet_an_estimate(printed):
    rows = "".join(
        f"{name},fp16,1,{ms}\n" for name, ms in (("resnet18", 6), ("resnet50", 14), ("alexnet", 5))
    )
    Path("mine.csv").write_text(f"model,precision,batch,latency_ms\n{rows}")
    assert "3 measurements (imported)" in printed("import mine.csv --device tx2-maxn -o tx2.json")
    (found,) = printed("predict googlenet --precision fp16 --device tx2.json --json")["predictions"]
    assert found["estimate_seconds"] > found["bound_seconds"]
    printed("report tx2.json")
    assert "tx2-maxn (imported)" in Path("report.html").read_text()
