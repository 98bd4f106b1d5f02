"""Formats counts and lists of names for messages."""

from collections.abc import Iterable


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def listing(names: Iterable[str], most: int = 6, separator: str = ", ") -> str:
    """Joins the first `most` names, and adds "and N more" for the rest."""
    listed = list(names)
    more = len(listed) - most
    return separator.join(listed[:most]) + f" and {more:,} more" * (more > 0)
