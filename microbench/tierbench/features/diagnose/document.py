"""Defines the result of `diagnose`: where a network's time goes, the evidence, and what would help."""

from typing import Literal, TypeAlias

from tierbench.results.base import BaseDocument, Count, Model, Positive, Share
from tierbench.results.predictions import Case, Generation
from tierbench.results.schema import FORMAT, Basis, Results

Cause: TypeAlias = Literal[
    "compute",
    "memory",
    "overhead",
    "tiles",
    "layout",
    "transfer",
    "threads",
    "contention",
    "unexplained",
    "lanes",
    "reloads",
]
Change: TypeAlias = Literal[
    "precision", "batch", "backend", "threads", "shapes", "bandwidth", "compute", "design", "context"
]


class Loss(Model):
    """The time beyond the bound that one cause accounts for. It is negative if a step beat its bound."""

    cause: Cause
    level: str | None = None  # the memory level, if the cause is memory
    seconds: float


class Evidence(Model):
    """The figures from which the causes of a step's time are inferred."""

    ops: Count = 0  # counted as for direct convolution, with no saving from Winograd's algorithm
    padding_ops: Count = 0  # the part of `ops` that multiplies a convolution's padding, which may be skipped
    executed_ops: Count = 0
    roof_ops_per_second: Positive | None = None
    moved_bytes: Count = 0
    level: str | None = None  # the memory level that takes longest to serve its part of `moved_bytes`
    roof_bytes_per_second: Positive | None = None  # the bandwidth of `level`
    memory_seconds: float = 0.0  # the time to transfer `moved_bytes`, with nothing overlapped
    overhead_seconds: float = 0.0  # the time of a step that does almost no work
    conversion_seconds: float = 0.0  # spent on layout conversions within the step
    transfer_seconds: float = 0.0
    tile_fill: Share | None = None  # the step's speed per MAC, relative to a shape that fills its tiles
    aligned_shape: str | None = None  # the shape that `tile_fill` compares with
    one_thread_seconds: Positive | None = None
    roof_speedup: Positive | None = None  # the speed-up over one thread that the roofs allow
    foreign_share: float = 0.0  # the share of the CPUs' time that other programs took
    reloaded_bytes: Count = 0  # weights that the FPGA overlay cannot keep on chip


class DiagnosedLayer(Model):
    """One fused step. Its bound and its `losses` add up to its `seconds`."""

    name: str
    kind: str
    shape: str = ""
    seconds: float
    bound_seconds: float
    limit: str | None = None
    lost_seconds: float
    cause: Cause
    level: str | None = None
    losses: list[Loss]
    evidence: Evidence


class Remedy(Model):
    change: Change
    to: str  # such as "int8", "8", "aligned" for shapes, "2x" for bandwidth or compute, or "pe = 32"
    seconds: Positive  # the time after the change, for as many inputs as the diagnosed batch
    speedup: Positive  # for a change of precision, this compares the fastest backend at each precision
    basis: Basis
    # For a change of precision, these name the fastest backend, if it is not the diagnosed one:
    backend: str | None = None  # at the new precision; `seconds` is this backend's time
    baseline_backend: str | None = None  # at the diagnosed precision


class Diagnosis(Case):
    """The diagnosis of one case. The bound and the `losses` add up to `seconds`, and so do the layers."""

    basis: Basis  # where `seconds` comes from
    bound_only: bool = False  # nothing but the bound is known, so `seconds` is the bound
    seconds: Positive
    bound_seconds: float
    bound_basis: Basis
    cause: Cause
    level: str | None = None
    cause_seconds: float  # the main cause's total time, within the bound and beyond it
    losses: list[Loss]  # largest first
    layers: list[DiagnosedLayer]  # sorted by time lost, or by time where only the bound is known
    remedies: list[Remedy] = []  # best first
    warnings: list[str] = []
    notes: list[str] = []


class DiagnosedGeneration(Generation):
    prefill_remedies: list[Remedy] = []  # best first
    decode_remedies: list[Remedy] = []


class Undiagnosed(Case):
    status: Literal["unsupported", "failed", "disturbed"] = "unsupported"
    reason: str


class Diagnoses(BaseDocument):
    format: int = FORMAT
    diagnoses: list[Diagnosis]
    undiagnosed: list[Undiagnosed] = []
    generations: list[DiagnosedGeneration] = []  # a language model's predicted prefill and decode
    measurements: Results | None = None  # the run that measured diagnoses come from
