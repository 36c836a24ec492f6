"""How a pretrained model expects its input, as settings for the field that feeds it."""

import re
from typing import Any

from sennit.batch import PADDING_PROCESSOR
from sennit.errors import note
from sennit.models.pretrained.loading import read_json, timm_name

_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")


def expected_by(name: str, modality: str) -> dict[str, Any]:
    if modality == "text":
        return _for_text(name)
    if modality not in ("image", "video"):
        return {}
    found = _for_pictures(name)
    if "mean" not in found:
        message = f"no image statistics were found for {name}, so ImageNet's are used unless the config has its own."
        note("preprocessing-assumed", message, "set the field's `mean` and `std` to those that it was trained with.")
    return found


def _for_text(name: str) -> dict[str, Any]:
    config = read_json(name, "config.json") or {}
    kind, text = config.get("model_type", ""), config.get("text_config") or config
    if kind.startswith("siglip"):  # It was trained on full-length rows without a mask, and reads the last position.
        return {"tokenizer": name, "padding": "max_length", "max_length": text.get("max_position_embeddings", 64)}
    positions = text.get("max_position_embeddings") or text.get("n_positions") or (77 if kind == "clip" else None)
    usual = 2048 if is_decoder(config) or "vision_config" in config else 512
    limit = min(positions - 2 * (kind in _OFFSET_POSITIONS), usual) if positions else usual
    return {"tokenizer": name, "max_length": limit}


def is_decoder(config: dict[str, Any]) -> bool:
    return any(re.search("CausalLM|LMHead|ConditionalGeneration", name) for name in config.get("architectures") or ())


def _for_pictures(name: str) -> dict[str, Any]:
    if source := timm_name(name):
        if ":" in source:
            stated = (read_json(source.partition(":")[2], "config.json") or {}).get("pretrained_cfg", {})
        else:
            import timm

            stated = timm.get_pretrained_cfg(source).to_dict()
        size = stated.get("input_size")
        return {key: stated[key] for key in ("mean", "std") if key in stated} | ({"size": size[1:]} if size else {})
    stated = read_json(name, "preprocessor_config.json") or {}
    stated = stated or (read_json(name, "processor_config.json") or {}).get("image_processor", {})
    config = read_json(name, "config.json") or {}
    found = {ours: stated[key] for ours, key in (("mean", "image_mean"), ("std", "image_std")) if key in stated}
    if stated.get("do_normalize") is False:
        found = {"mean": 0, "std": 1}
    crops = stated.get("crop_size") and stated.get("do_center_crop", True)
    size = stated.get("crop_size" if crops else "size") or (config.get("vision_config") or config).get("image_size")
    if isinstance(size, dict):
        if "height" in size and not crops:
            found["fit"] = "pad" if stated.get("image_processor_type") == PADDING_PROCESSOR else "stretch"
        size = [size["height"], size["width"]] if "height" in size else size.get("shortest_edge")
    return found | ({"size": size} if size else {})
