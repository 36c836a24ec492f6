"""Pretraining on pictures with captions: masked words, masked regions, and whether the two belong together."""

from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
import torch
import torch.nn.functional as F

from sennit.batch import IGNORE, Batch, Input, to_device
from sennit.data.fields.base import Field
from sennit.data.fields.regions.field import RegionsField
from sennit.data.fields.text.masked_text import MATCHES, PICTURES, MaskedTextField
from sennit.errors import ConfigError, warn
from sennit.metrics.base import Measurement, Metric, Rows
from sennit.metrics.classes import Accuracy
from sennit.metrics.regions import RegionSimilarity
from sennit.metrics.rows import EvaluationRow
from sennit.metrics.tokens import Perplexity, TokenAccuracy
from sennit.models import Network
from sennit.models.heads import HeadSpec, Logits, TokenLogits
from sennit.models.heads.regions import MaskedRegions, RegionOutputs
from sennit.models.states import StateSizes
from sennit.tasks.base import Outputs, Task
from sennit.tasks.ranked import checked_top_k
from sennit.tasks.token_loss import guesses_for_masks, label_masks, report_targets, token_loss, token_rows

_VERDICTS = ("matches", "differs")
Weight = Annotated[float, pydantic.Field(ge=0)]


class _IdleLogits(Logits):
    """Matching keeps its head when it is off, so that a model that has learned it can be scored without it."""

    reads_vectors = False

    def build(self, name: str, sizes: StateSizes, inputs: Mapping[str, Input]) -> torch.nn.Module:
        return super().build(name, sizes, inputs).requires_grad_(False)


class Pretrain(Task):
    """Words and regions are learned from the samples whose caption is their picture's own."""

    class Settings(Task.Settings):
        words_weight: Weight = 1.0
        """Of the loss on masked words. The text field's `mask: none` leaves it out."""
        regions_weight: Weight = 1.0
        """Of the loss on masked regions."""
        matching_weight: Weight = 1.0
        """Of the loss on whether a caption fits. The text field's `mismatch_rate: 0` leaves it out."""
        region_rate: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.15
        """The share of a picture's regions that is masked. 0 leaves that loss out."""

    settings: Settings
    default_fields = {"image": {"type": "image"}, "text": {"type": "masked_text"}}
    field_types = {"text": "masked_text"}

    def __init__(self, settings: Settings, fields: Mapping[str, Field]) -> None:
        super().__init__(settings, fields)
        (self.text,) = self.fields_of(MaskedTextField, "text: {column: caption}").values()
        pictures = [field for field in fields.values() if field.modality in PICTURES]
        if len(pictures) != 1:
            message = f"the task pretrain needs one field of pictures, and has {len(pictures)}."
            raise ConfigError("task-fields", message, "give data.fields an `image` or `regions`. For text, use `mlm`.")
        (self.picture,) = pictures
        report_targets(settings.type, fields)
        self.classes = self.picture.class_count if isinstance(self.picture, RegionsField) else None
        self.regions = MaskedRegions(self.picture.name, settings.region_rate, self._matching_key, self.classes)
        self.weights = self._weights()
        heads: dict[str, HeadSpec] = {
            "words": TokenLogits(self.text.name, self.text.key("labels"), scored=True),
            "matching": (Logits if "matching" in self.weights else _IdleLogits)(2, _VERDICTS),
        }
        self.heads = heads | ({"regions": self.regions} if "regions" in self.weights else {})
        self.scores_matches = "matching" in self.weights
        self.main_metric = "matching_accuracy" if "matching" in self.weights else "mlm_accuracy"

    def _weights(self) -> dict[str, float]:
        """Gives the weight of each loss that is on."""
        text, key = self.text.settings, f"data.fields.{self.text.name}"
        switches = {
            "words": (text.mask != "none", f"{key}.mask=none"),
            "regions": (self.settings.region_rate > 0, "task.region_rate=0"),
            "matching": (text.mismatch_rate > 0, f"{key}.mismatch_rate=0"),
        }
        weights = {}
        for term, (is_on, switch) in switches.items():
            weight = getattr(self.settings, f"{term}_weight")
            if is_on and not weight:
                message = f"task.{term}_weight is 0, and the samples would still be changed for that loss."
                raise ConfigError("config-value", message, f"to leave it out, set {switch} instead.")
            if is_on:
                weights[term] = weight
            elif weight not in (0, 1) and text.has_learned_matching is None:  # A trained model's did act.
                warn("setting-unused", f"task.{term}_weight has no effect with {switch}.", "remove it.")
        if not weights:
            raise ConfigError("nothing-to-train", "all three losses of `pretrain` are off.", "switch one on.")
        return weights

    @property
    def _matching_key(self) -> str:
        return self.text.key("matching_label")

    def _region_counts(self, batch: Batch) -> torch.Tensor:
        """Says how much each row's mean loss over its masked regions counts. On a grid, all have equally many."""
        counts = (batch.host(self._matching_key) == MATCHES).float()
        if (key := f"{self.picture.name}_masked") in batch:
            return counts * batch.host(key).sum(1)
        if isinstance(self.picture, RegionsField):
            regions = batch.host(self.picture.key("region_mask")).sum(1).tolist()
            return counts * torch.tensor(list(map(self.regions.count, regions)))
        return counts

    def counts(self, batch: Batch) -> dict[str, float]:
        counts = {
            "words": float((batch.host(self.text.key("labels")) != IGNORE).sum()),
            "regions": float(self._region_counts(batch).sum()),
            "matching": len(batch.samples),
        }
        return {term: counts[term] for term in self.weights}

    def losses(self, output: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        sums = {}
        if "words" in self.weights:
            sums["words"] = token_loss(output["words"], batch.host(self.text.key("labels")))
        if "regions" in self.weights:
            sums["regions"] = self._region_loss(output["regions"], batch)
        if "matching" in self.weights:
            sums["matching"] = F.cross_entropy(output["matching"].float(), batch[self._matching_key], reduction="sum")
        return sums

    def _region_targets(self, output: RegionOutputs, batch: Batch) -> torch.Tensor:
        if not self.classes:
            return output["features"]
        classes = batch[self.picture.key("region_classes")].flatten(0, 1)
        return classes[to_device(output["is_masked"].flatten().nonzero()[:, 0], classes.device)]

    def _region_loss(self, output: RegionOutputs, batch: Batch) -> torch.Tensor:
        predicted, targets = output["predicted"].float(), self._region_targets(output, batch)
        if self.classes:
            losses = F.kl_div(predicted.log_softmax(1), targets, reduction="none").sum(1)
        else:
            losses = F.mse_loss(predicted, targets, reduction="none").mean(1)
        masked = output["is_masked"].sum(1)
        shares = (self._region_counts(batch) / masked.clamp(min=1)).repeat_interleave(masked)
        return (losses * to_device(shares, losses.device)).sum()

    def evaluation_rows(self, output: Outputs, batch: Batch) -> list[EvaluationRow]:
        """A row's `score` is that of matching, or without matching the share of its masked words that are right."""
        rows = token_rows(output["words"], batch.host(self.text.key("labels")))
        targets = batch.host(self._matching_key).tolist()
        for row, probabilities, target in zip(rows, output["matching"].softmax(1).tolist(), targets, strict=True):
            if "matching" not in self.weights:
                row.score = (row.hits or 0) / (row.tokens or 1)
                continue
            row.target, row.prediction, row.confidence = target, int(probabilities[1] > 0.5), max(probabilities)
            row.expected, row.predicted = _VERDICTS[target], _VERDICTS[row.prediction]
            row.score = float(row.prediction == target)
        if "regions" in self.weights:
            for row, target, part in zip(rows, targets, self._region_rows(output["regions"], batch), strict=True):
                row.parts = {"regions": part if target == MATCHES else EvaluationRow(tokens=0, hits=0)}
        return rows

    def chance_scores(self, rows: Rows) -> dict[str, float]:
        if "matching" in self.weights:
            matches = sum(row.target == MATCHES for row in rows) / len(rows)
            return {"matching_accuracy": max(matches, 1 - matches)}
        return {"mlm_accuracy": 1 / self.text.tokenizer.vocab_size}

    def _region_rows(self, output: RegionOutputs, batch: Batch) -> list[EvaluationRow]:
        predicted, targets = output["predicted"].float(), self._region_targets(output, batch)
        counts = output["is_masked"].sum(1).tolist()
        if self.classes:
            hits = (predicted.argmax(1) == targets.argmax(1)).cpu().split(counts)
            return [EvaluationRow(tokens=len(row), hits=int(row.sum())) for row in hits]
        similarities = F.cosine_similarity(predicted, targets).cpu().split(counts)
        return [EvaluationRow(tokens=len(row), score=float(row.mean())) for row in similarities]

    def measurements(self, rows: Rows, losses: Mapping[str, float]) -> dict[str, Measurement]:
        metrics: dict[str, tuple[Metric, Rows]] = {}
        if "matching" in self.weights:
            metrics["matching_accuracy"] = Accuracy(), rows
        if "words" in self.weights:
            metrics |= {"mlm_accuracy": (TokenAccuracy(), rows), "perplexity": (Perplexity(), rows)}
        if "regions" in self.weights:
            name, metric = ("accuracy", TokenAccuracy()) if self.classes else ("similarity", RegionSimilarity())
            metrics[f"region_{name}"] = metric, [row.part("regions") for row in rows]
        measured = {name: Measurement.of(name, metric, of_rows) for name, (metric, of_rows) in metrics.items()}
        return measured | super().measurements(rows, losses)

    @property
    def prediction_keys(self) -> list[str]:
        return ["match", "masks"]

    def predict(self, model: Network, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        """Returns the probability that the text fits the picture, and the likeliest tokens for each mask token."""
        is_mask = label_masks(self.text, batch)
        output = model(batch, as_logits=True)
        guesses = guesses_for_masks(output["words"], is_mask, self.text.tokenizer, checked_top_k(options.get("top_k")))
        results = [{"masks": masks} for masks in guesses]
        if "matching" not in self.weights:
            return results
        matches = output["matching"].cpu().double().softmax(1)[:, MATCHES].tolist()
        return [{"match": match} | result for match, result in zip(matches, results, strict=True)]
