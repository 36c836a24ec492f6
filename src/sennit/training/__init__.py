"""The training loop, and what it needs to go on across devices, processes and interruptions."""

from sennit.training.callbacks import Callback

__all__ = ["Callback"]
