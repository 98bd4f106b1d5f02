"""The TVM backend.

It chooses a schedule for each problem, and reports the time spent tuning and compiling.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tierbench_kernels.backend import Call, Capabilities, Options, Request, Step
from tierbench_kernels.backends.host import HostBackend, host_step
from tierbench_kernels.backends.tvm import library
from tierbench_kernels.backends.tvm.cpu import Cpu
from tierbench_kernels.backends.tvm.pipeline import Pipeline
from tierbench_kernels.backends.tvm.pool import Pool
from tierbench_kernels.backends.tvm.tuning import Tuner

_PRECISIONS = ("fp32", "int8", "ternary", "binary")


class TvmBackend(HostBackend):
    name = "tvm"
    capabilities = Capabilities({"gemm": _PRECISIONS, "conv": _PRECISIONS}, tunable=True, always_exact=True)

    def __init__(self, options: Options, cpu: Cpu) -> None:
        super().__init__(options)
        self._library = library.Library(cpu)
        self._pool = Pool(options)
        self._tuner = Tuner(options.tune_trials)

    def _prepare(self, request: Request) -> Step:
        pipeline = Pipeline(request.problem, self._library, self._pool)
        schedule, origin, tune_seconds = self._tuner.choose(pipeline)
        before = self._library.seconds
        bind, weight_bytes = pipeline.build(schedule, request.constants)
        op, tile = pipeline.op, schedule.tile
        method = f"{op.name} lanewise" if op.lanewise else op.name
        variant = f"{op.cpu.isa} {method} {tile.rows}x{tile.vectors * op.cpu.lanes} {origin}"
        step = host_step(request.problem, bind, variant, weight_bytes)
        return replace(step, compile_seconds=self._library.seconds - before, tune_seconds=tune_seconds)

    def time(self, calls: Sequence[Call]) -> float:
        """Times the calls on the pool's thread.

        The handover takes microseconds, so it is done once, untimed.
        """
        return self._pool.run(partial(super().time, calls))

    def versions(self) -> dict[str, str]:
        return library.versions()
