"""The base classes and field types of every JSON document. In all of them, None means unknown, not zero."""

from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, WrapValidator, computed_field, model_validator

from tierbench import notebooks
from tierbench.errors import Message, code_of

Positive: TypeAlias = Annotated[float, Field(gt=0)]
Count: TypeAlias = Annotated[int, Field(ge=0)]
Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]
_MESSAGES_SCHEMA = {"type": "array", "items": {"type": "object", "additionalProperties": {"type": "string"}}}
# A str field that keeps a `Message` intact. Otherwise pydantic would copy only its text, and lose its code.
Text: TypeAlias = Annotated[str, WrapValidator(lambda text, check: text if code_of(text) else check(text))]

_LISTS_COUNTED_IN_REPR = (
    *("records", "roofs", "cost_models", "predictions", "diagnoses", "undiagnosed", "layers", "designs"),
    *("trials", "scorecards", "sources", "cases", "clusters", "generations", "backends", "warnings"),
)


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


# The base of all that public functions return. It prints as one line, and a notebook shows it as HTML.
class BaseDocument(Model):
    def __repr__(self) -> str:
        """Gives a summary in one line, since the fields may hold a million samples."""
        fields = vars(self)
        parts = [repr(fields[key]) for key in ("name", "model", "path", "suite") if fields.get(key)]
        parts += [
            f"{key}: {len(items)}"
            for key in _LISTS_COUNTED_IN_REPR
            if isinstance(items := fields.get(key), list) and items
        ]
        return f"<{type(self).__name__} {', '.join(parts) or 'empty'}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return notebooks.cell_html(self)


class WithMessages(Model):
    """Saves the codes of `warnings`, `notes` and `reason` in `messages`, and restores them on load."""

    model_config = ConfigDict(
        json_schema_extra=lambda schema: schema["properties"].update(messages=_MESSAGES_SCHEMA)
    )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def messages(self) -> list[dict[str, str]]:
        """The text, code and summary of each warning, note and reason that has a code."""
        fields = vars(self)
        texts = [*fields.get("warnings", ()), *fields.get("notes", ()), fields.get("reason")]
        return [{"text": str(text), **vars(text)} for text in texts if code_of(text)]

    @model_validator(mode="before")
    @classmethod
    def _restore_message_codes(cls, data: Any) -> Any:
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
