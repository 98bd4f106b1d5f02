"""Validates a TOML file with a pydantic model. Keys may be in any letter case and spacing."""

import difflib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError
from pydantic_core import PydanticCustomError

from tierbench.errors import InputError
from tierbench.reading import read_text
from tierbench_kernels.text import parse_toml

MAX_FILE_BYTES = 2**18
# These replace pydantic's messages, which name Python's types.
_ADVICE_BY_ERROR_TYPE = {
    "bool_type": "write true or false, without quotes",
    "dict_type": "it must be a table, under a [heading]",
    "float_type": "write a number, without quotes",
    "is_instance_of": "write a date without quotes, such as 2026-01-31",
    "list_type": "write a list in square brackets",
    "missing": "this key is required",
    "string_type": "write text in quotes",
}
Text = Annotated[str, BeforeValidator(str)]  # any value, read as text


class Table(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


_Table = TypeVar("_Table", bound=Table)


def read_toml(path: Path, what: str, model: type[_Table]) -> _Table:
    """Reads and validates a TOML file. `what` describes it in errors, as in "a device's TOML file"."""
    text = read_text(path, what, MAX_FILE_BYTES)
    try:
        return model.model_validate(parse_toml(text))
    except ValidationError as error:
        raise InputError(_error_message(error, path, text)) from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _error_message(error: ValidationError, path: Path, text: str) -> str:
    """Names the file, the key and the cause of the first error."""
    first = error.errors()[0]
    key, value, context = ".".join(map(str, first["loc"])), first["input"], first.get("ctx", {})
    cause = _ADVICE_BY_ERROR_TYPE.get(first["type"]) or str(context.get("error", first["msg"])).replace(
        "Input", "it", 1
    )
    if isinstance(value, dict):
        message = f"{key}: {cause}" if key else cause
        spelling = context.get("key", key)
    else:
        message = f"{key} is {repr(value)[:40]}; {cause}"
        spelling = str(value)
    # tomllib keeps no line numbers, so the line is named only if the key or value occurs on just one.
    pattern = re.compile(rf"(?<![\w.,]){re.escape(spelling[:200])}(?!\w)")
    lines = [n for n, line in enumerate(text.split("\n"), 1) if pattern.search(line.partition("#")[0])]
    return f"{path}, line {lines[0]}: {message}" if spelling and len(lines) == 1 else f"{path}: {message}"


def standard_keys(
    table: object,
    keys: Collection[str],
    synonyms: Mapping[str, str] | None = None,
    misplaced: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Returns the table with its keys spelled as in `keys`. Raises ValueError if one is unknown or repeated.

    `misplaced` has the advice for each key that belongs in another table.
    """
    if not isinstance(table, dict):
        raise ValueError(_ADVICE_BY_ERROR_TYPE["dict_type"])
    meanings = {**(synonyms or {}), **{key: key for key in keys}}
    spellings = {re.sub("[ _-]", "", word): key for word, key in meanings.items() if key in keys}
    normalized = {}
    for given, value in table.items():
        plain = re.sub("[ _-]", "", given.lower())
        key = spellings.get(plain) or spellings.get(plain.removesuffix("s"))
        if key is None:
            close = difflib.get_close_matches(given[:200].lower(), keys, 1, 0.8)
            advice = f"did you mean {close[0]}?" if close else f"choose from {', '.join(keys)}"
            advice = (misplaced or {}).get(given.lower(), advice)
            raise _key_error(given, f"unknown key {given[:40]!r}; {advice}")
        if key in normalized:
            raise _key_error(given, f"{key} is given twice; keep one")
        normalized[key] = value
    return normalized


def _key_error(key: str, cause: str) -> PydanticCustomError:
    return PydanticCustomError("key", "{error}", {"key": key, "error": cause})
