"""Writes the folder of an ONNX export. experiment/onnx_model.py describes its files, and reads them."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from sennit import __version__
from sennit.batch import Batch
from sennit.data.fields.base import Field
from sennit.data.fields.exporting import ExportsToOnnx, OnnxSteps
from sennit.errors import ConfigError, listing
from sennit.experiment.onnx_model import ONNX_ABOUT, ONNX_FORMAT
from sennit.experiment.weight_files import ABOUT
from sennit.files import write_json
from sennit.interop.onnx import example
from sennit.interop.onnx.int8 import quantize
from sennit.interop.onnx.numbers import write_number_graph
from sennit.interop.onnx.pictures import write_picture_graph
from sennit.interop.onnx.tracing import Traced, drop_metadata, make_plain, trace
from sennit.interop.task_protocols import HasGraphResults
from sennit.models import Network
from sennit.models.heads import Embeddings
from sennit.tasks import Task

_GRAPH_WRITERS = {"image": write_picture_graph, "number": write_number_graph, "date": write_number_graph}
_LARGEST_FILE = 2**31 - 2**26
"""Protobuf holds 2 GB. Beyond that, the weights go into a file beside the graph."""


def require_exportable(network: Network, task: Task, fields: Mapping[str, Field]) -> None:
    fix = "deploy the run's model/ folder, which `predict`, `serve` and sennit.load take."
    if not isinstance(task, HasGraphResults):
        message = f"ONNX export is for classify, regress, vqa and contrastive, and the task is {task.settings.type}."
        fix = "leave out --format onnx, to export it for transformers." if network.backbone.checkpoint() else fix
        raise ConfigError("export-unsupported", message, fix)
    for name in network.inputs:
        field = fields[name]
        if not isinstance(field, ExportsToOnnx):
            message = f'ONNX export cannot describe how the {field.settings.type} field "{name}" prepares a row.'
            raise ConfigError("export-unsupported", message, fix)
        if settings := field.settings_without_onnx():
            message = f'ONNX export cannot carry out {listing(settings)} of the field "{name}".'
            raise ConfigError("export-unsupported", message, f"train without that setting, or {fix}")


class OnnxFolder:
    """Holds the traced graphs, so that they can be written in fp32, compared, and then written again in int8."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.about: dict[str, Any] = {"format": ONNX_FORMAT, "sennit": __version__, "int8": False, "graphs": []}
        self.quantities: set[str] = set()
        """The results that are in the user's units."""
        self._models: dict[str, ir.Model] = {}

    def write(self, source: Path, network: Network, task: Task, fields: Mapping[str, Field], batch: Batch) -> None:
        """`source` is the model folder. The network is changed for good: its adapters are merged."""
        assert isinstance(task, HasGraphResults)
        places = self._copy_settings(source, task)
        steps = {name: self._write_steps(fields[name], places[name]) for name in network.inputs}
        varying = [name for name in steps if steps[name].length_varies]
        make_plain(network)
        for file, names in self._fields_by_file(network, batch).items():
            inputs = {name: network.inputs[name] for name in names}
            self._models[file], results = trace(Traced(network, task, inputs), batch, varying)
            self.quantities |= {key for key, result in results.items() if result.is_quantity}
            described = {}
            for name, field_input in inputs.items():
                dtypes = {key: batch[key].numpy().dtype.name for key in field_input.keys}
                described[name] = {"file": None, **steps[name].settings, "inputs": dtypes}
            labels = {key: list(result.labels) for key, result in results.items()}
            self.about["graphs"].append({"file": file, "fields": described, "results": labels})
        shutil.copyfile(example.__file__, self.folder / "example.py")
        self._save()

    def to_int8(self) -> int:
        """Returns how many weight matrices it changed."""
        count = sum(map(quantize, self._models.values()))
        self.about["int8"] = bool(count)
        self._save()
        return count

    def _copy_settings(self, source: Path, task: Task) -> dict[str, Path]:
        """Copies all of a model folder but its weights, and returns the place of each field's files."""
        for name in ("fields", "plugins"):
            if (source / name).is_dir():
                shutil.copytree(source / name, self.folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        about = json.loads((source / ABOUT).read_bytes())
        write_json(self.folder / ABOUT, about | {"precision": "fp32", "decisions": dict(task.decisions)})
        return {name: self.folder / "fields" / str(at) for at, name in enumerate(about["fields"])}

    def _write_steps(self, field: Field, place: Path) -> OnnxSteps:
        assert isinstance(field, ExportsToOnnx)
        steps = field.onnx_steps()
        write_graph = _GRAPH_WRITERS.get(steps.settings["type"])
        if not write_graph and not steps.tokenizer:
            return steps
        place.mkdir(parents=True, exist_ok=True)
        file = place / ("prepare.onnx" if write_graph else "tokenizer.json")
        if write_graph:
            write_graph(steps.settings, file)
        elif steps.tokenizer:
            steps.tokenizer.save(str(file))
        return steps._replace(settings=steps.settings | {"file": file.relative_to(self.folder).as_posix()})

    @torch.no_grad()
    def _fields_by_file(self, network: Network, batch: Batch) -> dict[str, list[str]]:
        """A model of embeddings has a graph for each field, since each is wanted without the other."""
        head = next((name for name, spec in network.blueprint.heads.items() if isinstance(spec, Embeddings)), None)
        if head is None:
            return {"model.onnx": list(network.inputs)}
        output = Network.forward(network, batch)[head]
        self.about["similarity"] = {"scale": float(output["scale"]), "bias": float(output["bias"])}
        return {f"embed_{at}.onnx": [name] for at, name in enumerate(network.inputs)}

    def _save(self) -> None:
        for file, model in self._models.items():
            saved, weights = model.clone(), f"{file}.data"
            drop_metadata(saved)
            size = sum(
                value.const_value.nbytes for value in saved.graph.initializers.values() if value.const_value is not None
            )
            (self.folder / weights).unlink(missing_ok=True)
            ir.save(saved, self.folder / file, external_data=weights if size > _LARGEST_FILE else None)
        write_json(self.folder / ONNX_ABOUT, self.about)
