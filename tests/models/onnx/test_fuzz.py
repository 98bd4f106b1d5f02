"""Damaged and random graphs give a result or an InputError, through the reader, the plan and a prediction.

TIERBENCH_FUZZ_CASES sets how many mutants each model has. A failure names the seed that repeats it.
"""

import contextlib
import os
import random
import signal

import numpy as np
import onnx
import pytest

import tierbench
from onnx_text import QONNX, model
from tierbench.errors import InputError
from tierbench.models.spec import load_model
from tierbench.plan import make_plan
from tierbench.results import to_json
from tierbench_kernels.backends.native.backend import NativeBackend

CASES = int(os.environ.get("TIERBENCH_FUZZ_CASES", "60"))
HANG_SECONDS = 20  # of CPU time, where a case takes milliseconds
NUMBERS = (0, 1, -1, 2, 3, 4, -2, 7, 100, 2**31 - 1, -(2**31), 2**40, 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 0.5, 1e-45, 3e38, float("inf"), float("nan"))
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
MODELS = {
    "convolutional": model(
        """(float[n,2,6,6] x) => (float[] y) {
            p = Pad(x, pads) c = Conv<strides=[1,1], dilations=[1,1], group=2>(p, k, v)
            b = BatchNormalization(c, v, v, v, v) s = Add(b, x) r = Clip(s, low, high)
            m = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[0,0,0,0]>(r)
            u = ConvTranspose<strides=[2,2], group=2>(m, k) j = Concat<axis=1>(u, u)
            a = GlobalAveragePool(j) f = Flatten<axis=1>(a) g = Gemm<transB=1, alpha=1.0>(f, w)
            y = Softmax<axis=1>(g)
        }""",
        pads=np.int64([0, 0, 1, 1] * 2),
        k=(2, 1, 3, 3),
        v=(2,),
        low=np.float32(0),
        high=np.float32(6),
        w=(3, 4),
    ),
    "quantized": model(
        f"""(float[1,4,4,4] x) => (float[] y) {{
            q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) e = DequantizeLinear<axis=0>(k, v)
            c = Conv(d, e) r = Relu(c) t = {QONNX}.Quant<signed=1, narrow=1>(r, s, nil, two)
            p = AveragePool<kernel_shape=[2,2]>(t) b = {QONNX}.BipolarQuant(p, s) f = Reshape(b, target)
            u = {QONNX}.BipolarQuant(w, s) m = MatMul(f, u) i, scale, zero = DynamicQuantizeLinear(m)
            o = MatMulInteger(i, codes, zero) y = Cast<to=1>(o)
        }}""",
        s=np.float32(0.5),
        z=np.int8(3),
        k=np.ones((4, 4, 1, 1), np.int8),
        v=(4,),
        nil=np.float32(0),
        two=np.float32(2),
        target=np.int64([1, 36]),
        w=(36, 4),
        codes=np.ones((4, 2), np.int8),
    ),
    "sequential": model(
        """(int64[1,5] ids) => (float[] y) {
            e = Gather<axis=0>(table, ids) n = LayerNormalization<axis=-1>(e, v)
            shape = Shape<end=2>(n) target = Concat<axis=0>(shape, heads) h = Reshape(n, target)
            t = Transpose<perm=[0,2,1,3]>(h) a = Einsum<equation="bhid,bhjd->bhij">(t, t)
            s = Slice(a, zero, two, two) m = ReduceMean<keepdims=0>(s, one)
            left, right = Split<axis=1, num_outputs=2>(m) o, last = LSTM<hidden_size=2>(left, w, r)
            y = Expand(last, two)
        }""",
        table=(9, 4),
        v=(4,),
        heads=np.int64([2, -1]),
        zero=np.int64([0]),
        one=np.int64([1]),
        two=np.int64([2]),
        w=(1, 8, 5),
        r=(1, 8, 2),
    ),
    "looping": model(
        """(float[3,2,4] x) => (float[] y) {
            a, stack = Loop(two, go, x) <body = g (int64 i, bool on, float[3,2,4] h)
                => (bool going, float[] next, float[] out) {
                next = MatMul(h, w) going = Identity(on) out = Relu(next) }>
            last, y = Scan(w, a) <num_scan_inputs=1, scan_input_axes=[0],
                body = s (float[] state, float[] row) =>
                (float[] kept, float[] m) { kept = Neg(state) m = MatMul(row, state) }>
        }""",
        two=np.int64(2),
        go=np.True_,
        w=(4, 4),
    ),
    "optimised": model(
        """(float[2,6,6,4] x, float[4,2] r) => (float[] y) {
            c = com.microsoft.NhwcConv<group=1>(x, k)
            i = com.microsoft.nchwc.ReorderInput<channels_last=1>(c)
            b = com.microsoft.nchwc.Conv<group=1>(i, blocked)
            o = com.microsoft.nchwc.ReorderOutput<channels=4>(b)
            m = com.microsoft.MatMulBnb4<K=4, N=4>(o, codes, k)
            y = com.microsoft.MoE<k=1>(m, r, experts, , experts)
        }""",
        k=(8, 3, 3, 4),
        blocked=(8, 8, 1, 1),
        codes=np.zeros(8, np.uint8),
        experts=(2, 4, 4),
    ),
    "nested": model(
        """(float[1,4] x, bool on) => (float[] y) {
            a = custom.F<slope=0.5>(x, w)
            y = If(on) <then_branch = t () => (float[] p) { p = custom.F<slope=0.1>(a, w) },
                else_branch = e () => (float[] q) { c = Constant<value=float[1] {2}>() q = Mul(a, c) }>
        }
        <domain: "custom", opset_import: ["": 19]>
        F<slope> (a, w) => (b) { m = MatMul(a, w) b = LeakyRelu<alpha: float = @slope>(m) }""",
        w=(4, 4),
    ),
}


def slots(message):
    """Every field that is set, at any depth, with the message that holds it."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if hasattr(value, "add") else [value]:
                yield from slots(inner)


def drawn(field, old, names, dice):
    if field.name == "op_type":
        return dice.choice(OPERATORS)
    if field.name == "raw_data":
        number = np.int64(dice.choice(NUMBERS)) if len(old) % 8 == 0 else np.float32(dice.choice(FLOATS))
        at = dice.randrange(0, len(old) or 1, number.nbytes)
        return old[:at] + number.tobytes() + old[at + number.nbytes :]
    if field.name in ("data_type", "elem_type", "type", "version"):
        return dice.randrange(26)
    if isinstance(old, bytes):
        return bytes(dice.sample(old + b".,\xff", len(old)))
    return dice.choice({str: names, int: NUMBERS, float: FLOATS}[type(old)])


def mutate(proto, dice):
    names = ["", "x", *(name for node in proto.graph.node for name in (*node.input, *node.output))]
    message, field = dice.choice(list(slots(proto)))
    value = getattr(message, field.name)
    with contextlib.suppress(ValueError):  # a number that the field cannot hold
        if dice.random() < 0.1 or (field.message_type and not hasattr(value, "add")):
            message.ClearField(field.name)
        elif not hasattr(value, "append"):
            setattr(message, field.name, drawn(field, value, names, dice))
        elif field.message_type or dice.random() < 0.3:
            at = dice.randrange(len(value))
            value.pop(at) if dice.random() < 0.5 else value.append(value[at])
        else:
            at = dice.randrange(len(value))
            value[at] = drawn(field, value[at], names, dice)


def mutant(name, seed):
    dice, proto = random.Random(seed), onnx.ModelProto()
    proto.CopyFrom(MODELS[name])
    for _ in range(dice.choice((1, 1, 2, 3))):
        if proto.ListFields():
            mutate(proto, dice)
    content = bytearray(proto.SerializeToString())
    if content and dice.random() < 0.2:
        content[dice.randrange(len(content))] = dice.randrange(256)
    return content


@contextlib.contextmanager
def watched(case):
    def hang(*_):
        pytest.fail(f"{case} hangs")

    before = signal.signal(signal.SIGVTALRM, hang)
    signal.setitimer(signal.ITIMER_VIRTUAL, HANG_SECONDS)
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{case} gives a traceback") from error
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def is_counted(path, seed):
    """A plan holds every layer once, and all the MACs."""
    batch, precision = (None, None, 3)[seed % 3], (None, None, "int8", "binary")[seed % 4]
    try:
        graph = load_model(path, batch=batch)
        plan = make_plan(graph, NativeBackend.capabilities)
        to_json(tierbench.inspect(path, precision=precision))
        to_json(tierbench.predict((path, precision), device="h100-sxm"))
    except InputError as error:
        assert path.stem in str(error) and "\n" not in str(error)
        return False
    planned = [layer.name for step in plan.steps for layer in step.layers]
    assert sorted(planned) == sorted(layer.name for layer in graph.layers)
    assert sum(step.macs for step in plan.steps) == graph.macs >= 0
    assert (plan.program is None) == bool(plan.refusal)
    return True


@pytest.mark.parametrize("name", MODELS)
def test_a_mutant_gives_a_result_or_an_input_error(tmp_path, name):
    path, counted = tmp_path / "mutant.onnx", 0
    path.write_bytes(MODELS[name].SerializeToString())
    assert not load_model(path).uncounted
    for seed in range(CASES):
        path.write_bytes(mutant(name, seed))
        with watched(f"mutant({name!r}, {seed})"):
            counted += is_counted(path, seed)
    assert CASES / 10 < counted < CASES  # or the mutations are too harsh, or too mild, to test much
