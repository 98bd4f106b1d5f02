"""How each precision multiplies, and how its operands are stored for that.

A sum advances in steps. In one step, every 32-bit lane takes `values` products, from `planes` words of input,
which all lanes share, and as many words of its own column's weights. Integer sums are held as uint32, so that
they wrap on the way to a result that fits int32.
"""

from dataclasses import dataclass
from typing import ClassVar

from tvm import tirx
from tvm.target.codegen import llvm_version_major

from tierbench_kernels.backends.tvm.cpu import Cpu
from tierbench_kernels.backends.tvm.ir import Expr, Memory, llvm, splat


@dataclass(frozen=True)
class Arithmetic:
    """fp32 arithmetic, which is also the base class of the others."""

    cpu: Cpu
    lanewise: bool = False  # depthwise: each lane reads its own channel, as it lies in the image

    name: ClassVar[str] = "fma"
    element: ClassVar[str] = "float32"  # the dtype of the caller's operands
    word: ClassVar[str] = "float32"
    values: ClassVar[int] = 1
    planes: ClassVar[int] = 1
    lacks_zero: ClassVar[bool] = False

    @property
    def encodes(self) -> bool:
        """Whether inputs must be turned into words first."""
        return self.word != self.element and not self.lanewise

    @property
    def vector(self) -> str:
        return f"{self.word}x{self.cpu.lanes}"

    @property
    def spare_registers(self) -> int:
        """The registers that `accumulate` needs besides its operands."""
        return 0

    @property
    def longest_run(self) -> int | None:
        """The most steps that a sum can take before it must go through `total`, or None for no limit."""
        return None

    def constant(self, value: int) -> Expr:
        return splat(value, self.word, self.cpu.lanes)

    def inputs(self, source: Memory, at: Expr) -> list[Expr]:
        if self.lanewise:
            return [self.widened(source[at, self.cpu.lanes])]
        return [splat(source[at + plane], self.word, self.cpu.lanes) for plane in range(self.planes)]

    def widened(self, elements: Expr) -> Expr:
        return elements

    def encode(self, elements: Expr, steps: int, count: Expr) -> list[Expr]:
        """Converts input elements to the words of `steps` steps.

        Elements past `count` are not part of this run.
        """
        raise NotImplementedError

    def add_weight(self, words: list[Expr], weights: Expr, position: Expr) -> list[Expr]:
        """Returns a step's words with one more weight for each column inserted at `position`."""
        return [weights]

    def offset(self, weights: Expr) -> Expr:
        """Returns what these weights add to their columns' results, whatever the input."""
        return self.constant(0)

    def accumulate(self, sums: Expr, inputs: list[Expr], weights: list[Expr]) -> Expr:
        return llvm(self.vector, "fmuladd", inputs[0], weights[0], sums)

    def total(self, sums: Expr) -> Expr:
        return sums


class Integers(Arithmetic):
    """Integers packed as `values` signed fields per word.

    With one field per word it runs on any processor.
    """

    name = "multiply-add"
    element = "int8"
    word = "uint32"

    @property
    def spare_registers(self) -> int:
        return 1

    def widened(self, elements: Expr) -> Expr:
        return tirx.reinterpret(self.vector, elements.astype(f"int32x{self.cpu.lanes}"))

    def encode(self, elements: Expr, steps: int, count: Expr) -> list[Expr]:
        fields = elements.astype(_vector_dtype(f"int{32 // self.values}", steps * self.values))
        return [tirx.reinterpret(_vector_dtype("uint32", steps), fields)]

    def add_weight(self, words: list[Expr], weights: Expr, position: Expr) -> list[Expr]:
        bits = 32 // self.values
        shift = splat((position * bits).astype("uint32"), "uint32", self.cpu.lanes)
        return [words[0] | (self.widened(weights) & self.constant((1 << bits) - 1)) << shift]

    def accumulate(self, sums: Expr, inputs: list[Expr], weights: list[Expr]) -> Expr:
        return sums + inputs[0] * weights[0]

    def _times(self, words: Expr, factor: int) -> Expr:
        """Multiplies in signed lanes, since TVM simplifies an unsigned 0 - x to 0."""
        signed = tirx.reinterpret(f"int32x{self.cpu.lanes}", words)
        return tirx.reinterpret(self.vector, signed * splat(factor, "int32", self.cpu.lanes))

    def _fields(self, *words: Expr) -> list[Expr]:
        return [tirx.reinterpret(f"int{32 // self.values}x{self.values * self.cpu.lanes}", w) for w in words]


class Pairs(Integers):
    """int8 on x86 without VNNI. Widening to 16 bits first is exact, where `vpmaddubsw` would saturate."""

    name = "pmaddwd"
    values = 2

    def accumulate(self, sums: Expr, inputs: list[Expr], weights: list[Expr]) -> Expr:
        name = "x86.avx512.pmaddw.d.512" if self.cpu.isa == "avx512" else "x86.avx2.pmadd.wd"
        return sums + llvm(self.vector, name, *self._fields(*inputs, *weights))


class Sdot(Integers):
    name = "sdot"
    values = 4

    def accumulate(self, sums: Expr, inputs: list[Expr], weights: list[Expr]) -> Expr:
        return llvm(self.vector, "aarch64.neon.sdot", sums, *self._fields(*weights, *inputs))


class Vnni(Integers):
    """int8 with VNNI.

    One operand must be unsigned, so 128 is added to inputs, and the offset corrects that.
    """

    name = "vnni"
    values = 4

    def encode(self, elements: Expr, steps: int, count: Expr) -> list[Expr]:
        return [words ^ tirx.const(0x80808080, "uint32") for words in super().encode(elements, steps, count)]

    def offset(self, weights: Expr) -> Expr:
        return self._times(self.widened(weights), -128)

    def accumulate(self, sums: Expr, inputs: list[Expr], weights: list[Expr]) -> Expr:
        operands = self._fields(*inputs, *weights) if llvm_version_major() >= 22 else [*inputs, *weights]
        return llvm(self.vector, "x86.avx512.vpdpbusd.512", sums, *operands)


class Bits(Integers):
    """Sums of population counts.

    Where the CPU cannot count whole words, each byte of a lane has its own sum.
    """

    name = "popcount"
    values = 32

    @property
    def _by_byte(self) -> bool:
        return "avx512vpopcntdq" not in self.cpu.features

    @property
    def spare_registers(self) -> int:
        return 4 if self._by_byte and self.cpu.isa != "neon" else 1  # x86 looks nibbles up in a table

    @property
    def longest_run(self) -> int | None:
        return 255 // (8 * self.planes) if self._by_byte else None

    def _add_count(self, sums: Expr, bits: Expr) -> Expr:
        unit = f"uint8x{4 * self.cpu.lanes}" if self._by_byte else self.vector
        counts = llvm(unit, "ctpop", tirx.reinterpret(unit, bits))
        return tirx.reinterpret(self.vector, tirx.reinterpret(unit, sums) + counts)

    def _word_counts(self, sums: Expr) -> Expr:
        if not self._by_byte:
            return sums
        even = self.constant(0x00FF00FF)
        halves = (sums & even) + (sums >> self.constant(8) & even)
        return (halves & self.constant(0xFFFF)) + (halves >> self.constant(16))

    def _signs(self, elements: Expr) -> Expr:
        """Returns a word with a bit set for each of 32 elements that is negative."""
        if self.cpu.isa in ("avx2", "avx512"):
            return llvm("uint32", "x86.avx2.pmovmskb", elements)
        # The multiplication gathers the sign bits of eight bytes into the highest byte.
        signs = tirx.reinterpret("uint64x4", elements) >> splat(7, "uint64", 4)
        gathered = (signs & splat(0x0101010101010101, "uint64", 4)) * splat(0x0102040810204080, "uint64", 4)
        return tirx.reinterpret("uint32", (gathered >> splat(56, "uint64", 4)).astype("uint8x4"))

    def _with_bit(self, words: Expr, bits: Expr, position: Expr) -> Expr:
        return words | bits << splat(position.astype("uint32"), "uint32", self.cpu.lanes)

    def offset(self, weights: Expr) -> Expr:
        """Returns 1 for each weight that is not zero."""
        return self.widened(weights) & self.constant(1)


class Binary(Bits):
    """dot = K - 2 x (positions whose signs differ). A zero in the input reads as 1."""

    lacks_zero = True

    def encode(self, elements: Expr, steps: int, count: Expr) -> list[Expr]:
        valid_bits = ((tirx.const(1, "int64") << tirx.min(count, 32)) - 1).astype("uint32")
        return [self._signs(elements) & valid_bits]

    def add_weight(self, words: list[Expr], weights: Expr, position: Expr) -> list[Expr]:
        return [self._with_bit(words[0], self.widened(weights) >> self.constant(31), position)]

    def accumulate(self, sums: Expr, inputs: list[Expr], weights: list[Expr]) -> Expr:
        return self._add_count(sums, inputs[0] ^ weights[0])

    def total(self, sums: Expr) -> Expr:
        return self._times(self._word_counts(sums), -2)


class Ternary(Bits):
    """An input is the mean of two binary ones, negative where x < 0 and where x <= 0.

    So dot = (weights that are not zero) - (those that differ from the first) - (from the second).
    """

    planes = 2

    def encode(self, elements: Expr, steps: int, count: Expr) -> list[Expr]:
        return [self._signs(elements), self._signs(elements - splat(1, "int8", 32))]

    def add_weight(self, words: list[Expr], weights: Expr, position: Expr) -> list[Expr]:
        planes = (self.widened(weights) >> self.constant(31), self.offset(weights))
        return [self._with_bit(word, bits, position) for word, bits in zip(words, planes, strict=True)]

    def accumulate(self, sums: Expr, inputs: list[Expr], weights: list[Expr]) -> Expr:
        negative, not_zero = weights
        for signs in inputs:
            sums = self._add_count(sums, (signs ^ negative) & not_zero)
        return sums

    def total(self, sums: Expr) -> Expr:
        return self._times(self._word_counts(sums), -1)


def _vector_dtype(dtype: str, count: int) -> str:
    return dtype if count == 1 else f"{dtype}x{count}"


def arithmetic_for(precision: str, cpu: Cpu, lanewise: bool) -> Arithmetic:
    if precision == "fp32":
        return Arithmetic(cpu, lanewise)
    if lanewise:
        return Integers(cpu, lanewise)
    if precision != "int8":
        return {"binary": Binary, "ternary": Ternary}[precision](cpu)
    if "avx512vnni" in cpu.features:
        return Vnni(cpu)
    if "dotprod" in cpu.features:
        return Sdot(cpu)
    return Pairs(cpu) if cpu.isa in ("avx2", "avx512") else Integers(cpu)
