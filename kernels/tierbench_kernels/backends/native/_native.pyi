from collections.abc import Callable, Sequence

from tierbench_kernels.precision import Array

compiler: str

def cpu_features() -> set[str]: ...
def instruction_sets() -> list[str]: ...

class Machine:
    def __init__(self, isa: str, threads: int, cpus: Sequence[int], l2_bytes: int, /) -> None: ...
    def variant(self, precision: str, /) -> str: ...
    def compute(self, precision: str, repeats: int, /) -> int: ...

class ReadProbe:
    def __init__(self, machine: Machine, bytes_per_thread: int, /) -> None: ...
    def read(self, style: int, bytes: int, repeats: int, /) -> int: ...
    def buffers(self) -> list[Array]: ...

def time_reads(machine: Machine, working_sets: Sequence[Array], style: int, repeats: int, /) -> float: ...
def time_dependent_load(working_set: Array, /) -> float: ...
def measure_clock(machine: Machine, precision: str | None, /) -> tuple[float, float]: ...

class PackedWeights: ...

class Step:
    variant: str
    layout: str
    executed_macs: int
    packed_bytes: int
    def __init__(self, machine: Machine, /, *problem: object) -> None: ...
    def pack(self, weights: Array, /) -> PackedWeights: ...
    def bind(
        self,
        weights: PackedWeights | Array,
        input: Array,
        output: Array,
        scale: Array | None,
        bias: Array | None,
        residual: Array | None,
        thresholds: Array | None,
        exact: Array | None,
        /,
    ) -> Callable[[], None]: ...

class Pass:
    def __init__(self, *fields: object) -> None: ...

def bind_pass(
    machine: Machine,
    described: Pass,
    inputs: Sequence[Array],
    output: Array,
    scale: Array | None,
    bias: Array | None,
    residual: Array | None,
    exact: Array | None,
    /,
) -> Callable[[], None]: ...
