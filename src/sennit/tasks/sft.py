"""Supervised fine-tuning of a decoder, with or without images, or of an encoder-decoder."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any

import pydantic
import torch

from sennit.batch import IGNORE, Batch
from sennit.data.fields.base import Field
from sennit.data.fields.chat.field import ChatField
from sennit.data.fields.chat.seq2seq import Seq2SeqField
from sennit.errors import warn
from sennit.metrics.rows import EvaluationRow
from sennit.metrics.tokens import Perplexity, TokenAccuracy
from sennit.models import Network
from sennit.models.heads import TokenLogits
from sennit.tasks.answer_scoring import AnswerScoring
from sennit.tasks.base import Outputs, Task, TrainStep
from sennit.tasks.router_loss import RouterLoss
from sennit.tasks.token_loss import report_targets, token_loss, token_rows


class Sft(Task):
    class Settings(Task.Settings):
        generated_rows: Annotated[int, pydantic.Field(ge=1)] | None = 200
        """How many prompts of a split are answered, if one of `metrics` scores generated answers. null is all."""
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

    settings: Settings
    default_fields = {"chat": {"type": "chat"}}
    default_metrics = {"perplexity": Perplexity(), "token_accuracy": TokenAccuracy()}

    def __init__(self, settings: Settings, fields: Mapping[str, Field]) -> None:
        super().__init__(settings, fields)
        (self.chat,) = self.fields_of(ChatField, "chat: {column: messages}").values()
        report_targets(settings.type, fields)
        self._tokens = TokenLogits(
            self.chat.name,
            self.chat.key("labels"),
            causal=True,
            scored=type(self) is Sft,  # A plugin's subclass may read the logits.
            labels_apart=isinstance(self.chat, Seq2SeqField),
        )
        self.heads = {"logits": self._tokens}
        self._reported: set[str] = set()
        self.generation_options()

    @cached_property
    def answer_scoring(self) -> AnswerScoring | None:
        return AnswerScoring.of(self.chat.name, self.added_metrics, self.settings.generated_rows)

    def generation_options(self, **options: Any) -> dict[str, Any]:
        """Returns its settings with these changes, as transformers' `generate` takes them."""
        chosen = self.settings.model_dump(exclude={"type", "metrics", "generated_rows"}) | options
        if chosen["temperature"]:
            return {"do_sample": True} | chosen
        for key in ("top_p", "top_k"):
            if chosen[key] not in (None, self.Settings.model_fields[key].default) and key not in self._reported:
                self._reported.add(key)
                message = f"task.{key} has no effect: at temperature 0 the likeliest token is taken."
                warn("setting-unused", message, "set task.temperature above 0, or remove it.")
        return {"do_sample": False} | chosen | dict.fromkeys(["temperature", "top_p", "top_k"])

    def generation_defaults(self) -> dict[str, Any]:
        return self.generation_options() | {"eos_token_id": self.chat.stop_ids}

    def _next_tokens(self, batch: Batch) -> torch.Tensor:
        return self._tokens.targets(batch)

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"loss": int((self._next_tokens(batch) != IGNORE).sum())}

    def losses(self, output: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        return {"loss": token_loss(output["logits"], self._next_tokens(batch))}

    def step(self, step: TrainStep) -> dict[str, torch.Tensor]:
        """A mixture's router loss is a second term, beside which the first is called `token`."""
        router = RouterLoss(step)
        shares = super().step(router.step)
        if router.share is None:
            return shares
        return {"token" if term == "loss" else term: share for term, share in shares.items()} | {"router": router.share}

    def untrained_loss(self) -> float:
        return math.log(self.chat.tokenizer.vocab_size)

    def evaluation_rows(self, output: Outputs, batch: Batch) -> list[EvaluationRow]:
        return token_rows(output["logits"], self._next_tokens(batch))

    @property
    def prediction_keys(self) -> list[str]:
        return ["response", "stopped"]

    def predict(self, model: Network, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        """`stopped` is false where `max_new_tokens` ended the answer."""
        stops = self.chat.stop_ids
        results = []
        for ids in model.generate(batch, eos_token_id=stops, **self.generation_options(**options)).tolist():
            end = next((at for at, token in enumerate(ids) if token in stops), None)
            results.append({"response": self.chat.response(ids[:end]), "stopped": end is not None})
        return results
