"""Saves a small random checkpoint of any architecture, with a tokenizer, and a processor where one can be made."""

import inspect
import math
import re
import shutil
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
import transformers
from PIL import Image
from transformers.models.auto import modeling_auto

from tests import tiny
from tests.models.sweep.small_configs import RECIPES, VISION, small_config

MAPPINGS = {
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
_MOST_PARAMETERS, _MOST_IMAGE_TOKENS, _MOST_PIXELS = 30_000_000, 1500, 2_500_000
_SPARE_IDS = 64
_ROLES = (
    *("image", "video", "audio", "boi", "eoi", "boa", "eoa", "start_image", "end_image", "context_image"),
    *("image_start", "image_end", "image_boundary", "img_line_break"),
)
_TEMPLATE = tiny.CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else 'PICTURE' }}{% endfor %}{% endif %}",
)
_PARTS = {
    "image_processor": transformers.IMAGE_PROCESSOR_MAPPING,
    "video_processor": transformers.VIDEO_PROCESSOR_MAPPING,
    "feature_extractor": transformers.FEATURE_EXTRACTOR_MAPPING,
}
# Some well-known models' default processors do not fit their default configs.
_PROCESSORS = {
    "gemma3": {"image_seq_length": 4},
    "idefics3": {"image_seq_len": 4},
}
_IMAGE_PROCESSORS = {
    "idefics3": {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}},
    "chameleon": {"size": {"shortest_edge": 64}, "crop_size": 64},
    "llava_onevision": {"image_grid_pinpoints": [[56, 112], [112, 56]]},
    "internvl": {"max_patches": 1},
    "llama4": {"max_patches": 1},
    "paligemma": {"image_seq_length": 256},
}


class Unbuildable(Exception):
    """transformers alone cannot build it small, or cannot run it."""


class Small(NamedTuple):
    model: transformers.PreTrainedModel
    """As transformers loads it from the folder."""
    takes_images: bool
    takes_text_alone: bool
    template: str | None
    """The chat template, where the processor's class has no place for one."""
    obstacles: str
    """What transformers raised at the sizes that were given up."""


def architectures():
    """Lists (auto class, model type). sennit opens whatever can see images through the class for images and text."""
    with_images = MAPPINGS["AutoModelForImageTextToText"]
    return [
        (auto, model_type)
        for auto, mapping in MAPPINGS.items()
        for model_type in mapping
        if not (auto == "AutoModelForCausalLM" and model_type in with_images)
    ]


def save_small(auto, model_type, folder):
    """Prefers a size at which the model takes images, if it can take any."""
    is_chat = auto in ("AutoModelForCausalLM", "AutoModelForImageTextToText")
    tokenizer = _chat_tokenizer(model_type) if is_chat else tiny.word_tokenizer()
    processor, causes = None, []
    if is_chat and (auto == "AutoModelForImageTextToText" or "vision_config" in _parts(model_type)):
        with _noting(causes):
            processor = _processor(model_type, tokenizer)
    tokens = _token_settings(tokenizer, processor, is_chat)
    for with_images in (True, False) if processor else (False,):
        for recipe in RECIPES:
            with _noting(causes), torch.no_grad():
                config = small_config(model_type, tokens, **recipe)
                model = _randomised(getattr(transformers, auto), config)
                mark = _image_mark(model, processor) if with_images else None
                text_causes = []
                with _noting(text_causes):
                    _run_on_text(model, tokenizer)
                assert with_images or not text_causes, text_causes[0]
                shutil.rmtree(folder, ignore_errors=True)
                tokenizer.save_pretrained(folder)
                template = None
                if with_images:
                    processor.chat_template = _TEMPLATE.replace("PICTURE", mark)
                    processor.save_pretrained(folder)
                    is_kept = transformers.AutoProcessor.from_pretrained(folder).chat_template
                    template = None if is_kept else processor.chat_template
                loaded = _saved_and_loaded(getattr(transformers, auto), model, folder)
                return Small(loaded, with_images, not text_causes, template, " | ".join(dict.fromkeys(causes)))
    raise Unbuildable(" | ".join(dict.fromkeys(causes)))


@contextmanager
def _noting(causes):
    try:
        yield
    except Exception as error:
        causes.append(f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")


def _run_on_text(model, tokenizer):
    ids = torch.tensor([tokenizer("the cat sat on the mat " * 4)["input_ids"]])
    assert _logits(model, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}).isfinite().all()


def _logits(model, inputs):
    is_seq2seq = model.config.is_encoder_decoder and model.can_generate()
    return model(**inputs, **{"labels": inputs["input_ids"]} if is_seq2seq else {}).logits


def _parts(model_type):
    return transformers.CONFIG_MAPPING[model_type].sub_configs


def _chat_tokenizer(model_type):
    """It has a token for each role that the architecture's processor asks a tokenizer about."""
    asked = []
    with suppress(KeyError, ImportError, TypeError):  # It has none, or one that needs another library.
        source = inspect.getsource(transformers.PROCESSOR_MAPPING[transformers.CONFIG_MAPPING[model_type]])
        asked = re.findall(r"tokenizer\.(?!add_)(\w+_\w+)_token\b", source)
    roles = {f"{role}_token": f"<{role}>" for role in [*_ROLES, *asked]}
    if model_type == "blip-2":  # Its processor works only with a token that it adds itself.
        del roles["image_token"]
    template = _TEMPLATE.replace("PICTURE", "")
    return tiny.byte_tokenizer(
        template, pad_token="<pad>", bos_token="<s>", model_specific_special_tokens=roles, model_max_length=4096
    )


def _token_settings(tokenizer, processor, is_chat):
    start, end = ("bos_token_id", "eos_token_id") if is_chat else ("cls_token_id", "sep_token_id")
    ids = {"bos": getattr(tokenizer, start), "eos": getattr(tokenizer, end), "pad": tokenizer.pad_token_id}
    ids |= {"decoder_start": ids["bos"], "sep": ids["eos"], "cls": ids["bos"]}
    for role in _ROLES if is_chat else ():
        ids[role] = tokenizer.convert_tokens_to_ids(str(getattr(processor, f"{role}_token", f"<{role}>")))
    if is_chat and ids["image"] == ids["boi"]:  # Gemma 3's processor widens the opening mark into image tokens.
        ids["image"] = tokenizer.image_token_id
    if patch := getattr(processor, "img_patch_token", None):  # And Llama 4's does so with its `image_token`.
        ids["image"] = tokenizer.convert_tokens_to_ids(patch)
    ids |= {"vision_start": ids["boi"], "vision_end": ids["eoi"]} if is_chat else {}
    settings = {f"{role}_token_{kind}": number for role, number in ids.items() for kind in ("id", "index")}
    return (
        settings
        | {"vocab_size": len(tokenizer) + _SPARE_IDS, "pad_index": ids["pad"], "use_cache": False}
        | ({"is_decoder": True, "causal": True} if is_chat else {})
    )


def _randomised(auto, config):
    with torch.device("meta"):
        count = sum(weight.numel() for weight in auto.from_config(config).parameters())
    if count > _MOST_PARAMETERS:
        raise MemoryError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    for weight in model.parameters():  # At their usual start, weights are too small for a fault to show.
        if weight.is_floating_point():
            spread = (
                0.1 if weight.ndim < 2 else 0.7 / math.sqrt(max(*weight.shape[1:], math.prod(weight.shape[2:]), 32))
            )
            weight.data += spread * torch.randn_like(weight)
    return model.eval()


def _saved_and_loaded(auto, model, folder):
    model.save_pretrained(folder)
    loaded, report = auto.from_pretrained(folder, dtype=torch.float32, use_kernels=False, output_loading_info=True)
    assert not report["missing_keys"], "it does not load the weights that it saved"
    return loaded.eval()


def _processor(model_type, tokenizer):
    """Makes the architecture's own processor from the default of each part, for the default size of image."""
    config = transformers.AutoConfig.for_model(model_type, **VISION.get(model_type, {}))
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    takes, vision = inspect.signature(kind.__init__).parameters, getattr(config, "vision_config", config)
    side, patch = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    side = side[0] if isinstance(side, list | tuple) else side
    options = {
        "patch_size": patch,
        "spatial_merge_size": getattr(config, "spatial_merge_size", 1),
        "num_additional_image_tokens": 1,
        "num_query_tokens": getattr(config, "num_query_tokens", None),
        "num_image_tokens": (side // patch) ** 2 if type(side) is type(patch) is int else None,
        "chat_template": tokenizer.chat_template,
        "vision_feature_select_strategy": getattr(config, "vision_feature_select_strategy", None),
        **_PROCESSORS.get(model_type, {}),
    }
    parts = {name: value for name, value in options.items() if name in takes and value} | {"tokenizer": tokenizer}
    for name, mapping in _PARTS.items():
        like = transformers.CONFIG_MAPPING[model_type.removesuffix("_moe")]
        if name in takes and (part := mapping.get(type(config), None) or mapping.get(like, None)):
            parts[name] = (part.get("torchvision") or next(iter(part.values())) if isinstance(part, dict) else part)()
    pictures = parts["image_processor"]
    sizes = {"patch_size": patch} if isinstance(getattr(pictures, "patch_size", None), int) and patch else {}
    if side and getattr(getattr(pictures, "size", None), "height", None):
        sizes["size"] = {"height": side, "width": side}
    elif side and getattr(pictures, "do_center_crop", False):
        sizes |= {"size": {"shortest_edge": side}, "crop_size": side}
    parts["image_processor"] = type(pictures)(**sizes | _IMAGE_PROCESSORS.get(model_type, {}))
    processor = kind(**parts)
    marks = [str(mark) for name, mark in vars(processor).items() if name.endswith(("_token", "_tag")) and mark]
    tokenizer.add_tokens([mark for mark in marks if mark.strip()], special_tokens=True)
    return kind(**parts)


def _image_mark(model, processor):
    """Finds how a template must mark an image. Some processors add the mark themselves."""
    image, causes = getattr(processor, "image_token", "<image>"), []
    for mark in (f"<boi>{image}<eoi>", str(image), "<boi>", ""):
        with _noting(causes):
            inputs = processor(text=[f"a {mark} cat"], images=[[Image.new("RGB", (84, 56))]], return_tensors="pt")
            inputs = {key: value.float() if value.dtype == torch.bfloat16 else value for key, value in inputs.items()}
            tokens, pixels = inputs["input_ids"].shape[1], max(tensor.numel() for tensor in inputs.values())
            assert tokens <= _MOST_IMAGE_TOKENS and 5000 < pixels <= _MOST_PIXELS, f"{tokens} tokens, {pixels} pixels"
            assert _logits(model, inputs).isfinite().all()
            return mark
    raise Unbuildable(" / ".join(dict.fromkeys(cause[:90] for cause in causes)))
