"""Tensors in, tensors out. A model is told its sizes, and knows nothing of files."""

from sennit.models.base import Backbone, Blueprint
from sennit.models.network import Network

__all__ = ["Backbone", "Blueprint", "Network"]
