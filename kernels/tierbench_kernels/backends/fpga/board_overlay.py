"""Loads a bitstream through PYNQ: finds its engine and DMA, locks the FPGA, and sets and reads the clock."""

import fcntl
import importlib
import time
import warnings
from pathlib import Path
from typing import IO, Any

import numpy as np

from tierbench_kernels.backend import UnavailableError

LOCK = Path("/run/lock/tierbench-fpga.lock")
LOCK_SECONDS = 5.0  # how long to wait for the lock, which an exiting worker may still hold
_DMA_TYPE = "xilinx.com:ip:axi_dma:"
_CLOCK_TOLERANCE = 0.01
_ROOT_HINT = "run as root with PYNQ's environment (`sudo -i`)"
_SIMULATE_HINT = "or simulate with --backend fpga"

Block = dict[str, Any]  # an entry of PYNQ's `ip_dict`


def import_pynq(bitstream: Path) -> Any:
    """Imports PYNQ. Raises UnavailableError if the bitstream, its .hwh, PYNQ or a board is missing."""
    if not bitstream.is_file():
        raise UnavailableError(
            f"there is no bitstream {bitstream}; build one with overlay.tcl, {_SIMULATE_HINT}"
        )
    handoff = bitstream.with_suffix(".hwh")
    if not handoff.is_file():
        raise UnavailableError(f"{handoff} is missing; copy the build's .hwh beside the bitstream")
    try:
        pynq = importlib.import_module("pynq")
        importlib.import_module("pynq.lib.dma")
    except ImportError as error:
        raise UnavailableError(
            f"a bitstream needs pynq ({error}); use the Python of the board's PYNQ image, {_SIMULATE_HINT}"
        ) from None
    if pynq.__version__.startswith("4.0") and not np.__version__.startswith("1."):  # allocate would fail
        raise UnavailableError(f"pynq 4.0 fails on NumPy {np.__version__}; run `pip install 'numpy<2'`")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _ = pynq.Device.active_device
    except (RuntimeError, OSError) as error:
        raise UnavailableError(
            f"PYNQ finds no board ({error}); on one, {_ROOT_HINT}, {_SIMULATE_HINT}"
        ) from None
    return pynq


def lock_fpga() -> IO[bytes]:
    """Locks the FPGA for this process until the returned file is closed or the process ends."""
    try:
        lock = LOCK.open("ab")
    except OSError as error:
        raise UnavailableError(f"cannot open {LOCK} ({error.strerror}); {_ROOT_HINT}") from None
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        except BlockingIOError:
            if time.monotonic() >= deadline:
                lock.close()
                raise UnavailableError(
                    f"another overlay is in use on this board (it holds {LOCK}); "
                    "let that run end, and give one bitstream to a run"
                ) from None
            time.sleep(0.05)


def read_overlay(pynq: Any, bitstream: Path) -> Any:
    """Parses the overlay's files without programming the FPGA."""
    try:
        return pynq.Overlay(str(bitstream), download=False)
    except Exception as error:  # PYNQ's parsers raise many kinds of exception
        raise _pynq_error(f"read {bitstream} and its .hwh", error) from error


def find_blocks(overlay: Any) -> tuple[Block, Block]:
    """Finds the engine and the DMA by their types, as probing registers could upset another block."""
    blocks = {name: dict(block) for name, block in overlay.ip_dict.items() if "phys_addr" in block}
    dmas = {name: block for name, block in blocks.items() if block["type"].startswith(_DMA_TYPE)}
    others = {name: block for name, block in blocks.items() if name not in dmas}
    engines = {name: block for name, block in others.items() if "tierbench" in block["type"]} or others
    engine = _only(engines, "engine (a block with 'tierbench' in its type, or the one beside the DMA)")
    two_way_dmas = {
        name: block
        for name, block in dmas.items()
        if _setting(block, "c_include_mm2s") and _setting(block, "c_include_s2mm")
    }
    dma = _only(two_way_dmas, "AXI DMA that both reads and writes")
    for parameter, mode in (("c_include_sg", "scatter-gather"), ("c_micro_dma", "micro")):
        if _setting(dma, parameter):
            raise UnavailableError(
                f"the DMA {dma['fullpath']} is in {mode} mode; build the overlay with {parameter} = 0"
            )
    return engine, dma


def max_transfer_bytes(dma: Block) -> int:
    """Returns the DMA's longest transfer, in whole bus words so that the next is aligned too."""
    bus_bits = max(_setting(dma, f"c_m_axi_{way}_data_width") for way in ("mm2s", "s2mm"))
    return (1 << (_setting(dma, "c_sg_length_width") or 14)) - bus_bits // 8


def program(pynq: Any, overlay: Any) -> tuple[float, tuple[str, ...]]:
    """Programs the FPGA, and returns its first clock as read back, in hertz, and any warning about it."""
    stated_mhz = [_stated_megahertz(overlay, index) for index in overlay.clock_dict]
    for index, megahertz in zip(overlay.clock_dict, stated_mhz, strict=True):
        overlay.clock_dict[index]["frequency"] = megahertz or pynq.ps.DEFAULT_PL_CLK_MHZ
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting frequency to the closest")
            overlay.download()
        actual_mhz = float(pynq.Clocks.fclk0_mhz)
    except Exception as error:
        raise _pynq_error(f"load {overlay.bitfile_name}", error) from error
    return 1e6 * actual_mhz, _clock_warnings(actual_mhz, stated_mhz[0])


def _stated_megahertz(overlay: Any, index: int) -> float | None:
    """Returns the frequency that the .hwh gives for a clock, or None.

    PYNQ 4.0 finds no frequency in a Zynq-7000's .hwh, and then fails to download it, so the blocks'
    parameters are searched too.
    """
    name = f"PCW_ACT_FPGA{index}_PERIPHERAL_FREQMHZ"
    found = [overlay.clock_dict[index].get("frequency")]
    found += [block["parameters"].get(name) for block in overlay.ip_dict.values()]
    return next((float(value) for value in found if value), None)


def _clock_warnings(actual_mhz: float, stated_mhz: float | None) -> tuple[str, ...]:
    runs = f"the fabric runs at {actual_mhz:.4g} MHz"
    if stated_mhz is None:
        return (f"{runs}, and the .hwh does not say what it was built for",)
    if abs(actual_mhz - stated_mhz) <= _CLOCK_TOLERANCE * stated_mhz:
        return ()
    effect = "it is slower than it could be" if actual_mhz < stated_mhz else "its results may be wrong"
    return (f"{runs} but was built for {stated_mhz:.4g} MHz, so {effect}",)


def _only(blocks: dict[str, Block], what: str) -> Block:
    if len(blocks) != 1:
        raise UnavailableError(f"the overlay must have one {what}, and has {', '.join(blocks) or 'none'}")
    return next(iter(blocks.values()))


def _setting(block: Block, name: str) -> int:
    return int(block["parameters"].get(name, 0))


def _pynq_error(action: str, error: Exception) -> UnavailableError:
    denied = isinstance(error, PermissionError) or "Root permissions" in str(error)
    fix = _ROOT_HINT if denied else "check that both files are whole, from one build, and for this board"
    return UnavailableError(f"PYNQ cannot {action} ({error}); {fix}")
