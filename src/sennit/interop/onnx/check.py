"""Compares an ONNX folder with what the trained model predicts for the same rows.

Given the fields' tensors, the two must agree, or the export is another model. Raw rows then go through example.py,
which differs where it reads a cell or a file otherwise than the fields do. That is measured and said.
"""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from sennit.batch import Batch
from sennit.data.fields.exporting import ExportsToOnnx
from sennit.data.sample import Sample
from sennit.errors import first_line
from sennit.experiment.onnx_model import OnnxBackbone
from sennit.experiment.saved import SavedModel
from sennit.interop.export_rows import Rows
from sennit.interop.onnx import example
from sennit.models import Network
from sennit.tasks import Task
from sennit.training.devices import Compute

Result = Mapping[str, Any]

TOLERANCE = 1e-4
"""In a probability or in a coordinate of an embedding, and for a quantity as a share of its largest value."""
_BATCH_SIZE, _ROWS_ALONE = 8, 2
_ABSENT: Any = object()
_FP32 = Compute(torch.device("cpu"), "fp32")


class UnreadRow(Exception):
    """Says which row example.py fails on, and why."""


class Difference(NamedTuple):
    largest: float
    changed_rows: int
    """How many have another label or answer."""

    @property
    def is_rounding(self) -> bool:
        return self.largest <= TOLERANCE and not self.changed_rows

    def __str__(self) -> str:
        changed = f", and {self.changed_rows} of the rows get another answer" if self.changed_rows else ""
        return f"by up to {self.largest:.1e}{changed}"


def difference(expected: Sequence[Result], found: Sequence[Result], quantities: Collection[str] = ()) -> Difference:
    """Compares under the keys of `found`. One that `predict` does not give counts as another answer."""
    largest, changed = 0.0, set()
    for key in found[0]:
        unit = max(abs(result.get(key, 0)) for result in expected) or 1 if key in quantities else 1
        for row, (result, other) in enumerate(zip(expected, found, strict=True)):
            ours, theirs = result.get(key, _ABSENT), other[key]
            if isinstance(ours, dict):  # Of many classes, `predict` lists the likeliest.
                labels = [label for label in ours if label in theirs]
                ours, theirs = [ours[label] for label in labels], [theirs[label] for label in labels]
            if np.size(ours) and np.asarray(ours).dtype.kind == "f":
                largest = max(largest, float(np.nan_to_num(np.abs(np.subtract(ours, theirs)), nan=np.inf).max()) / unit)
            elif ours != theirs:
                changed.add(row)
    return Difference(largest, len(changed))


@torch.no_grad()
def _predict(task: Task, network: Network, batches: Sequence[Batch]) -> list[Result]:
    return [result for batch in batches for result in task.predict(network, batch)]


@dataclass(frozen=True)
class Comparison:
    """Holds some rows, and what the trained model predicts for them in fp32."""

    task: Task
    rows: Rows
    batches: list[Batch]
    """The rows, padded together."""
    expected: list[Result]

    @classmethod
    def of(cls, task: Task, network: Network, rows: Rows) -> "Comparison":
        numbers = range(len(rows.batches))
        batches = [rows.joined(numbers[at : at + _BATCH_SIZE]) for at in numbers[::_BATCH_SIZE]]
        return cls(task, rows, batches, _predict(task, network, batches))

    def on_tensors(self, folder: Path, quantities: Collection[str]) -> Difference:
        """Runs the graphs on the padded batches, and the folder as `sennit.load` opens it on single rows."""
        network = SavedModel(folder, trust_code=True).model(self.task, False, _FP32)
        assert isinstance(network.backbone, OnnxBackbone)
        found = [result for batch in self.batches for result in _graph_results(network.backbone, batch)]
        together = difference(self.expected, found, quantities)
        alone = _predict(self.task, network, self.rows.batches[:_ROWS_ALONE])
        single = difference(self.expected, [*alone, *self.expected[len(alone) :]], quantities)
        return Difference(max(together.largest, single.largest), max(together.changed_rows, single.changed_rows))

    def from_raw_rows(
        self, folder: Path, graphs: Sequence[Mapping[str, Any]], quantities: Collection[str]
    ) -> Difference:
        """`graphs` are as in onnx.json. It raises UnreadRow where example.py fails."""
        fields = {name: field for graph in graphs for name, field in graph["fields"].items()}
        found = []
        try:
            for batch in self.rows.batches:
                (sample,) = batch.samples
                row = _raw_row(sample, fields)
                try:
                    parts = [example.predict(str(folder), row, graph) for graph in range(len(graphs))]
                except Exception as error:  # Pillow, the parsers and onnxruntime each refuse a row in their own ways.
                    raise UnreadRow(f"{sample.place}: {first_line(error)[:200]}") from error
                found.append(dict(ChainMap(*parts)))
        finally:
            example.session.cache_clear()
            example.tokenizer.cache_clear()
        return difference(self.expected, found, quantities)


def _raw_row(sample: Sample, described: Mapping[str, Mapping[str, Any]]) -> dict[str, object]:
    row: dict[str, object] = {}
    for name, field in sample.fields.items():
        assert isinstance(field, ExportsToOnnx)
        cells = field.onnx_row(sample)
        # A source may call its columns otherwise than the model does.
        row |= zip(described[name].get("columns", cells), cells.values(), strict=False)
    return row


def _graph_results(backbone: OnnxBackbone, batch: Batch) -> Sequence[Result]:
    results: list[dict[str, Any]] = [{} for _ in batch.samples]
    for graph in backbone.graphs:
        for (key, labels), values in zip(graph.results.items(), graph.run(batch), strict=False):
            for result, value in zip(results, values, strict=True):
                if labels and value.dtype.kind == "f":
                    result[key] = dict(zip(labels, value.tolist(), strict=True))
                else:
                    result[key] = (np.array(labels)[value] if labels else value).tolist()
    return results
