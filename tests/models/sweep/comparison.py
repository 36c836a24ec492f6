"""Runs one architecture through sennit, and compares it with transformers on each row alone."""

import random
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from sennit.batch import IGNORE, Batch
from sennit.errors import SennitError
from sennit.models.unpadded.routes import Route
from tests import tiny
from tests.helpers import experiment, first_batch, gradients, language_config, write_rows
from tests.models.sweep.checkpoints import Unbuildable, save_small

_WORD_COUNTS = (13, 4, 30, 9)
_TOLERANCE = 1e-3
_NEW_TOKENS = 3
SHORTCUTS, PLAIN, ALONE, REFUSED, UNBUILT = "with shortcuts", "plain", "one row at a time", "refused", "not built"


class Outcome(NamedTuple):
    result: str
    has_images: bool = False
    detail: str = ""


def outcome(auto, model_type):
    """Raises if the loss, a gradient or an answer is wrong, or if sennit fails where transformers does not."""
    try:
        small = save_small(auto, model_type, folder := Path("model").resolve())
    except Unbuildable as error:
        return Outcome(UNBUILT, detail=str(error))
    try:
        built = experiment(_config(auto, str(folder), small))
        compare(built, small.model)
    except Unbuildable as error:
        return Outcome(UNBUILT, detail=str(error))
    except SennitError as error:
        if error.findings[0].code not in ("model-unfit", "chat-images"):
            raise
        return Outcome(REFUSED, small.takes_images, error.findings[0].message)
    body = built.model.backbone.packed_body
    route = max(body.verdicts.values()) if body else Route.PADDED
    return Outcome({Route.ALONE: ALONE, Route.PADDED: PLAIN}.get(route, SHORTCUTS), small.takes_images, small.obstacles)


def _config(auto, folder, small):
    rng = random.Random(0)
    texts = ["the cat " + " ".join(rng.choices(tiny.WORDS, k=count)) for count in _WORD_COUNTS]
    if auto == "AutoModelForSequenceClassification":
        rows = [{"text": text, "label": "ab"[at % 2]} for at, text in enumerate(texts)]
        task, fields = "classify", {"text": {"max_length": 64}, "label": {}}
    elif auto == "AutoModelForMaskedLM":
        rows = [{"text": text} for text in texts]
        task, fields = "mlm", {"text": {"type": "sentence_pairs", "next_sentence": False, "max_length": 64}}
    else:
        rows = [{"prompt": "what is it", "response": text} for text in texts]
        task, fields = "sft", {"chat": {"template": small.template} if small.takes_images else {"max_length": 128}}
    pictured = (1, 3) if small.takes_text_alone else range(4)
    for at in pictured if small.takes_images else ():
        size = (56, 84, 3) if at < 2 else (112, 56, 3)
        Image.fromarray(np.random.default_rng(at).integers(0, 255, size, np.uint8)).save(f"{at}.png")
        rows[at]["image"] = f"{at}.png"
    return language_config(task, folder, write_rows("rows.jsonl", rows), data__val=None, data__fields=fields)


def compare(built, oracle, count=4):
    """Asserts that the first rows have the oracle's loss and gradients, and for a decoder its answers."""
    backbone = built.model.backbone
    rows = [built.prefetcher("train").batch(built.samples("train").pick([row])) for row in range(count)]
    try:
        with torch.no_grad():
            first_losses = [_loss(oracle.train(mode), backbone, rows[:1]) for mode in (True, False)]
        training = bool(torch.isclose(*first_losses))  # Some models are random in training, even without dropout.
        expected = _loss(oracle.train(training), backbone, rows)
        expected.backward()
    except Exception as error:
        with pytest.raises(SennitError) as refusal:  # There is no right result, so sennit must give none.
            gradients(built, count=count, training=True)
        if refusal.value.findings[0].code != "model-failed":
            raise refusal.value from error
        raise Unbuildable(f"in training, {type(error).__name__}: {error}"[:200]) from error
    loss, found = gradients(built, count=count, training=training)
    assert abs(loss - expected.item()) < 1e-4 * max(1, loss), f"the loss is {loss}, not {expected.item()}"
    wanted = {name: weight.grad for name, weight in oracle.named_parameters() if weight.grad is not None}
    size = torch.nn.utils.get_total_norm(list(wanted.values()))
    for name, gradient in wanted.items():
        gap = (found.get(f"backbone.model.{name}", 0) - gradient).norm()
        assert gap <= _TOLERANCE * (gradient.norm() + 0.01 * size), f"the gradient of {name} differs"
    if built.settings.task.type == "sft":
        _compare_answers(built.model.eval(), oracle.eval(), first_batch(built, count), rows)


def _is_seq2seq(model):
    return model.config.is_encoder_decoder and model.can_generate()


def _loss(oracle, backbone, rows):
    losses = []
    for row in rows:
        is_seq2seq = _is_seq2seq(oracle)
        arguments = backbone.arguments(row) | ({"labels": row["labels"]} if is_seq2seq else {})
        if oracle.config.model_type == "molmo2":  # In training it insists on what its processor gives for text.
            arguments.setdefault("mm_token_type_ids", torch.zeros_like(row["input_ids"]))
        logits = oracle(**arguments).logits[0].float()
        if logits.ndim == 1:
            labels, logits = row["labels" if "labels" in row else "label"], logits[None]
        else:
            labels = row["labels"][0]
            if backbone.transformers_heads.predicts_next and not is_seq2seq:
                labels = F.pad(labels[1:], (0, 1), value=IGNORE)
        losses.append(F.cross_entropy(logits, labels, reduction="none")[labels != IGNORE])
    return torch.cat(losses).mean()


def _compare_answers(model, oracle, batch, rows):
    options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "do_sample": False}
    answers = None
    for use_cache in (True, False):
        with suppress(Exception):
            prompts = map(model.backbone.arguments, rows)
            answers = [oracle.generate(**row, **options, use_cache=use_cache)[0, -_NEW_TOKENS:] for row in prompts]
            break
    if answers is None:  # transformers cannot generate with it, so there is nothing to compare.
        return
    # A decoder's prompts are padded on the left.
    order = (batch["attention_mask"] * (not _is_seq2seq(oracle))).argsort(dim=1, stable=True)
    prompts = Batch(
        {key: value.gather(1, order) if value.shape == order.shape else value for key, value in batch.items()}
    )
    prompts.shapes = batch.shapes
    assert model.generate(prompts, **options).tolist() == torch.stack(answers).tolist(), "the answers differ"
