"""Answers a conversation that comes whole, with the controls that chat APIs have: stop texts, a seed and tools."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sennit.api.responding import Responder
from sennit.data.fields.chat.conversations import ToolCall
from sennit.data.sources.objects import HeldRows
from sennit.errors import Place, SennitError
from sennit.tasks.answer_scoring import AnswerReader


@dataclass(frozen=True)
class Completion:
    text: str
    calls: tuple[ToolCall, ...]
    stopped: bool
    """False where the limit on tokens ended it."""
    prompt_tokens: int
    new_tokens: int


class _Cutter:
    """Passes text on up to the first stop text. It holds back what may turn out to be the start of one."""

    def __init__(self, stops: Sequence[str], on_text: Callable[[str], object]) -> None:
        self._stops, self._on_text = stops, on_text
        self.text, self.has_stopped, self._given = "", False, 0

    def add(self, piece: str) -> None:
        if self.has_stopped:
            return
        self.text += piece
        if found := [self.text.index(stop) for stop in self._stops if stop in self.text]:
            self.text, self.has_stopped = self.text[: min(found)], True
        starts = range(self._given, len(self.text))
        self.give(next((at for at in starts if any(stop.startswith(self.text[at:]) for stop in self._stops)), None))

    def give(self, end: int | None = None) -> None:
        if piece := self.text[self._given : end]:
            self._given += len(piece)
            self._on_text(piece)


def complete(
    responder: Responder,
    row: Mapping[str, Any],
    options: Mapping[str, Any],
    *,
    folder: str,
    most_tokens: int,
    stops: Sequence[str],
    seed: int | None,
    on_text: Callable[[str], object] | None,
    cancelled: threading.Event,
) -> Completion:
    """`options` are the task's settings for generation. An answer that may call tools is given out once it is whole."""
    from transformers import StoppingCriteriaList

    if row["messages"][-1].get("role") == "assistant":
        message = "the last message is the assistant's, and an answer that has been begun cannot be continued."
        raise SennitError("request-invalid", message, "end with a message of the user or of a tool.")
    reader = AnswerReader(responder.field)
    if "tools" in row and not reader.reads_calls:
        fix = "leave out `tools`, or serve a model that was tuned with the template `chatml-tools`."
        raise SennitError("model-unfit", "this model's chat template has no form for a tool call.", fix)
    batch = responder.batch(HeldRows([(row, Place("messages"), folder)]))
    length, limit = responder.length(batch), responder.max_tokens
    if limit and length >= limit:
        message = f"the conversation has {length:,} tokens, and the model takes {limit:,}."
        raise SennitError("chat-truncated", message, "leave out its earliest turns.")
    cutter, steps = _Cutter(stops, on_text if on_text and "tools" not in row else len), 0

    def must_stop(ids: torch.Tensor, scores: object, **more: object) -> torch.Tensor:
        nonlocal steps
        steps += 1
        return torch.full((len(ids),), cutter.has_stopped or cancelled.is_set(), device=ids.device)

    wanted = min(options.get("max_new_tokens", responder.max_new_tokens), most_tokens)
    options = {**options, "max_new_tokens": wanted, "stopping_criteria": StoppingCriteriaList([must_stop])}
    with torch.random.fork_rng(enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        result = responder.answer(batch, cutter.add if on_text or stops else None, **options)
    cutter.give()
    text = cutter.text if cutter.has_stopped else result["response"]
    calls = reader.calls(text) if "tools" in row else ()
    if on_text and "tools" in row and text and not calls:
        on_text(text)
    return Completion("" if calls else text, calls, result["stopped"] or cutter.has_stopped, length, steps)
