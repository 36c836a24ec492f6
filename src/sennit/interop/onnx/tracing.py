"""Traces a network, with all that its task does to the outputs, into one ONNX graph."""

import io
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass
from torch import nn

from sennit.batch import Batch, Input
from sennit.errors import SennitError, first_line
from sennit.experiment.onnx_model import head_output
from sennit.interop.onnx.expressions import OPSET
from sennit.interop.task_protocols import HasGraphResults
from sennit.models import Network
from sennit.models.pretrained.quantizing import dequantize
from sennit.tasks.graph_results import GraphResult


class Traced(nn.Module):
    """Gives the task's results, and after them each head's own output, which `sennit.load` reads."""

    def __init__(self, network: Network, task: HasGraphResults, inputs: Mapping[str, Input]) -> None:
        super().__init__()
        self.network, self.task, self.inputs = network, task, inputs
        self.keys = [key for field_input in inputs.values() for key in field_input.keys]

    def results(self, tensors: Sequence[torch.Tensor]) -> tuple[dict[str, GraphResult], dict[str, torch.Tensor]]:
        output = Network.forward(self.network, Batch(dict(zip(self.keys, tensors, strict=True))))
        heads = {}
        for name in self.network.blueprint.heads:
            value = output[name]
            heads[head_output(name)] = next(iter(value["embeddings"].values())) if isinstance(value, dict) else value
        return self.task.graph_results(output), heads

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        results, heads = self.results(tensors)
        return *(result.values for result in results.values()), *(value.float().clone() for value in heads.values())


def make_plain(network: Network) -> None:
    """Leaves ordinary layers: nothing packed, no weight in 4 bits, and adapters merged."""
    for packed_body in network.backbone.packed_bodies():
        packed_body.set_packed(False)
    dequantize(network.backbone)
    for adapter in network.backbone.peft_models():
        adapter.merge_and_unload()


@torch.no_grad()
def trace(module: Traced, batch: Batch, varying: Collection[str]) -> tuple[ir.Model, dict[str, GraphResult]]:
    """`batch` has at least two rows. The fields in `varying` may have any length in their second dimension."""
    tensors, shapes = [], []
    for name, field_input in module.inputs.items():
        for key in field_input.keys:
            tensor, varies = batch[key], name in varying
            # A dimension of size 1 would be taken for a constant.
            tensors.append(tensor.repeat_interleave(2, 1) if varies and tensor.shape[1] == 1 else tensor.clone())
            shapes.append({0: "batch", 1: f"{name}_length"} if varies else {0: "batch"})
    results, heads = module.results(tensors)
    outputs = [f"{key}_result" if key in module.keys else key for key in [*results, *heads]]
    try:
        with _quietly():
            program = torch.onnx.export(
                module.eval(), (tensors,), dynamic_shapes=(shapes,), opset_version=OPSET, dynamo=True, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        message = f"torch cannot trace this {module.network.settings.type} model: {first_line(cause)[:300]}."
        fix = "choose another pretrained model, or deploy the run's model/ folder. --debug shows where it failed."
        raise SennitError("export-unsupported", message, fix) from error
    assert program
    graph = program.model.graph
    for value, name in zip([*graph.inputs, *graph.outputs], [*module.keys, *outputs], strict=True):
        value.name = name
    NameFixPass()(program.model)  # A field may be called "embedding" or "mean", as torch calls its nodes.
    return program.model, results


def drop_metadata(model: ir.Model) -> None:
    """Each node holds a stack trace, with the paths of the machine that it was traced on."""
    ClearMetadataAndDocStringPass()(model)


@contextmanager
def _quietly() -> Iterator[None]:
    """torch and onnxscript report what they pass over, and print a whole graph where they fail."""
    loggers = {
        logger: logger.level for logger in map(logging.getLogger, ("torch", "torch.onnx", "onnxscript", "onnx_ir"))
    }
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
