"""The documents that `synth` returns. Only the validation names the workload's models."""

from tierbench.results.base import BaseDocument, Count, Model, Positive, Share
from tierbench.results.schema import FORMAT, Basis

CONFIDENCE = 0.9  # of a trial's `error_interval`
TOTAL_TOLERANCE, CLUSTER_TOLERANCE = 0.01, 0.03  # how far a proxy's MACs may be from its target


class Member(Model):
    name: str
    weight: Positive


class Trial(Model):
    """The workload and its proxy on one backend and set of CPUs."""

    label: str
    backend: str
    threads: int
    basis: Basis
    reason: str | None = None  # why `error` could not be measured
    member_seconds: list[Positive | None]  # one run of each, in the order of `members`
    workload_seconds: Positive | None = None  # their weighted sum
    proxy_seconds: Positive | None = None  # one run
    scaled_seconds: Positive | None = None
    error: float | None = None  # scaled_seconds / workload_seconds - 1
    error_interval: tuple[float, float] | None = None  # None where there were too few rounds for one
    notes: list[str] = []

    @property
    def speedup(self) -> float | None:
        return self.workload_seconds and self.proxy_seconds and self.workload_seconds / self.proxy_seconds


class Standing(Model):
    """The workload and its proxy as predicted for one device. Both are estimates, or both are bounds."""

    device: str
    reason: str | None = None  # why it is not ranked
    is_bound: bool = False
    is_partial: bool = False  # its times leave out some layers
    basis: Basis | None = None
    workload_seconds: Positive | None = None
    scaled_seconds: Positive | None = None


class Swap(Model):
    """Two devices that the proxy puts in the wrong order."""

    faster: str  # on the workload
    slower: str
    workload_ratio: Positive  # the slower's time over the faster's
    proxy_ratio: Positive  # the same ratio on the proxy, which is below 1


class Bar(Model):
    """One kind of layer or band of intensity, as a share of all MACs and of all bytes."""

    name: str
    workload_macs: Share
    proxy_macs: Share
    workload_bytes: Share
    proxy_bytes: Share


class Validation(BaseDocument):
    format: int = FORMAT
    proxy: str
    scale: Positive
    members: list[Member]
    absent: list[str] = []  # known only from saved statistics, so that nothing can be compared
    facts: list[str] = []  # sentences on the machine and the rounds
    rounds: Count = 0
    disturbed: bool = False  # other programs took so much of the CPUs that no interval holds
    trials: list[Trial]
    standings: list[Standing] = []
    swaps: list[Swap] = []
    by_kind: list[Bar] = []
    by_intensity: list[Bar] = []
    warnings: list[str] = []

    @property
    def failed(self) -> bool:
        """Whether no backend gave an error to judge the proxy by."""
        return all(trial.error is None for trial in self.trials)


class Amount(Model):
    workload: float  # the sum over its models, each times its weight
    proxy: float  # of one run, times the scale
    error: float | None  # proxy / workload - 1; None where the workload has none


class Match(Model):
    name: str
    work_share: float  # of the workload's work, as estimated from its counts
    macs: Amount
    bytes: Amount  # weights read, and activations read and written
    layers: Amount  # counted after fusion


class Shares(Model):
    """How much of the workload and of the proxy has some trait. None where there is nothing to share."""

    name: str
    workload: float | None
    proxy: float | None


class Missing(Model):
    """Layers of the workload that nothing in the proxy stands for."""

    operator: str
    precision: str
    representable: bool  # if true, the search left them out as too little of the work
    layers: Count
    work_share: float
    mac_share: float | None
    byte_share: float | None


class UnknownNodes(Model):
    """Their cost is unknown, so they are in no other figure."""

    operator: str
    runs: float
    layer_share: float


class Disclosure(Model):
    """What someone who holds the proxy can learn of the workload."""

    proxy_shapes: Count  # its distinct layer shapes
    workload_shapes: Count
    shared_shapes: list[str]
    shared_mac_share: float | None  # of the workload's MACs, in layers of those shapes
    proxy_weight_shapes: Count
    shared_weight_shapes: Count  # whatever the size of the input
    operators: list[str]
    precisions: list[str]  # of its layers that have MACs


class Proxy(BaseDocument):
    format: int = FORMAT
    path: str
    file_bytes: Count
    statistics_path: str | None = None
    models: Count
    runs: Positive  # the sum of the models' weights
    seed: int
    fraction: Positive  # as asked for
    work_share: Positive  # the fraction that was reached, as estimated from counts
    # The time of one run of the proxy, times this, estimates the sum of weight x time over the models.
    scale: Positive
    total: Match
    clusters: list[Match]
    alignment: list[Shares]  # of the MACs
    memory: list[Shares]  # of the weight bytes read, by the footprint of the model that reads them
    structure: list[Shares]  # of the layers
    missing: list[Missing] = []
    uncounted: list[UnknownNodes] = []
    disclosure: Disclosure
    notes: list[str] = []
    warnings: list[str] = []
    validation: Validation | None = None
