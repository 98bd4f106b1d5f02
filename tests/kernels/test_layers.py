"""Gemm and Conv2d, as a user calls them."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import tierbench_kernels as tk
from tierbench_kernels.backends.native import _native


def signs(*shape, seed=0):
    return np.random.default_rng(seed).choice(np.array([-1, 1], np.int8), shape)


def product(x, weights):
    return x.astype(np.int64) @ weights.astype(np.int64)


@pytest.mark.parametrize(
    ("precision", "given", "result"),
    [
        ("fp32", np.float32, np.float32),
        ("fp16", np.float16, np.float32),
        ("bf16", ml_dtypes.bfloat16, np.float32),
        *[(name, np.int8, np.int32) for name in ("int8", "int4-int8", "ternary-int8", "ternary", "binary")],
    ],
)
def test_one_layer_takes_any_number_of_rows(precision, given, result):
    weights = signs(70, 19)
    dense = tk.Gemm(weights.astype(given), precision=precision)
    for rows in (1, 200, 0, 7):
        x = signs(rows, 70, seed=rows)
        y = dense(x.astype(given))
        assert y.dtype == result
        np.testing.assert_array_equal(y, product(x, weights))


def test_weights_are_packed_once(monkeypatch):
    dense = tk.Gemm(signs(64, 64), precision="binary")
    monkeypatch.setattr(_native.Step, "pack", lambda *_: pytest.fail("packed again"))
    assert [dense(signs(rows, 64)).shape for rows in (1, 500)] == [(1, 64), (500, 64)]


def test_changing_the_weights_afterwards_changes_nothing():
    weights = np.ones((3, 3, 16, 16), np.float32)
    conv = tk.Conv2d(weights)
    weights[:] = 0
    np.testing.assert_allclose(conv(np.ones((1, 30, 30, 16))), 144, rtol=1e-5)


def test_out_is_reused_even_when_it_is_the_input():
    weights, x = signs(200, 200).astype(np.float32), signs(50, 200, seed=1).astype(np.float32)
    expected = x @ weights
    assert tk.Gemm(weights)(x, out=x) is x
    np.testing.assert_array_equal(x, expected)


def test_lists_views_and_other_integer_types_are_taken():
    weights, x = signs(40, 6), signs(80, 10, seed=1)
    dense = tk.Gemm(np.asfortranarray(weights.astype(np.int64)), precision="ternary")
    for form in (x[::2].T, x[::2].T.tolist(), x[::2].T.astype(np.float64)):
        np.testing.assert_array_equal(dense(form), product(x[::2].T, weights))


@pytest.mark.parametrize(
    ("precision", "value"),
    [
        ("binary", 0),
        ("binary", 2),
        ("ternary", -2),
        ("ternary", 0.5),
        ("int8", 128),
        ("int8", np.nan),
        ("int8", 257),
    ],
)
def test_a_value_outside_its_set_is_refused(precision, value):
    bad = np.array([[1, 1], [1, value]])
    with pytest.raises(ValueError, match=f"{precision} weights must be"):
        tk.Gemm(bad, precision=precision)
    with pytest.raises(ValueError, match=f"{precision} activations must be"):
        tk.Gemm(np.ones((2, 2), np.int8), precision=precision)(bad)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tk.Gemm(np.full((2, 2), 8, np.int8), precision="int4-int8"), "from -8 to 7"),
        (lambda: tk.Gemm(np.ones((2, 2)), precision="int3"), "unknown precision 'int3'"),
        (lambda: tk.Gemm(np.ones((2, 2)), backend="nativ"), "unknown backend 'nativ'"),
        (lambda: tk.Gemm(np.ones((2, 2)), threads=0), "threads must be from 1"),
        (lambda: tk.Gemm(np.ones(4)), r"weights must be \(K, N\)"),
        (lambda: tk.Gemm(np.ones((2, 2), complex)), "real numbers"),
        (lambda: tk.Gemm(np.ones((2, 3)))(np.ones((1, 3))), r"x must be \(M, 2\)"),
        (lambda: tk.Gemm(np.ones((2, 3)))(np.ones((1, 2)), out=np.empty((1, 3))), "contiguous float32"),
        (lambda: tk.Conv2d(np.ones((3, 3, 2, 4)), stride=0), "stride must be at least 1"),
        (lambda: tk.Conv2d(np.ones((3, 3, 2, 4)), stride=1.5), "stride must be an int or a pair"),
        (lambda: tk.Conv2d(np.ones((3, 3, 2, 4)), padding=(1, 2, 3)), "top, left, bottom, right"),
        (lambda: tk.Conv2d(np.ones((3, 3, 2, 4)), padding=-1), "padding must be at least 0"),
        (lambda: tk.Conv2d(np.ones((3, 3, 2, 4)), dilation=2**64), "dilation may be 1048576 at most"),
        (lambda: tk.Conv2d(np.ones((3, 3, 2, 4)), groups=0), "groups must be at least 1"),
        (lambda: tk.Conv2d(np.ones((3, 3, 2, 4)), groups=3), "3 groups must divide"),
        (lambda: tk.Conv2d(np.ones((3, 3, 2, 4)))(np.ones((1, 2, 9, 2))), "does not fit a 2x9 image"),
        (lambda: tk.Conv2d(np.ones((3, 3, 2, 4)))(np.ones((1, 2, 9, 9))), r"x must be \(N, H, W, 2\)"),
    ],
)
def test_bad_arguments_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_what_a_backend_lacks_is_not_implemented():
    with pytest.raises(NotImplementedError, match="numpy: no binary gemm"):
        tk.Gemm(signs(4, 4), precision="binary", backend="numpy")
    with pytest.raises(NotImplementedError, match="may overflow int32"):
        tk.Gemm(np.ones((131072, 1), np.int8), precision="int8")


@pytest.mark.parametrize(("padding", "size"), [(1, (5, 5)), ((2, 0), (7, 3)), ((1, 0, 0, 3), (4, 6))])
def test_each_form_of_padding(padding, size):
    y = tk.Conv2d(np.ones((3, 3, 1, 1)), padding=padding)(np.ones((2, 5, 5, 1)))
    assert y.shape == (2, *size, 1)


def test_convolution_is_cross_correlation_with_top_left_padding_first():
    weights = np.array([[1, 10], [100, 1000]]).reshape(2, 2, 1, 1)
    y = tk.Conv2d(weights, padding=(1, 0, 0, 0))(np.array([[1, 2], [3, 4]]).reshape(1, 2, 2, 1))
    assert y.ravel().tolist() == [2100, 4321]


def test_the_instruction_set_can_be_forced(monkeypatch):
    monkeypatch.setenv("TIERBENCH_ISA", "portable")
    assert tk.Gemm(np.ones((2, 2)))._backend.isa == "portable"
    monkeypatch.setenv("TIERBENCH_ISA", "avx2" if "neon" in _native.instruction_sets() else "neon")
    with pytest.raises(tk.UnavailableError, match="this processor runs only"):
        tk.Gemm(np.ones((2, 2)))
    monkeypatch.setenv("TIERBENCH_ISA", "sse9")
    with pytest.raises(ValueError, match="TIERBENCH_ISA=sse9: no such instruction set"):
        tk.Gemm(np.ones((2, 2)))


def test_python_threads_can_share_a_layer():
    weights = signs(512, 256)
    dense = tk.Gemm(weights, precision="int8", threads=2)
    inputs = [signs(100 + seed % 5, 512, seed=seed) for seed in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(dense, inputs), strict=True):
            np.testing.assert_array_equal(y, x.astype(np.float32) @ weights)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own():
    dense, x = tk.Gemm(signs(512, 512), precision="int8", threads=2), signs(300, 512)
    expected = dense(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(dense(x), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
