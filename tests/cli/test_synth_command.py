"""`synth` as a user types it, on a private model whose every part is marked."""

import json
import shlex
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest

import tierbench
from hand_made_models import write_model
from tierbench.cli import main
from tierbench.features.proxy import command
from tierbench.models.spec import load_model

MARK = "Zq7secret"
WIDTHS = (16, 32, 48, 32, 64, 48, 16, 64, 32, 16, 48, 64, 16)
SMALL = "fashion-mlp-64-fp32"


def write_private(path):
    lines, weights = [], {}
    for at, (channels, filters) in enumerate(pairwise(WIDTHS)):
        side = 3 if at % 3 else 1
        weights[f"{MARK}w{at}"] = (filters, channels, side, side)
        lines.append(f"{MARK}c{at} = Conv<pads = {[side // 2] * 4}>({MARK}{at}, {MARK}w{at})")
        lines.append(f"{MARK}{at + 1} = Relu({MARK}c{at})")
    signature = f"(float[1,16,{MARK}side,{MARK}side] {MARK}0) => (float[1,16,?,?] {MARK}{len(WIDTHS) - 1})"
    model = onnx.load(write_model(path, signature, "\n".join(lines), **weights))
    model.producer_name = model.producer_version = model.domain = model.doc_string = MARK
    model.graph.name = model.graph.doc_string = MARK
    onnx.helper.set_model_props(model, {MARK: MARK})
    for at, node in enumerate(model.graph.node):
        node.name = node.doc_string = f"{MARK}node{at}"
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module", autouse=True)
def short_search():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(command, "search", partial(command.search, generations=2))
        yield


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("synth")
    private = write_private(folder / f"{MARK}.onnx")
    return private, tierbench.synth(
        *(private, SMALL),
        weights=[3, 0.5],
        dims={f"{MARK}side": 56},
        output=folder / "proxy.onnx",
        save_statistics=folder / "saved.json",
    )


@pytest.fixture
def printed(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def printed(line, status=0):
        assert main(["synth", *shlex.split(line)]) == status
        out, err = capfd.readouterr()
        return " ".join(out.split()), err

    return printed


def test_the_scale_takes_the_written_file_to_the_weighted_workload(made):
    private, proxy = made
    wanted = 3 * load_model(private, dims={f"{MARK}side": 56}).macs + 0.5 * load_model(SMALL).macs
    assert (proxy.total.macs.workload, proxy.runs, proxy.models) == (wanted, 3.5, 2)
    assert proxy.total.macs.proxy == pytest.approx(proxy.scale * load_model(proxy.path).macs)
    assert proxy.total.macs.error == pytest.approx(proxy.total.macs.proxy / wanted - 1)
    assert abs(proxy.total.macs.error) < 0.05


def test_no_name_metadata_or_weight_gets_out(made):
    private, proxy = made
    samples = [each.raw_data[at : at + 8] for each in onnx.load(private).graph.initializer for at in (0, 400)]
    for path in (proxy.path, proxy.statistics_path):
        content = Path(path).read_bytes()
        assert not [each for each in (MARK.encode(), b"fashion", *samples) if each in content]
    assert all(each in private.read_bytes() for each in (MARK.encode(), *samples))


def chains(path, length, **bindings):
    """The weight shapes along each path of so many convolutions."""
    behind, found = {}, set()
    for layer in load_model(path, **bindings).layers:
        paths = set().union(*(behind.get(value.name, {()}) for value in layer.inputs))
        if layer.kind == "conv":
            paths = {(*each, layer.matrices[0].shape)[-length:] for each in paths}
        behind |= dict.fromkeys((value.name for value in layer.outputs), paths)
        found |= {each for each in paths if len(each) == length}
    return found


def test_no_run_of_layers_gets_out(made):
    private, proxy = made
    runs = chains(private, 3, dims={f"{MARK}side": 56})
    assert len(runs) == len(WIDTHS) - 3
    assert chains(proxy.path, 1)
    assert not runs & chains(proxy.path, 3)


def test_saved_statistics_give_the_same_file_and_lose_no_earlier_one(made, printed):
    _, proxy = made
    Path("proxy.onnx").write_text("earlier")
    out, err = printed(proxy.statistics_path)
    assert Path("proxy.onnx").read_bytes() == Path(proxy.path).read_bytes()
    assert Path("proxy.1.onnx").read_text() == "earlier"
    assert "kept the earlier proxy.onnx" in err
    assert out.startswith("proxy.onnx (")
    places = [out.index(each) for each in ("Scale:", "Match by cluster", "Alignment", "Layer shapes:")]
    assert places == sorted(places)


def test_statistics_are_extended_in_place_and_a_model_that_comes_twice_is_noticed(made, printed):
    Path("saved.json").write_bytes(earlier := Path(made[1].statistics_path).read_bytes())
    out, err = printed(f"saved.json {SMALL} --weight 2,1 --save-statistics saved.json --json")
    assert (json.loads(out)["runs"], json.loads(out)["models"]) == (8, 2)
    assert f"saved.json and {SMALL} hold the same model" in err
    assert Path("saved.1.json").read_bytes() == earlier
    saved = json.loads(Path("saved.json").read_text())["workload_statistics"]
    assert sorted(each["weight"] for each in saved) == [1, 1, 6]


def test_statistics_are_not_taken_for_damaged_results(made, tmp_path):
    with pytest.raises(tierbench.InputError, match="`synth`"):
        tierbench.report(made[1].statistics_path, output=tmp_path / "page.html")


def test_a_workload_too_small_to_shrink_says_so(printed):
    write_model("one.onnx", "(float[1,8] x) => (float[1,8] y)", "y = MatMul(x, w)", w=(8, 8))
    out, _ = printed("one.onnx --save-statistics saved.json")
    assert "too small" in out
    assert "saved.json reveals more" in out


def test_what_cannot_be_represented_is_said_with_its_share(printed):
    body = "h = Conv(x, w)  g = Reshape(h, flat)  k = Conv(g, v)  y = acme.SecretSauce(k)"
    weights = {"w": (16, 48, 1, 1, 1), "v": (16, 16, 1, 1), "flat": np.array([1, 16, 64, 8])}
    write_model("odd.onnx", "(float[1,48,8,8,8] x) => (float[1,16,64,8] y)", body, **weights)
    out, _ = printed("odd.onnx")
    assert "Conv3D cannot be represented, so the scaled time leaves out 1 layer with 75% of the MACs" in out
    assert out.count("cannot be represented") == 1
    assert "custom operator: of unknown cost" in out
    assert "33% of the layers run" in out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        *((f"{SMALL} --weight {each}", "not a number above 0") for each in ("0", "-1", "nan", "inf")),
        (f"{SMALL} --weight 1e300", "use another unit"),
        (f"{SMALL} --weight often", "'often'"),
        (f"{SMALL} --weight 1,1", "2 weights for 1 model"),
        *((f"{SMALL} --fraction {each}", "above 0 and up to 1") for each in ("0", "-0.1", "10", "nan")),
        (f"{SMALL} --seed -1", "--seed -1"),
        (f"{SMALL} one.onnx --dim tokens=3", "'tokens', which none of the models has"),
        ("absent.onnx", "absent.onnx: no such file"),
        ("absent.json", "absent.json: no such file"),
        ("absent.json --batch 2", "keep the shapes"),
        ("notes.txt", "not an ONNX model"),
        ("custom.onnx", "no work"),
        ("one.onnx -o one.onnx", "one of the files to be read"),
        ("one.onnx -o proxy.json", "ends in .onnx"),
        ("one.onnx -o .", "is a folder"),
        ("one.onnx --save-statistics .", "give --save-statistics the name of a file"),
        ("one.onnx --save-statistics one.onnx", "the proxy or one of the models"),
        ("one.onnx --save-statistics proxy.onnx", "the proxy or one of the models"),
        ("one.onnx --backend abacus", "unknown backend"),
    ],
)
def test_bad_input_is_one_line_and_touches_no_file(printed, line, words):
    write_model("one.onnx", "(float[1,8] x) => (float[1,8] y)", "y = Relu(x)")
    write_model("custom.onnx", "(float[1,8] x) => (float[1,8] y)", "y = acme.Op(x)")
    for name in ("notes.txt", "proxy.onnx"):
        Path(name).write_text("earlier")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    out, err = printed(line, status=2)
    assert words in err
    assert (out, err.count("\n")) == ("", 1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
