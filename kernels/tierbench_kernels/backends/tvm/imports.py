"""Keeps TVM from importing modules that take seconds, and that nothing here uses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import cast


@contextmanager
def standing_in(name: str, module: ModuleType | None) -> Iterator[None]:
    """Temporarily makes importing `name` give `module`, or fail if that is None.

    It does nothing if `name` is already imported.
    """
    if name in sys.modules:
        yield
        return
    sys.modules[name] = cast(ModuleType, module)
    try:
        yield
    finally:
        del sys.modules[name]
