"""What the native backend says of itself: algorithms, bytes, probes and memory."""

import subprocess
import sys
from pathlib import Path

import pytest

from tierbench_kernels.backends.native import _native
from tierbench_kernels.backends.native.machine import machine
from tierbench_kernels.caches import CacheLevel, cache_levels
from tierbench_kernels.precision import NETWORK_PRECISIONS
from tierbench_kernels.problem import ConvProblem, GemmProblem
from tierbench_kernels.reference import random_operands
from tierbench_kernels.registry import open_backend

every_isa = pytest.mark.parametrize("isa", _native.instruction_sets())


def prepare(problem, spec="native"):
    return open_backend(spec).prepare(problem, random_operands(problem, seed=0)[1])


@every_isa
@pytest.mark.parametrize(
    ("precision", "bits"), [("fp32", 32), ("fp16", 16), ("int8", 8), ("int4-int8", 4), ("ternary-int8", 2)]
)
def test_weights_are_stored_densely(isa, precision, bits):
    step = prepare(GemmProblem(m=1, n=256, k=256, precision=precision), f"native:{isa}")
    assert step.weight_bytes == 256 * 256 * bits // 8
    assert step.variant.startswith("avx512" if isa == "amx" else isa.partition("-")[0])


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_width_floats_say_when_they_are_widened(precision):
    problem = GemmProblem(m=8, n=8, k=8, precision=precision)
    assert "widened to fp32" in prepare(problem, "native:portable").variant


@every_isa
@pytest.mark.parametrize("precision", ["bf16", "int8", "int4-int8", "ternary-int8", "ternary", "binary"])
def test_only_the_amx_set_uses_amx_and_not_for_a_lone_row(isa, precision):
    many, one = (
        prepare(GemmProblem(m=m, n=256, k=256, precision=precision), f"native:{isa}") for m in (64, 1)
    )
    assert many.variant.startswith("amx") == (isa == "amx")
    assert not one.variant.startswith("amx")
    assert machine(isa, 1, None).variant(precision) == many.variant


def test_the_features_are_those_that_linux_lists():
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        pytest.skip("hardware: there is no /proc/cpuinfo")
    listed = set(cpuinfo.read_text().split())
    assert _native.cpu_features() <= listed
    assert listed & {"avx2", "avx_vnni", "avx512_bf16", "amx_int8", "asimddp"} <= _native.cpu_features()


def test_winograd_reports_the_operations_that_it_executes():
    problem = ConvProblem(height=56, width=56, channels=64, filters=64, kernel=(3, 3), padding=(1, 1, 1, 1))
    step = prepare(problem)
    assert "winograd 4x4" in step.variant
    assert (step.executed_ops, step.weight_bytes) == (problem.ops // 4, problem.weight_bytes * 4)


def test_a_direct_convolution_reports_only_the_taps_that_it_takes():
    shape = {
        "height": 7,
        "width": 7,
        "channels": 64,
        "filters": 64,
        "kernel": (3, 3),
        "padding": (1, 1, 1, 1),
    }
    binary, int8 = (
        prepare(ConvProblem(precision=each, **shape), "native:portable") for each in ("binary", "int8")
    )
    assert binary.executed_ops == 2 * 19 * 19 * 64 * 64
    assert int8.executed_ops == 2 * (49 * 9 - 20 * 3) * 64 * 64  # a corner alone is not worth a tile


@every_isa
def test_there_is_a_probe_for_every_precision_and_for_dram(isa):
    probes = open_backend(f"native:{isa}").probes()
    computing = [(probe.name, probe.variant) for probe in probes if probe.kind == "compute"]
    assert list(dict(computing)) == list(NETWORK_PRECISIONS) and len(set(computing)) == len(computing)
    assert (probes[-1].name, probes[-1].capacity_bytes) == ("DRAM", None)
    assert all(probe.work > 0 for probe in probes)


_GROWTH = """
import sys, numpy as np, psutil
from tierbench_kernels.problem import *
from tierbench_kernels.reference import random_operands
from tierbench_kernels.registry import open_backend
problem = eval(sys.argv[1])
inputs, constants = random_operands(problem, 0)
output = np.ones(problem.output.shape, np.int32)
call = open_backend("native").prepare(problem, constants).bind(inputs, output)
before = psutil.Process().memory_info().rss
call()
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.parametrize(
    "problem",
    [
        GemmProblem(m=31360, n=64, k=576, precision="int8"),
        GemmProblem(m=490, n=64, k=46080, precision="fp16"),
        ConvProblem(
            batch=10,
            height=224,
            width=224,
            channels=3,
            filters=64,
            kernel=(7, 7),
            stride=(2, 2),
            padding=(3,) * 4,
        ),
        ConvProblem(batch=80, height=7, width=7, channels=512, filters=512, kernel=(3, 3), padding=(1,) * 4),
        ConvProblem(height=1, width=1_000_000, channels=8, filters=8, kernel=(1, 9), padding=(0, 4, 0, 4)),
        ConvProblem(
            height=33,
            width=33,
            channels=2048,
            filters=16,
            kernel=(3, 3),
            dilation=(36, 36),
            padding=(36,) * 4,
        ),
    ],
    ids=str,
)
def test_working_memory_stays_under_16_mb(problem):
    """Scratch is kept between calls, so what a fresh process gains in its first call is the peak."""
    result = subprocess.run([sys.executable, "-c", _GROWTH, repr(problem)], capture_output=True, check=True)
    assert int(result.stdout) < 16_000_000


def test_shared_caches_count_once_and_sizeless_ones_not_at_all(tmp_path):
    for cpu in range(4):
        caches = [("Data", 1, "48K", cpu), ("Instruction", 1, "32K", cpu), ("Unified", 2, "2048K", cpu // 2)]
        for index, fields in enumerate([*caches, ("Unified", 3, "", "0-3")]):
            folder = tmp_path / f"devices/system/cpu/cpu{cpu}/cache/index{index}"
            folder.mkdir(parents=True)
            for name, value in zip(("type", "level", "size", "shared_cpu_list"), fields, strict=True):
                (folder / name).write_text(f"{value}\n")
    assert cache_levels([0, 1, 2], tmp_path) == [CacheLevel("L1", 3 * 49152), CacheLevel("L2", 4 << 20)]


def test_a_format_is_found_by_its_name():
    processor = machine("portable", 1, None)
    assert "widened" in processor.variant("bf16") and "widened" not in processor.variant("fp32")
    with pytest.raises(ValueError, match="no fp8"):
        processor.variant("fp8")
