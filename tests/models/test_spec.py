"""The registry of model formats, proved with a format that has no ONNX form."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tierbench
from tierbench.errors import InputError
from tierbench.graph import Effect, Graph, Layer, Value, Weights, Work, operators
from tierbench.models import spec
from tierbench.models.feeds import generated_inputs, other_inputs
from tierbench.models.spec import ModelFormat, ModelSpec, load_model
from tierbench.runtimes.registry import open_backend, open_session
from tierbench_kernels.problem import Epilogue, GemmProblem

MATRIX = np.random.default_rng(0).standard_normal((24, 16), np.float32)


class MatrixWeights(Weights):
    def __init__(self, path):
        self.path = path

    def __getitem__(self, name):
        return np.load(self.path)


class MatrixFile(ModelFormat):
    """One dense layer, whose weights are stored as (outputs, inputs)."""

    description = "a .npy matrix"

    def recognizes(self):
        return self.spec.model.endswith(".npy")

    def graph(self):
        path, batch = Path(self.spec.model), self.spec.batch or 1
        n, k = np.load(path, mmap_mode="r").shape
        x, w, y = Value("x", (batch, k), 32), Value("w", (n, k), 32), Value("y", (batch, n), 32)
        layer = Layer(
            name="dense",
            operator="Gemm",
            kind="gemm",
            precision="fp32",
            inputs=(x,),
            outputs=(y,),
            work=(Work(GemmProblem(m=batch, n=n, k=k)),),
            weights=w.size,
            matrices=(w,),
            operands=(x, w),
            effect=Effect(Epilogue(), axis=1),
            attributes=operators.MatMul(transpose_b=True),
        )
        return Graph(
            path.stem,
            f"{batch}x{n}x{k}",
            (x,),
            (y,),
            (layer,),
            batch=batch,
            open_weights=lambda seed: MatrixWeights(path),
        )


@pytest.fixture
def matrix(tmp_path, monkeypatch):
    monkeypatch.setattr(spec, "FORMATS", [MatrixFile, *spec.FORMATS])
    np.save(tmp_path / "dense.npy", MATRIX)
    return str(tmp_path / "dense.npy")


def test_a_new_format_is_counted(matrix):
    listed = tierbench.inspect(matrix, batch=4)
    assert (listed.macs, listed.weights) == (4 * MATRIX.size, MATRIX.size)


def test_a_new_format_is_bounded_in_any_precision(matrix):
    wide, narrow = tierbench.predict(matrix, device="h100-sxm", precisions=["fp32", "int8"]).predictions
    assert 0 < narrow.bound_seconds < wide.bound_seconds


def test_a_new_format_runs_on_native(matrix):
    model = ModelSpec(matrix, batch=4)
    session, inputs = open_session(open_backend("native"), model), generated_inputs(model)
    for (x,) in (inputs, other_inputs(model, inputs)):
        np.testing.assert_allclose(session.run([x])[0], x @ MATRIX.T, atol=1e-5)


def test_a_library_says_that_a_format_has_no_onnx_form(matrix):
    with pytest.raises(NotImplementedError, match=r"\.npy matrix.*ONNX.*--backend native"):
        open_session(open_backend("onnxruntime"), ModelSpec(matrix))


def test_a_mistyped_name_is_told_every_format(matrix):
    with pytest.raises(InputError, match=r"ONNX.*config\.json.*resnet50.*\.npy matrix"):
        load_model("resnet51")


def test_a_path_object_is_never_a_built_in_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mlp").mkdir()
    (tmp_path / "mlp" / "config.json").write_text("{}")
    assert ModelSpec.of("mlp").format.built_in
    assert ModelSpec.of(Path("mlp")).format.generates_tokens


def test_recognizing_a_model_imports_no_reader():
    code = "import sys, tierbench.models.spec as s; s.ModelSpec('a.onnx').format; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "onnx" not in modules.split()
