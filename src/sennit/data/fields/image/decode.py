"""Image bytes to RGB pixels as a viewer shows them: upright, on white, and from 16 bits down to 8.

Plain JPEGs go through simplejpeg, which releases the GIL and refuses a truncated file. Pillow takes the rest.
"""

import io
import struct
from typing import Any

import numpy as np
import simplejpeg
import torch
from PIL import ExifTags, Image, JpegImagePlugin, TiffImagePlugin

from sennit.data.fields.image.depth import DIM, Depth, Range, Report
from sennit.data.fields.image.image_files import check_size, damaged, lower_bytes, open_image
from sennit.data.fields.image.pixels import MAX_PIXELS
from sennit.data.io.media import Media
from sennit.errors import BadSample, Finding, first_line

MARGIN = 1.5
"""A JPEG is decoded at 1/2, 1/4 or 1/8 only while it stays this much larger than needed."""
_PNG_BITS_AT = 24
_WHITE_IS_ZERO = 0
_IN_MEMORY = "the image"
_UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, IndexError, RuntimeError, struct.error)


def _ignore(finding: Finding) -> None:
    pass


def decode(
    value: Any,
    folder: str,
    needed: int | None = None,
    max_pixels: int = MAX_PIXELS,
    value_range: Range | None = None,
    report: Report = _ignore,
) -> np.ndarray:
    """Returns [height, width, 3] bytes. With `needed`, a large JPEG may come smaller, though well above that side.

    `report` is told of a picture that can be used, but perhaps not as it was meant.
    """
    depth = Depth(value_range, report)
    if isinstance(value, np.ndarray | torch.Tensor):
        value = _from_array(np.asarray(value), depth)
    if isinstance(value, Image.Image):
        check_size(*value.size, max_pixels, _IN_MEMORY)
        return _from_pillow(value, depth, _IN_MEMORY)
    media = Media.of(value, folder)
    data = media.read()
    try:
        pixels = _plain_jpeg(data, needed, max_pixels, media) if data[:2] == b"\xff\xd8" else None
        if pixels is not None:
            return pixels
        image = open_image(data, max_pixels, media)
        pixels = _any_format(image, data, max_pixels, depth, media)
        if _has_further_frames(image):
            message = f"{media} holds several frames or pages. Of such files, only the first is used."
            report(Finding("image-frames", "info", message, "save each as a file, or read a GIF with a `video` field."))
        return pixels
    except _UNREADABLE as error:
        raise damaged(media, "it is cut short" if _is_cut_short(data, error) else first_line(error)) from error


def _is_cut_short(data: bytes, error: Exception) -> bool:
    if data.startswith(b"RIFF"):
        return len(data) < 8 + int.from_bytes(data[4:8], "little")
    if data.startswith(b"\x89PNG"):
        return b"IEND" not in data
    return "truncated" in str(error).lower()


def _plain_jpeg(data: bytes, needed: int | None, max_pixels: int, media: Media) -> np.ndarray | None:
    try:
        height, width, space, _ = simplejpeg.decode_jpeg_header(data)
        check_size(width, height, max_pixels, media)
        if space in ("CMYK", "YCCK"):
            return None
        shrink = next((by for by in (8, 4, 2) if needed and min(height, width) / by >= MARGIN * needed), 1)
        size = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)} if shrink > 1 else {}
        pixels = simplejpeg.decode_jpeg(data, **size)
    except (ValueError, KeyError) as error:
        if "premature end" in str(error).lower() and b"\xff\xd9" not in data[-64:]:
            raise OSError("it is cut short") from error
        return None  # Pillow forgives what viewers forgive, such as stray bytes between segments.
    if b"Exif\0\0" not in data:  # Pillow reads a header in Python, which would hold the GIL for every JPEG.
        return pixels
    return _upright(pixels, JpegImagePlugin.JpegImageFile(io.BytesIO(data)))


def _upright(pixels: np.ndarray, image: Image.Image) -> np.ndarray:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except _UNREADABLE:
        return pixels  # A viewer shows a picture whose EXIF is broken.
    if orientation not in range(2, 9):
        return pixels
    turned = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    down, across = -1 if orientation in (3, 4, 7, 8) else 1, -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(turned[::down, ::across])


def _has_further_frames(image: Image.Image) -> bool:
    try:
        return getattr(image, "is_animated", False)
    except (*_UNREADABLE, Image.DecompressionBombError):
        return True


def _any_format(image: Image.Image, data: bytes, max_pixels: int, depth: Depth, media: Media) -> np.ndarray:
    bits = _bits(image, data)
    if image.format == "PNG" and "transparency" in image.info:
        if image.mode == "L" and bits < 8:
            image.info["transparency"] *= 255 // (2**bits - 1)  # Pillow widens the pixels, but not this.
        if image.mode == "RGB" and bits == 16:
            image.info["transparency"] = tuple(value >> 8 for value in image.info["transparency"])
    if bits == 16 and image.mode in ("RGB", "RGBA"):
        return _deep_colour(image, open_image(data, max_pixels, media), depth, media)
    return _from_pillow(image, depth, str(media), 12 if bits == 12 else 16)


def _bits(image: Image.Image, data: bytes) -> int:
    """Returns the bits of one channel, as the file stores it."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0]
    return data[_PNG_BITS_AT] if image.format == "PNG" else 8


def _deep_colour(image: Any, twin: Any, depth: Depth, media: Media) -> np.ndarray:
    """Pillow keeps the upper 8 of a colour's 16 bits. `twin` is the same file, from which the rest may be read."""
    is_planar = image.format == "TIFF" and image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
    if is_planar and (depth.value_range or not image.use_load_libtiff):
        message = f"{media} holds colours of 16 bits in separate planes, which Pillow cannot read whole."
        raise BadSample("media-damaged", message, "convert it to PNG.")
    upper = np.asarray(image)[..., :3].astype(np.uint16)
    if depth.value_range or upper.max() < DIM * 256:
        values = upper << 8 | (0 if is_planar else lower_bytes(twin))
        colours = Image.fromarray(depth.to_bytes(values, str(media)))
        if image.has_transparency_data:
            colours.putalpha(image.convert("RGBA").getchannel("A"))
        return _upright(_on_white(colours), image)
    return _upright(_on_white(image), image)


def _from_pillow(image: Image.Image, depth: Depth, name: str, bits: int = 16) -> np.ndarray:
    if not (image.mode.startswith("I") or image.mode == "F"):
        return _upright(_on_white(image), image)
    values = np.asarray(image)
    grey = depth.to_bytes(values, name, bits)
    if getattr(image, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return _upright(np.repeat(grey[..., None], 3, axis=2), image)


def _on_white(image: Image.Image) -> np.ndarray:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def _from_array(array: np.ndarray, depth: Depth) -> Image.Image:
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 and array.dtype.kind in "fiu" and array.size:
        is_unit = array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1
        if is_unit or depth.value_range or array.dtype == np.uint16:
            array = depth.to_bytes(array, _IN_MEMORY)
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.dtype != np.uint8 or array.shape[2:] not in ((), (3,), (4,)) or array.ndim < 2:
        message = f"an array of {array.dtype}{list(array.shape)} is not an image of bytes, or of numbers from 0 to 1."
        fix = "give the image before it is normalised, set the field's `value_range`, or use an `array` field."
        raise BadSample("cell-type", message, fix)
    return Image.fromarray(array)
