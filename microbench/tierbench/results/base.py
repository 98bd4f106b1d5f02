"""The base classes and field types of every JSON document. In all of them, None means unknown, not zero."""

from typing import Annotated, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from tierbench import notebooks

Positive: TypeAlias = Annotated[float, Field(gt=0)]
Count: TypeAlias = Annotated[int, Field(ge=0)]
Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]

# The lists whose lengths a document's repr gives.
_COUNTED = (
    *("records", "roofs", "cost_models", "predictions", "diagnoses", "undiagnosed", "layers", "designs"),
    *("trials", "scorecards", "sources", "cases", "clusters", "generations", "backends", "warnings"),
)


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


# What a public function returns. It prints as one line, and a notebook shows it as HTML.
class BaseDocument(Model):
    def __repr__(self) -> str:
        """Gives a summary in one line, since the fields may hold a million samples."""
        fields = vars(self)
        parts = [repr(fields[key]) for key in ("name", "model", "path", "suite") if fields.get(key)]
        parts += [
            f"{key}: {len(held)}" for key in _COUNTED if isinstance(held := fields.get(key), list) and held
        ]
        return f"<{type(self).__name__} {', '.join(parts) or 'empty'}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return notebooks.cell_html(self)
