"""One pad token, the same in tokenizer, model and generation config."""

from typing import Any

from sennit.errors import note

_MEANT_FOR_PADDING = ("<pad>", "[PAD]", "<|pad|>", "<|padding|>", "<|finetune_right_pad_id|>", "<|endoftext|>")


def align_padding(model: Any, tokenizer: Any) -> list[str]:
    """Makes a transformers model and its tokenizer agree on padding, and returns what was changed.

    A tokenizer without a pad token gets one that it already has, where there is one. If that is its end token, mask
    labels by position, never by id. The embedding table grows if the tokenizer has more ids, and never shrinks.
    """
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    changes = give_pad_token(tokenizer)
    changes += align_model(model, tokenizer.pad_token_id, max(tokenizer.get_vocab().values()) + 1)
    for change in changes:
        note("padding-aligned", f"{change}.")
    return changes


def give_pad_token(tokenizer: Any) -> list[str]:
    if tokenizer.pad_token_id is not None:
        return []
    known = tokenizer.get_added_vocab()
    token = next((token for token in _MEANT_FOR_PADDING if token in known), None) or tokenizer.eos_token or "<pad>"
    tokenizer.add_special_tokens({"pad_token": token})
    return [f"the tokenizer had no pad token, and now pads with {token} (id {tokenizer.pad_token_id})"]


def _grow(model: Any, vocab_size: int) -> None:
    from sennit.tying import has_own_head, untie

    own_rows = model.get_output_embeddings().weight.data if has_own_head(model) else None
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    if own_rows is not None and not has_own_head(model):
        untie(model.get_output_embeddings())
        model.get_output_embeddings().weight.data[: len(own_rows)] = own_rows


def align_model(model: Any, pad_id: int, vocab_size: int) -> list[str]:
    changes = []
    rows = model.get_input_embeddings().weight.shape[0]
    if rows < vocab_size:
        _grow(model, vocab_size)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            if table is not None:  # Random rows could outscore every known token.
                table.weight.data[rows:] = table.weight.data[:rows].mean(0)
        changes.append(f"the embedding table grew from {rows} to {vocab_size} rows, to hold the tokenizer's ids")
    text_config = model.config.get_text_config()
    holders = {"config": model.config, "generation_config": getattr(model, "generation_config", None)}
    holders |= {"config.text_config": text_config} if text_config is not model.config else {}
    for name, holder in holders.items():
        if holder is not None and (old := getattr(holder, "pad_token_id", None)) != pad_id:
            holder.pad_token_id = pad_id
            changes.append(f"{name}.pad_token_id was {old}, and is now {pad_id}")
    return changes
