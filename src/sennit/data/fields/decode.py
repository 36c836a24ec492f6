"""Image bytes to RGB pixels as a viewer shows them: upright, on white, and from 16 bits down to 8.

Plain JPEGs go through simplejpeg, which releases the GIL and refuses a truncated file. Pillow takes the rest.
"""

import io
import struct
import warnings
from typing import Any

import numpy as np
import simplejpeg
import torch
from PIL import Image, ImageOps

from sennit.data.media import Media
from sennit.errors import BadSample, first_line

MAX_PIXELS = 250_000_000
_MARGIN = 1.5
"""A JPEG is decoded at 1/2, 1/4 or 1/8 only while it stays this much larger than needed."""
_ORIENTATION = 0x0112
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000", "ICO", "TGA")


def decode(value: Any, folder: str, needed: int | None = None, max_pixels: int = MAX_PIXELS) -> np.ndarray:
    """[height, width, 3] bytes. With `needed`, a large JPEG may come smaller, but with a short side well above it."""
    if isinstance(value, Image.Image):
        return _from_pillow(value)
    if isinstance(value, np.ndarray | torch.Tensor):
        return _from_array(np.asarray(value))
    media = Media.of(value, folder)
    data = media.read()
    try:
        pixels = _plain_jpeg(data, needed, max_pixels, media) if data[:2] == b"\xff\xd8" else None
        return _any_format(data, max_pixels, media) if pixels is None else pixels
    except (OSError, ValueError, SyntaxError, EOFError, IndexError, struct.error) as error:
        cause = (
            "it is in no known image format" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        )
        cause = "it is empty" if not data else "it is a web page" if data.lstrip()[:1] == b"<" else cause
        message = f"{media} is not a whole image: {cause}."
        raise BadSample("media-damaged", message, "copy or download it again, or remove the row.") from error


def check_size(width: int, height: int, max_pixels: int, media: Media) -> None:
    if width * height > max_pixels:
        message = f"{media} is {width:,} x {height:,} pixels, over the limit of {max_pixels:,}."
        raise BadSample("limit-pixels", message, "shrink it, or raise the field's `max_pixels`.")


def _plain_jpeg(data: bytes, needed: int | None, max_pixels: int, media: Media) -> np.ndarray | None:
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data)
        check_size(width, height, max_pixels, media)
        if space in ("CMYK", "YCCK"):
            return None
        shrink = next((by for by in (8, 4, 2) if needed and min(height, width) / by >= _MARGIN * needed), 1)
        size = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)} if shrink > 1 else {}
        pixels = simplejpeg.decode_jpeg(data, **size)
    except (ValueError, KeyError) as error:
        if "premature end" in str(error).lower() and b"\xff\xd9" not in data[-64:]:
            raise OSError("it is cut short") from error
        return None  # Pillow forgives what viewers forgive, such as stray bytes between segments.
    return _upright(pixels, _exif_orientation(data))


def _exif_orientation(data: bytes) -> int:
    at = 2
    while data[at : at + 1] == b"\xff" and data[at + 1] != 0xDA:
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        if data[at + 1] == 0xE1 and data[at + 4 : at + 10] == b"Exif\0\0":
            tiff = data[at + 10 : end]
            order = "<" if tiff[:2] == b"II" else ">"
            try:
                (start,) = struct.unpack_from(f"{order}I", tiff, 4)
                for entry in range(struct.unpack_from(f"{order}H", tiff, start)[0]):
                    tag, kind, _ = struct.unpack_from(f"{order}HHI", tiff, start + 2 + 12 * entry)
                    if tag == _ORIENTATION:
                        return struct.unpack_from(order + "HI"[kind == 4], tiff, start + 10 + 12 * entry)[0]
            except struct.error:
                break
        at = end
    return 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if not 2 <= orientation <= 8:
        return pixels
    turned = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    down, across = -1 if orientation in (3, 4, 7, 8) else 1, -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(turned[::down, ::across])


def _any_format(data: bytes, max_pixels: int, media: Media) -> np.ndarray:
    Image.init()
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    except Image.DecompressionBombError as error:
        raise BadSample("limit-pixels", f"{media} is too large: {first_line(error)}.", "shrink it.") from error
    check_size(*image.size, max_pixels, media)
    if image.format == "PNG":
        Image.open(io.BytesIO(data)).verify()  # Decoding alone passes over wrong checksums.
        if image.mode == "L" and "transparency" in image.info and data[24] < 8:
            image.info["transparency"] *= 255 // (2 ** data[24] - 1)  # Pillow widens the pixels, but not this.
        if image.mode == "RGB" and "transparency" in image.info and data[24] == 16:
            image.info["transparency"] = tuple(value >> 8 for value in image.info["transparency"])
    return _from_pillow(image)


def _from_pillow(image: Image.Image) -> np.ndarray:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        deep = np.asarray(image)
        top = 65535 if image.mode != "F" else 1 if deep.max() <= 1 else 255
        grey = (deep.clip(0, top) * (255 / top) + 0.5).astype(np.uint8)
        if "transparency" in image.info:
            grey[deep == image.info["transparency"]] = 255
        return np.repeat(grey[..., None], 3, axis=2)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def _from_array(array: np.ndarray) -> np.ndarray:
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype.kind == "f" and array.size and array.min() >= 0 and array.max() <= 1:
        array = (array * 255 + 0.5).astype(np.uint8)
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.dtype != np.uint8 or array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2:
        message = f"an array of {array.dtype}{list(array.shape)} is not an image of bytes, or of numbers from 0 to 1."
        raise BadSample("cell-type", message, "give the image before it is normalised, or use an `array` field.")
    return _from_pillow(Image.fromarray(array))
