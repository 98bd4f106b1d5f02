"""The layout of packed weights. It depends only on their shape, so it serves every M and image size."""

from dataclasses import dataclass

from tierbench_kernels.problem import ConvProblem

# A tile one vector wide is this much slower, as it loads an input for every multiplication.
_NARROW_SLOWDOWN = 1.4
_MAX_FOLDED_STEP_RATIO = (
    0.9  # folding copies each input several times, so it must cut the steps to this fraction
)


@dataclass(frozen=True)
class Kernel:
    """Describes one micro-kernel of methods.pxi on one instruction set.

    A step is one pass of its inner loop.
    """

    functions: object
    name: str
    lanewise: bool  # each column has an input of its own, as in a depthwise convolution
    depth: int  # products that one step adds to a sum
    input_bytes: int  # the input that one step reads
    vectors: int  # the width of a full tile, in vectors
    vector_columns: int
    vector_bytes: int  # the weights that one step reads for each vector
    burst_steps: int  # the most steps that a register can accumulate; 0 for no limit

    def steps(self, values: int) -> int:
        return -(-values // self.depth)


@dataclass(frozen=True)
class Layout:
    """Packed weights. Each group has `panels` panels, each a header of column offsets and then its steps.

    The sum is split into segments, each padded to whole steps. A segment is one tap, or if `folded` one row
    of the kernel. Each GEMM of a batch counts as a group. Strides are in bytes of the host array.
    """

    groups: int
    columns: int  # the output columns of one group
    folded: bool
    segments: int
    segment_values: int
    source_bytes: int
    group_stride: int
    row_stride: int
    vectors: int
    panels: int
    panel_columns: int
    header_bytes: int
    step_bytes: int
    panel_bytes: int

    @property
    def packed_bytes(self) -> int:
        return self.groups * self.panels * self.panel_bytes


def lay_out(conv: ConvProblem, matrices: int, kernel: Kernel) -> Layout:
    """Returns the weight layout for a convolution, or for `matrices` GEMMs that each have its shape."""
    value_bytes = conv.weights.element.dtype.itemsize
    matrix_bytes = conv.weights.size * value_bytes
    groups = 1 if kernel.lanewise else conv.groups
    columns = conv.filters // groups
    (height, width), channels = conv.kernel, conv.channels // conv.groups
    folded = kernel.steps(width * channels) <= _MAX_FOLDED_STEP_RATIO * width * kernel.steps(channels)
    segments, values = (height, width * channels) if folded else (height * width, channels)

    needed = -(-columns // kernel.vector_columns)
    rounded_up = -(-needed // kernel.vectors) * kernel.vectors
    vectors = kernel.vectors if rounded_up <= _NARROW_SLOWDOWN * needed else 1
    panel_columns, step_bytes = vectors * kernel.vector_columns, vectors * kernel.vector_bytes
    header_bytes = 0 if conv.precision == "fp32" else 4 * panel_columns
    return Layout(
        groups=matrices * groups,
        columns=columns,
        folded=folded,
        segments=segments,
        segment_values=values,
        source_bytes=matrices * matrix_bytes,
        group_stride=matrix_bytes if matrices > 1 else columns * value_bytes,
        row_stride=conv.filters * value_bytes,
        vectors=vectors,
        panels=-(-columns // panel_columns),
        panel_columns=panel_columns,
        header_bytes=header_bytes,
        step_bytes=step_bytes,
        panel_bytes=header_bytes + segments * kernel.steps(values) * step_bytes,
    )
