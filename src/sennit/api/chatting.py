"""Holds a conversation with a tuned language model. Each answer is `predict`'s for the history, streamed."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sennit.api.prediction import Predictor, Result, load
from sennit.batch import Batch
from sennit.data.fields.chat.conversations import IMAGE, Message
from sennit.data.fields.chat.field import ChatField
from sennit.data.fields.image.decode import decode
from sennit.data.loading.samples import Samples
from sennit.data.sources.opening import read
from sennit.errors import ConfigError, SennitError, note, plural
from sennit.interop.task_protocols import Generates

_PART_OF_A_CHARACTER = "\ufffd"


def chat(
    run: str | os.PathLike[str],
    *overrides: str,
    system: str | None = None,
    task: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    trust_code: bool = False,
) -> "Chat":
    """Opens a run folder or a model folder for a conversation. `overrides` and `task` are as in `sennit.load`."""
    predictor = load(run, *overrides, task=task, device=device, precision=precision, trust_code=trust_code)
    return Chat(predictor.for_task(task), system)


class Chat:
    """Holds one conversation. It is made by `sennit.chat`, and belongs to one thread."""

    def __init__(self, predictor: Predictor, system: str | None = None) -> None:
        task = predictor._task
        fields = [field for field in predictor.fields.values() if isinstance(field, ChatField)]
        if not (fields and isinstance(task, Generates)):
            message = f"a model that was trained with `{task.settings.type}` cannot chat."
            raise ConfigError("model-unfit", message, "use `predict`, or give a run of `sft` or `dpo`.")
        self._predictor, self._system = predictor, system
        self._field = fields[0].variant(column="messages", images=None, ignore=[])
        self._options: dict[str, Any] = task.generation_defaults()
        self._max_tokens = _max_tokens(predictor)
        self._history: list[Message] = []
        self._images: list[list[object]] = []
        """Those of each question in the history."""

    @property
    def row(self) -> dict[str, Any]:
        """The conversation so far, as the `messages` and `images` that `predict` takes."""
        return self._row(self._history, self._images)

    def clear(self) -> None:
        """Forgets the history. The system prompt stays."""
        self._history, self._images = [], []

    def check_image(self, image: object) -> None:
        """Raises unless the model takes images, and this one can be read."""
        if not self._field.settings.processor:
            raise SennitError("chat-images", "this model takes no images.", "use a run of a vision-language model.")
        decode(image, "")

    def ask(self, text: str, images: Sequence[object] = (), on_text: Callable[[str], object] | None = None) -> Result:
        """Returns `predict`'s result for the history and this question, and adds both to the history.

        `images` are paths or pictures. `on_text` gets the answer in pieces as it is written, or whole after a beam
        search. If anything raises, as Ctrl-C does, the history stays as it was.
        """
        attached = [os.fspath(image) if isinstance(image, os.PathLike) else image for image in images]
        for image in attached:
            self.check_image(image)
        if not (text.strip() or attached):
            raise SennitError("cell-empty", "the question is empty.", "write some words.")
        question = {"role": "user", "content": text if IMAGE in text else IMAGE * len(attached) + text}
        history, shown = [*self._history, question], [*self._images, attached]
        batch, forgotten = self._fitting(history, shown)
        result = self._answer(batch, on_text)
        self._history = [*history[2 * forgotten :], {"role": "assistant", "content": result["response"]}]
        self._images = shown[forgotten:]
        return result

    def _row(self, history: list[Message], images: list[list[object]]) -> dict[str, Any]:
        system = [{"role": "system", "content": self._system}] if self._system else []
        pictures = [image for attached in images for image in attached]
        return {"messages": [*system, *map(dict, history)]} | ({"images": pictures} if pictures else {})

    def _batch(self, row: dict[str, Any]) -> Batch:
        samples = Samples([read([row])], {self._field.name: self._field}, training=False)
        loaded = samples.load(samples.pick([0]))
        for skipped in loaded.skipped:
            raise SennitError(skipped.finding.code, skipped.finding.message, skipped.finding.fix)
        return samples.finish(samples.collate(loaded.samples, loaded.items).to(self._predictor._compute.device))

    def _length(self, batch: Batch) -> int:
        return batch[self._field.key("input_ids")].shape[1]

    def _fitting(self, history: list[Message], images: list[list[object]]) -> tuple[Batch, int]:
        """Leaves out the earliest exchanges until there is room for an answer, and returns how many those are."""
        limit = self._max_tokens
        if limit is None:
            return self._batch(self._row(history, images)), 0
        room = min(self._options["max_new_tokens"], limit // 2)
        for forgotten in range(len(images)):
            batch = self._batch(self._row(history[2 * forgotten :], images[forgotten:]))
            if self._length(batch) + room <= limit:
                break
        if self._length(batch) >= limit:
            message = f"the question alone has {self._length(batch):,} tokens, and the model takes {limit:,}."
            raise SennitError("chat-truncated", message, "shorten it, or the system prompt.")
        if forgotten:
            lost = plural(forgotten, "exchange")
            note("chat-history-cut", f"the model takes {limit:,} tokens, so it forgets the earliest {lost}.")
        return batch, forgotten

    def _answer(self, batch: Batch, on_text: Callable[[str], object] | None) -> Result:
        predictor, streamer = self._predictor, _Streamer(self._field, on_text or len)
        options: dict[str, object] = {}
        if self._max_tokens:
            options["max_new_tokens"] = min(self._options["max_new_tokens"], self._max_tokens - self._length(batch))
        if on_text and self._options.get("num_beams", 1) == 1:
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
