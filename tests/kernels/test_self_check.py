"""What a user sees of the native kernels' self-check. arm_cores.py shows that it catches wrong kernels."""

import os

import pytest

import harness
import tierbench
from targets import HARNESS
from tierbench_kernels.backends.native import _native
from tierbench_kernels.precision import NETWORK_PRECISIONS

CASE = {"gemms": ["8x8x8"], "precisions": ["fp32"], "threads": [1], "budget_seconds": 0.01}
# Every worker runs this as it starts. Only the widest set is checked, and it fails in two precisions.
FAULT = """
from tierbench_kernels.backends.native import _native
_native.only_emulated = lambda isa, precision: isa == _native.instruction_sets()[-1]
_native.agrees_with_portable = lambda isa, precision: precision not in ("bf16", "int8")
"""


@pytest.fixture
def wrong_widest_set(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("TIERBENCH_ISA", raising=False)


def agrees_with_portable(isa, precision):
    if HARNESS:
        return harness.facts(HARNESS, isa, precision).agrees_with_portable
    return _native.agrees_with_portable(isa, precision)


@pytest.mark.parametrize("isa", harness.instruction_sets(HARNESS) if HARNESS else _native.instruction_sets())
def test_right_kernels_pass(isa):
    assert [name for name in NETWORK_PRECISIONS if not agrees_with_portable(isa, name)] == []


def test_a_wrong_set_is_unavailable_and_the_error_gives_a_way_out(wrong_widest_set, monkeypatch):
    narrower, widest = _native.instruction_sets()[-2:]
    measured = tierbench.kernels(**CASE, backends=["native", "numpy"])
    native, library = sorted(measured.records, key=lambda record: record.backend)
    assert (native.status, library.status) == ("skipped", "ok")
    for text in (native.reason, " ".join(measured.warnings)):
        assert f"the {widest} kernels give wrong results in bf16, int8" in text
        assert f"TIERBENCH_ISA={narrower} " in text

    monkeypatch.setenv("TIERBENCH_ISA", narrower)
    measured = tierbench.kernels(**CASE, backends=["native", "numpy"])
    assert all(record.status == "ok" and record.bound_seconds for record in measured.records)
    assert {roof.isa for roof in measured.roofs} == {narrower}
