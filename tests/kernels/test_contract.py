"""One contract, over every backend, precision and instruction set; and what `native` promises beyond it."""

import ctypes
import mmap
import sys
from dataclasses import replace

import numpy as np
import pytest

from targets import may_decline, open_target, target_names
from tierbench_kernels.backend import PACKED, Constants, Format
from tierbench_kernels.precision import ELEMENTS, NETWORK_PRECISIONS
from tierbench_kernels.problem import (
    ConversionProblem,
    ElementwiseProblem,
    Epilogue,
    GemmProblem,
    NormProblem,
    Operand,
    PoolProblem,
)
from tierbench_kernels.reference import answer, random_operands, random_values
from tierbench_kernels.registry import open_backend
from tierbench_kernels.testing import Contract
from tierbench_kernels.testing.checks import check, run
from tierbench_kernels.testing.contract import Case
from tierbench_kernels.testing.problems import conv, every_activation

every_native = pytest.mark.parametrize("name", [name for name in target_names() if name.startswith("native")])


class TestEveryBackend(Contract):
    backends = target_names()
    open = staticmethod(open_target)
    may_decline = staticmethod(may_decline)

    # With no backend to run on, these would skip. tests/kernels/cuda runs them on the emulator.
    if not any("q8_0" in open_target(name, 1).capabilities.precisions["gemm"] for name in backends):
        test_each_block_of_activations_has_its_own_scale = test_extreme_blocks_never_saturate = None
        test_quantizing_hides_no_nan_or_infinity = None


@pytest.mark.parametrize("name", ["cython", "numba", "onnxruntime", "openvino", "torch", "tvm"])
def test_an_installed_backend_is_not_left_out_of_the_contract(name):
    if name in ("openvino", "torch", "tvm"):
        pytest.importorskip(name)
    assert open_backend(name).name == name


@pytest.mark.parametrize("name", target_names())
def test_only_a_library_may_be_inexact(name):
    backend = open_target(name, 1)
    assert backend.capabilities.always_exact == (backend.name in ("native", "numba", "cython", "tvm", "cuda"))


def test_a_backend_that_lists_no_16_bit_output_declines_it_and_passes_the_contract():
    backend, contract = open_backend("native"), Contract()
    fusions = tuple(set(backend.capabilities.fusions) - {"fp16", "bf16"})
    backend.capabilities = replace(backend.capabilities, fusions=fusions)
    with pytest.raises(NotImplementedError, match="bf16"):
        check(backend, GemmProblem(m=2, n=3, k=4, precision="bf16", epilogue=Epilogue(output="bf16")))
    contract.open, contract.examples = lambda *_: backend, lambda _: 15
    for name in ("fused_epilogue", "pooling", "elementwise", "conversion", "norms"):
        getattr(contract, f"test_{name}")(Case("native", "bf16"))


@every_native
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_every_half_width_value_widens_exactly(name, precision):
    dtype = NETWORK_PRECISIONS[precision].weights.dtype
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    one = np.ones((1, 1), dtype)
    for x, w in [(values[:, None], one), (one, values[None, :])]:
        problem = GemmProblem(m=len(x), n=w.shape[1], k=1, precision=precision)
        result = run(open_target(name, 1), problem, [x], Constants(w)).ravel()
        wanted = values.astype(np.float32)
        # vdpbf16ps, bfdot and bfmmla take a subnormal for zero. No fp16 value is that small.
        kept = ~((np.abs(wanted) < np.finfo(np.float32).tiny) & (result == 0))
        np.testing.assert_array_equal(result[kept], wanted[kept])


@every_native
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_width_outputs_round_half_to_even(name, precision):
    """The inputs are each value of the type, the tie above it, and the floats on either side of that."""
    dtype = ELEMENTS[precision].dtype
    with np.errstate(all="ignore"):
        values = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32)
        ties = values.view(np.uint32) + np.uint32(1 << (15 if precision == "bf16" else 12))
        x = np.concatenate([values.view(np.uint32), ties - 1, ties, ties + 1]).view(np.float32)
        x = np.concatenate([x, np.float32([1e30, -1e5, *np.arange(40) * 2.0**-26])])
        x = x[~(np.abs(x) < np.finfo(np.float32).tiny)]  # an instruction may flush these to zero
        wanted = x.astype(dtype).astype(np.float32)
    problem = ConversionProblem(shape=(len(x), 1), source="fp32", target=precision)
    result = run(open_target(name, 1), problem, [x[:, None]], Constants())
    np.testing.assert_array_equal(result.ravel().astype(np.float32), wanted)


@every_native
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_nan_survives_an_epilogue_that_stores_16_bits(name, precision):
    dtype, epilogue = ELEMENTS[precision].dtype, Epilogue(low=0.0, high=6.0, output=precision)
    x = np.ones((40, 32), dtype)
    x[4, 0] = np.nan
    problem = GemmProblem(m=40, n=67, k=32, precision=precision, epilogue=epilogue)
    result = run(open_target(name, 1), problem, [x], Constants(np.ones((32, 67), dtype))).astype(np.float32)
    assert np.isnan(result[4]).all() and (np.delete(result, 4, axis=0) == 6).all()


@every_native
def test_a_long_sum_of_positive_floats_stays_within_the_bound(name):
    problem, rng = GemmProblem(m=1, n=3, k=1 << 20), np.random.default_rng(0)
    x, weights = (rng.random(operand.shape, np.float32) for operand in (problem.inputs[0], problem.weights))
    check(open_target(name, 1), problem, ([x], Constants(weights)))


@every_native
@pytest.mark.parametrize("precision", ["int8", "int4-int8", "ternary-int8"])
@pytest.mark.parametrize("rows", [1, 6])
def test_narrow_sums_are_emptied_in_time_across_many_panels(name, precision, rows):
    problem = GemmProblem(m=rows, n=300, k=1100, precision=precision)
    for value in (-128, 127):
        for weight in problem.weights.element.limits:
            x, weights = np.full((rows, 1100), value, np.int8), np.full((1100, 300), weight, np.int8)
            assert (
                run(open_target(name, 1), problem, [x], Constants(weights)) == 1100 * value * weight
            ).all()


@every_native
@pytest.mark.parametrize("precision", ["ternary", "binary"])
@pytest.mark.parametrize("rows", [1, 6])
def test_bit_counts_are_emptied_in_time_across_the_widest_panels(name, precision, rows):
    problem = GemmProblem(m=rows, n=1100, k=600, precision=precision)
    for weight in (-1, 1):
        x, weights = np.ones((rows, 600), np.int8), np.full((600, 1100), weight, np.int8)
        assert (run(open_target(name, 1), problem, [x], Constants(weights)) == 600 * weight).all()


def before_an_unreadable_page(values):
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - values.nbytes : size].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@every_native
@pytest.mark.skipif(sys.platform != "linux", reason="hardware: maps a guard page through libc")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8", "ternary", "binary"])
def test_staging_reads_nothing_past_the_input(name, precision):
    problems = [GemmProblem(m=m, n=5, k=k, precision=precision) for m, k in [(1, 1), (7, 33), (2, 145)]]
    problems += [
        conv(precision, 9, channels, 6, groups=groups, padding=(1, 1, 1, 1))
        for channels, groups in [(3, 1), (6, 2), (6, 6), (73, 1)]
    ]
    for problem in problems:
        inputs, constants = random_operands(problem, seed=1)
        step = open_target(name, 1).prepare(problem, constants)
        output = np.zeros(problem.output.shape, problem.output.element.dtype)
        step.bind([before_an_unreadable_page(inputs[0])], output)()
        assert not answer(problem, inputs, constants).mismatch(output)


@every_native
@pytest.mark.parametrize("precision", NETWORK_PRECISIONS)
def test_a_lone_row_goes_through_the_epilogue_in_every_stream(name, precision):
    epilogue = Epilogue(scale=True, bias=True, residual=True, low=-1.0)
    for batch, threads, n in [
        (1, 1, 1601),
        (1, 3, 1601),
        (2, 1, 1601),
        (1, 1, 1536 + 240),
        (1, 1, 1536 + 48),
    ]:
        problem = GemmProblem(m=1, n=n, k=333, batch=batch, precision=precision, epilogue=epilogue)
        check(open_target(name, threads), problem)


@every_native
@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (7, 2)])
def test_a_depthwise_row_of_any_width_is_padded_at_its_ends(name, precision, taps, stride):
    half, pad_value = taps // 2, -77 if precision == "int8" else 0
    epilogues = [
        None,
        Epilogue(bias=True, low=0.0),
        Epilogue(scale=True, bias=True, high=6.0),
        Epilogue(residual=True),
    ]
    # Each block's width and the overlap of the last, then several strips, then several parts of the channels.
    shapes = [(3, 16), (4, 17), (7, 72), (8, 24), (10, 48), (14, 88), (15, 16), (101, 40), (9, 300)]
    for i, (outputs, channels) in enumerate(shapes):
        left, right = [(half, half), (half - 1, half), (half, 0)][i % 3]
        size = (taps + 1, (outputs - 1) * stride + taps - left - right)
        window = {"kernel": (taps, taps), "stride": (stride, stride), "padding": (left, left, right, right)}
        problem = conv(precision, size, channels, channels, groups=channels, pad_value=pad_value, **window)
        problem = replace(problem, batch=1 + i % 2, epilogue=epilogues[(i + half) % 4])
        check(open_target(name, 3 if channels == 300 else 1), problem)


@every_native
@pytest.mark.parametrize("precision", NETWORK_PRECISIONS)
def test_taps_that_are_left_out_still_count_as_their_padding(name, precision):
    """The cases are small images, windows wholly in the padding, taps that share a step, and a sliced sum."""
    low, high = NETWORK_PRECISIONS[precision].activations.limits or (0, 0)
    epilogue = Epilogue(scale=True, bias=True, residual=True, low=-50.0)
    for pad_value in {low, 0, high}:
        for size, channels, filters, window in [
            ((7, 7), 64, 80, {"padding": (1, 1, 1, 1), "batch": 2, "epilogue": epilogue}),
            ((9, 13), 32, 19, {"padding": (4, 0, 3, 5), "dilation": (1, 2)}),
            ((8, 14), 3, 16, {"padding": (2, 2, 2, 2), "kernel": (5, 5)}),
            ((2, 6), 1024, 17, {"padding": (1, 1, 1, 1), "epilogue": epilogue}),
        ]:
            check(
                open_target(name, 1), conv(precision, size, channels, filters, pad_value=pad_value, **window)
            )


@every_native
@pytest.mark.parametrize("group_channels", [1, 2, 4, 8])
def test_narrow_int8_groups_keep_their_channels_apart(name, group_channels):
    for stride in (1, 2):
        window = {"stride": (stride, stride), "padding": (1, 1, 1, 1), "pad_value": -128}
        check(open_target(name, 1), conv("int8", (4, 15), 88, 88, groups=88 // group_channels, **window))


@every_native
def test_quantized_inputs_are_read_with_their_own_scales(name):
    shapes = ((2, 3), (1, 3))
    problem = ElementwiseProblem(
        operation="add", shape=(2, 3), input_shapes=shapes, precision="int8", epilogue=Epilogue()
    )
    left, right = np.array([[-128, 0, 127], [5, 6, 7]], np.int8), np.array([[1, 2, 3]], np.int8)
    result = run(open_target(name, 1), problem, [left, right], Constants(grids=((0.5, -128), (2.0, 2))))
    np.testing.assert_array_equal(result, [[-2, 64, 129.5], [64.5, 67, 69.5]])


@every_native
def test_activations_are_right_over_the_whole_range_and_keep_a_nan(name):
    sizes = np.concatenate([np.linspace(0, 12, 3000), np.geomspace(1e-30, 1e30, 500)]).astype(np.float32)
    x = np.concatenate([sizes, -sizes, np.float32([np.nan])])[:, None]
    for epilogue in list(every_activation(["fp32"]))[::2]:
        epilogue = replace(epilogue, scale=False, bias=False)
        problem = ConversionProblem(shape=x.shape, source="fp32", target="fp32", epilogue=epilogue)
        constants = Constants(slopes=np.float32([-2.5]) if epilogue.activation.name == "prelu" else None)
        result = run(open_target(name, 1), problem, [x], constants)
        assert np.isnan(result[-1, 0]), epilogue
        assert not answer(problem, [np.nan_to_num(x)], constants).mismatch(
            np.vstack([result[:-1], result[:1]])
        )


@every_native
def test_a_quantizing_gemm_takes_zero_points_and_hides_no_nan(name):
    problem = GemmProblem(m=50, n=70, k=33, precision="int8", quantizes_input=True)
    (x,), constants = random_operands(problem, seed=0)
    constants = replace(constants, weight_zeros=np.arange(-35, 35, dtype=np.float32))
    for values in (x, np.abs(x), -np.abs(x), 0 * x):
        check(open_target(name, 3), problem, ([values], constants))
    x[7, 3] = np.nan
    assert np.isnan(run(open_target(name, 1), problem, [x], constants)).all()


@every_native
def test_softmax_takes_masks_and_large_scores(name):
    scores = np.array([[1e30, -np.inf, 1e30, 0], [-1e4, -1e4, -1e4, -1e4]], np.float32)
    result = run(open_target(name, 1), NormProblem(operation="softmax", shape=(2, 4)), [scores], Constants())
    np.testing.assert_array_equal(result, [[0.5, 0, 0.5, 0], [0.25] * 4])


@every_native
@pytest.mark.parametrize("element", ["binary", "ternary"])
def test_a_packed_tensor_is_dense_and_reshapes_for_free(name, element):
    backend, packed = open_target(name, 1), Format(element, PACKED)
    values = random_values(Operand((2, 3, 64), ELEMENTS[element]), np.random.default_rng(0))
    tensor, back = backend.upload(values, packed), np.empty((2, 192), np.int8)
    backend.download(backend.view(tensor, back.shape, packed), back)
    assert tensor.nbytes == values.size * ELEMENTS[element].bits // 8
    np.testing.assert_array_equal(back, values.reshape(2, 192))


@every_native
def test_exact_constants_settle_what_fp32_takes_for_a_tie(name):
    epilogue = Epilogue(scale=True, bias=True, output="int8")
    shared = {"precision": "int8", "epilogue": epilogue}
    exact = np.stack([np.full(19, 0.5), np.resize([1e-8, -1e-8, 0], 19)])
    scale, bias = exact.astype(np.float32)
    constants = Constants(np.eye(19, dtype=np.int8), scale, bias, exact=exact)
    fives = np.full((7, 19), 5, np.int8)
    pool = PoolProblem(operation="average", height=7, width=1, channels=19, kernel=(7, 1), **shared)
    add = ElementwiseProblem(operation="add", shape=(7, 19), input_shapes=((7, 19),) * 2, **shared)
    for problem, inputs in [
        (GemmProblem(m=7, n=19, k=19, **shared), [fives]),
        (pool, [fives.reshape(1, 7, 1, 19)]),
        (add, [fives - 1, fives - 4]),
    ]:
        assert (run(open_target(name, 1), problem, inputs, constants) == np.resize([3, 2, 2], 19)).all()
