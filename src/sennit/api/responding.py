"""Has a tuned language model answer one conversation, piece by piece. The answer is the one that `predict` gives."""

from collections.abc import Callable
from typing import Any, cast

import torch

from sennit.api.prediction import Predictor, Result
from sennit.batch import Batch
from sennit.data.fields.chat.field import ChatField
from sennit.data.loading.samples import Samples
from sennit.data.sources.base import Source
from sennit.errors import ConfigError, SennitError
from sennit.interop.task_protocols import Generates

_PART_OF_A_CHARACTER = "\ufffd"


def can_chat(predictor: Predictor) -> bool:
    has_field = any(isinstance(field, ChatField) for field in predictor.fields.values())
    return has_field and isinstance(predictor._task, Generates)


class Responder:
    def __init__(self, predictor: Predictor) -> None:
        task = predictor._task
        if not (can_chat(predictor) and isinstance(task, Generates)):
            message = f"a model that was trained with `{task.settings.type}` cannot chat."
            raise ConfigError("model-unfit", message, "use `predict`, or give a run of `sft` or `dpo`.")
        field = next(field for field in predictor.fields.values() if isinstance(field, ChatField))
        defaults = task.generation_defaults()
        self._predictor, self._can_stream = predictor, defaults.get("num_beams", 1) == 1
        self.field = field.variant(column="messages", images=None, ignore=[])
        self.max_new_tokens = cast(int, defaults["max_new_tokens"])
        self.max_tokens = _max_tokens(predictor)

    def batch(self, source: Source) -> Batch:
        """Loads a source's one row, which has `messages`."""
        samples = Samples([source], {self.field.name: self.field}, training=False)
        loaded = samples.load(samples.pick([0]))
        for skipped in loaded.skipped:
            raise SennitError(skipped.finding.code, skipped.finding.message, skipped.finding.fix)
        return samples.finish(samples.collate(loaded.samples, loaded.items).to(self._predictor._compute.device))

    def length(self, batch: Batch) -> int:
        return batch[self.field.key("input_ids")].shape[1]

    def answer(self, batch: Batch, on_text: Callable[[str], object] | None, **options: Any) -> Result:
        """`on_text` gets the answer in pieces as it is written, or whole after a beam search."""
        predictor, streamer = self._predictor, _Streamer(self.field, on_text or len)
        if self.max_tokens:
            wanted = options.get("max_new_tokens", self.max_new_tokens)
            options["max_new_tokens"] = min(wanted, self.max_tokens - self.length(batch))
        if on_text and self._can_stream:
            options["streamer"] = streamer
        with predictor._inference():
            (result,) = predictor._task.predict(predictor.network, batch, **options)
        streamer.give(result["response"])
        return result


def _max_tokens(predictor: Predictor) -> int | None:
    """Returns how many positions a decoder has. The field's `max_length` bounds only what it was tuned on."""
    checkpoint = predictor.network.backbone.checkpoint()
    if checkpoint is None or checkpoint.model.config.is_encoder_decoder:
        return None
    return getattr(checkpoint.model.config.get_text_config(), "max_position_embeddings", None)


class _Streamer:
    """Takes tokens from transformers' `generate`, and gives out only text that the finished answer will begin with."""

    def __init__(self, field: ChatField, on_text: Callable[[str], object]) -> None:
        self._field, self._on_text = field, on_text
        self._ids: list[int] | None = None
        self._given = ""

    def put(self, tokens: torch.Tensor) -> None:
        if self._ids is None:  # The prompt comes first.
            self._ids = []
            return
        self._ids += [token for token in tokens.flatten().tolist() if token not in self._field.stop_ids]
        text = self._field.response(self._ids).rstrip(_PART_OF_A_CHARACTER).rstrip()
        if not self._field.template.filler.strip().startswith(text):  # Empty reasoning is no part of a response.
            self.give(text)

    def end(self) -> None:
        """Does nothing, since the rest comes from the finished answer."""

    def give(self, text: str) -> None:
        if len(text) > len(self._given) and text.startswith(self._given):
            piece, self._given = text[len(self._given) :], text
            self._on_text(piece)
