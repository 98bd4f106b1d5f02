"""NVRTC compiles the kernels for every architecture that we name, into the instructions that we mean.

That needs no card. A run takes some pairs of a file and an architecture, and `make test-cuda` takes all.
"""

import dataclasses
import importlib.metadata
import os
import re
import struct
import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from cuda_emulator import SM_80, EmulatedGpu
from tierbench_kernels.backend import Constants, Options, Request, UnavailableError
from tierbench_kernels.backends.cuda import probes
from tierbench_kernels.backends.cuda.backend import KERNELS, CudaBackend
from tierbench_kernels.backends.cuda.compiling import compile_kernel, nvrtc_version, target
from tierbench_kernels.backends.cuda.gpu import SOURCES, Kernel
from tierbench_kernels.backends.cuda.product_operands import INT8
from tierbench_kernels.backends.cuda.product_schedule import schedules
from tierbench_kernels.backends.cuda.product_tiles import tiles
from tierbench_kernels.problem import GemmProblem

pytestmark = pytest.mark.cupy

ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)
EVERY_PAIR = bool(os.environ.get("TIERBENCH_EVERY_CARD"))
PROPERTIES = re.compile(
    r"Function properties for (\w+)\n"
    r".*?(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads"
)
MMA_SYNC = {
    "tf32": "HMMA.1688.F32.TF32",
    "fp16": "HMMA.16816.F32",
    "bf16": "HMMA.16816.F32.BF16",
    "fp8": "QMMA.16832.F32.E4M3.E4M3",
    "int8": "IMMA.16832.S8.S8",
    "xor": "BMMA.168256.XOR.POPC",
    "and": "BMMA.168256.AND.POPC",
    "mxfp8": "QMMA.SF.16832.F32.E4M3.E4M3.E8",
    "mxfp4": "OMMA.SF.16864.F32.E2M1.E2M1.E8",
}
WGMMA = {
    "tf32": "HGMMA.64x128x8.F32.TF32",
    "fp16": "HGMMA.64x128x16.F32",
    "bf16": "HGMMA.64x128x16.F32.BF16",
    "fp8": "QGMMA.64x128x32.F32.E4M3.E4M3",
    "int8": "IGMMA.64x128x32.S8.S8",
    "and": "BGMMA.64x128x256.AND.POPC",
}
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


def file_of(kernel):
    return kernel.source, kernel.macros


@cache
def chosen_pairs():
    """Every file once, and on each architecture every source, arithmetic, width of tile and probe."""
    pairs = {}
    for kernel in KERNELS:
        telling = [macro for macro in kernel.macros if macro[0] in ("MATH", "COLUMNS", "LEAST_ARCHITECTURE")]
        for architecture in filter(kernel.runs_on, ARCHITECTURES):
            traits = {(kernel.source, macro, architecture) for macro in (None, *telling)}
            pairs[file_of(kernel), architecture] = {file_of(kernel), *traits}
    if EVERY_PAIR:
        return set(pairs)
    chosen, uncovered = set(), set().union(*pairs.values())
    while uncovered:
        chosen.add(best := max(pairs, key=lambda pair: len(pairs[pair] & uncovered)))
        uncovered -= pairs[best]
    return chosen


def on_every_core(function, items):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


@cache
def compiled_for(architecture):
    kernels = [k for k in KERNELS if k.runs_on(architecture) and (file_of(k), architecture) in chosen_pairs()]
    files = {file_of(kernel): kernel for kernel in kernels}
    results = on_every_core(lambda kernel: compile_kernel(kernel, architecture), files.values())
    by_file = dict(zip(files, results, strict=True))
    return {kernel: by_file[file_of(kernel)] for kernel in kernels}


@cache
def nvdisasm():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvdisasm, of the test extra")
    return next(file.locate() for file in files if file.stem == "nvdisasm")


@cache
def opcodes(cubin):
    """Of each function, how often each instruction appears, such as IMMA.16832.S8.S8."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [nvdisasm(), "--print-code", "--no-dataflow", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    functions = (part.split(":", 1) for part in text.split("\n.text.")[1:])
    return {name: Counter(re.findall(r"\*/\s+(?:@\S+ +)?([A-Z][\w.]*)", code)) for name, code in functions}


def disassembled(architecture, source):
    nvdisasm()
    compiled = {k: each.image for k, each in compiled_for(architecture).items() if k.source == source}
    on_every_core(opcodes, set(compiled.values()))
    return {kernel: opcodes(image)[kernel.name] for kernel, image in compiled.items()}


def tensor_instructions(found):
    return {name: count for name, count in found.items() if re.match(r"[A-Z]G?MMA\.", name)}


def mma_sync(arithmetic, architecture):
    """What one mma.sync of 16 x 8 x 32 bytes should become, and how many of them."""
    if architecture == 75:
        turing = {
            "fp16": ("HMMA.1688.F32", 2),
            "int8": ("IMMA.8816.S8.S8", 4),
            "xor": ("BMMA.88128.XOR.POPC", 4),
        }
        return turing[arithmetic]
    if arithmetic == "fp8" and architecture in (90, 100):  # which widen it first
        return "HMMA.16816.F32", 2
    if arithmetic == "and" and architecture >= 100:  # which build it out of int8
        return "IMMA.16832.U8.U8", 8
    return MMA_SYNC[arithmetic], 1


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
        found = [
            line for line in compiled.log.splitlines() if re.search("(?i)warning|performance loss", line)
        ]
        found += [f"{name}: {sizes}" for name, sizes in functions.items() if any(sizes)]
        faults |= {file_of(kernel): found} if found else {}
    assert not faults, "\n".join(map(str, faults.items()))


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids="sm_{}".format)
def test_a_main_loop_multiplies_on_the_tensor_cores_from_shared_memory(architecture):
    loops = disassembled(architecture, "mma.cu")
    assert loops
    bits = "xor" if architecture < 90 else "and"
    arithmetics = {"Int4Weights": "int8", "Int2Weights": "int8", "Binary": bits, "Ternary": bits}
    for kernel, found in loops.items():
        math = dict(kernel.macros)["MATH"]
        instruction, _ = mma_sync(arithmetics.get(math, math.lower()), architecture)
        assert tensor_instructions(found).keys() == {instruction}, kernel
        families = {name.partition(".")[0] for name in found}
        assert "LDSM" in families and ("LDGSTS" in families) == (architecture >= 80), kernel


def test_a_main_loops_stages_start_on_a_line_of_shared_memory():
    """They follow the kernel's fixed shared memory."""
    (tile, *_) = (tile for tile in tiles(INT8, 80) if tile.can_split)
    (fixed_bytes,) = re.findall(r"(\d+) bytes smem", compile_kernel(tile.kernel(INT8), 80).log)
    assert int(fixed_bytes) % 128 == 0


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids="sm_{}".format)
def test_a_probe_keeps_every_instruction_that_it_counts(architecture):
    """Its sums would be right even if the compiler multiplied once, and left only additions in the loop."""
    found = disassembled(architecture, "probes.cu")
    for unit in (unit for unit in probes.UNITS if unit.kernel.runs_on(architecture)):
        _, family, arithmetic, *_ = *unit.kernel.name.split("_"), None
        if family == "wgmma":
            assert tensor_instructions(found[unit.kernel]) == {WGMMA[arithmetic]: 16}
        elif family == "mma":
            instruction, count = mma_sync(arithmetic, architecture)
            assert tensor_instructions(found[unit.kernel]) == {instruction: 128 * count}
        else:
            assert found[unit.kernel][{"ffma": "FFMA", "dp4a": "IDP.4A.S8.S8", "popc": "POPC"}[family]] == 128


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids="sm_{}".format)
def test_every_kernel_that_a_card_may_choose_is_listed(architecture):
    card = dataclasses.replace(SM_80, architecture=architecture)
    for precision in CudaBackend(Options(), EmulatedGpu(card)).capabilities.precisions["conv"]:
        for rows in (1, 4, 500):
            request = Request(
                GemmProblem(m=rows, n=512, k=512, precision=precision), Constants(), None, None, None
            )
            for schedule in schedules(card, request):
                assert schedule.kernel in KERNELS and schedule.kernel.runs_on(architecture), schedule


def test_a_specific_target_is_never_left_to_the_driver():
    assert (target(90), target(90, specific=True)) == ("sm_90", "sm_90a")
    assert target(990).startswith("compute_")
    with pytest.raises(UnavailableError, match="cannot compile for sm_990a"):
        target(990, specific=True)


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
    assert {file for file, _ in chosen_pairs()} == set(map(file_of, KERNELS))
