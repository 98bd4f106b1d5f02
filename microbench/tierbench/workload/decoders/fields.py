"""A config.json's fields, each checked as it is asked for."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tierbench.errors import InputError
from tierbench.reading import read_json

_MAX_FILE_BYTES = 2**22
_LARGEST_SIZE = 2**24
_FIX = "use the config.json that comes with the model"


class Fields:
    """A field that is null is taken as absent, except by `get`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._values: Mapping[str, Any] = read_json(path, "a Hugging Face config.json", _MAX_FILE_BYTES)
        if not isinstance(self._values, dict):
            raise self.error("this JSON is not a table of fields")

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def size(
        self, *spellings: str, default: int | None = None, least: int = 1, most: int = _LARGEST_SIZE
    ) -> int:
        key = next((key for key in spellings if self.get(key) is not None), None)
        if key is None:
            if default is None:
                raise self.error(f"{spellings[0]!r} is missing")
            return default
        value = self.get(key)
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            raise self.misfit(key, f"a whole number from {least} to {most:,}")
        return int(value)

    def flag(self, key: str, default: bool = False) -> bool:
        if self.get(key) not in (None, True, False):
            raise self.misfit(key, "true or false")
        return default if self.get(key) is None else bool(self.get(key))

    def word(self, *spellings: str) -> str | None:
        key = next((key for key in spellings if self.get(key) is not None), None)
        if key and not isinstance(self.get(key), str):
            raise self.misfit(key, "text")
        return self.get(key) if key else None

    def words(self, key: str) -> list[str]:
        found = self.get(key) or []
        if not isinstance(found, list) or not all(isinstance(each, str) for each in found):
            raise self.misfit(key, "a list of names")
        return found

    def misfit(self, key: str, wanted: str) -> InputError:
        return self.error(f"{key!r} must be {wanted}, not {json.dumps(self.get(key)):.60}")

    def error(self, cause: str, fix: str = _FIX) -> InputError:
        return InputError(f"{self.path}: {cause}; {fix}")
