"""Runs a transformers model that has a head over the vocabulary, and gathers what its loss is made of."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from sennit.models.backbones.hf_router import Routers
from sennit.models.backbones.hf_seq2seq import answer_logits
from sennit.models.backbones.hf_vocabulary import Vocabulary
from sennit.models.heads import TokenLogits, token_scores
from sennit.models.states import Routing
from sennit.models.unpadded.body import PackedBody
from sennit.models.unpadded.routes import Outputs
from sennit.models.unpadded.rows import Rows
from sennit.ranks import ALONE

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput


class LanguageModel:
    """`body` is None for an encoder-decoder. A saved model is quiet about what only matters in training."""

    def __init__(
        self, model: "PreTrainedModel", body: PackedBody | None, head: TokenLogits, name: str, is_quiet: bool
    ) -> None:
        self._model, self._body, self._head = model, body, head
        self._vocabulary = Vocabulary(model, name)
        self._routers = Routers.of(model, body.body if body else model, name, is_quiet) if head.causal else None
        if self._routers and body:
            body.runner.shares_prefixes = False  # Each row's tokens count, also those that it shares.

    def run(self, rows: Rows) -> tuple[Outputs, Routing | None]:
        """Runs a decoder or an encoder. Where its logits would be large, `tokens` are DeferredLogits."""
        assert self._body
        defers = self._defers(rows.positions)
        routings: list[Routing] = []

        def call(**arguments: Any) -> "ModelOutput":
            output = self._call(defers)(**arguments)
            if self._routers and (routing := self._routers.read(arguments["attention_mask"])):
                routings.append(routing)
            return output

        with self._body.runner.calling(call):
            outputs = self._finished(self._body(rows), defers)
        if not routings or rows.positions is None:
            return outputs, None
        # There is one for the batch or for each row, and then those of passes that only keep ranks in step.
        return outputs, Routing.joined(routings[: len(rows)])

    def run_encoder_decoder(self, arguments: Mapping[str, Any], positions: np.ndarray | None) -> Outputs:
        defers = self._defers(positions)
        return self._finished(Outputs(answer_logits(self._call(defers), arguments, positions)), defers)

    def _defers(self, positions: np.ndarray | None) -> bool:
        if positions is None or not self._head.scored:
            return False
        tokens = int(positions.sum()) if self._body and self._body.packed else positions.size
        wishes = (token_scores.is_large(tokens, self._vocabulary.size), self._vocabulary.is_refused)
        # A refusal repeats the pass, which ranks that shard the model can only do together.
        is_large, is_refused = np.any((self._body.ranks if self._body else ALONE).gather(wishes), axis=0)
        return bool(is_large and not is_refused)

    def _call(self, defers: bool) -> Callable[..., "ModelOutput"]:
        return self._vocabulary.call if defers else self._model

    def _finished(self, outputs: Outputs, defers: bool) -> Outputs:
        if not defers or self._vocabulary.is_refused or outputs.tokens is None:
            return outputs
        return outputs._replace(tokens=self._vocabulary.deferred(outputs.tokens))  # type: ignore[arg-type]
