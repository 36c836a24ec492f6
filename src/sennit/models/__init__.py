"""Tensors in, tensors out. A model is told its sizes, and knows nothing of files."""

from sennit.models.base import Blueprint, Model

__all__ = ["Blueprint", "Model"]
