"""Sections in the terminal, on a page and as Markdown."""

import subprocess
import sys

from tierbench.measure.request import Progress
from tierbench.render.exports import markdown
from tierbench.render.page import html_page
from tierbench.render.sections import Card, Cell, Heading, Plot, Table, Text, Title
from tierbench.render.terminal import print_sections, progress_display

NAME = "<img src=x>[red]|\x1b"


def test_a_table_drops_empty_columns_and_counts_the_rows_that_it_leaves_out():
    table = Table("", [1000, 2000, 3000], max_rows=2)
    table.add("number", lambda number: number)
    table.add("empty", ["", None])
    table.add("kept", [None, None], keep=True)
    assert table.rows == [["1,000", "-"], ["2,000", "-"]]
    assert table.notes[0].startswith("1 more row")


def test_names_stay_text_in_every_section(capsys):
    table = Table(NAME, [NAME], [NAME])
    table.add(NAME, [Cell(NAME, tooltip=NAME, command=NAME)], "name", total=NAME)
    sections = [Title(NAME, [NAME]), Heading(NAME, NAME), Card(NAME, [Text(NAME), Text(NAME, "code"), table])]
    print_sections(sections)
    printed, written = capsys.readouterr().out, html_page(sections) + markdown(sections)
    assert "[red]" in printed and "\x1b" not in printed + written and "<img" not in written


def test_a_models_name_stays_text_in_the_progress_bar(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress_display() as show:
        show(Progress("running [/net]\x1b]0; alone", 0.5))
    assert "[/net]\\x1b]0;" in capsys.readouterr().err


def test_only_a_page_draws_a_plot_and_it_drops_a_heading_with_nothing_under_it():
    drawn = []
    sections = [Heading("bare"), Text([]), Heading("full"), Plot("", (2, 2), drawn.append)]
    print_sections(sections)
    assert not drawn
    page = html_page(sections)
    assert len(drawn) == 1 and ">full<" in page and ">bare<" not in page


def test_no_view_imports_matplotlib():
    code = "import sys, tierbench.features.report.command; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
