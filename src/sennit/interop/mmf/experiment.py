"""Puts the parts of an MMF config together as a sennit config."""

import os
import re
from pathlib import Path

from sennit.errors import SennitError, listing, note, warn
from sennit.interop.mmf.config import MmfConfig
from sennit.interop.mmf.datasets import DatasetPlan, plan_dataset
from sennit.interop.mmf.defaults import BERT_BASE, Node
from sennit.interop.mmf.models import ModelPlan, plan_model
from sennit.interop.mmf.training import plan_training
from sennit.models.pretrained.hub import read_json

_RESNET_STRIDE = 32


def translate(config: MmfConfig, text_model: str | None, features: Path | None, answers: Path | None) -> Node:
    """Returns a config that trains the same experiment."""
    model = plan_model(config)
    datasets = {name: plan_dataset(config, name, model) for name in config.datasets}
    name = text_model or hub_name_or_folder(config, model.text_model)
    named = _named_bert(config, name)
    model.fit_to(config, BERT_BASE | (named or {}) | model.bert)
    text: Node = {"name": name} | ({"frozen": True} if model.is_text_frozen else {})
    if Path(name).is_dir() and not any(file.suffix in (".bin", ".safetensors") for file in Path(name).iterdir()):
        warn("weights-missing", f"{name} holds no weights, so the BERT starts from random ones.", "add them.")
        text["pretrained"] = False
    settings = model.settings | _training_settings(config, model, named)
    settings["encoders"] = encoders(model, next(iter(datasets.values())), text if len(text) > 1 else name)
    sets = {}
    for key, dataset in datasets.items():
        _name_tokenizer(config, dataset, model, name, is_stated=bool(text_model))
        if "answers" in dataset.fields and (file := answers or dataset.answers_file):
            dataset.fields["answers"]["file"] = _under(dataset.root, file)
        elif dataset.fields.get("label", {}).get("multi"):
            del dataset.fields["label"]["names"]
        task = dataset.task if len(dataset.task) > 1 else dataset.task["type"]
        sets[key] = {"task": task, "data": data_section(dataset, features)}
    tasks = _several(config, sets) if len(sets) > 1 else next(iter(sets.values()))
    return tasks | {"model": settings} | plan_training(config)


def hub_name_or_folder(config: MmfConfig, name: str) -> str:
    if (folder := config.located(name)).is_dir():
        return str(folder)
    return f"google-bert/{name}" if re.fullmatch(r"bert-(base|large)-[\w-]+", name) else name


def _named_bert(config: MmfConfig, name: str) -> Node | None:
    try:
        return read_json(name, "config.json")
    except SennitError as error:
        fix = "name it with --text-model, or correct model.encoders.text."
        warn("model-missing", error.findings[0].message, fix, config.place)
        return None


def _training_settings(config: MmfConfig, model: ModelPlan, named: Node | None) -> Node:
    """sennit takes the named BERT as it is, so sizes that MMF's config changes are left behind."""
    dropouts = {key: value for key, value in model.bert.items() if "dropout" in key}
    changed = [key for key, value in model.bert.items() if named and named.get(key, value) != value]
    settings: Node = {}
    if dropouts.keys() & changed and len(set(dropouts.values())) == 1:
        settings["dropout"] = next(iter(dropouts.values()))
        changed = [key for key in changed if key not in dropouts]
    if changed:
        message = f"MMF's config changes the BERT's {listing(changed)}, and sennit takes the named BERT as it is."
        warn("mmf-left-behind", message, "name a BERT of those sizes with --text-model.", config.place)
    if model.image_encoder and not model.image_encoder.get("frozen"):
        settings["train_batch_norm"] = True
    return settings


def encoders(model: ModelPlan, dataset: DatasetPlan, text: Node | str) -> Node:
    if not model.image_encoder:
        return {"text": text}
    size = dataset.fields["image"]["size"]
    whole_map = [-(-side // _RESNET_STRIDE) for side in (size if isinstance(size, list) else [size, size])]
    return {"image": model.image_encoder | {"grid": list(model.image_encoder["grid"] or whole_map)}, "text": text}


def _name_tokenizer(config: MmfConfig, dataset: DatasetPlan, model: ModelPlan, name: str, is_stated: bool) -> None:
    if dataset.tokenizer not in (None, model.text_model) and not is_stated:
        name = dataset.fields["text"]["tokenizer"] = hub_name_or_folder(config, str(dataset.tokenizer))
    own = {"do_lower_case": "-cased" not in name, "strip_accents": None} | (
        read_json(name, "tokenizer_config.json") or {}
    )
    if changed := [key for key, value in dataset.tokenizer_options.items() if own[key] != value]:
        message = f"MMF's config changes the tokenizer's {listing(changed)}, and sennit takes it as it is."
        warn("mmf-left-behind", message, "name a tokenizer that does the same in the text field.", config.place)


def data_section(dataset: DatasetPlan, features: Path | None) -> Node:
    """The field names the first store of features, and a source names its own only where that is another."""
    fields, sources = dataset.fields, dataset.sources
    stores = [
        source["fields"]["regions"]["file"] for split in sources.values() for source in split if _has_store(source)
    ]
    if "regions" in fields and (features or stores):
        fields["regions"]["file"] = _under(dataset.root, features) if features else stores[0]
    data: Node = {"root": str(dataset.root)}
    for split, listed in sources.items():
        entries = [_entry(source, dataset.root, None if features else stores) for source in listed]
        if entries:
            data[split] = entries if len(entries) > 1 else entries[0]
    return data | {"fields": {name: _without_own_name(name, field) for name, field in fields.items()}}


def _has_store(source: Node) -> bool:
    return "regions" in source.get("fields", {})


def _entry(source: Node, root: Path, stores: list[str] | None) -> Node | str:
    if not _has_store(source):
        return source if len(source) > 1 else source["path"]
    store = source["fields"]["regions"]["file"]
    if not stores or store == stores[0]:
        return source["path"]
    return {"path": source["path"], "fields": {"regions": {"file": os.path.normpath(root / store)}}}


def _without_own_name(name: str, field: Node) -> Node:
    return {key: value for key, value in field.items() if (key, value) != ("column", name)}


def _under(root: Path, path: Path) -> str:
    path = path.absolute()
    return path.relative_to(root).as_posix() if path.is_relative_to(root) else str(path)


def _several(config: MmfConfig, sets: dict[str, Node]) -> Node:
    kind = config.one_of("multitasking.type", ["size_proportional", "ratios", "random", "round_robin"])
    if config.get("training.dataset_size_proportional_sampling") is False and kind == "size_proportional":
        kind = "random"
    for name, node in sets.items() if kind == "ratios" else ():
        node["ratio"] = config.number(f"multitasking.params.sampling_ratios.{name}")
    note("mmf-assumed", "each set gets a head of its own, and a step mixes the sets. In MMF they shared one head.")
    return {"sets": sets, "mix": "size" if kind == "size_proportional" else "ratio"}
