"""Visual question answering, as a choice from an answer vocabulary."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
import torch
import torch.nn.functional as F

from sennit.batch import Batch, Head
from sennit.config.settings import ComponentSettings
from sennit.data.columns import as_text
from sennit.data.fields import vqa_scoring
from sennit.data.fields.answers import AnswersField
from sennit.data.fields.base import Field
from sennit.tasks.base import Row, Task, mean

_MOST_TYPES = 20


class Vqa(Task):
    class Settings(ComponentSettings):
        loss: Literal["softmax", "bce"] = "softmax"
        """Both take the soft scores as targets. `bce` is MMF's; `softmax` learns in fewer steps."""
        label_smoothing: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
        """Under `softmax`, the share of the target that is spread over all answers."""
        answer_type: str = "answer_type"
        """The column that accuracy is also given by, if the data has it."""

    monitor = "vqa_accuracy"

    def __init__(self, settings: Any, fields: Mapping[str, Field]) -> None:
        super().__init__(settings, fields)
        (self.answers,) = self.fields_of(AnswersField, "answers: {column: answer}").values()
        self.head = Head("logits", len(self.answers.names), tuple(self.answers.names))

    def losses(self, output: torch.Tensor, batch: Batch) -> dict[str, torch.Tensor]:
        logits, scores = output.float(), batch[self.answers.key("labels")]
        if self.settings.loss == "bce":
            return {"loss": F.binary_cross_entropy_with_logits(logits, scores, reduction="sum")}
        targets, smoothing = scores / scores.sum(1, keepdim=True).clamp(min=1), self.settings.label_smoothing
        targets = targets.lerp(targets.mean(1, keepdim=True), smoothing)  # A row with no known answer stays all zero.
        return {"loss": F.cross_entropy(logits, targets, reduction="sum")}

    def untrained_loss(self) -> float:
        return self.head.size * math.log(2) if self.settings.loss == "bce" else math.log(self.head.size)

    def _said(self, logits: torch.Tensor) -> list[tuple[str, float]]:
        best = (logits.float().sigmoid() if self.settings.loss == "bce" else logits.float().softmax(1)).amax(1)
        return [(self.answers.names[n], p) for n, p in zip(logits.argmax(1).tolist(), best.tolist(), strict=True)]

    def judge(self, output: torch.Tensor, batch: Batch) -> list[Row]:
        rows = []
        for sample, (answer, confidence) in zip(batch.samples, self._said(output), strict=True):
            given = self.answers.variant_for(sample).values(sample)
            kind = re.sub(r"\W+", "_", as_text(sample.record.get(self.settings.answer_type)).lower())
            expected = max(vqa_scoring.canonical(given), key=vqa_scoring.canonical(given).count)
            score = vqa_scoring.accuracy(answer, given)
            rows.append(
                {"score": score, "type": kind, "expected": expected, "predicted": answer, "confidence": confidence}
            )
        return rows

    def metrics(self, rows: list[Row], losses: Mapping[str, float]) -> dict[str, float]:
        kinds = sorted({row["type"] for row in rows} - {""})
        by_type = {kind: [row for row in rows if row["type"] == kind] for kind in kinds if len(kinds) <= _MOST_TYPES}
        return {"vqa_accuracy": mean(rows, "score")} | {
            f"vqa_accuracy_{k}": mean(own, "score") for k, own in by_type.items()
        }

    def predict(self, model: Any, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        return [{"answer": answer, "probability": probability} for answer, probability in self._said(model(batch))]
