"""The doctor for people with their own transformers model, tokenizer and DataLoader."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from sennit.doctor import own_batches, own_loader
from sennit.doctor.behaviour import difference, leaving_no_trace
from sennit.doctor.report import Report
from sennit.errors import Finding, first_line, listing
from sennit.training.nonfinite import tensors_in

_ALIGN = "call sennit.align_padding(model, tokenizer)."
_TEXTS = ["a short one", "and another that is a good deal longer than the first"]


def checkup(model: Any, tokenizer: Any = None, loader: Any = None) -> Report:
    """Look for what silently goes wrong in a hand-written loop. Model, tokenizer and loader are left as they were.

    A few batches are drawn from `loader`. One that can be read only once, such as a generator, is not touched.
    """
    report, tokenizer = Report(), getattr(tokenizer, "tokenizer", tokenizer)
    with leaving_no_trace(model), own_loader.keeping_state(loader):
        report.add(_weights(model))
        if tokenizer is not None and hasattr(model, "get_input_embeddings"):
            report.add(_agreement(model, tokenizer))
        batches = own_loader.draw(loader, report) if loader is not None else []
        report.coverage["batches"] = len(batches)
        for batch in batches:
            known = {finding.code for finding in report.findings}
            report.add(found for found in own_batches.inspect(batch, model, tokenizer) if found.code not in known)
        if batches and report.ok and isinstance(batches[0], Mapping):
            report.add(_trial(model, dict(batches[0]), report))
        elif not batches and report.ok and getattr(model, "main_input_name", "") == "input_ids" and _pads(tokenizer):
            with _unchanged(tokenizer):
                made = dict(tokenizer(_TEXTS, padding=True, return_tensors="pt"))
            report.add(found for found in _trial(model, made, report) if found.code == "batch-dependent")
    return report


def _pads(tokenizer: Any) -> bool:
    return getattr(tokenizer, "pad_token_id", None) is not None


@contextmanager
def _unchanged(tokenizer: Any) -> Iterator[None]:
    """A call leaves its padding switched on in the backend, from where it would be saved."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    padding, truncation = (backend.padding, backend.truncation) if backend else (None, None)
    yield
    if backend:
        backend.enable_padding(**padding) if padding else backend.no_padding()
        backend.enable_truncation(**truncation) if truncation else backend.no_truncation()


def _weights(model: Any) -> Iterator[Finding]:
    if half := [name for name, each in model.named_parameters() if each.requires_grad and each.element_size() == 2]:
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
        yield Finding("ids-beyond-table", "error", message, f"use the model's own tokenizer, or {_ALIGN}")
    elif ids < 0.9 * rows - 128:
        message = f"the tokenizer has {ids:,} ids, and the model was made for {rows:,}."
        yield Finding("tokenizer-mismatch", "warning", message, "load the tokenizer by the model's name.")
    if not _pads(tokenizer):
        yield Finding("pad-missing", "error", "the tokenizer has no pad token, so it cannot make batches.", _ALIGN)
    elif stated is None and pools_by_id:
        message = "the model's config has no pad id, so it cannot handle batch sizes > 1."
        yield Finding("pad-missing", "error", message, _ALIGN)
    elif stated is not None and stated != tokenizer.pad_token_id and not hasattr(model, "logit_scale"):
        message = f"the tokenizer pads with id {tokenizer.pad_token_id}, and the model's config says {stated}."
        yield Finding("pad-mismatch", "error" if pools_by_id else "warning", message, _ALIGN)


def _trial(model: Any, batch: dict[str, Any], report: Report) -> Iterator[Finding]:
    device = next(model.parameters()).device
    batch = {key: value.to(device) for key, value in batch.items() if isinstance(value, torch.Tensor)}
    accepted = inspect.signature(getattr(model, "get_base_model", lambda: model)().forward).parameters
    if hasattr(model, "logit_scale") and "return_loss" in accepted:
        batch["return_loss"] = True
    try:
        output = model.eval()(**batch)
    except Exception as error:  # That is what is being looked for.
        message = f"model(**batch) raises {type(error).__name__}: {first_line(error)}."
        yield Finding(
            "model-failed", "error", message, f"the batch has {listing(batch)}; check them against its forward."
        )
        return
    report.coverage["forward"] = True
    loss = getattr(output, "loss", None)
    ignored = [key for key in batch if key not in accepted]
    if isinstance(output, Mapping) and loss is None and "labels" in accepted:
        message = f"the model returns no loss{f', and ignores {listing(ignored)}' if ignored else ''}."
        yield Finding("loss-missing", "error" if ignored else "info", message, 'give the targets the key "labels".')
    elif loss is not None and not loss.isfinite().all():
        yield Finding(
            "loss-nonfinite", "error", "the loss of the first batch is not finite.", "check its inputs and labels."
        )
    elif loss is not None and loss.requires_grad:
        loss.sum().backward()
        idle = [name for name, each in model.named_parameters() if each.requires_grad and each.grad is None]
        if idle := [name for name in idle if "pooler" not in name and "mask_token" not in name]:
            message = f"{len(idle)} trainable weights get no gradient: {listing(idle, 3)}."
            yield Finding("no-gradient", "warning", message, "give the batch their input, or freeze them.")
    elif loss is not None:
        yield Finding("no-gradient", "error", "the loss depends on no trainable weight.", "unfreeze some.")
    yield from _alone(model, batch, output)


def _alone(model: Any, batch: dict[str, Any], output: Any) -> Iterator[Finding]:
    """The most padded row, without its padding and neighbours."""
    mask = batch.get("attention_mask")
    if mask is None or mask.ndim != 2 or mask.all() or hasattr(model, "logit_scale"):
        return
    if any(len(value) != len(mask) for value in batch.values()):
        return
    row = int(mask.sum(1).argmin())
    real = mask[row].bool()

    def own(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[row][real][None] if tensor.shape[:2] == mask.shape else tensor[row][None]

    def first(result: Any) -> torch.Tensor:
        return next(
            each for each in tensors_in(dict(result) if isinstance(result, Mapping) else result) if each.ndim
        ).detach()

    with torch.no_grad():
        alone = first(model(**{key: own(value) for key, value in batch.items() if "label" not in key}))
    together = first(output)
    together = together[row][None] if together.shape[1:] == alone.shape[1:] else own(together)
    if (gap := difference([alone], [together])) > (0.01 if alone.dtype == torch.float32 else 0.15):
        is_left = not real[0]
        cause = "padding on the left shifts its positions" if is_left else "padding reaches the result"
        fix = (
            'set tokenizer.padding_side = "right" for training.'
            if is_left
            else f"use the mask in pooling, and {_ALIGN}"
        )
        yield Finding("batch-dependent", "error", f"a row's output changes by {gap:.0%} in a batch: {cause}.", fix)
