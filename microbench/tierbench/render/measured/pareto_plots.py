"""Accuracy against a cost. Only the front is named, each point where its name covers nothing."""

import math

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from tierbench.render.canvas import GREY, INK, plain_tick, precision_colour, series_marker, svg
from tierbench.render.labels import Point, name_points
from tierbench.render.measured.accuracy_tables import Contest
from tierbench.render.measured.cases import Cases
from tierbench.render.tables import bases, grouped, precision_order
from tierbench.render.text import printable, shorten
from tierbench.results import Record

_BAND = "#e3ebf8"


def pareto_chart(contest: Contest) -> str:
    return svg((10, 4.6), lambda axes: draw_pareto(axes, contest))


def draw_pareto(axes: Axes, contest: Contest) -> None:
    cost, cases = contest.cost, Cases(contest.records)

    def place(record: Record) -> Point:
        return cost.of(record) or 0, record.top1 or 0

    backends = list(dict.fromkeys(map(cases.backend, contest.records)))
    leading = {record.key for record in contest.front}
    for (backend, precision, leads), members in grouped(
        contest.records, lambda record: (cases.backend(record), record.precision, record.key in leading)
    ).items():
        xs, ys = zip(*map(place, members), strict=True)
        marker, colour = series_marker(backends.index(backend)), precision_colour(precision)
        size, alpha = (48, 1) if leads else (24, 0.5)
        axes.scatter(xs, ys, size, colour, marker=marker, alpha=alpha, linewidths=0, zorder=3 + leads)
    xs, ys = zip(*map(place, contest.front), strict=True)
    axes.step(xs, ys, where="post", color=INK, linewidth=1, zorder=2)
    intervals = [
        r.evaluation.top1_interval for r in contest.front if r.evaluation and r.evaluation.top1_interval
    ]
    if len(intervals) == len(xs):
        lows, highs = zip(*intervals, strict=True)
        axes.vlines(xs, lows, highs, color=_BAND, linewidth=9, zorder=0.4)
    _draw_frame(axes, contest)
    precisions = sorted({record.precision for record in contest.records}, key=precision_order)
    handles = [
        Line2D([], [], color=precision_colour(name), linewidth=6, label=printable(name))
        for name in precisions
    ]
    handles += [
        Line2D([], [], marker=series_marker(index), color=GREY, linestyle="", label=printable(name))
        for index, name in enumerate(backends)
    ]
    axes.figure.legend(handles=handles, loc="outside upper left", ncols=10, handlelength=1, columnspacing=1.4)
    labels = [
        (
            place(record),
            shorten(
                printable(cases.label(record, with_backend=len({r.model for r in contest.records}) == 1)), 60
            ),
        )
        for record in contest.front
    ]
    name_points(axes, labels, list(map(place, contest.records)), mirrored=cost.maximize)


def _draw_frame(axes: Axes, contest: Contest) -> None:
    """With room for names on the front's empty side."""
    cost = contest.cost
    costs = [cost.of(record) or 0 for record in contest.records]
    span = max(max(costs) / min(costs), 2)  # with less, there might be no tick
    before, after = (0.05, 0.3) if cost.maximize else (0.3, 0.05)
    slack = math.sqrt(span * min(costs) / max(costs))
    axes.set(xscale="log", xlim=(min(costs) / slack / span**before, max(costs) * slack * span**after))
    low, high = axes.get_ylim()
    axes.set(ylim=(low, high + 0.12 * (high - low)), ylabel="top-1 accuracy")
    name = f"{cost.name}, {cost.heading}" if cost.maximize else cost.name
    axes.set_xlabel(f"{name} ({bases(contest.records)})")
    axes.xaxis.set_major_locator(
        LogLocator(subs=(1,) if span > 1e3 else (1, 2, 5) if span > 4 else range(1, 10))
    )
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: plain_tick(cost.show(value))))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{100 * share:.4g}%"))
    axes.set_yticks([tick for tick in axes.get_yticks() if max(low, 0) <= tick <= min(axes.get_ylim()[1], 1)])
    axes.grid()
