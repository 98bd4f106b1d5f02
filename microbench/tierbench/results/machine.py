"""The parts of a results file that describe the machine, its accelerators and its backends."""

from typing import Literal

from tierbench.results.base import BaseDocument, Count, Model, Positive, Share


class PowerSource(Model):
    """Where a run's power figures come from."""

    name: str | None = None
    covers: str | None = None  # such as "2 CPU packages and DRAM"
    reason: str | None = None  # why there is no power sensor


UNKNOWN_DEVICE = "unknown"  # the device of a backend that did not open, whose `isa` is then its selector


class DeviceState(Model):
    """An accelerator's clock speeds and temperature, summarized over several readings."""

    readings: Count
    clock_hertz: Positive | None = None  # the median clock of its compute cores
    clock_range_hertz: tuple[Positive, Positive] | None = None
    memory_clock_hertz: Positive | None = None
    peak_celsius: float | None = None
    throttled: dict[str, Share] | None = None  # the share of readings throttled, by cause


class CacheSize(Model):
    name: str
    capacity_bytes: Count
    measured: bool = False  # found by timing reads, as the system does not state it


class CoreCache(Model):
    """A data cache of one type of core, as the system states it."""

    core_type: str | None
    name: str
    capacity_bytes: Count
    cores: Count | None  # the number that share it


class Cpu(Model):
    """One logical CPU."""

    number: int
    core: int  # the number of its core's first CPU, so SMT siblings have the same one
    socket: int | None
    node: int | None
    core_type: str  # such as "P-core" or "little core"; plain "core" where all are alike


class MatrixUnit(Model):
    """A matrix unit of the processor, such as AMX, or an extension that multiplies one precision faster."""

    name: str
    precisions: list[str]
    probed: bool = False  # whether the tierbench that wrote this has a probe for its peak rate


class Host(Model):
    cpu: str
    machine: str
    system: str
    python: str
    logical_cpus: int | None
    cpus: list[int]  # the CPUs that this run may use, in the order that workers take them
    cpu_quota: float | None  # a cgroup's limit, in CPUs
    threads: int  # what "all threads" means here
    memory_bytes: Count | None
    available_memory_bytes: Count | None
    caches: list[CacheSize]
    # These describe the whole machine, whichever part of it the run may use.
    sockets: int | None = None
    cores: int | None = None
    threads_per_core: int | None = None  # the most that any core has online; above 1 with SMT
    numa_nodes: int | None = None  # counts only nodes that have CPUs
    core_types: dict[str, int] | None = None  # the number of cores of each type, fastest first
    topology: list[Cpu] = []  # every online CPU; empty if unknown
    matrix_units: list[MatrixUnit] | None = None
    cpu_id: str | None = None  # such as "AuthenticAMD family 25 model 1" or "MIDR 0x411fd401"
    microarchitecture: str | None = None
    virtual_machine: bool | None = None
    hypervisor: str | None = None
    core_caches: list[CoreCache] = []  # of each core type that the run may use, from L1 outwards


class AcceleratorEntry(Model):
    device: str  # matches the `device` of its roofs and records
    name: str
    memory_bytes: Count
    cache_bytes: Count
    shares_host_memory: bool = False
    basis: Literal["measured", "simulated"] = "measured"
    assumptions: str | None = None  # of a simulation
    power_source: PowerSource | None = None
    state: DeviceState | None = None  # read after each case's turn in each round


class BackendEntry(Model):
    """A requested backend: whether it could be opened, and what it supports."""

    spec: str
    available: bool
    reason: str | None = None
    device: str | None = None
    isa: str | None = None
    versions: dict[str, str] = {}
    precisions: dict[str, list[str]] = {}  # by problem kind


class BackendList(BaseDocument):
    host: Host
    backends: list[BackendEntry]
