"""Where -o writes: never over an input, into a folder if it names one, and under the name that is told."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import fake_backend
import tierbench
from small_models import saved
from tierbench.cli import main
from tierbench.results import Output, read_results

QUICK = "--backend fake --precision fp32 --threads 1 --budget 0.01"
SAVED = Path(__file__).parents[1] / "compatibility" / "format1" / "results.json"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    fake_backend.install(tmp_path, monkeypatch)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "words",
    [
        "inspect model.onnx -o weights",
        "inspect model.onnx -o link",
        "predict model.onnx --device l4 -o weights",
        "diagnose model.onnx --device l4 -o weights",
        "compare l4 --model model.onnx -o weights",
        "synth model.onnx -o weights",
        "synth model.onnx --save-statistics weights",
        f"network model.onnx {QUICK} -o weights",
        f"kernels --shapes shapes {QUICK} -o shapes",
        f"kernels --gemm 8x8x8 {QUICK} --backend fake:design -o design",
        f"kernels --gemm 8x8x8 {QUICK} --backend fake:o.bit -o o.hwh",
        f"kernels --gemm 8x8x8 {QUICK} --meter meter -o meter",
        "network fashion-mlp-64-fp32 --backend fake --budget 0.01 --data images -o images/labels.txt",
        "network fashion-mlp-64-fp32 --backend fake --budget 0.01 --data images -o images/0.bmp",
        f"fleet --local 1 --shapes hosts/shapes {QUICK} -o .",
    ],
)
def test_no_input_is_displaced(words, capsys):
    model = saved(Path(), "(float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=(64, 64)).model
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights", size_threshold=0)
    Path("link").symlink_to("weights")
    texts = dict.fromkeys(["shapes", "hosts/shapes"], "name,m,n,k\na,8,8,8\n")
    texts |= {"design": "pe = 4", "o.hwh": "<x/>", "meter": "time,watts\n1,1\n", "images/labels.txt": "3\n"}
    for name, text in texts.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Image.fromarray(np.zeros((28, 28), np.uint8)).save("images/0.bmp")
    before = contents()
    assert main(shlex.split(words)) == 2
    assert contents() == before and re.search("to be read|is an input", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (f"kernels --gemm 8x8x8 {QUICK}", "results.json"),
        ("predict fashion-mlp-64-fp32 --device l4", "predictions.json"),
        ("devices l4", "devices.json"),
        (
            f"export {shlex.quote(str(SAVED))} --table roofs --format md",
            "roofs.md",
        ),
    ],
)
def test_a_last_slash_means_a_folder(words, name, capsys):
    assert main([*shlex.split(words), "-o", "new/"]) == 0
    assert list(contents()) == [Path("new", name)] and f"wrote new/{name}" in capsys.readouterr().err


def test_a_last_slash_means_a_folder_in_python_too():
    tierbench.inspect("fashion-mlp-64-fp32", output="new/")
    assert list(contents()) == [Path("new/inspection.json")]


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_loser_of_two_writers_names_its_own_file(monkeypatch, capsys, interrupted):
    write = Output.write

    def write_and_lose(output, text, index=0):
        write(output, text, index)
        if not Path("r.1.json").exists():
            Path("r.json").rename("r.1.json")  # as another command does
            Path("r.json").write_text("the other's")
            if interrupted:
                raise KeyboardInterrupt

    monkeypatch.setattr(Output, "write", write_and_lose)
    assert main(f"kernels --gemm 8x8x8 {QUICK} -o r.json".split()) == 130 * interrupted
    last = capsys.readouterr().err.splitlines()[-1]
    assert "r.1.json" in last and "r.json" not in last
    assert read_results("r.1.json").complete != interrupted and Path("r.json").read_text() == "the other's"


def test_the_losers_page_goes_with_its_results():
    first, second = Output("r.json", "r.html"), Output("r.json", "r.html")
    first.write("first")
    second.write("second")
    second.write("second page", index=1)
    first.write("first page", index=1)
    assert {str(path): text.decode() for path, text in contents().items()} == {
        "r.1.json": "first",
        "r.1.html": "first page",
        "r.json": "second",
        "r.html": "second page",
    }
