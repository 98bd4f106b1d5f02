"""A language model's speed and memory against its context."""

from collections.abc import Callable, Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from tierbench.render.canvas import GREY, INK, inline, picture, plain_tick, series_colour, series_marker
from tierbench.render.predicted.generation_tables import Labels
from tierbench.render.tables import grouped
from tierbench.render.text import duration, printable, rate, shorten, size
from tierbench.results.generations import Generation

MOST_SERIES = 8
_MOST_TICKS = 6

_Figure = Callable[[Generation], float | None]
# A title, its ticks, what is drawn solid, and what is drawn dashed.
_PANELS: tuple[tuple[str, Callable[[float], str], _Figure, _Figure], ...] = (
    (
        "Time to first token",
        duration,
        lambda e: e.prefill.estimate_seconds,
        lambda e: e.prefill.bound_seconds,
    ),
    (
        "Decode, tokens a second",
        rate,
        lambda each: each.decode.estimate_tokens_per_second,
        lambda each: each.decode.bound_tokens_per_second,
    ),
    (
        "Weights and KV cache",
        lambda value: size(round(value)),
        lambda each: each.memory.weight_bytes + each.memory.kv_bytes,
        lambda each: each.memory.device_bytes,
    ),
)


def context_chart(cases: Sequence[Generation]) -> tuple[str, int] | None:
    """The chart, and how many series it leaves out. Those that fit and decode fastest are kept."""
    labels = Labels(cases)
    series = grouped((each for each in cases if each.status == "ok"), labels.own)
    if not series:
        return None

    def merit(label: str) -> tuple[bool, float]:
        first = series[label][0]
        return first.memory.fits is not False, first.decode.bound_tokens_per_second or 0

    kept = {label: series[label] for label in sorted(series, key=merit, reverse=True)[:MOST_SERIES]}
    return inline(picture((10, 4), partial(_draw, kept), "svg")), len(series) - len(kept)


def _draw(series: dict[str, list[Generation]], canvas: Figure) -> None:
    contexts = sorted({each.context for own in series.values() for each in own})
    for axes, (title, tick, solid, dashed) in zip(canvas.subplots(1, 3), _PANELS, strict=True):
        for index, own in enumerate(series.values()):
            _line(axes, own, solid, index, "-")
            _line(axes, own, dashed, index, "--")
        axes.set(xscale="log", yscale="log", xlabel="context, tokens")
        axes.set_title(title, loc="left", color=INK)
        shown = contexts[:: -(-len(contexts) // _MOST_TICKS)]
        axes.set_xticks(shown, [f"{each:,}" for each in shown])
        axes.xaxis.set_minor_locator(NullLocator())
        low, high = axes.get_ylim()
        axes.set_ylim(low / 1.5, high * 1.5)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(partial(_tick, tick)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid()
    keys = [
        (
            Line2D([], [], color=series_colour(index), marker=series_marker(index)),
            shorten(printable(name), 44),
        )
        for index, name in enumerate(series)
        if name
    ]
    keys.append((Line2D([], [], color=GREY), "estimate; memory needed"))
    keys.append((Line2D([], [], color=GREY, linestyle="--"), "bound; the device's memory"))
    canvas.legend(*zip(*keys, strict=True), loc="outside upper center", ncols=min(3, len(keys)))


def _tick(text: Callable[[float], str], value: float, _: int) -> str:
    return plain_tick(text(value))


def _line(axes: Axes, cases: Sequence[Generation], figure: _Figure, index: int, style: str) -> None:
    if points := sorted((each.context, value) for each in cases if (value := figure(each))):
        colour = series_colour(index)
        contexts, values = zip(*points, strict=True)
        fill = colour if style == "-" else "white"
        axes.plot(
            contexts, values, linestyle=style, color=colour, marker=series_marker(index), mfc=fill, ms=5
        )
