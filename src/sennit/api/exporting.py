"""A trained model as folders that plain transformers and peft load."""

from pathlib import Path
from typing import Any

from sennit.api.prediction import load
from sennit.data.fields.base import Field
from sennit.data.fields.chat import ChatField
from sennit.data.fields.image import ImageField
from sennit.data.fields.tokens import TokenField
from sennit.errors import ConfigError, Place, SennitError, log
from sennit.files import atomically, display, remove, write_json
from sennit.models.hf import Hf


def export(run: str | Path, output: str | Path, *, merge: bool = True, trust_code: bool = False) -> Path:
    """For `hf` models, and CLIP or SigLIP checkpoints. Without `merge`, a LoRA run gives its adapter alone."""
    output, predictor = Path(output), load(run, device="cpu", precision="fp32", trust_code=trust_code)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise SennitError("output-occupied", "is not empty.", "choose a new folder.", Place(display(output)))
    model: Any = predictor.model
    encoders = list(getattr(model, "encoders", {}).values())
    if isinstance(model, Hf):
        whole, adapters = model.model, list(model.adapted or ())
    elif model.settings.type == "dual_encoder" and model.settings.name:
        whole, adapters = encoders[0].checkpoint[0], [each.adapted[0] for each in encoders if each.settings.lora]
    else:
        message = f"transformers has no class for a {model.settings.type} model."
        raise ConfigError(
            "export-unsupported", message, "copy the run's model/ folder, which sennit.load opens anywhere."
        )
    if not merge and not (adapters and isinstance(model, Hf)):
        raise ConfigError(
            "export-unsupported", "only an `hf` model with `lora` has an adapter of its own.", "leave out --adapter."
        )
    for trunk in model.trunks():
        trunk.set_packed(False)
        trunk.body.config.use_cache = True
    remove(output)
    with atomically(output, folder=True) as scratch:
        for field in predictor.fields.values():
            _add_preprocessing(field, whole, scratch)
        if merge:
            for adapter in adapters:
                adapter.merge_and_unload()
            whole.save_pretrained(scratch)
        else:
            adapters[0].peft_config["default"].base_model_name_or_path = model.settings.name
            adapters[0].save_pretrained(
                scratch, save_embedding_layers=bool(adapters[0].peft_config["default"].trainable_token_indices)
            )
            whole.config.save_pretrained(scratch)
    log.info("Wrote %s.", display(output))
    return output


def _add_preprocessing(field: Field, model: Any, folder: Path) -> None:
    if isinstance(field, TokenField):
        field.save(folder)
        remove(folder / "sennit_tokenizer.json")
    if isinstance(field, ChatField):
        model.generation_config.eos_token_id, model.generation_config.use_cache = field.stop_ids, True
        if field.settings.template:
            (folder / "chat_template.jinja").write_text(field.settings.template, encoding="utf-8")
    if isinstance(field, ImageField) and field.settings.processor:
        field.save(folder)
    elif isinstance(field, ImageField) and field.settings.shape:
        own, (height, width) = field.settings, field.settings.shape
        sides, crops = {"height": height, "width": width}, own.fit == "crop" and height == width
        steps = {
            "size": {"shortest_edge": height} if crops else sides,
            "do_center_crop": crops,
            "crop_size": sides,
            "resample": 3,
        }
        values = {"image_processor_type": "CLIPImageProcessor", "image_mean": own.mean, "image_std": own.std}
        write_json(folder / "preprocessor_config.json", steps | values)
