import re
from xml.etree import ElementTree

import tierbench
from fake_results import roof
from fake_runs import run
from tierbench.features.compare.document import Case, Cell, Comparison, Source
from tierbench.features.compare.plots import plot_files
from views import sections_of

VERDICTS = ("faster", "same", "slower", "inconclusive", "not comparable")


def comparison(files, cases, verdict_of, bases=("measured",)):
    def source(number):
        basis = bases[number % len(bases)]
        roofs = [roof("fp32", 1e11 + 1e9 * number, basis=basis), roof("DRAM", 2e10, basis=basis)]
        return Source(label=f"node{number}", kind="results", roofs=roofs)

    def case(number):
        cells = [Cell(source=0, status="ok", basis="measured", seconds=1)]
        for other in range(1, files):
            verdict, speedup = verdict_of(number, other)
            cells.append(Cell(source=other, status="ok", basis="measured", verdict=verdict, speedup=speedup))
        work = {"tier": 1, "scope": "kernel", "shape": "", "precision": "fp32", "batch": 1, "ops": 1}
        return Case(key="", name=f"case{number}", configuration="native", cache="warm", cells=cells, **work)

    return Comparison(conclusion=[], sources=[*map(source, range(files))], cases=[*map(case, range(cases))])


def texts(svg):
    return [each.strip() for each in ElementTree.fromstring(svg).itertext() if each.strip()]


def test_each_verdict_and_each_basis_has_its_own_look():
    speedups = dict(zip(VERDICTS, (2, 1, 0.5, 1.04, None), strict=True))
    compared = comparison(
        3, 5, lambda n, _: (VERDICTS[n], speedups[VERDICTS[n]]), ("measured", "simulated", "datasheet")
    )
    drawn = plot_files(compared, "svg")
    assert {"\u25b2 2.00x", "= 1.00x", "\u25bc 0.50x", "? 1.04x", "not comparable"} <= set(
        texts(drawn["speedups.svg"])
    )
    assert drawn["speedups.svg"].count(b"<pattern") == 2
    assert {"node0 (measured)", "node1 (simulated)", "node2 (datasheet)"} <= set(
        texts(drawn["rooflines.svg"])
    )
    assert len(set(re.findall(rb"stroke-dasharray: ([\d.]+)", drawn["rooflines.svg"]))) >= 2
    assert [png[:4] for png in plot_files(compared, "png").values()] == [b"\x89PNG"] * 2


def test_a_large_comparison_keeps_the_one_change_and_says_what_it_leaves_out():
    compared = comparison(12, 32, lambda *place: ("slower", 0.8) if place == (31, 11) else ("same", 1))
    drawn = {name: " ".join(texts(svg)) for name, svg in plot_files(compared, "svg").items()}
    for said in ("case31", "node11", "\u25bc 0.80x", "30 of 32 cases", "10 of 11 files"):
        assert said in drawn["speedups.svg"]
    assert "5 others (measured)" in drawn["rooflines.svg"]
    (table,) = (each for each in sections_of(compared) if getattr(each, "title", "").startswith("Case"))
    assert (table["file"][0], table["verdict"][0]) == ("node11", "slower") and "case31" in table["case"][0]
    assert table.notes[0].startswith(f"{32 * 11 - len(table.rows)} more rows")


def test_nothing_to_draw_gives_no_files():
    assert plot_files(Comparison(conclusion=[], sources=[Source(label="a", kind="results")]), "png") == {}


def test_runs_of_one_machine_have_their_kernels_on_the_rooflines():
    compared = tierbench.compare(run(0), run(1))
    assert not compared.contests
    assert "A point is a kernel" in " ".join(texts(plot_files(compared, "svg")["rooflines.svg"]))
