"""The engine's interface: its Verilog parameters, its registers, and the bytes on its two streams.

A job multiplies ROWS rows of DEPTH values by COLUMNS columns of weights. Write the registers that changed,
write START, and move one transfer each way. Everything is little-endian, the first value in the lowest bits.

Values. Binary: 1 is +1, 0 is -1. Ternary: two bits, two's complement. int8: signed.

A vector (a row, or a column of weights) is `words` = ceil(DEPTH / lanes) words of SIMD bits; what lies past
DEPTH is ignored. On the stream a word takes max(SIMD, STREAM_BITS) bits, and a narrower one at their low end.

The input stream holds these, back to back. Its TLAST is ignored, so it may be cut at any beat.

1. With LOAD_WEIGHTS, COLUMNS vectors. Column c stays in PE c % PE, from word WEIGHT_BASE + c // PE x words.
2. With LOAD_THRESHOLDS, for each column two int32 in rising order, in max(64, STREAM_BITS) bits. They stay in
   entry THRESHOLD_BASE + c // PE. A binary output is 1 from the first up, and ignores the second. A ternary
   one is -1 below the first, and 1 from the second up.
3. ROWS vectors. With MASKED, each word of a binary row is followed by a mask word, and a value whose mask bit
   is 0 counts as zero: this keeps a convolution's zero padding exact, with thresholds too.

The output stream holds, for each row, COLUMNS values (int32, binary or ternary) and then zeros up to a whole
beat. TLAST marks the job's last beat. A job of no rows only loads, and sends nothing.
"""

import enum
from pathlib import Path

from tierbench_kernels.backends.fpga.design import Design

TOP = "tierbench_engine"
SOURCES = tuple(sorted((Path(__file__).parent / "rtl").glob("*.v")))
ADDRESS_BITS = 12

MAGIC = 0x54494552  # "TIER"
VERSION = 1

PRECISION_CODES = {"binary": 0, "ternary": 1, "int8": 2}  # in START, and the bit's place in PRECISIONS
MAX_COLUMNS = (1 << 20) - 1
SETUP_CYCLES = 20  # from START until the first beat can be taken: the job is checked meanwhile
# The most folds (a sum from each PE) in flight between the array's input and the output packer.
RESULT_FOLDS = 32


class Register(enum.IntEnum):
    """Byte offsets of 32-bit registers. Job registers keep their values from one job to the next."""

    MAGIC = 0x00
    VERSION = 0x04
    PE = 0x08
    SIMD = 0x0C
    PRECISIONS = 0x10
    WEIGHT_WORDS = 0x14
    ROW_WORDS = 0x18
    THRESHOLD_WORDS = 0x1C
    STREAM_BITS = 0x20

    CONTROL = 0x30  # written with Control flags
    STATUS = 0x34  # read as Status flags

    ROWS = 0x40
    DEPTH = 0x44  # in values
    COLUMNS = 0x48
    WEIGHT_BASE = 0x4C
    THRESHOLD_BASE = 0x50
    START = 0x54  # written with a precision's code | Start flags

    # Cycle counters of 64 bits, the low half first. They count only during jobs and accumulate across them.
    # Read them while the engine is idle.
    TOTAL_CYCLES = 0x60  # the sum of the other four
    BUSY_CYCLES = 0x68  # the array took a word
    INPUT_STALLED_CYCLES = 0x70  # the array was waiting for a whole row
    OUTPUT_STALLED_CYCLES = 0x78  # the array had no room for results, or the last ones were leaving
    LOAD_CYCLES = 0x80  # the job was being checked, or weights or thresholds loaded


class Start(enum.IntFlag):
    LOAD_WEIGHTS = 1 << 2
    LOAD_THRESHOLDS = 1 << 3
    BINARY_OUTPUT = 1 << 4
    TERNARY_OUTPUT = 1 << 5
    MASKED = 1 << 6


class Control(enum.IntFlag):
    RESET = 1 << 0  # drops the job, its results and the errors; weights, thresholds and counters stay
    CLEAR_COUNTERS = 1 << 1


class Status(enum.IntFlag):
    """The STATUS register's bits.

    A refused job moves no data. Errors stay set until a RESET, or a START while the engine is idle.
    """

    RUNNING = 1 << 0
    DONE = 1 << 1
    BAD_MODE = 1 << 2  # arithmetic or thresholds that are not built, two outputs, or a mask without binary
    BAD_SHAPE = 1 << 3  # no depth, no columns, too many columns, or a row longer than ROW_WORDS
    WEIGHTS_OVERFLOW = 1 << 4
    THRESHOLDS_OVERFLOW = 1 << 5
    WRITE_WHILE_RUNNING = 1 << 6  # to a job register or START; the write was dropped and the job went on


def threshold_words(design: Design) -> int:
    """Returns how many pairs of thresholds each PE stores, which is at most what one block RAM holds."""
    return min(design.weight_words, 512) if design.thresholds else 0


def parameters(design: Design) -> dict[str, int]:
    """Returns the top module's parameters. Each can be read back from the register of the same name."""
    return {
        "PE": design.pe,
        "SIMD": design.simd,
        "PRECISIONS": sum(1 << PRECISION_CODES[name] for name in set(design.precisions)),
        "WEIGHT_WORDS": design.weight_words,
        "ROW_WORDS": design.row_words,
        "THRESHOLD_WORDS": threshold_words(design),
        "STREAM_BITS": design.stream_bits,
    }


def latency_cycles(design: Design) -> int:
    """Returns the cycles from the busy cycle that ends a fold until its first beat can leave."""
    tree_cycles = (design.simd // 8).bit_length() // 2
    return 12 + tree_cycles
