import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierbench.features.diagnose.causes import (
    Alternative,
    Step,
    diagnosis_of,
    explain,
    traffic,
    with_remedies,
)
from tierbench.features.diagnose.document import Evidence
from tierbench.features.diagnose.view import evidence, waterfall
from tierbench.results.predictions import Case
from tierbench.roofline.bound import Bound, Ceilings, Level

CEILINGS = Ceilings({"fp32": 1e11}, (Level("L2", 1e11, 10**6), Level("DRAM", 1e10, None)))
CASE = Case(model="net", digest="0", device="cpu", backend="native", precision="fp32", batch=1, threads=1)


def step(seconds, ops=10**8, weight_bytes=0, kind="conv", name="layer", **facts):
    """By default 1 ms on the compute roof."""
    moving = traffic(weight_bytes, 0, weight_bytes, CEILINGS)
    facts = {"ops": ops, "executed_ops": ops, "roof_ops_per_second": 1e11} | moving | facts
    bound = max(
        Bound(facts["executed_ops"] / 1e11, "compute"), Bound(moving["memory_seconds"], moving["level"])
    )
    return Step(name, kind, "shape", seconds, bound if bound.seconds else None, Evidence(**facts))


def diagnosed(*steps, rivals=()):
    found = diagnosis_of(CASE, steps, basis="measured", bound_basis="measured")
    return with_remedies(found, [Alternative(*each) for each in rivals])


@pytest.mark.parametrize(
    ("planted", "cause", "level", "figure"),
    [
        (step(1.05e-3), "compute", None, "95% of the 100 GOP/s roof"),
        (step(0.012, weight_bytes=10**8), "memory", "DRAM", "100 MB takes 10.0 ms"),
        (step(1.2e-6, ops=100, weight_bytes=10**5), "memory", "L2", "L2 at 100 GB/s"),
        (step(2e-6, ops=500, overhead_seconds=1.9e-6), "overhead", None, "takes 1.90 us"),
        (step(2e-3, tile_fill=0.53, aligned_shape="twin"), "tiles", None, "53% of the speed of twin"),
        (step(1e-4, ops=0, kind="conversion"), "layout", None, "100 us"),
        (step(1e-4, ops=0, kind="transfer"), "transfer", None, "100 us"),
        (step(3e-3, one_thread_seconds=4.2e-3, roof_speedup=4), "threads", None, "1.40x the speed"),
        (step(1e-2), "unexplained", None, "10% of the 100 GOP/s roof"),
        (step(1e-3, ops=0, kind="norm"), "unexplained", None, "no roof"),
        (step(0.7e-3, executed_ops=25 * 10**6), "compute", None, "4.00x fewer operations"),
        (step(0.625e-3, executed_ops=6 * 10**7, padding_ops=4 * 10**7), "compute", None, "padding, is 96%"),
    ],
)
def test_each_cause_is_named_with_its_evidence(planted, cause, level, figure):
    layer = explain(planted)
    assert (layer.cause, layer.level) == (cause, level)
    assert figure in evidence(layer)


def test_threads_are_not_blamed_for_a_roof_that_does_not_scale():
    layer = explain(step(0.011, weight_bytes=10**8, one_thread_seconds=0.011, roof_speedup=1))
    assert [loss.cause for loss in layer.losses] == ["memory"]


def test_other_programs_are_charged_only_what_nothing_else_explains():
    disturbed, quick = explain(step(5e-3, foreign_share=0.75)), explain(step(1.2e-3, foreign_share=0.75))
    assert (disturbed.cause, disturbed.losses[0].cause) == ("compute", "contention")
    assert [loss.cause for loss in quick.losses] == ["compute"]


def test_a_small_known_loss_does_not_hide_a_large_unknown_one():
    assert explain(step(1e-2, overhead_seconds=2.5e-3)).cause == "unexplained"


def test_layers_rank_by_time_lost_and_a_network_on_its_roof_is_compute_bound():
    found = diagnosed(
        step(0.0102, ops=10**9, name="large"), step(5e-4, ops=0, kind="conversion", name="copy")
    )
    assert [layer.name for layer in found.layers] == ["copy", "large"]
    assert (found.cause, found.cause_seconds) == ("compute", pytest.approx(0.0102))


def test_doubled_hardware_helps_until_the_other_roof_takes_over():
    speedups = {
        each.change: each.speedup for each in diagnosed(step(1.5e-3, weight_bytes=15 * 10**6)).remedies
    }
    assert speedups == pytest.approx({"bandwidth": 1.5, "compute": 1})


def test_only_a_rival_that_differs_in_one_way_is_a_remedy_and_a_batch_counts_per_input():
    def rival(seconds, **changes):
        return CASE.model_copy(update=changes), seconds, "measured"

    rivals = [rival(2e-3, batch=8), rival(4e-4, precision="int8"), rival(1e-9, precision="int8", batch=8)]
    remedies = diagnosed(step(1e-3), rivals=[*rivals, rival(1e-9, model="other", threads=2)]).remedies
    assert [(each.change, each.to, round(each.speedup, 2), each.basis) for each in remedies] == [
        ("batch", "8", 4, "measured"),
        ("precision", "int8", 2.5, "measured"),
        ("compute", "2x", 2, "estimated"),
        ("bandwidth", "2x", 1, "estimated"),
    ]


TIMES = st.floats(1e-7, 1)
STEPS = st.builds(
    step,
    TIMES,
    ops=st.integers(0, 10**10),
    weight_bytes=st.integers(0, 10**9),
    kind=st.sampled_from(["conv", "conversion", "transfer"]),
    overhead_seconds=TIMES,
    tile_fill=st.none() | st.floats(0, 1),
    one_thread_seconds=st.none() | TIMES,
    roof_speedup=st.floats(1, 8),
)


@given(st.lists(STEPS, min_size=1, max_size=5))
def test_the_waterfall_adds_up_even_where_steps_beat_their_bounds(steps):
    *bars, whole = waterfall(diagnosed(*steps))
    assert whole.seconds == pytest.approx(sum(each.seconds for each in steps))
    assert bars[-1].start_seconds + bars[-1].seconds == pytest.approx(whole.seconds, abs=1e-12)
    assert all(bar.seconds > 0 for bar in bars[1:] if bar.cause != "unexplained")


def test_rounding_is_no_loss():
    assert not diagnosed(step(1e-3 * (1 + 1e-15))).losses
