"""Masked language modelling, with next-sentence prediction or without."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from sennit.batch import IGNORE, Batch
from sennit.data.fields.base import Field
from sennit.data.fields.text.sentence_pairs import SentencePairsField
from sennit.metrics.base import Measurement, Rows
from sennit.metrics.classes import Accuracy
from sennit.metrics.rows import EvaluationRow
from sennit.metrics.tokens import Perplexity, TokenAccuracy
from sennit.models import Network
from sennit.models.heads import Logits, TokenLogits
from sennit.tasks.base import Outputs, Task
from sennit.tasks.ranked import checked_top_k
from sennit.tasks.token_loss import guesses_for_masks, label_masks, report_targets, token_loss, token_rows


class Mlm(Task):
    default_fields = {"text": {"type": "sentence_pairs"}}
    default_metrics = {"mlm_accuracy": TokenAccuracy(), "perplexity": Perplexity()}

    def __init__(self, settings: Task.Settings, fields: Mapping[str, Field]) -> None:
        super().__init__(settings, fields)
        (self.text,) = self.fields_of(SentencePairsField, "text: {type: sentence_pairs}").values()
        report_targets(settings.type, fields)
        self.has_pairs = self.text.settings.next_sentence
        # A plugin's subclass may read the logits.
        tokens = TokenLogits(self.text.name, self.text.key("labels"), scored=type(self) is Mlm)
        self.heads = {"logits": tokens, "next_sentence": Logits(2)} if self.has_pairs else {"logits": tokens}

    def counts(self, batch: Batch) -> dict[str, float]:
        masked = int((batch.host(self.text.key("labels")) != IGNORE).sum())
        return {"mlm": masked} | ({"nsp": len(batch.samples)} if self.has_pairs else {})

    def losses(self, output: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        sums = {"mlm": token_loss(output["logits"], batch.host(self.text.key("labels")))}
        if self.has_pairs:
            labels = batch[self.text.key("next_sentence_label")]
            sums["nsp"] = F.cross_entropy(output["next_sentence"].float(), labels, reduction="sum")
        return sums

    def untrained_loss(self) -> float:
        return math.log(self.text.tokenizer.vocab_size) + self.has_pairs * math.log(2)

    def evaluation_rows(self, output: Outputs, batch: Batch) -> list[EvaluationRow]:
        rows = token_rows(output["logits"], batch.host(self.text.key("labels")))
        if self.has_pairs:
            predictions = output["next_sentence"].argmax(1).tolist()
            targets = batch.host(self.text.key("next_sentence_label")).tolist()
            for row, prediction, target in zip(rows, predictions, targets, strict=True):
                row.parts = {"nsp": EvaluationRow(prediction=prediction, target=target)}
        return rows

    def measurements(self, rows: Rows, losses: Mapping[str, float]) -> dict[str, Measurement]:
        measured = {}
        if self.has_pairs:
            measured["nsp_accuracy"] = Measurement.of("nsp_accuracy", Accuracy(), [row.part("nsp") for row in rows])
        return measured | super().measurements(rows, losses)

    @property
    def prediction_keys(self) -> list[str]:
        return ["masks"]

    def predict(self, model: Network, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        """Returns the likeliest tokens for each mask token in a text."""
        is_mask = label_masks(self.text, batch)
        logits = model(batch, as_logits=True)["logits"]
        top_k = checked_top_k(options.get("top_k"))
        return [{"masks": masks} for masks in guesses_for_masks(logits, is_mask, self.text.tokenizer, top_k)]
