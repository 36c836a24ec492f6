"""Visual question answering, as a choice from an answer vocabulary."""

import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import pydantic
import torch

from sennit.batch import Batch
from sennit.data.columns import advice, as_text, has_column
from sennit.data.fields.base import Field
from sennit.data.fields.targets import vqa_scoring
from sennit.data.fields.targets.answers import AnswersField
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.errors import BadSample, Finding, quote, warn
from sennit.metrics.answers import VqaAccuracy
from sennit.metrics.base import Measurement, Rows
from sennit.metrics.rows import EvaluationRow
from sennit.models import Network
from sennit.models.heads import Logits
from sennit.tasks.base import Baseline, HeadTargets, Outputs, Task
from sennit.tasks.graph_results import GraphResult
from sennit.tasks.losses import LossChoice, build_loss
from sennit.tasks.ranked import ranked

_MOST_TYPES = 20
_TYPE_COLUMN = "answer_type"


class Vqa(Task):
    class Settings(Task.Settings):
        loss: LossChoice = "softmax"
        """A registered Loss, with the soft scores as targets. `bce` is MMF's; `softmax` learns in fewer steps."""
        label_smoothing: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
        """Under `softmax`, the share of the target that is spread over all answers."""
        answer_type: str = _TYPE_COLUMN
        """The column that accuracy is also given by, if the data has it."""

    settings: Settings
    default_metrics = {"vqa_accuracy": VqaAccuracy()}
    monitor = "vqa_accuracy"

    def __init__(self, settings: Settings, fields: Mapping[str, Field]) -> None:
        super().__init__(settings, fields)
        (self.answers,) = self.fields_of(AnswersField, "answers: {column: answer}").values()
        self.heads = {self.answers.name: Logits(len(self.answers.names), tuple(self.answers.names))}
        self.loss = build_loss(settings.loss)
        if self.loss.activation == "sigmoid" and settings.label_smoothing:
            name = self.loss.settings.type
            message = f"task.label_smoothing is {settings.label_smoothing:g}, and the loss `{name}` does not smooth."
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

    def losses(self, output: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        targets = batch[self.answers.key("labels")]
        if self.loss.activation == "softmax":
            targets = targets / targets.sum(1, keepdim=True).clamp(min=1)
            # A row with no known answer stays all zero.
            targets = targets.lerp(targets.mean(1, keepdim=True), self.settings.label_smoothing)
        return {"loss": self.loss(output[self.answers.name].float(), targets).sum()}

    def head_targets(self, batch: Batch) -> dict[str, HeadTargets]:
        scores = batch[self.answers.key("labels")]
        totals = scores.sum(1, keepdim=True)
        if self.uses_sigmoid:
            return {self.answers.name: HeadTargets("labels", scores, torch.ones_like(scores, dtype=torch.bool))}
        return {
            self.answers.name: HeadTargets("choice", scores / totals.clamp(min=1e-6), (totals > 0).expand_as(scores))
        }

    @property
    def uses_sigmoid(self) -> bool:
        return self.loss.activation == "sigmoid"

    def graph_results(self, output: Outputs) -> dict[str, GraphResult]:
        logits = output[self.answers.name]
        probabilities = logits.sigmoid() if self.uses_sigmoid else logits.softmax(1)
        answers = GraphResult(logits.argmax(1), self.answers.names)
        return {"answer": answers, "probability": GraphResult(probabilities.amax(1))}

    def untrained_loss(self) -> float | None:
        return self.loss.untrained(len(self.answers.names))

    def _probabilities(self, output: Outputs) -> torch.Tensor:
        logits = output[self.answers.name].float()
        return logits.sigmoid() if self.loss.activation == "sigmoid" else logits.softmax(1)

    def _best_answers(self, output: Outputs) -> list[tuple[str, float]]:
        logits, probabilities = output[self.answers.name].float(), self._probabilities(output)
        answers = [self.answers.names[number] for number in logits.argmax(1).tolist()]
        return list(zip(answers, probabilities.amax(1).tolist(), strict=True))

    def _type_of(self, sample: Sample) -> str:
        try:
            return re.sub(r"\W+", "_", as_text(sample[self.settings.answer_type]).lower())
        except BadSample:
            return ""

    def evaluation_rows(self, output: Outputs, batch: Batch) -> list[EvaluationRow]:
        rows = []
        for sample, (answer, confidence) in zip(batch.samples, self._best_answers(output), strict=True):
            given = self.answers.variant_for(sample).values(sample)
            votes = tuple(map(sys.intern, vqa_scoring.canonical(given)))
            row = EvaluationRow(
                target=votes,
                prediction=answer,
                score=vqa_scoring.accuracy(answer, given),
                expected=max(votes, key=votes.count),
                predicted=answer,
                confidence=confidence,
                group=self._type_of(sample),
            )
            rows.append(row)
        return rows

    def measurements(self, rows: Rows, losses: Mapping[str, float]) -> dict[str, Measurement]:
        measured = super().measurements(rows, losses)
        kinds = sorted({row.group for row in rows} - {""})
        if len(kinds) <= _MOST_TYPES:
            for kind in kinds:
                name = f"vqa_accuracy_{kind}"
                measured[name] = Measurement.of(name, VqaAccuracy(), [row for row in rows if row.group == kind])
        elif self._asks_for_types:
            message = (
                f"task.answer_type is {quote(self.settings.answer_type)}, which has {len(kinds):,} values, and "
                f"accuracy is given by type for at most {_MOST_TYPES}."
            )
            warn("setting-unused", message, "name a column with fewer values, or remove it.")
        return measured

    def may_measure(self, name: str) -> bool:
        return name.startswith("vqa_accuracy_")

    def majority_baselines(self, rows: Rows, metrics: Mapping[str, float]) -> list[Baseline]:
        earned: dict[str, float] = defaultdict(float)
        for row in rows:
            votes: Counter[str] = Counter(row.target)
            for answer, matches in votes.items():
                earned[answer] += vqa_scoring.score(matches, votes.total())
        majority = max(earned, key=earned.__getitem__)
        score, majority_score = VqaAccuracy().compute(rows), earned[majority] / len(rows)
        predictions = {row.prediction for row in rows}
        only = quote(rows[0].prediction) if len(predictions) == 1 else None
        is_beaten = score > majority_score and not math.isclose(score, majority_score)
        return [Baseline(self.answers.name, "vqa_accuracy", score, majority_score, quote(majority), only, is_beaten)]

    @property
    def prediction_keys(self) -> Sequence[str]:
        return ["answer", "probability", "confidence", "probabilities", "top"]

    def predict(self, model: Network, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        output, results = model(batch), list[dict[str, Any]]()
        for answer, probability in self._best_answers(output):
            results.append({"answer": answer, "probability": probability, "confidence": probability})
        if (top_k := options.get("top_k")) is not None:
            for result, probabilities in zip(results, self._probabilities(output).cpu().numpy(), strict=True):
                result |= ranked(self.answers.names, probabilities, top_k)
        return results
