"""Two fields that belong together, such as an image and its caption, against all the others of the step.

With several micro-batches, a first pass without gradients gives every embedding. The loss is differentiated with
respect to those, and a second pass, with the same dropout, carries that gradient into the model.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from sennit.batch import Batch, Head
from sennit.config.settings import ComponentSettings
from sennit.data.fields.base import Field
from sennit.errors import ConfigError
from sennit.hashing import number
from sennit.tasks import retrieval
from sennit.tasks.base import Row, Task, TrainStep

_ROWS_AT_ONCE = 2048
_EVALUATED_TOGETHER = 1024


class Pairs(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor
    keys: torch.Tensor
    """[rows, 2]: equal where two rows share that field's content."""


class Contrastive(Task):
    """Rows that share an image or a caption are positives for each other."""

    class Settings(ComponentSettings):
        loss: Literal["softmax", "sigmoid"] = "softmax"
        """CLIP's or SigLIP's."""

    def __init__(self, settings: Any, fields: Mapping[str, Field]) -> None:
        super().__init__(settings, fields)
        self.sides = sorted(
            (each for each in fields.values() if not each.is_target), key=lambda f: f.modality == "text"
        )
        if len(self.sides) != 2:
            message = f"the task contrastive needs two input fields, and has {len(self.sides)}."
            raise ConfigError("task-fields", message, "give data.fields an `image` and a `text`.")
        self.head = Head("embeddings", multi_label=settings.loss == "sigmoid")
        kinds = [side.modality for side in self.sides]
        self.words = kinds if kinds[0] != kinds[1] else [side.name for side in self.sides]
        self.monitor = f"{self.words[1]}_to_{self.words[0]}_r1"

    def _pairs(self, output: Any, batch: Batch) -> Pairs:
        keys = [
            [number(side.variant_for(sample).identity(sample) or f"\0{sample.id}") >> 1 for side in self.sides]
            for sample in batch.samples
        ]
        first, second = (output["embeddings"][side.name] for side in self.sides)
        return Pairs(first, second, torch.tensor(keys))

    def _loss_parts(self, pairs: Pairs, scale: torch.Tensor, bias: torch.Tensor) -> Iterator[torch.Tensor]:
        """Terms that add up to the loss, each for a block of rows, so that no square of all rows is ever held."""
        keys, count = pairs.keys.to(pairs.first.device), len(pairs.keys)
        for start in range(0, count, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            positive = (keys[rows, None] == keys).any(2).float()
            if self.settings.loss == "sigmoid":
                logits = scale * (pairs.first[rows] @ pairs.second.T) + bias
                yield F.binary_cross_entropy_with_logits(logits, positive, reduction="sum") / count
                continue
            for queries, candidates in ((pairs.first, pairs.second), (pairs.second, pairs.first)):
                logits = scale * (queries[rows] @ candidates.T)
                yield F.cross_entropy(logits, positive / positive.sum(1, keepdim=True), reduction="sum") / (2 * count)

    def step(self, step: TrainStep) -> dict[str, torch.Tensor]:
        if len(step.batches) == 1:
            for batch, _ in step:
                output = step.model(batch)
                loss, (carry,) = self._gradients(step, [output])
                step.backward(carry(output))
            return {"loss": loss}
        seed = int(torch.randint(1 << 62, ()))
        outputs = []
        with torch.no_grad():
            for at, batch in enumerate(step.batches):
                torch.manual_seed(seed + at)
                outputs.append(step.model(batch))
        loss, carriers = self._gradients(step, outputs)
        for at, (batch, _) in enumerate(step):
            torch.manual_seed(seed + at)
            step.backward(carriers[at](step.model(batch)))
        return {"loss": loss}

    def _gradients(self, step: TrainStep, outputs: list[Any]) -> tuple[torch.Tensor, list[Any]]:
        """This rank's share of the loss, and for each micro-batch a function of its output with the right gradient."""
        ranks, device = step.ranks, outputs[0]["scale"].device
        sizes = [len(batch.samples) * int(weight) for batch, weight in zip(step.batches, step.weights, strict=True)]
        own = [self._pairs(output, batch) for output, batch in zip(outputs, step.batches, strict=True)]
        joined = [
            torch.cat([t[:size].detach() for t, size in zip(part, sizes, strict=True)])
            for part in zip(*own, strict=True)
        ]
        gathered = ranks.gather([each.cpu() for each in joined]) if ranks.size > 1 else [joined]
        first, second, keys = (torch.cat(parts).to(device) for parts in zip(*gathered, strict=True))
        leaves = [
            each.detach().float().requires_grad_() for each in (first, second, outputs[0]["scale"], outputs[0]["bias"])
        ]
        loss = torch.zeros((), device=device)
        for part in self._loss_parts(Pairs(leaves[0], leaves[1], keys), leaves[2], leaves[3]):
            part.backward()
            loss += part.detach()
        gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        edges = np.cumsum([sum(len(each[0]) for each in gathered[: ranks.rank]), *sizes]).tolist()
        # Every rank has the whole gradient of scale and bias, so each micro-batch carries an equal part of it.
        share = 1 / (ranks.size * len(outputs))

        def carrier(start: int, end: int) -> Any:
            def carry(output: Any) -> torch.Tensor:
                sides = (output["embeddings"][side.name][: end - start] for side in self.sides)
                rows = sum((each * gradient[start:end]).sum() for each, gradient in zip(sides, gradients, strict=False))
                return rows + share * (output["scale"] * gradients[2] + output["bias"] * gradients[3])

            return carry

        return loss / ranks.size, list(map(carrier, edges, edges[1:]))

    def counts(self, batch: Batch) -> dict[str, float]:
        return {}

    def losses(self, output: Any, batch: Batch) -> dict[str, torch.Tensor]:
        return {}

    def judge(self, output: Any, batch: Batch) -> list[Row]:
        first, second, keys = (each.cpu().numpy() for each in self._pairs(output, batch))
        logit = float(output["scale"]), float(output["bias"])
        return [
            {"first": a, "second": b, "keys": k, "logit": logit}
            for a, b, k in zip(first, second, keys.tolist(), strict=True)
        ]

    def metrics(self, rows: list[Row], losses: Mapping[str, float]) -> dict[str, float]:
        """The loss is over blocks of 1,024 rows. Each row queries for a picture, and each picture for a text."""
        first, second = (torch.from_numpy(np.stack([row[side] for row in rows])) for side in ("first", "second"))
        keys, (scale, bias) = torch.tensor([row["keys"] for row in rows]), torch.tensor(rows[0]["logit"])
        blocks = map(Pairs, *(each.split(_EVALUATED_TOGETHER) for each in (first, second, keys)))
        loss = sum(float(part) * len(block.keys) for block in blocks for part in self._loss_parts(block, scale, bias))
        (pictures, picture_of), (texts, text_of) = (retrieval.distinct(keys[:, side].tolist()) for side in (0, 1))
        pairs = np.stack([text_of, picture_of], 1)
        by_text, tops = retrieval.rank_matches(second[texts], first[pictures], pairs)
        by_picture, _ = retrieval.rank_matches(first[pictures], second[texts], pairs[:, ::-1].copy())
        for row, text in zip(rows, text_of, strict=True):
            row |= {"score": float(by_text[text] == 0), "rank": int(by_text[text]) + 1}
            row["retrieved"] = rows[pictures[tops[text]]]["id"]
        metrics = {"loss": loss / len(rows)}
        for name, ranks in (("{1}_to_{0}", by_text[text_of]), ("{0}_to_{1}", by_picture)):
            metrics |= {f"{name.format(*self.words)}_r{k}": float((ranks < k).mean()) for k in (1, 5, 10)}
        return metrics

    def predict(self, model: Any, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        embeddings = model(batch)["embeddings"]
        columns = {f"{name}_embedding": each.tolist() for name, each in embeddings.items()}
        if len(embeddings) == 2:
            columns = {"similarity": torch.mul(*embeddings.values()).sum(1).tolist()} | columns
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
