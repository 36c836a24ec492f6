"""Resizing, augmenting and normalising pictures, for images and for video frames alike.

Pictures stay bytes until the batch is on its device: normalising once for a batch is 20 times cheaper than for each
sample, and a quarter as much crosses the bus.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field, field_validator

from sennit.batch import to_device
from sennit.config.settings import Settings, as_list, invalid
from sennit.config.tree import typed
from sennit.data.fields.image.buffers import empty_floats

Size = tuple[int, int]
Box = tuple[int, int, int, int]
Channels = Annotated[
    tuple[float, float, float], BeforeValidator(lambda v: v if len(as_list(v)) != 1 else as_list(v) * 3)
]
Side = Annotated[int, Field(ge=1)]

MAX_PIXELS = 250_000_000
_CROP_RATIOS = (math.log(3 / 4), math.log(4 / 3))
MOST_STRETCH = 8
_PIXELS_AT_ONCE = 400_000


def _augmentations(value: Any) -> Any:
    value = typed(value)
    return ["crop", "flip"] if value is True else [] if value is False else as_list(value)


class PixelSettings(Settings):
    size: Side | tuple[Side, Side] | None = 224
    """A side, or [height, width]. null keeps each image's own, and pads the batch with a `pixel_mask`."""
    fit: Literal["crop", "pad", "stretch"] = "crop"
    """How another shape is fitted: the centre is cut out, bars are added, or it is stretched."""
    mean: Channels = (0.485, 0.456, 0.406)
    """For each channel, of values from 0 to 1."""
    std: Channels = (0.229, 0.224, 0.225)
    """For each channel."""
    augment: Annotated[list[Literal["crop", "flip", "color"]], BeforeValidator(_augmentations)] = []
    """Random changes in training."""
    crop_area: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The least share of the image that a random crop keeps."""
    color_strength: Annotated[float, Field(ge=0, le=1)] = 0.3
    """How far brightness, contrast and saturation may change."""
    max_pixels: Annotated[int, Field(ge=1)] = MAX_PIXELS
    """A larger picture is refused before it is decoded."""

    @field_validator("std")
    @classmethod
    def _divides(cls, std: tuple[float, float, float]) -> tuple[float, float, float]:
        if 0 in std:
            raise invalid("holds 0, and pixels are divided by it.", "write 1 to leave their spread as it is.")
        return std

    def unused(self) -> Iterator[tuple[str, str]]:
        """Returns the settings that were changed but cannot act, each with the reason."""
        for key, change in (("crop_area", "crop"), ("color_strength", "color")):
            if getattr(self, key) != type(self).model_fields[key].default and change not in self.augment:
                yield key, f"`augment` does not include {change}"
        if self.size is None and self.fit == "pad":
            yield "fit", "`size` is null"

    @property
    def shape(self) -> Size | None:
        return (self.size, self.size) if isinstance(self.size, int) else self.size


def resize(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resizes by antialiased bicubic. torch's kernel for bytes matches Pillow's at a quarter of the cost."""
    if pixels.shape[:2] == size:
        return pixels
    source = torch.from_numpy(np.require(pixels, requirements=["C", "W"])).unsqueeze(0).permute(0, 3, 1, 2)
    return F.interpolate(source, size, mode="bicubic", antialias=True)[0].permute(1, 2, 0).numpy()


def shrink(pixels: np.ndarray, short_side: int) -> np.ndarray:
    height, width = pixels.shape[:2]
    scale = short_side / min(height, width)
    return resize(pixels, (round(height * scale), round(width * scale))) if scale < 1 else pixels


def resize_and_crop(pixels: np.ndarray, to: int | Size, size: Size | None) -> np.ndarray:
    """Gives the very bytes of torchvision's Resize and CenterCrop, which use Pillow's bilinear filter."""
    if isinstance(to, int):
        longest = MOST_STRETCH * min(pixels.shape[:2])  # As in `fit`.
        pixels = _centre(pixels, (longest, longest))
        height, width = pixels.shape[:2]
        to = (to, int(to * width / height)) if height <= width else (int(to * height / width), to)
    resized = np.asarray(PIL.Image.fromarray(pixels).resize(to[::-1], PIL.Image.Resampling.BILINEAR))
    return _centre(resized, size) if size else resized


def fit(pixels: np.ndarray, settings: PixelSettings) -> np.ndarray:
    if settings.shape is None:
        return pixels
    (height, width), (high, wide) = pixels.shape[:2], settings.shape
    if settings.fit == "stretch":
        return resize(pixels, (high, wide))
    if settings.fit == "pad":
        scale = min(high / height, wide / width)
        inner = resize(pixels, (max(1, round(height * scale)), max(1, round(width * scale))))
        canvas = np.empty((high, wide, 3), np.uint8)
        canvas[:] = np.rint(np.clip(settings.mean, 0, 1) * 255)  # Zero once normalised.
        top, left = (high - inner.shape[0]) // 2, (wide - inner.shape[1]) // 2
        canvas[top : top + inner.shape[0], left : left + inner.shape[1]] = inner
        return canvas
    # A strip one pixel high would otherwise be enlarged to gigabytes, and nearly all of it cut away.
    pixels = _centre(
        pixels, (math.ceil(MOST_STRETCH * width * high / wide), math.ceil(MOST_STRETCH * height * wide / high))
    )
    height, width = pixels.shape[:2]
    covering = (
        (high, int(high * width / height)) if high * width >= wide * height else (int(wide * height / width), wide)
    )
    return _centre(resize(pixels, covering), (high, wide))


def _centre(pixels: np.ndarray, size: Size) -> np.ndarray:
    top, left = (max(0, round((have - want) / 2)) for have, want in zip(pixels.shape, size, strict=False))
    return pixels[top : top + size[0], left : left + size[1]]


class Augmentation:
    """One draw of the random changes, which can be applied to every frame of a clip."""

    def __init__(self, settings: PixelSettings, rng: np.random.Generator) -> None:
        self.settings = settings
        self.area, self.ratio, self.top, self.left, self.flip, *self.colors = rng.random(8).tolist()

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Takes a picture of any size if it crops, and one that is already fitted if not."""
        settings = self.settings
        if "crop" in settings.augment:
            pixels = self._crop(pixels)
        if "flip" in settings.augment and self.flip < 0.5:
            pixels = pixels[:, ::-1]
        return self._jitter(pixels) if "color" in settings.augment else pixels

    def _crop(self, pixels: np.ndarray) -> np.ndarray:
        settings, (height, width) = self.settings, pixels.shape[:2]
        area = height * width * (settings.crop_area + (1 - settings.crop_area) * self.area)
        is_cut = settings.fit == "crop" and settings.shape is not None
        ratio = settings.shape[1] / settings.shape[0] if settings.shape and is_cut else width / height
        ratio *= math.exp(_CROP_RATIOS[0] + (_CROP_RATIOS[1] - _CROP_RATIOS[0]) * self.ratio)
        high, wide = math.sqrt(area / ratio), math.sqrt(area * ratio)
        scale = min(1, height / high, width / wide)
        high, wide = max(1, int(high * scale)), max(1, int(wide * scale))
        top, left = int(self.top * (height - high + 1)), int(self.left * (width - wide + 1))
        part = pixels[top : top + high, left : left + wide]
        return resize(part, settings.shape) if settings.shape and is_cut else fit(part, settings)

    def _jitter(self, pixels: np.ndarray) -> np.ndarray:
        brightness, contrast, saturation = (1 + self.settings.color_strength * (2 * draw - 1) for draw in self.colors)
        values = pixels.astype(np.float32) * brightness
        grey = (values * np.array([0.299, 0.587, 0.114], np.float32)).sum(2, keepdims=True)
        values = (grey + (values - grey) * saturation - grey.mean()) * contrast + grey.mean()
        return np.rint(values.clip(0, 255)).astype(np.uint8)


def channels_first(pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pixels.transpose(2, 0, 1))


def normalise(pictures: torch.Tensor, settings: PixelSettings) -> torch.Tensor:
    """Turns [..., 3, height, width] bytes into floats. Floats, as a transform may give, are left as they are."""
    if pictures.dtype != torch.uint8:
        return pictures
    scale = (1 / (255 * np.array(settings.std))).astype(np.float32).reshape(3, 1, 1)
    shift = (-np.array(settings.mean) / settings.std).astype(np.float32).reshape(3, 1, 1)
    if not pictures.is_cpu:
        on_device = (to_device(torch.from_numpy(values), pictures.device) for values in (shift, scale))
        return torch.addcmul(next(on_device), pictures.float(), next(on_device))
    # A few at a time stay in the processor's cache, and seldom wait for the GIL. NumPy starts no threads of its own.
    result = empty_floats(pictures.shape)
    source, target = (tensor.numpy().reshape(-1, *pictures.shape[-3:]) for tensor in (pictures, result))
    count = 1 + _PIXELS_AT_ONCE // source[0, 0].size
    for at in range(0, len(source), count):
        out = target[at : at + count]
        np.copyto(out, source[at : at + count])
        out *= scale
        out += shift
    return result


def as_pictures(array: np.ndarray, settings: PixelSettings) -> list[np.ndarray]:
    """Turns pixels back into [height, width, 3] bytes, for people to look at."""
    pictures = array.reshape(-1, *array.shape[-3:]).transpose(0, 2, 3, 1)
    if pictures.dtype != np.uint8:
        pictures = ((pictures * settings.std + settings.mean).clip(0, 1) * 255).astype(np.uint8)
    return list(pictures)
