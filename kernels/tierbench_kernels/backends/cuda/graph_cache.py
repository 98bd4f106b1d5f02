"""Caches the CUDA graphs of timed calls, and drops each as soon as one of its calls is freed.

A graph holds raw addresses, so it must not be launched once a call's memory is freed. Holding the calls would
ensure that, but would also deny GPU memory to the next case, or to another process.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from tierbench_kernels.backend import Call

# The limit on calls over all cached graphs, as the driver keeps a few kilobytes for each launch in one.
MAX_CALLS = 1 << 16


class GraphCache:
    def __init__(self) -> None:
        # The keys are the calls' ids, and the least recently used entry comes first.
        self._entries: OrderedDict[tuple[int, ...], tuple[Any, list[weakref.ref[Call]]]] = OrderedDict()

    def get(self, calls: Sequence[Call], capture: Callable[[Sequence[Call]], Any]) -> Any:
        """Returns the cached graph of exactly these call objects, or makes one with `capture`."""
        key, entries = tuple(map(id, calls)), self._entries
        if key in entries:
            entries.move_to_end(key)
            return entries[key][0]
        graph, distinct = capture(calls), dict(zip(key, calls, strict=True)).values()
        try:
            weak_calls = [weakref.ref(call, lambda _: entries.pop(key, None)) for call in distinct]
        except TypeError:  # without a weak reference, a freed call's id could be reused unnoticed
            return graph
        entries[key] = graph, weak_calls
        while len(entries) > 1 and sum(map(len, list(entries))) > MAX_CALLS:
            entries.popitem(last=False)
        return graph
