"""The emulator catches what a card would punish, so a pass on it means something."""

from pathlib import Path

import numpy as np
import pytest

from cuda_emulator import SM_75, EmulatedGpu, KernelFault
from tierbench_kernels.backends.cuda.gpu import Kernel, Launch
from tierbench_kernels.backends.cuda.passes.maps import KERNELS
from tierbench_kernels.backends.walks import ARITY

WORDS = 192


@pytest.fixture
def gpu():
    return EmulatedGpu(SM_75, sources=Path(__file__).parent)


def run(gpu, name, *numbers, grid=(1, 1, 1), block=(64, 1, 1), shared_bytes=64):
    buffer, result = gpu.allocate(4 * WORDS), np.empty(WORDS, np.int32)
    arguments = (buffer, *(np.int32(number) if type(number) is int else number for number in numbers))
    gpu.bind([Launch(Kernel("faulty.cu", name), grid, block, arguments, shared_bytes)])()
    gpu.read(buffer, result)
    return result


def faults(gpu, name, number, tries=16):
    count = 0
    for _ in range(tries):
        try:
            run(gpu, name, number)
        except KernelFault as fault:
            assert "out of bounds" in str(fault)
            count += 1
    return count


def test_a_read_past_either_end_of_a_buffer_is_caught(gpu):
    assert faults(gpu, "reads", 0) == faults(gpu, "reads", WORDS - 1) == 0
    assert faults(gpu, "reads", -1) and faults(gpu, "reads", WORDS)


def test_a_write_past_either_end_of_a_buffer_is_always_caught(gpu):
    assert [faults(gpu, "writes", at) for at in (-1, 0, WORDS - 1, WORDS)] == [16, 0, 0, 16]


@pytest.mark.parametrize(
    ("name", "good", "bad", "message"),
    [
        ("reads_vector", 4, 2, r"faulty.cu:\d+: a misaligned access"),
        ("divides", 1, 0, "a division by zero"),
        ("shifts", 31, 32, "a shift by"),
        ("indexes_shared", 7, 8, r"faulty.cu:\d+: an index out of bounds, 8"),
        ("indexes_dynamic", 15, 16, "an access out of bounds"),
        ("leaves_early", 0, 32, r"faulty.cu:\d+: a divergent barrier"),
        ("splits_barrier", 64, 32, "a divergent barrier"),
        ("splits_warp", 32, 16, "a divergent warp"),
    ],
)
def test_a_fault_is_named_and_the_next_launch_runs(gpu, name, good, bad, message):
    with pytest.raises(KernelFault, match=f"{name} of faulty.cu: .*{message}"):
        run(gpu, name, bad)
    run(gpu, name, good)


@pytest.mark.parametrize("numbers", [(), (0, 0), (np.int64(0),), (np.float32(0),), (None,), (0.0,)])
def test_arguments_must_match_the_signature(gpu, numbers):
    with pytest.raises(KernelFault, match=r"its parameters are|no size on a card"):
        run(gpu, "reads", *numbers)


@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        ({"grid": (0, 1, 1)}, "its grid"),
        ({"grid": (1, 65536, 1)}, "its grid"),
        ({"block": (1, 1, 65)}, "its block"),
        ({"block": (43, 3, 1)}, "bound of 128 threads"),
        ({"shared_bytes": SM_75.shared_bytes + 1}, "too much shared memory"),
    ],
)
def test_a_cards_limits_hold(gpu, geometry, message):
    with pytest.raises(KernelFault, match=message):
        run(gpu, "reads", 0, **geometry)


def test_an_old_card_refuses_a_kernel_for_newer_ones(gpu):
    with pytest.raises(KernelFault, match="does not run on Emulated sm_75"):
        gpu.load(Kernel("faulty.cu", "reads", min_architecture=80))


def test_memory_runs_out(gpu):
    with pytest.raises(MemoryError):
        gpu.allocate(SM_75.memory_bytes + 1)


def test_buffers_and_each_blocks_shared_memory_start_as_junk(gpu):
    words = run(gpu, "keeps_shared", 0, grid=(5, 1, 1), block=(1, 1, 1))
    assert np.isnan(words.view(np.float32)).all()


@pytest.mark.parametrize("pair", [(0, 1), (1, 0), (0, 32), (32, 0)])
def test_a_race_shows_whichever_thread_should_have_come_first(gpu, pair):
    assert (run(gpu, "hands_over", *pair, 1, grid=(WORDS, 1, 1)) == 1).all()
    assert 0.3 < (run(gpu, "hands_over", *pair, 0, grid=(WORDS, 1, 1)) == 1).mean() < 0.7


@pytest.mark.parametrize("width", [8, 32])
def test_shuffles_and_votes(gpu, width):
    lane = np.arange(32)
    votes = sum(1 << i for i in range(0, 32, 3))
    expected = [
        lane // width * width + 3,
        lane ^ 5,
        np.where(lane % width + 2 < width, lane + 2, lane),
        np.where(lane % width >= 2, lane - 2, lane),
        np.where(lane < 8, votes & 0xFF, votes & ~0xFF),
        np.full(32, 5),
    ]
    np.testing.assert_array_equal(run(gpu, "shuffles", width, block=(32, 1, 1)), np.ravel(expected))


def test_intrinsics(gpu):
    dot = 127 * 127 - 128 * 127 - 3 + 8 + 1000
    assert run(gpu, "calculates", 1000)[:7].tolist() == [dot, 0x00773344, -0x5FFFFFF1, 3, 2, 2**31 - 1, 0]


def test_an_emulated_run_never_gives_a_time(gpu):
    with pytest.raises(RuntimeError, match="has no time"):
        gpu.time([gpu.bind([])])


def test_an_elementwise_operation_without_code_does_not_compile():
    assert KERNELS["map_1"].macros == (("OPERATIONS", len(ARITY)),)
    with pytest.raises(RuntimeError, match="give each operation"):
        EmulatedGpu(SM_75).load(Kernel("map.cu", "map_1", (("OPERATIONS", len(ARITY) + 1),)))
