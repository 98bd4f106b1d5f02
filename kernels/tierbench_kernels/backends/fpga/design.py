"""An overlay as plain data: the engine's parameters, and the clock and memory around it."""

from dataclasses import dataclass

LANE_BITS = {"binary": 1, "ternary": 2, "int8": 8}
# The arithmetic that is exact for each precision, narrowest first.
_EXACT_ARITHMETICS = {
    "int8": ("int8",),
    "int4-int8": ("int8",),
    "ternary-int8": ("int8",),
    "ternary": ("ternary", "int8"),
    "binary": ("binary", "ternary", "int8"),
}


@dataclass(frozen=True)
class Design:
    """The Verilog's parameters.

    In each busy cycle, `pe` processing elements (PEs) each multiply one word of `simd` bits of a row by the
    weights of their own column.
    """

    pe: int = 16
    simd: int = 64
    precisions: tuple[str, ...] = ("binary", "ternary", "int8")  # the precisions whose arithmetic is built
    weight_words: int = 4096  # on chip, for each PE
    row_words: int = 512  # the longest row of activations
    thresholds: bool = True
    stream_bits: int = 64

    def __post_init__(self) -> None:
        _require_power_of_two("pe", self.pe, 1, 128)
        _require_power_of_two("simd", self.simd, 32, 1024)
        _require_whole("weight_words", self.weight_words, 2, 1 << 20)
        _require_whole("row_words", self.row_words, 2, 1 << 15)
        _require_power_of_two("stream_bits", self.stream_bits, 32, 128)
        if not isinstance(self.thresholds, bool):
            raise ValueError(f"thresholds must be true or false, not {self.thresholds!r}")
        given = self.precisions
        if not (
            isinstance(given, tuple | list) and given and all(name in tuple(LANE_BITS) for name in given)
        ):
            raise ValueError(f"precisions must be a list of some of {', '.join(LANE_BITS)}, not {given!r}")
        # In one order, so that equal designs compare equal and share a build.
        object.__setattr__(self, "precisions", tuple(name for name in LANE_BITS if name in given))

    def __str__(self) -> str:
        """Returns the array's size, followed by any setting that is not the default."""
        default, words = Design(), [f"{self.pe}x{self.simd}"]
        if self.precisions != default.precisions:
            words.append("+".join(self.precisions))
        for name, label in (("weight_words", "w"), ("row_words", "r"), ("stream_bits", "s")):
            if getattr(self, name) != getattr(default, name):
                words.append(f"{label}{getattr(self, name)}")
        return " ".join(words if self.thresholds else [*words, "no-thresholds"])

    def lanes(self, precision: str) -> int:
        return self.simd // LANE_BITS[precision]

    def arithmetic(self, precision: str) -> str | None:
        """Returns the narrowest of `precisions` that computes this precision exactly, or None."""
        return next((name for name in _EXACT_ARITHMETICS.get(precision, ()) if name in self.precisions), None)

    @property
    def runs(self) -> tuple[str, ...]:
        """The precisions of the problems that this design can run, widest first."""
        return tuple(name for name in _EXACT_ARITHMETICS if self.arithmetic(name))


@dataclass(frozen=True)
class Platform:
    """What a simulation and the cycle model assume of the board."""

    clock_hz: float = 200e6
    dram_bytes_per_second: float = 3.2e9  # reads and writes together
    dram_latency_seconds: float = 250e-9
    register_seconds: float = 150e-9  # one AXI-Lite access by the processor

    def __post_init__(self) -> None:
        _require_between("clock_hz", self.clock_hz, 1e6, 2e9)
        _require_between("dram_bytes_per_second", self.dram_bytes_per_second, 1e6, 1e13)
        _require_between("dram_latency_seconds", self.dram_latency_seconds, 0, 1e-3)
        _require_between("register_seconds", self.register_seconds, 0, 1e-3)

    def __str__(self) -> str:
        """Returns the clock, followed by any setting that is not the default."""
        default, words = Platform(), [f"{self.clock_hz / 1e6:g} MHz"]
        if self.dram_bytes_per_second != default.dram_bytes_per_second:
            words.append(f"DRAM {self.dram_bytes_per_second / 1e9:g} GB/s")
        if self.dram_latency_seconds != default.dram_latency_seconds:
            words.append(f"latency {self.dram_latency_seconds * 1e9:g} ns")
        if self.register_seconds != default.register_seconds:
            words.append(f"registers {self.register_seconds * 1e9:g} ns")
        return ", ".join(words)


def _require_power_of_two(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high or value & (value - 1):
        raise ValueError(f"{name} must be a power of two from {low} to {high}, not {value!r}")


def _require_whole(name: str, value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {value!r}")


def _require_between(name: str, value: object, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not low <= value <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
