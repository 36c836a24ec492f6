"""The doctor for people with their own transformers model, tokenizer and DataLoader."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from sennit.doctor.behaviour import leaving_no_trace
from sennit.doctor.report import Report
from sennit.doctor.user_loop import batches as own_batches
from sennit.doctor.user_loop import loader as own_loader
from sennit.doctor.user_loop import pairs as own_pairs
from sennit.doctor.user_loop.trial import ALIGN, trial
from sennit.errors import ConfigError, Finding, first_line, listing

_TEXTS = ["a short one", "and another that is a good deal longer than the first"]


def checkup(model: Any, tokenizer: Any = None, loader: Any = None) -> Report:
    """Looks for what silently goes wrong in a hand-written loop. Model, tokenizer and loader stay as they were.

    A few batches are drawn from `loader`. One that can be read only once, such as a generator, is not touched.
    """
    if not isinstance(model, torch.nn.Module):
        message = f"checkup takes a torch model first, and was given a {type(model).__name__}."
        raise ConfigError("config-value", message, "call checkup(model, tokenizer, loader).")
    report, tokenizer = Report(), getattr(tokenizer, "tokenizer", tokenizer)
    batches: list[Any] = []
    with leaving_no_trace(model), own_loader.keeping_state(loader), _unchanged(tokenizer):
        with _attempt(report, "the model and its tokenizer"):
            report.add(_weights(model))
            if tokenizer is not None and hasattr(model, "get_input_embeddings"):
                report.add(_agreement(model, tokenizer))
        if loader is not None:
            with _attempt(report, "the loader"):
                rows = own_pairs.PAIRS if own_pairs.has_next_sentence_head(model) else 0
                batches = own_loader.draw(loader, report, rows)
                report.add(own_loader.repeats(loader, batches))
        report.coverage["batches"] = len(batches)
        with _attempt(report, "the batches"):
            for batch in batches:
                known = {finding.code for finding in report.findings}
                report.add(found for found in own_batches.inspect(batch, model, tokenizer) if found.code not in known)
        if report.ok:
            with _attempt(report, "the sentence pairs"):
                report.add(own_pairs.inspect(batches, model, tokenizer))
            with _attempt(report, "the model's output"):
                report.add(_trials(model, tokenizer, batches, report))
    return report


@contextmanager
def _attempt(report: Report, subject: str) -> Iterator[None]:
    """A user's objects can be of any kind. One that a check cannot read ends that check alone, which is said."""
    try:
        yield
    except Exception as error:
        message = f"{subject} could not be checked in full: {type(error).__name__}: {first_line(error)}."
        fix = "checkup knows transformers' models and tokenizers, and batches that map names to tensors."
        report.add([Finding("checkup-incomplete", "warning", message, fix)])


def _trials(model: Any, tokenizer: Any, batches: list[Any], report: Report) -> Iterator[Finding]:
    if batches and isinstance(batches[0], Mapping):
        yield from trial(model, batches[0], report)
    elif not batches and getattr(model, "main_input_name", "") == "input_ids" and _pads(tokenizer):
        made = tokenizer(_TEXTS, padding=True, return_tensors="pt")
        yield from (found for found in trial(model, made, report) if found.code == "batch-dependent")


def _pads(tokenizer: Any) -> bool:
    return getattr(tokenizer, "pad_token_id", None) is not None


@contextmanager
def _unchanged(tokenizer: Any) -> Iterator[None]:
    """A call leaves its padding switched on in the backend, from where it would be saved."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    padding, truncation = (backend.padding, backend.truncation) if backend else (None, None)
    try:
        yield
    finally:
        if backend:
            backend.enable_padding(**padding) if padding else backend.no_padding()
            backend.enable_truncation(**truncation) if truncation else backend.no_truncation()


def _weights(model: Any) -> Iterator[Finding]:
    half = [name for name, weight in model.named_parameters() if weight.requires_grad and weight.element_size() == 2]
    if half:
        message = (
            f"{len(half)} trainable weights are in half precision, where most updates round to nothing: "
            f"{listing(half, 2)}."
        )
        yield Finding("weights-half", "warning", message, "call model.float(), and train under torch.autocast.")


def _agreement(model: Any, tokenizer: Any) -> Iterator[Finding]:
    try:
        rows = model.get_input_embeddings().weight.shape[0]
    except (NotImplementedError, AttributeError):
        return
    ids, stated = max(tokenizer.get_vocab().values()) + 1, getattr(model.config.get_text_config(), "pad_token_id", None)
    pools_by_id = type(model).__name__.endswith("ForSequenceClassification") and hasattr(model, "score")
    if ids > rows:
        message = f"the tokenizer has {ids:,} ids, and the embedding table {rows:,} rows."
        yield Finding("ids-beyond-table", "error", message, f"use the model's own tokenizer, or {ALIGN}")
    elif ids < 0.9 * rows - 128:
        message = f"the tokenizer has {ids:,} ids, and the model was made for {rows:,}."
        yield Finding("tokenizer-mismatch", "warning", message, "load the tokenizer by the model's name.")
    if not _pads(tokenizer):
        yield Finding("pad-missing", "error", "the tokenizer has no pad token, so it cannot make batches.", ALIGN)
    elif stated is None and pools_by_id:
        message = "the model's config has no pad id, so it cannot handle batch sizes > 1."
        yield Finding("pad-missing", "error", message, ALIGN)
    elif stated is not None and stated != tokenizer.pad_token_id and not hasattr(model, "logit_scale"):
        message = f"the tokenizer pads with id {tokenizer.pad_token_id}, and the model's config says {stated}."
        yield Finding("pad-mismatch", "error" if pools_by_id else "warning", message, ALIGN)
