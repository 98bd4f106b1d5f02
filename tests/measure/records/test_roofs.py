import pytest

from fake_results import record, results, roof
from tierbench.measure.records import roofs
from tierbench.measure.records.roofs import library_roofs, scaling_points
from tierbench.results.machine import MatrixUnit
from tierbench.roofline.bound import backend_key, ceilings_for

UNITS = [MatrixUnit(name="AMX-INT8", precisions=["int8"])]
PROBED = [roof("fp32", 1e9), roof("int8", 4e9), roof("int8", 8e9, threads=2)]


def case(rate, **changes):
    fields = {"backend": "library", "isa": None, "precision": "int8", "samples": [2e6 / rate, 1.0]}
    return record(**fields | changes)


@pytest.mark.parametrize("units", [UNITS, [], None], ids=["a unit", "no unit", "unknown"])
def test_the_best_rate_on_the_same_cpus_is_the_roof_of_every_backend(units):
    cases = [case(5e9), case(7e9, backend="best"), case(6e9), case(7.5e9, threads=2)]
    (shown,) = library_roofs(PROBED, cases, units)
    assert (shown.source, shown.backend, shown.work_per_second) == ("library", "best", pytest.approx(7e9))
    for held in (*cases[:2], record()):
        ceilings = ceilings_for([*PROBED, shown], backend_key(held))
        assert ceilings.ops_per_second == {"fp32": 1e9, "int8": pytest.approx(7e9)}
        assert ceilings.libraries == {"int8": "best"}
        assert ceilings.as_probed() == ceilings_for(PROBED, backend_key(held))


def test_a_library_also_raises_the_slower_roofs_of_the_precisions_that_its_own_holds():
    probed = [*PROBED, roof("bf16", 1e9), roof("ternary", 5e9), roof("binary", 9e9)]
    found = ceilings_for([*probed, *library_roofs(probed, [case(7e9)], [])], backend_key(record()))
    assert found.ops_per_second == pytest.approx(
        {"fp32": 1e9, "bf16": 1e9, "int8": 7e9, "ternary": 7e9, "binary": 9e9}
    )


@pytest.mark.parametrize(
    ("fast", "units"),
    [
        (case(3e9), UNITS),
        (case(9e9, precision="bf16"), UNITS),
        (case(9e9, status="inexact"), UNITS),
        (case(9e9, backend="native", isa="avx2"), UNITS),
        (case(9e9, device="card"), UNITS),
        (case(9e9, threads=3), UNITS),
        (case(6e9, executed_ops=10**6), UNITS),
    ],
    ids=["slow", "unprobed", "inexact", "native", "card", "no probe", "shortcut"],
)
def test_what_sets_no_roof(fast, units):
    assert library_roofs(PROBED, [fast], units) == []


HOST = results().host.model_copy(
    update={
        "matrix_units": [
            MatrixUnit(name="SME", precisions=["int8", "ternary-int8"]),
            MatrixUnit(name="AMX-INT8", precisions=["int8", "binary"], probed=True),
        ]
    }
)


@pytest.mark.parametrize(
    ("precision", "absent", "tried_libraries", "advice"),
    [
        ("int8", ["openvino", "torch"], True, "Install the openvino or torch extra"),
        ("int8", ["torch"], False, "Install the torch extra"),
        ("int8", [], False, "`tierbench roofs` times a large GEMM"),
        ("int8", [], True, "No library beat the probe"),
        ("ternary-int8", ["torch"], True, "installing one would not help"),
    ],
)
def test_a_roof_that_may_understate_says_what_would_help(
    monkeypatch, precision, absent, tried_libraries, advice
):
    monkeypatch.setattr(roofs, "installed", lambda name: name not in absent)
    probed = [roof(precision, 1e9), roof("binary", 1e9), roof(precision, 1e9, device="card")]
    served, *others = roofs.with_caveats(probed, [], HOST, tried_libraries)
    assert served.caveat.startswith("May understate the device, as no probe reaches its SME.")
    assert advice in served.caveat
    assert others == probed[1:]


ORDER = [4, 5, 0, 1]


def on(cpus, name, rate, **changes):
    return roof(name, rate, threads=len(cpus), cpus=cpus, **changes)


def test_a_curve_follows_the_order_of_the_cpus_and_keeps_a_failed_point():
    measured = [
        *(on(ORDER[:n], "int8", rate) for n, rate in ((4, 30), (1, 10), (2, None))),
        *(on(ORDER[:n], "fp32", 1) for n in (1, 4)),
        *(on(ORDER[:n], "L2", 1, capacity_bytes=1) for n in (1, 2, 4)),
        on([0, 1], "int8", 5),
        on(ORDER, "int8", 99, source="library"),
    ]
    assert [(p.name, p.threads, p.speedup, p.efficiency) for p in scaling_points(measured, ORDER)] == [
        ("int8", 1, 1, 1),
        ("int8", 2, None, None),
        ("int8", 4, 3, 0.75),
    ]


def test_a_curve_needs_one_thread_and_another_count():
    assert scaling_points([on(ORDER[:1], "fp32", 1)], ORDER) == []
    assert scaling_points([on(ORDER[:2], "fp32", 1), on(ORDER, "fp32", 2)], ORDER) == []
