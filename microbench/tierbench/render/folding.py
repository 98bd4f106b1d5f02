"""A long table of layers, with its identical blocks shown once."""

import re
from dataclasses import replace

from tierbench.render.tables import Table, grouped

# The number in "block3/mlp", or in an exported transformer's "/encoder/layer.3/attention".
_BLOCK = re.compile(r"(?<=^block)\d+(?=/)|(?<=[a-z]\.)\d+(?=/)")
_FEWEST_ALIKE = 3


def folded(table: Table) -> Table:
    """Rows become one if they differ in nothing but the number of their block."""
    groups = grouped(table.rows, lambda row: (_BLOCK.sub("*", row[0], 1), *row[1:])).values()
    alike = [rows for rows in groups if len(rows) >= _FEWEST_ALIKE and _BLOCK.search(rows[0][0])]
    if 2 * sum(map(len, alike)) < len(table.rows) or not alike:
        return table
    rows = [
        [f"{_BLOCK.sub('*', first[0], 1)} (x{len(rest) + 1})" if rest else first[0], *first[1:]]
        for first, *rest in groups
    ]
    note = "Identical blocks are shown once, with the figures of one. The total is of them all."
    return replace(table, rows=rows, notes=[note, *table.notes])
