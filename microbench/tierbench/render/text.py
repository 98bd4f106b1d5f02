"""Formats numbers, units and names for people to read."""

import unicodedata

UNKNOWN = "-"
_ROUND_UP_SHARE = 0.9995  # a value this close to a larger unit uses it: "1.00 s", not "1,000 ms"
_ORDINARY_FIRST_WORDS = ("a", "all", "it", "its", "no", "retyped", "roofs", "the", "weights")


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a user's file cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(ascii(each)[1:-1] if unicodedata.category(each)[0] == "C" else each for each in text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def shorten(text: str, width: int) -> str:
    """Cuts text from the left to fit `width`, since the names of a network's layers differ at the end."""
    from rich.cells import cell_len  # imported late, to keep --help fast

    if cell_len(text) <= width:
        return text
    end = text[2 - width :]
    while cell_len(end) > width - 2:
        end = end[1:]
    return f"..{end}"


def figure(value: float | None) -> str:
    """Formats a number to three significant digits, or from 100 up as a whole number: "1.50", "1,234"."""
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if value >= 99.95 or value == 0 else f"{value:#.3g}"


def duration(seconds: float | None) -> str:
    return UNKNOWN if seconds is None else _with_prefix(seconds, "s")


def duration_range(seconds: tuple[float, float] | None) -> str:
    if seconds is None:
        return UNKNOWN
    low, high = map(duration, seconds)
    return f"{low.removesuffix(high[high.index(' ') :])} to {high}"


def signed(seconds: float | None) -> str:
    """Formats a difference in time with its sign, such as "+1.50 ms"."""
    return UNKNOWN if seconds is None else ("-" if seconds < 0 else "+") + duration(abs(seconds))


def energy(joules: float | None) -> str:
    return UNKNOWN if joules is None else _with_prefix(joules, "J")


def _with_prefix(value: float, unit: str) -> str:
    prefixes = (("", 1.0), ("m", 1e-3), ("u", 1e-6))
    prefix, size = next((each for each in prefixes if value >= _ROUND_UP_SHARE * each[1]), ("n", 1e-9))
    return f"{figure(value / size)} {prefix}{unit}"


def count(value: float) -> str:
    """Formats a quantity with an SI prefix from 1,000 up, such as "4.10 G"."""
    for prefix, size in (("T", 10**12), ("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if value >= _ROUND_UP_SHARE * size:
            return f"{figure(value / size)} {prefix}"
    return str(value) if isinstance(value, int) else figure(value)


def rate(per_second: float | None) -> str:
    return count(per_second) if per_second and per_second >= 1e5 else figure(per_second)


def size(size_bytes: int | None) -> str:
    if size_bytes is None:
        return UNKNOWN
    return f"{size_bytes} B" if size_bytes < 1000 else f"{count(size_bytes)}B"


def capacity(size_bytes: int) -> str:
    """Formats a cache or memory size in binary units, as vendors quote it."""
    return f"{size_bytes / 2**20:.4g} MiB" if size_bytes >= 2**20 else f"{size_bytes / 2**10:.4g} KiB"


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def score(share: float | None) -> str:
    """Formats an accuracy in percent with no % sign, so 0.7613 gives "76.13"."""
    return UNKNOWN if share is None else f"{100 * share:.2f}"


def sentence(note: str) -> str:
    """Adds a full stop, and capitalizes the first word if it is ordinary, and so not a name like "int8"."""
    capitalize = note.partition(" ")[0] in _ORDINARY_FIRST_WORDS
    return (note[:1].upper() + note[1:] if capitalize else note).removesuffix(".") + "."
