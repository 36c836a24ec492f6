"""The folder of an ONNX export, opened as a Network whose backbone runs in onnxruntime.

onnx.json      the format version, and for each graph how its fields prepare a row and what its results are called
model.onnx     the fields' arrays -> the task's results, and then each head's output; of embeddings, embed_N.onnx
model.json     as in a model folder, with the task's decisions
fields/N/      a tokenizer, or prepare.onnx, which fits a picture or scales numbers
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sennit.batch import Batch
from sennit.errors import Place, SennitError, first_line, require
from sennit.files import display, read_versioned
from sennit.models import Backbone, Blueprint
from sennit.models.base import ModelSettings
from sennit.models.heads import Embeddings
from sennit.models.states import States

ONNX_ABOUT, ONNX_FORMAT = "onnx.json", 1
_ONLY_FATAL = 4


def is_onnx_folder(folder: Path) -> bool:
    return (folder / ONNX_ABOUT).is_file()


def refuse_onnx_folder(folder: Path) -> None:
    """For what needs torch's weights."""
    if is_onnx_folder(folder):
        message = "is an ONNX export, which can only predict."
        raise SennitError("run-missing", message, "give the run that it was exported from.", Place(display(folder)))


def head_output(head: str) -> str:
    return f"{head}.head"


class OnnxGraph:
    def __init__(self, folder: Path, about: Mapping[str, Any]) -> None:
        runtime = require("onnxruntime", "onnx")
        self.fields: list[str] = list(about["fields"])
        self.keys = [key for field in about["fields"].values() for key in field["inputs"]]
        self.results: dict[str, list[str | int]] = about["results"]
        self._place = Place(display(folder / about["file"]))
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _ONLY_FATAL
        try:
            self._session = runtime.InferenceSession(folder / about["file"], options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            message = f"cannot be loaded by onnxruntime {runtime.__version__}: {first_line(error)[:300]}."
            fix = "export it again, or upgrade onnxruntime."
            raise SennitError("file-damaged", message, fix, self._place) from error

    def run(self, batch: Batch, outputs: list[str] | None = None) -> list[np.ndarray]:
        try:
            return self._session.run(outputs, {key: batch[key].cpu().numpy() for key in self.keys})
        except Exception as error:
            message = f"fails on these rows: {' '.join(str(error).split())[:300]}."
            fix = "keep the fields' sizes as they were exported."
            raise SennitError("model-failed", message, fix, self._place) from error


class OnnxBackbone(Backbone):
    """Every head comes attached, with the ensemble blended into its output."""

    def __init__(self, settings: ModelSettings, blueprint: Blueprint, folder: Path) -> None:
        super().__init__(settings, blueprint)
        about = read_versioned(folder / ONNX_ABOUT, ONNX_FORMAT)
        self.attached_heads = tuple(blueprint.heads)
        self.graphs = [OnnxGraph(folder, graph) for graph in about["graphs"]]
        self._similarity: dict[str, float] = about.get("similarity", {})

    def forward(self, batch: Batch) -> States:
        device = next(value.device for value in batch.values() if isinstance(value, torch.Tensor))
        heads = self.blueprint.heads
        names = list(map(head_output, heads))

        def run(graph: OnnxGraph) -> list[torch.Tensor]:
            return [torch.from_numpy(array).to(device) for array in graph.run(batch, names)]

        if not any(isinstance(spec, Embeddings) for spec in heads.values()):
            return States(outputs=dict(zip(heads, run(self.graphs[0]), strict=True)))
        embeddings = {graph.fields[0]: run(graph)[0] for graph in self.graphs if graph.keys[0] in batch}
        constants = {key: torch.tensor(value, device=device) for key, value in self._similarity.items()}
        return States(outputs={name: {"embeddings": embeddings, **constants} for name in heads})
