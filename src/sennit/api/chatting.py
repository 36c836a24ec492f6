"""Holds a conversation with a tuned language model. Each answer is `predict`'s for the history, streamed."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from sennit.api.prediction import Predictor, Result, load
from sennit.api.responding import Responder
from sennit.batch import Batch
from sennit.data.fields.chat.conversations import IMAGE, Message
from sennit.data.fields.image.decode import decode
from sennit.data.sources.opening import read
from sennit.errors import SennitError, note, plural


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
        self._responder, self._system = Responder(predictor), system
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
        if not self._responder.field.settings.processor:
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
        result = self._responder.answer(batch, on_text)
        self._history = [*history[2 * forgotten :], {"role": "assistant", "content": result["response"]}]
        self._images = shown[forgotten:]
        return result

    def _row(self, history: list[Message], images: list[list[object]]) -> dict[str, Any]:
        system = [{"role": "system", "content": self._system}] if self._system else []
        pictures = [image for attached in images for image in attached]
        return {"messages": [*system, *map(dict, history)]} | ({"images": pictures} if pictures else {})

    def _batch(self, history: list[Message], images: list[list[object]]) -> Batch:
        return self._responder.batch(read([self._row(history, images)]))

    def _fitting(self, history: list[Message], images: list[list[object]]) -> tuple[Batch, int]:
        """Leaves out the earliest exchanges until there is room for an answer, and returns how many those are."""
        limit = self._responder.max_tokens
        if limit is None:
            return self._batch(history, images), 0
        room = min(self._responder.max_new_tokens, limit // 2)
        for forgotten in range(len(images)):
            batch = self._batch(history[2 * forgotten :], images[forgotten:])
            if self._responder.length(batch) + room <= limit:
                break
        if self._responder.length(batch) >= limit:
            message = f"the question alone has {self._responder.length(batch):,} tokens, and the model takes {limit:,}."
            raise SennitError("chat-truncated", message, "shorten it, or the system prompt.")
        if forgotten:
            lost = plural(forgotten, "exchange")
            note("chat-history-cut", f"the model takes {limit:,} tokens, so it forgets the earliest {lost}.")
        return batch, forgotten
