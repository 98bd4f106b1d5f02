"""The kernels that put operands into the form that `product` reads."""

from tvm import tirx

from tierbench_kernels.backends.tvm.arithmetic import Arithmetic
from tierbench_kernels.backends.tvm.ir import (
    Expr,
    Pointer,
    Size,
    branch,
    let,
    libc,
    local,
    loop,
    read_within,
    view,
)

_CHUNK_VALUES = 32


def pad(
    parallel: bool,
    *,
    source: Pointer,
    target: Pointer,
    images: Size,
    height: Size,
    top: Size,
    padded_height: Size,
    line_bytes: Size,
    left_bytes: Size,
    padded_line_bytes: Size,
    fill: Size,
) -> None:
    """Copy images into a larger buffer, and fill the padding around them with the byte `fill`."""
    pixels, padded, byte = view(source, "int8"), view(target, "int8"), fill.astype("int32")
    with loop(images * padded_height, parallel) as line:
        y, start = let(line % padded_height - top), let(line * padded_line_bytes)
        with branch(tirx.all(y >= 0, y < height)) as (inside, outside):
            with inside:
                original = pixels.address((line // padded_height * height + y) * line_bytes)
                right = left_bytes + line_bytes
                libc("memset", padded.address(start), byte, left_bytes)
                libc("memcpy", padded.address(start + left_bytes), original, line_bytes)
                libc("memset", padded.address(start + right), byte, padded_line_bytes - right)
            with outside:
                libc("memset", padded.address(start), byte, padded_line_bytes)


def encode(
    op: Arithmetic,
    parallel: bool,
    *,
    source: Pointer,
    target: Pointer,
    lines: Size,
    line_stride: Size,
    runs: Size,
    run_stride: Size,
    length: Size,
) -> None:
    """Turn runs of `length` inputs, which may overlap, into words. Each run starts a new step."""
    elements, words = view(source, op.element), view(target, op.word)
    chunks, steps = let(length // _CHUNK_VALUES), let(tirx.ceildiv(length, op.values))
    chunk_steps = _CHUNK_VALUES // op.values

    with loop(lines, parallel) as line, loop(runs) as run:
        start, first_step = let(line * line_stride + run * run_stride), let((line * runs + run) * steps)

        def store(step: Expr, count: int, values: Expr) -> None:
            for plane, encoded in enumerate(op.encode(values, count, length - step * op.values)):
                words[(first_step + step) * op.planes + plane, count] = encoded

        with loop(chunks) as chunk:
            values = elements[start + chunk * _CHUNK_VALUES, _CHUNK_VALUES]
            store(chunk * chunk_steps, chunk_steps, values)
        with loop(steps - chunks * chunk_steps) as extra:
            step = let(chunks * chunk_steps + extra)
            store(step, 1, read_within(elements, start + step * op.values, op.values, lines * line_stride))


def pack(
    op: Arithmetic,
    vectors: int,
    parallel: bool,
    *,
    source: Pointer,
    target: Pointer,
    offsets: Pointer,
    groups: Size,
    group_stride: Size,
    taps: Size,
    length: Size,
    row_stride: Size,
    columns: Size,
) -> None:
    """Lay weights out as [group][panel][step][plane][column], and their offsets as [group][panel][column].

    A panel is `vectors` wide. Its columns past the matrix's last hold arbitrary values, whose results are
    never stored.
    """
    weights, words, column_offsets = view(source, op.element), view(target, op.word), view(offsets, op.word)
    lanes, width = op.cpu.lanes, vectors * op.cpu.lanes
    panels, tap_steps = let(tirx.ceildiv(columns, width)), let(tirx.ceildiv(length, op.values))
    size = let(groups * taps * length * columns)

    with loop(groups * panels * vectors, parallel) as strip:
        panel, column = let(strip // vectors), let(strip % vectors * lanes)
        start = let(panel // panels * group_stride + panel % panels * width + column)
        offset, planes = local(op.vector), local(op.vector, op.planes)
        offset[0] = op.constant(0)
        with loop(taps) as tap, loop(tap_steps) as step:
            for plane in range(op.planes):
                planes[plane] = op.constant(0)
            with loop(tirx.min(length - step * op.values, op.values)) as position:
                at = let(start + (tap * length + step * op.values + position) * row_stride)
                row = read_within(weights, at, lanes, size)
                offset[0] += op.offset(row)
                for plane, word in enumerate(
                    op.add_weight([planes[p] for p in range(op.planes)], row, position)
                ):
                    planes[plane] = word
            first_plane = ((panel * taps + tap) * tap_steps + step) * op.planes
            for plane in range(op.planes):
                words[(first_plane + plane) * width + column, lanes] = planes[plane]
        column_offsets[strip * lanes, lanes] = offset[0]
