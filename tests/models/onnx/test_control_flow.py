"""Loop and Scan, the weights that their trips share, and what follows for a device's memory."""

import numpy as np
import pytest

import tierbench
from onnx_text import load, model, run
from saved_specs import model_with_values
from tierbench.models.spec import ModelSpec
from tierbench.roofline.bound import Ceilings, Level, step_bounds, step_works
from tierbench.runtimes.executor.constants import PlanConstants
from tierbench_kernels.registry import open_backend

RANDOM = np.random.default_rng(0)
STEP = "m = MatMul(h, w) next = Tanh(m)"
GOING = "going = Identity(on)"
SMALL_DEVICE = """name = "small"
kind = "accelerator"
source = "invented"
bandwidth = "1 GB/s"
memory = "{}"
[peak]
fp32 = "1 GFLOP/s"
"""


def looping(body, trips=5, given="trips, go", width=4, inputs="", **weights):
    text = f"""(float[1,8] x {inputs}) => (float[] y) {{
        h0 = MatMul(x, w0)
        y = Loop({given}, h0) <body = g (int64 i, bool on, float[1,{width}] h)
            => (bool going, float[] next) {{ {body} }}>
    }}"""
    numbers = {"one": np.int64(1), "three": np.int64(3), "trips": np.int64(trips), "go": np.True_}
    shapes = {"w": (width, width), "w0": (8, width), **weights}
    drawn = {name: np.float32(RANDOM.normal(0, shape[-2] ** -0.5, shape)) for name, shape in shapes.items()}
    return model(text, **numbers, **drawn)


def saved(proto, folder):
    path = folder / "loop.onnx"
    path.write_bytes(proto.SerializeToString())
    return path


NESTED = f"""{GOING} next = Loop(three, on, h)
    <body = inner (int64 j, bool c, float[1,4] k) => (bool d, float[] n) {{
    d = Identity(c)
    own = Constant<value = float[4,4] {{{", ".join(["0.25"] * 16)}}}>() n = MatMul(k, own) }}>"""
BRANCHING = f"""{GOING} early = Less(i, three)
    next = If(early) <then_branch = t () => (float[] p) {{ p = MatMul(h, w) }},
        else_branch = e () => (float[] q) {{ q = Relu(h) }}>"""
LOOPS = {
    "for": (looping(f"{STEP} {GOING}"), 5, 1),
    "no condition": (looping(f"{STEP} {GOING}", given='trips, ""'), 5, 1),
    "no trips": (looping(f"{STEP} {GOING}", trips=0), 0, 0),
    "while": (looping(f"{STEP} going = Less(i, three)", trips=2**63 - 1), 4, 1),
    "no limit": (looping(f"{STEP} going = Less(i, three)", given='"", go'), 4, 1),
    "stacked weights": (looping(f"own = Gather(all, i) next = MatMul(h, own) {GOING}", all=(5, 4, 4)), 5, 5),
    "nested": (looping(NESTED), 15, 1),
    "branching": (looping(BRANCHING), 3, 1),
}


@pytest.mark.parametrize(("proto", "products", "matrices"), LOOPS.values(), ids=LOOPS)
def test_a_loop_counts_each_trip_and_unrolls_to_the_same_result(proto, products, matrices, tmp_path):
    counted = load(proto)
    assert (counted.macs, counted.weights, counted.uncounted) == (32 + 16 * products, 32 + 16 * matrices, ())
    flat = model_with_values(ModelSpec(str(saved(proto, tmp_path))))
    assert not {"Loop", "If"} & {node.op_type for node in flat.graph.node}
    np.testing.assert_allclose(run(flat), run(proto), rtol=1e-5)


def test_a_first_state_of_zeros_counts_and_weights_that_are_handed_on_stay_weights():
    text = """(float[1,4] x) => (float[] y) {
        y, same = Loop(trips, go, zeros, w) <body = g (int64 i, bool on, float[1,4] h, float[4,4] own)
            => (bool on, float[] next, float[] kept)
            { m = MatMul(h, own) next = Add(m, x) kept = Identity(own) }>
    }"""
    counted = load(model(text, trips=np.int64(5), go=np.True_, zeros=np.zeros((1, 4), np.float32), w=(4, 4)))
    assert (counted.macs, counted.weights, counted.uncounted) == (5 * 16, 16, ())


def test_weights_that_every_trip_works_out_count_once():
    counted = load(looping(f"own = Add(w, w) next = MatMul(h, own) {GOING}", width=16))
    assert (counted.macs, counted.weights) == (128 + 5 * 256, 128 + 256)


@pytest.mark.parametrize("opset", [11, 19])
def test_a_scan_counts_each_slice_and_stacks_its_results(opset, tmp_path):
    text = """(float[2,6,4] x, float[2,4] h0) => (float[] last, float[] y) {
        last, y = Scan(h0, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[1], scan_output_directions=[1],
            body = g (float[2,4] h, float[2,4] step) => (float[] next, float[] out) {
                s = Add(h, step) next = MatMul(s, w) out = Relu(next) }>
    }"""
    proto = model(text, opset=opset, w=np.float32(RANDOM.normal(size=(4, 4))))
    counted = load(proto)
    assert (counted.macs, counted.weights, counted.batch, counted.uncounted) == (6 * 32, 16, 2, ())
    flat, x = (
        model_with_values(ModelSpec(str(saved(proto, tmp_path)))),
        np.float32(RANDOM.normal(size=(2, 6, 4))),
    )
    np.testing.assert_allclose(run(flat, x=x)[1], run(proto, x=x)[1], rtol=1e-5)


UNTIL_SMALL = f"{STEP} top = ReduceMax<keepdims=0>(next) low = Cast<to=1>(one) going = Less(top, low)"


@pytest.mark.parametrize("proto", [looping(UNTIL_SMALL), looping(f"{STEP} {GOING}", trips=10**12)])
def test_a_loop_that_data_ends_or_that_is_too_long_is_uncounted(proto):
    counted = load(proto)
    assert (counted.macs, [node.operator for node in counted.uncounted]) == (32, ["Loop"])


@pytest.mark.parametrize(
    ("body", "memory", "macs", "fits"),
    [
        (f"{STEP} {GOING}", "100 kB", 13_109_248, False),
        (f"{STEP} {GOING}", "300 kB", 13_109_248, True),
        (UNTIL_SMALL, "100 kB", 2048, False),  # its weights alone are too many
        (UNTIL_SMALL, "300 kB", 2048, None),
    ],
)
def test_only_a_whole_count_fits_a_device(body, memory, macs, fits, tmp_path):
    (device := tmp_path / "small.toml").write_text(SMALL_DEVICE.format(memory))
    path = saved(looping(body, trips=200, width=256), tmp_path)
    (found,) = tierbench.predict(path, device=device).predictions
    assert (found.ops, found.fits_memory) == (2 * macs, fits)
    assert found.footprint_bytes is None if found.uncounted else 270_336 < found.footprint_bytes < 275_000


def test_weights_that_layers_share_stay_in_a_cache_that_holds_them_once():
    body = " ".join(f"h{index + 1} = MatMul(h{index}, w)" for index in range(20))
    counted = load(model(f"(float[1,256] h0) => (float[] h20) {{ {body} }}", w=(256, 256)))
    ceilings = Ceilings({"fp32": 1e12}, (Level("L2", 1e11, 2**20), Level("DRAM", 1e9, None)))
    assert {each.limit for each in step_bounds(step_works(counted, [], 1), ceilings, False)} == {"L2"}


def test_the_executor_holds_one_copy_of_the_weights_of_all_trips(tmp_path):
    spec = ModelSpec(str(saved(looping(f"{STEP} {GOING}"), tmp_path)))
    constants = list(PlanConstants(spec.graph(), 0, open_backend("native", 1).capabilities))
    assert len({id(each) for each in constants if each.weights is not None}) == 2


def test_a_loop_is_timed_and_checked_on_a_library_and_on_the_executor(tmp_path):
    path = saved(looping(f"m = MatMul(h, w) next = Relu(m) {GOING}", width=16), tmp_path)
    results = tierbench.layers(path, backends=["onnxruntime", "native"], threads=[1], budget_seconds=0.05)
    wholes = {each.backend: (each.status, each.ops) for each in results.records if each.tier == 3}
    assert wholes == dict.fromkeys(("onnxruntime", "native"), ("ok", 2 * (128 + 5 * 256)))


@pytest.mark.parametrize(("trips", "checked"), [(5, True), (150, False)])
def test_a_loop_that_magnifies_rounding_errors_is_called_neither_wrong_nor_checked(tmp_path, trips, checked):
    body = f"m = MatMul(h, w) twice = Add(m, m) more = Add(twice, twice) next = Tanh(more) {GOING}"
    proto = looping(body, trips=trips, width=64)
    results = tierbench.network(saved(proto, tmp_path), backends=["native"], threads=[1], budget_seconds=0.05)
    (whole,) = (each for each in results.records if each.tier == 3)
    assert (whole.status, whole.checked_after_timing, "not-checkable" in whole.flags) == (
        "ok",
        checked,
        not checked,
    )
