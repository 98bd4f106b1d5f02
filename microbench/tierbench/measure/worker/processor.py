"""Measures the processor's clock and its working sets, inside a worker of the native backend."""

from tierbench.host.preemption import PreemptionDetector
from tierbench.measure.jobs import ClockJob, ProcessorJob, Target, Visit
from tierbench_kernels.backends.native.probes import WorkingSets, measure_clock


class ProcessorProbes:
    """Takes samples without a canary, whose vector instructions would lower the clock being measured."""

    def __init__(self, isa: str, target: Target, detector: PreemptionDetector) -> None:
        self._isa, self._cpus, self._detector = isa, target.cpus or (), detector
        self.working_sets = WorkingSets(isa, target.threads, target.cpus)

    def visit(self, job: ProcessorJob) -> Visit:
        if isinstance(job, ClockJob):
            # `measure_clock` discards interrupted timings itself, so it needs no preemption detector. The
            # first `job.cores` CPUs are on different cores, as a target lists SMT siblings last.
            hertz, ops_per_cycle = measure_clock(self._isa, self._cpus[: job.cores], job.precision)
            return Visit([1 / hertz], [], ops_per_cycle=ops_per_cycle)
        sets = self.working_sets
        measure = sets.load_seconds if job.kind == "latency" else sets.read_seconds
        with self._detector.visit() as lost_shares:
            with self._detector.finding_threads():
                sets.wake_threads()
            with self._detector.sample():
                seconds = measure(job.thread_bytes)
        return Visit([seconds], [], lost_shares)
