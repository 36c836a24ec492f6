"""Component name -> class. Built-in components are imported only when a config names them."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from sennit.errors import ConfigError

T = TypeVar("T", bound=type)

_BUILT_IN: dict[str, dict[str, str]] = {
    "source": {
        "csv": "data.sources.delimited:DelimitedSource",
        "tsv": "data.sources.delimited:DelimitedSource",
        "json": "data.sources.json_files:JsonSource",
        "jsonl": "data.sources.json_files:JsonLinesSource",
        "parquet": "data.sources.columnar:ArrowSource",
        "arrow": "data.sources.columnar:ArrowSource",
        "excel": "data.sources.columnar:ExcelSource",
        "text": "data.sources.folders:TextSource",
        "folder": "data.sources.folders:FolderSource",
        "coco": "data.sources.layouts:CocoSource",
        "karpathy": "data.sources.layouts:KarpathySource",
        "flickr": "data.sources.layouts:FlickrSource",
        "vqa": "data.sources.layouts:VqaSource",
        "nlvr2": "data.sources.layouts:Nlvr2Source",
        "mmf_imdb": "data.sources.layouts:MmfImdbSource",
        "webdataset": "data.sources.webdataset:WebDatasetSource",
        "datasets": "data.sources.hub:DatasetsSource",
    },
    "field": {
        "image": "data.fields.image:ImageField",
        "text": "data.fields.text:TextField",
        "label": "data.fields.label:LabelField",
        "answers": "data.fields.answers:AnswersField",
        "regions": "data.fields.regions:RegionsField",
        "video": "data.fields.video:VideoField",
        "audio": "data.fields.audio:AudioField",
        "array": "data.fields.array:ArrayField",
        "sentence_pairs": "data.fields.sentence_pairs:SentencePairsField",
        "chat": "data.fields.chat:ChatField",
    },
    "model": {
        "concat": "models.concat:Concat",
        "late": "models.late:Late",
        "mmbt": "models.mmbt:Mmbt",
        "visual_bert": "models.visual_bert:VisualBert",
        "vilbert": "models.vilbert:Vilbert",
        "mbt": "models.mbt:Mbt",
        "dual_encoder": "models.dual_encoder:DualEncoder",
        "hf": "models.hf:Hf",
    },
    "task": {
        "classify": "tasks.classify:Classify",
        "vqa": "tasks.vqa:Vqa",
        "contrastive": "tasks.contrastive:Contrastive",
        "mlm": "tasks.mlm:Mlm",
        "sft": "tasks.sft:Sft",
    },
    "callback": {
        "tensorboard": "training.trackers:TensorBoard",
        "wandb": "training.trackers:WeightsAndBiases",
    },
}
_registered: dict[str, dict[str, type]] = {kind: {} for kind in _BUILT_IN}


def register(name: str) -> Callable[[T], T]:
    """Make a Source, Field, Model, Task or Callback available to configs as `type: name`."""

    def add(component: T) -> T:
        kind = getattr(component, "kind", None)
        if kind not in _BUILT_IN:
            raise ConfigError(
                "plugin-kind",
                f"{component.__name__} cannot be registered, because it is not a sennit component.",
                "derive it from sennit.Source, Field, Model, Task or Callback.",
            )
        if name in _BUILT_IN[kind]:
            raise ConfigError("plugin-name", f'"{name}" is a built-in {kind}.', "register yours under another name.")
        _registered[kind][name] = component
        return component

    return add


def names(kind: str) -> list[str]:
    return [*_BUILT_IN[kind], *_registered[kind]]


def built_in(kind: str) -> list[str]:
    return list(_BUILT_IN[kind])


def lookup(kind: str, name: str) -> Any:
    """The class for one of `names(kind)`."""
    if name in _registered[kind]:
        return _registered[kind][name]
    module, attribute = _BUILT_IN[kind][name].split(":")
    return getattr(importlib.import_module(f"sennit.{module}"), attribute)
