"""Finds a component's class by its name. Built-in components are imported only when a config names them."""

import difflib
import importlib
from collections.abc import Callable
from typing import Any, TypeVar

from sennit.errors import ConfigError, note, warn

T = TypeVar("T", bound=type)

_BUILT_IN: dict[str, dict[str, str]] = {
    "source": {
        "csv": "data.sources.formats.delimited:DelimitedSource",
        "tsv": "data.sources.formats.delimited:DelimitedSource",
        "json": "data.sources.formats.json_files:JsonSource",
        "jsonl": "data.sources.formats.json_files:JsonLinesSource",
        "frame": "data.sources.frames:FrameSource",
        "parquet": "data.sources.formats.columnar:ArrowSource",
        "arrow": "data.sources.formats.columnar:ArrowSource",
        "excel": "data.sources.formats.excel:ExcelSource",
        "text": "data.sources.formats.folders:TextSource",
        "folder": "data.sources.formats.folders:FolderSource",
        "coco": "data.sources.datasets.coco:CocoSource",
        "coco_images": "data.sources.datasets.coco:CocoImagesSource",
        "karpathy": "data.sources.datasets.coco:KarpathySource",
        "flickr": "data.sources.datasets.flickr:FlickrSource",
        "vqa": "data.sources.datasets.vqa:VqaSource",
        "nlvr2": "data.sources.datasets.nlvr2:Nlvr2Source",
        "mmf_imdb": "data.sources.datasets.mmf:MmfImdbSource",
        "webdataset": "data.sources.formats.webdataset:WebDatasetSource",
        "datasets": "data.sources.formats.hub:DatasetsSource",
    },
    "field": {
        "image": "compat.fields:ImageField",
        "text": "compat.fields:TextField",
        "label": "compat.fields:LabelField",
        "answers": "compat.fields:AnswersField",
        "regions": "compat.fields:RegionsField",
        "video": "compat.clip_fields:VideoField",
        "audio": "compat.clip_fields:AudioField",
        "array": "compat.fields:ArrayField",
        "number": "compat.fields:NumberField",
        "category": "compat.fields:CategoryField",
        "date": "compat.fields:DateField",
        "target": "compat.fields:TargetField",
        "sentence_pairs": "compat.fields:SentencePairsField",
        "masked_text": "compat.fields:MaskedTextField",
        "chat": "compat.fields:ChatField",
        "pair": "compat.fields:PairField",
        "seq2seq": "compat.fields:Seq2SeqField",
    },
    "model": {
        "concat": "models.backbones.concat:Concat",
        "late": "models.backbones.late:Late",
        "mmbt": "models.backbones.mmbt:Mmbt",
        "visual_bert": "models.backbones.visual_bert:VisualBert",
        "vilbert": "models.backbones.vilbert:Vilbert",
        "mbt": "models.backbones.mbt:Mbt",
        "dual_encoder": "models.backbones.dual_encoder:DualEncoder",
        "hf": "models.backbones.hf:Hf",
    },
    "task": {
        "classify": "tasks.classify:Classify",
        "regress": "tasks.regress:Regress",
        "vqa": "tasks.vqa:Vqa",
        "contrastive": "tasks.contrastive:Contrastive",
        "mlm": "tasks.mlm:Mlm",
        "pretrain": "tasks.pretrain:Pretrain",
        "sft": "tasks.sft:Sft",
        "dpo": "tasks.dpo:Dpo",
    },
    "encoder": {},
    "metric": {
        "accuracy": "metrics.classes:Accuracy",
        "f1": "metrics.classes:F1",
        "macro_f1": "metrics.classes:MacroF1",
        "auroc": "metrics.classes:Auroc",
        "vqa_accuracy": "metrics.answers:VqaAccuracy",
        "recall_at_k": "metrics.retrieval:RecallAtK",
        "token_accuracy": "metrics.tokens:TokenAccuracy",
        "mlm_accuracy": "metrics.tokens:TokenAccuracy",
        "perplexity": "metrics.tokens:Perplexity",
        "reward_accuracy": "metrics.rewards:RewardAccuracy",
        "reward_margin": "metrics.rewards:RewardMargin",
        "exact_match": "metrics.texts:ExactMatch",
        "anls": "metrics.texts:Anls",
        "bleu4": "metrics.texts:Bleu4",
        "rouge_l": "metrics.texts:RougeL",
        "cider": "metrics.texts:Cider",
        "tool_call_accuracy": "metrics.generated:ToolCallAccuracy",
        "stopped": "metrics.generated:Stopped",
        "mae": "metrics.quantities:MeanAbsoluteError",
        "rmse": "metrics.quantities:RootMeanSquaredError",
        "r2": "metrics.quantities:R2",
        "spearman": "metrics.quantities:Spearman",
        "precision": "metrics.classes:Precision",
        "recall": "metrics.classes:Recall",
        "calibration_error": "metrics.classes:CalibrationError",
    },
    "loss": {
        "softmax": "tasks.losses:SoftmaxLoss",
        "bce": "tasks.losses:SigmoidLoss",
        "sigmoid": "tasks.losses:SigmoidLoss",
        "focal": "tasks.losses:FocalLoss",
        "sigmoid_focal": "tasks.losses:SigmoidFocalLoss",
    },
    "callback": {
        "tensorboard": "training.trackers:TensorBoard",
        "mlflow": "training.trackers:Mlflow",
        "wandb": "training.trackers:WeightsAndBiases",
    },
}
_registered: dict[str, dict[str, type]] = {kind: {} for kind in _BUILT_IN}


def register(name: str) -> Callable[[T], T]:
    """Makes a component available to configs as `type: name`.

    It takes the place of a built-in of that name, so that a plugin keeps working when a release adds one.
    """

    def add(component: T) -> T:
        kind = getattr(component, "kind", None)
        if kind not in _BUILT_IN:
            raise ConfigError(
                "plugin-kind",
                f"{component.__name__} cannot be registered, because it is not a sennit component.",
                "derive it from sennit.Source, Field, Encoder, Backbone, Task, Loss, Metric or Callback.",
            )
        if name in _BUILT_IN[kind]:
            message = f'{component.__name__} is used as the {kind} "{name}", in place of the built-in one.'
            note("plugin-name", message, "register it under another name to have both.")
        _name_misspelt_members(component)
        _registered[kind][name] = component
        return component

    return add


_COUNTERPARTS = {"judge": "evaluation_rows", "metrics": "default_metrics"}
"""What a built-in task has in place of these methods of `sennit.Task`."""


def _name_misspelt_members(component: type) -> None:
    """Warns of a method or attribute that is nearly one of its base's, since sennit would never look at it."""
    known: set[str] = set()
    defined: set[str] = set()
    for base in component.__mro__:
        package = base.__module__.partition(".")[0]
        if package not in ("torch", "builtins"):
            (known if package == "sennit" else defined).update(name for name in vars(base) if name[0] != "_")
    for name in sorted(vars(component).keys() & defined - known):
        is_event = name.startswith("on_") and "on_step" in known
        similar = difflib.get_close_matches(name, sorted(known - defined), 1, 0.3 if is_event else 0.78)
        for meant in [_COUNTERPARTS[name]] if _COUNTERPARTS.get(name) in known else similar:
            message = f"{component.__name__} has `{name}`, which sennit does not use."
            warn("plugin-member", message, f"did you mean `{meant}`? If it is your own, start its name with _.")


def names(kind: str) -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN[kind], *_registered[kind]]))


def built_in(kind: str) -> list[str]:
    return list(_BUILT_IN[kind])


def is_plugin(kind: str, name: str) -> bool:
    return name in _registered[kind]


def lookup(kind: str, name: str) -> Any:
    """Returns the class for one of `names(kind)`."""
    if name in _registered[kind]:
        return _registered[kind][name]
    module, attribute = _BUILT_IN[kind][name].split(":")
    return getattr(importlib.import_module(f"sennit.{module}"), attribute)
