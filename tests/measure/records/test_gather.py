import pytest

from fake_results import record, results
from tierbench.measure.records.gather import warnings_for


def canaries(quiet, slow):
    return [record(canary_samples=[1.0] * quiet + [1.4] * slow, quiet_canary_seconds=1.0)]


def test_a_quiet_run_has_no_warnings():
    assert list(warnings_for(results(records=canaries(50, 50), foreign_share=0.05))) == []


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"records": canaries(3, 97)}, "rarely-quiet"),
        ({"foreign_share": 0.5}, "busy"),
        ({"rounds": 3}, "few-rounds"),
        ({"records": [record(threads=8)]}, "too-many-threads"),
        ({"records": [record(bound_seconds=None)]}, "no-bound"),
    ],
)
def test_each_trouble_has_its_warning(changes, code):
    (warning,) = warnings_for(results(**changes))
    assert warning.code == code


@pytest.mark.parametrize(
    ("limit", "virtual", "codes"), [("L3", True, ["shared-cache"]), ("L3", False, []), ("DRAM", True, [])]
)
def test_a_cache_that_other_guests_share_has_a_warning(limit, virtual, codes):
    host = results().host.model_copy(update={"virtual_machine": virtual})
    assert [each.code for each in warnings_for(results(host=host, records=[record(limit=limit)]))] == codes


def test_only_a_right_answer_above_its_roof_casts_doubt_on_the_roofs():
    assert not list(warnings_for(results(records=[record(status="inexact", flags=["above-roof"])])))
    (warning,) = warnings_for(results(records=[record(flags=["above-roof"])]))
    assert warning.code == "above-roof"
