"""Builds sennit's model for an MMF checkpoint, and writes it with a config by which it can be scored and tuned.

DIR/config.yaml              the task, the fields, and those of MMF's splits whose files are here
DIR/model/                   a model folder like any other
DIR/model/imported.json      where it came from, and the weights that have no place
DIR/model/encoders/text/     the BERT's config and tokenizer, for a run that starts from this model
"""

from pathlib import Path

import numpy as np
import torch

from sennit import registry
from sennit.data.fields import queries
from sennit.data.fields.base import Field, Item
from sennit.data.fields.regions.profile import FeatureProfile
from sennit.data.fields.regions.region_files import open_regions
from sennit.data.fields.targets.answers import read_answers
from sennit.errors import Place, SennitError, first_line, listing, quote, warn
from sennit.experiment.imported import RECORD, RECORD_FORMAT, TEXT_ENCODER
from sennit.experiment.saved import all_weights, build_field, save_model
from sennit.experiment.schema import from_tree
from sennit.files import display, write_json
from sennit.interop.mmf import weights
from sennit.interop.mmf.checkpoints import Checkpoint
from sennit.interop.mmf.config import MmfConfig
from sennit.interop.mmf.datasets import DatasetPlan, plan_dataset
from sennit.interop.mmf.defaults import BERT_BASE, Node
from sennit.interop.mmf.experiment import data_section, encoders, hub_name_or_folder
from sennit.interop.mmf.models import ModelPlan, plan_model
from sennit.models import Blueprint, Network
from sennit.models.pretrained.hub import quietly, read_json
from sennit.training.devices import Compute
from sennit.training.engine import Engine

_IMAGES_PROFILED = 25
_NAME_IT = "name the BERT that it was trained with by --text-model: a hub name, or a folder with its vocab.txt."


class ModelImport:
    """Holds what has been decided about a checkpoint. Nothing is written until `write`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: MmfConfig,
        text_model: str | None,
        features: Path | None,
        answers: Path | None,
    ) -> None:
        self.checkpoint, self.config, self.place = checkpoint, config, Place(display(checkpoint.path))
        self.model: ModelPlan = plan_model(config)
        self.dataset: DatasetPlan = plan_dataset(config, config.datasets[0], self.model)
        self.tokenizer = text_model or hub_name_or_folder(config, self.dataset.tokenizer or self.model.text_model)
        self.bert = self._bert(text_model)
        self.model.fit_to(config, self.bert)
        if self.model.head == "pretraining":
            self.model.settings["tie_words"] = weights.are_words_tied(checkpoint.weights)
        self._name_outputs(answers)
        self._stated_features = features
        self.features = self._keep_present_files(features)

    def _bert(self, text_model: str | None) -> Node:
        named: Node = {}
        if self.config.model == "mmbt":  # The others do not read the named BERT's config.
            try:
                named = (
                    read_json(text_model or hub_name_or_folder(self.config, self.model.text_model), "config.json") or {}
                )
            except SennitError as error:
                raise SennitError("model-missing", error.findings[0].message, _NAME_IT, self.place) from error
        kept = {key: named[key] for key in (*BERT_BASE, "model_type", "position_embedding_type") if key in named}
        sizes = weights.bert_sizes(self.checkpoint.weights, self.config.model, self.place)
        bert = {"model_type": "bert"} | BERT_BASE | kept | self.model.bert
        if others := [key for key in sizes if sizes[key] != bert[key] and key != "type_vocab_size"]:
            message = f"has another {listing(others)} than its config says. The weights' own sizes are taken."
            warn("mmf-assumed", message, "check that the config is this model's, since it gives the rest.", self.place)
        bert |= sizes
        if (length := self.dataset.fields["text"]["max_length"]) > bert["max_position_embeddings"]:
            message = f"has {bert['max_position_embeddings']} positions, and its config's max_seq_length is {length}."
            raise SennitError("max-length", message, "lower that key.", self.place)
        if bert["hidden_size"] % bert["num_attention_heads"]:
            message = (
                f"is {bert['hidden_size']} wide, which its config's {bert['num_attention_heads']} heads do not divide."
            )
            raise SennitError("weights-missing", message, "give the config that it was trained with.", self.place)
        return bert

    def _name_outputs(self, answers: Path | None) -> None:
        fields, file = self.dataset.fields, answers or self.dataset.answers_file
        target = fields.get("answers", fields.get("label"))
        if answers and target is None:
            raise SennitError(
                "config-value", "is a pretraining model, which has no answers.", "leave out --answers.", self.place
            )
        if target is None or not (file or "answers" in fields):
            return
        if not file or not file.is_file():
            lack = f", and {display(file)} does not exist" if file else ""
            message = f"does not hold the answers that its outputs stand for{lack}."
            raise SennitError("source-missing", message, "give MMF's answers_vqa.txt with --answers.", self.place)
        count = len(self.checkpoint.weights.get("model.classifier.1.bias", ()))
        names = read_answers(str(file), with_unknown="answers" in fields or file != answers)
        if count and len(names) != count:
            blank = ", of which one is a blank line" if "" in names else ""
            message = f"gives {len(names):,} answers{blank}, and the model has {count:,} outputs."
            raise SennitError(
                "weights-missing", message, "give the file that it was trained with.", Place(display(file))
            )
        target["names"] = names

    def _keep_present_files(self, features: Path | None) -> Path | None:
        """Drops the splits whose files are not on this machine, and returns the features that the model will read."""
        dataset = self.dataset
        if features and "regions" not in dataset.fields:
            raise SennitError(
                "config-value", "takes images, and no region features.", "leave out --features.", self.place
            )

        def store_of(source: Node) -> Path | None:
            file = source.get("fields", {}).get("regions", {}).get("file")
            return dataset.root / file if file else None

        stores = [
            store for listed in dataset.sources.values() for store in map(store_of, listed) if store and store.exists()
        ]
        for split, listed in dataset.sources.items():
            needed = [dataset.root / source["path"] for source in listed]
            needed += [] if features else list(filter(None, map(store_of, listed)))
            if not all(path.exists() for path in needed):
                dataset.sources[split] = []
        found = features or next(iter(stores), None)
        if found and (regions := open_regions(str(found.absolute()), None).first(_IMAGES_PROFILED)):
            width, most = (dataset.fields["regions"][key] for key in ("width", "max_regions"))
            if regions[0].features.shape[-1:] != (width,):
                message = f"holds features of the shape {list(regions[0].features.shape)}, and the model takes {width}."
                raise SennitError(
                    "features-width", message, "give those that it was trained on.", Place(display(found))
                )
            images = [
                image.features.reshape(-1, width)[:most].astype(np.float32) for image in regions if image.features.size
            ]
            dataset.fields["regions"]["profile"] = FeatureProfile.of(images).model_dump(mode="json")
        return found

    def tree(self, folder: Path) -> Node:
        """Returns the config of the imported model, whose text encoder is under `folder`."""
        has_splits = any(self.dataset.sources.values())
        data = data_section(self.dataset, self._stated_features if has_splits else self.features)
        if not has_splits:
            root = Path(data.pop("root"))
            if file := data["fields"].get("regions", {}).get("file"):
                data["fields"]["regions"]["file"] = str(root / file)
        text = {"name": str(folder / TEXT_ENCODER), "pretrained": False}
        parts = encoders(self.model, self.dataset, text)
        if "image" in parts:
            image = {key: value for key, value in parts["image"].items() if key != "frozen"}
            parts["image"] = image | {"name": image["name"].partition(".")[0], "pretrained": False}
        return {"task": self.dataset.task, "data": data, "model": self.model.settings | {"encoders": parts}}

    def write(self, scratch: Path, final: Path) -> weights.Outcome:
        """Writes `model/` into `scratch`, which is to become `final`."""
        encoder = scratch / TEXT_ENCODER
        self._write_text_encoder(encoder)
        settings = from_tree(self.tree(scratch))
        fields = {}
        for name, stated in settings.data.fields.items():
            fields[name] = build_field(name, stated.changed(tokenizer=str(encoder)) if name == "text" else stated)
            queries.fit(fields[name], {}, [], None)
        task = registry.lookup("task", settings.task.type)(settings.task, fields)
        inputs = {
            name: queries.model_input(field, _example(field)) for name, field in fields.items() if not field.is_target
        }
        with torch.random.fork_rng([]):
            backbone = registry.lookup("model", settings.model.type).build(
                settings.model, Blueprint(inputs, task.heads)
            )
            network = Network(backbone)
        outcome = weights.fill(all_weights(network), self.checkpoint.weights, self.config.model, self.place)
        network.settings = from_tree(self.tree(final / "model")).model
        save_model(scratch / "model", Engine(network, Compute(torch.device("cpu"), "fp32")), task, [], 0)
        encoder.parent.rename(scratch / "model" / TEXT_ENCODER.parent)
        unused = outcome.without_effect | ({"unknown": outcome.unknown} if outcome.unknown else {})
        about = {"format": RECORD_FORMAT, "from": "mmf", "file": self.checkpoint.path.name, "unused_weights": unused}
        write_json(scratch / "model" / RECORD, about)
        return outcome

    def _write_text_encoder(self, folder: Path) -> None:
        from transformers import BertTokenizer

        try:
            with quietly():
                tokenizer = BertTokenizer.from_pretrained(self.tokenizer, **self.dataset.tokenizer_options)
        except Exception as error:  # The hub, the network and the files fail in their own ways.
            message = (
                f"needs the tokenizer of {quote(self.tokenizer, 200)}, which cannot be loaded: {first_line(error)}."
            )
            raise SennitError("tokenizer-missing", message, _NAME_IT, self.place) from error
        if len(tokenizer) != self.bert["vocab_size"]:
            message = (
                f"has {self.bert['vocab_size']:,} tokens, and {quote(self.tokenizer, 200)} has {len(tokenizer):,}."
            )
            if not self.bert["vocab_size"] / 2 < len(tokenizer) < self.bert["vocab_size"]:
                raise SennitError("tokenizer-missing", message, _NAME_IT, self.place)
            warn("mmf-assumed", message, f"if that is not its BERT, {_NAME_IT}", self.place)
        tokenizer.save_pretrained(folder)
        write_json(folder / "config.json", self.bert | {"pad_token_id": tokenizer.pad_token_id})


def _example(field: Field) -> Item:
    """Makes an item of the shapes that the field gives, since no data need be at hand."""
    settings = field.settings.model_dump()
    if field.modality == "text":
        return dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), np.zeros(1))
    if field.modality == "image":
        return {"pixel_values": np.zeros((3, *np.broadcast_to(settings["size"], 2)))}
    item = dict.fromkeys(("region_features", "region_boxes", "region_mask"), np.zeros((1, settings["width"])))
    return item | ({"region_image": np.arange(len(field.columns()))} if len(field.columns()) > 1 else {})
