"""What runs on a host: the functions that its Dask worker is asked to call, and the process of one job.

The functions return quickly, as they run in the worker's event loop. A job is this module run as a program,
with a lease that each call renews by writing a byte to the job's standard input. So the job ends by itself
if the worker dies or hangs, or if the client stops polling.
"""

import contextlib
import fcntl
import json
import os
import platform
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tierbench.errors import InputError
from tierbench.scratch import scratch_folder
from tierbench.wording import plural

_HOST_NAME_VARIABLE = "TIERBENCH_HOST"
# The names of the files in a job's folder. The last three are also the keys of a report.
_FILES, _REQUEST, _LOG = "files", "request", "log"
_PROGRESS, _RESULTS, _OUTCOME = "progress", "results", "outcome"

_STOP_SECONDS = 3.0
_GRACE_SECONDS = 2.0  # for the measuring workers to shut down cleanly
_PROGRESS_INTERVAL_SECONDS = 0.2

local_name: ContextVar[str] = ContextVar("local_name")  # the name of the --local node being called


@dataclass
class _RunningJob:
    folder: Path
    process: "subprocess.Popen[bytes]"
    cleanup: contextlib.ExitStack
    sent_stamp: tuple[int, int] | None = None  # the inode and mtime of the results file last sent


_jobs: dict[str, _RunningJob] = {}


def identify() -> str:
    """Returns JSON with this host's name, machine identifier, kind of hardware and tierbench version."""
    from tierbench.host.facts import read_host
    from tierbench.host.limits import read
    from tierbench.measure.records.gather import version

    host = read_host()
    cards = [
        line.removeprefix("Model:").strip()
        for path in Path("/proc/driver/nvidia/gpus").glob("*/information")
        for line in read(path).splitlines()
        if line.startswith("Model:")
    ]
    identity = {
        "name": _host_name(),
        # Containers on one machine have names of their own, but share a kernel.
        "machine": read(Path("/proc/sys/kernel/random/boot_id")).strip() or platform.node(),
        "kind": ", ".join([host.cpu, plural(host.threads, "thread"), *sorted(cards)]),
        "version": version(),
    }
    return json.dumps(identity)


def start(token: str, lease_seconds: float) -> None:
    """Starts the process of the job that `token` identifies. The process then waits for `begin`."""
    for earlier, job in list(_jobs.items()):
        if job.process.poll() is not None and not job.folder.exists():  # its lease ran out
            stop(earlier)
    import_path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {_HOST_NAME_VARIABLE: _host_name(), "PYTHONPATH": import_path}
    environment.pop("MALLOC_TRIM_THRESHOLD_", None)  # Dask's nanny sets it, and it slows whatever allocates
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(scratch_folder("tierbench-fleet-"))
        (folder / _FILES).mkdir()
        with (folder / _LOG).open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(folder), str(lease_seconds)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=folder,
                env=environment,
                start_new_session=True,
            )
        assert process.stdin
        os.set_blocking(process.stdin.fileno(), False)
        _jobs[token] = _RunningJob(folder, process, cleanup.pop_all())


def receive(token: str, name: str, chunk: bytes) -> None:
    """Appends a chunk to one of the job's input files."""
    path = _renew_lease(token).folder / _FILES / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(chunk)


def begin(token: str, request: str) -> None:
    """Hands the job its request, which starts the measurements."""
    _write_atomically(_renew_lease(token).folder / _REQUEST, request)


def report(token: str) -> str:
    """Returns JSON with the job's progress, its results if they are new, and its outcome if it has ended."""
    job = _renew_lease(token)
    status = job.process.poll()
    # The outcome is read first, so that any results sent with it are the final ones.
    state = {name: _read_json(job.folder / name) for name in (_OUTCOME, _PROGRESS)}
    with contextlib.suppress(FileNotFoundError), (job.folder / _RESULTS).open(encoding="utf-8") as file:
        stat = os.fstat(file.fileno())
        if (stamp := (stat.st_ino, stat.st_mtime_ns)) != job.sent_stamp:
            job.sent_stamp, state[_RESULTS] = stamp, file.read()
    if status is not None and not state[_OUTCOME]:
        state[_OUTCOME] = {"status": "failed", "reason": _exit_reason(job, status)}
    return json.dumps(state)


def stop(token: str) -> None:
    if job := _jobs.pop(token, None):
        assert job.process.stdin
        job.process.stdin.close()
        for _ in range(2):
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.process.wait(_STOP_SECONDS)
            job.process.kill()
        job.cleanup.close()


def _write_atomically(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _host_name() -> str:
    return local_name.get(os.environ.get(_HOST_NAME_VARIABLE) or platform.node())


def _renew_lease(token: str) -> _RunningJob:
    job = _jobs[token]
    assert job.process.stdin
    with contextlib.suppress(BrokenPipeError):
        job.process.stdin.write(b".")
    return job


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None


def _exit_reason(job: _RunningJob, status: int) -> str:
    if not job.folder.exists():
        return "its job stopped, because it was not polled for too long; raise --patience"
    last_line = (job.folder / _LOG).read_text(errors="replace").strip().splitlines()[-1:]
    cause = f"signal {-status}" if status < 0 else f"exit status {status}"
    return "; it last printed: ".join([f"its job ended with {cause}", *last_line])


def _run_job(folder: Path, lease_seconds: float) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a batch system may have left it ignored
    watcher = threading.Thread(target=_watch_lease, args=(folder, lease_seconds), daemon=True)
    with contextlib.suppress(KeyboardInterrupt):
        watcher.start()
        while not (folder / _REQUEST).exists():
            time.sleep(0.05)
        _write_atomically(folder / _OUTCOME, json.dumps(_run_suite(folder)))
        watcher.join()  # stay alive until the client has fetched the results
    _clean_up_and_exit(folder)


def _run_suite(folder: Path) -> dict[str, str]:
    from tierbench.features.fleet.jobs import SUITES, unpack_request

    suite, models, keywords = unpack_request((folder / _REQUEST).read_text(encoding="utf-8"))
    report_progress = _progress_writer(folder / _PROGRESS)
    os.chdir(folder / _FILES)
    try:
        with _machine_lock(report_progress):
            SUITES[suite](*models, output=folder / _RESULTS, progress=report_progress, **keywords)
    except InputError as error:
        return {"status": "refused", "reason": str(error)}
    return {"status": "done"}


def _progress_writer(path: Path) -> Callable[[Any], None]:
    written_at = -_PROGRESS_INTERVAL_SECONDS

    def report_progress(progress: tuple[str, float]) -> None:
        nonlocal written_at
        if (now := time.monotonic()) - written_at >= _PROGRESS_INTERVAL_SECONDS:
            written_at = now
            _write_atomically(
                path, json.dumps({"phase": progress[0], "done": progress[1], "at_seconds": now})
            )

    return report_progress


@contextlib.contextmanager
def _machine_lock(report_progress: Callable[[Any], None]) -> Iterator[None]:
    """Takes a lock on the whole machine, so that no other fleet's job, of any user, runs at the same time."""
    path = Path(tempfile.gettempdir(), "tierbench-fleet.lock")
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o644)
    with path.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            report_progress(("waiting for another fleet's job", 0))
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _watch_lease(folder: Path, lease_seconds: float) -> None:
    """Ends the job when its standard input closes, or stays silent for `lease_seconds`."""
    while select.select([0], [], [], lease_seconds)[0] and os.read(0, 4096):
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
    time.sleep(_GRACE_SECONDS)
    _clean_up_and_exit(folder)


def _clean_up_and_exit(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    _run_job(Path(sys.argv[1]), float(sys.argv[2]))
