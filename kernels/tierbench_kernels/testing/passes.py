"""Problems without weights, as hypothesis strategies.

`fusions` are the backend's. Only one that lists a 16-bit type there is asked to store its arithmetic in it.
"""

from collections.abc import Callable, Sequence

from hypothesis import strategies as st

from tierbench_kernels.backends import walks
from tierbench_kernels.precision import FLOATS, PRECISIONS
from tierbench_kernels.problem import (
    ConcatProblem,
    ConversionProblem,
    ElementwiseProblem,
    Epilogue,
    NormProblem,
    PoolProblem,
    Problem,
    TransposeProblem,
)
from tierbench_kernels.problem.moves import CopyProblem, GatherProblem, PadProblem
from tierbench_kernels.problem.passes import ARITY, OPTIONAL_NORMS, ReduceProblem, RotaryProblem
from tierbench_kernels.problem.upsampling import RESIZE_CHOICES, ResizeProblem, TransposedConvProblem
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
    operation = draw(st.sampled_from([name for name in operations if name in ARITY]))
    shape, own = draw(_shapes), PRECISIONS[precision].activations.name
    takes_integers = operation in walks.ARITY
    elements = [own if takes_integers or own in FLOATS else "fp32"]
    others = [own, "fp32", "int8"] if takes_integers else [elements[0], "fp32"]
    for _ in range(1, ARITY[operation]):
        elements.append("fp32" if operation == "div" else draw(st.sampled_from(others)))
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


def norms(
    precision: str, fusions: Sequence[str] = (), operations: Sequence[str] = ()
) -> st.SearchStrategy[NormProblem]:
    return st.builds(
        NormProblem,
        operation=st.sampled_from(
            ["softmax", "lrn", *(name for name in OPTIONAL_NORMS if name in operations)]
        ),
        epsilon=st.sampled_from([1e-5, 0.1]),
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


def _pairs(low: int, high: int) -> st.SearchStrategy[tuple[int, int]]:
    return st.tuples(st.integers(low, high), st.integers(low, high))


def reductions(precision: str, fusions: Sequence[str] = ()) -> st.SearchStrategy[ReduceProblem]:
    return st.builds(
        ReduceProblem,
        operation=st.sampled_from(["mean", "sum", "max"]),
        shape=_shapes,
        precision=st.just(precision),
        epilogue=_valid_epilogues(precision, fusions),
    )


@st.composite
def rotaries(draw: st.DrawFn, precision: str, fusions: Sequence[str] = ()) -> RotaryProblem:
    outer, pairs = draw(st.lists(st.integers(1, 9), max_size=3)), draw(st.sampled_from(EDGES))
    angles = draw(
        st.tuples(*(st.sampled_from([size, 1]) for size in outer), st.sampled_from([pairs, 2 * pairs]))
    )
    return RotaryProblem(
        shape=(*outer, 2 * pairs + draw(st.sampled_from([0, 0, 1, 32]))),
        angle_shape=angles[draw(st.integers(0, len(outer))) :],
        rotated=2 * pairs,
        interleaved=draw(st.booleans()),
        precision=precision,
        epilogue=draw(_valid_epilogues(precision, fusions)),
    )


@st.composite
def copies(draw: st.DrawFn, precision: str, fusions: Sequence[str] = ()) -> CopyProblem:
    shape, form = draw(_shapes), draw(st.sampled_from(["slice", "slice", "expand", "tile"]))
    if form == "tile":
        return CopyProblem.tiled(shape, tuple(draw(st.integers(1, 2)) for _ in shape), precision)
    if form == "expand":
        return CopyProblem.expanded(
            tuple(draw(st.sampled_from([size, 1])) for size in shape), shape, precision
        )
    steps = st.sampled_from([1, 1, 2, -1, -3])
    slices = tuple(slice(draw(st.integers(0, size - 1)), None, draw(steps)) for size in shape)
    return CopyProblem.sliced(shape, slices, precision)


@st.composite
def pads(draw: st.DrawFn, precision: str, fusions: Sequence[str] = ()) -> PadProblem:
    shape = draw(_shapes)
    widths = st.tuples(*[st.sampled_from([0, 0, 1, 3])] * len(shape))
    mode = draw(st.sampled_from(["constant", "edge", "reflect", "wrap"]))
    return PadProblem(
        shape=shape,
        before=draw(widths),
        after=draw(widths),
        mode=mode,  # type: ignore[arg-type]
        value=-1,
        precision=precision,
    )


@st.composite
def gathers(draw: st.DrawFn, precision: str, fusions: Sequence[str] = ()) -> GatherProblem:
    shape = draw(_shapes)
    axis = draw(st.integers(0, len(shape) - 1))
    return GatherProblem(
        shape=shape,
        axis=axis,
        index_shape=draw(st.sampled_from([(), (1,), (3, 5), (101,)])),
        constant=draw(st.booleans()),
        precision=precision,
        epilogue=draw(st.none() | _epilogues(precision, fusions)) if axis < len(shape) - 1 else None,
    )


@st.composite
def resizes(draw: st.DrawFn, precision: str, fusions: Sequence[str] = ()) -> ResizeProblem:
    mode, coordinates, rounding = (draw(st.sampled_from(choices)) for choices in RESIZE_CHOICES.values())
    (height, width), scale = draw(_pairs(2, 12)), st.sampled_from([0.6, 1.0, 2.0, 3.5])
    sizes, valid = draw(st.none() | _pairs(1, 30)), _valid_epilogues(precision, fusions)
    return ResizeProblem(
        batch=draw(st.integers(1, 2)),
        height=height,
        width=width,
        channels=draw(st.sampled_from(EDGES)),
        sizes=sizes,
        scales=None if sizes else (draw(scale), draw(scale)),
        mode=mode,
        coordinates=coordinates,
        rounding=rounding,
        precision=precision,
        epilogue=draw(st.none() | valid if mode == "nearest" else valid),
    )


@st.composite
def transposed_convs(draw: st.DrawFn, precision: str, fusions: Sequence[str] = ()) -> TransposedConvProblem:
    (height, width), kernel = draw(_pairs(1, 9)), draw(_pairs(1, 4))
    groups, sizes = draw(st.sampled_from([1, 1, 2, 5])), st.sampled_from([1, 3, 16, 33])
    top, left, bottom, right = (draw(st.integers(0, (size - 1) // 2)) for size in kernel * 2)
    return TransposedConvProblem(
        batch=draw(st.integers(1, 2)),
        height=height,
        width=width,
        channels=groups * draw(sizes),
        filters=groups * draw(sizes),
        groups=groups,
        kernel=kernel,
        stride=draw(_pairs(1, 3)),
        dilation=draw(_pairs(1, 2)),
        padding=(top, left, bottom, right),
        output_padding=draw(_pairs(0, 1)),
        zero_point=draw(st.integers(*PRECISIONS[precision].activations.limits or (0, 0))),
        precision=precision,
        epilogue=draw(st.none() | _epilogues(precision, fusions)),
    )


# By kind of problem. Each takes a precision and the backend's fusions.
STRATEGIES: dict[str, Callable[[str, Sequence[str]], st.SearchStrategy[Problem]]] = {
    "reduce": reductions,
    "rotary": rotaries,
    "copy": copies,
    "pad": pads,
    "gather": gathers,
    "resize": resizes,
    "transposed-conv": transposed_convs,
}
