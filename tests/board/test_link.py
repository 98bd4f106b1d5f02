import gc
import subprocess
import sys

import numpy as np
import pynq
import pytest

from simulated_board import DMA_TYPE, SimulatedBoard, write_overlay
from tierbench_kernels.backend import UnavailableError
from tierbench_kernels.backends.fpga import board_overlay
from tierbench_kernels.backends.fpga.board import BoardLink, open_board
from tierbench_kernels.backends.fpga.design import Design
from tierbench_kernels.backends.fpga.harness import RECEIVE, SEND
from tierbench_kernels.backends.fpga.registers import MAGIC, Control, Register, Start

GPIO = "xilinx.com:ip:axi_gpio:2.0"


@pytest.fixture
def board():
    return SimulatedBoard(Design()).activate()


@pytest.fixture
def link(board, tmp_path):
    return BoardLink(write_overlay(tmp_path))


def multiply(link, deadline_seconds=5.0):
    """A row of 64 ones by a column of 64 ones and one of 16, all binary."""
    memory = link.allocate(64)
    memory.bytes[:24].view(np.uint64)[:] = np.array([2**64 - 1, 2**16 - 1, 2**64 - 1], np.uint64)
    memory.flush()
    for register, value in {Register.ROWS: 1, Register.DEPTH: np.uint32(64), Register.COLUMNS: 2}.items():
        link.registers.write(register, value)
    link.registers.write(Register.START, Start.LOAD_WEIGHTS)
    link.receive.transfer(memory, 32, 8)
    link.send.transfer(memory, 0, 24)
    link.send.wait(deadline_seconds)
    link.receive.wait(deadline_seconds)
    memory.invalidate()
    return memory.bytes[32:40].view(np.int32).tolist()


def recovers(link):
    link.registers.write(Register.CONTROL, Control.RESET)
    link.reset()
    return multiply(link) == [64, -32]


def test_jobs_run_through_pynq(link):
    assert multiply(link) == multiply(link) == [64, -32]
    assert (link.basis, link.max_transfer_bytes) == ("measured", 2**26 - 8)


@pytest.mark.parametrize(("channel", "name"), [(SEND, "send"), (RECEIVE, "receive")])
def test_a_stuck_dma_times_out_and_can_be_reset(board, link, channel, name):
    board.harness.stick(channel)
    with pytest.raises(TimeoutError, match=f"DMA is stuck: it did not {name}"):
        multiply(link, 0.05)
    assert recovers(link)


@pytest.mark.parametrize(
    ("bits", "cause"), [(0x10, "internal"), (0x20, "slave"), (0x40, "decode"), (1, "halted")]
)
def test_a_dma_error_is_named(board, link, bits, cause):
    memory = link.allocate(8)
    link.receive.transfer(memory, 0, 8)
    board.dma.errors[RECEIVE] = bits
    with pytest.raises(OSError, match=cause):
        link.receive.wait(5)
    assert recovers(link)


def test_a_short_transfer_is_an_error(board, link):
    board.dma.lost_bytes = 8
    with pytest.raises(OSError, match="moved 16 of the 24 bytes"):
        multiply(link)


@pytest.mark.parametrize("fault", ["reset", "start"])
def test_a_dma_that_never_starts_does_not_hang(board, link, tmp_path, fault):
    board.dma.faults.add(fault)
    with pytest.raises(TimeoutError, match=fault):
        link.reset()
    link.close()
    with pytest.raises(TimeoutError, match=fault):
        BoardLink(write_overlay(tmp_path))


@pytest.mark.parametrize(("start", "nbytes"), [(0, 0), (8, 64), (-8, 8)])
def test_a_transfer_stays_within_its_buffer(link, start, nbytes):
    with pytest.raises(ValueError, match="not within"):
        link.receive.transfer(link.allocate(64), start, nbytes)


def test_exhausted_contiguous_memory(link):
    with pytest.raises(MemoryError, match="cma="):
        link.allocate(1 << 30)


@pytest.mark.parametrize(
    ("built_for", "locked", "megahertz", "warning"),
    [
        (200, False, 200, None),
        (200, True, 100, "built for 200 MHz, so it is slower"),
        (50, True, 100, "may be wrong"),
    ],
)
def test_the_clock_is_read_back(board, tmp_path, built_for, locked, megahertz, warning):
    board.clock_is_locked = locked
    link = BoardLink(write_overlay(tmp_path, megahertz=built_for))
    assert link.clock_hz == pytest.approx(megahertz * 1e6, rel=1e-4)
    assert [warning in text for text in link.warnings] == ([True] if warning else [])


@pytest.mark.parametrize(("built_for", "megahertz", "warnings"), [(125, 125, 0), (None, 100, 1)])
def test_a_zynq_7000_gets_its_clock(tmp_path, built_for, megahertz, warnings):
    SimulatedBoard(Design(), "armv7l").activate()
    bitstream = write_overlay(tmp_path, zynq_7000=True, megahertz=built_for)
    assert pynq.Overlay(str(bitstream), download=False).clock_dict[0]["frequency"] is None  # the trap
    link = BoardLink(bitstream)
    assert (link.clock_hz, len(link.warnings)) == (megahertz * 1e6, warnings)


@pytest.mark.parametrize("overlay", [{"others": [GPIO]}, {"engine_type": "example.org:user:mine:2.0"}])
def test_the_engine_is_found_by_type(board, tmp_path, overlay):
    assert BoardLink(write_overlay(tmp_path, **overlay)).registers.read(Register.MAGIC) == MAGIC


def test_a_narrow_length_register_limits_transfers(board, tmp_path):
    assert BoardLink(write_overlay(tmp_path, c_sg_length_width=14)).max_transfer_bytes == 2**14 - 8


@pytest.mark.parametrize(
    ("overlay", "message"),
    [
        ({"c_include_sg": 1}, "scatter-gather"),
        ({"c_micro_dma": 1}, "micro"),
        ({"c_include_s2mm": 0}, "one AXI DMA .* has none"),
        ({"engine_type": GPIO, "others": [GPIO]}, "one engine .* has block_1, block_2"),
        ({"engine_type": DMA_TYPE}, "one engine .* has none"),
    ],
)
def test_an_unfit_overlay_is_not_loaded(board, tmp_path, overlay, message):
    with pytest.raises(UnavailableError, match=message):
        BoardLink(write_overlay(tmp_path, **overlay))
    assert board.downloads == 0
    assert multiply(BoardLink(write_overlay(tmp_path))) == [64, -32]


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("bit", "there is no bitstream"),
        ("hwh", "overlay.hwh is missing"),
        ("end of the hwh", "cannot read"),
        ("pynq", "needs pynq"),
        ("NumPy 1", "numpy<2"),
        ("board", "finds no board"),
        ("root", "run as root"),
    ],
)
def test_what_is_missing_is_named(board, tmp_path, monkeypatch, missing, message):
    bitstream = write_overlay(tmp_path)
    if missing == "pynq":
        monkeypatch.setitem(sys.modules, "pynq", None)
    elif missing == "NumPy 1":
        monkeypatch.setattr(np, "__version__", "2.1.0")
    elif missing == "board":
        monkeypatch.delattr(pynq.Device, "_active_device")
        monkeypatch.setattr(pynq.Device, "_devices", [], raising=False)
    elif missing == "root":
        board.is_root = False
    elif missing == "end of the hwh":
        bitstream.with_suffix(".hwh").write_text("<EDKSYSTEM>")
    else:
        bitstream.with_suffix(f".{missing}").unlink()
    with pytest.raises(UnavailableError, match=message):
        BoardLink(bitstream)


def test_another_process_keeps_the_fabric_until_it_ends(board, tmp_path):
    hold = (
        "import pathlib, sys; from tierbench_kernels.backends.fpga import board_overlay as b;"
        "b.LOCK = pathlib.Path(sys.argv[1]); lock = b.lock_fpga(); print(flush=True); input()"
    )
    command = [sys.executable, "-c", hold, board_overlay.LOCK]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline()
        with pytest.raises(UnavailableError, match="another overlay is in use"):
            BoardLink(write_overlay(tmp_path))
        assert board.downloads == 0
        worker.kill()
    assert multiply(BoardLink(write_overlay(tmp_path))) == [64, -32]


def test_one_process_shares_its_link_until_it_is_dropped(board, tmp_path):
    bitstream = write_overlay(tmp_path)
    first = open_board(bitstream)
    assert open_board(bitstream) is first and board.downloads == 1
    del first
    gc.collect()
    assert BoardLink(bitstream) and board.downloads == 2
