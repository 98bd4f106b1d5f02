"""A heatmap of the throughput of networks, by device and precision."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tierbench.render.canvas import GREY, INK, label
from tierbench.render.sections import Plot, grouped
from tierbench.render.text import UNKNOWN, rate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
    known = [
        each for own in grouped(speeds, lambda s: s.device).values() for each in own if each.inputs_per_second
    ]
    rows = grouped(known, lambda each: f"{label(each.device, 48)}  {label(each.precision, 12)}")
    columns = list(dict.fromkeys(each.network for each in speeds))
    bases = ", ".join(sorted({f"{each.sign} {each.basis}".strip() for each in known}))
    notes = [f"Inputs a second; darker is faster. Basis: {bases or 'none'}. {note}".strip()]
    if len(rows) > MOST_ROWS or len(columns) > MOST_COLUMNS:
        notes.append(f"Only the first {MOST_ROWS} rows and {MOST_COLUMNS} networks are drawn.")
    rows, columns = dict(list(rows.items())[:MOST_ROWS]), columns[:MOST_COLUMNS]
    height = 0.7 + (len(columns) > _UPRIGHT_COLUMNS) + _ROW_INCHES * max(len(rows), 1)
    inches = max(10, 3 + 0.6 * len(columns)), height
    return Plot("Networks by device and precision", inches, partial(_draw, rows, columns), notes)


def _draw(rows: dict[str, list[Speed]], columns: Sequence[str], canvas: Figure) -> None:
    axes = canvas.add_subplot()
    logs = np.full((max(len(rows), 1), len(columns)), np.nan)
    texts = {}
    for y, row in enumerate(rows.values()):
        for each in sorted(row, key=lambda speed: speed.inputs_per_second or 0):
            if each.network in columns:
                place = y, columns.index(each.network)
                logs[place], texts[place] = (
                    np.log(each.inputs_per_second or 1),
                    each.sign + rate(each.inputs_per_second),
                )
    levels = (logs - np.nanmin(logs)) / (np.nanmax(logs) - np.nanmin(logs) or 1) if rows else logs
    axes.pcolormesh(levels, cmap="YlGnBu", vmin=-0.1, vmax=1.15, edgecolors="white")
    for (y, x), level in np.ndenumerate(levels):
        colour = GREY if np.isnan(level) else "white" if level > 0.6 else INK
        axes.text(
            x + 0.5,
            y + 0.5,
            texts.get((y, x), UNKNOWN),
            ha="center",
            va="center",
            color=colour,
            size=8,
            in_layout=False,
        )
    axes.invert_yaxis()
    axes.tick_params(length=0, labelcolor=INK, labeltop=True, labelbottom=False)
    axes.set_yticks(np.arange(len(rows)) + 0.5, list(rows))
    slant: dict[str, Any] = (
        {"rotation": 40, "ha": "left", "rotation_mode": "anchor"} if len(columns) > _UPRIGHT_COLUMNS else {}
    )
    axes.set_xticks(np.arange(len(columns)) + 0.5, [label(name, 24) for name in columns], **slant)
    axes.spines[:].set_visible(False)
