"""Whole commands on the simulated overlay."""

import gzip
import json

import numpy as np

import fake_backend
import tierbench
from fpga_support import needs_verilator
from support import shared_file
from tierbench.cli import main
from tierbench.models.spec import ModelSpec
from tierbench.runtimes.executor.session import Executor
from tierbench_kernels.registry import open_backend

TFC = "models/qonnx_zoo/TFC_1W1A.onnx"
GEMM = ["kernels", "--gemm", "4x8x8", "--precision", "int8"]


@needs_verilator
def test_tfc_predicts_as_its_reference_does_on_a_thousand_images(capsys):
    words = [
        "network",
        shared_file(TFC),
        "--backend",
        "fpga",
        "--data",
        shared_file("mnist"),
        "--limit",
        1000,
    ]
    assert main([*map(str, words), "--json"]) == 0
    (record,) = json.loads(capsys.readouterr().out)["records"]
    assert (record["status"], record["basis"]) == ("ok", "simulated")
    assert (record["evaluation"]["inputs"], record["evaluation"]["agreement"]) == (1000, 1)
    assert record["ops"] == 2 * 59_008  # so no product ran on the host


@needs_verilator
def test_tfc_gives_the_outputs_that_qonnx_does():
    pixels = np.frombuffer(
        gzip.decompress(shared_file("mnist/t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8
    )
    images = pixels[16:].reshape(-1, 1, 28, 28)[:1000] / np.float32(255)
    (outputs,) = Executor(open_backend("fpga"), ModelSpec(str(shared_file(TFC)), batch=1000).graph()).run(
        [images]
    )
    expected = np.load(shared_file("models/qonnx_zoo/tfc_reference_outputs.npz"))["TFC_1W1A"][:1000]
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=1e-5)
    np.testing.assert_array_equal(outputs.argmax(axis=1), expected.argmax(axis=1))


@needs_verilator
def test_a_shipped_network_predicts_as_its_reference_does():
    (record,) = tierbench.network("fashion-mlp-64-binary", backends=["fpga"], limit=100).records
    assert (record.status, record.basis, record.evaluation.agreement) == ("ok", "simulated", 1)
    assert record.top1 > 0.7
    assert record.bound_seconds < record.seconds
    assert 0 < record.busy_share < record.busy_share + record.stalled_share <= 1
    assert "200 MHz" in record.assumptions


@needs_verilator
def test_resident_weights_cost_neither_the_time_nor_the_bound():
    results = tierbench.kernels(
        gemms=["1x256x512"], precisions=["int8"], caches=["warm", "cold"], backends=["fpga"]
    )
    warm, cold = results.records
    assert (warm.limit, cold.limit) == ("compute", "DRAM")
    assert warm.bound_seconds < warm.seconds < cold.bound_seconds < cold.seconds


@needs_verilator
def test_a_stuck_dma_fails_its_case_at_the_deadline(tmp_path, monkeypatch, capsys):
    fake_backend.install(tmp_path, monkeypatch)
    assert main([*GEMM, "--backend", "fake:stuck-overlay"]) == 1
    error = capsys.readouterr().err
    assert "DMA" in error
    assert "hung" not in error


def test_a_missing_bitstream_is_named(tmp_path, capsys):
    assert main([*GEMM, "--backend", f"fpga:{tmp_path}/Rev-B.bit"]) == 2
    assert "no bitstream Rev-B.bit" in capsys.readouterr().err


def test_a_missing_verilator_comes_with_its_cure(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main([*GEMM, "--backend", "fpga"]) == 2
    assert "install verilator" in capsys.readouterr().err
