"""Counts and lists of names as messages word them."""

from collections.abc import Iterable


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def listing(names: Iterable[str], most: int = 6, separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    listed = list(names)
    more = len(listed) - most
    return separator.join(listed[:most]) + f" and {more:,} more" * (more > 0)
