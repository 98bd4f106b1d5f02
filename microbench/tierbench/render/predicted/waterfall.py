"""From a network's bound to its time, cause by cause."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from tierbench.render.canvas import GREY, INK, svg
from tierbench.render.predicted.diagnosis_tables import Bar, waterfall
from tierbench.render.text import duration, printable, signed
from tierbench.results.diagnoses import Diagnosis

_BOUND, _WHOLE, _LOSS, _UNEXPLAINED = "#1d4fa3", "#9ec1f2", "#f08a4b", "#c5cad3"
_COLOURS = {None: _WHOLE, "contention": _UNEXPLAINED, "unexplained": _UNEXPLAINED}


def waterfall_chart(diagnosis: Diagnosis) -> str:
    bars = waterfall(diagnosis)
    return svg((6, 0.7 + 0.3 * len(bars)), lambda axes: _draw(axes, bars))


def _draw(axes: Axes, bars: Sequence[Bar]) -> None:
    longest = max(bar.start_seconds + max(bar.seconds, 0) for bar in bars)
    unit, scale = ("ms", 1e3) if longest >= 1e-3 else ("µs", 1e6)
    for place, bar in enumerate(bars):
        start, end = scale * bar.start_seconds, scale * (bar.start_seconds + bar.seconds)
        colour = _COLOURS.get(bar.cause, _LOSS) if place else _BOUND
        axes.barh(place, end - start, 0.66, left=start, color=colour)
        label = signed(bar.seconds) if bar.cause else duration(bar.seconds)
        axes.annotate(label, (max(start, end), place), (4, 0), textcoords="offset points", va="center")
        if place + 1 < len(bars):
            axes.plot([end, end], [place - 0.33, place + 1.33], color=GREY, linewidth=0.6)
    axes.set_yticks(range(len(bars)), [printable(bar.label) for bar in bars], color=INK)
    axes.tick_params(axis="y", length=0)
    axes.set(xlabel=unit, xlim=(0, 1.18 * scale * longest), ylim=(len(bars) - 0.5, -0.5))
    axes.grid(axis="x")
