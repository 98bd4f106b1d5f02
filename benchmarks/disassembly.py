"""Finds the innermost loops in an object file, and times them on llvm-mca's model of a processor."""

import re
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

OBJDUMP, MCA = "llvm-objdump-19", "llvm-mca-19"

_FUNCTION = re.compile(r"^[0-9a-f]+ <(.*)>:\n((?: +[0-9a-f]+:.*\n)+)", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +([0-9a-f]+):\s+(.*?)(?:\s+(?:# |//|<).*)?$", re.MULTILINE)
_LEAVES = re.compile(r"(jmpq?|retq?|callq?|b|bl|br|blr)\b(?!\.)")
_BRANCH = re.compile(r"(?:j\w+|b\.\w+|cbn?z|tbn?z) (?:.*, )?0x([0-9a-f]+)$")
_SIMULATED_INSTRUCTIONS = 12_000  # enough that filling the pipeline adds under 1%
_X86_LOAD = re.compile(r"^(?:vmov\w+|vp?broadcast\w+) (\S*\(.*\)), %[xyz]mm(\d+)$")
_X86_REGISTER = re.compile(r"(%[xyz]mm)(\d+)")


@dataclass(frozen=True)
class Loop:
    function: str
    architecture: Literal["x86_64", "aarch64"]
    instructions: tuple[str, ...]
    frame_pointer: str | None = None

    @property
    def spills(self) -> list[str]:
        """The instructions that write a vector register to the stack."""
        stack = "|".join(filter(None, ("r?sp", self.frame_pointer)))
        store = rf"mm\d+, \S*\(%({stack})\b|^st\w+ (\{{ )?[vqds]\d+.*\[({stack})\b"
        return [each for each in self.instructions if re.search(store, each)]

    def arithmetic(self) -> "Loop":
        """Its vector arithmetic and the loads and stores that feed it, without all that a compiler adds.

        A copy becomes a plain load, since its readers need the register to be written. So does a broadcast
        where Arm could have multiplied by one lane instead.
        """
        by_lane = any(each.startswith(("fmla", "sdot")) for each in self.instructions)
        needless = "mov|dup|ld1r" if by_lane else "mov"
        kept = []
        for each in self.instructions:
            if copy := re.match(r"v?mov\w+ %[xyz]mm\d+, (%[xyz]mm\d+)$", each):
                kept.append(f"vmovups (%rax), {copy[1]}")
            elif copy := re.match(rf"(?:{needless}) (?:\{{ )?v(\d+)\.", each):
                kept.append(f"ldr q{copy[1]}, [x0]")
            elif re.search(r"%[xyzt]mm\d|\b[vqds]\d", each) and each not in self.spills:
                kept.append(each)
        return replace(self, instructions=tuple(kept))


def innermost_loops(path: Path) -> Iterator[Loop]:
    command = [OBJDUMP, "--disassemble", "--demangle", "--no-show-raw-insn", str(path)]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    arm = "file format elf64-littleaarch64" in text
    for name, body in _FUNCTION.findall(text):
        code = [(int(address, 16), " ".join(each.split())) for address, each in _INSTRUCTION.findall(body)]
        texts = [each for _, each in code]
        frame_pointer = "rbp" if "movq %rsp, %rbp" in texts else "x29" if "mov x29, sp" in texts else None
        for instructions in _loops(code):
            yield Loop(name, "aarch64" if arm else "x86_64", instructions, frame_pointer)


def _loops(code: Sequence[tuple[int, str]]) -> Iterator[tuple[str, ...]]:
    """Each stretch that ends in a branch back to its start, and holds no other loop, jump, call or return."""
    positions = {address: i for i, (address, _) in enumerate(code)}
    barrier = -1
    for end, (address, instruction) in enumerate(code):
        branch = _BRANCH.match(instruction)
        start = positions.get(int(branch[1], 16), -1) if branch and int(branch[1], 16) <= address else -1
        if start > barrier:
            yield tuple(each for _, each in code[start : end + 1])
        if start > barrier or _LEAVES.match(instruction):
            barrier = end


def cycles(loop: Loop, processor: str) -> float:
    """Of one iteration. The model knows nothing of caches, so it shows a bad loop but never a fast kernel."""
    code = _with_plain_loads(loop.instructions)
    iterations = _SIMULATED_INSTRUCTIONS // len(code)
    command = [MCA, f"-mtriple={loop.architecture}", f"-mcpu={processor}", f"-iterations={iterations}"]
    command += ["-all-views=false", "-summary-view"]
    if loop.architecture == "aarch64":
        command.append("-mattr=+fp16fml")  # LLVM may not list fmlal for a core that has it
    report = subprocess.run(command, input="\n".join(code), capture_output=True, text=True)
    total = re.search(r"Total Cycles: +(\d+)", report.stdout)
    if report.returncode or "error" in report.stderr or not total:
        raise RuntimeError(f"{MCA} failed for {processor}: {report.stderr}")
    return int(total[1]) / iterations


def _with_plain_loads(instructions: Sequence[str]) -> list[str]:
    """The x86 models charge a vector unit for a broadcast or an AVX-512 load, which need only a load port.

    So each becomes an AVX load. That reaches only 16 registers, so those loaded most get the lowest numbers.
    """
    loaded = Counter(match[2] for match in map(_X86_LOAD.match, instructions) if match)
    request = sorted(map(str, range(32)), key=lambda number: (-loaded[number], int(number)))
    plain = (_X86_LOAD.sub(r"vmovups \1, %ymm\2", each) for each in instructions)
    return [_X86_REGISTER.sub(lambda match: f"{match[1]}{request.index(match[2])}", each) for each in plain]
