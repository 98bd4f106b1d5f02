"""The number of threads that each library takes when its user names none.

tierbench's own default is every CPU. With SMT or several types of core a library takes fewer, and may be
faster for it, so it is measured there too.
"""

from collections import Counter
from collections.abc import Sequence

from tierbench.results import Host
from tierbench.results.machine import Cpu

# OpenVINO adds the efficient cores once there are this many of them for each fast core.
_EFFICIENT_CORES_FOR_FLOATS = 2
_EFFICIENT_CORES_FOR_INT8 = 4


def default_threads(library: str, host: Host, precision: str = "fp32") -> int:
    """Returns the library's default thread count among the run's CPUs, within any cgroup quota."""
    by_number = {cpu.number: cpu for cpu in host.topology}
    cores = list({by_number[n].core: by_number[n] for n in host.cpus if n in by_number}.values())
    if not cores:
        return host.threads
    if library in ("onnxruntime", "torch"):  # each takes one thread for each physical core, of any type
        return min(len(cores), host.threads)
    if library == "openvino":
        return min(_openvino_threads(cores, precision), host.threads)
    return host.threads  # NumPy's OpenBLAS takes every CPU


def _openvino_threads(cores: Sequence[Cpu], precision: str) -> int:
    """Follows the latency hint's rule in OpenVINO's "Performance Hints and Thread Scheduling".

    It takes the fast cores of one socket, which come first, and the next type only if there are many of them.
    """
    fast, efficient, *_ = (
        *Counter(cpu.core_type for cpu in cores if cpu.socket == cores[0].socket).values(),
        0,
    )
    least = _EFFICIENT_CORES_FOR_INT8 if precision == "int8" else _EFFICIENT_CORES_FOR_FLOATS
    return fast + efficient if efficient >= least * fast else fast
