"""Opens an image file with Pillow, by its content and under the field's own limit on pixels."""

import io
import re
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin

from sennit.data.fields.image import file_kinds
from sennit.data.io import confinement
from sennit.data.io.media import Media
from sennit.errors import BadSample, SennitError, require

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000", "ICO", "TGA")
_HEIF = re.compile(rb"(?s).{4}ftyp(hei[cxms]|hev[cxms]|m[is]f1(?!.{0,24}avi[fs]))")
_CLIP = re.compile(rb"(?s).{4}ftyp(?!avi[fs]|m[is]f1)|\x1aE\xdf\xa3|RIFF.{4}(AVI |WAVE)|OggS|fLaC|ID3|FLV")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_limit_lock = threading.Lock()


def damaged(media: Media, cause: str, fix: str = file_kinds.COPY_AGAIN) -> BadSample:
    return BadSample("media-damaged", f"{media} is not a whole image: {cause}.", fix)


def check_size(width: int, height: int, max_pixels: int, media: Media | str) -> None:
    max_pixels = min(max_pixels, confined.max_pixels) if (confined := confinement.current()) else max_pixels
    if width * height > max_pixels:
        raise _too_large(f"{media} is {width:,} x {height:,} pixels,", max_pixels)


def _too_large(subject: str, max_pixels: int) -> BadSample:
    message = f"{subject} over the limit of {max_pixels:,}."
    return BadSample("limit-pixels", message, "shrink it, or raise the field's `max_pixels`.")


def open_image(data: bytes, max_pixels: int, media: Media) -> Image.Image:
    """Reads only the header. Pillow's plugins are called directly, since `Image.open` has a limit of its own."""
    try:
        image = _identify(data, media)
    except Image.DecompressionBombError:
        try:
            with _pillow_limit(max_pixels):
                image = _identify(data, media)
        except Image.DecompressionBombError as error:
            raise _too_large(f"{media} has pixels", max_pixels) from error
    check_size(*image.size, max_pixels, media)
    if isinstance(image, TiffImagePlugin.TiffImageFile):  # It applies Pillow's limit when it has to find its memory.
        stored = image.tag_v2[TiffImagePlugin.IMAGEWIDTH], image.tag_v2[TiffImagePlugin.IMAGELENGTH]
        image.im = Image.new(image.mode, stored).im
    if image.format == "PNG":
        _identify(data, media).verify()  # Decoding alone passes over wrong checksums.
    return image


def lower_bytes(image: Any) -> np.ndarray:
    """Returns the lower 8 bits of an unread file's 16-bit colours, by decoding it in the wrong byte order."""
    if image.tile[0].args == "LA;16B":  # It has no other order, but its four bytes can be taken for four channels.
        image.tile = [tile._replace(args="RGBA") for tile in image.tile]
        return np.asarray(image)[..., [1, 1, 1]]
    tiles = []
    for tile in image.tile:
        mode, *others = (tile.args,) if isinstance(tile.args, str) else tile.args
        tiles.append(tile._replace(args=(mode[:-1] + _OTHER_BYTE_ORDER[mode[-1]], *others)))
    image.tile = tiles
    return np.asarray(image)[..., :3]


@contextmanager
def _pillow_limit(max_pixels: int) -> Iterator[None]:
    """The WebP, GIF and ICO plugins consult the process's limit themselves. It is put back once the header is read."""
    with _limit_lock:
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, max_pixels
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = usual


def _identify(data: bytes, media: Media) -> Image.Image:
    claimed = None
    for name, plugin, is_claimed in _plugins(data, media):
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # How a plugin says that a file is not its.
            return plugin(io.BytesIO(data))
        claimed = claimed or (name if is_claimed else None)
    if claimed:
        raise damaged(media, f"it begins as {claimed}, but is cut short, damaged, or of a kind that Pillow cannot read")
    if kind := file_kinds.other_kind(data):
        raise damaged(media, f"it is {kind[0]}", kind[1])
    if _CLIP.match(data):
        raise damaged(media, "it is a video or a sound", "read it with a `video` or an `audio` field.")
    raise damaged(media, "it is in no known image format")


def _plugins(data: bytes, media: Media) -> Iterator[tuple[str, Callable[..., Any], bool]]:
    """Yields the formats that the file may be in, each with its reader, and whether the file bears its signature."""
    if _HEIF.match(data):
        try:
            heif = require("pillow_heif", "heif")
        except SennitError as error:
            message = f"{media} is a HEIC photo, which needs the pillow-heif package."
            raise BadSample(
                "extra-missing", message, "run `pip install pillow-heif`, or convert it to JPEG."
            ) from error
        yield "HEIC", heif.HeifImageFile, True
        return
    Image.init()
    for name in _FORMATS:
        if name in Image.OPEN:
            plugin, accepts = Image.OPEN[name]
            verdict = accepts is None or accepts(data[:16])
            if verdict and not isinstance(verdict, str):  # A text says that this build lacks the codec.
                yield name, plugin, accepts is not None
