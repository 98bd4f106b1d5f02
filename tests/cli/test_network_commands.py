"""`layers` and `network` end to end, on real runtimes and small models."""

import json
import shlex
import threading
import time

import numpy as np
import onnx
import psutil
import pytest

import onnx_text
import tierbench
from hand_made_models import write_model
from tierbench.cli import main
from tierbench.host.facts import read_host
from tierbench.measure.loop import Loop

MLP = "fashion-mlp-64-fp32"
QUICK = ["--threads", "1", "--budget", "0.03"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def records(capfd):
    def records(*words, tier=3, status=0):
        assert main([*words, "--json"]) == status
        return [each for each in json.loads(capfd.readouterr().out)["records"] if each["tier"] == tier]

    return records


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("network", "MODEL"),
        ("layers", "MODEL"),
        ("network mlp --streams 0", "--streams"),
        ("network mlp --streams 5000", "--streams"),
        ("network mlp --sustain 0", "--sustain"),
        ("network mlp --sustain inf", "--sustain"),
        ("network mlp --provider abacus", "abacus"),
        ("layers mlp --provider cpu --backend native", "add onnxruntime"),
        ("network mlp --loadgen Server", "Server"),
        ("network mlp --labels y.npz", "--data"),
        ("network mlp --data absent.npz", "absent.npz"),
        ("network cnv --data fashion-mnist", "fashion-mnist"),
        ("run cnv --data fashion-mnist", "fashion-mnist"),
        (f"network {MLP} --data fashion-mnist --precision binary", "timing only"),
        ("network mlp --quantize", "--data"),
        (f"network {MLP} --save-quantized taken.onnx", "exists already"),
        ("network fashion --save-quantized new.onnx", "just one"),
        ("roofs --meter absent.csv", "absent.csv"),
        ("inspect fashion", "inspect one"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_before_any_measuring(line, named, tmp_path, capfd, monkeypatch):
    monkeypatch.delattr(Loop, "measure")
    (tmp_path / "taken.onnx").write_text("a user's file")
    assert main(shlex.split(line)) == 2
    out, err = capfd.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert named in err


def test_a_misspelt_keyword_is_refused():
    with pytest.raises(TypeError, match="gemm_only"):
        tierbench.network("mlp", gemm_only=["numpy"])


def test_a_quantized_twin_is_scored_beside_its_original_kept_and_reproduced(records):
    words = ["network", MLP, "--save-quantized", "kept/int8.onnx", "--backend", "native", *QUICK]
    original, twin = records(*words)
    assert [(each["status"], each["precision"]) for each in (original, twin)] == [
        ("ok", "fp32"),
        ("ok", "int8"),
    ]
    assert original["top1"] > 0.8
    assert twin["top1"] == pytest.approx(original["top1"], abs=0.02)
    assert (twin["evaluation"]["inputs"], twin["evaluation"]["agreement"] > 0.98) == (2000 - 256, True)
    assert any("calibrated on" in note for note in twin["notes"])
    assert twin["peak_memory_bytes"] > twin["weight_bytes"]
    assert tierbench.inspect("kept/int8.onnx").digest == twin["problem"]["digest"]
    again = records(*shlex.split(twin["command"])[1:], "--budget", "0.03")
    assert [each["key"] for each in again] == [original["key"], twin["key"]]


def test_calibration_samples_all_of_data_that_is_sorted_by_class(records):
    x = np.random.default_rng(0).random((600, 1, 28, 28), np.float32)
    x[:300] /= 100
    np.savez("sorted.npz", x=x, y=np.repeat([0, 1], 300))
    records(
        "network", MLP, "--data", "sorted.npz", "--save-quantized", "q.onnx", "--backend", "native", *QUICK
    )
    graph = onnx.load("q.onnx").graph
    first = next(node for node in graph.node if node.op_type == "QuantizeLinear")
    (step,) = (onnx.numpy_helper.to_array(each) for each in graph.initializer if each.name == first.input[1])
    assert step == pytest.approx(1 / 255, rel=0.01)


def test_pairs_race_in_the_same_rounds_and_a_retyped_one_has_no_accuracy():
    results = tierbench.network(
        MLP, (MLP, "binary"), backends=["native", "onnxruntime"], threads=[1], budget_seconds=0.03
    )
    assert [(each.retyped, each.backend, each.status, each.top1 is not None) for each in results.records] == [
        (None, "native", "ok", True),
        (None, "onnxruntime", "ok", True),
        ("binary", "native", "ok", False),
        ("binary", "onnxruntime", "unsupported", False),
    ]
    assert {each.rounds for each in results.records[:3]} == {results.rounds}


@pytest.mark.skipif(read_host().threads < 2, reason="hardware: two streams need two CPUs")
def test_streams_divide_the_cpus_and_too_many_are_skipped(records):
    cpus = read_host().cpus[:2]
    words = ["network", "mlp", "--backend", "native", "--budget", "0.03", "--cpus", ",".join(map(str, cpus))]
    one, two, three = records(*words, "--streams", "1,2,3")
    assert [(each["threads"], each["cpus"], each["status"]) for each in (one, two)] == [
        (2, cpus, "ok"),
        (1, cpus, "ok"),
    ]
    assert (two["ops"], "--streams 2" in two["command"]) == (2 * one["ops"], True)
    assert (three["status"], "need 3 CPUs" in three["reason"]) == ("skipped", True)


def test_layers_on_a_library_and_an_operator_that_the_executor_lacks(records):
    text = "(float[1,64] x) => (float[1,64] y) { a = MatMul(x, w) b = Atan(a) y = MatMul(b, w) }"
    onnx.save(onnx_text.model(text, w=np.eye(64, dtype=np.float32)), "odd.onnx")
    parts = records("layers", "odd.onnx", "--backend", "onnxruntime", *QUICK, tier=2)
    assert [each["ops"] for each in parts if each["kernel_seconds"]] == [2 * 64 * 64] * 2
    (record,) = records("network", "odd.onnx", "--backend", "native", *QUICK)
    (fallback,) = record["fallbacks"]
    assert record["status"] == "ok"
    assert "atan" in fallback["reason"] and "ONNX Runtime" in fallback["reason"]


def test_a_loop_whose_trips_are_an_input_asks_for_their_number(capfd):
    body = """y = Loop(steps, , x) <body = step (int64 i, bool go, float[1,8] h) => (bool on, float[1,8] g) {
        on = Identity(go) g = MatMul(h, w)
    }>"""
    write_model("loop.onnx", "(float[1,8] x, int64 steps) => (float[1,8] y)", body, w=(8, 8))
    assert main(shlex.split("network loop.onnx --backend native,onnxruntime --threads 1 --budget 1")) == 2
    assert "--value steps=N" in capfd.readouterr().err.splitlines()[-1]
    (forecast,) = tierbench.predict("loop.onnx", device="l4").predictions
    assert "--value steps=N" in forecast.uncounted[0].reason


def test_a_worker_that_dies_between_rounds_is_replaced_and_its_network_loaded_again():
    others, killed = set(psutil.Process().children()), []

    def kill(progress):
        if progress.phase == "round 2" and not killed:
            killed.extend(set(psutil.Process().children()) - others)
            for worker in killed:
                worker.kill()
                while worker.status() != psutil.STATUS_ZOMBIE or worker.num_threads() > 1:
                    time.sleep(0.01)

    results = tierbench.network("mlp", backends=["native"], threads=[1], budget_seconds=0.03, progress=kill)
    assert killed
    assert [(each.status, each.rounds) for each in results.records] == [("ok", results.rounds)]


def test_loadgen_drives_the_same_session(records):
    pytest.importorskip("mlperf_loadgen")
    (record,) = records(
        "network", "mlp", "--backend", "native", "--batch", "2", *QUICK, "--loadgen", "offline,SingleStream"
    )
    offline, single = record["scenarios"]
    assert (offline["name"], offline["inputs_per_second"] > 0) == ("Offline", True)
    assert (single["p90_seconds"], single["reason"]) == (
        None,
        "SingleStream takes a batch of 1; use --batch 1",
    )


def test_an_external_meters_log_gives_energy(records, tmp_path):
    done = threading.Event()

    def log(file):
        while not done.wait(0.02):
            file.write(f"{time.time():.3f},7.5\n")

    with (tmp_path / "meter.csv").open("w", buffering=1) as file:
        file.write(
            "time,watts\n" + "".join(f"{time.time() - ago / 50:.3f},7.5\n" for ago in range(20, 0, -1))
        )
        logger = threading.Thread(target=log, args=[file])
        logger.start()
        try:
            (record,) = records("network", "mlp", "--backend", "native", *QUICK, "--meter", "meter.csv")
        finally:
            done.set()
            logger.join()
    assert "--meter meter.csv" in record["command"]
    power = record["power"]
    if "no reading for" in (power["reason"] or ""):
        pytest.skip("hardware: this machine is too busy for the test's logger to keep time")
    assert (power["basis"], power["idle_watts"], power["loaded_watts"]) == (
        "imported",
        *[pytest.approx(7.5)] * 2,
    )
    assert power["joules_per_input"] == pytest.approx(7.5 / record["inputs_per_second"])
