"""Describes and classifies kernel calls for the cost model, and lists the calls of our executor.

The kernels of a class share their prices, such as the seconds for a MAC. A family is a group of similar
classes. A path is a backend's name for the code that runs a kernel, such as `winograd`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tierbench.graph import Layer, Work, original_names
from tierbench.plan import Launch, Program
from tierbench.plan.steps import reached_pixels
from tierbench.results.costs import Rules
from tierbench.roofline.bound import suits_winograd, winograd_patches
from tierbench.roofline.costs.decisions import Facts, decide, shape_facts
from tierbench_kernels.problem import (
    AttentionProblem,
    ConcatProblem,
    ConversionProblem,
    ConvProblem,
    CopyProblem,
    ElementwiseProblem,
    GatherProblem,
    GemmProblem,
    NormProblem,
    Operand,
    PoolProblem,
    Problem,
    Product,
    ReduceProblem,
    ResizeProblem,
    Shape,
    TransposedConvProblem,
    TransposeProblem,
    WindowProblem,
)

FIRST_CONVOLUTION = "first convolution"
DELEGATED_CLASS = "in ONNX Runtime"
WINOGRAD_CONVOLUTION = "3x3 convolution"
QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_MAX_IMAGE_CHANNELS = 7  # a network's first convolution has too few channels to fill a vector
_OPERATORS_BY_CLASS = {
    "arithmetic": "Add Sub Mul Div Sum Mean Max Min PRelu Where And Or Xor Equal Greater Less "
    "GreaterOrEqual LessOrEqual RotaryEmbedding rotary",
    "activation": "Relu Clip LeakyRelu HardSigmoid HardSwish ThresholdedRelu Abs Neg Not Sign Floor Ceil "
    "Round Sqrt Reciprocal Identity IsNaN IsInf",
    "transcendental": "Sigmoid Tanh Erf Exp Log Pow Gelu Swish Elu Selu Celu Mish Softplus Softsign Sin Cos",
    "scaling": "BatchNormalization",
    "softmax": "Softmax LogSoftmax log-softmax",
    "norm": "LayerNormalization SkipLayerNormalization EmbedLayerNormalization RMSNormalization "
    "InstanceNormalization GroupNormalization LpNormalization MeanVarianceNormalization "
    "SimplifiedLayerNormalization SkipSimplifiedLayerNormalization layer-norm rms-norm",
    "LRN": "LRN",
    "reduction": "ReduceMean ReduceSum ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare ArgMax ArgMin",
    "concat": "Concat",
    "transpose": "Transpose DepthToSpace SpaceToDepth",
    "copy": "Gather GatherBlockQuantized Slice Split Pad Expand Tile copy",
    "resize": "Resize Upsample",
}
_CLASS_OF = {
    operator.lower(): name for name, listed in _OPERATORS_BY_CLASS.items() for operator in listed.split()
}
_SOLE_PASSES = (ConcatProblem, TransposeProblem)  # each is the only pass of its class
_FAMILIES = {
    "product": (
        *(FIRST_CONVOLUTION, WINOGRAD_CONVOLUTION, "1x1 convolution", "convolution", "grouped convolution"),
        *("transposed convolution", "GEMM", "batched GEMM", "batched GEMV", "attention"),
    ),
    "depthwise": ("depthwise convolution",),
    "GEMV": ("GEMV",),
    "recurrent": ("recurrent",),
    "pool": ("max pool", "average pool", "global pool", "reduction"),
    "elementwise": ("arithmetic", "activation", "scaling", "conversion", "quantization"),
    "function": ("transcendental", "softmax", "norm"),
    "movement": ("concat", "transpose", "copy", "resize", "layout"),
    "view": ("view",),
}
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names}


def layer_class(layer: Layer) -> str:
    if layer.kind in ("view", "conversion", "recurrent", "attention"):
        return layer.kind
    if layer.operator == "ConvTranspose":
        return "transposed convolution"
    by_shape = (
        layer.work and not layer.operator.startswith("Reduce") and _class_by_shape(layer.work[0].problem)
    )
    return by_shape or _CLASS_OF.get(layer.operator.lower(), layer.operator)


def _problem_class(problem: Problem) -> str:
    if isinstance(problem, ElementwiseProblem | NormProblem):
        return _CLASS_OF.get(problem.operation, problem.operation)
    if isinstance(problem, ReduceProblem):
        return "reduction"
    if isinstance(problem, TransposedConvProblem):
        return "transposed convolution"
    return _class_by_shape(problem) or _CLASS_OF.get(problem.kind, problem.kind)


def _class_by_shape(problem: Problem) -> str | None:
    """Returns the class of a product or a pool, or None for any other problem."""
    if isinstance(problem, GemmProblem):
        name = "GEMV" if problem.m == 1 else "GEMM"
        return name if problem.constant else f"batched {name}"
    if isinstance(problem, PoolProblem):
        return "global pool" if problem.out_size == (1, 1) else f"{problem.operation} pool"
    if not isinstance(problem, ConvProblem):
        return None
    if problem.groups > 1:
        return "depthwise convolution" if problem.groups == problem.channels else "grouped convolution"
    if problem.channels <= _MAX_IMAGE_CHANNELS:
        return FIRST_CONVOLUTION
    if problem.kernel == (1, 1):
        return "1x1 convolution"
    return WINOGRAD_CONVOLUTION if suits_winograd(problem) else "convolution"


class ClassKey(NamedTuple):
    family: str
    precision: str
    name: str | None = None  # None for the family as a whole; empty for all of its classes on one path
    path: str = ""

    @property
    def hierarchy(self) -> tuple["ClassKey", "ClassKey", "ClassKey"]:
        """Three keys, from general to specific: its family, its family on its path, and itself."""
        return self._replace(name=None, path=""), self._replace(name=""), self


@dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    kind: str
    cost_class: str
    precision: str
    path: str = ""
    layers: tuple[str, ...] = ()
    work: tuple[Work, ...] = ()
    inputs: int  # counts of elements, not bytes
    outputs: int
    read_bytes: int
    written_bytes: int
    weight_bytes: int = 0
    matrices: tuple[str, ...] = ()  # the names of its weights, which other kernels may share
    span: int = 0  # the length of the contiguous runs of values that it handles; 0 if there is one run
    epilogue: frozenset[str] = frozenset()  # such as residual, function or quantize
    winograd: int = 0  # the side of a Winograd output patch; 0 for direct convolution
    views: int = 0  # how many reshapes a library may add around it

    @property
    def key(self) -> ClassKey:
        family = _FAMILY_OF.get(self.cost_class, self.cost_class)  # LRN or TopK is a family by itself
        return ClassKey(family, self.precision, self.cost_class, self.path)

    @cached_property
    def macs(self) -> int:
        return sum(work.problem.macs * work.calls for work in self.work)


def copy_kernel(name: str, values: int, size_bytes: int, transfer: bool, path: str = "") -> Kernel:
    """Returns a copy that a runtime adds: a change of layout, or a `transfer` between device and host."""
    return Kernel(
        name=name,
        kind="transfer" if transfer else "conversion",
        cost_class="transfer" if transfer else "layout",
        precision="fp32",
        path=path,
        inputs=values,
        outputs=values,
        read_bytes=size_bytes,
        written_bytes=size_bytes,
    )


def quantizing_kernel(name: str, values: int, path: str) -> Kernel:
    """Returns a conversion between floats and 8-bit codes that a library adds."""
    sizes = (4 * values, values) if path == QUANTIZE else (values, 4 * values)
    return Kernel(
        name=name,
        kind="conversion",
        cost_class="quantization",
        precision="fp32",
        path=path,
        inputs=values,
        outputs=values,
        read_bytes=sizes[0],
        written_bytes=sizes[1],
    )


def transposed_span(shape: Shape, order: Sequence[int]) -> int:
    """Returns how many values stay contiguous in a transpose: the size of the unmoved trailing axes."""
    moved = [axis for axis in order if shape[axis] > 1]
    span = 1
    for axis, kept in zip(reversed(moved), sorted(moved, reverse=True), strict=True):
        if axis != kept:
            break
        span *= shape[axis]
    return span


def broadcast_span(shape: Shape, operands: Sequence[Shape]) -> int:
    """Returns the length of a broadcast's inner loop, over which each operand is contiguous or constant."""
    aligned = [(1,) * (len(shape) - len(operand)) + operand for operand in operands]
    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    span = 1
    for axis in axes:
        if any((each[axis] > 1) != (each[axes[0]] > 1) for each in aligned):
            break
        span *= shape[axis]
    return span


def timed_launches(program: Program) -> list[Launch]:
    return [launch for launch in program.launches if not launch.loading]


def path_facts(problem: Problem) -> tuple[str, Facts]:
    """Returns the name of the decision tree that chooses a product's path, and the facts that it needs."""
    facts = shape_facts(problem)
    if isinstance(problem, ConvProblem) and suits_winograd(problem):
        facts["patches"] = winograd_patches(problem, 4)
    if isinstance(problem, Product):  # first, since a tie between facts goes to the earlier
        facts = {"quantizes its input": int(problem.quantizes_input), **facts}
    return f"{problem.precision} {_problem_class(problem)}", facts


def executor_kernels(program: Program, rules: Rules, seen_paths: Mapping[str, str]) -> Iterator[Kernel]:
    """Yields the kernels of a plan's launches.

    The rules predict the path of any product not in `seen_paths`.
    """
    on_host: dict[str, set[bool]] = {}  # by tensor, where it has a copy: True is the host, False the device
    for launch in timed_launches(program):
        runs_on_host = launch.fallback is not None
        for stored, operand in zip(launch.inputs, launch.problem.inputs, strict=True):
            places = on_host.setdefault(stored.name, {runs_on_host})
            if rules.transfers and runs_on_host not in places:
                places.add(runs_on_host)
                yield copy_kernel(
                    f"{stored.name}:transfer", operand.size, _stored_bytes(operand), transfer=True
                )
        on_host[launch.output.name] = {runs_on_host}
        yield _kernel(launch, program, rules, _path(launch.problem, rules, seen_paths.get(launch.name)))


def delegated_kernels(program: Program) -> Iterator[Kernel]:
    """Yields the steps that ONNX Runtime runs for the executor. No calibration has prices for them."""
    for step in program.delegated:
        read, written = ([each.value for each in side] for side in (step.inputs, step.outputs))
        yield Kernel(
            name=step.lead.name,
            kind=step.lead.kind,
            cost_class=DELEGATED_CLASS,
            precision="fp32" if program.graph.retyped else step.lead.precision,
            path="",
            layers=step.originals,
            work=tuple(work for layer in step.layers if layer.macs for work in layer.work),
            inputs=sum(value.size for value in read),
            outputs=sum(value.size for value in written),
            read_bytes=sum(value.dense_bytes for value in read),
            written_bytes=sum(value.dense_bytes for value in written),
        )


def _path(problem: Problem, rules: Rules, seen_path: str | None) -> str:
    if isinstance(problem, AttentionProblem):
        return "attention"
    if not problem.depth:  # other kernels than products have code for each operation and type
        return (
            f"{_operation(problem)} {problem.inputs[0].element.name} to {problem.output.element.name}".strip()
        )
    name, facts = path_facts(problem)
    return seen_path or (decide(rules.paths[name], facts) if name in rules.paths else "")


def _operation(problem: Problem) -> str:
    """Returns what tells a pass from the others of its class."""
    if isinstance(problem, NormProblem):
        return "" if problem.operation in ("softmax", "lrn") else problem.operation
    if isinstance(problem, ElementwiseProblem | ReduceProblem):
        return problem.operation
    if isinstance(problem, ResizeProblem):
        return problem.mode
    return problem.kind if problem.kind in _CLASS_OF and not isinstance(problem, _SOLE_PASSES) else ""


def _stored_bytes(operand: Operand, packed: bool = False) -> int:
    return operand.dense_bytes if packed else operand.size * operand.element.dtype.itemsize


def _kernel(launch: Launch, program: Program, rules: Rules, path: str) -> Kernel:
    problem = launch.problem
    first, *others = problem.inputs
    reads_packed, writes_packed = (each.name in program.packed for each in (launch.inputs[0], launch.output))
    read_share = 1.0
    if isinstance(problem, WindowProblem):
        read_share = reached_pixels(problem) / (problem.height * problem.width)
    elif isinstance(problem, CopyProblem | GatherProblem):
        read_share = min(problem.output.size / first.size, 1.0)
    can_use_winograd = isinstance(problem, ConvProblem) and suits_winograd(problem)
    winograd = rules.winograd.get(path, 0) if can_use_winograd else 0
    parts = set(problem.epilogue.features if problem.epilogue else ()) - {"scale", "bias", "clip"}
    parts |= {"dynamic"} if isinstance(problem, Product) and problem.quantizes_input else set()
    parts |= {"ties"} if _settles_ties(problem) and not program.graph.retyped else set()
    weight_bytes = read_weight_bytes(problem)
    marks = ["packed"] * reads_packed + ["fallback"] * bool(launch.fallback)
    changes_layout = isinstance(problem, TransposeProblem) and not launch.layers
    return Kernel(
        name=launch.name,
        kind=launch.kind,
        cost_class="layout" if changes_layout else _problem_class(problem),
        precision=problem.precision if problem.macs else "fp32",
        path=", ".join([path, *marks]),
        layers=original_names(launch.layers),
        work=(Work(problem),),
        inputs=int(first.size * read_share),
        outputs=problem.output.size,
        read_bytes=int(_stored_bytes(first, reads_packed) * read_share) + sum(map(_stored_bytes, others)),
        written_bytes=_stored_bytes(problem.output, writes_packed),
        weight_bytes=weight_bytes * (winograd + 2) ** 2 // 9 if winograd else weight_bytes,
        matrices=tuple(each.name for layer in launch.layers[:1] for each in layer.matrices if problem.macs),
        span=_span(problem),
        epilogue=frozenset(parts | ({"packing"} if writes_packed else set())),
        winograd=winograd,
    )


def _settles_ties(problem: Problem) -> bool:
    """Whether the epilogue looks for results near a tie, to round them as a quantized model's own scales do.

    A retyped network has no such scales, and so skips that work.
    """
    epilogue = problem.epilogue
    is_dynamic = isinstance(problem, Product) and problem.quantizes_input
    return bool(epilogue and epilogue.output == "int8" and not (epilogue.activation or is_dynamic))


def read_weight_bytes(problem: Problem) -> int:
    """Returns the bytes of weights that one call reads. A gather reads only some rows of its table."""
    if isinstance(problem, GatherProblem) and problem.weights:
        return min(problem.weight_bytes, problem.weights.element.dense_bytes(problem.output.size))
    return problem.weight_bytes


def _span(problem: Problem) -> int:
    if isinstance(problem, TransposeProblem):
        return transposed_span(problem.shape, problem.order)
    if isinstance(problem, ElementwiseProblem):
        return broadcast_span(problem.shape, problem.input_shapes)
    if isinstance(problem, ConcatProblem):
        return sum(problem.widths) // len(problem.widths)
    if isinstance(problem, ConversionProblem) or not problem.output.shape:
        return 0
    return problem.output.shape[-1]
