"""The messages between the measuring process and its workers."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from tierbench.errors import Message
from tierbench.results.schema import short_digest
from tierbench.runtimes import SessionFacts
from tierbench_kernels.backend import Accelerator, Capabilities, ProbeKind
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Problem

if TYPE_CHECKING:  # a worker that times only kernels need not import these
    from tierbench.models.datasets import Dataset, Part
    from tierbench.models.spec import ModelSpec
    from tierbench.runtimes.reference import Expected

NO_CANARY = 1.0  # a constant canary time, for devices whose speed does not depend on the CPU's load


@dataclass(frozen=True)
class Target:
    """One worker process: a backend spec such as `native:avx2`, on these threads and CPUs."""

    spec: str
    threads: int = 1
    cpus: tuple[int, ...] | None = None


@dataclass(frozen=True)
class KernelJob:
    problem: Problem
    algorithm: str | None = None
    cache: Literal["warm", "cold"] = "warm"


@dataclass(frozen=True)
class ProbeJob:
    """The fields of a backend's `Probe`, without the callable, so that it can be sent between processes."""

    kind: ProbeKind
    name: str
    work: int
    variant: str
    capacity_bytes: int | None = None
    unreached: tuple[str, ...] = ()  # the device's units that it does not use, such as tensor cores
    # Narrower precisions that share this roof; not in the repr, which `Task.name` hashes.
    narrower: tuple[str, ...] = field(default=(), repr=False)

    @property
    def is_link(self) -> bool:
        """Whether it probes the link between host and device, which does not bound a kernel."""
        return self.kind in ("transfer", "launch")

    def roofs(self, precisions: Collection[str]) -> list[str]:
        """Returns the names of the roofs that it measures. Compute roofs are limited to `precisions`."""
        return [name for name in (self.name, *self.narrower) if self.kind != "compute" or name in precisions]


@dataclass(frozen=True)
class NetworkJob:
    spec: "ModelSpec"
    ops: int  # these three sizes are per stream, and set the time limit and the memory estimate
    weight_bytes: int
    activation_bytes: int
    provider: str | None = None
    streams: int = 1
    profiled: bool = False  # whether its steps are timed too
    has_reference: bool = True  # false where our executor has a retyped model that no library would match
    half_floats: str | None = None  # the 16-bit type in which our executor stores its tensors
    brief: bool = False  # skips the system latency and sustained run, and profiles only some visits
    settle_seconds: float = 0.0  # the time limit for extra warm-up runs at the start of each visit
    compile_seconds: float = 0.0  # added to the time limits, for a library that tunes or builds an engine
    identity: str = ""  # a key that is stable across runs, unlike `spec`, which may hold a temporary path

    @property
    def checks_steps(self) -> bool:
        """Whether each step is checked on its own inputs, as the outputs could hide a small fault."""
        return not self.has_reference or self.half_floats is not None


@dataclass(frozen=True)
class ClockJob:
    """A reading of the clock under one precision's compute probe, or under scalar code."""

    precision: str | None
    cores: int  # one thread runs on each


@dataclass(frozen=True)
class WorkingSetJob:
    """One point of a curve of memory bandwidth or latency."""

    kind: Literal["bandwidth", "latency"]
    thread_bytes: int
    is_main_memory: bool  # whether it is the curve's last point
    # It may differ in a resumed run, so it is not in the repr, which `Task.name` hashes.
    huge_pages: bool | None = field(default=None, repr=False)


ProcessorJob: TypeAlias = ClockJob | WorkingSetJob
Job: TypeAlias = KernelJob | NetworkJob | ProbeJob | ProcessorJob


@dataclass(frozen=True)
class DataSpec:
    """Describes a data set, so that a worker can load it."""

    data: str
    labels: str | None = None
    preprocessing: str | None = None
    limit: int | None = None
    model: str | None = None  # the model's file, whose folder may hold a preprocessing config
    part: "Part | None" = None

    def load(self) -> "Dataset":
        from tierbench.models.datasets import load_dataset

        return load_dataset(**vars(self))


class TestVectors(NamedTuple):
    """The inputs that a network is timed on, and the expected outputs."""

    inputs: list[Array]
    expected: "tuple[Expected, ...] | None"
    others: list[Array]  # different inputs, run first to expose stale outputs


class Task(NamedTuple):
    """A job, and the worker that runs it."""

    target: Target
    job: Job

    @property
    def name(self) -> str:
        """Its key in the log. It is the same in every process, and holds no path."""
        return _name_of(self)


@lru_cache(maxsize=2**16)
def _name_of(task: Task) -> str:
    return short_digest(ascii((task.target, task.job.identity) if isinstance(task.job, NetworkJob) else task))


@dataclass(frozen=True)
class BackendFacts:
    name: str
    device: str
    isa: str | None
    basis: Literal["measured", "simulated"]
    capabilities: Capabilities
    versions: dict[str, str]
    accelerator: Accelerator | None = None
    assumptions: str | None = None
    warnings: Sequence[Message] = ()  # raised while the backend opened


class Tuned(NamedTuple):
    """The result of tuning one problem."""

    seconds: float
    warnings: list[str]


@dataclass(frozen=True)
class Prepared:
    """A worker's report on a kernel that it has prepared and checked."""

    variant: str
    executed_ops: int
    weight_bytes: int
    input_bytes: int
    output_bytes: int
    mismatch: str | None  # what is wrong with the output, if anything
    # These are timed by the host's clock, so they are None on a simulator.
    compile_seconds: float | None = None  # compiling, or loading compiled code
    prepare_seconds: float | None = None  # packing the weights, and other setup apart from compiling
    transfer_seconds: float | None = None  # uploading the inputs and downloading the output


@dataclass(frozen=True)
class Opened:
    """A worker's report on a network that it has opened and checked."""

    facts: SessionFacts
    prepare_seconds: float | None  # reading the model and packing its weights
    mismatch: str | None
    random_outputs: tuple[str, ...] = ()  # outputs whose values no reference can check


class Shares(NamedTuple):
    """The fractions of a call's time that an FPGA engine was busy and stalled, from its cycle counters."""

    busy: float
    stalled: float


class Profile(NamedTuple):
    """The step times of one run, and the canary's time beside it."""

    step_seconds: list[float]
    canary: float
    step_shares: Sequence[Shares | None] = ()
    lost_share: float = 0.0  # the share of its time spent waiting for a CPU


@dataclass(frozen=True)
class Visit:
    """The samples from one visit, which is one job's turn in one round."""

    samples: list[float]  # seconds per call
    canaries: list[float]  # seconds, one beside each sample
    lost_shares: Sequence[float] = ()  # each sample's share spent waiting for a CPU; empty if unknown
    cpu_seconds: float = 0.0  # the worker's CPU time, over all of its threads
    system: "Visit | None" = None  # a network's samples with input loading and output fetching
    profile: Profile | None = None
    shares: Shares | None = None
    ops_per_cycle: float | None = None  # from a reading of the clock


@dataclass(eq=False)
class JobError(Exception):
    """A request that a worker could not serve. `invalid` means that the request itself was bad."""

    status: Literal["invalid", "unsupported", "skipped", "failed"]
    reason: str
    fatal: bool = False  # the device is unusable until the worker is replaced
