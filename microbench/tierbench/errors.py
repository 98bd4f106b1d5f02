"""The errors and warnings that users are meant to see."""

from typing import Any


class Message(str):
    """A warning or a note. To tell messages apart, call `code_of`; never match on the text."""

    code: str
    summary: str  # the text without case-specific details, so that similar messages can be merged

    def __new__(cls, text: str, code: str = "", summary: str | None = None) -> "Message":
        message = super().__new__(cls, text)
        message.code, message.summary = code, summary or text
        return message


def code_of(text: object) -> str:
    """Returns a message's code, or "" for a plain string such as a warning saved by version 0.1.0."""
    return text.code if isinstance(text, Message) else ""


def summary_of(text: str) -> str:
    return Message(text.summary, text.code) if isinstance(text, Message) else text


class InputError(ValueError):
    """Bad input. The message is one line that names the input, the cause and the fix."""


class DeviceError(InputError):
    """An invalid --device. `args[0]` is the message without the flag, for commands that have no --device."""

    def __str__(self) -> str:
        return f"--device {self.args[0]}"


class FixedBatchError(InputError):
    """A model cannot run at the requested batch size. `args[0]` is the message without the suggested fix."""

    def __str__(self) -> str:
        return f"{self.args[0]}; export the model with a dynamic batch axis, or drop --batch"


class UnsavedError(InputError):
    """A run finished, but an output file could not be written. `results` holds the measurements."""

    def __init__(self, message: str, results: Any = None) -> None:
        super().__init__(message)
        self.results = results
