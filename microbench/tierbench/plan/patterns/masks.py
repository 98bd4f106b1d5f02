"""Recognises constant attention masks that are empty, causal or a sliding window."""

from functools import cached_property
from typing import TypeAlias

import numpy as np

from tierbench.errors import InputError
from tierbench.graph import Graph, Value, Weights

# A score that is lowered by this much has no share of a softmax in fp32. BERT's masks use just this value.
HIDDEN = -1e4
# The least and the greatest (key - query) that is visible. None means no limit.
Band: TypeAlias = tuple[int | None, int | None]


class ConstantMasks:
    """Examines each constant mask once. It opens the weights only for a mask that has no `data`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._bands: dict[object, Band | None] = {}

    def band(self, mask: Value, kind: str, queries: int, keys: int) -> Band | None:
        """Returns the band that a mask leaves visible, or None if it does anything else."""
        key = mask.name, kind, queries, keys
        if key not in self._bands:
            self._bands[key] = self._find_band(mask, kind, queries, keys)
        return self._bands[key]

    @cached_property
    def _weights(self) -> Weights | None:
        return self._graph.open_weights(0) if self._graph.open_weights else None

    def _find_band(self, mask: Value, kind: str, queries: int, keys: int) -> Band | None:
        try:
            values = self._weights[mask.name] if mask.data is None and self._weights else mask.data
        except (NotImplementedError, InputError):  # a model can be planned without its weights
            return None
        if values is None:
            return None
        visible = np.atleast_2d(values != 0 if kind == "keep" else values == 0)
        if visible.all():
            return None, None
        if kind == "add" and not (visible | (values <= HIDDEN)).all():
            return None
        planes = visible.reshape(-1, *visible.shape[-2:])
        plane, rows = np.broadcast_to(planes[0], (queries, keys)), np.arange(queries)
        if not ((planes == planes[0]).all() and plane.any(axis=1).all()):
            return None
        earliest = int((plane.argmax(axis=1) - rows).min())
        latest = int((keys - 1 - plane[:, ::-1].argmax(axis=1) - rows).max())
        in_band = np.tri(queries, keys, latest, bool) & ~np.tri(queries, keys, earliest - 1, bool)
        if not np.array_equal(plane, in_band):
            return None
        return earliest if earliest > 1 - queries else None, latest if latest < keys - 1 else None
