"""Opens input files within a size limit, and reads them as text or JSON."""

import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import ValidationError, from_json

from tierbench.errors import InputError
from tierbench_kernels.text import TOO_DEEP, check_depth, decode

MAX_JSON_VALUES = 50_000_000
_MAX_FAST_VALUES = 6_000_000  # pydantic's parser aborts the process when memory runs out
_ARCHIVE_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")  # zip (including .xlsx), .xls, gzip

_inputs: ContextVar[set[str]] = ContextVar("inputs")


@contextmanager
def noting_inputs() -> Iterator[None]:
    """Records every file that a command reads, so that none of its outputs overwrites one."""
    token = _inputs.set(set())
    try:
        yield
    finally:
        _inputs.reset(token)


def note_input(path: str | os.PathLike[str]) -> None:
    """Records a file that is read without `open_input`, or by another process."""
    _inputs.get(set()).add(os.fspath(path))


def noted_inputs() -> set[str]:
    return set(_inputs.get(()))


@contextmanager
def open_input(path: Path, what: str, limit_bytes: int) -> Iterator[BinaryIO]:
    """Opens a regular file of 1 to `limit_bytes` bytes. `what` names it in errors, as in "an ONNX file"."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise InputError(f"{path}: this is {kind}; give the path of {what}")
        if status.st_size == 0:
            raise InputError(f"{path}: the file is empty; give the path of {what}")
        if status.st_size > limit_bytes:
            raise InputError(
                f"{path}: the file has {status.st_size:,} bytes, and the limit for {what} is {limit_bytes:,}"
            )
        note_input(path)
        with path.open("rb") as file, within_memory(path):
            yield file
    except FileNotFoundError:
        raise InputError(f"{path}: no such file; give the path of {what}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None


@contextmanager
def within_memory(path: Path) -> Iterator[None]:
    """Turns a MemoryError in the block into an InputError that names the file."""
    try:
        yield
    except MemoryError:
        raise InputError(f"{path}: there is too little free memory to read it") from None


def first_fault(error: ValidationError) -> str:
    """Describes the first validation error, as in "records.3.seconds: Field required"."""
    first = error.errors()[0]
    return ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))


def read_text(path: Path, what: str, limit_bytes: int) -> str:
    with open_input(path, what, limit_bytes) as file:
        content = file.read()
        if content.startswith(_ARCHIVE_SIGNATURES):
            raise InputError(f"{path}: this is a workbook or an archive; save or unpack it as {what}")
        try:
            text = decode(content)
        except ValueError as error:
            raise InputError(f"{path}: {error}") from None
    if "\0" in text:
        raise InputError(f"{path}: this is not text; give the path of {what}")
    return text


def read_json(path: Path, what: str, limit_bytes: int) -> Any:
    """Parses a JSON file, and raises InputError if it is invalid or too large.

    pydantic's parser is tried first, because it is several times as fast. The standard parser handles what
    that one refuses: encodings other than UTF-8, and lone surrogates.
    """
    with open_input(path, what, limit_bytes) as file:
        content = file.read()
        value_count = sum(map(content.count, b",[{"))
        if value_count > MAX_JSON_VALUES:
            raise InputError(f"{path}: the limit for {what} is {MAX_JSON_VALUES:,} values")
        if value_count <= _MAX_FAST_VALUES:
            with suppress(ValueError):
                return from_json(content)
    del content
    text = read_text(path, what, limit_bytes)
    with within_memory(path):
        try:
            document = json.loads(text)
            check_depth(document)
        except json.JSONDecodeError as error:
            cause = f"{error.msg}: column {error.colno}"
            raise InputError(f"{path}, line {error.lineno}: not valid JSON ({cause}); give {what}") from None
        except RecursionError:
            raise InputError(f"{path}: {TOO_DEEP}") from None
        except ValueError as error:
            raise InputError(f"{path}: {error}") from None
    return document
