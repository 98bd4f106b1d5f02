"""Reads saved documents, and writes files so that no earlier one is lost and none is left half written."""

import contextlib
import errno
import fcntl
import itertools
import json
import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from tierbench.errors import InputError
from tierbench.reading import first_fault, read_json, within_memory
from tierbench.results.paths import without_paths
from tierbench.results.schema import FORMAT, Results

MAX_FILE_BYTES = 2**30
_Document = TypeVar("_Document", bound=BaseModel)
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOCK_TRIES = 20
_log = logging.getLogger("tierbench")
_last_written: dict[
    str, object
] = {}  # by requested path, the identity of the file that this process last wrote


def to_json(document: BaseModel) -> str:
    return json.dumps(without_paths(document).model_dump(), allow_nan=False) + "\n"


def read_results(path: str | os.PathLike[str]) -> Results:
    data = read_saved(path)
    if "records" not in data and data.keys() - Results.model_fields.keys():
        raise InputError(f"{path}: this file holds no measurements; give a results file")
    return validated(Results, data, path)


def read_saved(path: str | os.PathLike[str]) -> Mapping[str, object]:
    """Reads a saved document's JSON.

    Raises InputError for a newer format, or a kind that no command reads.
    """
    data = read_json(Path(path), "a file that -o saved", MAX_FILE_BYTES)
    version = data.get("format") if isinstance(data, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(
            f"{path}: not a tierbench results file, as it has no format number "
            "(the output of `devices`, `backends` or `inspect` cannot be read back)"
        )
    if version > FORMAT:
        raise InputError(
            f"{path}: format {version} is newer than this tierbench's {FORMAT}; upgrade tierbench"
        )
    if "fleet" in data:
        raise InputError(f"{path}: this is a fleet's summary; give the results files in hosts/")
    if "workload_statistics" in data or "disclosure" in data:
        raise InputError(f"{path}: this is the output of `synth`; give the file that its --report saves")
    assert isinstance(data, dict)
    return data


def validated(kind: type[_Document], data: Mapping[str, object], path: str | os.PathLike[str]) -> _Document:
    try:
        with within_memory(Path(path)):
            return kind.model_validate(data)
    except ValidationError as error:
        raise InputError(f"{path}: a damaged results file: {first_fault(error)}") from error


class Output:
    """The files that one command writes. Their paths are checked first, before anything is measured.

    The first write renames any earlier files of these names, as from a.json to a.1.json. A file is only
    ever replaced by the `Output` that wrote or adopted it.
    """

    def __init__(self, *paths: str | os.PathLike[str], flag: str = "-o") -> None:
        self.paths = [_checked_output_path(Path(path), flag) for path in paths]
        self._requested_paths = list(self.paths)
        self._own_files: dict[int, object] = {}  # by index, the identity of each file that this object wrote

    def adopt(self) -> None:
        """Treats the first file as written by this run, so that --resume may replace it."""
        import psutil

        self._own_files[0] = _file_identity(self.paths[0])
        # A process that was killed while writing leaves its partial file behind.
        for partial in self.paths[0].parent.glob(".tierbench-*.partial"):
            writer = partial.stem.removeprefix(".tierbench-")
            if writer.isdecimal() and not psutil.pid_exists(int(writer)):
                partial.unlink(missing_ok=True)

    def write(self, text: str | bytes, index: int = 0) -> None:
        path = self.paths[index]
        partial = path.with_name(f".tierbench-{os.getpid()}.partial")
        try:
            try:
                with partial.open("wb") as file:
                    file.write(text if isinstance(text, bytes) else text.encode(errors="replace"))
                    file.flush()
                    os.fsync(file.fileno())  # some file systems report a full disk only now
                with _locked(path.parent):
                    self._free_the_name(index)
                    self._own_files[index] = _file_identity(partial.replace(self.paths[index]))
                _last_written[os.path.realpath(self._requested_paths[index])] = self._own_files[index]
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            fix = "; free some space" * (error.errno in _NO_SPACE_ERRNOS)
            raise InputError(f"{path}: cannot be written: {error.strerror}{fix}") from error

    def _free_the_name(self, index: int) -> None:
        for each in self._own_files:
            self._follow_rename(each)
        if index not in self._own_files:
            _back_up_existing([self.paths[index]] if self._own_files else self.paths)

    def _follow_rename(self, index: int) -> None:
        """If another command has renamed our file and taken its name, switches to the renamed file."""
        path, requested = self.paths[index], self._requested_paths[index]
        if _file_identity(path) in (self._own_files[index], None):
            return
        number = _backup_number_of(requested, self._own_files[index]) or _unused_number(self._requested_paths)
        # Files not yet written get the same number.
        for each in {index, *(range(len(self.paths)) - self._own_files.keys())}:
            self.paths[each] = _numbered_path(self._requested_paths[each], number)
        _log.warning("something else has written %s, so this goes to %s", path, self.paths[index])


def current_path(path: str | os.PathLike[str]) -> Path:
    """Returns the current path of the file that this process wrote to `path`, in case it was renamed."""
    real = Path(os.path.realpath(path))
    identity = _last_written.get(str(real))
    number = identity is not None and _file_identity(real) != identity and _backup_number_of(real, identity)
    return _numbered_path(real if Path(path).is_symlink() else Path(path), number) if number else Path(path)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks a folder, if its file system can, so that two commands never both find a name free."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            for _ in range(_LOCK_TRIES):  # tierbench never holds the lock longer, so then go on without it
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.01)
        yield


def _file_identity(path: Path) -> object:
    """Returns a value that identifies a file even after it is renamed, or None if it does not exist."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _numbered_path(path: Path, number: int) -> Path:
    return path.with_name(f"{path.stem}.{number}{path.suffix}")


def _backup_number_of(path: Path, identity: object) -> int | None:
    """Returns N if the file with this identity has been renamed to NAME.N.SUFFIX, and otherwise None."""
    name = re.compile(rf"{re.escape(path.stem)}\.([1-9][0-9]*){re.escape(path.suffix)}")
    found = (match for each in path.parent.glob("*") if (match := name.fullmatch(each.name)))
    return next(
        (int(match[1]) for match in found if _file_identity(path.with_name(match[0])) == identity), None
    )


def _unused_number(paths: Sequence[Path]) -> int:
    return next(n for n in itertools.count(1) if not any(_numbered_path(path, n).exists() for path in paths))


def _back_up_existing(paths: Sequence[Path]) -> None:
    free = _unused_number(paths)
    for path in paths:
        if path.exists() and path.stat().st_size:
            path.rename(_numbered_path(path, free))
            _log.warning("kept the earlier %s as %s", path.name, _numbered_path(path, free))


def _checked_output_path(given: Path, flag: str) -> Path:
    if str(given) == "-":
        raise InputError(f"{flag} -: give the name of a file; --json prints to standard output")
    try:
        if given.exists() and not given.is_file():
            raise InputError(
                f"{given}: is a folder or a device; give {flag} the name of a file, or end it in /"
            )
        path = Path(os.path.realpath(given)) if given.is_symlink() else given
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        cause = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"{given}: cannot be written: {cause}; choose another {flag}") from error
    return path
