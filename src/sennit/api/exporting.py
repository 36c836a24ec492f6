"""A trained model as a folder for transformers, peft or onnxruntime, compared with that model before it is kept."""

import gc
import json
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file, save_file

from sennit.api.onnx_export import export_onnx
from sennit.api.prediction import load
from sennit.api.pretrained import pretrained_name
from sennit.errors import ConfigError, Place, SennitError, log, quote
from sennit.experiment.onnx_model import refuse_onnx_folder
from sennit.experiment.saved import model_folder
from sennit.files import atomically, display, write_json
from sennit.interop.adapter_base import AdapterBase
from sennit.interop.export_check import check_export
from sennit.interop.export_preprocessing import write_preprocessing
from sennit.interop.export_probes import Reference, record_probes, weight_digests
from sennit.interop.export_rows import example_rows
from sennit.interop.model_card import write_card
from sennit.interop.task_protocols import Generates, HasActivation, HasExportLimits
from sennit.interop.transformers_usage import transformers_usage
from sennit.models import Network
from sennit.models.pretrained.loading import quietly
from sennit.models.pretrained.lora import plain_name
from sennit.models.pretrained.quantizing import dequantize
from sennit.tasks import Task


def export(
    run: str | Path,
    output: str | Path,
    *,
    merge: bool = True,
    trust_code: bool = False,
    format: Literal["transformers", "onnx"] = "transformers",
    int8: bool = False,
) -> Path:
    """Exports an `hf`, CLIP or SigLIP model for transformers. Without `merge`, a LoRA run gives its adapter alone.

    `onnx` takes any model that classifies, regresses, answers or embeds, and `int8` then makes its weights smaller.
    The folder is loaded and run on rows of the run's data. If it is another model, nothing is written.
    """
    _require_fitting_options(format, merge, int8)
    if not Path(run).exists() and (name := pretrained_name(run)):
        message = "is a pretrained model of the hub, and `export` takes a model that sennit trained."
        raise ConfigError("export-unsupported", message, "train it first, as model.name of a config.", Place(name))
    target, place, source = Path(output).resolve(), Place(display(output)), model_folder(run)
    refuse_onnx_folder(source)
    _require_vacant(target)
    with atomically(target, folder=True) as scratch:
        if format == "onnx":
            usage, measured = export_onnx(Path(run), scratch, int8, trust_code, place)
        else:
            reference = _write(run, scratch, merge, trust_code)
            gc.collect()  # The trained model is in cycles with its hooks, and two large models may not fit in memory.
            measured = check_export(scratch, reference, place)
            usage = transformers_usage(scratch, reference)
        write_card(scratch, source, target.name, usage, measured)
        _require_vacant(target)
        if target.exists():
            target.rmdir()
    log.info("Wrote %s.", display(output))
    return Path(output)


def _require_fitting_options(format: str, merge: bool, int8: bool) -> None:
    if format not in ("transformers", "onnx"):
        raise ConfigError("config-value", f"the format is {quote(format)}.", "choose `transformers` or `onnx`.")
    if int8 and format != "onnx":
        raise ConfigError("config-value", "--int8 is for ONNX exports.", "add --format onnx, or leave it out.")
    if not merge and format == "onnx":
        raise ConfigError("config-value", "an ONNX graph holds its adapters merged.", "leave out --adapter.")


def _require_vacant(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise SennitError("output-occupied", "is not empty.", "choose a new folder.", Place(display(target)))
    if target == Path.cwd():
        message = "is the working folder, and an export takes the place of its folder."
        raise SennitError("output-occupied", message, "name a new folder in it.", Place(str(target)))


def _write(run: str | Path, folder: Path, merge: bool, trust_code: bool) -> Reference:
    predictor = load(run, device="cpu", precision="fp32", trust_code=trust_code)
    if predictor.tasks:
        fix = "copy the run's model/ folder, or export a run of one task that starts from it with model.init_from."
        raise ConfigError("export-unsupported", "a model with `sets` has no class in transformers.", fix)
    model, task = predictor.network, predictor._task
    uses_sigmoid = isinstance(task, HasActivation) and task.uses_sigmoid
    checkpoint, adapters = model.backbone.checkpoint(), model.backbone.peft_models()
    if checkpoint is None:
        message = f"transformers has no class for a {model.settings.type} model."
        fix = "add --format onnx, or copy the run's model/ folder, which sennit.load opens anywhere."
        raise ConfigError("export-unsupported", message, fix)
    whole = checkpoint.model
    if not merge and [adapter.get_base_model() for adapter in adapters] != [whole]:
        message = "only an `hf` model with `lora` has an adapter of its own."
        raise ConfigError("export-unsupported", message, "leave out --adapter.")
    for packed_body in model.backbone.packed_bodies():
        packed_body.set_packed(False)
    with example_rows(Path(run), model, predictor.fields, trust_code) as rows:
        reference = record_probes(model, checkpoint, rows, uses_sigmoid)
    reference.limits += write_preprocessing(model, checkpoint, predictor.fields, folder)
    reference.limits += task.export_limits() if isinstance(task, HasExportLimits) else []
    _set_defaults(model, task, whole, uses_sigmoid)
    with quietly():
        if merge:
            dequantize(whole)
            for adapter in adapters:
                adapter.merge_and_unload()
            whole.save_pretrained(folder)
            reference.weights = weight_digests(whole)
        else:
            reference.base = AdapterBase.of(model, whole)
            reference.base.describe(folder)
            _write_adapter(whole, reference.base.name, adapters[0], folder)
    return reference


def _set_defaults(model: Network, task: Task, whole: Any, uses_sigmoid: bool) -> None:
    """Makes what sennit applies as it runs the model the exported model's own settings."""
    for packed_body in model.backbone.packed_bodies():
        packed_body.body.config.use_cache = True
    if uses_sigmoid:
        whole.config.problem_type = "multi_label_classification"
    if isinstance(task, Generates):
        for key, value in (task.generation_defaults() | {"use_cache": True}).items():
            setattr(whole.generation_config, key, value)


@torch.no_grad()
def _write_adapter(model: Any, base: str, adapter: Any, folder: Path) -> None:
    config = adapter.peft_config["default"]
    config.base_model_name_or_path = base
    adapter.save_pretrained(folder, save_embedding_layers=bool(config.trainable_token_indices))
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if layers := _layers_trained_whole(model):
        tensors = load_file(folder / "adapter_model.safetensors")
        for name, layer in layers.items():
            tensors |= {f"base_model.model.{name}.{key}": value.clone() for key, value in layer.state_dict().items()}
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
        stored = json.loads((folder / "adapter_config.json").read_text(encoding="utf-8"))
        stored["modules_to_save"] = [*(stored["modules_to_save"] or ()), *layers]
        write_json(folder / "adapter_config.json", stored)


def _layers_trained_whole(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Returns the new layers of a head, which trained beside the adapters and which peft does not know of."""
    layers = {}
    for name, layer in model.named_modules():
        is_plain = plain_name(name) == name and "lora_" not in name and not list(layer.children())
        if is_plain and any(weight.requires_grad for weight in layer.parameters()):
            layers[name] = layer
    return layers
