"""The JSON Schema of each document. Run as a script, it writes them to the folder that is named."""

import json
import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from tierbench.features.compare.document import Comparison
from tierbench.features.diagnose.document import Diagnoses
from tierbench.features.fleet.document import Fleet
from tierbench.features.proxy.document import Proxy, Validation
from tierbench.features.scorecard.document import Scorecard
from tierbench.features.sweep.document import Sweep
from tierbench.results.costs import Kit
from tierbench.results.datasheets import DeviceList
from tierbench.results.machine import BackendList
from tierbench.results.predictions import Predictions
from tierbench.results.schema import Inspection, Results

DOCUMENTS: dict[str, type[BaseModel]] = {
    "results": Results,
    "backends": BackendList,
    "inspection": Inspection,
    "devices": DeviceList,
    "predictions": Predictions,
    "diagnoses": Diagnoses,
    "sweep": Sweep,
    "validation": Validation,
    "proxy": Proxy,
    "kit": Kit,
    "comparison": Comparison,
    "scorecard": Scorecard,
    "fleet": Fleet,
}


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def json_schema(name: str) -> dict[str, Any]:
    """Returns a document's schema. Keys with defaults are optional, since older files may lack them."""
    schema = DOCUMENTS[name].model_json_schema(schema_generator=_Untitled)
    return {"$schema": _Untitled.schema_dialect, **schema}


def _text(value: object, key: str = "", indent: str = "") -> str:
    """Formats a schema with one line for each property, so that a change reads well in a diff."""
    if not isinstance(value, dict) or not (key in ("$defs", "properties") or "properties" in value):
        return json.dumps(value)
    inner = indent + "  "
    lines = [f"{inner}{json.dumps(name)}: {_text(each, name, inner)}" for name, each in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    for _name in DOCUMENTS:
        Path(sys.argv[1], f"{_name}.json").write_text(_text(json_schema(_name)) + "\n", encoding="utf-8")
