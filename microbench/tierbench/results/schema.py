"""The schema of a results file (roofs, records and networks), and that of `inspect`'s document."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from pydantic import NonNegativeFloat, model_validator

from tierbench.results.base import BaseDocument, Count, Model, Positive, Share, Text, WithMessages
from tierbench.results.costs import CostModel
from tierbench.results.datasheets import Datasheet
from tierbench.results.machine import (
    AcceleratorEntry,
    BackendEntry,
    CacheSize,
    DeviceState,
    Host,
    PowerSource,
)
from tierbench_kernels.backend import TF32, ProbeKind
from tierbench_kernels.problem import Problem

FORMAT = 1

Status: TypeAlias = Literal["ok", "inexact", "unsupported", "skipped", "failed", "disturbed"]
Basis: TypeAlias = Literal["measured", "simulated", "estimated", "datasheet", "imported"]
Cache: TypeAlias = Literal["warm", "cold"]
Scope: TypeAlias = Literal["kernel", "layer", "block", "stage", "network"]


class Power(Model):
    """The power drawn while one case ran alone, by all that the sensor covers. Idle power is included."""

    reason: str | None = None  # why there are no figures
    # "imported" if from an external meter; "estimated" for a layer, from its share of a whole run.
    basis: Literal["measured", "imported", "estimated"] | None = None
    window_seconds: Positive | None = None
    idle_watts: float | None = None
    loaded_watts: Positive | None = None
    joules_per_call: Positive | None = None
    joules_per_input: Positive | None = None  # joules per call / batch size; None for a roof
    gops_per_watt: Positive | None = None
    clock_hertz: Positive | None = None  # an accelerator's core clock in the second half of the window


class Latency(Model):
    """Percentiles of the system latency over consecutive runs, including any that were disturbed."""

    runs: Count
    p50_seconds: Positive
    p90_seconds: Positive
    p99_seconds: Positive


class Moment(Model):
    """One time slice of a sustained run."""

    at_seconds: float  # when the slice ended, from the start of the run
    inputs_per_second: Positive
    celsius: float | None = None
    clock_hertz: float | None = None


class Sustained(Model):
    """A long run's steady-state throughput, and its burst throughput at the start."""

    seconds: Positive
    burst_inputs_per_second: Positive
    steady_inputs_per_second: Positive
    governor: str | None = None
    power_mode: str | None = None
    start_celsius: float | None = None
    peak_celsius: float | None = None
    series: list[Moment] = []
    state: DeviceState | None = None  # of an accelerator


class Evaluation(Model):
    """The data and preprocessing on which a record's `top1` and `top5` were measured."""

    dataset: str
    digest: str | None = None  # of the data; only accuracies with the same digest are compared
    preprocessing: str
    inputs: Count
    top1_interval: tuple[Share, Share] | None = None
    top5_interval: tuple[Share, Share] | None = None
    agreement: Share | None = None  # the share of inputs whose top class matches the reference's


class Scenario(Model):
    """One run under MLCommons LoadGen. It is not an MLPerf result."""

    name: str  # SingleStream or Offline
    reason: str | None = None  # why it has no figures, or why LoadGen calls them invalid
    valid: bool | None = None
    inputs: Count | None = None
    p50_seconds: Positive | None = None
    p90_seconds: Positive | None = None
    p99_seconds: Positive | None = None
    inputs_per_second: Positive | None = None


class Fallback(Model):
    """A step that ran on the CPU, and not where it was asked to."""

    name: str
    reason: str


class StepTime(Model):
    name: str
    kind: str
    layers: list[str]  # empty for a step that the runtime added
    variant: str
    seconds: NonNegativeFloat  # by the runtime's profiler, with its overhead; 0 if too short for its clock
    executed_ops: int | None = None
    fallback: str | None = None
    layout: str | None = None


class Roof(Model):
    """A measured peak rate of compute, memory bandwidth, transfers or kernel launches."""

    kind: ProbeKind
    name: str  # a precision, a memory level, or a kind of transfer or launch
    source: Literal["probe", "library"] = "probe"  # a "library" roof replaces the probes that it beat
    device: str
    backend: str
    isa: str | None = None
    variant: str
    threads: int
    cpus: list[int] | None = None
    placement: str | None = None
    accelerator: str | None = None  # the accelerator's name; if set, `threads` is always 1
    capacity_bytes: Count | None = None
    status: Status
    reason: str | None = None
    basis: Basis
    assumptions: str | None = None  # of a simulation: its clock and memory
    work: Count  # operations, bytes or launches in one call of the probe
    work_per_second: Positive | None = None  # the roof
    median_work_per_second: Positive | None = None
    samples: list[Positive] = []
    disturbed_samples: Count | None = None  # the number that were preempted, and left out of `samples`
    unprobed_units: list[str] = []  # matrix units for this precision that the probe does not use
    record_key: str | None = None  # the case that set a library roof
    caveat: str | None = None  # why a probe's roof may understate the device, and what to try
    power: Power | None = None
    state: DeviceState | None = None
    host_name: str | None = None  # in a fleet, where it ran


class ScalingPoint(Roof):
    """A roof on a thread-scaling curve."""

    speedup: Positive | None = None  # relative to one thread
    efficiency: Positive | None = None  # the speed-up per thread


class ProcessorFigure(Model):
    """The fields that a clock and a memory curve share: the backend and CPUs that measured them."""

    device: str
    backend: str
    isa: str | None = None
    threads: int
    cpus: list[int]
    placement: str | None = None
    basis: Basis


class Clock(ProcessorFigure):
    """The clock of the first core of a set of CPUs, while one thread on each of its cores runs one load."""

    precision: str | None  # the load is this precision's compute probe, or if None scalar code
    core_type: str | None = None
    busy_cores: int
    status: Status
    reason: str | None = None
    hertz: Positive | None = None  # the highest reading, as a roof is the fastest sample
    median_hertz: Positive | None = None
    ops_per_cycle: Positive | None = None  # of that core, in cycles that were counted under this load
    samples: list[Positive] = []  # the seconds of one cycle


class MemoryPoint(Model):
    working_set_bytes: Count  # of all threads together
    status: Status
    reason: str | None = None
    bytes_per_second: Positive | None = None
    latency_seconds: Positive | None = None
    samples: list[Positive] = []  # the seconds of one load, or of reading the working set once


class MemoryCurve(ProcessorFigure):
    """Read bandwidth, or the latency of a dependent load, against the size of the working set."""

    kind: Literal["bandwidth", "latency"]
    caches: list[CacheSize]  # each level's capacity over these CPUs
    huge_pages: bool | None = None  # whether the working sets were on huge pages, and so had fewer TLB misses
    points: list[MemoryPoint]  # from the smallest working set to the largest


class Record(Model):
    """The result of one case: a kernel, layer or network, on one backend with one set of options."""

    # The case.
    key: str
    tier: int
    scope: Scope = "kernel"  # tier 2 has layers, blocks and stages
    name: str
    aliases: list[str] = []  # other layers or rows of the same shape, which is timed once
    problem: dict[str, Any]
    shape: str
    device: str
    backend: str
    isa: str | None = None
    algorithm: str | None = None
    variant: str
    precision: str
    threads: int
    cpus: list[int] | None = None
    placement: str | None = None
    accelerator: str | None = None
    batch: int
    cache: Cache
    command: str
    host_name: str | None = None  # in a fleet, where it ran
    # Tiers 2 and 3 only. Their `problem` holds the model's digest and, at tier 2, the layers.
    model: str | None = None
    retyped: str | None = None  # the precision that its layers were given, for timing only
    model_precision: str | None = None  # tier 3: the model's precision, if a library computed in another
    provider: str | None = None  # ONNX Runtime's execution provider, if one was requested
    family: str | None = None  # tier 3: a hash shared by all batch sizes and int8 copies of a model
    streams: int = 1  # the number of concurrent sessions, each on `threads` threads
    network_key: str | None = None  # the tier-3 record in whose runs a tier-2 record was timed

    # Its outcome.
    status: Status
    reason: str | None = None
    basis: Basis
    assumptions: str | None = None
    ops: Count
    executed_ops: Count | None = None
    weight_bytes: Count | None = None
    activation_bytes: Count | None = None
    seconds: Positive | None = None
    interval_seconds: tuple[Positive, Positive] | None = None
    median_seconds: Positive | None = None
    p90_seconds: Positive | None = None
    bound_seconds: Positive | None = None
    limit: str | None = None  # the roof that sets the bound: "compute" or a memory level
    tune_seconds: float | None = None
    compile_seconds: float | None = None
    prepare_seconds: float | None = None
    transfer_seconds: float | None = None
    overhead_seconds: Positive | None = None
    busy_share: float | None = None  # the share of `seconds` that an FPGA engine spent multiplying
    stalled_share: float | None = None  # the share that it spent waiting for data
    flags: list[str] = []
    checked_after_timing: bool = False
    rounds: Count = 0
    samples: list[Positive] = []
    disturbed_samples: Count | None = None  # the number that were preempted, and left out of `samples`
    canary_samples: list[Positive] = []  # the time of a small fixed kernel, run next to each sample
    quiet_canary_seconds: Positive | None = None
    power: Power | None = None  # None if the case did not run
    state: DeviceState | None = None  # of an accelerator, read after this case's turn in each round

    # Tier 2, and tier 3 where its layers were timed.
    kernel_seconds: Positive | None = None  # the sum of its tier-1 kernels, timed in the same rounds
    not_timed: str | None = None  # why `kernel_seconds` is None

    # Tier 3. `seconds` is the compute latency.
    system_seconds: Positive | None = None  # with the conversion and transfer of inputs and outputs
    system_interval_seconds: tuple[Positive, Positive] | None = None
    system_samples: list[Positive] = []
    latency: Latency | None = None
    inputs_per_second: Positive | None = None  # the throughput of all streams, running alone
    peak_memory_bytes: Count | None = None
    sustained: Sustained | None = None
    top1: Share | None = None
    top5: Share | None = None
    evaluation: Evaluation | None = None
    scenarios: list[Scenario] = []
    fallbacks: list[Fallback] = []
    host_steps: list[str] = []  # steps that a simulator left to the host; `seconds` and `ops` omit them
    steps: list[StepTime] = []  # a profile stores these instead of tier-2 records, to save space
    notes: list[str] = []

    @model_validator(mode="after")
    def _require_seconds(self) -> "Record":
        if self.status in ("ok", "inexact") and self.seconds is None:
            raise ValueError(f"a record that is {self.status} must have seconds")
        return self

    @property
    def arithmetic(self) -> str:
        """The precision that it multiplies in. Only records with the same arithmetic are ranked together."""
        return TF32 if self.algorithm == TF32 else self.precision

    @property
    def gops(self) -> float | None:
        """GOP/s, counting the direct method's operations even if the algorithm executes fewer."""
        return None if self.seconds is None else self.ops / self.seconds / 1e9

    @property
    def sustained_median_seconds(self) -> float | None:
        """The lowest median latency of its sustained and LoadGen runs. `system_seconds` is capped at this."""
        medians = [each.p50_seconds for each in self.scenarios]
        medians += [self.latency.p50_seconds] if self.latency else []
        return min(filter(None, medians), default=None)

    @property
    def latency_cap_seconds(self) -> float | None:
        """The cap on `seconds`: the sustained median, or a lower system latency by the same clock."""
        system_seconds = self.system_seconds if self.system_samples and not self.accelerator else None
        return min(filter(None, (self.sustained_median_seconds, system_seconds)), default=None)

    @property
    def roof_share(self) -> float | None:
        """The fraction of the roofline's speed that it reached."""
        if self.seconds is None or self.bound_seconds is None:
            return None
        return self.bound_seconds / self.seconds

    @property
    def movement_seconds(self) -> float | None:
        """Its time inside the network, minus that of its kernels alone. Fusion can make it negative."""
        if self.seconds is None or self.kernel_seconds is None:
            return None
        return self.seconds - self.kernel_seconds

    def throughput(self, audited_seconds: float | None = None) -> float | None:
        """Returns a network's inputs per second, including input and output copies. All views show this.

        Without a sustained run, it is the inputs of a call divided by the system latency, or else the compute
        latency. `audited_seconds` is a compute latency that was recomputed from the samples.
        """
        seconds = audited_seconds or self.seconds
        if self.tier != 3 or seconds is None:
            return None
        return self.inputs_per_second or self.batch * self.streams / max(seconds, self.system_seconds or 0)


def case_key(tier: int, problem: object, runner: Sequence[object], state: object) -> str:
    """Returns a record's key: a hash of what was run and where, but not of the case's name.

    `runner` lists the device, backend, instruction set, method and threads, then any non-default placement.
    """
    return short_digest(json.dumps([tier, problem, *runner, state], sort_keys=True))


def imported_key(device: str, model: str, precision: str, counted_as: str, inputs: int) -> str:
    return short_digest(ascii((device, model, precision, counted_as, inputs)))


def non_default_fields(problem: Problem) -> dict[str, Any]:
    """Returns the fields that differ from their defaults, so that adding a field changes no saved key."""
    defaults = {spec.name: spec.default for spec in dataclasses.fields(problem)}
    return {name: value for name, value in problem.to_dict().items() if value != defaults.get(name)}


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class StepKernel(Model):
    key: str  # the key of the kernel's tier-1 record
    calls: int


class NetworkStep(Model):
    """One fused step of a plan."""

    name: str
    kind: str
    precision: str
    layers: list[str]
    macs: Count
    weight_bytes: Count
    activation_bytes: Count
    kernels: list[StepKernel] = []
    bound_seconds: float | None = None
    limit: str | None = None
    kernel_seconds: Positive | None = None
    not_timed: str | None = None  # why there is no kernel time
    seconds: Positive | None = None  # measured inside runs of the whole network
    record_key: str | None = None  # the tier-2 record that holds it, perhaps with other steps


class UncountedNode(Model):
    name: str
    operator: str
    reason: str


class Network(Model):
    """A model's plan on one backend, thread count and cache state."""

    name: str
    digest: str
    retyped: str | None = None  # the precision that its layers were given, if not their own
    batch: int
    device: str
    backend: str
    isa: str | None = None
    threads: int
    cpus: list[int] | None = None
    placement: str | None = None
    accelerator: str | None = None
    cache: Cache
    basis: Basis
    assumptions: str | None = None
    macs: Count
    weights: Count
    footprint_bytes: Count
    bound_seconds: float | None = None  # of all steps
    timed_bound_seconds: float | None = None  # of the steps that have a kernel time
    kernel_seconds: Positive | None = None  # the sum of those steps' kernel times
    seconds: Positive | None = None  # the measured time of the whole network
    record_key: str | None = None  # the tier-3 record that `seconds` comes from
    steps: list[NetworkStep]
    uncounted: list[UncountedNode] = []
    notes: list[str] = []


class Decode(Model):
    """A language model's decode step, as the sum of its weight GEMMs, each of which was timed alone."""

    model: str
    precision: str
    batch: int
    device: str
    backend: str
    isa: str | None = None
    threads: int
    cpus: list[int] | None = None
    placement: str | None = None
    accelerator: str | None = None
    basis: Basis
    assumptions: str | None = None
    kernels: list[StepKernel]
    weight_bytes: Count  # that the kernels read
    kernel_seconds: Positive
    bound_seconds: float | None = None
    tokens_per_second: float | None = None  # over the whole batch; None if the model does not fit
    bound_tokens_per_second: float | None = None
    notes: list[str] = []


class Results(BaseDocument, WithMessages):
    format: int
    version: str  # of tierbench
    started: str
    complete: bool  # false in the file of a run that was cut short
    seed: int
    distribution: str
    budget_seconds: float
    measured_seconds: float
    rounds: Count  # the fewest rounds that any group of cases ran
    foreign_share: float | None = None  # the share of the measured CPUs' time that other programs took
    warnings: list[Text] = []
    host: Host | None  # None in an imported file
    host_name: str | None = None  # in a fleet; None if several hosts contributed
    power_source: PowerSource | None = None
    backends: list[BackendEntry]
    accelerators: list[AcceleratorEntry] = []
    roofs: list[Roof]
    links: list[Roof] = []  # between the host and an accelerator: transfers and launches
    scaling: list[ScalingPoint] = []
    clocks: list[Clock] = []  # only `roofs` measures these and the memory curves
    memory_curves: list[MemoryCurve] = []
    records: list[Record]
    networks: list[Network] = []
    decodes: list[Decode] = []
    cost_models: list[CostModel] = []  # a file that has any is a device profile
    datasheets: list[Datasheet] = []  # of an imported file's devices, each with its fit
    request: dict[str, str] = {}  # what was asked for, in words, for --resume to compare
    resumed: list[str] = []  # the date and time of each --resume
    checkpoint: dict[str, Any] | None = None  # the state of an unfinished run; only --resume reads it


class InspectedLayer(Model):
    name: str
    operator: str
    kind: str
    precision: str
    shape: str
    work: list[dict[str, object]]  # each a `problem` and its `calls`
    macs: int
    weights: int
    weight_bytes: int
    activation_bytes: int
    intensity: float | None  # arithmetic intensity, in operations per byte


class Inspection(BaseDocument):
    name: str
    digest: str
    inputs: dict[str, list[int]]
    values: dict[str, int | float | tuple[int | float, ...]] = {}  # the values given to inputs by --value
    macs: int
    weights: int
    weight_bytes: int
    activation_bytes: int
    layers: list[InspectedLayer]
    uncounted: list[UncountedNode]
    notes: list[str]
