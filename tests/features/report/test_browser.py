"""Pages in headless Chromium."""

import csv
import io
import socket
from xml.etree import ElementTree

import pytest

import tierbench
from chromium import chromium, needs_chromium
from fake_results import record, results, scored
from fake_runs import run
from tierbench.cli import main
from tierbench.features.compare.plots import plot_files
from tierbench.features.report.command import render_page
from tierbench.results import to_json

DEVICE = "=<b id=x>$^{$[red]"
LAYER = "=<img src=x>$\\y$[/]</svg>"
FILE = "_<i id=x>$a$[b]"
_SHOWN = "[...document.querySelectorAll('{}')].map(each => each.textContent).join('\\n')"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as opened:
        yield opened


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("runs") / f"{stem}.json" for stem in (FILE, "slow")]
    for number, (path, cpu) in enumerate(zip(paths, (DEVICE, "Plain CPU"), strict=True)):
        made = run(number, slowdown=1 + number, cases=2)
        layers = [each.model_copy(update={"name": LAYER}) for each in made.records]
        seconds = 1e-3 * (1 + number)
        whole = scored(LAYER, seconds, 0.9, samples=[], interval_seconds=None, key="whole")
        host = made.host.model_copy(update={"cpu": cpu})
        path.write_text(to_json(made.model_copy(update={"host": host, "records": [*layers, whole]})))
    return paths


@pytest.fixture(scope="module")
def compared(files):
    return tierbench.compare(*files)


def show(tab, folder, html):
    (folder / "page.html").write_text(html, encoding="utf-8")
    tab.open(folder / "page.html")


def column(tab, title):
    """Gives a function that reads the cells under a heading, and puts the focus on that heading."""
    tab.evaluate(f"""
        var heading = [...document.querySelectorAll("th")].find(each => each.textContent == {title!r});
        heading.closest("details")?.setAttribute("open", "");
        heading.querySelector("button")?.focus();""")
    cells = "[...heading.closest('table').tBodies[0].rows].map(row => row.cells[heading.cellIndex].innerText)"
    return lambda: tab.evaluate(cells)


@needs_chromium
def test_a_comparison_is_quiet_offline_and_sortable_and_names_stay_text(tab, compared, tmp_path):
    show(tab, tmp_path, tierbench.report(compared, output=tmp_path / "made.html").read_text("utf-8"))
    assert tab.evaluate("document.querySelector('.card p').textContent") == compared.conclusion[0]
    headings = [each.split()[0] for each in tab.evaluate(_SHOWN.format("h3")).splitlines()]
    assert {"Rooflines", "Speed-up", "Each", "Latency", "Accuracy"} <= set(headings)
    for place in ("td", "svg text"):
        assert all(name in tab.evaluate(_SHOWN.format(place)) for name in (DEVICE, LAYER, FILE))
    assert tab.evaluate("document.querySelectorAll('#x, img').length") == 0
    labels = column(tab, "hardware")
    tab.press("Enter")
    tab.press("Enter")
    assert labels() == ["Plain CPU", DEVICE]
    assert (tab.errors(), tab.requests()) == ([], [])


@needs_chromium
def test_the_keyboard_sorts_by_value_across_units_with_unknowns_last(tab, tmp_path):
    cells = ["2.00 ms", "-", "900 us", "1,200 s", "unsupported", "10.0 ms", "-3.00 us", "50.0 ns", "1.50 s"]
    rising = ["-3.00 us", "50.0 ns", "900 us", "2.00 ms", "10.0 ms", "1.50 s", "1,200 s"]
    counts = ["<1%", "1%", "9.00 k", "~20,000", "1.00 MB", "1 MiB", "\u22643.00 M", "1.00 G", "2.00 TOP/s"]
    rows = "".join(
        f"<tr><td class=number>{time}<td class=number>{count.replace('<', '&lt;')}<td>conv{12 - number}"
        for number, (time, count) in enumerate(zip(cells, reversed(counts), strict=True))
    )
    table = f"<table><thead><tr><th>when<th>many<th>which<tbody>{rows}</table>"
    show(tab, tmp_path, render_page([results(roofs=[], records=[record()])]).replace("<footer>", table))
    times = column(tab, "when")
    for state, expected in (
        ("ascending", [*rising, "unsupported", "-"]),
        ("descending", [*reversed(rising), "unsupported", "-"]),
        (None, cells),
    ):
        tab.press("Enter")
        assert (tab.evaluate("heading.getAttribute('aria-sort')"), times()) == (state, expected)
    tab.press("Tab")
    tab.press("Enter")
    assert column(tab, "many")() == counts
    names = column(tab, "which")
    tab.press("Enter")
    assert names() == [f"conv{number}" for number in range(4, 13)]


@needs_chromium
@pytest.mark.parametrize(
    ("fault", "errors", "requests"),
    [
        ("<p>sound", 0, []),
        ("<script>missing()</script>", 1, []),
        ("<script>console.error('x')</script>", 1, []),
        ("<img src='http://127.0.0.1:{port}/x.png'>", 1, ["x.png"]),
    ],
)
def test_the_checks_notice_a_planted_fault(tab, tmp_path, fault, errors, requests):
    with socket.socket() as own:  # bound and not listening, so the request can reach nobody
        own.bind(("127.0.0.1", 0))
        show(tab, tmp_path, "<!doctype html>" + fault.format(port=own.getsockname()[1]))
        assert len(tab.errors()) == errors
        assert [url.rpartition("/")[2] for url in tab.requests()] == requests


@needs_chromium
def test_the_checks_notice_a_name_that_became_markup(tab, tmp_path):
    show(tab, tmp_path, f"<table><tr><td>{DEVICE}</table>")
    assert tab.evaluate("document.querySelectorAll('#x, img').length") == 1
    assert DEVICE not in tab.evaluate(_SHOWN.format("td"))


def test_names_stay_text_in_saved_plots_the_terminal_and_csv(files, compared, capsys, monkeypatch):
    drawn = plot_files(compared, "svg")
    assert set(drawn) == {
        f"{each}.svg" for each in ("rooflines", "speedups", "devices", "latency-throughput", "pareto")
    }
    in_plots = "".join(ElementTree.fromstring(drawn["devices.svg"]).itertext())
    monkeypatch.setenv("COLUMNS", "250")
    assert main(["compare", *map(str, files)]) == 0
    printed = capsys.readouterr().out
    assert all(name in text for name in (DEVICE, LAYER) for text in (in_plots, printed))
    leader = next(csv.DictReader(io.StringIO(tierbench.export(compared, table="standings"))))
    assert (leader["device"], leader["name"]) == (f"'{DEVICE}", f"'{LAYER}")
