"""The tables of a diagnosis."""

from collections import Counter
from typing import NamedTuple

from tierbench.render.measured.layer_tables import signed
from tierbench.render.predicted.findings import cause_name, evidence, remedy_name, times
from tierbench.render.tables import Column, Table, grouped, with_columns
from tierbench.render.text import duration, percent, plural
from tierbench.results.diagnoses import Cause, Diagnosis


class Bar(NamedTuple):
    label: str
    start_seconds: float
    seconds: float
    cause: Cause | None = None  # none for the two ends


def waterfall(diagnosis: Diagnosis) -> list[Bar]:
    """The bound, each loss from where the last one ended, and the whole."""
    bars = [Bar("bound", 0.0, diagnosis.bound_seconds)]
    for loss in diagnosis.losses:
        start = bars[-1].start_seconds + bars[-1].seconds
        bars.append(Bar(cause_name(loss.cause, loss.level), start, loss.seconds, loss.cause))
    return [*bars, Bar(diagnosis.basis, 0.0, diagnosis.seconds)]


def waterfall_table(diagnosis: Diagnosis) -> Table | None:
    if diagnosis.bound_only:
        return None

    def row(bar: Bar) -> list[str]:
        time = signed(bar.seconds) if bar.cause else duration(bar.seconds)
        share = bar.seconds / diagnosis.seconds
        return [bar.label, time, percent(share), "#" * round(40 * min(max(share, 0), 1))]

    *parts, whole = waterfall(diagnosis)
    columns = [Column("part", "word"), Column("time"), Column("share"), Column("", "word")]
    goal = "estimate" if diagnosis.basis == "estimated" else "measurement"
    return Table(f"From the bound to the {goal}", columns, list(map(row, parts)), total=[*row(whole)[:3], ""])


def ranking_table(diagnosis: Diagnosis, most: int | None = None) -> Table:
    """Every layer with its evidence in a column; or the first few, with it in the notes."""
    layers = diagnosis.layers[:most]
    columns = [Column("layer", "name"), Column("kind", "word"), *map(Column, ("time", "bound", "lost"))]
    columns += [Column("cause", "word"), Column("evidence", "prose")]
    rows = [
        [
            layer.name,
            layer.kind,
            *map(duration, (layer.seconds, layer.bound_seconds or None)),
            signed(layer.lost_seconds),
            cause_name(layer.cause, layer.level),
            evidence(layer),
        ]
        for layer in layers
    ]
    kept, notes = [0, 1, 3, 5] if diagnosis.bound_only else [0, 1, 2, 3, 4, 5], []
    if most is None:
        kept.append(6)
    else:
        alike = grouped(layers, evidence)
        notes = [f"{', '.join(each.name for each in named)}: {text}." for text, named in alike.items()]
    if rest := diagnosis.layers[len(layers) :]:
        causes = Counter(cause_name(layer.cause, layer.level) for layer in rest)
        listed = ", ".join(f"{name} for {number}" for name, number in causes.most_common())
        notes.append(f"{plural(len(rest), 'more layer')}, in --json and the report: {listed}.")
    title = "Layers by their bound ({} roofs)" if diagnosis.bound_only else "Layers by time lost ({})"
    return with_columns(Table(title.format(diagnosis.basis), columns, rows, notes), kept)


def remedies_table(diagnosis: Diagnosis) -> Table:
    figure = "bound" if diagnosis.bound_only else "time"
    columns = [Column("change", "name"), Column(figure), Column("speed-up"), Column("basis", "word")]
    rows = [[remedy_name(r), duration(r.seconds), times(r.speedup), r.basis] for r in diagnosis.remedies]
    cautions = {
        "batch": f"Each {figure} is for {plural(diagnosis.batch, 'input')}; a larger batch adds latency.",
        "shapes": "Shapes that fill their tiles are taken to have the same MACs.",
        "precision": "Another precision is for timing only; check its accuracy.",
        "design": "A larger engine takes more of the chip; `tierbench sweep` says how much.",
    }
    changes = {remedy.change for remedy in diagnosis.remedies}
    return Table(
        "What would help", columns, rows, [text for name, text in cautions.items() if name in changes]
    )
