"""Files in, correct batches out. Usable alone: it loads no model or trainer code."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sennit.batch import Batch
from sennit.data.io.media import Media
from sennit.data.loading.loader import Loader
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.data.sources.files import FileSource
from sennit.data.sources.reading import read
from sennit.data.sources.table import Row

if TYPE_CHECKING:
    from sennit.compat.clip_fields import AudioField, VideoField
    from sennit.compat.field import Field
    from sennit.compat.fields import (
        AnswersField,
        ArrayField,
        CategoryField,
        ChatField,
        DateField,
        ImageField,
        LabelField,
        MaskedTextField,
        NumberField,
        PairField,
        RegionsField,
        SentencePairsField,
        Seq2SeqField,
        TargetField,
        TextField,
    )

__all__ = [
    "AnswersField",
    "ArrayField",
    "AudioField",
    "Batch",
    "CategoryField",
    "ChatField",
    "DateField",
    "Field",
    "FileSource",
    "ImageField",
    "LabelField",
    "Loader",
    "MaskedTextField",
    "Media",
    "NumberField",
    "PairField",
    "RegionsField",
    "Row",
    "Sample",
    "SentencePairsField",
    "Seq2SeqField",
    "Source",
    "TargetField",
    "TextField",
    "VideoField",
    "read",
]

_HOMES = {"Field": "field", "AudioField": "clip_fields", "VideoField": "clip_fields"}


def __getattr__(name: str) -> Any:
    """Imports a field's class on first use."""
    if name in __all__:
        return getattr(import_module(f"sennit.compat.{_HOMES.get(name, 'fields')}"), name)
    raise AttributeError(f"module 'sennit.data' has no attribute {name!r}")
