"""Lets a keyword that takes a list take one value too, as its flag does."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

LISTS = frozenset(
    {"backends", "precisions", "threads", "batches", "contexts", "caches", "streams", "algorithms", "loadgen"}
    | {"gemms", "shapes", "problems", "proxies", "models", "weights", "hosts", "pes", "simds", "weight_words"}
)


@functools.cache
def public(function: Callable[..., object]) -> Callable[..., object]:
    """The function as the package exports it. Otherwise "int8" would be taken for a list of four letters."""

    @functools.wraps(function)
    def with_lists(*arguments: Any, **keywords: Any) -> object:
        lone = {name: [value] for name, value in keywords.items() if name in LISTS and _is_one(value)}
        return function(*arguments, **keywords | lone)

    with_lists.__module__ = "tierbench"  # where pickle and help() find it
    return with_lists


def _is_one(value: object) -> bool:
    return value is not None and (isinstance(value, str) or not isinstance(value, Iterable))
