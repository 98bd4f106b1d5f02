"""The errors that users are meant to see."""

from typing import Any


class InputError(ValueError):
    """Bad input. The message is one line that names the input, the cause and the fix."""


class UnsavedError(InputError):
    """A run finished, but a file of it could not be written. `results` holds all that it measured."""

    def __init__(self, message: str, results: Any = None) -> None:
        super().__init__(message)
        self.results = results
