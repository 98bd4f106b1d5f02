"""Decodes text and parses TOML, whatever editor saved them. All of tierbench's text input comes here."""

import re
import sys
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_DEPTH = 200
TOO_DEEP = f"the limit is {MAX_DEPTH} levels of nesting"
_INVISIBLE = "\ufeff\u200b\u2060\x1a"  # left by joining files, by web pages and by DOS
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp874", "cp932", "cp949", "gb18030", "big5hkscs"),
)
# Windows code pages use the same bytes for different letters. Below this confidence, chardet's guess would
# garble two short files in five.
_LEAST_CONFIDENCE = 0.05


def decode(content: bytes) -> str:
    """Decodes Unicode or a Windows code page, and ends every line in a line feed.

    Raises ValueError if the content is not text, or if it has too few words to tell its code page.
    """
    import chardet  # importing it takes 40 ms, which most commands need not spend

    guess = chardet.detect(
        content,
        max_bytes=len(content) + 1,
        include_encodings=_ENCODINGS,
        prefer_superset=True,
        compat_names=False,
    )
    if guess["encoding"] is None:
        raise ValueError("this is not text; give a text file")
    if guess["confidence"] < _LEAST_CONFIDENCE:
        raise ValueError("this is not UTF-8, and too few words tell its code page; save the file as UTF-8")
    text = content.decode(guess["encoding"], "replace")  # a log that is being written may be cut anywhere
    for character in _INVISIBLE:
        text = text.replace(character, "")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def parse_toml(text: str) -> dict[str, Any]:
    """Parses TOML. Raises ValueError if it is invalid or nested too deeply."""
    text = re.sub(r"(?m)^```\w*$", "", text.replace("\N{NO-BREAK SPACE}", " "))  # as pasted from a page
    for number, line in enumerate(text.split("\n"), 1):
        # tomllib's time and memory grow with the square of a dotted key's length.
        if line.count(".") > MAX_DEPTH and not line.lstrip().startswith("#"):
            raise ValueError(f"{TOO_DEEP}, and line {number} has more dots")
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(
            f"not valid TOML: {error}; words, figures with units and keys with spaces go in straight quotes, "
            "and numbers have no commas"
        ) from None
    check_depth(document)
    return document


def check_depth(document: object) -> None:
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        level = [part for each in containers for part in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(TOO_DEEP)
