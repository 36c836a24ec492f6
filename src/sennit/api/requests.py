"""The options of a call, as the question that is put to each row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sennit.api.answering import Question, Result
from sennit.api.explaining import Explain, explained
from sennit.batch import Batch

if TYPE_CHECKING:
    from sennit.api.prediction import Predictor

Columns = str | Sequence[str] | None
TEMPLATE = "a photo of {}"


@dataclass(frozen=True)
class Request:
    """Holds all that decides a call's results, apart from the rows and the model."""

    keep: Columns = None
    top_k: int | None = None
    explain: bool | Explain = False
    options: Mapping[str, Any] = field(default_factory=dict)
    """They go to the task's `predict`."""
    labels: Sequence[str] | None = None
    """With these, a contrastive model chooses among them."""
    template: str = TEMPLATE

    def question(self, predictor: "Predictor", batch_size: int) -> Question:
        def with_top_k(top_k: int | None) -> Question:
            if self.labels is not None:
                return predictor._embedder.zero_shot(self.labels, self.template, batch_size, self.keep, top_k)
            task, options = predictor._task, dict(self.options) | ({} if top_k is None else {"top_k": top_k})

            def predict(batch: Batch) -> list[Result]:
                return task.predict(predictor.network, batch, **options)

            return Question(predict, predictor._chooser, task.prediction_keys, self.keep, batch_size)

        if not self.explain:
            return with_top_k(self.top_k)
        settings = self.explain if isinstance(self.explain, Explain) else Explain()
        return explained(predictor, with_top_k(self.top_k), with_top_k, settings)
