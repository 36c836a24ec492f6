"""Heads turn a backbone's states into the outputs of one target. A task describes those that it needs."""

from sennit.models.heads.base import HeadSpec, UnfitBackbone
from sennit.models.heads.embeddings import Embeddings
from sennit.models.heads.logits import Logits
from sennit.models.heads.token_logits import TokenLogits

__all__ = ["Embeddings", "HeadSpec", "Logits", "TokenLogits", "UnfitBackbone"]
