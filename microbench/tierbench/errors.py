"""The errors and warnings that users are meant to see."""

from typing import Any


class Message(str):
    """A warning or a note. Code that must tell one from another calls `code_of`, and never reads the text."""

    code: str
    summary: str  # the text without details that differ from case to case, so that such messages can merge

    def __new__(cls, text: str, code: str = "", summary: str | None = None) -> "Message":
        message = super().__new__(cls, text)
        message.code, message.summary = code, summary or text
        return message


def code_of(text: object) -> str:
    """A message's code. It is empty for a plain string, such as a warning that version 0.1.0 saved."""
    return text.code if isinstance(text, Message) else ""


def summary_of(text: str) -> str:
    return Message(text.summary, text.code) if isinstance(text, Message) else text


class InputError(ValueError):
    """Bad input. The message is one line that names the input, the cause and the fix."""


class DeviceError(InputError):
    """A bad device. Its argument is the message without the flag, for commands that have no --device."""

    def __str__(self) -> str:
        return f"--device {self.args[0]}"


class FixedBatchError(InputError):
    """A model cannot run at the batch size asked for. Its argument is the message without the fix."""

    def __str__(self) -> str:
        return f"{self.args[0]}; export the model with a dynamic batch axis, or drop --batch"


class UnsavedError(InputError):
    """A run finished, but a file of it could not be written. `results` holds all that it measured."""

    def __init__(self, message: str, results: Any = None) -> None:
        super().__init__(message)
        self.results = results
