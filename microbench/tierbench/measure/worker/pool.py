"""Starts a run's worker processes, lets one run at a time, and replaces any that die.

An idle thread pool spins, and would slow the next backend's case. So every worker but one is stopped.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, cast

from tierbench.measure import jobs
from tierbench.measure.jobs import JobError, KernelJob, NetworkJob, ProbeJob, Target, Task
from tierbench.measure.worker.sampling import SustainedRun
from tierbench.models.spec import ModelSpec
from tierbench.results.schema import Scenario
from tierbench.scratch import guard, scratch_folder
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Problem

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "TVM_NUM_THREADS",
)
# The reference runs in its own worker, so that its crashes and memory are not charged to a backend.
_REFERENCE_WORKER = Target("numpy")
_START_SECONDS = 120.0  # importing a large library from a cold disk
_MAX_WAIT_SECONDS = 1e6  # poll() overflows at about 2e6
# A request's time limit grows with its size, at rates that allow for a slow core running the reference.
_SLOWEST_OPS_PER_SECOND = 2e8
_SLOWEST_BYTES_PER_SECOND = 2e7
_BATCH_DECODE_SECONDS = 1.0  # allowed for each batch of a data set
_TILE_SEARCH_SECONDS = 120.0  # to try several tiles for one kernel, on a core as slow as a Jetson's
_SIMULATOR_BUILD_SECONDS = 900.0  # allows for a slow core
_SIMULATOR_TIMEOUT_FACTOR = 4  # simulations are admitted on an estimate, which a busy machine overruns
_REFERENCE_RUNS = 8  # a quantized network's reference runs several times
_LOADGEN_RUNS = 10  # LoadGen may insist on dozens of queries, each far quicker than its time limit


class Worker:
    """One process. Requests go over a socket, and whatever it prints goes to a file."""

    def __init__(self, target: Target) -> None:
        self.loaded: dict[jobs.Job, jobs.Prepared | jobs.Opened] = {}
        self.simulator_built = False
        self._log = _open_log()
        self._cleanup, environment = contextlib.ExitStack(), _environment(target)
        # A worker ends by SIGKILL, so its temporary files, such as a library's copy of a model, go in a
        # folder that is removed from here.
        with contextlib.suppress(OSError):  # a full disk
            environment["TMPDIR"] = str(self._cleanup.enter_context(scratch_folder()))
        ours, theirs = socket.socketpair()
        with ours, theirs:
            settings = {
                "parent": os.getpid(),
                "path": list(map(str, sys.path)),
                "socket": theirs.fileno(),
                "backend": target.spec.partition(":")[0],
                "cpus": target.cpus,
            }
            self._process = subprocess.Popen(
                [sys.executable, str(Path(__file__).with_name("boot.py")), json.dumps(settings)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
            )
            self._connection = Connection(ours.detach())
        # A worker dies with its parent, but compilers that it started do not, so a guard kills the group.
        self._cleanup.enter_context(guard('kill -s KILL -- "-$1"', str(self._process.pid)))

    @property
    def alive(self) -> bool:
        return not self._connection.closed

    def ask(self, timeout_seconds: float, method: str, *arguments: object) -> Any:
        timeout_seconds = min(timeout_seconds, _MAX_WAIT_SECONDS)
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(timeout_seconds):
                self.kill()
                reason = f"no answer in {timeout_seconds:.3g} s; if it is only slow, raise --timeout"
                raise JobError("failed", f"the worker hung: {reason}")
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise JobError("failed", f"the worker crashed: {self._cause_of_exit()}") from None
        if isinstance(reply, JobError):
            if reply.fatal:
                self.kill()
            raise reply
        return reply

    def wake(self) -> None:
        if self._process.poll() is not None:  # it was killed while stopped, which is no case's fault
            self.kill()
        self._signal(signal.SIGCONT)

    def sleep(self) -> None:
        """Stops the process with SIGSTOP, and returns once every thread has stopped."""
        if not self.alive:
            return
        self._signal(signal.SIGSTOP)
        with contextlib.suppress(ChildProcessError):
            if os.WIFSTOPPED(os.waitpid(self._process.pid, os.WUNTRACED)[1]):
                return
        self.kill()

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.kill()  # in case it had not yet made its process group
        self._process.wait()
        self._cleanup.close()
        self._connection.close()
        self._log.close()

    def _signal(self, number: signal.Signals) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def _cause_of_exit(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        last_line = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        self.kill()
        code = self._process.returncode
        cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"
        return "; it last printed: ".join([cause, *last_line])


def _open_log() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile()
    except OSError:  # on a full disk the worker's output is lost, but the run goes on
        return Path(os.devnull).open("w+b")


def _environment(target: Target) -> dict[str, str]:
    environment = os.environ | dict.fromkeys(_THREAD_VARIABLES, str(target.threads))
    if target.spec == "native":
        # Plain `native` gives the roofs that libraries are held to, so it always gets the widest
        # instruction set. A forced one arrives in the spec.
        environment.pop("TIERBENCH_ISA", None)
    return environment


class WorkerPool:
    """The workers of one run. A request that kills a worker raises JobError; the next gets a new worker."""

    def __init__(self, seed: int = 0, timeout_seconds: float = 30.0) -> None:
        self._seed = seed
        self._timeout_seconds = timeout_seconds
        self._workers: dict[Target, Worker] = {}
        self._facts: dict[Target, jobs.BackendFacts] = {}
        self._build_errors: dict[Target, JobError] = {}
        self._awake: Worker | None = None
        self._test_vectors: dict[tuple[ModelSpec, bool, str | None], jobs.TestVectors | JobError] = {}

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *error: object) -> None:
        for target in list(self._workers):
            self.kill_worker(target)

    def open(self, target: Target) -> jobs.BackendFacts:
        self._worker(target)
        return self._facts[target]

    def kill_worker(self, target: Target) -> None:
        """Kills the target's worker. A later request starts a new one."""
        if target in self._workers:
            self._workers.pop(target).kill()

    def probes(self, target: Target) -> list[ProbeJob]:
        return list(self._built_worker(target).ask(_START_SECONDS, "probes"))

    def has_huge_pages(self, target: Target) -> bool | None:
        """Whether a native worker's working sets are on huge pages, or None if that is unknown."""
        return cast(bool | None, self._worker(target).ask(_START_SECONDS, "has_huge_pages"))

    def simulating_seconds(self, target: Target, problems: Sequence[Problem]) -> float:
        """Estimates the time to simulate one call of each problem, without building the simulator."""
        return float(self._worker(target).ask(_START_SECONDS, "simulating_seconds", problems))

    def tune(self, task: Task, trials: int) -> jobs.Tuned:
        limit = _START_SECONDS + trials * self._time_limit(task)
        return cast(jobs.Tuned, self._worker(task.target).ask(limit, "tune", task.job, self._seed, trials))

    def load(self, task: Task) -> jobs.Prepared | jobs.Opened:
        """Prepares a kernel or a network and checks its output, unless its worker holds it already."""
        target, job = task
        if job not in self._worker(target).loaded:
            if isinstance(job, NetworkJob):
                reply = self._ask_with_session(target, job, 1, "load_network", self._vectors(job))
            else:
                search_seconds = _TILE_SEARCH_SECONDS if self._facts[target].accelerator else 0.0
                limit = self._time_limit(task) + search_seconds
                reply = self._built_worker(target).ask(limit, "load", job, self._seed)
            self._workers[target].loaded[job] = reply
        return self._workers[target].loaded[job]

    def visit(self, task: Task) -> jobs.Visit:
        return cast(jobs.Visit, self._ask_about_task(task, "visit"))

    def repeat(self, task: Task, seconds: float) -> float:
        """Repeats a kernel or a probe for `seconds`, and returns the mean seconds per call."""
        return float(self._ask_about_task(task, "repeat", seconds, extra_seconds=seconds))

    def sustain(self, task: Task, seconds: float) -> SustainedRun:
        return cast(SustainedRun, self._ask_about_task(task, "sustain", seconds, extra_seconds=seconds))

    def scenario(self, task: Task, name: str, seconds: float, batch: int) -> Scenario:
        extra_seconds = _START_SECONDS + _LOADGEN_RUNS * self._time_limit(task) + 4 * seconds
        run = self._ask_about_task(task, "scenario", name, seconds, batch, extra_seconds=extra_seconds)
        return cast(Scenario, run)

    def evaluate(self, target: Target | None, job: NetworkJob, data: jobs.DataSpec, runs: int) -> Array:
        """Returns the model's first output for each input. If `target` is None, the reference runs it."""
        method = "evaluate" if target else "evaluate_reference"
        return cast(Array, self._ask_with_session(target or _REFERENCE_WORKER, job, runs, method, data))

    def check(self, task: Task) -> str | None:
        """Returns what is wrong with the task's output, or None.

        A mismatch at load time counts too, since a replacement worker may have loaded the task again.
        """
        return self.load(task).mismatch or cast(str | None, self._ask_about_task(task, "check"))

    def unload(self) -> None:
        """Frees the memory of every kernel and network."""
        for target, worker in self._workers.items():
            if worker.alive and worker.loaded:
                worker.loaded.clear()
                with contextlib.suppress(JobError):  # if the worker died, its memory is free anyway
                    self._worker(target).ask(_START_SECONDS, "unload")

    def forget_vectors(self) -> None:
        """Frees the cached inputs and expected outputs of every network."""
        self._test_vectors.clear()

    def pause(self) -> None:
        """Stops the one worker that is running."""
        if self._awake is not None:
            self._awake.sleep()
            self._awake = None

    def _vectors(self, job: NetworkJob) -> jobs.TestVectors:
        """Returns the test vectors, computed once for all backends, thread counts and streams."""
        key = job.spec, job.has_reference, job.half_floats
        if key not in self._test_vectors:
            try:
                self._test_vectors[key] = self._ask_with_session(
                    _REFERENCE_WORKER, job, _REFERENCE_RUNS, "make_vectors"
                )
            except JobError as error:
                self._test_vectors[key] = error
        vectors = self._test_vectors[key]
        if isinstance(vectors, JobError):
            raise vectors
        return vectors

    def _ask_with_session(
        self, target: Target, job: NetworkJob, runs: int, method: str, *more: object
    ) -> Any:
        """Sends a request that opens a session and runs it `runs` times, with a time limit to match."""
        time_limit = (
            _START_SECONDS
            + self._timeout(target)
            + runs * (_size_allowance_seconds(job) + _BATCH_DECODE_SECONDS)
        )
        return self._built_worker(target).ask(
            time_limit + job.compile_seconds, method, job, self._seed, *more
        )

    def _ask_about_task(self, task: Task, method: str, *arguments: object, extra_seconds: float = 0.0) -> Any:
        """Sends a request about a task. If its worker is a replacement, the task is loaded again first."""
        if isinstance(task.job, KernelJob | NetworkJob):
            self.load(task)
        worker = self._built_worker(task.target)
        return worker.ask(self._time_limit(task) + extra_seconds, method, task.job, *arguments)

    def _built_worker(self, target: Target) -> Worker:
        """Returns the target's worker, building its simulator if need be. A failed build is not retried."""
        worker = self._worker(target)
        if self._is_simulated(target) and not worker.simulator_built:
            if target in self._build_errors:
                raise self._build_errors[target]
            try:
                worker.ask(max(_SIMULATOR_BUILD_SECONDS, self._timeout(target)), "build")
            except JobError as error:
                self._build_errors[target] = error
                raise
            worker.simulator_built = True
        return worker

    def _worker(self, target: Target) -> Worker:
        """Returns the target's worker, started or woken, after stopping any other."""
        worker = self._workers.get(target)
        if worker is not self._awake:
            self.pause()
            if worker is not None:
                worker.wake()
        if worker is None or not worker.alive:
            worker = self._workers[target] = Worker(target)
            try:
                self._facts[target] = worker.ask(max(_START_SECONDS, self._timeout_seconds), "open", target)
            except JobError:
                worker.kill()
                raise
        self._awake = worker
        return worker

    def _time_limit(self, task: Task) -> float:
        compile_seconds = task.job.compile_seconds if isinstance(task.job, NetworkJob) else 0.0
        return self._timeout(task.target) + _size_allowance_seconds(task.job) + compile_seconds

    def _timeout(self, target: Target) -> float:
        return self._timeout_seconds * (_SIMULATOR_TIMEOUT_FACTOR if self._is_simulated(target) else 1)

    def _is_simulated(self, target: Target) -> bool:
        return target in self._facts and self._facts[target].basis == "simulated"


def _size_allowance_seconds(job: jobs.Job) -> float:
    if not isinstance(job, KernelJob | NetworkJob):
        return 0.0
    size = job.problem if isinstance(job, KernelJob) else job
    moved_bytes = size.weight_bytes + size.activation_bytes
    return size.ops / _SLOWEST_OPS_PER_SECOND + moved_bytes / _SLOWEST_BYTES_PER_SECOND
