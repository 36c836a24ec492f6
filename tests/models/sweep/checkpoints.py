"""Saves a small random checkpoint of any architecture, with a tokenizer, and a processor where one can be made."""

import inspect
import math
from contextlib import suppress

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
_MOST_PARAMETERS, _MOST_IMAGE_TOKENS, _MOST_PIXELS = 30_000_000, 1500, 4_000_000
_SPARE_IDS = 64
_ROLES = "image video audio boi eoi boa eoa start_image end_image context_image image_start image_end image_boundary img_line_break".split()  # noqa: SIM905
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
    "internvl": {"max_patches": 1},
    "llama4": {"max_patches": 1},
    "paligemma": {"image_seq_length": 256},
}


class Unbuildable(Exception):
    """transformers alone cannot build it small, or cannot run it."""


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
    """Returns the model as transformers loads it from the folder, and whether it takes images."""
    is_chat = auto in ("AutoModelForCausalLM", "AutoModelForImageTextToText")
    tokenizer = _chat_tokenizer() if is_chat else tiny.word_tokenizer()
    has_images = auto == "AutoModelForImageTextToText" or "vision_config" in _parts(model_type)
    processor = None
    with suppress(Exception):
        processor = _processor(model_type, tokenizer) if has_images and is_chat else None
    causes = []
    for recipe in RECIPES:
        try:
            config = small_config(model_type, _token_settings(tokenizer, processor, is_chat), **recipe)
            model = _saved_and_loaded(getattr(transformers, auto), config, folder)
            ids = torch.tensor([tokenizer("the cat sat on the mat " * 4)["input_ids"]])
            assert model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits.isfinite().all()
        except Exception as error:
            causes.append(f"{type(error).__name__}: {str(error).strip()[:150]}")
            continue
        tokenizer.save_pretrained(folder)
        return model, bool(processor) and _takes_images(model, processor, folder)
    raise Unbuildable(" | ".join(dict.fromkeys(causes)))


def _parts(model_type):
    return transformers.CONFIG_MAPPING[model_type].sub_configs


def _chat_tokenizer():
    roles = {f"{role}_token": f"<{role}>" for role in _ROLES}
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
    ids |= {"vision_start": ids["boi"], "vision_end": ids["eoi"]} if is_chat else {}
    settings = {f"{role}_token_{kind}": number for role, number in ids.items() for kind in ("id", "index")}
    return (
        settings
        | {"vocab_size": len(tokenizer) + _SPARE_IDS, "pad_index": ids["pad"], "use_cache": False}
        | ({"is_decoder": True, "causal": True} if is_chat else {})
    )


def _saved_and_loaded(auto, config, folder):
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
    model.save_pretrained(folder)
    loaded, report = auto.from_pretrained(folder, dtype=torch.float32, use_kernels=False, output_loading_info=True)
    assert not report["missing_keys"], "it does not load the weights that it saved"
    return loaded.eval()


def _processor(model_type, tokenizer):
    """Makes the architecture's own processor from the default of each part, for the default size of image."""
    config = transformers.AutoConfig.for_model(model_type, **VISION.get(model_type, {}))
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    takes, vision = inspect.signature(kind.__init__).parameters, config.vision_config
    side, patch = getattr(vision, "image_size", None), getattr(vision, "patch_size", None)
    side = side[0] if isinstance(side, list | tuple) else side
    options = {
        "patch_size": patch,
        "spatial_merge_size": getattr(config, "spatial_merge_size", 1),
        "num_additional_image_tokens": 1,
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
    processor = kind(**parts, chat_template=tokenizer.chat_template)
    marks = [str(mark) for name, mark in vars(processor).items() if name.endswith(("_token", "_tag")) and mark]
    tokenizer.add_tokens([mark for mark in marks if mark.strip()], special_tokens=True)
    return kind(**parts, chat_template=tokenizer.chat_template)


def _takes_images(model, processor, folder):
    """Finds how a template must mark an image, and saves the processor with that template."""
    image = getattr(processor, "image_token", "<image>")
    for mark in (f"<boi>{image}<eoi>", str(image), "<boi>"):
        with suppress(Exception), torch.no_grad():
            processor.chat_template = _TEMPLATE.replace("PICTURE", mark)
            processor.save_pretrained(folder)
            loaded = transformers.AutoProcessor.from_pretrained(folder)
            inputs = loaded(text=[f"a {mark} cat"], images=[[Image.new("RGB", (84, 56))]], return_tensors="pt")
            inputs = {key: value.float() if value.dtype == torch.bfloat16 else value for key, value in inputs.items()}
            pixels = max(tensor.numel() for tensor in inputs.values())
            if inputs["input_ids"].shape[1] <= _MOST_IMAGE_TOKENS and 5000 < pixels <= _MOST_PIXELS:
                assert model(**inputs).logits.isfinite().all()
                return True
    processor.tokenizer.save_pretrained(folder)
    return False
