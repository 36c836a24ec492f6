"""The one number of a prediction that an explanation follows while parts of the row are hidden."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sennit.api.answering import Result
from sennit.batch import IGNORE, Batch
from sennit.data.fields.base import Field, Item
from sennit.data.fields.chat.field import ChatField
from sennit.data.fields.chat.seq2seq import Seq2SeqField
from sennit.errors import ConfigError, closest, listing, quote
from sennit.tasks.sft import Sft
from sennit.tasks.token_loss import token_rows

if TYPE_CHECKING:
    from sennit.api.prediction import Predictor

_LEAST_PROBABILITY = 1e-15


@dataclass(frozen=True)
class Score:
    target: str
    """The class, the quantity or the answer that it is the score of."""
    unit: str
    of_batch: Callable[[Batch], list[float | None]]
    """None stands for a row that no longer has such a score."""
    complete: Callable[[Item], Item] = dict
    """Adds to a field's item what the score needs beside it."""


def _log_odds(probability: float) -> float:
    """A confident model's probability hardly moves, where its log odds still do."""
    return math.log(max(probability, _LEAST_PROBABILITY) / max(1 - probability, _LEAST_PROBABILITY))


def score_of(prediction: Result, target: str | None, predict: Callable[[Batch], list[Result]]) -> Score:
    """Follows `target`, or else the first answer. `prediction` and `predict` give the probabilities of all classes."""
    readers = _readers(prediction)
    if not readers:
        message = f"the result has {listing(prediction)}, and no probability or number that could be explained."
        fix = "for a contrastive model give both fields or --labels, and for a masked one a text with a mask."
        raise ConfigError("model-unfit", message, fix)
    if target is not None and target not in readers:
        near = closest(target, readers)
        fix = f'did you mean "{near}"?' if near else f"choose one of {listing(readers)}."
        raise ConfigError("config-value", f"the model gives no {quote(target)} to explain.", fix)
    name, unit, read = readers[next(iter(readers)) if target is None else target]
    return Score(name, unit, lambda batch: list(map(read, predict(batch))))


Reader = tuple[str, str, Callable[[Result], float | None]]


def _readers(prediction: Result) -> dict[str, Reader]:
    """By each name that it can be asked for, returns a score's own name, its unit, and how a result gives it."""

    def of_class(key: str, label: str) -> Reader:
        return label, "log odds", lambda result: _log_odds(result[key][label])

    def of_number(key: str) -> Reader:
        is_list = isinstance(prediction[key], list)
        return key, key, lambda result: result[key][0] if is_list else result[key]

    def of_mask(token: str) -> Reader:
        def read(result: Result) -> float | None:
            guesses = result["masks"][0] if result["masks"] else None
            return _log_odds(guesses.get(token, min(guesses.values()))) if guesses else None

        return token, "log odds", read

    readers: dict[str, Reader] = {}
    for key, probabilities in prediction.items():
        if key.endswith("probabilities") and isinstance(probabilities, Mapping):
            head = key.removesuffix("probabilities").removesuffix("_") or "label"
            answer = prediction.get(head, prediction.get("answer"))
            likeliest = max(probabilities, key=probabilities.__getitem__)
            readers[head] = of_class(key, str(answer) if str(answer) in probabilities else likeliest)
            for label in probabilities:
                readers.setdefault(label, of_class(key, label))
                if head != "label":
                    readers[f"{head}={label}"] = of_class(key, label)
    if readers:
        return readers
    if "masks" in prediction:
        if "match" in prediction:
            readers["match"] = "match", "log odds", lambda result: _log_odds(result["match"])
        guesses = prediction["masks"][0] if prediction["masks"] else ()
        return readers | {token: of_mask(token) for token in guesses if token not in readers}
    for key, value in prediction.items():
        if isinstance(value[0] if isinstance(value, list) and len(value) == 1 else value, float):
            readers[key] = of_number(key)
    return readers


def padded_right(field: Field) -> Field:
    """Scoring an answer takes the layout of training, where generating one pads on the left."""
    if isinstance(field, ChatField):
        field = copy.copy(field)
        field.pads_left = False
    return field


def score_of_answer(predictor: "Predictor", field: ChatField, answer: str, stopped: bool) -> Score:
    """Follows how likely a language model is to write this very answer."""
    task = predictor._task
    assert isinstance(task, Sft)
    ids = field.tokenizer.whole.encode(answer, add_special_tokens=False).ids
    tokens = np.array(ids + field.stop_ids[:1] * (stopped or not ids), np.int64)

    def complete(item: Item) -> Item:
        if isinstance(field, Seq2SeqField):
            return item | {"labels": tokens}
        added = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
        added |= {key: np.zeros_like(tokens) for key in item if key.endswith("token_type_ids")}
        labels = np.concatenate([np.full_like(item["input_ids"], IGNORE), tokens])
        return item | {key: np.concatenate([item[key], added[key]]) for key in added} | {"labels": labels}

    def of_batch(batch: Batch) -> list[float | None]:
        rows = token_rows(predictor.network(batch)["logits"], task._next_tokens(batch))
        return [-(row.token_loss or 0.0) for row in rows]

    return Score(answer, "log probability", of_batch, complete)
