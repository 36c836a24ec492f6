"""The columns that a model takes, for the API's schema and the page's form."""

from dataclasses import dataclass
from typing import Literal

from sennit.api.prediction import Predictor
from sennit.config.settings import as_list
from sennit.data.fields.base import Field
from sennit.data.fields.chat.field import ChatField

Kind = Literal["text", "image", "video", "audio", "regions", "number", "category", "date", "messages", "other"]

_FILE = "as a data: URI. It may be the name of a file, if the server allows a folder."
_SCHEMAS: dict[Kind, dict[str, object]] = {
    "text": {"type": "string"},
    "image": {"type": "string", "description": f"A picture, {_FILE}"},
    "video": {"type": "string", "description": f"A clip, {_FILE}"},
    "audio": {"type": "string", "description": f"A sound, {_FILE}"},
    "regions": {"type": ["string", "integer"], "description": "The name or id of an image in the model's features."},
    "number": {"type": ["number", "string", "null"]},
    "category": {"type": ["string", "number", "null"]},
    "date": {"type": ["string", "null"], "examples": ["2025-01-31"]},
    "messages": {"type": "array", "items": {"type": "object"}, "examples": [[{"role": "user", "content": "Hello"}]]},
    "other": {},
}


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    count: int = 1
    """How many files it lists."""
    is_required: bool = True

    def schema(self, is_upload: bool) -> dict[str, object]:
        is_file = is_upload and self.kind in ("image", "video", "audio")
        one: dict[str, object] = {"type": "string", "format": "binary"} if is_file else _SCHEMAS[self.kind]
        return one if self.count == 1 else {"type": "array", "items": one, "minItems": self.count}


def columns_of(predictor: Predictor) -> list[Column]:
    columns: dict[str, Column] = {}
    for name, field in predictor.fields.items():
        for column in _of_field(field, predictor.network.inputs[name].count, is_required=not predictor.can_embed):
            columns.setdefault(column.name, column)
    return list(columns.values())


def _of_field(field: Field, count: int, is_required: bool) -> list[Column]:
    if isinstance(field, ChatField):
        return _of_chat(field)
    kind: Kind = next((kind for kind in _SCHEMAS if kind == field.modality), "other")
    if kind == "regions" and getattr(field, "detect", None) and not getattr(field.settings, "file", None):
        kind = "image"
    names = [field.name] if getattr(field.settings, "path", None) else field.columns()
    return [Column(name, kind, count if kind != "video" and len(names) == 1 else 1, is_required) for name in names]


def _of_chat(field: ChatField) -> list[Column]:
    settings = field.settings
    if settings.prompt or settings.prompt_template:
        columns = [Column(name, "text") for name in field.columns()]
    else:
        columns = [Column(name, "messages") for name in as_list(settings.column) or ["messages"]]
    pictures = settings.images if settings.images and "{" not in settings.images else "images"
    return [*columns, Column(pictures, "image", is_required=False)] if settings.processor else columns
