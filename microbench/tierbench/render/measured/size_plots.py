"""Every backend against the roof."""

from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter

from tierbench.render.canvas import INK, legend_above, series_colour, series_marker, svg
from tierbench.render.tables import arithmetic_order, backend_labels, bases, grouped, seating
from tierbench.render.text import percent, printable
from tierbench.results import Record

_FEWEST_SIZES = 6  # with fewer, the points pile up, and a row for each backend shows more


def size_charts(records: Sequence[Record]) -> list[tuple[str, str]]:
    """A title and a chart for each precision, kind of problem and set of CPUs. Only verified cases show."""
    ranked = [record for record in records if record.status == "ok" and record.roof_share]
    # A backend keeps its colour from chart to chart.
    labels = backend_labels(ranked)
    backends = list(dict.fromkeys(map(labels, ranked)))
    ranked.sort(key=lambda record: (record.problem["kind"] != "gemm", arithmetic_order(record.arithmetic)))
    charts = []
    for (precision, kind, where), members in grouped(
        ranked, lambda record: (record.arithmetic, record.problem["kind"], seating(record))
    ).items():
        series = {label: _fastest(each) for label, each in grouped(members, labels).items()}
        if len(members) > 1:
            draw = _draw_sizes if len({record.ops for record in members}) >= _FEWEST_SIZES else _draw_rows
            inches = (4.8, 3.1 if draw is _draw_sizes else 0.7 + 0.24 * len(series))
            title = f"{precision} {kind}, {where} ({bases(members)})"
            charts.append((title, svg(inches, partial(draw, series, backends))))
    return charts


def _fastest(records: Sequence[Record]) -> list[Record]:
    """Of a backend's rival algorithms, the fastest stands for it."""
    cases = grouped(records, lambda record: (str(record.problem), record.cache)).values()
    return sorted(
        (min(each, key=lambda r: r.seconds or 0) for each in cases), key=lambda r: r.cache == "cold"
    )


def _draw_sizes(series: dict[str, list[Record]], backends: Sequence[str], axes: Axes) -> None:
    for label, records in series.items():
        points = [(record.ops, record.roof_share or 0) for record in records]
        _scatter(axes, points, records, backends.index(label), label)
    axes.axhline(1, color=INK, linewidth=1)
    axes.set(xscale="log", xlabel="operations in the problem", ylabel="of the roof")
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter(EngFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid()
    legend_above(axes, 4, columnspacing=0.6, handletextpad=0)


def _draw_rows(series: dict[str, list[Record]], backends: Sequence[str], axes: Axes) -> None:
    spans = []
    for row, (label, records) in enumerate(series.items()):
        shares = [record.roof_share or 0 for record in records]
        _scatter(axes, [(share, row) for share in shares], records, backends.index(label), label)
        spans.append(" to ".join(dict.fromkeys((percent(min(shares)), percent(max(shares))))))
    axes.axvline(1, color=INK, linewidth=1)
    axes.set(xlabel="of the roof", xlim=(0, None), ylim=(len(series) - 0.4, -0.6))
    axes.set_yticks(range(len(series)), list(map(printable, series)), color=INK)
    axes.tick_params(axis="y", length=0)
    for row, span in enumerate(spans):
        axes.text(1.01, row, span, va="center", transform=axes.get_yaxis_transform())
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid()


def _scatter(
    axes: Axes, points: Sequence[tuple[float, float]], records: Sequence[Record], index: int, label: str
) -> None:
    xs, ys = zip(*points, strict=True)
    colour = series_colour(index)
    fills = [colour if record.cache == "warm" else "white" for record in records]
    axes.scatter(
        xs,
        ys,
        s=24,
        marker=series_marker(index),
        edgecolors=colour,
        facecolors=fills,
        alpha=0.85,
        label=printable(label),
        clip_on=False,
    )
