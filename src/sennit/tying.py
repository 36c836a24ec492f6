"""A vocabulary head that has weights of its own, though its model's config ties it to the embedding table.

transformers ties the head of every T5. It makes an exception only while it loads a checkpoint in which the two differ,
as Flan-T5's do. So whatever builds or resizes such a model has to part them again.
"""

from typing import Any

from torch import nn


def has_own_head(model: Any) -> bool:
    """Says whether a transformers model has a vocabulary head, and that is not its embedding table."""
    head = model.get_output_embeddings()
    return head is not None and head.weight is not model.get_input_embeddings().weight


def untie(module: nn.Module, key: str = "weight") -> None:
    """Gives a module its own copy of a parameter that it shares."""
    shared = module.get_parameter(key)
    setattr(module, key, nn.Parameter(shared.detach().clone(), shared.requires_grad))
