"""Temporary folders for copies of a user's model, which are removed however the process ends."""

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def scratch_folder(prefix: str = "tierbench-") -> Iterator[Path]:
    """Makes a temporary folder that only this user can enter."""
    folder = Path(tempfile.mkdtemp(prefix=prefix)).absolute()
    with guard('rm -rf -- "$1"', str(folder)):
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # a second Ctrl-C may cut this short


@contextlib.contextmanager
def scratch_tempdir() -> Iterator[Path]:
    """Redirects `tempfile` to a scratch folder, for a library that cannot be told where to write."""
    with scratch_folder() as folder:
        earlier, tempfile.tempdir = tempfile.tempdir, str(folder)
        try:
            yield folder
        finally:
            tempfile.tempdir = earlier


@contextlib.contextmanager
def guard(script: str, *arguments: str) -> Iterator[None]:
    """Runs a cleanup shell script if the block raises or this process is killed, even by SIGKILL.

    A background shell runs the script unless it reads "done" from its input. It has its own session and
    ignores SIGHUP, SIGINT and SIGTERM, so it outlives this process.
    """
    shell_code = f"trap '' HUP INT TERM; read -r line; [ \"$line\" = done ] || {script}"
    try:
        shell = subprocess.Popen(
            ["/bin/sh", "-c", shell_code, "guard", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except FileNotFoundError:  # a container image without a shell
        shell = None
    line = b"\n"  # closing the pipe is not enough if a forked child also has it open
    try:
        yield
        line = b"done\n"
    finally:
        if shell:
            shell.communicate(line)
