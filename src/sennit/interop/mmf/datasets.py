"""Turns one of MMF's data sets into a task, fields and splits."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sennit.config.settings import as_list
from sennit.errors import ConfigError, note, quote, warn
from sennit.experiment.schema import SPLITS
from sennit.interop.mmf.config import MmfConfig
from sennit.interop.mmf.defaults import Node
from sennit.interop.mmf.models import ModelPlan


class _Columns(NamedTuple):
    """Says what MMF's reader for a data set takes from a row of its annotations."""

    picture: str | list[str]
    text: str
    target: str = "label"
    labels: tuple[str, ...] = ()


_MEMES, _QUESTIONS = _Columns("img", "text"), _Columns("regions", "text", "answers")
_CAPTIONS = _Columns("regions", "captions")
_COLUMNS = {
    "hateful_memes": _MEMES,
    "vqa2": _QUESTIONS,
    "masked_vqa2": _QUESTIONS,
    "masked_coco": _CAPTIONS,
    "masked_conceptual_captions": _CAPTIONS,
    "nlvr2": _Columns(["image0", "image1"], "sentence", labels=("False", "True")),
    "visual_entailment": _Columns("Flikr30kID", "sentence2", "gold_label", ("entailment", "neutral", "contradiction")),
    "mmimdb": _Columns("feature_path", "plot", "genres"),
}


@dataclass
class DatasetPlan:
    task: Node
    fields: dict[str, Node]
    root: Path
    sources: dict[str, list[Node]]
    """By split. Each has its `path`, and under `fields` where its pictures are. All paths start at `root`."""
    tokenizer: str | None
    tokenizer_options: Node
    answers_file: Path | None


def plan_dataset(config: MmfConfig, name: str, model: ModelPlan) -> DatasetPlan:
    at = f"dataset_config.{name}"
    root, answers = config.located(str(config.get(f"{at}.data_dir"))), _answers_file(config, at)
    columns = _COLUMNS.get(name) or _assumed_columns(config, name, model, bool(answers))
    if (model.head == "nlvr2") != isinstance(columns.picture, list):
        raise config.unsupported(f"the head {model.head}", f"is used on {name}", "use the nlvr2 head with nlvr2 alone.")
    text, tokenizer, options = _text(config, at, model, columns)
    picture = "regions" if model.regions else "image"
    fields = {picture: {"column": columns.picture} | _picture(config, at, model), "text": text}
    task, target = _task(config, at, model, columns, bool(answers))
    sources = {split: _sources(config, at, split, model, columns) for split in SPLITS}
    return DatasetPlan(task, fields | target, root, sources, tokenizer, options, root / answers if answers else None)


def _assumed_columns(config: MmfConfig, name: str, model: ModelPlan, has_answers: bool) -> _Columns:
    is_pretraining = model.head == "pretraining"
    like = "nlvr2" if model.head == "nlvr2" else "masked_coco" if is_pretraining else "vqa2" if has_answers else ""
    like = like or "hateful_memes"
    message = f"sennit does not know MMF's data set {quote(name)}, and reads its rows as those of {like}."
    warn("mmf-assumed", message, "if its columns have other names, set each field's `column`.", config.place)
    return _COLUMNS[like]


def _answers_file(config: MmfConfig, at: str) -> str | None:
    return config.get(f"{at}.processors.answer_processor.params.vocab_file")


def _text(config: MmfConfig, at: str, model: ModelPlan, columns: _Columns) -> tuple[Node, str | None, Node]:
    """Returns the text field, the name of its tokenizer, and what MMF passes to that."""
    masks = model.head == "pretraining" and config.peek(f"{at}.processors.masked_token_processor")
    processor = f"{at}.processors.{'masked_token_processor' if masks else 'text_processor'}"
    config.one_of(f"{processor}.type", ["bert_tokenizer", "masked_token"])
    params = f"{processor}.params"
    text = {"column": columns.text, "max_length": config.number(f"{params}.max_seq_length", 128), "allow_empty": True}
    if model.head == "pretraining":
        rate = config.number(f"{params}.mask_probability", 0.15) or 0.15
        text = {"type": "masked_text"} | text | {"mask_rate": rate, "mismatch_rate": 0}
    config.settle(f"{params}.mask_probability", 0)
    tokenizer = config.get(f"{params}.tokenizer_config.type")
    keys = {key: f"{params}.tokenizer_config.params.{key}" for key in ("do_lower_case", "strip_accents")}
    options = {name: value for name, key in keys.items() if (value := config.get(key)) is not None}
    return text, tokenizer and str(tokenizer), options


def _picture(config: MmfConfig, at: str, model: ModelPlan) -> Node:
    for key in ("use_features", "use_images"):  # The model decides what is read.
        config.get(f"{at}.{key}")
    if not model.regions:
        return _transforms(config, f"{at}.processors.image_processor")
    boxes = f"{at}.processors.transformer_bbox_processor"
    config.one_of(f"{boxes}.type", ["transformer_bbox"])
    for key, column in (("bbox_key", "bbox"), ("image_width_key", "image_width"), ("image_height_key", "image_height")):
        config.one_of(f"{boxes}.params.{key}", [column])
    return model.regions | {"max_regions": config.number(f"{at}.max_features"), "use_num_boxes": False}


def _transforms(config: MmfConfig, at: str) -> Node:
    config.one_of(f"{at}.type", ["torchvision_transforms"])
    key, order = f"{at}.params.transforms", ["Resize", "CenterCrop", "ToTensor", "Normalize"]
    steps: dict[str, Any] = {}
    for step in as_list(config.get(key)):
        kind, params = (step.get("type"), step.get("params") or {}) if isinstance(step, dict) else (step, {})
        params = {"size": params[0]} if isinstance(params, list) and len(params) == 1 else params
        if kind == "GrayScaleTo3Channels":
            continue
        if kind not in order or not isinstance(params, dict) or params.keys() - {"size", "mean", "std"}:
            fix = f"add {key}=[...] to the command, with Resize, CenterCrop, ToTensor and Normalize alone."
            raise config.unsupported(key, f"has the step {quote(step, 200)}", fix)
        order, steps[kind] = order[order.index(kind) + 1 :], params
    resize, crop = (_size(steps.get(kind, {}).get("size")) for kind in ("Resize", "CenterCrop"))
    if resize is None or (crop is None and isinstance(resize, int)):
        raise config.unsupported(key, "does not resize images to one shape", "give it a Resize and a CenterCrop.")
    return {"resize": resize, "size": crop or resize} | {"mean": 0, "std": 1} | steps.get("Normalize", {})


def _size(size: Any) -> Any:
    return size[0] if isinstance(size, list) and len(size) == 1 else size


def _task(
    config: MmfConfig, at: str, model: ModelPlan, columns: _Columns, has_answers: bool
) -> tuple[Node, dict[str, Node]]:
    """Returns the task, and its target field by name."""
    if model.head == "pretraining":
        key = f"{at}.processors.masked_region_processor.params.mask_probability"
        rate = config.number(key, 0.15) if config.model == "vilbert" else 0
        config.settle(f"{at}.use_image_feature_masks", bool(rate))
        return {"type": "pretrain", "region_rate": rate}, {}
    section = f"model_config.{config.model}"
    count = config.number(f"{section}.num_labels", 2)
    stated = as_list(config.peek(f"{section}.losses"))
    losses = [loss.get("type") if isinstance(loss, dict) and not loss.get("params") else loss for loss in stated]
    if losses in (["cross_entropy"], ["logit_bce"]):
        config.get(f"{section}.losses")
    is_sigmoid = "bce" in str(losses)
    processor = f"{at}.processors.answer_processor"
    if config.get(f"{processor}.type") == "multi_hot_answer_from_vocab" or (is_sigmoid and columns.target != "answers"):
        return {"type": "classify"}, {"label": {"column": columns.target, "multi": True, "names": list(range(count))}}
    if has_answers or columns.target == "answers":
        config.one_of(f"{processor}.type", ["vqa_answer"])
        config.one_of(f"{processor}.params.num_answers", [10])
        config.settle(f"{processor}.params.preprocessor.type", "simple_word")
        return {"type": "vqa", "loss": "bce" if is_sigmoid else "softmax"}, {"answers": {"targets": "mmf"}}
    names = list(columns.labels) if len(columns.labels) == count else list(range(count))
    return {"type": "classify"}, {"label": {"column": columns.target, "names": names}}


def _sources(config: MmfConfig, at: str, split: str, model: ModelPlan, columns: _Columns) -> list[Node]:
    """The nth file of annotations goes with the nth store of features, or the nth folder of images."""
    annotations = as_list(config.get(f"{at}.annotations.{split}"))
    features, images = (as_list(config.get(f"{at}.{kind}.{split}")) for kind in ("features", "images"))
    stores = features if model.regions else images
    if stores and len(stores) < len(annotations):
        message = f"{at}.annotations.{split} has {len(annotations)} files, and only {len(stores)} have pictures."
        raise ConfigError("config-value", message, "give each its features or images.", config.place)
    sources = []
    for number, path in enumerate(map(str, annotations)):
        store, *others = str(stores[number]).split(",") if stores else [""]
        if others:
            note("mmf-left-behind", f"{config.model} reads only the first of the features {stores[number]}.")
        if model.regions and store:
            sources.append({"path": path, "fields": {"regions": {"file": store}}})
        elif store and os.path.normpath(store) != os.path.normpath(Path(path).parent):
            folder = (config.located(str(config.get(f"{at}.data_dir"))) / store).as_posix()
            sources.append({"path": path, "fields": {"image": {"path": f"{folder}/{{{columns.picture}}}"}}})
        else:
            sources.append({"path": path})
    return sources
