import pytest

from fake_results import record, roof
from tierbench.measure.records.libraries import library_roofs
from tierbench.results import MatrixUnit
from tierbench.roofline.bound import backend_key, ceilings_for

UNITS = [MatrixUnit(name="AMX-INT8", precisions=["int8"])]
PROBED = [roof("fp32", 1e9), roof("int8", 4e9), roof("int8", 8e9, threads=2)]


def case(rate, **changes):
    fields = {"backend": "library", "isa": None, "precision": "int8", "samples": [2e6 / rate, 1.0]}
    return record(**fields | changes)


def test_the_best_rate_on_the_same_cpus_is_the_roof_of_every_library_and_not_of_native():
    cases = [case(5e9), case(7e9, backend="best"), case(6e9), case(7.5e9, threads=2)]
    (shown,) = library_roofs(PROBED, cases, UNITS)
    assert (shown.source, shown.backend, shown.work_per_second) == ("library", "best", pytest.approx(7e9))
    for held in cases[:2]:
        ceilings = ceilings_for([*PROBED, shown], backend_key(held))
        assert ceilings.ops_per_second == {"fp32": 1e9, "int8": pytest.approx(7e9)}
        assert ceilings.libraries == {"int8": "best"}
    native = ceilings_for([*PROBED, shown], backend_key(record()))
    assert (native.ops_per_second["int8"], native.libraries) == (4e9, {})


@pytest.mark.parametrize(
    ("fast", "units"),
    [
        (case(9e9), []),
        (case(9e9), None),
        (case(3e9), UNITS),
        (case(9e9, precision="fp32"), UNITS),
        (case(9e9, status="inexact"), UNITS),
        (case(9e9, backend="native", isa="avx2"), UNITS),
        (case(9e9, device="card"), UNITS),
        (case(9e9, threads=3), UNITS),
        (case(6e9, executed_ops=10**6), UNITS),
    ],
    ids=["no unit", "unknown", "slow", "unserved", "inexact", "native", "card", "no probe", "shortcut"],
)
def test_what_sets_no_roof(fast, units):
    assert library_roofs(PROBED, [fast], units) == []
