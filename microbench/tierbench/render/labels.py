"""Names the points of a plot so that no name covers a point, a line or another name."""

import math
from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.path import Path
from matplotlib.transforms import Bbox

from tierbench.render.canvas import GREY

Point = tuple[float, float]

# Lengths are in typographic points.
_MARKER_RADIUS = 4.5
_DISTANCES = (9, 16, 26, 38, 52, 68, 86, 106, 130)
# The empty side of a rising front comes first.
_ANGLES = ((180, 140, 160, 115, 100), (70, 35, 0, -20, -45, -65, -80, -110, -135, -160))
_BROWSER_SLACK = 1.04  # the browser's font may be wider than the one that is measured here


def name_points(
    axes: Axes, names: Sequence[tuple[Point, str]], points: Sequence[Point], mirrored: bool
) -> None:
    """Call this last, as it fixes the layout. A name that fits nowhere is left out."""
    canvas = axes.figure.figure
    if canvas.get_constrained_layout():  # not yet fixed for another panel
        canvas.draw_without_rendering()
        canvas.set_layout_engine("none")
    pixels, frame = canvas.dpi / 72, axes.get_window_extent()
    markers = [Bbox([at, at]).padded(_MARKER_RADIUS * pixels) for at in axes.transData.transform(points)]
    boxes: list[Bbox] = []
    leaders = [line.get_transform().transform_path(line.get_path()) for line in axes.lines]
    for point, name in names:
        label = axes.annotate(name, point, (0, 0), textcoords="offset points", fontsize=8, va="center")
        width, height = (length * _BROWSER_SLACK for length in label.get_window_extent().size)
        x, y = axes.transData.transform(point)
        for across, up in _offsets(mirrored):
            end = x + across * pixels, y + up * pixels
            box = Bbox.from_bounds(end[0] - width * (across < 0), end[1] - height / 2, width, height)
            leader = Path([(x, y), end])
            if (
                all(frame.contains(*corner) for corner in (box.p0, box.p1))
                and not box.padded(pixels).count_overlaps([*markers, *boxes])
                and not any(each.intersects_bbox(box, filled=False) for each in leaders)
                and not any(leader.intersects_bbox(each, filled=False) for each in boxes)
            ):
                label.set(position=(across, up), ha="right" if across < 0 else "left")
                ends = zip(point, axes.transData.inverted().transform(end), strict=True)
                axes.plot(*ends, color=GREY, linewidth=0.5, zorder=1)
                boxes.append(box)
                leaders.append(leader)
                break
        else:
            label.remove()


def _offsets(mirrored: bool) -> Iterator[Point]:
    for side in _ANGLES:
        for distance in _DISTANCES:
            for angle in side:
                turn = math.radians(180 - angle if mirrored else angle)
                yield distance * math.cos(turn), distance * math.sin(turn)
