"""What a contrastive model gives besides its predictions: the vectors of one field, and a choice among labels."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from sennit.api.answering import Question, Result, answers
from sennit.api.reading import FieldChooser, as_listed
from sennit.batch import Batch
from sennit.errors import ConfigError, SennitError, quote
from sennit.models import Network
from sennit.models.heads import Embeddings
from sennit.models.heads.embeddings import Embedded
from sennit.tasks.ranked import ranked

if TYPE_CHECKING:
    from sennit.api.prediction import Predictor

_ZERO_SHOT_KEYS = ("label", "probabilities", "confidence", "matches", "top")


class Embedder:
    """Runs either side of a contrastive model alone."""

    def __init__(self, predictor: "Predictor", head: str, spec: Embeddings) -> None:
        self._predictor, self._head, self._has_bias = predictor, head, spec.learns_bias
        fields = predictor.fields
        self.sides = sorted(fields, key=lambda name: fields[name].modality == "text")
        """The field that is searched, and then the field that it is searched by."""
        self.choosers = {name: FieldChooser({name: field}) for name, field in fields.items()}

    def _output(self, batch: Batch) -> Embedded:
        return Network.forward(self._predictor.network, batch)[self._head]

    def question(self, field: str, batch_size: int = 32) -> Question:
        """Asks for each row's `embedding` of one field, with the `scale` that makes a similarity a logit."""

        def predict(batch: Batch) -> list[Result]:
            output = self._output(batch)
            scale = float(output["scale"])
            return [{"embedding": vector, "scale": scale} for vector in output["embeddings"][field].float().cpu()]

        return Question(predict, self.choosers[field], batch_size=batch_size, title="Embedding")

    def of_values(self, field: str, values: Sequence[object]) -> Iterator[Result]:
        return answers(self._predictor, [{field: value} for value in values], self.question(field))

    def of_texts(self, texts: Sequence[str]) -> torch.Tensor:
        """Returns [texts, width], or refuses them all if one cannot be read."""
        for number, text in enumerate(texts, 1):
            if not isinstance(text, str) or not text.strip():
                raise ConfigError("config-value", f"text {number} is {quote(text)}.", "give some words for each.")
        results = list(self.of_values(self.sides[1], texts))
        if error := next((result["error"] for result in results if "error" in result), None):
            raise SennitError("rows-failed", f"a text cannot be embedded: {error}", "mend that.")
        return torch.stack([result["embedding"] for result in results]) if results else torch.empty(0, 0)

    def zero_shot(
        self,
        labels: Sequence[str],
        template: str,
        batch_size: int = 32,
        keep: str | Sequence[str] | None = None,
        top_k: int | None = None,
    ) -> Question:
        """Asks which label's text fits each row's picture best."""
        if not labels or not all(label.strip() for label in labels):
            raise ConfigError("config-value", "a label is empty.", "give a word for each.")
        if "{}" not in template:
            message = f"the template {quote(template)} has no place for the label."
            raise ConfigError("config-value", message, 'write {} where it goes, as in "a photo of {}".')
        names, field = list(dict.fromkeys(labels)), self.sides[0]
        table = self.of_texts([template.replace("{}", name) for name in names])

        def predict(batch: Batch) -> list[Result]:
            output, results = self._output(batch), []
            all_logits = float(output["scale"]) * (output["embeddings"][field].cpu().double() @ table.double().T)
            for logits in all_logits:
                probabilities = logits.softmax(0).numpy()
                result = {"label": names[probabilities.argmax()]} | ranked(names, probabilities, top_k, len(names))
                result["confidence"] = float(probabilities.max())
                if self._has_bias:  # Under a sigmoid loss each label also has a probability that needs no rivals.
                    matches = dict(zip(names, (logits + float(output["bias"])).sigmoid().tolist(), strict=True))
                    result["matches"] = {name: matches[name] for name in result["probabilities"]}
                results.append(result)
            return results

        return Question(predict, self.choosers[field], _ZERO_SHOT_KEYS, keep, batch_size)

    def require_searched_side(self, rows: Any) -> None:
        """Refuses a list in which no row has a picture."""
        listed, field = as_listed(rows), self.sides[0]
        if listed and all(self.choosers[field].for_row(row).missing for row in listed):
            message = f'the rows have no column for the field "{field}".'
            raise SennitError("column-missing", message, f"give each row its `{field}`.")
