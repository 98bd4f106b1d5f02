"""LiteRT as a runtime, and TFLite files through the commands that measure."""

import numpy as np
import pytest

import tierbench
from tflite_files import Net, litert_outputs, saved_classifier
from tierbench.measure.feeding import outputs_on
from tierbench.models.datasets import load_dataset
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.registry import open_backend, open_session


@pytest.mark.parametrize(("kind", "precision"), [("fp16", "fp32"), ("int8", "int8"), ("dynamic", "int8")])
def test_its_steps_state_what_it_multiplies_in(tmp_path, kind, precision):
    facts = open_session(open_backend("litert"), ModelSpec.of(saved_classifier(tmp_path, kind))).facts
    assert (facts.variant, {step.precision for step in facts.steps}) == ("xnnpack", {precision})


def test_weights_that_the_file_dequantizes_are_multiplied_in_fp32(tmp_path):
    net = Net("dynamic")
    x, (codes, bias) = net.input(1, 8), net.weights(4, 8, per_channel=False)
    y = net.op("FULLY_CONNECTED", [x, net.op("DEQUANTIZE", [codes], (4, 8)), bias], (1, 4), "FullyConnected")
    (step,) = open_session(open_backend("litert"), ModelSpec.of(net.save(tmp_path, y))).facts.steps
    assert step.precision == "fp32"


def test_a_note_names_what_xnnpack_did_not_take(tmp_path):
    net = Net()
    y = net.op("REVERSE_V2", [net.dense(net.input(1, 8), 4), net.ints([1])], (1, 4))
    facts = open_session(open_backend("litert"), ModelSpec.of(net.save(tmp_path, y))).facts
    assert facts.notes == ("XNNPACK left REVERSE_V2 to LiteRT's own kernels",)


def test_it_gets_the_threads_that_were_asked_for(tmp_path, monkeypatch):
    from tierbench.runtimes import litert

    counts, interpreter = [], litert.Interpreter
    monkeypatch.setattr(
        litert, "Interpreter", lambda **given: counts.append(given["num_threads"]) or interpreter(**given)
    )
    open_session(open_backend("litert", threads=2), ModelSpec.of(saved_classifier(tmp_path)))
    assert counts == [2]


def test_it_refuses_other_formats_and_retyped_files(tmp_path):
    with pytest.raises(NotImplementedError, match=r"only \.tflite files"):
        open_session(open_backend("litert"), ModelSpec("fashion-mlp-64-fp32"))
    with pytest.raises(NotImplementedError, match="convert the model to int8"):
        open_session(
            open_backend("litert"), ModelSpec(str(saved_classifier(tmp_path, "fp32")), retyped="int8")
        )


def test_real_data_is_quantized_for_an_integer_input_and_codes_are_not(tmp_path):
    path = saved_classifier(tmp_path)
    codes = np.random.default_rng(0).integers(-128, 128, (3, 9, 9, 3), np.int8)
    wanted = np.concatenate([litert_outputs(path, [row[None]])[0] for row in codes])
    for name, values in (("codes.npy", codes), ("reals.npy", (codes + 3.0) * 0.04)):
        np.save(tmp_path / name, values)
        dataset = load_dataset(str(tmp_path / name))
        assert np.array_equal(
            outputs_on(dataset, ModelSpec.of(path), lambda x: litert_outputs(path, x)), wanted
        )


def test_it_is_a_default_runtime_for_a_tflite_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tierbench.features.benchmark.command.default_runtimes", lambda: ["native"])
    results = tierbench.network(saved_classifier(tmp_path), threads=[1], budget_seconds=0.3)
    whole = {(each.backend, each.status, each.precision) for each in results.records if each.tier == 3}
    assert whole == {("native", "ok", "int8"), ("litert", "ok", "int8")}
