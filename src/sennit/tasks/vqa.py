"""Visual question answering, as a choice from an answer vocabulary."""

import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import pydantic
import torch
import torch.nn.functional as F

from sennit.batch import Batch, Head
from sennit.config.settings import ComponentSettings
from sennit.data.columns import advice, as_text, has_column
from sennit.data.fields.base import Field
from sennit.data.fields.targets import vqa_scoring
from sennit.data.fields.targets.answers import AnswersField
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.errors import BadSample, Finding, quote, warn
from sennit.tasks.base import Baseline, Row, Task, mean

_MOST_TYPES = 20
_TYPE_COLUMN = "answer_type"


class Vqa(Task):
    class Settings(ComponentSettings):
        loss: Literal["softmax", "bce"] = "softmax"
        """Both take the soft scores as targets. `bce` is MMF's; `softmax` learns in fewer steps."""
        label_smoothing: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
        """Under `softmax`, the share of the target that is spread over all answers."""
        answer_type: str = _TYPE_COLUMN
        """The column that accuracy is also given by, if the data has it."""

    monitor = "vqa_accuracy"

    def __init__(self, settings: Any, fields: Mapping[str, Field]) -> None:
        super().__init__(settings, fields)
        (self.answers,) = self.fields_of(AnswersField, "answers: {column: answer}").values()
        self.head = Head("logits", len(self.answers.names), tuple(self.answers.names))
        if settings.loss == "bce" and settings.label_smoothing:
            message = f"task.label_smoothing is {settings.label_smoothing:g}, and the loss `bce` does not smooth."
            warn("setting-unused", message, "remove it, or set task.loss=softmax.")

    @property
    def _asks_for_types(self) -> bool:
        return self.settings.answer_type not in (_TYPE_COLUMN, "")

    def review_columns(self, sources: Sequence[Source]) -> list[Finding]:
        column = self.settings.answer_type
        if not self._asks_for_types:
            return []
        names = [name for source in sources for name in source.columns()]
        if has_column(column, dict.fromkeys(names)):
            return []
        message = f"task.answer_type is {quote(column)}, which is no column here, so accuracy is not given by type."
        return [Finding("setting-unused", "warning", message, advice(column, names), sources[0].name)]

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

    def _type_of(self, sample: Sample) -> str:
        try:
            return re.sub(r"\W+", "_", as_text(sample[self.settings.answer_type]).lower())
        except BadSample:
            return ""

    def judge(self, output: torch.Tensor, batch: Batch) -> list[Row]:
        rows = []
        for sample, (answer, confidence) in zip(batch.samples, self._said(output), strict=True):
            given = self.answers.variant_for(sample).values(sample)
            votes = tuple(map(sys.intern, vqa_scoring.canonical(given)))
            rows.append(
                {
                    "score": vqa_scoring.accuracy(answer, given),
                    "type": self._type_of(sample),
                    "expected": max(votes, key=votes.count),
                    "predicted": answer,
                    "confidence": confidence,
                    "votes": votes,
                }
            )
        return rows

    def metrics(self, rows: list[Row], losses: Mapping[str, float]) -> dict[str, float]:
        metrics = {"vqa_accuracy": mean(rows, "score")}
        kinds = sorted({row["type"] for row in rows} - {""})
        if len(kinds) <= _MOST_TYPES:
            for kind in kinds:
                metrics[f"vqa_accuracy_{kind}"] = mean([row for row in rows if row["type"] == kind], "score")
        elif self._asks_for_types:
            message = (
                f"task.answer_type is {quote(self.settings.answer_type)}, which has {len(kinds):,} values, and "
                f"accuracy is given by type for at most {_MOST_TYPES}."
            )
            warn("setting-unused", message, "name a column with fewer values, or remove it.")
        return metrics

    def majority_baselines(self, rows: list[Row], metrics: Mapping[str, float]) -> list[Baseline]:
        if not rows[0].keys() >= {"votes", "score", "predicted"}:  # A subclass may judge in its own way.
            return []
        earned: dict[str, float] = defaultdict(float)
        for row in rows:
            votes: Counter[str] = Counter(row["votes"])
            for answer, matches in votes.items():
                earned[answer] += vqa_scoring.score(matches, votes.total())
        majority = max(earned, key=earned.__getitem__)
        score, majority_score = mean(rows, "score"), earned[majority] / len(rows)
        predictions = {row["predicted"] for row in rows}
        only = quote(rows[0]["predicted"]) if len(predictions) == 1 else None
        is_beaten = score > majority_score and not math.isclose(score, majority_score)
        return [Baseline(self.answers.name, "vqa_accuracy", score, majority_score, quote(majority), only, is_beaten)]

    def predict(self, model: Any, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        return [{"answer": answer, "probability": probability} for answer, probability in self._said(model(batch))]
