"""A heatmap of throughput by device and precision, and plots of a language model's speed against context."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from tierbench.features.predict.language_tables import Labels
from tierbench.render.canvas import GREY, INK, inline, picture, plain_tick, series_colour, series_marker, svg
from tierbench.render.tables import grouped
from tierbench.render.text import UNKNOWN, duration, printable, rate, shorten, size
from tierbench.results.predictions import Generation, Prediction
from tierbench.wording import plural

MAX_ROWS, MAX_COLUMNS = 80, 20
_SIGNS = {"bound": "\u2264", "estimated": "~"}
_ROW_INCHES = 0.26
_UPRIGHT_COLUMNS = 6
_MOST_SERIES = 8
_MOST_TICKS = 6
_Figure = Callable[[Generation], float | None]
# For each panel: its title, the format of its ticks, the figure drawn solid, and the figure drawn dashed.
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


class Cell(NamedTuple):
    network: str
    device: str
    precision: str
    inputs_per_second: float | None  # None where the device cannot run the network
    basis: str
    is_bound: bool = False  # if so, `basis` is that of the roofs behind the bound


def prediction_heatmap(predictions: Sequence[Prediction]) -> str:
    """Draws each prediction's estimated throughput, or its bound where it has no estimate."""
    batches_vary = len({each.batch for each in predictions}) > 1
    threads_vary = len({each.threads for each in predictions} - {None}) > 1
    cells = []
    for each in predictions:
        threads = plural(each.threads, "thread") if threads_vary and each.threads else None
        network = f"{each.model}, batch {each.batch}" if batches_vary else each.model
        device = ", ".join(filter(None, (each.device, each.backend, threads, each.arrangement)))
        place = network, device, each.precision
        if each.estimate_seconds:
            cells.append(Cell(*place, each.throughput(), "estimated"))
        else:
            cells.append(Cell(*place, each.throughput(), each.bound_basis or "", is_bound=True))
    return heatmap(cells)


def heatmap(cells: Sequence[Cell], note: str = "") -> str:
    """Where several cells share a place, the fastest is shown. Rows with no figure at all are left out."""
    ranked = sorted(cells, key=lambda cell: cell.inputs_per_second or 0)
    grid = {((cell.device, cell.precision), cell.network): cell for cell in ranked if cell.inputs_per_second}
    devices = {device: index for index, device in enumerate(dict.fromkeys(cell.device for cell in cells))}
    places, filled = dict.fromkeys((cell.device, cell.precision) for cell in cells), {row for row, _ in grid}
    rows = sorted((place for place in places if place in filled), key=lambda place: devices[place[0]])
    columns = list(dict.fromkeys(cell.network for cell in cells))
    caption = f"{_caption(list(grid.values()))} {note}".strip()
    if len(rows) > MAX_ROWS or len(columns) > MAX_COLUMNS:
        caption += f"\nOnly the first {MAX_ROWS} rows and {MAX_COLUMNS} networks are drawn."
    rows, columns = rows[:MAX_ROWS], columns[:MAX_COLUMNS]
    speeds = [math.log10(cell.inputs_per_second or 1) for cell in grid.values()]
    slowest, span = min(speeds, default=0), max(speeds, default=0) - min(speeds, default=0)
    slanted = len(columns) > _UPRIGHT_COLUMNS

    def draw(axes: Axes) -> None:
        for y, row in enumerate(rows):
            for x, column in enumerate(columns):
                cell = grid.get((row, column))
                level = (
                    0.0 if cell is None else (math.log10(cell.inputs_per_second or 1) - slowest) / (span or 1)
                )
                fill = "#f6f7f9" if cell is None else colormaps["YlGnBu"](0.08 + 0.8 * level)
                axes.add_artist(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=fill, edgecolor="white"))
                colour = GREY if cell is None else "white" if level > 0.6 else INK
                axes.text(x, y, _label(cell), ha="center", va="center", color=colour, size=8, in_layout=False)
        axes.set(xlim=(-0.5, max(len(columns), 1) - 0.5), ylim=(max(len(rows), 1) - 0.5, -0.5))
        axes.set_yticks(
            range(len(rows)), [f"{_name(device, 48)}  {_name(each, 12)}" for device, each in rows]
        )
        axes.set_xticks(range(len(columns)), [_name(column, 24) for column in columns])
        axes.tick_params(length=0, labelcolor=INK, labeltop=True, labelbottom=False)
        if slanted:
            for label in axes.get_xticklabels():
                label.set(rotation=40, ha="left", rotation_mode="anchor")
        axes.spines[:].set_visible(False)
        axes.set_xlabel(caption, loc="left")

    return svg((max(10, 3 + 0.6 * len(columns)), 0.9 + slanted + _ROW_INCHES * max(len(rows), 1)), draw)


def _sign(cell: Cell) -> str:
    return _SIGNS.get("bound" if cell.is_bound else cell.basis, "")


def _label(cell: Cell | None) -> str:
    return UNKNOWN if cell is None else _sign(cell) + rate(cell.inputs_per_second)


def _caption(cells: Sequence[Cell]) -> str:
    bases = {f"{_sign(cell)} {cell.basis}{' bound' * cell.is_bound}".strip() for cell in cells}
    return f"Inputs a second; darker is faster. Basis: {', '.join(sorted(bases)) or 'none'}."


def _name(text: str, width: int) -> str:
    return shorten(printable(text), width)


def context_chart(cases: Sequence[Generation]) -> tuple[str, int] | None:
    """Returns the chart, and how many series it omits. Those that fit and decode fastest are kept."""
    labels = Labels(cases)
    series = grouped((each for each in cases if each.status == "ok"), labels.own)
    if not series:
        return None

    def merit(label: str) -> tuple[bool, float]:
        first = series[label][0]
        return first.memory.fits is not False, first.decode.bound_tokens_per_second or 0

    kept = {label: series[label] for label in sorted(series, key=merit, reverse=True)[:_MOST_SERIES]}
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
