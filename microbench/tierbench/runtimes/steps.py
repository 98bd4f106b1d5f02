"""Describes the steps of a session, and the nodes that a library executes."""

from collections.abc import Sequence
from dataclasses import dataclass

from tierbench.wording import listing

# How the `fallback` of a step starts, if the executor left it to ONNX Runtime.
DELEGATED = "timed in ONNX Runtime, not on this backend's kernels"


@dataclass(frozen=True)
class StepFacts:
    """One step of a session's run, such as a fused layer or a change of layout."""

    name: str
    kind: str  # a layer kind; `conversion` for a change of layout, `transfer` for a copy between devices
    layers: tuple[str, ...]  # the graph's layers that it computes; empty for a step that the runtime added
    variant: str
    # The operations and bytes as really executed and stored; None if a library does not report them.
    executed_ops: int | None = None
    weight_bytes: int | None = None
    read_bytes: int | None = None
    written_bytes: int | None = None
    fallback: str | None = None  # why it runs on the CPU or in ONNX Runtime, and not where it was asked to
    layout: str | None = None  # a library's name for the layout that it works in, if not the model's own
    unsimulated: bool = False  # in a simulated run it ran on the host, and so has no time
    precision: str | None = None  # what a library really computes it in, if known

    @property
    def is_delegated(self) -> bool:
        return (self.fallback or "").startswith(DELEGATED)


def delegated_notes(steps: Sequence[StepFacts], seconds: Sequence[float]) -> list[str]:
    """Returns a note on how much of a profiled run was ONNX Runtime's, if any was."""
    spent = [(each, step.name) for step, each in zip(steps, seconds, strict=True) if step.is_delegated]
    if not (spent and sum(seconds)):
        return []
    percent = 100 * sum(each for each, _ in spent) / sum(seconds)
    names = listing((name for _, name in sorted(spent, reverse=True)), most=3)
    return [
        f"ONNX Runtime ran {len(spent)} of its {len(steps)} steps, in {percent:.3g}% of its time: {names}."
    ]


@dataclass(frozen=True)
class Executed:
    """A node of the optimised graph that a library really executes."""

    name: str
    operator: str
    variant: str
    origin: str  # text that holds the names of the ONNX nodes that it computes, with their tags
    fallback: str | None = None
    opaque: bool = False  # a part of the graph that a provider compiled, and that names none of its layers
    layout: str | None = None
    precision: str | None = None  # products only: a float type, or int8 for any integers


@dataclass(frozen=True)
class Attribution:
    """A library's nodes, grouped into steps."""

    steps: tuple[StepFacts, ...]
    step_of_node: tuple[int, ...]

    def step_seconds(self, node_seconds: Sequence[float]) -> list[float]:
        seconds = [0.0] * len(self.steps)
        for step, spent in zip(self.step_of_node, node_seconds, strict=True):
            seconds[step] += spent
        return seconds
