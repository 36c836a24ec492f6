"""A model's fields as the tokenizer and processor files of transformers, and what those files cannot say."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from sennit.data.fields.chat.field import ChatField
from sennit.data.fields.clips.video import VideoField
from sennit.data.fields.image.field import ImageField
from sennit.data.fields.text.tokens import TokenField
from sennit.errors import listing
from sennit.files import remove, write_json
from sennit.models.backbones.hf import Hf
from sennit.models.pretrained.preprocessing import PADDING_PROCESSOR

if TYPE_CHECKING:
    from sennit.api.prediction import Predictor

_FOR_IMAGES, _FOR_CLIPS = "CLIPImageProcessor", "VideoMAEImageProcessor"


def write_preprocessing(predictor: "Predictor", folder: Path) -> list[str]:
    """Returns what sennit does to a row and transformers will not, each as a clause."""
    model, limits = predictor.model, []
    for name, given in model.inputs.items():
        field = predictor.fields[name]
        if isinstance(field, ChatField):
            limits += _write_chat(field, folder)
        elif isinstance(field, TokenField):
            _write_tokenizer(field, _token_inputs(model, name), folder)
        elif isinstance(field, ImageField):
            limits += _write_image(field, folder)
        elif isinstance(field, VideoField):
            limits += _write_video(field, isinstance(model.backbone, Hf), folder)
        else:
            limits.append(f'transformers has no processor for the {given.modality} field "{name}"')
        if not isinstance(model.backbone, Hf) and getattr(
            model.get_submodule(f"backbone.encoders.{name}"), "options", None
        ):
            limits.append("the images are not of the checkpoint's size, so calls need interpolate_pos_encoding=True")
    heads = getattr(predictor._task, "labels", {})
    if len(heads) > 1:
        limits.append(f"the logits of {listing(heads)} stand side by side, and each needs a softmax of its own")
    return limits


def _token_inputs(model: Any, field: str) -> list[str]:
    """The tokenizer's outputs that the model was given in training."""
    given = model.inputs[field]
    keys = [key.removeprefix(given.prefix) for key in given.keys]
    config = model.model.config if isinstance(model.backbone, Hf) else model.encoders[field].body.config
    if config.model_type.startswith("siglip"):
        return ["input_ids"]
    return [key for key in keys if key != "token_type_ids" or (getattr(config, "type_vocab_size", 0) or 0) > 1]


def _save_tokenizer(field: TokenField, folder: Path, **settings: Any) -> None:
    field.save(folder)
    remove(folder / "sennit_tokenizer.json")
    path = folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text(encoding="utf-8")) | settings)


def _write_tokenizer(field: TokenField, inputs: list[str], folder: Path) -> None:
    sides = {"padding_side": "right", "truncation_side": "right"}
    _save_tokenizer(field, folder, model_max_length=field.max_length, model_input_names=inputs, **sides)


def _write_chat(field: ChatField, folder: Path) -> list[str]:
    """A prompt is not cut when the model answers it, so `max_length` is left as the tokenizer has it."""
    from transformers import AutoProcessor

    settings, limits = field.settings, []
    _save_tokenizer(field, folder, padding_side="left")
    processor: Any = settings.processor and AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    template = settings.template or (processor.chat_template if processor else field.tokenizer.full.get_chat_template())
    if settings.system:
        content = [{"type": "text", "text": settings.system}] if processor else settings.system
        message = json.dumps({"role": "system", "content": content}, ensure_ascii=False)
        template = (
            "{% if messages[0]['role'] != 'system' %}{% set messages = [" + message + "] + messages %}{% endif %}"
        ) + template
    for key, value in settings.processor_options.items() if processor else ():
        holders = [part for part in (processor, processor.image_processor) if hasattr(part, key)]
        for holder in holders:
            setattr(holder, key, value)
        if not holders:
            limits.append(f"the processor cannot store the option `{key}`, which each call must pass")
    if processor and settings.processor_options:
        processor.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return limits


def _write_image(field: ImageField, folder: Path) -> list[str]:
    settings, limits = field.settings, []
    if settings.transform:
        limits.append(f"transformers cannot run the `transform` {Path(settings.transform).name}")
    is_resized_later = settings.shape and not settings.processor and (settings.presize or 0) >= max(settings.shape)
    if settings.presize and not is_resized_later:
        limits.append(f"transformers cannot first shrink an image to the `presize` of {settings.presize}")
    if settings.processor:
        field.save(folder)
        return limits
    return limits + _write_pixel_settings(settings, _FOR_IMAGES, folder)


def _write_video(field: VideoField, is_video_model: bool, folder: Path) -> list[str]:
    settings = field.settings
    limits = _write_pixel_settings(settings, _FOR_CLIPS if is_video_model else _FOR_IMAGES, folder)
    frames = f"the caller must take the middle frames of {settings.frames} equal stretches of a clip"
    return [*limits, frames if is_video_model else f"{frames}, and average their features"]


def _write_pixel_settings(settings: Any, kind: str, folder: Path) -> list[str]:
    steps = {"image_processor_type": kind, "image_mean": settings.mean, "image_std": settings.std}
    steps |= {"resample": int(Image.Resampling.BICUBIC), "do_resize": bool(settings.shape), "do_center_crop": False}
    limits = []
    if settings.shape:
        height, width = settings.shape
        steps["size"] = steps["crop_size"] = {"height": height, "width": width}
        if settings.fit == "crop" and height == width:
            steps |= {"size": {"shortest_edge": height}, "do_center_crop": True}
        elif settings.fit == "pad" and height == width and kind == _FOR_IMAGES:
            steps |= {"image_processor_type": PADDING_PROCESSOR, "do_pad": True, "min_size": 1}
        elif settings.fit != "stretch":
            limits.append(f"transformers has no `fit: {settings.fit}` to {height} x {width} here, so it stretches")
    write_json(folder / "preprocessor_config.json", steps)
    return limits
