"""The documents that `synth` returns. Only the validation names the workload's models."""

from tierbench.results.base import BaseDocument, Count, Model, Positive, Share
from tierbench.results.schema import FORMAT, Basis

CONFIDENCE = 0.9  # the confidence level of a trial's `error_interval`
TOTAL_TOLERANCE, CLUSTER_TOLERANCE = 0.01, 0.03  # how far a proxy's MACs may be from its target


class Member(Model):
    """One model of the workload."""

    name: str
    weight: Positive


class Trial(Model):
    """The timings of the workload and its proxy on one backend and set of CPUs."""

    label: str
    backend: str
    threads: int
    basis: Basis
    reason: str | None = None  # why `error` could not be measured
    member_seconds: list[Positive | None]  # the time of one run of each model, in the order of `members`
    workload_seconds: Positive | None = None  # their weighted sum
    proxy_seconds: Positive | None = None  # the time of one run of the proxy
    scaled_seconds: Positive | None = None
    error: float | None = None  # scaled_seconds / workload_seconds - 1
    error_interval: tuple[float, float] | None = None  # None where there were too few rounds for one
    notes: list[str] = []

    @property
    def speedup(self) -> float | None:
        return self.workload_seconds and self.proxy_seconds and self.workload_seconds / self.proxy_seconds


class Standing(Model):
    """The predicted times of the workload and its proxy on one device. Both are estimates, or both bounds."""

    device: str
    reason: str | None = None  # why it is not ranked
    is_bound: bool = False
    is_partial: bool = False  # its times leave out some layers
    basis: Basis | None = None
    workload_seconds: Positive | None = None
    scaled_seconds: Positive | None = None


class Swap(Model):
    """Two devices that the proxy puts in the wrong order."""

    faster: str  # the device that is faster on the workload
    slower: str
    workload_ratio: Positive  # the slower device's time divided by the faster one's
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
    absent: list[str] = []  # statistics files given in place of models; with any, no time is compared
    facts: list[str] = []  # sentences that describe the machine and the rounds
    rounds: Count = 0
    disturbed: bool = False  # other programs took so much CPU time that the intervals are unreliable
    trials: list[Trial]
    standings: list[Standing] = []
    swaps: list[Swap] = []
    by_kind: list[Bar] = []
    by_intensity: list[Bar] = []
    warnings: list[str] = []

    @property
    def failed(self) -> bool:
        """Whether no backend could measure the proxy's error."""
        return all(trial.error is None for trial in self.trials)


class Amount(Model):
    """One quantity, such as MACs, in the workload and in the scaled proxy."""

    workload: float  # the weighted sum over the models
    proxy: float  # the amount in one run, multiplied by the scale
    error: float | None  # proxy / workload - 1; None where the workload has none


class Match(Model):
    """How closely the proxy matches the workload in one cluster of layers, or in total."""

    name: str
    work_share: float  # its share of the workload's cost, as estimated from the counts
    macs: Amount
    bytes: Amount  # weights read, and activations read and written
    layers: Amount  # counted after fusion


class Shares(Model):
    """The shares of the workload and of the proxy that have some trait. A share of a zero total is None."""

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
    """Nodes of an operator whose cost is unknown. No other figure includes them."""

    operator: str
    runs: float
    layer_share: float


class Disclosure(Model):
    """What someone who holds the proxy can learn of the workload."""

    proxy_shapes: Count  # the number of distinct layer shapes in the proxy
    workload_shapes: Count
    shared_shapes: list[str]
    shared_mac_share: float | None  # the share of the workload's MACs in layers of those shapes
    proxy_weight_shapes: Count
    shared_weight_shapes: Count  # weight shapes that both have, whatever the size of the input
    operators: list[str]
    precisions: list[str]  # the precisions of the proxy's layers that have MACs


class Proxy(BaseDocument):
    format: int = FORMAT
    path: str
    file_bytes: Count
    statistics_path: str | None = None
    models: Count
    runs: Positive  # the sum of the models' weights
    seed: int
    fraction: Positive  # the fraction of the work that was requested
    work_share: Positive  # the fraction that was reached, as estimated from counts
    # The time of one run of the proxy, multiplied by this, estimates the weighted sum of the models' times.
    scale: Positive
    total: Match
    clusters: list[Match]
    alignment: list[Shares]  # shares of the MACs, by the alignment of their channels
    memory: list[Shares]  # shares of the weight bytes read, by the memory level that their model fits
    structure: list[Shares]  # shares of the layers, by residuals, branches and fusion
    missing: list[Missing] = []
    uncounted: list[UnknownNodes] = []
    disclosure: Disclosure
    notes: list[str] = []
    warnings: list[str] = []
    validation: Validation | None = None
