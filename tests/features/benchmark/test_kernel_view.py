import pytest

from fake_results import hybrid_results, network, record, results, roof
from tierbench.features.benchmark.view.kernels import precision_tables
from tierbench.render import text
from views import best_cells, print_document


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def printed(shown):
        print_document(shown)
        return capsys.readouterr().out

    return printed


def test_long_names_give_way_to_figures_at_80_columns(printed):
    name = "/encoder/layer.11" * 9 + "/MatMul"
    flagged = record(name=name, precision="ternary-int8", flags=["direct-ops"])
    lines = printed(results(records=[flagged], networks=[network(name)])).splitlines()
    assert max(map(len, lines)) <= 80
    kernel, step = (line for line in lines if "/MatMul" in line)
    assert all(word in kernel for word in ("ternary-int8", "40.0 us", "50.0", "50%", "compute"))
    assert "20.0 us" in step
    assert any("the direct method's operations" in line for line in lines)


def test_no_digit_is_cut_off_a_table_that_cannot_fit(printed):
    roofs = [roof("fp32", 1e12 * threads, threads=threads) for threads in range(10, 22)]
    output = printed(results(roofs=roofs))
    assert all(f"{threads},000" in output for threads in range(10, 22))


def test_names_stay_text(printed):
    name = "[red]a[/x]\x1b[2J\u202e"
    output = printed(results(records=[record(name=name)], networks=[network(name)], warnings=[name]))
    assert output.count(r"[red]a[/x]\x1b[2J\u202e") == 3
    assert "\x1b" not in output


def test_a_step_without_a_kernel_shows_its_bound_and_no_time(printed):
    (line,) = (
        line for line in printed(results(networks=[network()])).splitlines() if line.startswith("pool1")
    )
    assert "3.00 us" in line
    assert "not timed" in line


def test_an_inexact_time_is_shown_but_never_wins():
    rivals = [
        record(backend="hasty", status="inexact", seconds=1e-5),
        record(backend="slow", seconds=8e-5),
        record(),
    ]
    (table,) = precision_tables([*rivals, record(problem={"kind": "gemm", "m": 1}, seconds=1e-9)])
    assert table.rows == [["fp32", "inexact: 200", "25.0 (25%)", "50.0 (50%)"]]
    assert best_cells(table) == {("native", 0)}


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [
        (None, "-"),
        (2.5e-8, "25.0 ns"),
        (9.9996e-5, "100 us"),
        (9.997e-4, "1.00 ms"),
        (0.0123, "12.3 ms"),
        (1234, "1,234 s"),
    ],
)
def test_duration(seconds, shown):
    assert text.duration(seconds) == shown


def test_roofs_are_told_apart_by_their_cpus_and_their_source(printed):
    lines = printed(hybrid_results()).splitlines()
    rows = [" ".join(line.split()) for line in lines]
    assert max(map(len, lines)) <= 80
    assert rows.count("int8 GOP/s 100 150 50.0 avx2") == rows.count("bf16: May understate.") == 1
    assert "Roofs from libraries that beat the probe (measured)" in rows
    assert any(row.startswith("int8 1 thread, 1 P-core 800 100 lib") for row in rows)
    assert "2 1 P-core, 1 E-core 150 1.50x 75% 30.0 1.50x 75%" in rows
    assert "Kernels on 1 thread, 1 E-core, weights warm (measured)" in rows
    assert "the roof is the rate of a library" in " ".join(rows)


def test_a_run_that_timed_nothing_says_so(printed):
    shown = printed(results(rounds=0, measured_seconds=0.0))
    assert "Nothing was timed" in shown and "0 rounds" not in shown
