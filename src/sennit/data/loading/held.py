"""Keeps loaded rows in memory where every epoch would load the same few numbers again.

On frozen features, looking a row up in its files and caches takes longer than the step that learns from it.
"""

from collections.abc import Iterable, Mapping

from sennit.data.fields import queries
from sennit.data.fields.base import Field, Item
from sennit.data.fields.encoded import EncodedField
from sennit.data.fields.tabular.base import TabularField
from sennit.data.fields.targets.answers import AnswersField
from sennit.data.fields.targets.label import LabelField
from sennit.data.sample import Sample

_MOST_BYTES, _OVERHEAD_OF_A_FIELD = 256 << 20, 600


def is_repeatable(field: Field) -> bool:
    """Tells whether a field is known to give a row the same item each time. A plugin's may not."""
    if not queries.is_built_in(getattr(field, "inner", field)):
        return False
    if not isinstance(field, EncodedField):
        return isinstance(field, TabularField | LabelField | AnswersField)
    is_changed = any(getattr(field.inner.settings, key, None) for key in ("augment", "transform", "processor"))
    return field.inner.modality in ("image", "text") and not is_changed


class HeldItems:
    """Holds each sample's items by its id, until they fill 256 MB."""

    def __init__(self, fields: Iterable[Field]) -> None:
        self.items: dict[int, dict[str, Item]] = {}
        self._room = _MOST_BYTES
        inner = (getattr(field, "inner", field) for field in fields)
        self._texts = [field for field in inner if field.modality == "text"]

    def add(self, sample: Sample, items: Mapping[str, Item]) -> None:
        # Of a list of captions, each epoch takes another.
        cells = (sample[column] for field in self._texts for column in field.variant_for(sample).columns())
        if self._room > 0 and not any(isinstance(cell, list | tuple) for cell in cells):
            self.items[sample.id] = dict(items)
            self._room -= sum(_OVERHEAD_OF_A_FIELD + array.nbytes for item in items.values() for array in item.values())
