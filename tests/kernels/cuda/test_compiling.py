"""NVRTC compiles every kernel for every architecture that we name. That needs no card."""

import os
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from cuda_emulator import SM_80, EmulatedGpu
from tierbench_kernels.backend import UnavailableError
from tierbench_kernels.backends.cuda.backend import KERNELS
from tierbench_kernels.backends.cuda.compiling import compile_kernel, nvrtc_version
from tierbench_kernels.backends.cuda.gpu import SOURCES, Kernel

pytestmark = pytest.mark.cupy

ARCHITECTURES = (75, 80, 87, 90, 120)
PROPERTIES = re.compile(
    r"Function properties for (\w+)\n"
    r".*?(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
)
CRAMPED = """
extern "C" __global__ void __launch_bounds__(1024, 2) spills(volatile float* x) {
  float held[64];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) held[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
}
extern "C" __global__ void indexes(float* x, int at) {
  float held[64];
  for (int i = 0; i < 64; ++i) held[i] = x[i]++;
  x[64] = held[at];
}
extern "C" __global__ void fits(float* x) { x[0] = 1; }
"""


@pytest.fixture(autouse=True, scope="module")
def _needs_nvrtc():
    try:
        nvrtc_version()
    except UnavailableError as error:
        pytest.skip(f"needs CuPy and NVRTC: {error}")


@cache
def compiled_for(architecture):
    kernels = [kernel for kernel in KERNELS if kernel.least_architecture <= architecture]
    files = {(kernel.source, kernel.macros): kernel for kernel in kernels}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(lambda kernel: compile_kernel(kernel, architecture), files.values())
    by_file = dict(zip(files, results, strict=True))
    return {kernel: by_file[kernel.source, kernel.macros] for kernel in kernels}


def local_bytes(log):
    """Of each function: its stack frame, its spill stores and its spill loads."""
    return {name: tuple(map(int, sizes)) for name, *sizes in PROPERTIES.findall(log)}


def section(cubin, name):
    (start,), (size, count, names) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<3H", cubin, 58)
    headers = [struct.unpack_from("<I20xQQ", cubin, start + size * index) for index in range(count)]
    wanted = name.encode() + b"\0"
    return next(
        cubin[at : at + n] for title, at, n in headers if cubin.startswith(wanted, headers[names][1] + title)
    )


def parameter_sizes(cubin, name):
    """From the EIATTR_KPARAM_INFO records, which the driver lays the arguments out by."""
    records, sizes, at = section(cubin, f".nv.info.{name}"), {}, 0
    while at < len(records):
        form, attribute, length = struct.unpack_from("<BBH", records, at)
        if attribute == 0x17:
            ordinal, flags = struct.unpack_from("<4xH2xI", records, at + 4)
            sizes[ordinal] = flags >> 18
        at += 4 + (length if form == 4 else 0)
    return [sizes[ordinal] for ordinal in sorted(sizes)]


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids="sm_{}".format)
def test_every_kernel_compiles_without_spills_or_warnings(architecture):
    faults = {}
    for kernel, compiled in compiled_for(architecture).items():
        functions = local_bytes(compiled.log)
        assert compiled.image.startswith(b"\x7fELF") and kernel.name in functions, kernel
        found = [line for line in compiled.log.splitlines() if "warning" in line.lower()]
        found += [f"{name}: {sizes}" for name, sizes in functions.items() if any(sizes)]
        faults |= {(kernel.source, kernel.macros): found} if found else {}
    assert not faults, "\n".join(map(str, faults.items()))


def test_spills_and_local_arrays_are_noticed(tmp_path):
    (tmp_path / "cramped.cu").write_text(CRAMPED)
    found = local_bytes(compile_kernel(Kernel("cramped.cu", "spills"), 80, tmp_path).log)
    assert all(found["spills"])
    assert found["indexes"] == (256, 0, 0)
    assert found["fits"] == (0, 0, 0)


def test_the_card_and_the_emulator_agree_on_every_parameters_size():
    """The emulator holds each launch to its own sizes, so these are the sizes that a card is given."""
    gpu, compiled = EmulatedGpu(SM_80), compiled_for(80)
    gpu.load_all(compiled)
    for kernel in compiled:
        emulated = [size for _, size in gpu.loaded[kernel].parameters]
        assert parameter_sizes(compiled[kernel].image, kernel.name) == emulated, kernel


def test_no_source_is_left_out():
    assert {kernel.source for kernel in KERNELS} == {path.name for path in SOURCES.glob("*.cu")}
