"""`predict` and `diagnose` with the FPGA overlay as the device."""

import numpy as np
import pytest

import tierbench
from fpga_support import needs_verilator
from tierbench.errors import InputError
from tierbench.features.diagnose.view import conclusion, evidence
from tierbench.features.predict.view import layers_table
from tierbench.features.report.command import render_page
from tierbench.measure.models import load_models
from tierbench.render.sections import Table
from tierbench.runtimes.executor.session import Executor
from tierbench_kernels.registry import open_backend
from views import sections_of

CNN, MLP = "fashion-cnn-32-binary", "fashion-mlp-256-binary"


def both(model, device="fpga", **keywords):
    return tierbench.predict(model, device=device, **keywords).predictions


def design_file(tmp_path, text):
    (tmp_path / "design.toml").write_text(text)
    return f"fpga:{tmp_path / 'design.toml'}"


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("model", [CNN, "fashion-mlp-64-int8"])
def test_each_arrangement_has_a_bound_below_its_estimate_and_layers_that_add_up(model, batch):
    found = both(model, batches=[batch])
    assert [each.arrangement for each in found] == ["shared engine", "dataflow"]
    for each in found:
        assert (each.bound_basis, each.estimate_basis) == ("datasheet", "estimated")
        timed = [layer for layer in each.layers if not layer.on_host]
        assert all((layer.bound_seconds or 0) <= layer.estimate_seconds for layer in timed)
        assert sum(layer.bound_seconds or 0 for layer in timed) == pytest.approx(each.bound_seconds)
        assert sum(sum(layer.terms.values()) for layer in timed) == pytest.approx(each.estimate_seconds)
        assert each.estimate_inputs_per_second <= each.bound_inputs_per_second


def test_a_pipelines_throughput_is_its_slowest_stages_and_further_inputs_follow_at_that_rate():
    one, many = (both(MLP, "fpga:32x128@300", batches=[batch])[1] for batch in (1, 9))
    cycles = 784 * 256 // (16 * 128 // 8)  # half of the array, in int8 lanes
    assert (one.slowest_stage, one.estimate_inputs_per_second) == ("fc0/gemm", pytest.approx(300e6 / cycles))
    assert many.estimate_seconds - one.estimate_seconds == pytest.approx(8 * cycles / 300e6)
    assert any("has not been built or simulated" in note for note in one.notes)


def test_the_hosts_steps_are_listed_with_no_time():
    for each in both(CNN):
        hosted = {layer.name: layer.estimate_seconds for layer in each.layers if layer.on_host}
        assert hosted == {"quant": None, "conv1/maxpool": None}
        assert {*hosted, "fc3/norm"} <= {node.name for node in each.uncovered}
        assert 0 < each.coverage < 1
        assert "on the host" in layers_table(each).rows[0]


def test_a_float_model_is_told_of_precision(tmp_path):
    assert all(
        each.status == "unsupported" and "--precision" in each.reason for each in both("fashion-mlp-64-fp32")
    )
    assert all(each.estimate_seconds for each in both("fashion-mlp-64-fp32", precisions=["ternary"]))
    narrow = design_file(tmp_path, 'precisions = ["binary"]')
    assert both("fashion-mlp-64-int8", narrow)[0].reason.endswith("--precision binary")


def test_weights_that_do_not_fit_are_reloaded_or_rule_out_the_pipeline(tmp_path):
    device = design_file(tmp_path, "weight_words = 256")
    shared, pipeline = both(MLP, device)
    assert (shared.weights_resident, shared.limit) == (False, "reloads")
    assert (pipeline.status, pipeline.estimate_seconds) == ("unsupported", None)
    assert "do not fit on chip" in pipeline.reason
    (diagnosis,) = tierbench.diagnose(MLP, device=device).diagnoses
    assert diagnosis.cause == "reloads"
    assert any(each.to == "weight_words = 2048" and each.speedup > 5 for each in diagnosis.remedies)


@pytest.mark.parametrize(
    ("device", "cause"),
    [("fpga:3x5", "power of two"), ("fpga:a.bit", "name the design"), ("fpga:missing.toml", "cannot read")],
)
def test_a_bad_design_is_an_input_error(device, cause):
    with pytest.raises(InputError, match=f"--device {device}: .*{cause}"):
        both(MLP, device)


def test_the_designs_file_is_never_overwritten(tmp_path):
    with pytest.raises(InputError, match="one of the files to be read"):
        both(MLP, design_file(tmp_path, "pe = 8"), output=tmp_path / "design.toml")


def test_it_stands_beside_other_devices_and_the_heatmap_has_the_pipelines_throughput():
    found = tierbench.predict(MLP, CNN, device=["fpga", "fpga:16x64@200", "l4"])
    bounds, _, throughputs = [each for each in sections_of(found) if isinstance(each, Table)]
    labels = ["fpga 16x64 at 200 MHz, shared engine", "fpga 16x64 at 200 MHz, dataflow", "l4"]
    assert [row[0] for row in bounds.rows] == labels
    assert f"~{throughputs.rows[1][2]}" in render_page([found])


@pytest.mark.parametrize(
    ("model", "device", "batch", "verdict"),
    [
        ("fashion-mlp-64-binary", "fpga", 1, "call overhead"),
        (MLP, "fpga", 64, "compute"),
        ("fashion-mlp-64-int8", "fpga:128x256", 256, "stream bandwidth"),
    ],
)
def test_a_diagnosis_names_the_cause_and_adds_up_to_the_estimate(model, device, batch, verdict):
    (found,) = tierbench.diagnose(model, device=device, batches=[batch]).diagnoses
    assert f"bottleneck is {verdict}" in conclusion(found)
    assert found.bound_seconds + sum(loss.seconds for loss in found.losses) == pytest.approx(found.seconds)
    assert found.seconds == pytest.approx(both(model, device, batches=[batch])[0].estimate_seconds)


def test_a_recurrent_layers_products_are_each_counted_once():
    shared = both("lstm", precisions=["int8"])[0]
    assert sum(layer.ops for layer in shared.layers) == shared.ops
    assert shared.warnings[0].startswith("`tierbench network` runs ")


def test_depthwise_layers_leave_lanes_idle():
    (found,) = tierbench.diagnose("mobilenet-v1", device="fpga", precisions=["int8"]).diagnoses
    assert found.losses[0].cause == "lanes"
    assert "of the array" in evidence(next(each for each in found.layers if each.cause == "lanes"))


@needs_verilator
@pytest.mark.parametrize(
    ("design", "resident"),
    [("", True), ("pe = 4\nsimd = 32\nweight_words = 96\nrow_words = 24", False)],
    ids=["resident", "reloaded"],
)
def test_the_shared_engine_agrees_with_the_simulated_network(tmp_path, design, resident):
    device = design_file(tmp_path, design)
    for model in load_models([CNN, "fashion-mlp-64-int8"], batches=[2]):
        session = Executor(open_backend(device), model.spec.graph())
        session.load([np.zeros(value.shape, np.float32) for value in model.graph.inputs])
        session.compute()
        shared = both(model.spec.model, device, batches=[2])[0]
        assert shared.weights_resident == resident
        assert shared.estimate_seconds == pytest.approx(session.time(1), rel=0.02)
