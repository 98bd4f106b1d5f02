"""Verifies every kernel on a real card, then prints our speed against cuBLAS, the roofs and the targets.

It needs only NumPy and CuPy, and runs from a checkout that was never installed. The exit status is 1 if a
result was wrong or a case failed, and 2 if there is no card to check. A missed target is only printed.
"""

import argparse
import dataclasses
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "kernels"))

from gpu_cases import Case, RecordingGpu, checked, cuda_cases, gemm_cases, offered
from tierbench_kernels.backend import TF32, Backend, Call, Options, Probe, UnavailableError
from tierbench_kernels.backends.cublas.backend import CublasBackend
from tierbench_kernels.backends.cuda import bit_mma, cupy_gpu, probes
from tierbench_kernels.backends.cuda.backend import KERNELS, CudaBackend
from tierbench_kernels.backends.cuda.gpu import Card, Gpu, Kernel
from tierbench_kernels.problem import GemmProblem

TARGET_SIZE = 4096
DRIVER_COPY = "the driver's copy, read plus written"
_SAMPLE_SECONDS, _MOST_CALLS = 2e-3, 200
_ONLY_TIMED = {*probes.KERNELS, *cupy_gpu.KERNELS}  # they compute nothing that anyone reads

Timer = Callable[[Sequence[Call]], float]
# Operations a second of the default algorithm, by backend and precision.
Speeds = dict[tuple[str, str], float]


class Checker:
    def __init__(self) -> None:
        self.failures = 0

    def call(self, backend: Backend, case: Case) -> Call | None:
        """The case's call, if its output is right."""
        try:
            call, fault = checked(backend, case)
        except (RuntimeError, MemoryError) as error:
            call, fault = None, f"{type(error).__name__}: {error}"
        if fault is None:
            return call
        self.failures += 1
        print(f"FAILED {backend.name} {case}: {fault}")
        backend.wait()  # it raises after a fault that would fail every later case too
        return None

    def verify(self, backend: Backend, cases: Iterable[Case], title: str) -> None:
        right = [self.call(backend, case) is not None for case in cases]
        print(f"{title}: {sum(right)} of {len(right)} cases right")


def median_seconds(entries: Sequence[tuple[Timer, Call]], rounds: int) -> list[float]:
    """Of one call each. Every round visits them all, so that a drifting clock moves them together."""
    batches = []
    for timer, call in entries:
        seconds = max(min(timer([call]), timer([call])), _SAMPLE_SECONDS / _MOST_CALLS)
        batches.append([call] * math.ceil(_SAMPLE_SECONDS / seconds))
    visits = [
        [timer(batch) / len(batch) for (timer, _), batch in zip(entries, batches, strict=True)]
        for _ in range(rounds)
    ]
    return [statistics.median(samples) for samples in zip(*visits, strict=True)]


def compare(checker: Checker, backends: Sequence[Backend], shape: GemmProblem, rounds: int) -> Speeds:
    rows = [
        (backend, precision, algorithm, call)
        for backend in backends
        for precision, algorithm in offered(backend)
        if (call := checker.call(backend, Case(dataclasses.replace(shape, precision=precision), algorithm)))
    ]
    times = median_seconds([(backend.time, call) for backend, *_, call in rows], rounds)
    speeds = {
        (backend.name, precision): shape.ops / seconds
        for (backend, precision, algorithm, _), seconds in zip(rows, times, strict=True)
        if algorithm == backend.capabilities.algorithms.get(precision, [None])[0]
    }
    print(f"\nGEMM {shape}, warm, median of {rounds} rounds")
    for (backend, precision, algorithm, _), seconds in zip(rows, times, strict=True):
        rival = "fp32" if precision == "fp32" else "int8"
        theirs = speeds.get(("cublas", rival)) if backend.name == "cuda" else None
        ratio = f"  {shape.ops / seconds / theirs:6.2f}x cuBLAS {rival}" if theirs else ""
        name = TF32 if algorithm == TF32 else f"{precision} {(algorithm or '').replace(precision, '')}"
        figures = f"{seconds * 1e6:10.1f} us{shape.ops / seconds / 1e12:10.2f} TOP/s"
        print(f"  {backend.name:7}{name:20}{figures}{ratio}")
    return speeds


def roofs(backend: Backend, gpu: Gpu, rounds: int) -> float:
    """Prints every probe, and gives the DRAM roof over the rate of the driver's own copy."""
    found = backend.probes()
    nbytes = min(probe.work for probe in found if probe.name == "DRAM")
    copy = gpu.copy(gpu.allocate(nbytes), gpu.allocate(nbytes))
    found.append(Probe("bandwidth", "copy", copy, 2 * nbytes, DRIVER_COPY))
    by_host = backend.time_on_host
    timers = [by_host if probe.kind in ("transfer", "launch") else backend.time for probe in found]
    times = median_seconds([(timer, probe.call) for timer, probe in zip(timers, found, strict=True)], rounds)
    print("\nRoofs")
    best: dict[str, float] = {}
    for probe, seconds in zip(found, times, strict=True):
        rate = probe.work / seconds
        best[probe.name] = max(rate, best.get(probe.name, 0))
        units = {"compute": (rate / 1e12, "TOP/s"), "launch": (1e6 / rate, "us")}
        figure, unit = units.get(probe.kind, (rate / 1e9, "GB/s"))
        caveat = f", below what {' or '.join(probe.unreached)} can do" if probe.unreached else ""
        print(f"  {probe.name:20}{figure:10.2f} {unit:6}{probe.variant}{caveat}")
    return best["DRAM"] / best["copy"]


def targets(card: Card, size: int, speeds: Speeds, bandwidth: float) -> list[str]:
    def verdict(ratio: float, met: bool) -> str:
        return f"{'met' if met else 'MISSED'}, {ratio:.3f}x"

    def against_cublas(ours: str, theirs: str, least: float) -> str:
        if size != TARGET_SIZE:
            return f"unmeasured: it is set at {TARGET_SIZE} cubed"
        if not {("cuda", ours), ("cublas", theirs)} <= speeds.keys():
            return "unmeasured: a side has no verified result"
        ratio = speeds["cuda", ours] / speeds["cublas", theirs]
        return verdict(ratio, ratio >= least)

    binary = "does not apply: our 1-bit tensor-core kernel is native only from sm_80 to sm_90"
    if bit_mma.LEAST_ARCHITECTURE <= card.architecture < bit_mma.EMULATING_ARCHITECTURE:
        binary = against_cublas("binary", "int8", 2)
    return [
        f"binary GEMM at least 2x cuBLAS int8: {binary}",
        f"fp32 GEMM at least 0.7x cuBLAS: {against_cublas('fp32', 'fp32', 0.7)}",
        f"bandwidth roof within 5% of a copy: {verdict(bandwidth, abs(bandwidth - 1) <= 0.05)}",
    ]


def coverage(gpu: RecordingGpu) -> None:
    def names(kernels: Iterable[Kernel]) -> str:
        return ", ".join(sorted(f"{each.name} {dict(each.macros) or ''}".strip() for each in kernels))

    computing = {each for each in KERNELS if each.least_architecture <= gpu.card.architecture} - _ONLY_TIMED
    print(f"{len(computing & gpu.launched)} of this card's {len(computing)} computing kernels were launched")
    if missed := computing - gpu.launched:
        print(f"NOT LAUNCHED, so not verified: {names(missed)}")
    if others := set(KERNELS) - computing - _ONLY_TIMED:
        print(f"Not for this card: {names(others)}")


def check(gpu: RecordingGpu, size: int, rounds: int, timed: bool) -> int:
    card, checker, ours = gpu.card, Checker(), CudaBackend(Options(), gpu)
    backends: list[Backend] = [ours]
    try:
        backends.append(CublasBackend(Options(), gpu))
    except UnavailableError as error:
        print(f"No comparison: {error}")
    versions = ", ".join(map(" ".join, backends[-1].versions().items()))
    print(f"{card.name}, sm_{card.architecture}, {card.multiprocessors} multiprocessors; {versions}")
    checker.verify(ours, cuda_cases(ours), "cuda")
    if card.multiprocessors > 1:  # large tiles are chosen only where they fill the card
        gpu.card = dataclasses.replace(card, multiprocessors=1)
        checker.verify(ours, cuda_cases(ours), "cuda, scheduled as for one multiprocessor")
        gpu.card = card
    for backend in backends[1:]:
        checker.verify(backend, gemm_cases(backend), backend.name)
    coverage(gpu)
    if timed:
        speeds = compare(checker, backends, GemmProblem(m=size, n=size, k=size), rounds)
        compare(checker, backends, GemmProblem(m=1, n=size, k=size), rounds)
        bandwidth = roofs(ours, gpu, rounds)
        print(f"  {'an L2 flush takes':20}{gpu.time([gpu.evictor()]) * 1e6:10.2f} us")
        print("\nTargets", *targets(card, size, speeds, bandwidth), sep="\n  ")
    return checker.failures


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", default="0", help="its number")
    parser.add_argument("--size", type=int, default=TARGET_SIZE, help="of each side of the timed GEMM")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--verify-only", action="store_true", help="time nothing")
    given, began = parser.parse_args(arguments), time.perf_counter()
    if not (1 <= given.size <= 4 * TARGET_SIZE and given.rounds >= 1):
        parser.error(f"--size must be from 1 to {4 * TARGET_SIZE}, and --rounds at least 1")
    try:
        gpu = RecordingGpu(cupy_gpu.open_gpu(given.card).card)
    except (UnavailableError, ValueError) as error:
        print(f"Nothing was checked: {error}", file=sys.stderr)
        return 2
    try:
        failures = check(gpu, given.size, given.rounds, not given.verify_only)
    except (RuntimeError, MemoryError) as error:
        print(f"\nStopped: {error}")
        return 1
    print(f"\n{failures or 'No'} cases failed, in {time.perf_counter() - began:.0f} s")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
