"""`predict`, and `diagnose` with a device, on an invented profile."""

import subprocess
import sys
from itertools import pairwise

import pytest
from onnx import TensorProto, helper

import tierbench
from fake_results import profile, results, roof
from tierbench.errors import InputError
from tierbench.features.predict.view import remarks
from tierbench.models.builder import NetworkBuilder
from tierbench.results import to_json
from tierbench.results.catalogue import catalogue


@pytest.fixture
def saved(tmp_path):
    def saved(widths, side=None, last=None):
        """Dense layers; or 3x3 convolutions on images of this side."""
        net, image = NetworkBuilder(), (side, side) if side else ()
        x = net.input("x", widths[0], *image)
        for depth, width in pairwise(widths):
            weights = net.random(width, depth, 3, 3) if side else net.random(depth, width)
            x = net.node(
                "Relu", net.node("Conv", x, weights, pads=[1] * 4) if side else net.node("Gemm", x, weights)
            )
        x = net.node(last, x) if last else x
        path = tmp_path / "net.onnx"
        path.write_bytes(net.output(x, widths[-1], *image).model(0).SerializeToString())
        return path

    return saved


def predicted(model, device, **keywords):
    (prediction,) = tierbench.predict(model, device=device, **keywords).predictions
    return prediction


def test_a_profile_gives_a_bound_and_an_estimate_whose_layers_add_up(saved):
    found = predicted(saved([32, 32, 32], 16), profile())
    macs = 2 * 16 * 16 * 9 * 32 * 32
    assert found.bound_seconds == pytest.approx(2 * macs * (46 / 48) ** 2 / 1e11)  # without padding
    assert found.estimate_seconds == pytest.approx(2.5e-11 * macs + 2 * 2e-6 + 3e-6)
    assert found.interval_seconds[0] < found.estimate_seconds < found.interval_seconds[1]
    assert (found.bound_basis, found.estimate_basis, found.coverage) == ("measured", "estimated", 1)
    assert sum(layer.estimate_seconds for layer in found.layers) == pytest.approx(found.estimate_seconds)
    assert sum(layer.bound_seconds or 0 for layer in found.layers) == pytest.approx(found.bound_seconds)


def test_an_operator_without_a_cost_is_listed_and_lowers_the_coverage(saved):
    path = saved([32, 32], last="Softmax")
    found = predicted(path, profile())
    assert [node.operator for node in found.uncovered] == ["Softmax"]
    assert found.coverage == pytest.approx(2 / 3)
    assert found.estimate_seconds and found.interval_seconds is None
    assert any("Softmax" in each for each in tierbench.diagnose(path, device=profile()).diagnoses[0].warnings)


def with_classes(classes):
    (model,) = profile().cost_models
    return profile(cost_models=[model.model_copy(update={"classes": classes(model.classes)})])


def test_a_network_that_is_mostly_uncovered_gets_its_bound_and_no_estimate():
    found = predicted("mlp", with_classes(lambda classes: classes[-1:]))
    assert found.bound_seconds and found.estimate_seconds is None
    assert "no estimate" in found.reason and "GEMV" in found.reason


def test_a_profile_that_prices_an_unknown_feature_is_refused():
    renamed = {"seconds_per": {"compute: multiplications": 1e-11}}
    with pytest.raises(InputError, match=r"compute: multiplications.*calibrate again"):
        predicted("mlp", with_classes(lambda classes: [classes[0].model_copy(update=renamed)]))


@pytest.mark.parametrize("device", [profile(), "l4"])
def test_a_network_of_unknown_operators_gets_no_figure(device, tmp_path):
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 8]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Magic", ["x"], ["y"], domain="acme")], "g", [x], [y])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("acme", 1)]
    (tmp_path / "net.onnx").write_bytes(helper.make_model(graph, opset_imports=opsets).SerializeToString())
    found = predicted(tmp_path / "net.onnx", device)
    assert (found.bound_seconds, found.estimate_seconds, found.limit) == (None, None, None)
    assert "nothing in it is counted" in found.reason


def test_a_sheet_given_as_a_device_is_sent_to_import(tmp_path):
    (tmp_path / "times.csv").write_text("model,latency_ms\nmlp,1\n")
    with pytest.raises(InputError, match="tierbench import"):
        predicted("mlp", tmp_path / "times.csv")


def test_roofs_alone_give_a_bound_that_allows_our_kernels_winograd(saved):
    path = saved([32, 32], 16)
    ours, library = predicted(path, results()), predicted(path, results(), backends=["onnxruntime"])
    assert library.bound_seconds == pytest.approx(4 * (46 / 48) ** 2 * ours.bound_seconds)  # without padding
    assert ["Winograd" in " ".join(each.notes) for each in (ours, library)] == [True, False]
    assert ours.estimate_seconds is None and "tierbench calibrate" in ours.reason


def test_a_precision_without_a_roof_has_no_bound_and_says_how_to_get_one():
    found = predicted("mlp", results(), precisions=["int8"])
    assert found.bound_seconds is None and "--precision int8" in found.reason
    unrelated = predicted("mlp", profile(), precisions=["int8"])
    assert not any(each.bound_seconds or each.estimate_seconds for each in [unrelated, *unrelated.layers])
    assert "no bound or estimate" in unrelated.reason and "calibrate --precision int8" in unrelated.reason
    with_roof = results(roofs=[*results().roofs, roof("int8", 4e11)])
    assert predicted("mlp", with_roof, precisions=["int8"]).bound_seconds


def test_a_thread_count_that_was_not_measured_has_an_estimated_bound_and_a_warning(saved):
    one, four = tierbench.predict(saved([64, 64], 32), device=profile(), threads=["all", 4]).predictions
    assert (one.threads, one.bound_basis, four.bound_basis) == (1, "measured", "estimated")
    assert four.bound_seconds == pytest.approx(one.bound_seconds / 4)
    assert any("scaled" in warning for warning in four.warnings)


def test_all_is_the_catalogue_and_a_device_given_twice_counts_once():
    found = tierbench.predict("mlp", device=["all", "TX2-MaxN"], precisions=["fp32"]).predictions
    assert [each.device for each in found] == [sheet.name for sheet in catalogue()]
    assert {each.status for each in found} == {"ok", "unsupported"}
    assert all(each.estimate_seconds is None and each.reason for each in found)
    assert all(
        each.bound_basis == "datasheet" and each.qutibench_seconds
        for each in found
        if each.device == "tx2-maxn"
    )


def test_predicting_loads_no_backend_and_starts_no_process(tmp_path):
    (tmp_path / "profile.json").write_text(to_json(profile()))
    script = (
        "import subprocess, sys; del subprocess.Popen.__init__; from tierbench.cli import main\n"
        "assert main(['predict', 'resnet18', '--device', 'profile.json,l4']) == 0\n"
        "heavy = ('onnxruntime', 'scipy', 'matplotlib', 'numba')\n"
        "sys.exit(', '.join(name for name in heavy if name in sys.modules) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("widths", "side", "cause", "remedy"),
    [
        ([2048, 2048], None, "DRAM", "batch"),
        ([16] * 20, None, "overhead", "batch"),
        ([17] * 3, 32, "tiles", "compute"),
        ([128] * 3, 32, "compute", "compute"),
    ],
)
def test_planted_bottlenecks_get_their_cause_from_a_profile(widths, side, cause, remedy, saved):
    (found,) = tierbench.diagnose(saved(widths, side), device=profile()).diagnoses
    assert (found.level or found.cause, found.remedies[0].change, found.basis) == (cause, remedy, "estimated")


def test_a_datasheet_is_diagnosed_from_its_bound_alone():
    (found,) = tierbench.diagnose("mlp", device="tx2-maxn").diagnoses
    assert (found.bound_only, found.basis, found.level, found.losses) == (True, "datasheet", "DRAM", [])
    assert found.seconds == pytest.approx(predicted("mlp", "tx2-maxn").bound_seconds)
    speedups = {each.change: each.speedup for each in found.remedies}
    assert speedups["bandwidth"] == pytest.approx(2, rel=0.02) and speedups["batch"] > 4
    assert {each.basis for each in found.remedies} == {"datasheet"}


def test_a_diagnosis_from_bare_roofs_calls_no_remedy_measured_and_agrees_with_its_bound(saved):
    (found,) = tierbench.diagnose(saved([64] * 130), device=results()).diagnoses
    assert found.bound_basis == "measured" and {each.basis for each in found.remedies} == {"estimated"}
    assert all(layer.evidence.memory_seconds <= layer.bound_seconds for layer in found.layers)
    assert all(layer.evidence.level == layer.level for layer in found.layers if layer.cause == "memory")


def test_files_of_one_name_are_told_apart_by_their_folders(saved, tmp_path):
    (tmp_path / "other").mkdir()
    paths = [saved([8, 8]).rename(tmp_path / "other" / "net.onnx"), saved([16, 16])]
    found = tierbench.predict(*paths, "mlp", device="l4", batches=[1, 2]).predictions
    assert list(dict.fromkeys(each.model for each in found)) == [
        "other/net.onnx",
        f"{tmp_path.name}/net.onnx",
        "mlp",
    ]


def test_a_profile_that_kept_its_disturbed_samples_says_so_in_each_estimate(saved):
    idle, busy = (
        tierbench.predict(saved([4, 4, 4]), device=profile(foreign_share=share)).predictions[0]
        for share in (0.01, 0.5)
    )
    assert busy.interval_seconds == pytest.approx((idle.interval_seconds[0] / 2, idle.interval_seconds[1]))
    assert (idle.disturbance, busy.disturbance.slowdown) == (None, 2)
    assert len(busy.warnings) == len(idle.warnings) + 1


@pytest.mark.parametrize(("precision", "is_noted"), [("fp32", False), ("int8", True)])
def test_a_model_is_said_to_be_retyped_only_if_its_precision_changes(saved, precision, is_noted):
    found = predicted(saved([32, 32]), results(), precisions=[precision])
    for notes in (found.notes, remarks([found])[1]):
        assert any("retyped" in note for note in notes) == is_noted
