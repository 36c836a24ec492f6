"""Writes pixel settings as an image processor of transformers, and gives pictures to try it on."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from sennit.batch import PADDING_PROCESSOR
from sennit.data.fields.exporting import Processors
from sennit.data.fields.image.pixels import PixelSettings
from sennit.files import write_json

FOR_IMAGES, FOR_CLIPS = "CLIPImageProcessor", "VideoMAEImageProcessor"
_EXAMPLE_SIZES = ((320, 240), (180, 300), (256, 256))


def write_pixel_settings(settings: PixelSettings, processor_class: str, folder: Path) -> list[str]:
    """Returns what the processor cannot do, as clauses."""
    steps: dict[str, object] = {
        "image_processor_type": processor_class,
        "image_mean": settings.mean,
        "image_std": settings.std,
        "resample": int(Image.Resampling.BICUBIC),
        "do_resize": bool(settings.shape),
        "do_center_crop": False,
    }
    limits = []
    if settings.shape:
        height, width = settings.shape
        steps["size"] = steps["crop_size"] = {"height": height, "width": width}
        if settings.fit == "crop" and height == width:
            steps |= {"size": {"shortest_edge": height}, "do_center_crop": True}
        elif settings.fit == "pad" and height == width and processor_class == FOR_IMAGES:
            steps |= {"image_processor_type": PADDING_PROCESSOR, "do_pad": True, "min_size": 1}
        elif settings.fit != "stretch":
            limits.append(f"transformers has no `fit: {settings.fit}` to {height} x {width} here, so it stretches")
    write_json(folder / "preprocessor_config.json", steps)
    return limits


def process_pictures(pictures: Sequence[Image.Image | bytes], processors: Processors) -> Mapping[str, torch.Tensor]:
    from transformers.image_utils import load_image

    opened = [Image.open(io.BytesIO(picture)) if isinstance(picture, bytes) else picture for picture in pictures]
    return processors.image_processor(list(map(load_image, opened)), return_tensors="pt")


def example_picture(number: int, seed: int = 0) -> Image.Image:
    """Returns smooth noise, in another shape for each of the example rows."""
    colours = np.random.default_rng([number, seed]).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(colours).resize(_EXAMPLE_SIZES[number], Image.Resampling.BICUBIC)
