"""What is learned: losses, metrics and predictions, a module for each task."""

from sennit.tasks.base import Task, TrainStep

__all__ = ["Task", "TrainStep"]
