"""Problems without weights, as hypothesis strategies.

`fusions` are the backend's. Only one that lists a 16-bit type there is asked to store its arithmetic in it.
"""

from collections.abc import Sequence

from hypothesis import strategies as st

from tierbench_kernels.precision import PRECISIONS
from tierbench_kernels.problem import (
    ConcatProblem,
    ConversionProblem,
    ElementwiseProblem,
    Epilogue,
    NormProblem,
    PoolProblem,
    TransposeProblem,
)
from tierbench_kernels.testing.problems import EDGES, epilogues, epilogues_to

_channels = st.sampled_from([*EDGES, 260, 1030])
_shapes = st.builds(lambda outer, last: (*outer, last), st.lists(st.integers(1, 7), max_size=3), _channels)


def _epilogues(precision: str, fusions: Sequence[str]) -> st.SearchStrategy[Epilogue]:
    return epilogues_to(precision) | epilogues if precision in fusions else epilogues


def _valid_epilogues(precision: str, fusions: Sequence[str]) -> st.SearchStrategy[Epilogue | None]:
    """Generates epilogues, and also None for floats. Arithmetic on integers always needs an epilogue."""
    return st.none() | _epilogues(precision, fusions) if precision in ("fp32", *fusions) else epilogues


@st.composite
def pools(draw: st.DrawFn, precision: str, fusions: Sequence[str] = ()) -> PoolProblem:
    def pair(*choices: int) -> tuple[int, int]:
        return draw(st.sampled_from(choices)), draw(st.sampled_from(choices))

    kernel, dilation, maximum = pair(1, 2, 3, 7), pair(1, 1, 2), draw(st.booleans())
    top, left, bottom, right = (draw(st.integers(0, size // 2)) for size in kernel * 2)
    return PoolProblem(
        operation="max" if maximum else "average",
        counts_padding=draw(st.booleans()),
        batch=draw(st.integers(1, 3)),
        height=kernel[0] * dilation[0] + draw(st.integers(0, 14)),
        width=kernel[1] * dilation[1] + draw(st.integers(0, 14)),
        channels=draw(st.sampled_from([*EDGES, 260])),
        kernel=kernel,
        stride=pair(1, 2, 3),
        dilation=dilation,
        padding=(top, left, bottom, right),
        precision=precision,
        epilogue=draw(
            st.none() | _epilogues(precision, fusions) if maximum else _valid_epilogues(precision, fusions)
        ),
    )


@st.composite
def elementwise(
    draw: st.DrawFn, precision: str, operations: Sequence[str], fusions: Sequence[str] = ()
) -> ElementwiseProblem:
    operation, shape = draw(st.sampled_from(operations)), draw(_shapes)
    own = PRECISIONS[precision].activations.name
    elements = [own]
    if operation not in ("identity", "sigmoid", "tanh"):
        elements.append("fp32" if operation == "div" else draw(st.sampled_from([own, "fp32", "int8"])))
    broadcast = st.just(shape) | st.tuples(*(st.sampled_from([size, 1]) for size in shape))
    return ElementwiseProblem(
        operation=operation,
        shape=shape,
        input_shapes=tuple(draw(broadcast) for _ in elements),
        input_elements=tuple(elements),
        precision=precision,
        epilogue=draw(_valid_epilogues(precision, fusions)),
    )


@st.composite
def conversions(draw: st.DrawFn, precision: str, fusions: Sequence[str] = ()) -> ConversionProblem:
    source = draw(
        st.sampled_from([PRECISIONS[precision].activations.name, PRECISIONS[precision].result.name])
    )
    epilogue = draw(st.none() | _epilogues(precision, fusions))
    target = epilogue.output if epilogue else draw(st.sampled_from(["fp32", "int8"]))
    return ConversionProblem(
        shape=draw(_shapes), source=source, target=target, precision=precision, epilogue=epilogue
    )


def norms(precision: str, fusions: Sequence[str] = ()) -> st.SearchStrategy[NormProblem]:
    return st.builds(
        NormProblem,
        operation=st.sampled_from(["softmax", "lrn"]),
        shape=_shapes,
        size=st.sampled_from([1, 2, 5, 9]),
        alpha=st.sampled_from([1e-4, 2.0]),
        beta=st.sampled_from([0.75, 0.5]),
        offset=st.sampled_from([1.0, 2.0]),
        precision=st.just(precision),
        epilogue=_valid_epilogues(precision, fusions),
    )


@st.composite
def transposes(draw: st.DrawFn, precision: str) -> TransposeProblem:
    shape = draw(_shapes)
    return TransposeProblem(
        shape=shape, order=tuple(draw(st.permutations(range(len(shape))))), precision=precision
    )


def concats(precision: str) -> st.SearchStrategy[ConcatProblem]:
    widths = st.lists(_channels, min_size=1, max_size=5).map(tuple)
    return st.builds(ConcatProblem, rows=st.integers(1, 300), widths=widths, precision=st.just(precision))
