"""What is learned: losses, evaluation rows and predictions, a module for each task."""

from sennit.tasks.base import Task, TrainStep
from sennit.tasks.losses import Loss

__all__ = ["Loss", "Task", "TrainStep"]
