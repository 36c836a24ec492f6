"""Chooses the precision that a trained model answers in.

In bf16 a probability moves by up to 0.015 with the rows that share its batch, so `predict`, a server and an ONNX export
would each answer otherwise. A CPU therefore uses fp32, at up to a third of the speed, unless memory matters more.
"""

from sennit.experiment.saved import SavedModel
from sennit.training.devices import Compute

_LARGE_MODEL_BYTES = 10**9


def compute_for(saved: SavedModel, device: str, precision: str) -> Compute:
    compute = Compute.choose(device, precision)
    if precision != "auto":
        return compute
    is_small = sum(file.stat().st_size for file in saved.folder.glob("*.safetensors")) <= _LARGE_MODEL_BYTES
    if saved.about["precision"] == "fp32" or (compute.device.type == "cpu" and is_small):
        return Compute(compute.device, "fp32")
    return compute
