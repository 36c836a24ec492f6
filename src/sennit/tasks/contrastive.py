"""Two fields that belong together, such as an image and its caption, against all the others of the step.

With several micro-batches, a first pass without gradients gives every embedding. The loss is differentiated with
respect to those, and a second pass, with the same dropout, carries that gradient into the model.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from sennit.batch import Batch, to_device
from sennit.data.fields.base import Field
from sennit.data.fields.queries import identity
from sennit.errors import ConfigError
from sennit.hashing import number
from sennit.metrics import retrieval
from sennit.metrics.base import MeanLoss, Measurement, Rows
from sennit.metrics.rows import EvaluationRow
from sennit.models import Network
from sennit.models.heads.embeddings import Embedded, Embeddings
from sennit.tasks.base import Outputs, Task, TrainStep
from sennit.tasks.graph_results import GraphResult
from sennit.tasks.losses import LossChoice, build_loss
from sennit.tasks.ranked import warn_of_top_k

_HEAD = "embeddings"
_ROWS_AT_ONCE = 2048
_EVALUATED_TOGETHER = 1024

Carrier = Callable[[Embedded], torch.Tensor]
"""Turns a micro-batch's output into a number whose gradient is that of the whole step's loss."""


class Pairs(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor
    keys: torch.Tensor
    """[rows, 2]: equal where two rows share that field's content."""


class _Context(NamedTuple):
    """Holds what the loss needs of an evaluated row, beside its embeddings."""

    keys: list[int]
    scale: float
    bias: float


class Contrastive(Task):
    """Rows that share an image or a caption are positives for each other."""

    class Settings(Task.Settings):
        loss: LossChoice = "softmax"
        """A registered Loss. `softmax` is CLIP's, and `sigmoid` is SigLIP's."""

    settings: Settings
    scores_rows_alone = False
    needs_negatives = True

    def __init__(self, settings: Settings, fields: Mapping[str, Field]) -> None:
        super().__init__(settings, fields)
        inputs = [field for field in fields.values() if not field.is_target]
        self.sides = sorted(inputs, key=lambda field: field.modality == "text")
        if len(self.sides) != 2:
            message = f"the task contrastive needs two input fields, and has {len(self.sides)}."
            raise ConfigError("task-fields", message, "give data.fields an `image` and a `text`.")
        self.loss = build_loss(settings.loss)
        self.heads = {_HEAD: Embeddings(learns_bias=self.loss.activation == "sigmoid")}
        kinds = [side.modality for side in self.sides]
        self.words = kinds if kinds[0] != kinds[1] else [side.name for side in self.sides]
        self.monitor = f"{self.words[1]}_to_{self.words[0]}_r1"

    def graph_results(self, output: Outputs) -> dict[str, GraphResult]:
        return {f"{name}_embedding": GraphResult(vectors) for name, vectors in output[_HEAD]["embeddings"].items()}

    def _pairs(self, output: Embedded, batch: Batch) -> Pairs:
        keys = [
            [number(identity(side.variant_for(sample), sample) or f"\0{sample.id}") >> 1 for side in self.sides]
            for sample in batch.samples
        ]
        first, second = (output["embeddings"][side.name] for side in self.sides)
        return Pairs(first, second, torch.tensor(keys))

    def _loss_parts(self, pairs: Pairs, scale: torch.Tensor, bias: torch.Tensor) -> Iterator[torch.Tensor]:
        """Yields terms that add up to the loss, each for a block of rows, so that no square of all rows is held."""
        keys, count = pairs.keys.to(pairs.first.device), len(pairs.keys)
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            positive = (keys[rows, None] == keys).any(2).float()
            if self.loss.activation == "sigmoid":
                logits = scale * (pairs.first[rows] @ pairs.second.T) + bias
                yield self.loss(logits, positive).sum() / count
                continue
            for queries, candidates in ((pairs.first, pairs.second), (pairs.second, pairs.first)):
                logits = scale * (queries[rows] @ candidates.T)
                yield self.loss(logits, positive / positive.sum(1, keepdim=True)).sum() / (2 * count)

    def step(self, step: TrainStep) -> dict[str, torch.Tensor]:
        if len(step.batches) == 1:
            for batch, _ in step:
                output = step.model(batch)[_HEAD]
                loss, (carry,) = self._gradients(step, [output])
                step.backward(carry(output))
            return {"loss": loss}
        seed = int(torch.randint(1 << 62, ()))
        outputs = []
        with torch.no_grad():
            for at, batch in enumerate(step.batches):
                torch.manual_seed(seed + at)
                outputs.append(step.model(batch)[_HEAD])
        loss, carriers = self._gradients(step, outputs)
        for at, (batch, _) in enumerate(step):
            torch.manual_seed(seed + at)
            step.backward(carriers[at](step.model(batch)[_HEAD]))
        return {"loss": loss}

    def _gradients(self, step: TrainStep, outputs: list[Embedded]) -> tuple[torch.Tensor, list[Carrier]]:
        """Returns this rank's share of the loss, and a carrier for each micro-batch."""
        ranks, device = step.ranks, outputs[0]["scale"].device
        sizes = [len(batch.samples) * int(weight) for batch, weight in zip(step.batches, step.weights, strict=True)]
        batch_pairs = [self._pairs(output, batch) for output, batch in zip(outputs, step.batches, strict=True)]
        joined = []
        for tensors in zip(*batch_pairs, strict=True):
            joined.append(torch.cat([tensor[:size].detach() for tensor, size in zip(tensors, sizes, strict=True)]))
        keys_by_rank = ranks.gather(joined[2])
        counts = list(map(len, keys_by_rank))
        first, second = (ranks.concatenate(embeddings, counts) for embeddings in joined[:2])
        keys = to_device(torch.cat(keys_by_rank), device)
        differentiated = (first, second, outputs[0]["scale"], outputs[0]["bias"])
        leaves = [tensor.detach().float().requires_grad_() for tensor in differentiated]
        loss = torch.zeros((), device=device)
        for part in self._loss_parts(Pairs(leaves[0], leaves[1], keys), leaves[2], leaves[3]):
            part.backward()
            loss += part.detach()
        gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        edges = np.cumsum([sum(counts[: ranks.rank]), *sizes]).tolist()
        # Every rank has the whole gradient of scale and bias, so each micro-batch carries an equal part of it.
        share = 1 / (ranks.size * len(outputs))

        def carrier(start: int, end: int) -> Carrier:
            def carry(output: Embedded) -> torch.Tensor:
                sides = (output["embeddings"][side.name][: end - start] for side in self.sides)
                rows = sum((side * gradient[start:end]).sum() for side, gradient in zip(sides, gradients, strict=False))
                return rows + share * (output["scale"] * gradients[2] + output["bias"] * gradients[3])

            return carry

        return loss / ranks.size, list(map(carrier, edges, edges[1:]))

    def counts(self, batch: Batch) -> dict[str, float]:
        return {}

    def losses(self, output: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        return {}

    def evaluation_rows(self, output: Outputs, batch: Batch) -> list[EvaluationRow]:
        """A row's `output` is its two embeddings. Its `rank` and `score` wait for the rest of the split."""
        embedded = output[_HEAD]
        pairs = self._pairs(embedded, batch)
        embeddings = torch.stack([pairs.first, pairs.second], 1).cpu().numpy()
        scale, bias = float(embedded["scale"]), float(embedded["bias"])
        rows = []
        for both, keys in zip(embeddings, pairs.keys.tolist(), strict=True):
            rows.append(EvaluationRow(output=both, extra=_Context(keys, scale, bias)))
        return rows

    def measurements(self, rows: Rows, losses: Mapping[str, float]) -> dict[str, Measurement]:
        """Each row queries for a picture, and each distinct picture for a text."""
        embeddings = torch.from_numpy(np.stack([row.output for row in rows]))
        pairs = Pairs(embeddings[:, 0], embeddings[:, 1], torch.tensor([row.extra.keys for row in rows]))
        measured = {"loss": Measurement(MeanLoss(), rows, self._split_loss(pairs, rows[0].extra))}
        picture_rows = _rank(rows, pairs)
        picture, text = self.words
        for direction, queries in ((f"{text}_to_{picture}", rows), (f"{picture}_to_{text}", picture_rows)):
            for k in (1, 5, 10):
                name, recall = f"{direction}_r{k}", retrieval.RecallAtK(retrieval.RecallAtK.Settings(k=k))
                measured[name] = Measurement.of(name, recall, queries)
        return measured | super().measurements(rows, losses)

    def chance_scores(self, rows: Rows) -> dict[str, float]:
        pictures: dict[int, set[int]] = {}
        for picture, text in (row.extra.keys for row in rows):
            pictures.setdefault(text, set()).add(picture)
        right = sum(len(pictures[row.extra.keys[1]]) for row in rows) / len(rows)
        return {self.monitor: right / len({row.extra.keys[0] for row in rows})}

    def neighbours(self, rows: Rows, queries: Rows, count: int) -> list[list[tuple[int, bool]]]:
        """Returns for each query the ids of the rows whose pictures its text finds first, and whether each is right."""
        firsts, _ = retrieval.distinct([row.extra.keys[0] for row in rows])
        candidates, found = [rows[at] for at in firsts], []
        pictures = np.stack([row.output[0] for row in candidates])
        for query in queries:
            right = {row.extra.keys[0] for row in rows if row.extra.keys[1] == query.extra.keys[1]}
            nearest = np.argsort(-(pictures @ query.output[1]), kind="stable")[:count]
            found.append([(candidates[at].id, candidates[at].extra.keys[0] in right) for at in nearest])
        return found

    def _split_loss(self, pairs: Pairs, context: _Context) -> float:
        """Returns the mean loss over blocks of 1,024 rows."""
        scale, bias = torch.tensor(context.scale), torch.tensor(context.bias)
        total = 0.0
        for start in range(0, len(pairs.keys), _EVALUATED_TOGETHER):
            block = Pairs(*(tensor[start : start + _EVALUATED_TOGETHER] for tensor in pairs))
            for part in self._loss_parts(block, scale, bias):
                total += float(part) * len(block.keys)
        return total / len(pairs.keys)

    @property
    def prediction_keys(self) -> list[str]:
        return ["similarity", *(f"{side.name}_embedding" for side in self.sides)]

    def predict(self, model: Network, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        warn_of_top_k(options.get("top_k"), self.settings.type, batch)
        embeddings = model(batch)[_HEAD]["embeddings"]
        columns = {f"{name}_embedding": vectors.tolist() for name, vectors in embeddings.items()}
        if len(embeddings) == 2:
            columns = {"similarity": torch.mul(*embeddings.values()).sum(1).tolist()} | columns
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _rank(rows: Rows, pairs: Pairs) -> list[EvaluationRow]:
    """Fills in how each row's text found its picture, and returns a row for each distinct picture as a query."""
    pictures, picture_of = retrieval.distinct(pairs.keys[:, 0].tolist())
    texts, text_of = retrieval.distinct(pairs.keys[:, 1].tolist())
    matches = np.stack([text_of, picture_of], 1)
    by_text, tops = retrieval.rank_matches(pairs.second[texts], pairs.first[pictures], matches)
    by_picture, _ = retrieval.rank_matches(pairs.first[pictures], pairs.second[texts], matches[:, ::-1].copy())
    for row, text in zip(rows, text_of, strict=True):
        row.rank = int(by_text[text]) + 1
        row.score = float(row.rank == 1)
        row.retrieved = rows[pictures[tops[text]]].id
    return [EvaluationRow(rank=wrong + 1) for wrong in by_picture.tolist()]
