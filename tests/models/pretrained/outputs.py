"""One row of tokens, by which models are compared."""

import torch

IDS = torch.arange(5, 25)[None]


@torch.no_grad()
def logits_of(network):
    output = network.eval()({"input_ids": IDS, "attention_mask": torch.ones_like(IDS)})
    return output["logits"]
