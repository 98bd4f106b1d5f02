"""A heatmap of the throughput of networks, by device and precision."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tierbench.render.canvas import GREY, INK, Figure, label, name_rows
from tierbench.render.sections import Plot, grouped
from tierbench.render.text import UNKNOWN, rate

MOST_ROWS, MOST_COLUMNS = 80, 20
_ROW_INCHES = 0.26
_UPRIGHT_COLUMNS = 6


class Speed(NamedTuple):
    network: str
    device: str
    precision: str
    inputs_per_second: float | None  # None where the device cannot run the network
    basis: str  # such as "estimated" or "datasheet bound"

    @property
    def sign(self) -> str:
        return "\u2264" if self.basis.endswith("bound") else "~" if self.basis == "estimated" else ""


def heatmap(speeds: Sequence[Speed], note: str = "") -> Plot:
    """Where several speeds share a place, the fastest is shown. Rows with no figure at all are left out."""
    by_device = grouped((each for each in speeds if each.inputs_per_second), lambda each: each.device)
    known = list(itertools.chain(*by_device.values()))
    rows = list(grouped(known, lambda each: (each.device, each.precision)).values())
    columns = list(dict.fromkeys(each.network for each in speeds))
    bases = ", ".join(sorted({f"{each.sign} {each.basis}".strip() for each in known}))
    notes = [f"Inputs a second; darker is faster. Basis: {bases or 'none'}. {note}".strip()]
    if len(rows) > MOST_ROWS or len(columns) > MOST_COLUMNS:
        notes.append(f"Only the first {MOST_ROWS} rows and {MOST_COLUMNS} networks are drawn.")
    rows, columns = rows[:MOST_ROWS], columns[:MOST_COLUMNS]
    height = 0.7 + (len(columns) > _UPRIGHT_COLUMNS) + _ROW_INCHES * len(rows)
    inches = max(10, 3 + 0.6 * len(columns)), height
    return Plot("Networks by device and precision", inches, partial(_draw, rows, columns), notes)


def _draw(rows: Sequence[Sequence[Speed]], columns: Sequence[str], canvas: Figure) -> None:
    from matplotlib import colormaps

    axes = canvas.add_subplot(xlim=(-0.5, len(columns) - 0.5), frame_on=False)
    logs = [math.log(each.inputs_per_second or 1) for row in rows for each in row]
    slowest, fastest = min(logs, default=0), max(logs, default=0)
    for y, row in enumerate(rows):
        best = {each.network: each for each in sorted(row, key=lambda each: each.inputs_per_second or 0)}
        for x, speed in enumerate(map(best.get, columns)):
            text, colour = UNKNOWN, GREY
            if speed and speed.inputs_per_second:
                level = (math.log(speed.inputs_per_second) - slowest) / (fastest - slowest or 1)
                axes.barh(
                    y, 0.99, 0.94, x - 0.5, color=colormaps["YlGnBu"](0.08 + 0.8 * level), in_layout=False
                )
                text, colour = speed.sign + rate(speed.inputs_per_second), "white" if level > 0.6 else INK
            axes.text(x, y, text, ha="center", va="center", color=colour, size=8, in_layout=False)
    name_rows(axes, [f"{label(row[0].device, 46)}  {label(row[0].precision, 12)}" for row in rows])
    axes.tick_params(length=0, labelcolor=INK, labeltop=True, labelbottom=False)
    axes.set_xticks(range(len(columns)), [label(name, 24) for name in columns])
    for name in axes.get_xticklabels() if len(columns) > _UPRIGHT_COLUMNS else ():
        name.set(rotation=40, ha="left", rotation_mode="anchor")
