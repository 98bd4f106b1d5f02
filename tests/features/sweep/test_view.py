"""Choosing among invented designs."""

from tierbench.features.sweep.document import Resources, SweptDesign
from tierbench.features.sweep.view import chosen, is_dominated

BUDGET = Resources(luts=1000, brams=10, dsps=0)


def design(speed, luts, brams=1, dsps=0):
    used = Resources(luts=luts, brams=brams, dsps=dsps)
    return SweptDesign.model_construct(
        seconds=1 / speed, inputs_per_second=speed, resources=used, exceeds=used.over(BUDGET)
    )


def test_a_design_fits_up_to_each_limit():
    assert design(1, 1000, 10).exceeds == []
    assert design(1, 1001, 10.5, 1).exceeds == ["luts", "brams", "dsps"]


def test_the_smallest_of_the_fastest_that_fit_is_chosen():
    slow, lean, fat, over = design(97, 100), design(99, 400), design(100, 900), design(500, 100, dsps=1)
    assert chosen([slow, fat, lean, over], BUDGET) is lean
    assert chosen([over], BUDGET) is None


def test_a_design_is_dominated_only_if_it_is_best_in_no_resource():
    designs = _, _, wasteful = design(10, 100, 8), design(10, 200, 2), design(9, 200, 8)
    assert [each for each in designs if is_dominated(each, designs)] == [wasteful]
