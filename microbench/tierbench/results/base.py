"""The base classes and field types of every JSON document. In all of them, None means unknown, not zero."""

from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, WrapValidator, computed_field, model_validator

from tierbench import notebooks
from tierbench.errors import Message, code_of

Positive: TypeAlias = Annotated[float, Field(gt=0)]
Count: TypeAlias = Annotated[int, Field(ge=0)]
Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]
_SCHEMA = {"type": "array", "items": {"type": "object", "additionalProperties": {"type": "string"}}}
# A string that stays a `Message` if it is one. Otherwise pydantic would copy only its text.
Text: TypeAlias = Annotated[str, WrapValidator(lambda text, check: text if code_of(text) else check(text))]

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


class WithMessages(Model):
    """Saves the codes of its `Text` fields, or lists of them, under `messages`, and reads them back."""

    model_config = ConfigDict(json_schema_extra=lambda schema: schema["properties"].update(messages=_SCHEMA))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def messages(self) -> list[dict[str, str]]:
        """The text, code and summary of each warning, note and reason that has a code."""
        fields = vars(self)
        texts = [*fields.get("warnings", ()), *fields.get("notes", ()), fields.get("reason")]
        return [{"text": str(text), **vars(text)} for text in texts if code_of(text)]

    @model_validator(mode="before")
    @classmethod
    def _with_codes(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not data.get("messages"):
            return data
        try:
            coded = {text: text for text in (Message(**each) for each in data["messages"])}
            texts = {
                key: [coded.get(text, text) for text in data.get(key, ())] for key in ("warnings", "notes")
            }
            return data | texts | {"reason": coded.get(data.get("reason", ""), data.get("reason"))}
        except TypeError:
            raise ValueError("each of `messages` needs just a text, a code and a summary") from None
