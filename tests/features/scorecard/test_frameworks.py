"""The shipped frameworks: every fact has a source and a date, and every score follows one rule."""

from tierbench.features.scorecard.criteria import built_ins, candidates_named

SCORE_OF_WORD = {"permissive": 5, "copyleft": 3, "proprietary": 2, "active": 5, "slowed": 3, "ended": 1}
SCORE_OF_COUNT = {1: 1, 2: 2, 3: 3, 4: 4, 5: 4}


def cells():
    return [(each.name, key, cell) for each in built_ins("frameworks") for key, cell in each.cells.items()]


def test_sixteen_ship_and_no_name_means_two():
    frameworks = built_ins("frameworks")
    assert len(frameworks) == 16
    for framework in frameworks:
        for name in (framework.name, framework.title, *framework.aliases):
            assert candidates_named(name, frameworks) == [framework]


def test_every_fact_has_a_source_and_a_date():
    assert [
        (name, key) for name, key, cell in cells() if not (cell.values and cell.source and cell.date)
    ] == []


def test_every_score_is_model_labelled_and_follows_from_its_fact():
    for name, key, cell in cells():
        if key in ("licence", "maintenance"):
            expected = SCORE_OF_WORD[cell.values[-1]]
        else:
            expected = SCORE_OF_COUNT.get(len(set(cell.values)), 5)
        assert (cell.score, cell.basis) == (expected, "model-labelled"), (name, key)
