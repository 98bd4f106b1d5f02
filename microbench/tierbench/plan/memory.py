"""Computes the peak memory of a run's activations, and decides which of them share a buffer."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import accumulate

from tierbench.graph import Graph, Value


def peak_activation_bytes(graph: Graph, steps: Sequence[tuple[Sequence[Value], Sequence[Value]]]) -> int:
    """Returns the most bytes live at once, given each step's inputs and outputs. Views take no memory."""
    sources: dict[str, Value] = {}
    for layer in graph.layers:
        if layer.kind == "view":
            sources[layer.outputs[0].name] = sources.get(layer.inputs[0].name, layer.inputs[0])

    uses = [graph.inputs, *((*inputs, *outputs) for inputs, outputs in steps), graph.outputs]
    lifetimes: dict[Value, tuple[int, int]] = {}
    for step, values in enumerate(uses):
        for value in values:
            buffer = sources.get(value.name, value)
            lifetimes[buffer] = (lifetimes[buffer][0] if buffer in lifetimes else step, step)

    changes = [0] * (len(uses) + 1)
    for buffer, (first, last) in lifetimes.items():
        changes[first] += buffer.dense_bytes
        changes[last + 1] -= buffer.dense_bytes
    return max(accumulate(changes))


def share_buffers(spans: Sequence[tuple[int, int, int]]) -> tuple[list[int], list[int]]:
    """Returns the number of each tensor's buffer, and each buffer's bytes.

    A span is a tensor's first step, its last step and its bytes, and the spans are sorted by first step.
    A tensor takes the buffer that was freed last, which is the likeliest to still be in a cache.
    """
    chosen: list[int] = []
    sizes: list[int] = []
    buffers: list[tuple[int, int, int]] = []  # each one's last step, bytes and number; kept sorted
    for first, last, size in spans:
        if free := bisect_left(buffers, (first,)):
            _, _, number = buffers.pop(_closest_in_size(buffers, buffers[free - 1][0], size))
        else:
            number = len(sizes)
            sizes.append(0)
        sizes[number] = max(sizes[number], size)
        insort(buffers, (last, sizes[number], number))
        chosen.append(number)
    return chosen, sizes


def _closest_in_size(buffers: Sequence[tuple[int, int, int]], end: int, size: int) -> int:
    """Returns the index of the buffer nearest to `size`, among those last used at step `end`."""
    larger = bisect_left(buffers, (end, size))
    places = [
        place for place in (larger, larger - 1) if 0 <= place < len(buffers) and buffers[place][0] == end
    ]
    return min(places, key=lambda place: abs(buffers[place][1] - size))
