"""Files in, correct batches out. Usable alone: it loads no model or trainer code."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sennit.batch import Batch
from sennit.data.fields.base import Field
from sennit.data.fields.chat.field import ChatField
from sennit.data.fields.image.field import ImageField
from sennit.data.fields.regions.field import RegionsField
from sennit.data.fields.tabular.array import ArrayField
from sennit.data.fields.targets.answers import AnswersField
from sennit.data.fields.targets.label import LabelField
from sennit.data.fields.text.field import TextField
from sennit.data.fields.text.sentence_pairs import SentencePairsField
from sennit.data.io.media import Media
from sennit.data.loading.loader import Loader
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.data.sources.files import FileSource
from sennit.data.sources.reading import read
from sennit.data.sources.table import Row

if TYPE_CHECKING:
    from sennit.data.fields.clips.audio import AudioField
    from sennit.data.fields.clips.video import VideoField

__all__ = [
    "AnswersField",
    "ArrayField",
    "AudioField",
    "Batch",
    "ChatField",
    "Field",
    "FileSource",
    "ImageField",
    "LabelField",
    "Loader",
    "Media",
    "RegionsField",
    "Row",
    "Sample",
    "SentencePairsField",
    "Source",
    "TextField",
    "VideoField",
    "read",
]


def __getattr__(name: str) -> Any:
    if name in ("AudioField", "VideoField"):  # They load FFmpeg.
        return getattr(import_module(f"sennit.data.fields.clips.{name.removesuffix('Field').lower()}"), name)
    raise AttributeError(f"module 'sennit.data' has no attribute {name!r}")
