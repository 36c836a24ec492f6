"""What is learned: losses, evaluation rows and predictions, a module for each task."""

from sennit.tasks.base import Forward, Task, TrainStep
from sennit.tasks.losses import Loss

__all__ = ["Forward", "Loss", "Task", "TrainStep"]
