"""Supervised fine-tuning of a decoder, with or without images."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
import torch

from sennit.batch import IGNORE, Batch, Head
from sennit.config.settings import ComponentSettings
from sennit.data.fields.base import Field
from sennit.data.fields.chat import ChatField
from sennit.tasks.base import Row, Task, mean
from sennit.tasks.token_loss import hits_by_row, perplexity, token_loss


class Sft(Task):
    class Settings(ComponentSettings):
        max_new_tokens: Annotated[int, pydantic.Field(ge=1)] = 256
        """This and the keys below steer `predict`, as in transformers."""
        temperature: Annotated[float, pydantic.Field(ge=0)] = 0.0
        """0 takes the likeliest token."""
        top_p: Annotated[float, pydantic.Field(gt=0, le=1)] = 1.0
        """When sampling."""
        top_k: Annotated[int, pydantic.Field(ge=0)] = 0
        """When sampling. 0 is no limit."""
        repetition_penalty: Annotated[float, pydantic.Field(gt=0)] = 1.0
        """1 is none."""
        num_beams: Annotated[int, pydantic.Field(ge=1)] = 1
        """1 is no beam search."""

    default_fields = {"chat": {"type": "chat"}}
    head = Head("next_tokens")

    def __init__(self, settings: Any, fields: Mapping[str, Field]) -> None:
        super().__init__(settings, fields)
        (self.chat,) = self.fields_of(ChatField, "chat: {column: messages}").values()

    def _next_tokens(self, batch: Batch) -> torch.Tensor:
        return batch.host(self.chat.key("labels"))[:, 1:]

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"loss": int((self._next_tokens(batch) != IGNORE).sum())}

    def losses(self, output: Any, batch: Batch) -> dict[str, torch.Tensor]:
        return {"loss": token_loss(output["logits"], self._next_tokens(batch))}

    def untrained_loss(self) -> float:
        return math.log(self.chat.tokenizer.vocab_size)

    def judge(self, output: Any, batch: Batch) -> list[Row]:
        return hits_by_row(output["logits"], self._next_tokens(batch))

    def metrics(self, rows: list[Row], losses: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": perplexity(losses["loss"]), "token_accuracy": mean(rows, "hits") / mean(rows, "tokens")}

    def predict(self, model: Any, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        """`stopped` is false where `max_new_tokens` ended the answer."""
        chosen = self.settings.model_dump(exclude={"type"}) | options
        if not chosen["temperature"]:
            chosen |= dict.fromkeys(["temperature", "top_p", "top_k"])
        stops = self.chat.stop_ids
        results = []
        for ids in model.generate(batch, do_sample=bool(chosen["temperature"]), eos_token_id=stops, **chosen).tolist():
            end = next((at for at, token in enumerate(ids) if token in stops), None)
            results.append(
                {"response": self.chat.tokenizer.whole.decode(ids[:end]).strip(), "stopped": end is not None}
            )
        return results
