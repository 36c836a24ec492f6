"""What can be wrong with a batch from a user's own collate function."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from sennit.batch import IGNORE
from sennit.doctor.user_loop.trial import ALIGN
from sennit.errors import Finding


def inspect(batch: Any, model: Any, tokenizer: Any) -> Iterator[Finding]:
    if batch is None:
        yield Finding("batch-empty", "error", "a batch is None.", "return the batch from the collate function.")
        return
    named = _named(batch)
    yield from _shapes(named)
    tensors = {key: value for key, value in named.items() if isinstance(value, torch.Tensor)}
    for key, value in tensors.items():
        if not value.numel() or value.is_sparse or value.is_nested or key.endswith("mask"):  # A mask may add -inf.
            continue
        if value.is_floating_point() and not value.isfinite().all():
            yield Finding(
                "features-nonfinite", "error", f'"{key}" holds NaN or infinity.', "mend or remove those rows."
            )
        elif ("pixel_values" in key and value.ndim > 1) or (value.ndim == 4 and value.shape[1] == 3):
            yield from _pixels(key, value)
    if "input_ids" in tensors and tensors["input_ids"].ndim == 2 and tensors["input_ids"].numel():
        yield from _tokens(tensors, model, tokenizer)


def _named(batch: Any) -> dict[str, Any]:
    if isinstance(batch, Mapping):
        return {str(key): value for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return {f"item {at}": value for at, value in enumerate(batch)}
    return {"the batch": batch} if isinstance(batch, torch.Tensor) else dict(getattr(batch, "__dict__", {}))


def _shapes(named: dict[str, Any]) -> Iterator[Finding]:
    for key, value in named.items():
        if isinstance(value, list) and value and _holds_numbers(value[0]):
            if all(getattr(part, "ndim", 0) == 1 and part.shape == value[0].shape for part in value):
                message = (
                    f'"{key}" is a list of {len(value)} tensors: the default collate turns Python lists on their side.'
                )
                yield Finding("batch-transposed", "error", message, "return a tensor from the dataset, not a list.")
            else:
                message = f'"{key}" is a list, not one padded tensor.'
                yield Finding("batch-ragged", "error", message, "pad in the collate function, as tokenizer.pad does.")
        elif key.endswith(("input_ids", "attention_mask")) and getattr(value, "ndim", 0) == 3 and value.shape[1] == 1:
            message = f'"{key}" has the shape {list(value.shape)}: each sample was tokenised as a batch of one.'
            yield Finding("batch-extra-dimension", "error", message, "take [0] of each tensor in the dataset.")
    sizes = {key: len(value) for key, value in named.items() if isinstance(value, torch.Tensor) and value.ndim}
    is_flat = any(key.endswith(("grid_thw", "image_sizes", "pixel_attention_mask")) for key in named)
    has_placeholders = "labels" in named and getattr(named["labels"], "ndim", 0) == 2 and "input_ids" in named
    if is_flat or has_placeholders:  # A vision-language model lists images apart from rows.
        sizes = {key: size for key, size in sizes.items() if not key.startswith(("pixel", "image", "video"))}
    if len(Counter(sizes.values())) > 1:
        message = f"the batch sizes differ: {', '.join(f'{key} has {size}' for key, size in sizes.items())}."
        yield Finding(
            "batch-size-mismatch", "error", message, "when one part of a sample is dropped, drop the others too."
        )


def _holds_numbers(value: Any) -> bool:
    """Lists of words or answers ride along in a batch, and need no padding."""
    if isinstance(value, list):
        return bool(value) and (isinstance(value[0], int | float) or _holds_numbers(value[0]))
    return isinstance(value, torch.Tensor)


def _pixels(key: str, value: torch.Tensor) -> Iterator[Finding]:
    spread = float(value.float().std((-1, -2)).max())
    if value.max() > 50:
        message = f'"{key}" reaches {float(value.max()):.0f}, so it was never scaled to 0..1.'
        yield Finding(
            "pixels-scale",
            "error" if value.is_floating_point() else "warning",
            message,
            "divide by 255, then normalise.",
        )
    elif 0 < spread < 0.012:
        message = f'"{key}" varies by only {spread:.4f} within a picture, as it does when it is divided by 255 twice.'
        yield Finding("pixels-scale", "error", message, "drop ToTensor, or pass do_rescale=False to the processor.")


def _tokens(tensors: dict[str, torch.Tensor], model: Any, tokenizer: Any) -> Iterator[Finding]:
    ids, mask, labels = tensors["input_ids"], tensors.get("attention_mask"), tensors.get("labels")
    pad, bos, eos = (getattr(tokenizer, f"{role}_token_id", None) for role in ("pad", "bos", "eos"))
    config: Any = getattr(model, "config", None)
    rows = getattr(config.get_text_config(), "vocab_size", None) if hasattr(config, "get_text_config") else None
    if rows and ids.max() >= rows:
        message = f'"input_ids" holds {int(ids.max()):,}, and the embedding table has {rows:,} rows.'
        is_the_tokenizers = hasattr(tokenizer, "get_vocab") and ids.max() <= max(tokenizer.get_vocab().values())
        fix = ALIGN if is_the_tokenizers else "tokenise with the model's own tokenizer."
        yield Finding("ids-beyond-table", "error", message, fix)
    reads_padding = str(getattr(config, "model_type", "")).startswith("siglip")
    if reads_padding and ids.shape[1] != (length := config.get_text_config().max_position_embeddings):
        message = f"SigLIP was trained on rows of {length} tokens, and these have {ids.shape[1]}."
        fix = f'tokenise with padding="max_length", max_length={length}, truncation=True.'
        yield Finding("padding-length", "error", message, fix)
    if mask is None and not reads_padding and pad is not None and pad != eos and (ids == pad).any():
        yield Finding(
            "mask-missing",
            "error",
            "the rows are padded, and there is no attention_mask.",
            "put the tokenizer's into the batch.",
        )
    real = mask.bool() if mask is not None and mask.shape == ids.shape else torch.ones_like(ids, dtype=torch.bool)
    start = getattr(tokenizer, "cls_token_id", None) if bos is None else bos
    if start is not None and any(row[kept][:2].tolist() == [start] * 2 for row, kept in zip(ids, real, strict=True)):
        message = "rows begin with two start tokens, one from the template and one from the tokenizer."
        yield Finding("start-doubled", "warning", message, "tokenise rendered text with add_special_tokens=False.")
    has_decoder = getattr(config, "is_encoder_decoder", False)  # Its labels are another text, of any length.
    if labels is not None and not has_decoder and labels.shape == ids.shape and not labels.is_floating_point():
        yield from _labels(ids, real, labels, eos, bool(getattr(model, "can_generate", bool)()), tokenizer)


def _labels(
    ids: torch.Tensor, real: torch.Tensor, labels: torch.Tensor, eos: int | None, generates: bool, tokenizer: Any
) -> Iterator[Finding]:
    trained = labels != IGNORE
    if (trained & ~real).any():
        yield Finding(
            "padding-trained",
            "error",
            "padding has labels, so the loss is mostly about it.",
            "set labels[attention_mask == 0] = -100.",
        )
    if not generates:
        return
    if not trained.any(1).all():
        message = "a row has no token to train: its answer was cut off or never marked."
        yield Finding("chat-no-answer", "warning", message, "raise max_length, and check the mask.")
    both = trained[:, :-1] & real[:, 1:]
    if both.any() and (labels[:, :-1] == ids[:, 1:])[both].all() and not (labels == ids)[trained].all():
        yield Finding(
            "labels-shifted",
            "error",
            "the labels are shifted already, and the model shifts them again.",
            "use a copy of input_ids as labels, with labels[attention_mask == 0] = -100.",
        )
    stops = {eos, *getattr(tokenizer, "added_tokens_decoder", {})} - {
        None,
        getattr(tokenizer, "bos_token_id", None),
    } | {eos}
    if eos is not None and trained.any() and not any(label in stops for label in labels[trained & real].tolist()):
        is_masked = (ids[real] == eos).any()
        cause = "the end token is masked along with the padding" if is_masked else "no row has an end token"
        fix = (
            "mask labels by attention_mask, not by the pad id." if is_masked else "append the end token to each answer."
        )
        yield Finding(
            "stop-untrained", "error" if is_masked else "warning", f"{cause}, so the model will not learn to stop.", fix
        )
