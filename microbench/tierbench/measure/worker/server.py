"""Serves requests inside a worker process. Each public method of `Server` is one kind of request."""

import contextlib
import dataclasses
import gc
import math
import os
import time
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from tierbench.errors import InputError, Message
from tierbench.host.preemption import PreemptionDetector, preemption_detector
from tierbench.measure import jobs
from tierbench.measure.jobs import Job, JobError, KernelJob, NetworkJob, ProbeJob, ProcessorJob, Target
from tierbench.measure.worker.kernel import Kernel, Operands, simulate_kernel
from tierbench.measure.worker.sampling import Sampler, SustainedRun, time_canary
from tierbench.runtimes.registry import open_backend, open_session
from tierbench_kernels import registry as kernels
from tierbench_kernels.backend import Backend, Call, UnavailableError
from tierbench_kernels.precision import Array
from tierbench_kernels.problem import Problem
from tierbench_kernels.reference import random_operands

if TYPE_CHECKING:  # ONNX and its runtimes are imported only by a worker that runs a network
    from tierbench.measure.worker.network import LoadedNetwork
    from tierbench.measure.worker.processor import ProcessorProbes
    from tierbench.results.schema import Scenario

_PROBE_SAMPLES = 2
_MAX_REASON_LENGTH = 500
# An accelerator lowers its clocks while other workers run, and takes a moment to raise them.
_IDLE_SECONDS = 0.25
_WAKING_SECONDS = 0.05


class Server:
    _target: Target
    _backend: Backend

    def __init__(self) -> None:
        self._operands: dict[Problem, Operands] = {}
        self._kernels: dict[KernelJob, Kernel] = {}
        self._networks: dict[NetworkJob, LoadedNetwork] = {}
        self._simulated: dict[Job, jobs.Visit] = {}  # a simulator times each job once, as it loads
        self._visited_at = -math.inf

    def open(self, target: Target) -> jobs.BackendFacts:
        self._target = target
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                self._backend = backend = open_backend(target.spec, target.threads, target.cpus)
        except ValueError as error:
            raise JobError("invalid", str(error)) from error
        offered = backend.capabilities
        plain = dataclasses.replace(
            offered, precisions=dict(offered.precisions), algorithms=dict(offered.algorithms)
        )
        return jobs.BackendFacts(
            backend.name,
            backend.device,
            backend.isa,
            backend.basis,
            plain,
            backend.versions(),
            backend.accelerator,
            backend.assumptions,
            [Message(text, "backend") for text in _backend_warnings(backend, caught)],
        )

    def build(self) -> None:
        self._backend.build()

    def simulating_seconds(self, problems: Sequence[Problem]) -> float:
        return sum(map(self._backend.simulating_seconds, problems))

    def probes(self) -> list[ProbeJob]:
        self._move_to_first_cpu()
        return list(self._probes)

    def has_huge_pages(self) -> bool | None:
        return self._processor.working_sets.has_huge_pages()

    def tune(self, job: KernelJob, seed: int, trials: int) -> jobs.Tuned:
        """Searches for a schedule, which the backend stores for `load` to find."""
        tuner = kernels.open_backend(self._target.spec, self._target.threads, self._target.cpus, trials)
        constants = random_operands(job.problem, seed)[1]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step = tuner.prepare(job.problem, constants, algorithm=job.algorithm)
        return jobs.Tuned(step.tune_seconds, _backend_warnings(tuner, caught))

    def load(self, job: KernelJob, seed: int) -> jobs.Prepared:
        self._move_to_first_cpu()
        if job.problem not in self._operands:
            self._operands[job.problem] = Operands(job.problem, seed)
        operands = self._operands[job.problem]
        if self._backend.basis == "simulated":
            prepared, self._simulated[job] = simulate_kernel(self._backend, job, operands)
            return prepared
        self._kernels[job] = Kernel(self._backend, job, operands, self._canary, self._detector())
        return self._kernels[job].prepared

    def load_network(self, job: NetworkJob, seed: int, vectors: jobs.TestVectors) -> jobs.Opened:
        from tierbench.measure.worker.network import LoadedNetwork, simulate_network

        self._move_to_first_cpu()
        if self._backend.basis == "simulated":
            opened, self._simulated[job] = simulate_network(self._backend, job, seed, vectors)
            return opened
        self._networks[job] = LoadedNetwork(
            self._backend, self._target, job, seed, vectors, self._canary, self._detector()
        )
        return self._networks[job].prepared

    def visit(self, job: Job) -> jobs.Visit:
        if job in self._simulated:
            return self._simulated[job]
        self._move_to_first_cpu()
        start = time.process_time()
        backend, now = self._backend, time.monotonic()
        if backend.accelerator and backend.basis == "measured" and now - self._visited_at > _IDLE_SECONDS:
            while time.monotonic() - now < _WAKING_SECONDS:
                self._visit(job)
        visit = self._visit(job)
        self._visited_at = time.monotonic()
        return dataclasses.replace(visit, cpu_seconds=time.process_time() - start)

    def repeat(self, job: KernelJob | ProbeJob, seconds: float) -> float:
        self._move_to_first_cpu()
        sampler = self._probes[job] if isinstance(job, ProbeJob) else self._kernels[job].sampler
        return sampler.sustain(seconds)

    def sustain(self, job: NetworkJob, seconds: float) -> SustainedRun:
        self._move_to_first_cpu()
        return self._networks[job].sustain(seconds)

    def scenario(self, job: NetworkJob, name: str, seconds: float, batch: int) -> "Scenario":
        return self._networks[job].scenario(name, seconds, batch)

    def check(self, job: KernelJob | NetworkJob) -> str | None:
        return (self._kernels[job] if isinstance(job, KernelJob) else self._networks[job]).check()

    def evaluate(self, job: NetworkJob, seed: int, data: jobs.DataSpec) -> Array:
        """Returns the model's first output for each input of the data."""
        from tierbench.measure.feeding import outputs_on

        session = open_session(self._backend, job.spec, seed, job.provider)
        outputs = outputs_on(data.load(), job.spec, session.run)
        del session
        self.release()
        return outputs

    def evaluate_reference(self, job: NetworkJob, seed: int, data: jobs.DataSpec) -> Array:
        from tierbench.measure.feeding import outputs_on
        from tierbench.runtimes.reference import open_reference

        return outputs_on(data.load(), job.spec, open_reference(job.spec, seed).outputs)

    def make_vectors(self, job: NetworkJob, seed: int) -> jobs.TestVectors:
        from tierbench.models.feeds import generated_inputs, other_inputs
        from tierbench.runtimes.reference import open_reference

        inputs = generated_inputs(job.spec, seed)
        expected = (
            open_reference(job.spec, seed, job.half_floats).expected(inputs) if job.has_reference else None
        )
        return jobs.TestVectors(inputs, expected, other_inputs(job.spec, inputs))

    def unload(self) -> None:
        self._simulated.clear()
        self._networks.clear()
        self._kernels.clear()
        self._operands.clear()
        self.release()

    def release(self) -> None:
        """Returns unused accelerator memory to the driver, since other workers share the device."""
        if hasattr(self, "_backend") and self._backend.accelerator:
            gc.collect()
            self._backend.release()

    def device_is_unusable(self) -> bool:
        """Whether a fault, such as a stray address, has made the device refuse work from this process."""
        try:
            if hasattr(self, "_backend"):
                self._backend.wait()
        except Exception:
            return True
        return False

    def _visit(self, job: Job) -> jobs.Visit:
        if isinstance(job, ProbeJob):
            probe = self._probes[job]
            return probe.once() if self._backend.basis == "simulated" else probe.visit(_PROBE_SAMPLES)
        if isinstance(job, ProcessorJob):
            return self._processor.visit(job)
        if isinstance(job, NetworkJob):
            return self._networks[job].visit()
        return self._kernels[job].visit(lambda: self._evictor)

    def _move_to_first_cpu(self) -> None:
        """Moves this thread to the first CPU, which a pinned thread pool leaves free for its caller.

        Memory comes from the node that first touches it, so this precedes allocating as well as timing. The
        thread does not stay pinned, because threads that a library starts would inherit that affinity.
        """
        cpus = self._target.cpus or ()
        if len(cpus) > 1 and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, cpus[:1])
            os.sched_setaffinity(0, cpus)

    def _detector(self) -> PreemptionDetector:
        """Returns a preemption detector.

        It does nothing for an accelerator, a simulator or unpinned threads.
        """
        if self._backend.accelerator or self._backend.basis == "simulated" or not self._target.cpus:
            return PreemptionDetector()
        return preemption_detector(len(self._target.cpus))

    @cached_property
    def _probes(self) -> dict[ProbeJob, Sampler]:
        samplers = {}
        for probe in self._backend.probes():
            job = ProbeJob(
                probe.kind,
                probe.name,
                probe.work,
                probe.variant,
                probe.capacity_bytes,
                probe.unreached,
                probe.narrower,
            )
            timer = self._backend.time_on_host if job.is_link else self._backend.time
            samplers[job] = Sampler(timer, probe.call, self._canary, self._detector())
        return samplers

    @cached_property
    def _processor(self) -> "ProcessorProbes":
        from tierbench.measure.worker.processor import ProcessorProbes

        assert self._backend.isa  # only the native backend gets these jobs
        return ProcessorProbes(self._backend.isa, self._target, self._detector())

    @cached_property
    def _canary(self) -> Callable[[], float]:
        if self._backend.accelerator:
            return lambda: jobs.NO_CANARY
        from tierbench_kernels.backends.native import canary

        return partial(time_canary, canary())

    @cached_property
    def _evictor(self) -> Call:
        if own := self._backend.evictor():
            return partial(self._backend.time_on_host, [own])  # timing it also waits for the device to finish
        from tierbench_kernels.backends.native import evictor

        return evictor(self._target.threads, self._target.cpus)


def serve(descriptor: int) -> None:
    """Answers requests until the other end closes."""
    connection, server = Connection(descriptor), Server()
    while True:
        try:
            method, arguments = connection.recv()
        except (EOFError, OSError):
            return
        try:
            reply = getattr(server, method)(*arguments)
        except Exception as error:
            reply = _job_error(error)
            reply.fatal = server.device_is_unusable()
        if isinstance(reply, JobError) and not reply.fatal:  # nothing else frees a failed case's memory
            with contextlib.suppress(Exception):
                server.release()
        connection.send(reply)


def _backend_warnings(backend: Backend, caught: Sequence[warnings.WarningMessage]) -> list[str]:
    """Returns the warnings meant for users, which start with the backend's name. The parent shows them."""
    texts = (" ".join(str(each.message).split()) for each in caught)
    return [text for text in texts if text.startswith(f"{backend.name}: ")]


def _job_error(error: Exception) -> JobError:
    message = " ".join(str(error).split())
    if len(message) > _MAX_REASON_LENGTH:  # a binding's error may print whole tensors
        message = f"{message[:_MAX_REASON_LENGTH]}..."
    if isinstance(error, JobError):
        return error
    if isinstance(error, NotImplementedError):
        return JobError("unsupported", message or "the backend does not implement it")
    if isinstance(error, UnavailableError | InputError):  # such as a model whose weights are absent
        return JobError("skipped", message)
    if isinstance(error, MemoryError):
        return JobError("skipped", f"out of memory: {message or 'no room'}; try a smaller --batch")
    return JobError("failed", f"{type(error).__name__}: {message}")
