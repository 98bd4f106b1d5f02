"""Loads, checks and times one network inside a worker, on hardware or a simulator."""

import contextlib
import ctypes
import dataclasses
import gc
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from tierbench.host.limits import read
from tierbench.host.preemption import PreemptionDetector
from tierbench.measure.jobs import (
    NO_CANARY,
    NetworkJob,
    Opened,
    Profile,
    Target,
    TestVectors,
    Visit,
)
from tierbench.measure.worker import sampling
from tierbench.measure.worker.sampling import CycleCounter, Sampler, SustainedRun
from tierbench.results.schema import Scenario
from tierbench.results.statistics import MAX_PREEMPTED_SHARE
from tierbench.runtimes import Session
from tierbench.runtimes.executor.session import Executor
from tierbench.runtimes.loadgen import run_loadgen
from tierbench.runtimes.reference import mismatch
from tierbench.runtimes.registry import open_backend, open_session
from tierbench_kernels.backend import Backend, Call

_BRIEF_PROFILE_STRIDE = 3  # a brief job is profiled on visits 2, 5, 8 and so on; the first is a trial
_LOOSE_CHECK_NOTE = (
    "Tiny rounding differences change its outputs a lot, so the check of its outputs is loose."
)
_Result = TypeVar("_Result")


class Stream(NamedTuple):
    backend: Backend
    session: Session


class Streams:
    """Sessions of one network that run side by side, each driven by a thread on CPUs of its own.

    A single stream uses the worker's own backend and thread.
    """

    def __init__(self, backend: Backend, target: Target, job: NetworkJob, seed: int) -> None:
        def start(backend: Backend) -> Stream:
            return Stream(backend, open_session(backend, job.spec, seed, job.provider))

        def start_on(cpus: Sequence[int]) -> Stream:
            if hasattr(os, "sched_setaffinity"):
                os.sched_setaffinity(0, cpus)  # pins this thread and those that it starts
            return start(open_backend(target.spec, len(cpus), cpus))

        self._threads: list[ThreadPoolExecutor] = []
        if job.streams == 1:
            self.members = [start(backend)]
            return
        assert target.cpus
        cpus_each = target.threads // job.streams
        self._threads = [ThreadPoolExecutor(1) for _ in range(job.streams)]
        self.members = [
            thread.submit(start_on, target.cpus[index * cpus_each : (index + 1) * cpus_each]).result()
            for index, thread in enumerate(self._threads)
        ]

    def run_on_each(self, work: Callable[[Stream], _Result]) -> list[_Result]:
        if not self._threads:
            return [work(self.members[0])]
        pairs = zip(self._threads, self.members, strict=True)
        return [future.result() for future in [thread.submit(work, stream) for thread, stream in pairs]]

    def time(self, work: Callable[[Stream], float]) -> float:
        """Returns the seconds that `work` reports or, with several streams, the wall time of them all."""
        if not self._threads:
            return work(self.members[0])
        spans = self.run_on_each(lambda stream: (time.perf_counter(), work(stream), time.perf_counter()))
        return max(end for _, _, end in spans) - min(start for start, _, _ in spans)


class ResidentMemory:
    """Tracks the worker's resident memory. The peak needs Linux; elsewhere the current size is used."""

    def __init__(self) -> None:
        _release_freed_memory()
        self._baseline_bytes = _resident_bytes()
        self._has_peak = False

    def reset_peak(self) -> None:
        """Resets the peak, so that it leaves out the temporary copies made while the model loads."""
        _release_freed_memory()
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            self._has_peak = True

    def peak_bytes(self) -> int | None:
        peak_bytes = _resident_bytes()
        for line in read(Path("/proc/self/status")).splitlines() if self._has_peak else ():
            if line.startswith("VmHWM:"):
                peak_bytes = max(peak_bytes, 1024 * int(line.split()[1]))
        return peak_bytes - self._baseline_bytes if peak_bytes > self._baseline_bytes else None


def _resident_bytes() -> int:
    try:
        return psutil.Process().memory_info().rss
    except (OSError, psutil.Error):
        return 0


def _release_freed_memory() -> None:
    gc.collect()
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def _time_runs(stream: Stream, count: int) -> float:
    seconds = stream.session.time(count)
    return stream.backend.time([stream.session.compute] * count) if seconds is None else seconds


class LoadedNetwork:
    def __init__(
        self,
        backend: Backend,
        target: Target,
        job: NetworkJob,
        seed: int,
        vectors: TestVectors,
        canary: Callable[[], float],
        detector: PreemptionDetector,
    ) -> None:
        self._job, self._vectors, self._canary = job, vectors, canary
        self._visits, self._counter = 0, CycleCounter(backend)
        self._memory = None
        if not job.brief:
            job.spec.graph()  # the first read imports modules, whose memory is not the session's
            self._memory = ResidentMemory()
        start = time.perf_counter()
        self._streams = Streams(backend, target, job, seed)
        open_seconds = (time.perf_counter() - start) / job.streams
        self._session = self._streams.members[0].session
        # If the library runs it on another device, CPU preemption does not affect its time.
        self._detector = detector = (
            detector if self._session.facts.device == backend.device else PreemptionDetector()
        )
        self._compute_sampler = Sampler(self._time_compute, self._session.compute, canary, detector)
        self._system_sampler = Sampler(
            self._time_system, partial(self._session.run, vectors.inputs), canary, detector
        )
        self._profiles: list[Profile] = []
        with detector.finding_threads():
            output_error = self.check()
        facts = self._session.facts
        if any(each.loose for each in vectors.expected or ()):
            facts = dataclasses.replace(facts, notes=(*facts.notes, _LOOSE_CHECK_NOTE))
        random = tuple(each.name for each in vectors.expected or () if each.random)
        self.prepared = Opened(facts, max(open_seconds - facts.compile_seconds, 0.0), output_error, random)

    def visit(self) -> Visit:
        self._compute_sampler.settle(self._job.settle_seconds)
        visit, brief = self._compute_sampler.visit(), self._job.brief
        visit = dataclasses.replace(visit, shares=self._counter.take_shares())
        self._visits += 1
        if not brief:
            visit = dataclasses.replace(visit, system=self._system_sampler.visit(warm=False))
        profiled = self._job.profiled and self._session.facts.steps and self._session.facts.times_steps
        if not profiled or (brief and self._visits % _BRIEF_PROFILE_STRIDE != 2):
            return visit
        if not self._profiles:
            self._profiles = self._take_profiles()
        return dataclasses.replace(visit, profile=self._profiles.pop(0))

    def sustain(self, seconds: float) -> SustainedRun:
        assert self._memory, "a brief job has no sustained run"
        self._memory.reset_peak()
        inputs = self._vectors.inputs
        with self._detector.visit() as lost_shares, self._detector.sample():
            loops = self._streams.run_on_each(
                lambda each: sampling.loop(partial(each.session.run, inputs), seconds)
            )
        sustained_run = sampling.sustained_run_of(loops, seconds, self._memory.peak_bytes())
        return dataclasses.replace(sustained_run, lost_share=max(lost_shares, default=0.0))

    def scenario(self, name: str, seconds: float, batch: int) -> Scenario:
        return run_loadgen(self._session, [self._vectors.inputs], name, seconds, batch=batch)

    def check(self) -> str | None:
        """Checks every stream's outputs while all of them run. Returns what is wrong, or None."""
        return next(filter(None, self._streams.run_on_each(self._check)), None)

    def _check(self, stream: Stream) -> str | None:
        session, (inputs, expected, others) = stream.session, self._vectors
        # Other inputs go first, so that a session cannot pass with the outputs of an earlier run.
        session.run(others)
        outputs = session.run(inputs)
        facts = session.facts
        fault = (
            None if expected is None else mismatch(outputs, expected, facts.rounds_activations, facts.floats)
        )
        if fault or not self._job.checks_steps:
            return fault
        assert isinstance(session, Executor)
        return session.check_steps()

    def _take_profiles(self) -> list[Profile]:
        """Profiles several runs, for this visit and later ones. If preempted, it returns only one."""
        with self._detector.visit() as lost_shares:
            before = self._canary()
            with self._detector.finding_threads(), self._detector.sample():
                runs = self._session.profiles()
            canary = max(before, self._canary())
        if len(runs[0]) != len(self.prepared.facts.steps):
            raise ValueError(f"{len(self.prepared.facts.steps)} steps gave {len(runs[0])} times")
        lost_share = max(lost_shares, default=0.0)
        kept = runs[:1] if lost_share > MAX_PREEMPTED_SHARE else runs
        return [Profile(step_seconds, canary, lost_share=lost_share) for step_seconds in kept]

    def _time_compute(self, calls: Sequence[Call]) -> float:
        return self._counter.count(lambda: self._streams.time(lambda stream: _time_runs(stream, len(calls))))

    def _time_system(self, calls: Sequence[Call]) -> float:
        """Times whole runs by the host's clock, since a device's would miss the conversions."""

        def work(stream: Stream) -> float:
            start = time.perf_counter()
            for _ in calls:
                stream.session.run(self._vectors.inputs)
            return time.perf_counter() - start

        return self._streams.time(work)


def simulated_run_count(job: NetworkJob) -> int:
    """Returns how many times a simulator runs the network.

    With no reference, an extra run checks each step.
    """
    return 2 if job.has_reference else 3


def simulate_network(
    backend: Backend, job: NetworkJob, seed: int, vectors: TestVectors
) -> tuple[Opened, Visit]:
    """Times a network on a simulator. A step with no simulated time ran on the host, and is marked so."""
    session, counter = Executor(backend, job.spec.graph(), seed), CycleCounter(backend)
    # Evict earlier cases' weights, or the on-chip memory could fill up during the first run. The timed run
    # would then reload weights that a device with only this network would keep.
    if evict := backend.evictor():
        evict()
    # The first run uses other inputs, so that stale outputs cannot pass the timed run's check.
    session.run(vectors.others)
    session.load(vectors.inputs)
    steps = [(seconds, counter.take_shares()) for seconds in session.device_seconds(counter.time)]
    output_error = (
        session.check_steps() if vectors.expected is None else mismatch(session.fetch(), vectors.expected)
    )
    seconds, shares = [each for each, _ in steps], [each for _, each in steps]
    if not any(seconds):
        raise NotImplementedError(f"{backend.name} runs none of its steps")
    marked = tuple(
        dataclasses.replace(step, unsimulated=not each)
        for step, each in zip(session.facts.steps, seconds, strict=True)
    )
    profile = Profile(seconds, NO_CANARY, shares) if job.profiled else None
    visit = Visit([sum(seconds)], [NO_CANARY], profile=profile, shares=sampling.mean_shares(steps))
    return Opened(dataclasses.replace(session.facts, steps=marked), None, output_error), visit
