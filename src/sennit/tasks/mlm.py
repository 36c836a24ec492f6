"""Masked language modelling, with next-sentence prediction or without."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from sennit.batch import IGNORE, Batch, Head
from sennit.data.fields.base import Field
from sennit.data.fields.text.sentence_pairs import SentencePairsField
from sennit.tasks.base import Row, Task, mean
from sennit.tasks.token_loss import hits_by_row, perplexity, report_targets, token_loss

_GUESSES = 5


class Mlm(Task):
    default_fields = {"text": {"type": "sentence_pairs"}}

    def __init__(self, settings: Any, fields: Mapping[str, Field]) -> None:
        super().__init__(settings, fields)
        (self.text,) = self.fields_of(SentencePairsField, "text: {type: sentence_pairs}").values()
        report_targets(settings.type, fields)
        self.has_pairs = self.text.settings.next_sentence
        self.head = Head("sentence_pairs" if self.has_pairs else "masked_tokens")

    def counts(self, batch: Batch) -> dict[str, float]:
        masked = int((batch.host(self.text.key("labels")) != IGNORE).sum())
        return {"mlm": masked} | ({"nsp": len(batch.samples)} if self.has_pairs else {})

    def losses(self, output: Any, batch: Batch) -> dict[str, torch.Tensor]:
        sums = {"mlm": token_loss(output["logits"], batch.host(self.text.key("labels")))}
        if self.has_pairs:
            labels = batch[self.text.key("next_sentence_label")]
            sums["nsp"] = F.cross_entropy(output["next_sentence"].float(), labels, reduction="sum")
        return sums

    def untrained_loss(self) -> float:
        return math.log(self.text.tokenizer.vocab_size) + self.has_pairs * math.log(2)

    def judge(self, output: Any, batch: Batch) -> list[Row]:
        rows = hits_by_row(output["logits"], batch.host(self.text.key("labels")))
        if self.has_pairs:
            right = output["next_sentence"].argmax(1) == batch[self.text.key("next_sentence_label")]
            rows = [row | {"nsp": is_right} for row, is_right in zip(rows, right.tolist(), strict=True)]
        return rows

    def metrics(self, rows: list[Row], losses: Mapping[str, float]) -> dict[str, float]:
        metrics = {"nsp_accuracy": mean(rows, "nsp")} if self.has_pairs else {}
        if tokens := mean(rows, "tokens"):
            metrics |= {"mlm_accuracy": mean(rows, "hits") / tokens, "perplexity": perplexity(losses["mlm"])}
        return metrics

    def predict(self, model: Any, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        """The likeliest tokens for each mask token in a text."""
        tokenizer, ids = self.text.tokenizer, batch.host(self.text.key("input_ids"))
        is_mask = ids == tokenizer.ids["mask"]
        batch[self.text.key("labels")] = ids.masked_fill(~is_mask, IGNORE)
        best = model(batch)["logits"].float().softmax(1).topk(_GUESSES)
        guesses = iter(zip(best.indices.tolist(), best.values.tolist(), strict=True))

        def named(numbers: list[int], probabilities: list[float]) -> dict[str, float]:
            return {tokenizer.whole.decode([n], False).strip(): p for n, p in zip(numbers, probabilities, strict=True)}

        return [{"masks": [named(*next(guesses)) for _ in range(count)]} for count in is_mask.sum(1).tolist()]
