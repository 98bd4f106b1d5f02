"""The schemas of calibration: a cost model for one backend, precision and thread count, and a vendor kit."""

from typing import Annotated, Literal, TypeAlias

from pydantic import AfterValidator, Field, field_validator

from tierbench.results.base import Count, Model, Positive, Share
from tierbench_kernels.precision import precision_named

_MODEL_VERSION = 1  # versions the kernel classes and features, which define the coefficients
MAX_CASES = 5000  # in a calibration kit

NonNegative: TypeAlias = Annotated[float, Field(ge=0)]
PrecisionName: TypeAlias = Annotated[str, AfterValidator(lambda name: precision_named(name).name)]
Spread: TypeAlias = Annotated[float, Field(ge=1)]  # 90% of the errors are within this factor


class Decision(Model):
    """A decision tree's node.

    It tests whether a layer's property equals a string, or is at least a number.
    """

    outcome: str  # the most common outcome under this node; at a leaf, the answer
    fact: str | None = None  # the property that is tested; None at a leaf
    value: int | str = ""
    yes: "Decision | None" = None
    no: "Decision | None" = None


class Rules(Model):
    """How a backend was seen to fuse layers and lay out tensors.

    A "path" is the backend's own name for the implementation that runs a step.
    """

    # A tree that picks the path, by operator; `absorbed` means that it gets no step.
    paths: dict[str, Decision] = {}
    idioms: list[str] = []  # the subgraphs for LayerNorm, GELU and the like that it runs as one layer
    layouts: dict[str, str] = {}  # each path's tensor layout, if it differs from the model's
    indifferent: list[str] = []  # the categories of layer that accept any layout
    winograd: dict[str, Literal[2, 4, 6]] = {}  # the side of each Winograd path's output tile
    # The paths that read and write 8-bit codes, if the library converts tensors for them in steps of its own.
    integer_paths: list[str] = []
    transfers: bool = False  # tensors are copied to and from the steps that fall back to the CPU


class KernelCapabilities(Model):
    """What the executor's plan needs to know of a kernel backend."""

    precisions: dict[str, tuple[str, ...]]
    fusions: tuple[str, ...] = ()
    operations: tuple[str, ...] = ()
    packs: bool = False


class MemoryLevel(Model):
    name: str
    bytes_per_second: Positive
    capacity_bytes: Count | None = None


class ClassCost(Model):
    """The fitted costs of one class of kernels on one path.

    If `name` is None, they cover the whole family.
    """

    family: str
    name: str | None = None
    precision: PrecisionName
    path: str = ""
    seconds_per: dict[str, NonNegative]  # each feature's coefficient; zeros are left out
    kernels: Count  # the number of kernels that the fit used
    largest: dict[str, NonNegative] = {}  # the largest value of each size that the fit saw, on any path
    spread: Spread  # of the errors on single steps


class Disturbance(Model):
    """How much other programs' load still affected a calibration, after it retried the disturbed cases."""

    slowdown: Spread = 1.0  # how much slower than at its best the machine was, as a mean over the networks
    sample_share: Share = 0.0  # the share of samples that were preempted and left out
    network_share: Share = 0.0  # the share of networks left out of the fit for having too few samples


class KitCase(Model):
    name: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,79}$")]  # its files are named after it
    role: Literal["calibration", "proxy"]
    digest: str  # of its graph
    sha256: str  # of its ONNX file
    inputs: list[str]
    outputs: list[str]
    memory_bytes: Count  # an estimate of what a runtime needs to load it


class Kit(Model):
    kit_format: Literal[1] = 1
    version: str  # of tierbench
    seed: Count
    size_bytes: Count  # of its models and inputs
    cases: Annotated[list[KitCase], Field(min_length=1, max_length=MAX_CASES)]


class Reported(Model):
    """A vendor's own account of how they timed a kit.

    Their outputs are checked, but their times cannot be.
    """

    self_reported: Literal[True] = True
    sdk: str | None
    threads: int | None
    transfers_timed: bool | None
    precisions: list[str]  # the precisions that the fitted cases actually ran in
    cases: Count  # the number of calibration cases in the kit
    fitted: Count

    @property
    def summary(self) -> str:
        transfers = {True: "with transfers", False: "without transfers", None: "transfers not stated"}
        return (
            f"self-reported times (imported): {self.sdk or 'an unnamed SDK'}, "
            f"{' and '.join(self.precisions)}, {transfers[self.transfers_timed]}; "
            f"{self.fitted} of {self.cases} cases fitted"
        )


class CostModel(Model):
    version: int = _MODEL_VERSION
    device: str
    backend: str
    isa: str | None = None
    provider: str | None = None
    precision: PrecisionName
    threads: Annotated[int, Field(ge=1)]
    cpus: list[int] | None = None

    ops_per_second: dict[str, Positive]  # the compute roofs, by precision
    levels: list[MemoryLevel]  # from the smallest cache to main memory
    capabilities: KernelCapabilities | None = None  # None for a library that brings its own runtime
    rules: Rules
    classes: list[ClassCost]
    run_seconds: NonNegative  # what a run costs beyond its steps
    profiler_seconds: NonNegative  # the profiler's overhead per step, which estimates leave out

    observations: Count  # the number of networks that were timed
    median_error: NonNegative | None = None  # relative, on networks that were held out of the fit
    spread: Spread  # of the errors on the held-out networks
    disturbance: Disturbance | None = None  # None if unknown
    reported: Reported | None = None  # set if a vendor timed the cases, from a kit

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if version != _MODEL_VERSION:
            raise ValueError(
                f"this tierbench reads cost models of version {_MODEL_VERSION}; upgrade, or calibrate again"
            )
        return version
