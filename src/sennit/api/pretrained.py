"""A transformers checkpoint as it was published, in the place of a model that sennit trained."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image

from sennit import registry
from sennit.config.settings import component
from sennit.config.validation import validated
from sennit.data.columns import as_text
from sennit.data.fields import queries
from sennit.data.loading.samples import Samples
from sennit.data.sources.objects import ObjectSource
from sennit.errors import Place, SennitError, closest, listing, quote, silenced
from sennit.experiment.saved import SavedModel
from sennit.experiment.sharing import heads_and_builder
from sennit.experiment.weight_files import ABOUT
from sennit.files import display, is_run_folder
from sennit.models import Blueprint, Network
from sennit.models.backbones.hf import Hf
from sennit.models.pretrained.hub import read_json
from sennit.models.pretrained.loading import Pretrained
from sennit.models.pretrained.preprocessing import expected_by
from sennit.tasks import Task
from sennit.training.devices import Compute

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_HUB_PREFIX = "hf:"
_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*", re.ASCII)
_RUNS = "runs"
"""Where runs go by default. A name under it is a folder, even when it is typed in the wrong working folder."""
_DESCRIPTIONS = ("*config.json", "*token*.json", "vocab.*", "merges.txt", "*.model", "chat_template.*")
_WEIGHTS = ("*.safetensors", "*.bin", "*.index.json")
_TRAIN_IT = "give a classifier, a chat model, a CLIP or a SigLIP, or train this one as model.name of a config."


def pretrained_name(path: str | os.PathLike[str]) -> str | None:
    """Returns the hub name or the transformers folder that is meant, or None for a folder of sennit's own."""
    name, folder = os.fspath(path), Path(path)
    if folder.exists():
        is_own = is_run_folder(folder) or any((place / ABOUT).is_file() for place in (folder, folder / "model"))
        return str(folder.absolute()) if not is_own and (folder / "config.json").is_file() else None
    if name.startswith(_HUB_PREFIX):
        return _on_hub(folder.as_posix().removeprefix(_HUB_PREFIX))
    parts = _HUB_NAME.fullmatch(folder.as_posix())
    if parts and not name.startswith(".") and parts[1] != _RUNS and not folder.parent.exists():
        return _on_hub(parts[0])
    fix = f"give a run folder, or a hub name as owner/name. `{_HUB_PREFIX}` before a name always asks the hub."
    if near := closest(folder.name, [sibling.name for sibling in folder.parent.glob("*/")]):
        fix = f"did you mean {quote(display(folder.with_name(near)))}?"
    raise SennitError("run-missing", "does not exist, and so holds no trained model.", fix, Place(display(name)))


def _on_hub(name: str) -> str:
    try:
        read_json(name, "config.json")
    except SennitError as error:
        cause = error.findings[0].message.partition("cannot be loaded: ")[2]
        message = f"is no folder here, and the hub gives no model of that name: {cause}"
        fix = "correct the name of the run folder or the model, or check your connection and access."
        raise SennitError("run-missing", message, fix, Place(name)) from error
    return name


class PretrainedModel(SavedModel):
    """Reads the task, the labels and the preprocessing from the checkpoint's own files. None of its code is run."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, _folder_of(name)
        self.sets, self.set_name = [], ""
        self.about = _described(name, Pretrained().config(name, "model")) | {"precision": "fp32"}
        self.model_settings = validated(lambda node: component("model", node), self.about["model"], ("model",))

    def model(self, task: Task, packed: bool, compute: Compute) -> Network:
        pretrained, inputs = Pretrained(), {}
        for name, field in task.fields.items():
            if reader := queries.for_prediction(field):
                with silenced():
                    example = ObjectSource([{"example": _example(field.modality)}])
                    samples = Samples([example], {name: reader.variant(column="example")}, training=False)
                    inputs[name] = queries.model_input(field, samples.example.items[0][name])
        heads, network_of = heads_and_builder(task, inputs)
        blueprint = Blueprint(inputs, heads, pretrained, packed, compute.dtype)
        with torch.random.fork_rng([]), silenced():  # What is said while a model is built is about training it.
            model = network_of(registry.lookup("model", self.model_settings.type).build(self.model_settings, blueprint))
        if lacking := [key for key in pretrained.lacking.get(self.name, ()) if not key.endswith("num_batches_tracked")]:
            message = f"lacks {listing(lacking, 3)}, so its answers would be random."
            raise SennitError("weights-missing", message, _TRAIN_IT, Place(display(self.name)))
        model.finish_building()
        return model.eval()


def _folder_of(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import try_to_load_from_cache

    return Path(str(try_to_load_from_cache(name, "config.json"))).parent


def checkpoint_files(folder: Path, with_weights: bool = True) -> set[Path]:
    patterns = _DESCRIPTIONS + _WEIGHTS * with_weights
    return {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}


def _example(modality: str) -> object:
    return Image.new("RGB", (224, 224)) if modality == "image" else "a"


def _described(name: str, config: "PreTrainedConfig") -> dict[str, Any]:
    """Returns the task, the fields and the model, as a model folder states them."""
    from transformers.models.auto import modeling_auto as auto

    classes, model = set(config.architectures or ()), {"type": "hf", "name": name}

    def is_among(*tables: Mapping[str, Any]) -> bool:
        return any(table.get(config.model_type) in classes for table in tables)

    if config.model_type in ("clip", "siglip") and not any("For" in name for name in classes):
        task = {"type": "contrastive", "loss": "sigmoid" if config.model_type == "siglip" else "softmax"}
        fields = {"image": _image(name), "text": _text(name)}
        return {"task": task, "fields": fields, "model": model | {"type": "dual_encoder"}}
    reads_text = any(name.endswith("ForSequenceClassification") for name in classes)
    is_timm_classifier = config.model_type == "timm_wrapper" and config.num_labels > 0
    if reads_text or is_timm_classifier or any("ForImageClassification" in name for name in classes):
        fields = {"text": _text(name)} if reads_text else {"image": _image(name)}
        return {"task": {"type": "classify"}, "fields": fields | {"label": _label(name, config)}, "model": model}
    if is_among(
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ):
        settings = Hf.Settings(name=name)
        chat = {"type": Hf.field_type(settings, "chat"), "literal": False} | Hf.field_defaults(settings, "chat", "text")
        stated = read_json(name, "generation_config.json") or {}
        generation = {key: stated[key] for key in ("repetition_penalty", "num_beams") if stated.get(key)}
        return {"task": {"type": "sft", **generation}, "fields": {"chat": chat}, "model": model}
    kind = listing(sorted(classes)) if classes else quote(config.model_type)
    message = f"is a {kind}, which has no head that sennit can predict with."
    raise SennitError("model-unfit", message, _TRAIN_IT, Place(display(name)))


def _text(name: str) -> dict[str, Any]:
    """Training cuts texts short to save time. Here they are as long as the tokenizer and the model take."""
    settings = expected_by(name, "text")
    longest = (read_json(name, "tokenizer_config.json") or {}).get("model_max_length") or 0
    positions = (read_json(name, "config.json") or {}).get("max_position_embeddings") or 0
    if settings["max_length"] < longest <= positions:
        settings["max_length"] = int(longest)
    return {"type": "text", **settings}


def _image(name: str) -> dict[str, Any]:
    """The checkpoint's own processor does the work, since another resampling filter would give other answers."""
    has_processor = read_json(name, "preprocessor_config.json") or read_json(name, "processor_config.json")
    if has_processor or "pretrained_cfg" in (read_json(name, "config.json") or {}):
        return {"type": "image", "processor": name}
    return {"type": "image", **expected_by(name, "image")}


def _label(name: str, config: "PreTrainedConfig") -> dict[str, Any]:
    """As in transformers' pipelines, a single output goes through a sigmoid."""
    if config.problem_type == "regression":
        message = "predicts a quantity, and only the heads of classifiers are read."
        raise SennitError("model-unfit", message, _TRAIN_IT, Place(display(name)))
    labels = [as_text(config.id2label[number]) for number in range(config.num_labels)]
    counts = Counter(labels)  # ImageNet has two classes that are called "crane".
    names = [label if counts[label] == 1 else f"{label} ({number})" for number, label in enumerate(labels)]
    is_multi_label = config.problem_type == "multi_label_classification" or len(names) == 1
    return {"type": "label", "names": names, "multi": is_multi_label}
