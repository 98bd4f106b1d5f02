"""The protocol of a runtime: it opens a `Model` as a `Session`, which is a network that is ready to run."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from tierbench.runtimes.steps import Attribution, Executed, StepFacts
from tierbench_kernels.backend import Options
from tierbench_kernels.precision import Array

if TYPE_CHECKING:  # every worker imports this module, and only those that run a network need ONNX
    from onnx import ModelProto

    from tierbench.graph import Graph
    from tierbench.models.onnx.editing import LazyModel
    from tierbench.models.spec import ModelSpec


@dataclass(frozen=True)
class SessionFacts:
    variant: str
    device: str = "cpu"  # another device has roofs only if a backend probes it
    steps: tuple[StepFacts, ...] = ()  # empty if the runtime cannot time them
    compile_seconds: float = 0.0  # the part of opening spent compiling or loading compiled code
    notes: tuple[str, ...] = ()
    rounds_activations: bool = False  # it rounds float activations to int8 before products
    floats: str | None = None  # the type to which it converted the model's floats: fp16, TF32, int8...
    times_steps: bool = True  # False if it knows its steps, but not how long each takes


@dataclass(frozen=True)
class Model:
    """What a runtime is asked to open."""

    spec: "ModelSpec"
    seed: int = 0  # seeds the weights of a built-in or retyped model
    provider: str | None = None  # ONNX Runtime's execution provider

    @cached_property
    def graph(self) -> "Graph":
        return self.spec.graph()

    def onnx(self) -> "ModelProto":
        """Returns a new copy, with up to 2 GiB of weights. A tag in each node's name identifies its layer."""
        return self.lazy_onnx().whole()

    def lazy_onnx(self) -> "LazyModel":
        """Like `onnx`, but with no size limit, because the weights are not loaded yet."""
        from tierbench.runtimes.onnx_models import standard_model, tag_layers

        model = standard_model(self.spec, self.seed)
        tag_layers(model.proto, self.graph)
        return model

    def attribute(self, nodes: Sequence[Executed]) -> Attribution:
        """Matches the nodes that the runtime executes, in running order, to the model's layers."""
        from tierbench.runtimes.attribution import attribute

        return attribute(self.graph, nodes)


class Session(ABC):
    """A network that is ready to run.

    Timing `compute` alone gives the compute latency. Adding `load` and `fetch` gives the system latency.

    One thread uses a session at a time. `compute` releases the GIL for its long parts, so that several
    sessions can run side by side.
    """

    facts: SessionFacts

    @abstractmethod
    def load(self, inputs: Sequence[Array]) -> None:
        """Takes inputs in the model's own order, types and layout, and converts and transfers them."""

    @abstractmethod
    def compute(self) -> None:
        """Runs on the loaded inputs, which stay loaded. It may return before the device has finished."""

    @abstractmethod
    def fetch(self) -> list[Array]:
        """Waits for the outputs, and returns them as the model declares them.

        The next run may overwrite them.
        """

    def time(self, runs: int) -> float | None:
        """Returns the seconds of `runs` computes by its own clock, or None to let the backend time them."""
        return None

    def profile(self) -> list[float]:
        """Runs once on the loaded inputs, and returns the seconds of each of `facts.steps` in that run."""
        return []

    def profiles(self) -> list[list[float]]:
        """Returns the profiles of one or more runs. Override it if several cost no more than one."""
        return [self.profile()]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        self.load(inputs)
        self.compute()
        return self.fetch()


class Runtime(ABC):
    """A library that runs whole networks. It must use at most `options.threads` threads."""

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def open(self, model: Model) -> Session:
        """Raises NotImplementedError, with the reason, for a model that it cannot run."""

    def versions(self) -> dict[str, str]:
        """Returns the version of each library that does the work, by name."""
        return {}
