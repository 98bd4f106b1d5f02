"""The schema of `predict`'s document. A bound is a best case and an estimate a likely time."""

from typing import Literal, TypeAlias

from pydantic import model_validator

from tierbench.results.base import BaseDocument, Count, Model, Positive, Share, Text, WithMessages
from tierbench.results.costs import Disturbance
from tierbench.results.schema import FORMAT, Basis, UncountedNode

# The FPGA overlay either runs all layers in turn on one engine, or pipelines them with an engine for each.
Arrangement: TypeAlias = Literal["shared engine", "dataflow"]
Limit: TypeAlias = Literal["weights", "KV cache", "compute"]  # the first two mean memory bandwidth
PartName: TypeAlias = Literal["weight products", "attention", "other layers"]


class Case(Model):
    """What a prediction or diagnosis is about: a network, its settings and a device."""

    model: str
    digest: str
    retyped: str | None = None  # the precision that its layers were given, for timing only
    device: str  # a catalogue name, or the file that describes it
    backend: str | None = None  # a datasheet has none
    precision: str  # the precision of most of its MACs
    batch: int
    threads: int | None = None
    arrangement: Arrangement | None = None  # set only for an FPGA overlay


class PredictedLayer(Model):
    """One fused step."""

    name: str
    kind: str
    precision: str
    shape: str = ""
    layers: list[str]  # empty for a step that the runtime adds
    ops: Count
    weight_bytes: Count
    activation_bytes: Count
    bound_seconds: float | None = None
    limit: str | None = None  # what sets the bound, such as "compute" or a memory level
    compute_seconds: float | None = None  # a datasheet's bound is the longer of these two
    memory_seconds: float | None = None
    estimate_seconds: float | None = None
    interval_seconds: tuple[float, float] | None = None
    cost_class: str | None = None  # the class of kernels whose fitted costs give its estimate
    terms: dict[str, float] = {}  # the seconds that add up to its estimate
    # The remaining fields are for an FPGA overlay. A pipeline stage's figures are for one input.
    on_host: bool = False  # the overlay cannot run this step, so it has no figures
    cycles: Count | None = None  # a pipeline stage's cycles from one input to the next
    lane_share: Share | None = None  # the share of its multipliers' time spent on its MACs
    folding: tuple[int, int] | None = None  # a stage's processing elements (PE), and SIMD lanes in each


class Prediction(Case, WithMessages):
    status: Literal["ok", "unsupported"] = "ok"
    reason: Text | None = None  # why it has no estimate or no bound, and how to get one
    ops: Count
    bound_seconds: float | None = None
    bound_basis: Basis | None = None  # the basis of the roofs that give the bound
    limit: str | None = None  # what sets most of the bound, such as "compute" or a memory level
    bound_inputs_per_second: float | None = None  # exceeds batch / bound_seconds if layers are pipelined
    estimate_seconds: float | None = None
    interval_seconds: tuple[float, float] | None = None
    estimate_basis: Basis | None = None
    disturbance: Disturbance | None = None  # of the calibration; the interval allows for it
    estimate_inputs_per_second: float | None = None  # overlays only; pipelining raises it above batch / time
    slowest_stage: str | None = None  # what sets a pipeline's throughput: a layer, or DRAM
    weights_resident: bool | None = None  # whether an overlay keeps all the weights on chip
    qutibench_seconds: float | None = None  # batch x max(one input's ops / peak, weight bytes / bandwidth)
    footprint_bytes: Count | None = None  # its weights, and the activations that are live at once
    memory_bytes: Count | None = None  # the device's capacity
    fits_memory: bool | None = None
    coverage: Share | None = None  # the share of its layers that the estimate includes
    uncovered: list[UncountedNode] = []  # left out of the estimate
    uncounted: list[UncountedNode] = []  # left out of the bound too
    warnings: list[Text] = []
    notes: list[Text] = []
    layers: list[PredictedLayer] = []

    def throughput(self) -> float | None:
        """Returns the estimated inputs per second or, with no estimate, the most that the bound allows."""
        if self.estimate_seconds:
            return self.estimate_inputs_per_second or self.batch / self.estimate_seconds
        return self.bound_inputs_per_second or (
            self.batch / self.bound_seconds if self.bound_seconds else None
        )


class Part(Model):
    """A language model's layers that have one role, such as attention. "other layers" has no bound."""

    name: PartName
    ops: Count = 0
    moved_bytes: Count = 0  # of the weights, or of the KV cache
    compute_seconds: float | None = None
    memory_seconds: float | None = None
    bound_seconds: float | None = None  # the longer of the two
    limit: Limit | None = None
    estimate_seconds: float | None = None


class FoldedLayer(Model):
    """One fused step of a language model, with its repeats in all transformer blocks folded into one sum."""

    name: str
    shape: str = ""
    part: PartName
    calls: Count
    estimate_seconds: float


class Phase(Model):
    """One pass through the model: over the whole prompt, or for one new token of each sequence."""

    bound_seconds: Positive | None = None
    bound_basis: Basis | None = None
    bound_tokens_per_second: Positive | None = None  # of the whole batch
    limit: Limit | None = None  # the bottleneck that accounts for most of the bound
    estimate_seconds: Positive | None = None
    interval_seconds: tuple[float, float] | None = None
    estimate_basis: Basis | None = None
    estimate_tokens_per_second: Positive | None = None
    parts: list[Part] = []
    layers: list[FoldedLayer] = []


class MemoryFit(Model):
    """Whether the weights and KV cache fit the device. Activations and the runtime's memory are extra."""

    weight_bytes: Count
    kv_bytes: Count  # of the whole batch
    kv_precision: str
    device_bytes: Count | None = None
    fits: bool | None = None
    # The most tokens that fit at this batch, up to the model's limit; may be 0.
    longest_context: Count | None = None


class Generation(WithMessages):
    """The prediction for a language model at one context length: prefill, decode and memory."""

    model: str
    device: str
    backend: str | None = None
    threads: int | None = None
    precision: str  # of the weights
    batch: int
    context: int  # tokens of each sequence
    longest_context: int  # the most tokens that the model supports
    status: Literal["ok", "unsupported"] = "ok"
    reason: str | None = None  # why a figure is missing, and how to get it
    prefill: Phase = Phase()  # its time is the time to first token
    decode: Phase = Phase()
    memory: MemoryFit
    warnings: list[Text] = []
    notes: list[Text] = []


class Predictions(BaseDocument):
    format: int = FORMAT
    predictions: list[Prediction]
    generations: list[Generation] = []  # of language models

    @model_validator(mode="after")
    def _require_a_prediction(self) -> "Predictions":
        if not (self.predictions or self.generations):
            raise ValueError("predictions should have at least 1 item")
        return self
