"""The head for masked words that a BERT's checkpoint may hold beside the BERT."""

import torch
from torch import nn

from sennit.errors import log
from sennit.models.pretrained.hub import quietly


@torch.no_grad()
def load_word_layers(layers: nn.Sequential, name: str) -> list[nn.Parameter]:
    """Fills a linear layer, a norm and a decoder from the checkpoint, and returns the weights that it had.

    Without a head in the checkpoint, the layers start so that a state scores highest for the words that it is like.
    """
    from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForMaskedLM

    dense, _, decoder = _with_weights(layers)
    nn.init.eye_(dense.weight)
    for bias in (dense.bias, decoder.bias):
        nn.init.zeros_(bias)
    with quietly():
        if type(AutoConfig.from_pretrained(name)) not in MODEL_FOR_MASKED_LM_MAPPING:
            return []
        model, loading = AutoModelForMaskedLM.from_pretrained(name, output_loading_info=True)
    if loading["missing_keys"]:
        log.info("%s holds no head for masked words, so that starts new.", name)
        return []
    heads = nn.ModuleList(part for part in model.children() if part is not model.base_model)
    for target, source in zip(_with_weights(layers), _with_weights(heads), strict=True):
        rows = len(source.weight)  # Added tokens come after these.
        target.weight[:rows], target.bias[:rows] = source.weight, source.bias
    return list(layers.parameters())


def _with_weights(head: nn.Module) -> list[nn.Linear | nn.LayerNorm]:
    dense, decoder = (module for module in head.modules() if isinstance(module, nn.Linear))
    (norm,) = (module for module in head.modules() if isinstance(module, nn.LayerNorm))
    return [dense, norm, decoder]
