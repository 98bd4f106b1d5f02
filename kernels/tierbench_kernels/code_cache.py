"""Where compiled kernels are kept between runs."""

import hashlib
import os
import platform
import tempfile
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path


def cache_folder(backend: str, facts: Iterable[str], sources: Iterable[Path]) -> Path:
    """Creates and returns a cache folder that is unique to this backend, these facts and these sources.

    `facts` must name the CPU, its features and the compiler's version, so that hosts can share a home folder.
    It lies under TIERBENCH_CACHE, or else the user's cache folder. Where that cannot be written, it lasts
    for this process alone.
    """
    digest = hashlib.sha256("\0".join([platform.machine(), platform.python_version(), *facts]).encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    name = f"{backend}-{digest.hexdigest()[:16]}"
    try:
        folder = _root() / name
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder
        pass
    folder = Path(_temporary_root().name, name)
    folder.mkdir(exist_ok=True)
    return folder


def keep(path: Path, contents: bytes) -> None:
    """Writes a file atomically. Errors such as a full disk are ignored, as the next process can remake it."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        try:
            draft.write_bytes(contents)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _root() -> Path:
    if chosen := os.environ.get("TIERBENCH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tierbench")


@cache
def _temporary_root() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tierbench-")
