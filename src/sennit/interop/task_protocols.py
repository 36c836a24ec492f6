"""What the exporter asks of a task. Each protocol is optional."""

from typing import Protocol, runtime_checkable

from sennit.tasks.base import Outputs
from sennit.tasks.graph_results import GraphResult


@runtime_checkable
class Generates(Protocol):
    def generation_defaults(self) -> dict[str, object]:
        """Returns the keys of transformers' GenerationConfig under which the task predicts."""


@runtime_checkable
class HasActivation(Protocol):
    @property
    def uses_sigmoid(self) -> bool:
        """Tells whether each logit becomes a probability alone, though its head is not `independent`."""


@runtime_checkable
class HasExportLimits(Protocol):
    def export_limits(self) -> list[str]:
        """Returns what the task does to the model's outputs and an export does not, each as a clause."""


@runtime_checkable
class HasGraphResults(Protocol):
    def graph_results(self, output: Outputs) -> dict[str, GraphResult]:
        """Returns what `predict` gives, under the same keys, as tensors that can be traced."""
