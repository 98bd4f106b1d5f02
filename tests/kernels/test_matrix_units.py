"""Problems that are large enough for a matrix unit, which most of the contract's are not.

They run on the processor's best instruction set, so without a matrix unit they test its vector kernels.
"""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from targets import open_target, target_names
from tierbench_kernels.backend import PACKED, Constants, Format
from tierbench_kernels.problem import ConvProblem, Epilogue, GemmProblem
from tierbench_kernels.reference import random_operands
from tierbench_kernels.testing.checks import check, run

BEST = [name for name in target_names() if name.startswith("native")][-1]
PRECISIONS = ["bf16", "int8", "int4-int8", "ternary-int8", "ternary", "binary"]
EPILOGUES = [None, Epilogue(scale=True, bias=True, residual=True, low=0.0)]
every_precision = pytest.mark.parametrize("precision", PRECISIONS)
seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)


@st.composite
def convolutions(draw, precision, channels=(3, 24, 64, 100, 128), groups=(1, 1, 1, 2), **fields):
    def pair(most):
        return draw(st.integers(1, most)), draw(st.integers(1, most))

    kernel, dilation, group_count = pair(4), pair(2), draw(st.sampled_from(groups))
    fields.setdefault("filters", group_count * draw(st.sampled_from([16, 32, 45, 80])))
    fields.setdefault("epilogue", draw(st.sampled_from(EPILOGUES)))
    return ConvProblem(
        batch=draw(st.integers(1, 3)),
        height=draw(st.integers(7, 14)),
        width=draw(st.integers(7, 22)),
        channels=group_count * draw(st.sampled_from(channels)),
        groups=group_count,
        kernel=kernel,
        stride=pair(3),
        dilation=dilation,
        padding=tuple(draw(st.integers(0, 4)) for _ in range(4)),
        pad_value=0 if precision == "bf16" else draw(st.sampled_from([0, -1, 1])),
        precision=precision,
        **fields,
    )


@every_precision
@seeded
@given(data=st.data())
def test_convolutions(precision, data):
    check(open_target(BEST, data.draw(st.sampled_from([1, 3]))), data.draw(convolutions(precision)))


@pytest.mark.parametrize("precision", ["ternary", "binary"])
@seeded
@given(data=st.data())
def test_convolutions_between_packed_tensors(precision, data):
    epilogue = Epilogue(thresholds=True, output=precision)
    problem = data.draw(convolutions(precision, (32, 64, 96), (1,), filters=96, epilogue=epilogue))
    packed = Format(precision, PACKED)
    check(open_target(BEST, 1), problem, formats=([packed], packed))


@every_precision
@pytest.mark.parametrize("epilogue", EPILOGUES, ids=["sums", "epilogue"])
@pytest.mark.parametrize(
    ("m", "n", "k", "batch"),
    [(15, 64, 128, 1), (33, 32, 64, 1), (49, 48, 192, 2), (700, 300, 130, 1), (70, 40, 9000, 1)],
)
def test_gemms(precision, epilogue, m, n, k, batch):
    problem = GemmProblem(m=m, n=n, k=k, batch=batch, precision=precision, epilogue=epilogue)
    for threads in (1, 3):
        check(open_target(BEST, threads), problem)


def test_the_extremes_of_int8_do_not_saturate():
    lowest = np.full((32, 4096), -128, np.int8)
    problem = GemmProblem(m=32, n=32, k=4096, precision="int8")
    assert (run(open_target(BEST, 1), problem, [lowest], Constants(lowest.T.copy())) == 4096 * 128**2).all()


@pytest.mark.parametrize("name", [name for name in target_names() if name.startswith("native")])
@pytest.mark.parametrize("channels", [3, 33, 64])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_nan_reaches_only_the_windows_that_hold_it(name, channels, size):
    shape = {"height": 12, "width": 12, "channels": channels, "filters": 32, "kernel": (size, size)}
    problem = ConvProblem(**shape, precision="bf16")
    (image,), constants = random_operands(problem, seed=0)
    image[0, 5, 6, 0] = ml_dtypes.bfloat16("nan")
    expected = np.zeros(problem.output.shape, bool)
    expected[0, 6 - size : 6, 7 - size : 7] = True
    np.testing.assert_array_equal(np.isnan(run(open_target(name, 1), problem, [image], constants)), expected)
