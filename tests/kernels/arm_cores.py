"""Which kernels each Arm core gets, and what their self-check catches. `make test-arm` runs this file."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import harness
from tierbench_kernels.precision import NETWORK_PRECISIONS

PROGRAM = Path(__file__).parents[2] / "build" / "arm" / "harness"
WIDENED, FP16_SUMS = "neon fma, widened to fp32", "neon fmla, fp16 sums"
APPLE_M2, ORYON = "max,midr=0x611f0330", "max,midr=0x511f0011"


def on(core, program=PROGRAM):
    return f"qemu-aarch64 -cpu {core} {program}"


def wrong_precisions(command, isa):
    return [name for name in NETWORK_PRECISIONS if not harness.facts(command, isa, name).agrees_with_portable]


@pytest.mark.parametrize(
    ("core", "names"),
    [
        ("cortex-a53", ["portable", "neon"]),
        ("a64fx", ["portable", "neon-base", "neon"]),  # it has fp16 without sdot
        ("max", ["portable", "neon-base", "neon-sdot", "neon"]),
    ],
)
def test_a_core_lists_the_sets_that_differ_on_it(core, names):
    assert harness.instruction_sets(on(core)) == names


@pytest.mark.parametrize(
    ("core", "isa", "precision", "macs_per_instruction"),
    [
        ("max", "neon", "int8", {"neon smmla": 32, "neon sdot": 16}),
        ("max", "neon", "int4-int8", {"neon usmmla": 32, "neon usdot": 16}),
        ("max", "neon", "ternary-int8", {"neon usmmla": 32, "neon usdot": 16}),
        ("max", "neon", "bf16", {"neon bfmmla": 16, "neon bfdot": 8}),
        ("max", "neon", "fp16", {"neon fmlal": 4, FP16_SUMS: 8}),
        ("max", "neon-sdot", "int8", {"neon sdot": 16}),
        ("max", "neon-sdot", "bf16", {WIDENED: 4}),
        ("max", "neon-sdot", "fp16", {WIDENED: 4}),
        ("cortex-a76", "neon", "int8", {"neon sdot": 16}),
        ("cortex-a76", "neon", "fp16", {WIDENED: 4, FP16_SUMS: 8}),
        ("cortex-a53", "neon", "fp16", {WIDENED: 4}),
        (APPLE_M2, "neon", "int8", {"neon sdot": 16}),
        (APPLE_M2, "neon", "bf16", {WIDENED: 4}),
        (APPLE_M2, "neon", "fp16", {"neon fmlal": 4, FP16_SUMS: 8}),
        (ORYON, "neon", "int8", {"neon sdot": 16}),
        (ORYON, "neon", "bf16", {"neon bfmmla": 16, "neon bfdot": 8}),
    ],
)
def test_a_core_gets_its_fastest_instructions(core, isa, precision, macs_per_instruction):
    """A probe repeats the 24 instructions of a full tile."""
    probes = harness.facts(on(core), isa, precision).probes
    assert list(probes.items()) == [(name, 24 * macs) for name, macs in macs_per_instruction.items()]


@pytest.mark.parametrize("isa", ["neon-base", "neon-sdot", "neon"])
def test_every_precision_of_an_arm_set_is_checked_and_passes(isa):
    assert all(harness.facts(on("max"), isa, name).only_emulated for name in NETWORK_PRECISIONS)
    assert wrong_precisions(on("max"), isa) == []


def program_and_code():
    """Returns a copy of the program, its instructions as a view of that, and the address of the first."""
    headers = subprocess.check_output(["aarch64-linux-gnu-objdump", "-h", PROGRAM], text=True)
    fields = re.search(r"\.text +(\w+) +(\w+) +\w+ +(\w+)", headers).groups()
    size, start, offset = (int(each, 16) for each in fields)
    program = bytearray(PROGRAM.read_bytes())
    return program, np.frombuffer(program, "<u4", size // 4, offset), start


def saved(folder, program):
    path = folder / "harness"
    path.write_bytes(program)
    path.chmod(0o755)
    return path


def with_wrong_instruction(folder, opcode, operands, flipped):
    """Copies the program, and flips some bits wherever its code has this instruction."""
    program, code, _ = program_and_code()
    code[code & ~np.uint32(operands) == opcode] ^= flipped
    return saved(folder, program)


REGISTERS = 0x001F03FF  # the three fields that name them
RETURN = 0xD65F03C0


@pytest.mark.parametrize(
    ("opcode", "flipped", "wrong"),
    [
        pytest.param(0x4E80A400, 1 << 29, ["int8"], id="smmla becomes ummla"),
        pytest.param(0x4E80AC00, 1 << 11, ["int4-int8", "ternary-int8"], id="usmmla becomes smmla"),
        pytest.param(0x6E40EC00, 1 << 12, ["bf16"], id="bfmmla becomes bfdot"),
        pytest.param(0x6E40FC00, 1 << 12, ["bf16"], id="bfdot becomes bfmmla"),
        pytest.param(0x4F800000, 1 << 14, ["fp16"], id="fmlal becomes fmlsl"),
    ],
)
def test_the_self_check_catches_a_wrong_instruction(tmp_path, opcode, flipped, wrong):
    command = on("max", with_wrong_instruction(tmp_path, opcode, REGISTERS, flipped))
    assert wrong_precisions(command, "neon") == wrong
    assert wrong_precisions(command, "neon-sdot") == []


def with_empty_functions(folder, pattern):
    """Copies the program, and has the functions that match return at once. NEON's come before portable's."""
    symbols = subprocess.check_output(["aarch64-linux-gnu-nm", "-Cn", PROGRAM], text=True)
    matches = re.findall(rf"^(\w+) t (.*{pattern}.*)", symbols, re.MULTILINE)
    addresses = {name: int(address, 16) for address, name in reversed(matches)}
    assert addresses
    program, code, start = program_and_code()
    code[[(address - start) // 4 for address in addresses.values()]] = RETURN
    return saved(folder, program)


@pytest.mark.parametrize(
    ("pattern", "wrong"),
    [
        ("::Strips<", ["fp32", "fp16", "bf16", "int8"]),
        ("::depthwise_row<.*, 7, 2, 14>", ["fp32", "fp16", "bf16", "int8"]),
        ("::activate_with<", ["fp32"]),
        ("::finish<.*ToBytes<", ["int8"]),
        ("::compare<", ["int8"]),
        ("::quantize_row<", ["int8"]),
        ("::pool_pixels<", ["fp32", "fp16", "bf16", "int8"]),
        ("::softmax_rows", ["fp32", "fp16", "bf16", "int8"]),
        ("::exponentiate", ["fp32", "fp16", "bf16", "int8"]),
    ],
)
def test_the_self_check_reaches_each_kind_of_kernel(tmp_path, pattern, wrong):
    assert wrong_precisions(on("max", with_empty_functions(tmp_path, pattern)), "neon") == wrong
