"""Runs one architecture through sennit, and compares it with transformers on each row alone."""

import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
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
        oracle, has_images = save_small(auto, model_type, folder := Path("model").resolve())
    except Unbuildable as error:
        return Outcome(UNBUILT, detail=str(error))
    try:
        built = experiment(_config(auto, str(folder), has_images))
        compare(built, oracle)
    except Unbuildable as error:
        return Outcome(UNBUILT, detail=str(error))
    except SennitError as error:
        if error.findings[0].code != "model-unfit":
            raise
        return Outcome(REFUSED, has_images, error.findings[0].message)
    route = max(built.model.backbone.packed_body.verdicts.values())
    return Outcome({Route.ALONE: ALONE, Route.PADDED: PLAIN}.get(route, SHORTCUTS), has_images, route.name)


def _config(auto, folder, has_images):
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
        task, fields = "sft", {"chat": {"max_length": 2048} if has_images else {"max_length": 128, "processor": None}}
    for at, size in ((1, (56, 84, 3)), (3, (112, 56, 3))) if has_images else ():
        Image.fromarray(np.random.default_rng(at).integers(0, 255, size, np.uint8)).save(f"{at}.png")
        rows[at]["image"] = f"{at}.png"
    return language_config(task, folder, write_rows("rows.jsonl", rows), data__val=None, data__fields=fields)


def compare(built, oracle, count=4):
    """Asserts that the first rows have the oracle's loss and gradients, and for a decoder its answers."""
    backbone = built.model.backbone
    rows = [built.feed("train").batch(built.samples("train").pick([row])) for row in range(count)]
    try:
        with torch.no_grad():
            first_losses = [_loss(oracle.train(mode), backbone, rows[:1]) for mode in (True, False)]
        training = bool(torch.isclose(*first_losses))  # Some models are random in training, even without dropout.
        expected = _loss(oracle.train(training), backbone, rows)
        expected.backward()
    except Exception as error:
        raise Unbuildable(f"{type(error).__name__}: {error}"[:150]) from error
    loss, found = gradients(built, count=count, training=training)
    assert abs(loss - expected.item()) < 1e-4 * max(1, loss), f"the loss is {loss}, not {expected.item()}"
    wanted = {name: weight.grad for name, weight in oracle.named_parameters() if weight.grad is not None}
    size = torch.nn.utils.get_total_norm(list(wanted.values()))
    for name, gradient in wanted.items():
        gap = (found.get(f"backbone.model.{name}", 0) - gradient).norm()
        assert gap <= _TOLERANCE * (gradient.norm() + 0.01 * size), f"the gradient of {name} differs"
    if built.settings.task.type == "sft":
        _compare_answers(built.model.eval(), oracle.eval(), first_batch(built, count), rows)


def _loss(oracle, backbone, rows):
    losses = []
    for row in rows:
        logits = oracle(**backbone.arguments(row)).logits[0].float()
        if logits.ndim == 1:
            labels, logits = row["labels" if "labels" in row else "label"], logits[None]
        else:
            labels = row["labels"][0]
            labels = F.pad(labels[1:], (0, 1), value=IGNORE) if backbone.transformers_heads.predicts_next else labels
        losses.append(F.cross_entropy(logits, labels, reduction="none")[labels != IGNORE])
    return torch.cat(losses).mean()


def _compare_answers(model, oracle, batch, rows):
    options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "do_sample": False}
    try:
        answers = [oracle.generate(**model.backbone.arguments(row), **options)[0, -_NEW_TOKENS:] for row in rows]
    except Exception:  # transformers cannot generate with it, so there is nothing to compare.
        return
    order = batch["attention_mask"].argsort(dim=1, stable=True)  # It moves the padding to the left.
    prompts = Batch(
        {key: value.gather(1, order) if value.shape == order.shape else value for key, value in batch.items()}
    )
    prompts.shapes = batch.shapes
    assert model.generate(prompts, **options).tolist() == torch.stack(answers).tolist(), "the answers differ"
