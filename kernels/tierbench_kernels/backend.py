"""The one protocol that every backend implements.

A backend owns its tensors. Only `upload` and `download` cross between host and device; a step reads and
writes the backend's own tensors, so steps chain without transfers.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

from tierbench_kernels.precision import Array
from tierbench_kernels.problem import (
    THRESHOLD_LEVELS,
    ElementwiseProblem,
    Operand,
    PoolProblem,
    Problem,
    Product,
    Shape,
)
from tierbench_kernels.problem.passes import OPTIONAL_NORMS

Tensor: TypeAlias = Any  # opaque: only the backend that made it may look inside
Call: TypeAlias = Callable[[], object]
_Packed = TypeVar("_Packed")

# In the PACKED layout, binary or ternary values take one or two bits each. They are in row-major order, so a
# reshape is free.
PACKED = "packed"
PACKED_CHANNELS = 32  # the last axis of a packed tensor must be a multiple of this

# The name of the algorithm that multiplies fp32 operands at 10 bits of mantissa. It is never the default. It
# has its own tolerance and its own compute roof of the same name, and its results never count as fp32's.
TF32 = "tf32"
# The name of the algorithm that also keeps its running sums in fp16, as libraries do on Arm. It has its own
# tolerance.
FP16_SUMS = "fp16-sums"

ProbeKind: TypeAlias = Literal["compute", "bandwidth", "transfer", "launch"]


class UnavailableError(RuntimeError):
    """The backend cannot run on this machine. The message says why, and what would fix it."""


@dataclass(frozen=True)
class Options:
    threads: int = 1
    cpus: tuple[int, ...] | None = None  # the CPU to pin each thread to
    selector: str | None = None  # what follows the colon in `native:avx2` or `cuda:1`
    tune_trials: int = 0  # schedules to try for each problem, on a backend whose capabilities say `tunable`


@dataclass(frozen=True)
class Format:
    """How a tensor is stored. `plain` is row-major as in a host array; other layouts are a backend's own."""

    element: str
    layout: str = "plain"


@dataclass(frozen=True)
class Capabilities:
    """What a backend can run, as plain data, so that a plan can be made where the backend is absent."""

    precisions: Mapping[str, tuple[str, ...]]  # by problem kind
    # A subset of scale, bias, residual, clip, quantize and thresholds, and of fp16 and bf16, the 16-bit types
    # that an epilogue can store. A network in either of those runs only on a backend that lists it.
    # It may also list ACTIVATIONS, table, and dynamic, for products that quantize their own input.
    fusions: tuple[str, ...] = ()
    # Each precision's alternative algorithms. Each is measured as its own case; the first is the default.
    algorithms: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    tunable: bool = False
    # If set, a wrong output is a fault; otherwise it is only reported as `inexact`.
    always_exact: bool = False
    operations: tuple[str, ...] = ()  # the elementwise operations and OPTIONAL_NORMS that it supports
    packs: bool = False  # it offers the PACKED layout wherever `reads_packed` and `writes_packed` say

    def reads_packed(self, problem: Problem) -> bool:
        """Whether the problem's first input can be PACKED.

        A pool's output is packed exactly when its input is.
        """
        if isinstance(problem, PoolProblem):
            supported = problem.operation == "max" and problem.epilogue is None
        else:
            supported = problem.weights is not None and getattr(problem, "groups", 1) == 1
        return self.packs and supported and _packable(problem.inputs[0])

    def writes_packed(self, problem: Problem) -> bool:
        if isinstance(problem, PoolProblem):
            return self.reads_packed(problem)
        has_thresholds = problem.epilogue is not None and problem.epilogue.thresholds
        return (
            self.packs and has_thresholds and getattr(problem, "groups", 1) == 1 and _packable(problem.output)
        )

    def lacks(self, problem: Problem) -> str | None:
        """Returns the reason why the backend cannot run the problem, or None if it can."""
        if problem.precision not in self.precisions.get(problem.kind, ()):
            return f"no {problem.precision} {problem.kind} kernel"
        if isinstance(problem, ElementwiseProblem) and problem.operation not in self.operations:
            return f"no {problem.operation} kernel"
        if (norm := getattr(problem, "operation", None)) in OPTIONAL_NORMS and norm not in self.operations:
            return f"no {norm} kernel"
        if problem.epilogue and not (self.fusions and problem.epilogue.features <= set(self.fusions)):
            missing = sorted(problem.epilogue.features - set(self.fusions))
            return f"cannot fuse {', '.join(missing) or 'an epilogue'}"
        if isinstance(problem, Product) and problem.quantizes_input and "dynamic" not in self.fusions:
            return "cannot quantize its input"
        limit = problem.types.max_depth
        if limit is not None and problem.depth > limit:
            return f"a sum of {problem.depth} {problem.precision} products may overflow int32; {limit} fit"
        return None


def _packable(operand: Operand) -> bool:
    return operand.element.name in THRESHOLD_LEVELS and operand.shape[-1] % PACKED_CHANNELS == 0


@dataclass(frozen=True, eq=False)
class Constants:
    """The values behind a problem's weights and epilogue, already of the right types and shapes.

    Steps prepared from one Constants share packed weights; steps from two never share memory, which is
    what lets a benchmark rotate through cold copies.
    """

    weights: Array | None = None
    scale: Array | None = None
    bias: Array | None = None
    thresholds: Array | None = None  # int32, (levels, channels)
    # Each elementwise input's quantization as (scale, zero point): real = (value - zero) x scale.
    # AttentionProblem says what they are in int8 attention.
    grids: tuple[tuple[float, int], ...] = ()
    # float64, (2, channels): the scale and bias before rounding. With them a backend may round an int8 output
    # as exact arithmetic would, where fp32 leaves it too near a tie to tell.
    exact: Array | None = None
    slopes: Array | None = None  # of a prelu, for each channel
    rescale: tuple[float, float] = (1.0, 0.0)  # the gain and the offset of an activation's result
    table: Array | None = None  # int8, (256,): what replaces each output from -128 to 127
    weight_zeros: Array | None = None  # fp32, each channel's zero point, for a GEMM that quantizes its input
    _packed: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def packed(self, key: Hashable, pack: Callable[[], _Packed]) -> _Packed:
        """Returns the cached value for `key`, calling `pack` to make it on the first request."""
        if key not in self._packed:
            self._packed[key] = pack()
        packed: _Packed = self._packed[key]
        return packed


@dataclass(frozen=True)
class Step:
    """A prepared problem. `bind(inputs, output)` returns a call that computes it, perhaps asynchronously."""

    bind: Callable[[Sequence[Tensor], Tensor], Call]
    inputs: tuple[Format, ...]
    output: Format
    variant: str  # instruction set and algorithm, such as "avx512 winograd-4x4"
    executed_ops: int  # fewer than the problem's where it skips padding, or uses Winograd's algorithm
    weight_bytes: int  # the size in the backend's own storage format
    activation_bytes: int  # the stored size of the output and of the inputs that it must read
    compile_seconds: float = 0.0  # the time that `prepare` spent compiling or loading compiled code
    tune_seconds: float = 0.0  # the time that `prepare` spent searching for a schedule


@dataclass(frozen=True)
class Probe:
    """A call that measures one roof. Where several probes share a name, the fastest sets the roof.

    kind       name                                   work                   timed by
    compute    a precision, or TF32                   operations             `Backend.time`
    bandwidth  a memory level, such as L2 or DRAM     bytes moved            `Backend.time`
    transfer   such as "pinned to device"             bytes copied           `Backend.time_on_host`
    launch     such as "queued" or "round trip"       empty kernels started  `Backend.time_on_host`
    """

    kind: ProbeKind
    name: str
    call: Call
    work: int
    variant: str
    capacity_bytes: int | None = None  # the size of the cache level, summed over the backend's threads
    # Faster hardware units for this precision that the probe cannot use. If there are any, a higher rate
    # measured in a library becomes the roof.
    unreached: tuple[str, ...] = ()
    # Narrower precisions that the same instruction multiplies at the same rate. It sets their roofs too.
    narrower: tuple[str, ...] = ()


@dataclass(frozen=True)
class Accelerator:
    """A device other than the CPU. Its speed does not depend on the thread count or on CPU pinning."""

    name: str
    memory_bytes: int
    free_bytes: int  # when the backend opened
    cache_bytes: int  # the size of its last-level cache; a network that fits in it runs warm
    shares_host_memory: bool = False
    # Either of these identifies the device's sensors, however the devices are numbered.
    uuid: str | None = None  # 32 hexadecimal digits, with or without dashes and a prefix such as "GPU-"
    pci_address: str | None = None  # such as "0000:65:00.0"
    on_rails: bool = False  # whether the board's power-rail monitors measure this device


@dataclass(frozen=True)
class Activity:
    """An engine's cycle counters since the backend opened. Its other cycles go to loads and setup."""

    busy_cycles: int  # cycles spent multiplying
    stalled_cycles: int  # cycles of a job spent waiting for a stream
    clock_hertz: float


class Backend(ABC):
    """Subclasses give `name`, `capabilities` and the abstract methods; the rest have defaults for a CPU."""

    name: str
    capabilities: Capabilities
    # Backends on one device share its roofs. An accelerator is named by its probing backend's spec.
    device: str = "cpu"
    accelerator: Accelerator | None = None
    isa: str | None = None  # the instruction set, where the backend chooses one
    # A simulator's `time` is deterministic, and leaves out whatever a call does on the host.
    basis: Literal["measured", "simulated"] = "measured"
    # What a simulation assumes, such as "200 MHz, DRAM at 3.2 GB/s and 250 ns".
    assumptions: str | None = None

    def __init__(self, options: Options) -> None:
        self.options = options

    def prepare(
        self,
        problem: Problem,
        constants: Constants,
        *,
        inputs: Sequence[Format] | None = None,
        output: Format | None = None,
        algorithm: str | None = None,
    ) -> Step:
        """Compile the problem and pack its weights. Formats left as None are the backend's choice."""
        reason = self.capabilities.lacks(problem)
        if reason is not None:
            raise NotImplementedError(f"{self.name}: {reason}")
        algorithms = self.capabilities.algorithms.get(problem.precision, ())
        if algorithm is not None and algorithm not in algorithms:
            raise NotImplementedError(f"{self.name}: no {problem.precision} algorithm {algorithm!r}")
        wanted = None if inputs is None else tuple(inputs)
        step = self._prepare(
            Request(problem, constants, wanted, output, algorithm or next(iter(algorithms), None))
        )
        if wanted not in (None, step.inputs) or output not in (None, step.output):
            raise NotImplementedError(
                f"{self.name}: this {problem.kind} takes {step.inputs} and gives {step.output}"
            )
        return step

    @abstractmethod
    def _prepare(self, request: "Request") -> Step:
        """Build a step for a request within the capabilities, or raise NotImplementedError."""

    @abstractmethod
    def upload(self, values: Array, format: Format) -> Tensor:
        """Return a tensor with these values. It may share their memory."""

    @abstractmethod
    def allocate(self, shape: Shape, format: Format, host: Array | None = None) -> Tensor:
        """Return an uninitialised tensor. It may use `host` as its memory, to spare `download` a copy."""

    @abstractmethod
    def download(self, tensor: Tensor, out: Array) -> None:
        """Wait for the tensor, and put its values in a contiguous host array."""

    def view(self, tensor: Tensor, shape: Shape, format: Format) -> Tensor:
        """Return a view of the start of a tensor's memory, in a shape and format that need no more bytes.

        Networks use views to reshape for free and reuse buffers. Without them, a reshape is a transfer.
        """
        raise NotImplementedError(f"{self.name}: tensors cannot share memory")

    def allocate_pinned(self, nbytes: int) -> Array:
        """Return pinned host memory for `bind_copy`, which the device can read and write directly."""
        raise NotImplementedError(f"{self.name}: there is no pinned memory")

    def bind_copy(self, source: Tensor | Array, target: Tensor | Array) -> Call:
        """Return a call that copies between a plain tensor and an array in pinned memory, either way.

        Like a step's call, it allocates nothing, runs in order with other calls, and may be asynchronous.
        """
        raise NotImplementedError(f"{self.name}: there is no pinned memory")

    def record(self, calls: Sequence[Call]) -> Call | None:
        """Return one call that replays these calls, or None if that is no cheaper. Recording runs nothing."""
        return None

    def release(self) -> None:  # noqa: B027 - most backends keep nothing
        """Give back the memory that a pool or a cache still holds for dropped tensors and steps."""

    def wait(self) -> None:  # noqa: B027 - a synchronous backend has nothing to wait for
        """Return once all started calls have finished. It raises if a fault has left the device unusable."""

    def time(self, calls: Sequence[Call]) -> float:
        """Return the seconds that these calls take in sequence, by the backend's own clock.

        Each call must run exactly once, or cold weights would become warm. The calls may only start this
        backend's steps or probes: they must not allocate, transfer, wait or compute on the host.
        """
        return self.time_on_host(calls)

    def time_on_host(self, calls: Sequence[Call]) -> float:
        """Return the seconds that calls of any kind take in sequence, by the host's clock."""
        self.wait()
        start = time.perf_counter()
        for call in calls:
            call()
        self.wait()
        return time.perf_counter() - start

    def build(self) -> None:  # noqa: B027 - most backends have nothing to build
        """Build a simulator, which may take minutes.

        Opening must not do this, because listing the backends opens every one.
        """

    def simulating_seconds(self, problem: Problem) -> float:
        """Estimate how long the host takes to simulate one call, without simulating it."""
        return 0.0

    def activity(self) -> Activity | None:
        """Return the device's cycle counters, if it has any. Reading them takes no device time."""
        return None

    def evictor(self) -> Call | None:
        """Return a call that empties an accelerator's caches, or None to have the CPU's emptied instead."""
        return None

    def probes(self) -> list[Probe]:
        """Return the probes of the device's roofs.

        A library has none, and is bounded by its device's roofs.
        """
        return []

    def versions(self) -> dict[str, str]:
        """Return the versions of the libraries and compilers that do the work."""
        return {}


@dataclass(frozen=True)
class Request:
    """The validated arguments of `Backend.prepare`, as `_prepare` receives them."""

    problem: Problem
    constants: Constants
    inputs: tuple[Format, ...] | None
    output: Format | None
    algorithm: str | None
