"""Models whose work depends on values: those of an input, or those that they compute."""

import json

import numpy as np
import pytest

import tierbench
from onnx_text import model, run
from saved_specs import drawn, model_with_values, saved
from tierbench import InputError
from tierbench.cli import main
from tierbench.models.feeds import generated_inputs

CONSTANTS = {
    "w": drawn(8, 8),
    "zero": np.int64([0]),
    "one": np.int64([1]),
    "four": np.int64([4]),
    "steps": np.arange(200, dtype=np.int64),
    "start": np.int64(0),
    "stride": np.int64(1),
    "ten": np.float32(10),
}
CUT = "cut = Slice(x, zero, n, one) y = MatMul(cut, w)"
REPEATED = "times = Concat<axis=0>(one, n, one) many = Tile(x, times) y = MatMul(many, w)"
# As in speech synthesis: a duration is predicted, with noise, and so many frames are made.
SPOKEN = """noise = RandomUniformLike(x) total = ReduceSum<keepdims=0>(noise) slow = Div(total, speed)
    count = Cast<to=7>(slow) frames = Range(start, count, stride) rows = Mod(frames, four)
    picked = Gather(w, rows) y = MatMul(picked, w)"""


def made(folder, body, inputs="float[1,200,8] x, int64[1] n"):
    used = {name: values for name, values in CONSTANTS.items() if name in body}
    return saved(model(f"({inputs}) => (float[] y) {{ {body} }}", **used), folder)


@pytest.mark.parametrize(
    ("body", "fed", "rows"),
    [
        (CUT, 200, 200),
        ("end = Div(n, four) cut = Slice(x, zero, end, one) y = MatMul(cut, w)", 800, 200),
        ("cut = Slice(x, n, four, one) y = MatMul(cut, w)", 0, 4),
        ("best, places = TopK<axis=1>(x, n) y = MatMul(best, w)", 200, 200),
        ("keep = Less(steps, n) kept = Compress<axis=1>(x, keep) y = MatMul(kept, w)", 200, 200),
    ],
)
def test_a_length_leaves_no_data_out(tmp_path, body, fed, rows):
    spec = made(tmp_path, body)
    assert generated_inputs(spec)[1].tolist() == [fed]
    counts = tierbench.inspect(spec.model)
    assert (counts.macs, counts.uncounted, counts.values) == (rows * 64, [], {"n": fed})


def test_an_input_that_is_named_a_length_gets_that_of_the_sequence(tmp_path):
    body = "frames = Range(start, length, stride) picked = Gather<axis=1>(x, frames) y = MatMul(picked, w)"
    assert tierbench.inspect(made(tmp_path, body, "float[1,200,8] x, int64 length").model).macs == 200 * 64


def test_a_count_that_nothing_suggests_is_asked_for(tmp_path):
    spec = made(tmp_path, REPEATED)
    with pytest.raises(InputError, match="--value n=N"):
        generated_inputs(spec)
    assert tierbench.inspect(spec.model).uncounted
    assert tierbench.inspect(spec.model, values={"n": 3}).macs == 600 * 64


def test_a_value_is_fed_shown_and_recorded(tmp_path, capsys):
    path, flags = made(tmp_path, CUT).model, ["--backend=onnxruntime", "--threads=1", "--budget=0.05"]
    records = []
    for value in ([], ["--value", "n=50"]):
        assert main(["network", path, *flags, *value, "-o", str(tmp_path / f"{len(value)}.json")]) == 0
        records += json.loads((tmp_path / f"{len(value)}.json").read_text())["records"]
    whole, part = records
    assert (whole["status"], whole["ops"], whole["problem"]["values"]) == ("ok", 2 * 200 * 64, {"n": 200})
    assert (part["status"], part["ops"], part["problem"]["values"]) == ("ok", 2 * 50 * 64, {"n": 50})
    assert whole["key"] != part["key"] and "--value=n=50" in part["command"]
    assert "fed 50" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"m": 1}, "'x', 'n'"),
        ({"n": 1.5}, "whole numbers"),
        ({"n": 2**63}, "whole numbers"),
        ({"n": [1, 2]}, "one number"),
        ({"n": "many"}, "a number"),
        ({"x": float("nan")}, "float32"),
    ],
)
def test_a_bad_value_is_refused(tmp_path, values, cause):
    with pytest.raises(InputError, match=f"--value.*{cause}"):
        tierbench.inspect(made(tmp_path, CUT).model, values=values)


def test_a_value_chooses_a_branch_and_sets_a_trip_count(tmp_path):
    body = """y = If(twice) <
        then_branch = a () => (float[1,8] p) {
            p = Loop(n, twice, x) <body = trip (int64 i, bool go, float[1,8] h) => (bool on, float[1,8] g) {
                on = Identity(go) g = MatMul(h, w)
            }>
        }, else_branch = b () => (float[1,8] q) { q = MatMul(x, w) }>"""
    path = made(tmp_path, body, "float[1,8] x, bool twice, int64 n").model
    assert [tierbench.inspect(path, values={"twice": on, "n": 5}).macs for on in (1, 0)] == [5 * 64, 64]


def test_every_run_does_the_work_that_was_counted(tmp_path):
    spec = made(tmp_path, SPOKEN, "float[1,2000] x, float speed")
    counts = tierbench.inspect(spec.model)
    assert not counts.uncounted and 900 * 64 < counts.macs < 1100 * 64
    for seed in range(3):
        x, speed = generated_inputs(spec, seed)
        assert run(model_with_values(spec), x=x, speed=speed)[0].size * 8 == counts.macs
    assert tierbench.inspect(spec.model, values={"speed": 2}).macs == counts.macs // 128 * 64


def test_an_embedding_that_sets_a_shape_has_unit_length(tmp_path):
    body = """size = ReduceL2<keepdims=0>(style) slow = Mul(size, ten) count = Cast<to=7>(slow)
        frames = Range(start, count, stride) picked = Gather<axis=1>(x, frames) y = MatMul(picked, w)"""
    macs = tierbench.inspect(made(tmp_path, body, "float[1,200,8] x, float[1,256] style").model).macs
    assert 8 * 64 <= macs <= 12 * 64
