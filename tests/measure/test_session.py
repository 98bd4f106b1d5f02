"""Whole runs on the fake backend, whose times come from a formula."""

import pytest

import fake_backend
import tierbench
from fake_backend import BYTES_PER_SECOND, CURSED_M, L1_BYTES, expected_seconds
from tierbench.features import recording
from tierbench.measure import session
from tierbench.models.shapes import NamedProblem
from tierbench.results import read_results
from tierbench_kernels.problem import GemmProblem
from tierbench_kernels.reference import DISTRIBUTION

HEALTHY = GemmProblem(m=100, n=100, k=100)
CURSED = GemmProblem(m=CURSED_M, n=100, k=100)


@pytest.fixture(autouse=True)
def diary(tmp_path, monkeypatch):
    return fake_backend.install(tmp_path, monkeypatch)


def run(*problems, backends=("fake",), **options):
    return tierbench.kernels(
        problems=problems, backends=backends, threads=[1], budget_seconds=0.01, **options
    )


def test_a_record_holds_its_time_its_bound_and_its_overhead():
    results = run(HEALTHY, GemmProblem(m=4, n=4, k=4))
    large, tiny = results.records
    assert (large.status, large.flags, large.rounds) == ("ok", [], results.rounds)
    assert large.checked_after_timing
    assert large.seconds == pytest.approx(expected_seconds(HEALTHY))
    assert (large.bound_seconds, large.limit) == (pytest.approx(2e-4), "compute")
    assert [roof.variant for roof in results.roofs if roof.name == "DRAM"] == ["formula"]
    assert tiny.flags == ["overhead-bound"]
    assert tiny.overhead_seconds == pytest.approx(fake_backend.CALL_SECONDS, rel=0.01)


def test_a_gemv_that_fits_in_l2_is_held_to_l2_unless_its_weights_are_cold():
    gemv = GemmProblem(m=1, n=256, k=512)
    warm, cold = run(gemv, caches=["warm", "cold"]).records
    beyond_l1_bytes = gemv.weight_bytes + 4 * 512 - L1_BYTES
    assert (warm.limit, warm.bound_seconds) == ("L2", pytest.approx(beyond_l1_bytes / BYTES_PER_SECOND["L2"]))
    assert (cold.limit, cold.bound_seconds) == (
        "DRAM",
        pytest.approx(gemv.weight_bytes / BYTES_PER_SECOND["DRAM"]),
    )
    assert warm.key != cold.key


@pytest.mark.parametrize(
    ("fault", "status", "reason"),
    [
        ("wrong", "inexact", "1300 of 1300 outputs are wrong"),
        ("idle", "inexact", "1300 of 1300 outputs are wrong"),
        ("once", "inexact", "right at first, but after timing"),
        ("impostor", "failed", "wrong output"),
        ("refuse", "unsupported", "M is unlucky"),
        ("crash", "failed", "signal 9"),
        ("hang", "failed", "hung"),
    ],
)
def test_a_fault_strikes_its_own_case_alone(fault, status, reason):
    results = run(CURSED, HEALTHY, backends=[f"fake:{fault}"], timeout_seconds=2 if fault == "hang" else 30)
    cursed, healthy = results.records
    assert cursed.status == status
    assert reason in cursed.reason
    assert (cursed.seconds is not None) == (status == "inexact")
    assert (healthy.status, healthy.rounds, healthy.checked_after_timing) == ("ok", results.rounds, True)
    assert {roof.status for roof in results.roofs} == {"ok"}


def test_a_point_above_its_roof_is_flagged_and_not_clamped():
    results = run(CURSED, backends=["fake:fast"])
    (record,) = results.records
    assert "above-roof" in record.flags
    assert record.seconds == pytest.approx(expected_seconds(CURSED) / 99)
    assert any(warning.code == "above-roof" for warning in results.warnings)


def test_each_algorithm_is_a_case_placed_by_what_it_executes():
    direct, shortcut = run(HEALTHY, backends=["fake:rivals"]).records
    assert (direct.algorithm, direct.flags) == ("direct", [])
    assert (shortcut.ops, shortcut.executed_ops, shortcut.flags) == (2 * 10**6, 10**6, ["direct-ops"])
    assert shortcut.bound_seconds == pytest.approx(direct.bound_seconds / 2)
    (alone,) = run(HEALTHY, backends=["fake:rivals"], algorithms=["shortcut"]).records
    assert alone.key == shortcut.key != direct.key


def test_operands_are_dense_seeded_the_same_for_every_backend_and_recorded(diary):
    run(HEALTHY, backends=["fake:a", "fake:b"], seed=1)
    results = run(HEALTHY, seed=2)
    first, second, reseeded = diary("weights")
    assert first["total"] == second["total"] != reseeded["total"]
    assert first["zeros"] < 0.01
    assert (results.seed, results.distribution) == (2, DISTRIBUTION)


def test_a_repeated_shape_is_timed_once(diary):
    (record,) = run(NamedProblem("first", HEALTHY), NamedProblem("again", HEALTHY)).records
    assert (record.name, record.aliases, len(diary("pack"))) == ("first", ["again"], 1)


def test_what_cannot_run_is_named_with_its_reason():
    huge, binary = GemmProblem(m=10**6, n=10**6, k=10**6), GemmProblem(m=8, n=8, k=8, precision="binary")
    results = run(huge, binary, HEALTHY, backends=["fake", "fake:absent"])
    present, absent = results.records[::2], results.records[1::2]
    assert [record.status for record in present] == ["skipped", "unsupported", "ok"]
    assert "too large for memory" in present[0].reason
    assert {(record.status, record.reason) for record in absent} == {("skipped", "no such card; plug one in")}


def test_groups_that_fit_memory_each_get_their_rounds_and_probes(monkeypatch):
    monkeypatch.setattr(session, "memory_budget_bytes", lambda cases: 10**6)
    phases = []
    results = run(HEALTHY, GemmProblem(m=101, n=100, k=100), progress=lambda each: phases.append(each.phase))
    assert "round 3, group 2 of 2" in phases
    assert [record.status for record in results.records] == ["ok", "ok"]
    assert len(results.roofs[0].samples) >= 2 * sum(record.rounds for record in results.records)


def test_groups_share_the_budget_and_overtime_is_on_top_of_it(monkeypatch):
    budgets = []

    def measure(loop, group, budget_seconds, label, after_rounds):
        budgets.append(budget_seconds)
        group.spent_seconds, group.overtime_seconds = budget_seconds + 6, 50

    monkeypatch.setattr(session, "memory_budget_bytes", lambda cases: 10**6)
    monkeypatch.setattr(session.Loop, "measure", measure)
    gemms = [f"{m}x100x100" for m in (100, 101, 102)]
    tierbench.kernels(gemms=gemms, precisions=["fp32"], backends=["fake"], threads=[1], budget_seconds=90)
    assert budgets == [30, 27, 21]


def test_an_interrupted_run_keeps_its_finished_rounds(tmp_path):
    def interrupt(progress):
        if progress.phase == "round 3":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(HEALTHY, output=tmp_path / "r.json", progress=interrupt)
    saved = read_results(tmp_path / "r.json")
    (record,) = saved.records
    assert (saved.complete, record.rounds, record.checked_after_timing) == (False, 2, False)
    assert record.seconds == pytest.approx(expected_seconds(HEALTHY))


def test_tuning_comes_once_for_each_problem_and_compiling_is_kept_apart(diary):
    warm, cold = run(HEALTHY, backends=["fake:jit"], tune_trials=3, caches=["warm", "cold"]).records
    assert [(entry["shape"], entry["trials"]) for entry in diary("tune")] == [("100x100x100", 3)]
    for record in (warm, cold):
        assert (record.tune_seconds, record.compile_seconds, record.prepare_seconds) == (21, 500, 0)
        assert record.seconds == pytest.approx(expected_seconds(HEALTHY))


def test_a_failed_search_is_reported_once_and_the_case_still_runs(diary):
    results = run(CURSED, backends=["fake:jit"], tune_trials=3, caches=["warm", "cold"])
    assert [record.status for record in results.records] == ["ok", "ok"]
    assert results.warnings.count("fake: the search failed: no luck") == 1
    assert not any("deprecated" in warning for warning in results.warnings)


def test_tuning_a_backend_that_has_nothing_to_tune_is_refused():
    with pytest.raises(tierbench.InputError, match="--tune: fake cannot be tuned"):
        run(HEALTHY, tune_trials=3)


@pytest.mark.parametrize(("save_seconds", "saves"), [(0.01, 100), (0.5, 6)])
def test_saving_follows_every_round_until_it_would_eat_them(save_seconds, saves):
    spent = []
    save = recording.rate_limited(lambda: spent.append(save_seconds), lambda: rounds * 0.2 + sum(spent))
    for rounds in range(100):  # noqa: B007 - the clock reads it
        save()
    assert len(spent) == saves
