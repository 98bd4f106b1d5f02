"""Reads back any document that a command saved."""

import os
from typing import Any, TypeAlias

from tierbench.features.compare.document import Comparison
from tierbench.features.diagnose.document import Diagnoses
from tierbench.features.proxy.document import Validation
from tierbench.features.scorecard.document import Scorecard
from tierbench.features.sweep.document import Sweep
from tierbench.render.sections import View
from tierbench.results.files import read_saved, validated
from tierbench.results.predictions import Predictions
from tierbench.results.schema import Results

Document: TypeAlias = Results | Predictions | Diagnoses | Sweep | Validation | Scorecard | Comparison
# The view of each kind of document, for `report` and notebooks.
VIEWS: dict[type, View[Any]] = {}
# Each kind of document is recognized by a key that only it has.
_KINDS: dict[str, type[Document]] = {
    "predictions": Predictions,
    "diagnoses": Diagnoses,
    "designs": Sweep,
    "trials": Validation,
    "scorecards": Scorecard,
    "conclusion": Comparison,
}


def read_document(path: str | os.PathLike[str]) -> Document:
    data = read_saved(path)
    kind = next((kind for key, kind in _KINDS.items() if key in data), Results)
    document: Document = validated(kind, data, path)
    return document
