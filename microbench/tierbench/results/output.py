"""Writing files so that no earlier one is lost and none is ever half written."""

import errno
import itertools
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tierbench.errors import InputError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_log = logging.getLogger("tierbench")


class Output:
    """Files that one command writes, checked at once so that a bad path costs no measuring.

    The first write moves any earlier files of these names aside, all under the same number. A file is only
    ever replaced by the `Output` that wrote or adopted it.
    """

    def __init__(self, *paths: str | os.PathLike[str]) -> None:
        self.paths = [_writable(Path(path)) for path in paths]
        self._own: dict[int, object] = {}  # the identity of each file as it was left

    def adopt(self) -> None:
        """Take the first file for an earlier write of this same run."""
        import psutil

        self._own[0] = _identity(self.paths[0])
        for partial in self.paths[0].parent.glob(".tierbench-*.partial"):  # as a kill during a write leaves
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
                    os.fsync(file.fileno())  # some file systems tell of a full disk only now
                self._make_way(index)
                self._own[index] = _identity(partial.replace(self.paths[index]))
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            fix = "; free some space" * (error.errno in _NO_ROOM)
            raise InputError(f"{path}: cannot be written: {error.strerror}{fix}") from error

    def _make_way(self, index: int) -> None:
        path = self.paths[index]
        if index not in self._own:
            _keep_earlier([path] if self._own else self.paths)
        elif _identity(path) not in (ours := (self._own[index], None)):
            # Another command has taken the name. If it moved our file aside, we carry on there.
            numbered = (_numbered(path, number) for number in itertools.count(1))
            self.paths[index] = next(each for each in numbered if _identity(each) in ours)
            _log.warning("something else has written %s, so this goes to %s", path, self.paths[index])


def _identity(path: Path) -> object:
    """It survives a change of name."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _numbered(path: Path, number: int) -> Path:
    return path.with_name(f"{path.stem}.{number}{path.suffix}")


def _keep_earlier(paths: Sequence[Path]) -> None:
    free = next(n for n in itertools.count(1) if not any(_numbered(path, n).exists() for path in paths))
    for path in paths:
        if path.exists() and path.stat().st_size:
            path.rename(_numbered(path, free))
            _log.warning("kept the earlier %s as %s", path.name, _numbered(path, free))


def _writable(given: Path) -> Path:
    if str(given) == "-":
        raise InputError("-o -: give the name of a file; --json prints to standard output")
    try:
        if given.exists() and not given.is_file():
            raise InputError(f"{given}: is a folder or a device; give -o the name of a file")
        path = Path(os.path.realpath(given)) if given.is_symlink() else given
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        cause = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"{given}: cannot be written: {cause}; choose another -o") from error
    return path
