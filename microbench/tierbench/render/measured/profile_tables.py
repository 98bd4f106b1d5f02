"""What a calibration learnt, in brief."""

import re
from collections.abc import Iterator

from tierbench.analysis.costs.library import ABSORBED
from tierbench.render.tables import Column, Table
from tierbench.render.text import UNKNOWN
from tierbench.results import Results
from tierbench.results.costs import CostModel, Decision


def cost_models_table(results: Results) -> Table:
    models = results.cost_models
    accelerators = {each.device for each in results.accelerators}
    columns = [Column("backend", "word"), Column("precision", "word")]
    columns += map(Column, ("threads", "networks", "classes", "median, error", "9 in 10, within"))
    rows = [
        [
            f"{model.backend} on {model.device}" if model.device in accelerators else model.backend,
            model.precision,
            UNKNOWN if model.device in accelerators else str(model.threads),
            f"{model.observations:,}",
            str(len({cost.name for cost in model.classes if cost.name})),
            UNKNOWN if model.median_error is None else f"{model.median_error:.1%}",
            UNKNOWN if model.median_error is None else f"{model.spread - 1:.1%}",
        ]
        for model in models
    ]
    notes = ["The errors are on generic networks that were held out of the fit."]
    notes += dict.fromkeys(note for model in models if not model.reported for note in _habits(model))
    return Table("Cost models (estimated from measurements)", columns, rows, notes)


def _habits(model: CostModel) -> Iterator[str]:
    rules = model.rules
    absorbed = [operator for operator, tree in rules.paths.items() if ABSORBED in _outcomes(tree)]
    idioms = ["-".join(re.findall(r"[A-Za-z]+", spelling)) for spelling in rules.idioms]
    fusions = model.capabilities.fusions if model.capabilities else dict.fromkeys([*absorbed, *idioms])
    yield f"{model.backend} {model.precision} fuses {', '.join(fusions) or 'nothing'}."
    if rules.layouts:
        yield f"{model.backend} has layouts of its own: {', '.join(sorted(set(rules.layouts.values())))}."


def _outcomes(tree: Decision) -> set[str]:
    return _outcomes(tree.yes) | _outcomes(tree.no) if tree.yes and tree.no else {tree.outcome}
