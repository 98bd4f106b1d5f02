"""A comparison's plots, for the page and as files."""

import textwrap
from functools import partial

from matplotlib.figure import Figure

from tierbench.render.canvas import GREY, picture
from tierbench.render.comparison.fronts import accuracy_fronts, trade_offs
from tierbench.render.comparison.roofs import rooflines
from tierbench.render.comparison.series import Palette, Plot
from tierbench.render.comparison.speedup_map import speedup_maps
from tierbench.results.comparisons import Comparison


def plots(comparison: Comparison) -> list[Plot]:
    """Those that have something to show."""
    palette = Palette(comparison)
    return [
        *rooflines(comparison, palette),
        *speedup_maps(comparison),
        *trade_offs(comparison, palette),
        *accuracy_fronts(comparison, palette),
    ]


def plot_files(comparison: Comparison, suffix: str) -> dict[str, bytes]:
    """The contents of "svg" or "png" files, by name. Each carries its own title and note."""
    return {
        f"{plot.name}.{suffix}": picture(
            (plot.inches[0], plot.inches[1] + 0.5), partial(_captioned, plot), suffix
        )
        for plot in plots(comparison)
    }


def _captioned(plot: Plot, canvas: Figure) -> None:
    caption = textwrap.fill(f"{plot.title}. {plot.note}", 180)
    canvas.supxlabel(caption, x=0.005, ha="left", color=GREY, fontsize=8.5)
    plot.draw(canvas)
