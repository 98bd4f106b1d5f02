"""The result of `diagnose`: where a network's time goes, the evidence, and what would help."""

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
    """Time beyond the bound. It is below zero where a step beat its bound."""

    cause: Cause
    level: str | None = None  # the memory level, if the cause is memory
    seconds: float


class Evidence(Model):
    """The figures that a step's time is explained from."""

    ops: Count = 0  # as the direct method counts them, with no saving from Winograd's
    executed_ops: Count = 0
    roof_ops_per_second: Positive | None = None
    moved_bytes: Count = 0
    level: str | None = None  # the memory level that takes longest to serve them
    roof_bytes_per_second: Positive | None = None  # of that level
    memory_seconds: float = 0.0  # to move them all, with nothing overlapped
    overhead_seconds: float = 0.0  # the time of a step that does almost no work
    conversion_seconds: float = 0.0  # spent on layout conversions within the step
    transfer_seconds: float = 0.0
    tile_fill: Share | None = None  # its speed per MAC, relative to a shape that fills its tiles
    aligned_shape: str | None = None  # that shape
    one_thread_seconds: Positive | None = None
    roof_speedup: Positive | None = None  # the speed-up over one thread that the roofs allow
    foreign_share: float = 0.0  # the share of the CPUs' time that other programs took
    reloaded_bytes: Count = 0  # weights that an overlay cannot keep on chip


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
    seconds: Positive  # for as many inputs as the diagnosed batch
    speedup: Positive  # for a change of precision, this compares the fastest backend at each precision
    basis: Basis
    # For a change of precision, these name the fastest backend, if it is not the diagnosed one:
    backend: str | None = None  # at the new precision, whose time `seconds` is
    baseline_backend: str | None = None  # at the diagnosed precision


class Diagnosis(Case):
    """The bound and the `losses` add up to `seconds`, and so do the layers."""

    basis: Basis  # of `seconds`
    bound_only: bool = False  # nothing but the bound is known, so `seconds` is the bound
    seconds: Positive
    bound_seconds: float
    bound_basis: Basis
    cause: Cause
    level: str | None = None
    cause_seconds: float  # all that the main cause takes, within the bound and beyond it
    losses: list[Loss]  # largest first
    layers: list[DiagnosedLayer]  # by time lost, or by time where only the bound is known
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
    generations: list[DiagnosedGeneration] = []  # of a language model on a device that a file describes
    measurements: Results | None = None  # the run that measured diagnoses come from
