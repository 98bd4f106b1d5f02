"""The check of hot loops passes a clean loop, and fails each kind of damage that compilers do."""

import importlib
import shutil
import subprocess
from pathlib import Path

import pytest

TILE = "void multiply_tile<Floats, 6, 4>(Tile const&)"


@pytest.fixture
def check(monkeypatch, tmp_path):
    if not shutil.which("llvm-mca-19"):
        pytest.skip("needs llvm-19")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    hot_loops = importlib.import_module("hot_loops")

    def assemble_and_check(triple, processor, lines, function=TILE):
        source = "\n".join([f'"{function}":', *lines, ""])
        command = ["llvm-mc-19", f"-triple={triple}", "-filetype=obj", "-o", tmp_path / "loop.o"]
        subprocess.run(command, input=source, text=True, check=True)
        return hot_loops.check(tmp_path / "loop.o", {"": (processor,)})

    return assemble_and_check


def x86_tile(after_each_row=(), before=()):
    lines = [*before, "1:", *(f"vmovups {64 * v}(%rdx), %zmm{24 + v}" for v in range(4))]
    for row in range(6):
        lines.append(f"vbroadcastss (%r{8 + row},%rax), %zmm28")
        lines += [f"vfmadd231ps %zmm{24 + v}, %zmm28, %zmm{4 * row + v}" for v in range(4)]
        lines += after_each_row
    return [*lines, "addq $4, %rax", "addq $256, %rdx", "cmpq %rdx, %rdi", "jne 1b", "retq"]


def arm_tile(broadcasts=False, after_each_row=()):
    lines = ["1:", *(f"ldr q{24 + v}, [x1, #{16 * v}]" for v in range(4))]
    for row in range(6):
        lines += [f"ldr s28, [x{8 + row}, x0]", *["dup v28.4s, v28.s[0]"] * broadcasts]
        lines += [
            f"fmla v{4 * row + v}.4s, v{24 + v}.4s, v28.{'4s' if broadcasts else 's[0]'}" for v in range(4)
        ]
        lines += after_each_row
    return [*lines, "add x0, x0, #4", "cmp x0, x2", "b.ne 1b", "ret"]


@pytest.mark.parametrize(
    ("triple", "processor", "lines", "cycles"),
    [
        ("x86_64", "skylake-avx512", x86_tile(), 12),  # 24 multiplications on two units
        ("x86_64", "znver4", x86_tile(), 24),  # on two of half the width
        ("aarch64", "neoverse-v1", arm_tile(), 6),  # on four
    ],
)
def test_a_clean_tile_runs_at_the_limit_of_its_multipliers(check, triple, processor, lines, cycles):
    outcome = check(triple, processor, lines)
    (timing,) = outcome.timings
    assert (timing.cycles, timing.limit_cycles) == pytest.approx((cycles, cycles), rel=0.03)
    assert not outcome.faults


@pytest.mark.parametrize(
    ("triple", "processor", "lines"),
    [
        ("x86_64", "znver4", x86_tile(["vmovaps %zmm0, 64(%rsp)"])),
        ("x86_64", "znver4", x86_tile(["vmovaps %zmm0, -64(%rbp)"], before=["movq %rsp, %rbp"])),
        ("aarch64", "neoverse-n1", arm_tile(after_each_row=["str q0, [sp, #16]"])),
    ],
)
def test_a_spill_is_a_fault(check, triple, processor, lines):
    outcome = check(triple, processor, lines)
    assert [len(loop.spills) for loop in outcome.loops] == [6]
    assert outcome.faults


def test_a_store_through_a_register_that_is_no_frame_pointer_is_no_spill(check):
    assert not check("x86_64", "znver4", x86_tile(["vmovaps %zmm0, -64(%rbp)"])).loops[0].spills


@pytest.mark.parametrize(
    ("triple", "processor", "lines"),
    [
        ("x86_64", "skylake-avx512", x86_tile(["vmovaps %zmm0, %zmm29"])),
        ("x86_64", "skylake-avx512", x86_tile([f"addq $4, %r{8 + row}" for row in range(6)])),
        ("aarch64", "neoverse-v1", arm_tile(broadcasts=True)),
    ],
    ids=["copies", "counters", "broadcasts"],
)
def test_needless_work_is_a_fault_without_any_spill(check, triple, processor, lines):
    outcome = check(triple, processor, lines)
    assert not outcome.loops[0].spills
    assert outcome.timings[0].share < 0.85 and outcome.faults


@pytest.mark.parametrize(
    ("triple", "processor", "instruction"),
    [
        ("x86_64", "alderlake", "{vex} vpdpbusd %ymm1, %ymm2, %ymm0"),
        ("x86_64", "znver4", "vdpbf16ps %zmm1, %zmm2, %zmm0"),
        ("x86_64", "sapphirerapids", "tdpbssd %tmm6, %tmm4, %tmm0"),
        ("x86_64", "sapphirerapids", "tdpbf16ps %tmm6, %tmm4, %tmm0"),
        ("aarch64", "neoverse-n2", "usmmla v0.4s, v1.16b, v2.16b"),
        ("aarch64", "neoverse-n2", "bfmmla v0.4s, v1.8h, v2.8h"),
        ("aarch64", "neoverse-n2", "fmlal v0.4s, v1.4h, v2.h[0]"),
    ],
)
def test_a_loop_of_each_extension_is_found_and_timed(check, triple, processor, instruction):
    if triple == "aarch64":
        lines = [".arch armv8.6-a+fp16+fp16fml", "1:", *[instruction] * 8, "b.ne 1b", "ret"]
    else:
        lines = ["1:", *[instruction] * 8, "jne 1b", "retq"]
    (timing,) = check(triple, processor, lines).timings
    assert timing.limit_cycles >= 8  # each waits for the sum before it


def test_finding_no_loop_is_no_pass(check):
    with pytest.raises(RuntimeError, match="no full tile"):
        check("x86_64", "znver4", x86_tile(), function="renamed(Tile const&)")
