"""Draws documents and sections for tests."""

from xml.etree import ElementTree

from tierbench.features.report.command import VIEWS
from tierbench.render.canvas import inline_svg
from tierbench.render.terminal import print_sections


def sections_of(document, page=False):
    return list(filter(None, VIEWS[type(document)](document, page)))


def print_document(document):
    print_sections(sections_of(document))


def plot_texts(plot):
    return [node.text for node in ElementTree.fromstring(inline_svg(plot)).findall(".//{*}text")]


def best_cells(table):
    """The heading and row of each cell that is marked as the winner."""
    return {(each.heading, row) for each in table.columns for row, cell in enumerate(each.cells) if cell.best}
