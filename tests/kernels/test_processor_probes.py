"""The probes of the clock and of working sets do the work that they claim. Nothing here asserts a speed."""

from collections import Counter

import numpy as np
import pytest

from tierbench_kernels.backends.native import _native, probes
from tierbench_kernels.backends.native.machine import machine
from tierbench_kernels.caches import allowed_cpus

NODE_BYTES, PAGE_BYTES = 128, 4096


def buffer_of(size_bytes):
    return _native.ReadProbe(machine("portable", 1, None), size_bytes).buffers()[0]


def chased(size_bytes):
    """Returns the offsets that one lap of the pointers visits, and last the one at which it ends."""
    buffer = buffer_of(size_bytes)
    assert _native.time_dependent_load(buffer) > 0
    following = (buffer.view(np.int64)[:: NODE_BYTES // 8] - buffer.ctypes.data).tolist()
    offsets = [0]
    for _ in following:
        offsets.append(following[offsets[-1] // NODE_BYTES])
    return offsets


@pytest.mark.parametrize("pages", [1, 3, 64, 257, 768])
def test_the_pointers_form_one_cycle_through_the_whole_working_set(pages):
    *lap, end = chased(pages * PAGE_BYTES)
    assert (sorted(lap), end) == (list(range(0, pages * PAGE_BYTES, NODE_BYTES)), 0)


@pytest.mark.parametrize("pages", [512, 768])
def test_the_chase_has_no_stride_and_seldom_stays_in_a_page(pages):
    offsets = np.array(chased(pages * PAGE_BYTES))
    assert max(Counter(np.diff(offsets).tolist()).values()) < 0.002 * len(offsets)
    assert np.mean(np.diff(offsets // PAGE_BYTES) == 0) < 3 / pages


def test_a_chase_writes_nothing_beyond_its_working_set():
    buffer = buffer_of(8 * PAGE_BYTES)
    rest = buffer[3 * PAGE_BYTES :].copy()
    _native.time_dependent_load(buffer[: 3 * PAGE_BYTES])
    assert np.array_equal(buffer[3 * PAGE_BYTES :], rest)


@pytest.mark.parametrize("part", [slice(0), slice(100), slice(8, 8 + PAGE_BYTES), slice(None, None, 2)])
def test_a_working_set_must_be_whole_aligned_pages(part):
    working_set = buffer_of(2 * PAGE_BYTES)[part]
    with pytest.raises(ValueError, match="a working set must"):
        _native.time_dependent_load(working_set)
    with pytest.raises(ValueError, match="a working set must"):
        _native.time_reads(machine("portable", 1, None), [working_set], 0, 1)


def test_only_a_load_has_operations_per_cycle():
    cpus = tuple(allowed_cpus()[:1])
    (scalar_hertz, nothing), loaded = (
        probes.measure_clock("portable", cpus, each) for each in (None, "fp32")
    )
    assert nothing is None
    assert min(scalar_hertz, *loaded) > 0


@pytest.mark.parametrize(
    ("summary", "expected"),
    [("AnonHugePages:   4096 kB", True), ("AnonHugePages:   2048 kB", False), ("Rss: 1 kB", None)],
)
def test_huge_pages_are_claimed_only_if_they_were_given(tmp_path, monkeypatch, summary, expected):
    monkeypatch.setattr(probes, "_dram", lambda *_: _native.ReadProbe(machine("portable", 1, None), 4 << 20))
    monkeypatch.setattr(probes, "_MEMORY_SUMMARY", tmp_path / "summary")
    working_sets = probes.WorkingSets("portable", 1, None)
    assert working_sets.has_huge_pages() is None
    (tmp_path / "summary").write_text(f"Pss: 5 kB\n{summary}\n")
    assert working_sets.has_huge_pages() is expected
