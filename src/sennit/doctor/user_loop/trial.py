"""Runs one of a user's own batches through their model: is there a loss, a gradient, and the same output alone?"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from sennit.doctor.behaviour import difference
from sennit.doctor.report import Report
from sennit.errors import Finding, first_line, listing
from sennit.training.nonfinite import tensors_in

ALIGN = "call sennit.align_padding(model, tokenizer)."
_POSITIONS = ("start_positions", "end_positions")
_TOKEN_EXTRAS = ("token_type_ids", "special_tokens_mask", "offset_mapping", "position_ids", "length")


def forward_parameters(model: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(unwrapped(model).forward).parameters


def unwrapped(model: Any) -> Any:
    """Returns the model inside what torch.compile, data parallelism and peft put around it."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: _moved(part, device) for key, part in value.items()}
    if isinstance(value, list):
        return [_moved(part, device) for part in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value


def trial(model: Any, batch: Mapping[str, Any], report: Report) -> Iterator[Finding]:
    accepted = forward_parameters(model)
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    inputs = {key: value for key, value in batch.items() if isinstance(value, torch.Tensor) or key in accepted}
    inputs = _moved(inputs, device)
    if hasattr(model, "logit_scale") and "return_loss" in accepted:
        inputs["return_loss"] = True
    try:
        with torch.enable_grad():
            output = model.eval()(**inputs)
    except Exception as error:  # That is what is being looked for.
        yield _failed(inputs, accepted, error)
        return
    report.coverage["forward"] = True
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, torch.Tensor):
        yield from _gradients(model, loss)
    elif isinstance(output, Mapping):
        yield from _no_loss(model, batch, accepted)
    yield from _alone(model, inputs, output)


def _failed(inputs: Mapping[str, Any], accepted: Mapping[str, inspect.Parameter], error: Exception) -> Finding:
    message = f"model(**batch) raises {type(error).__name__}: {first_line(error)}."
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in accepted.values())
    lists = [key for key, value in inputs.items() if isinstance(value, list | tuple) and not list(tensors_in(value))]
    if not takes_any and (unknown := [key for key in inputs if key not in accepted]):
        fix = f"rename or leave out {listing(unknown)}: its forward takes {listing(accepted)}."
    elif lists:
        fix = f"make a tensor of {listing(lists)} in the collate function."
    else:
        shapes = [f"{key} {list(value.shape)}" for key, value in inputs.items() if isinstance(value, torch.Tensor)]
        fix = f"the batch has {', '.join(shapes) or 'no tensor'}; check them against its forward."
    return Finding("model-failed", "error", message, fix)


def _no_loss(model: Any, batch: Mapping[str, Any], accepted: Mapping[str, inspect.Parameter]) -> Iterator[Finding]:
    name = type(unwrapped(model)).__name__
    wanted = [key for key in accepted if key.endswith(("label", "labels")) or key in _POSITIONS]
    missing = [key for key in wanted if batch.get(key) is None]
    ignored = [key for key, value in batch.items() if key not in accepted and _could_be_targets(key, value)]
    if not wanted:
        if hasattr(model, "config") and (targets := [key for key in ignored if "label" in str(key)]):
            message = f"{name} returns no loss, and ignores {listing(targets)}: it has no head."
            fix = "load it with one, as AutoModelForSequenceClassification does, or compute a loss from its output."
            yield Finding("loss-missing", "warning", message, fix)
        return
    message = f"{name} returns no loss"
    message += f" without {listing(missing)}" if missing else ""
    message += f", and ignores {listing(ignored)}." if ignored else "."
    fix = _targets_fix(batch, wanted, missing, ignored)
    # A loop that has no targets in its batches may work out a loss of its own.
    yield Finding("loss-missing", "error" if ignored or missing != wanted else "warning", message, fix)


def _could_be_targets(key: Any, value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], int | float) and "label" in str(key)
    return isinstance(value, torch.Tensor) and key not in _TOKEN_EXTRAS


def _targets_fix(batch: Mapping[str, Any], wanted: list[str], missing: list[str], ignored: list[str]) -> str:
    order = next((key for key in ("next_sentence_label", "sentence_order_label") if key in wanted), None)
    if order and "labels" in wanted:
        return (
            f'it needs two targets. Give each pair\'s label the key "{order}", and the masked tokens the key "labels", '
            "in the shape of input_ids with -100 elsewhere, as DataCollatorForLanguageModeling makes them."
        )
    if not missing:
        return "compute the loss from its output."
    if "labels" in missing:
        return (
            'give the targets the key "labels", as a tensor.' if ignored else 'add the targets, with the key "labels".'
        )
    return f"add the targets, with the keys {listing(missing)}."


def _gradients(model: Any, loss: torch.Tensor) -> Iterator[Finding]:
    if not loss.isfinite().all():
        fix = "give each batch some labels that are not -100, and inputs without NaN."
        yield Finding("loss-nonfinite", "error", "the loss of the first batch is not finite.", fix)
    elif not loss.requires_grad:
        yield Finding("no-gradient", "error", "the loss depends on no trainable weight.", "unfreeze some.")
    else:
        loss.backward(torch.ones_like(loss))
        idle = [name for name, weight in model.named_parameters() if weight.requires_grad and weight.grad is None]
        if idle := [name for name in idle if "pooler" not in name and "mask_token" not in name]:
            message = f"{len(idle)} trainable weights get no gradient: {listing(idle, 3)}."
            yield Finding("no-gradient", "warning", message, "give the batch their input, or freeze them.")


def _alone(model: Any, batch: dict[str, Any], output: Any) -> Iterator[Finding]:
    """Takes the most padded row, without its padding and neighbours."""
    mask = batch.get("attention_mask")
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or mask.all() or hasattr(model, "logit_scale"):
        return
    if any(not isinstance(value, torch.Tensor) or value.shape[:1] != mask.shape[:1] for value in batch.values()):
        return
    row = int(mask.sum(1).argmin())
    real = mask[row].bool()
    if not real.any():
        return
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)

    def unpadded(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[row][real][None] if tensor.shape[:2] == mask.shape else tensor[row][None]

    def first(result: Any) -> torch.Tensor | None:
        tensors = tensors_in(dict(result) if isinstance(result, Mapping) else result)
        return next((tensor.detach() for tensor in tensors if tensor.ndim), None)

    inputs = {key: unpadded(value) for key, value in batch.items() if "label" not in key}
    if has_decoder:  # Its decoder reads the labels, which have a length of their own.
        inputs |= {key: value[row][None] for key, value in batch.items() if key.startswith(("label", "decoder"))}
    with torch.no_grad():
        alone, together = first(model(**inputs)), first(output)
    if alone is None or together is None or len(together) != len(mask):
        return
    together = together[row][None] if together.shape[1:] == alone.shape[1:] else unpadded(together)
    if (gap := difference([alone], [together])) > (0.01 if alone.dtype == torch.float32 else 0.15):
        is_left = not real[0]
        cause = "padding on the left shifts its positions" if is_left else "padding reaches the result"
        fix = (
            'set tokenizer.padding_side = "right" for training.' if is_left else f"use the mask in pooling, and {ALIGN}"
        )
        yield Finding("batch-dependent", "error", f"a row's output changes by {gap:.0%} in a batch: {cause}.", fix)
