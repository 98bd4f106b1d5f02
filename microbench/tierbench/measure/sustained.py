"""Runs each case alone after the rounds, to measure its throughput, power and accuracy."""

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from typing import Any

from tierbench.host.sensors.meter import Meter, Window
from tierbench.host.sensors.sysfs import read_conditions
from tierbench.measure.cases import Cases, Run
from tierbench.measure.jobs import Opened, ProbeJob, Task
from tierbench.measure.log import Log
from tierbench.measure.request import Progress
from tierbench.measure.scores import Scorer
from tierbench.measure.worker.sampling import SLICES
from tierbench.results.schema import Power, Scenario

_MIN_POWER_WINDOWS = 2  # taken even without budget: one for a case and one for a roof
_MIN_SCENARIO_SECONDS = 1.0
_MIN_POLL_SECONDS = 0.1
_MAX_ATTEMPTS = 2  # attempts at an undisturbed sustained run, unless the user has set its length
_DISTURBED_REASON = "other programs interrupted its sustained run; stop them and measure again"


class Sustained:
    """Runs cases alone. The constructor reads idle power, so create it before anything heats the device."""

    def __init__(self, cases: Cases, log: Log) -> None:
        self._cases, self._log, self._pool = cases, log, cases.backends.pool
        self.scorer = Scorer(self._pool)
        self._idle: dict[Meter, Window] = {}
        for meter in dict.fromkeys(backend.meter for backend in cases.backends.values()):
            if not meter.reason:
                cases.progress(Progress("reading idle power", 0))
                self._pool.pause()
                self._idle[meter] = meter.idle()

    def measure_kernel_power(self, allowed_seconds: float, kernels: list[Task], probes: list[Task]) -> None:
        """Measures each task's power for one window, alternating kernels and probes, while time allows."""
        kernels, probes = (
            [task for task in tasks if not self._meter(task).reason] for tasks in (kernels, probes)
        )
        alternating = filter(None, chain.from_iterable(zip_longest(kernels, self._best_probes(probes))))
        spent_seconds = 0.0
        for index, task in enumerate(each for each in alternating if not self._log[each].power_window):
            meter = self._meter(task)
            seconds = meter.window_seconds
            if index >= _MIN_POWER_WINDOWS and spent_seconds + seconds > allowed_seconds:
                reason = f"the budget had no room for a power reading of {seconds:.3g} s; raise --budget"
                self._log[task].power = Power(reason=reason)
                continue
            self._cases.progress(Progress("reading power", min(spent_seconds / allowed_seconds, 1)))
            with self._log.attempting(task) as outcome:
                self._pool.visit(task)  # so that waking or replacing the worker is outside the window
                with self._polling_clock_speed(task), meter.window() as window:
                    outcome.window_call_seconds = self._pool.repeat(task, seconds)
                outcome.power_window = window
                spent_seconds += window.seconds

    def run_networks(self, runs: Sequence[Run], shared_seconds: float) -> Iterator[None]:
        """Runs each network alone, and yields after each.

        They share `shared_seconds` in proportion to the square roots of their latencies.
        """
        runs = [run for run in runs if not (run.job.brief or self._log[run.task].samples.is_disturbed)]
        weights = [math.sqrt(min(self._log[run.task].samples.seconds, default=1)) for run in runs]
        for index, (run, weight) in enumerate(zip(runs, weights, strict=True)):
            if self._log[run.task].ran_alone:  # before the run was resumed
                continue
            self._cases.progress(Progress(f"running {run.model.graph.name} alone", index / len(runs)))
            seconds = run.request.sustain_seconds or shared_seconds * weight / sum(weights)
            with self._log.attempting(run.task) as outcome:
                if seconds or not run.backend.meter.reason:
                    self._sustain(run, seconds)
                outcome.score = self.scorer.score(run)
            outcome.ran_alone = True
            yield

    def read_power(self) -> None:
        """Logs the watts of each window. This comes last, since an external meter's log is read only then."""
        idle_watts = {meter: meter.read(window).watts for meter, window in self._idle.items()}
        for task in self._cases.tasks:
            outcome, meter = self._log[task], self._meter(task)
            if outcome.power_window:
                window = meter.read(outcome.power_window)
                figures: dict[str, Any] = {"reason": window.reason}
                if window.watts:
                    figures = {"basis": meter.basis, "window_seconds": window.seconds}
                    if clocks := outcome.window_clocks_hertz:
                        figures["clock_hertz"] = statistics.median(clocks[len(clocks) // 2 :])
                outcome.power = Power(idle_watts=idle_watts.get(meter), loaded_watts=window.watts, **figures)

    def _meter(self, task: Task) -> Meter:
        return self._cases.backends[task.target].meter

    def _sustain(self, run: Run, seconds: float) -> None:
        """Makes a sustained run. If peak memory is reported, it uses a new worker that holds nothing else."""
        task, meter, outcome = run.task, run.backend.meter, self._log[run.task]
        if not (run.is_extra or run.backend.facts.accelerator):
            self._pool.kill_worker(task.target)
        opened = self._pool.load(task)
        assert isinstance(opened, Opened)
        if not meter.reason:
            seconds = max(seconds, meter.window_seconds)
        if run.backend.facts.accelerator:
            self._pool.visit(task)  # so that its clocks are up
        for _ in range(1 if run.request.sustain_seconds else _MAX_ATTEMPTS):
            with self._polling_conditions(run), self._polling_clock_speed(task), meter.window() as window:
                timed = outcome.sustained = self._pool.sustain(task, seconds)
            if not timed.is_disturbed:
                break
        if timed.is_disturbed:
            outcome.notes.append(f"A case has no latency percentiles, as {_DISTURBED_REASON}.")
            outcome.power = Power(reason=_DISTURBED_REASON)
        elif opened.facts.device == run.backend.facts.device or meter.basis == "imported":
            outcome.power_window = window
            outcome.window_call_seconds = run.job.streams / timed.calls_per_second
        else:
            outcome.power = Power(reason=f"no sensor is known to cover {opened.facts.device}; give --meter")
        outcome.scenarios = [
            Scenario(name=name, reason=_DISTURBED_REASON)
            if timed.is_disturbed
            else self._scenario(run, name, seconds)
            for name in run.request.scenarios
        ]
        outcome.add_check(self._pool.check(task), "a sustained run")
        self._pool.unload()

    def _polling_clock_speed(self, task: Task) -> contextlib.AbstractContextManager[None]:
        """Logs an accelerator's clock during a power window.

        A sample is too short for a power limit to act.
        """
        backend, clocks = self._cases.backends[task.target], self._log[task].window_clocks_hertz
        if not (sensor := backend.sensor):
            return contextlib.nullcontext()

        def read() -> None:
            if hertz := sensor().clock_hertz:
                clocks.append(hertz)

        clocks.clear()
        return backend.meter.clock.repeating(read, _MIN_POLL_SECONDS)

    def _polling_conditions(self, run: Run) -> contextlib.AbstractContextManager[None]:
        """With --sustain, logs the clock speed and the temperature now, and then at intervals."""
        if not run.request.sustain_seconds:
            return contextlib.nullcontext()
        clock, cpus = run.backend.meter.clock, run.backend.target.cpus or self._cases.backends.host.cpus
        start, sensor = clock.monotonic(), run.backend.sensor or (lambda: read_conditions(cpus))

        def read() -> None:
            self._log[run.task].sustained_conditions.append((clock.monotonic() - start, sensor()))

        read()
        return clock.repeating(read, max(run.request.sustain_seconds / SLICES, _MIN_POLL_SECONDS))

    def _scenario(self, run: Run, name: str, seconds: float) -> Scenario:
        batch = run.model.graph.batch
        if run.job.streams > 1:
            return Scenario(name=name, reason="LoadGen drives one stream; leave out --streams")
        if name == "SingleStream" and batch > 1:
            return Scenario(name=name, reason="SingleStream takes a batch of 1; use --batch 1")
        return self._pool.scenario(run.task, name, max(seconds, _MIN_SCENARIO_SECONDS), batch)

    def _best_probes(self, probes: Sequence[Task]) -> list[Task]:
        """Picks the fastest probe of each roof. Compute roofs come first."""
        rates: dict[tuple[str, str, object], dict[Task, float]] = {}
        for task in probes:
            probe, samples = task.job, self._log[task].samples.seconds
            wanted = samples and task.target not in self._cases.scaling_only
            if wanted and isinstance(probe, ProbeJob) and not probe.is_link:
                rates.setdefault((probe.kind, probe.name, task.target), {})[task] = probe.work / min(samples)
        roofs = sorted(rates, key=lambda roof: roof[0] != "compute")
        return [max(rates[roof], key=rates[roof].__getitem__) for roof in roofs]
