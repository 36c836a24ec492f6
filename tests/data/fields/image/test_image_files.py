import io
import struct
import sys
import zlib
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from torchvision.transforms import v2

import sennit
from sennit.data import ImageField, Loader
from sennit.data.fields.image.decode import decode
from tests.data.fields.clips.clip_files import write
from tests.helpers import picture, refused

RAMP = np.linspace(0, 1, 32 * 32).reshape(32, 32)


def load(*images, **options):
    """[images, height, width, 3]"""
    field = ImageField(**{"size": None, "mean": 0, "std": 1 / 255} | options)
    loader = Loader([{"image": image} for image in images], {"image": field}, 8, workers=0, max_bad_rows=0)
    return next(iter(loader))["pixel_values"].permute(0, 2, 3, 1).numpy()


def deep(name, values):
    """Pillow cannot write colour of 16 bits."""
    if values.ndim == 2:
        Image.fromarray(values).save(name)
        return name
    height, width, channels = values.shape
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 16, 2 if channels == 3 else 4, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)),
        b"IEND": b"",
    }
    content = b"\x89PNG\r\n\x1a\n"
    for kind, body in chunks.items():
        content += struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    Path(name).write_bytes(content)
    return name


@pytest.mark.parametrize(
    ("name", "kind", "low", "high", "channels"),
    [
        ("a.png", np.uint16, 0, 1023, 1),
        ("a.png", np.uint16, 0, 4095, 1),
        ("a.png", np.uint16, 0, 4095, 3),
        ("a.png", np.uint16, 0, 255, 3),
        ("a.tif", np.uint16, 0, 4095, 1),
        ("a.tif", np.int32, -1000, 3000, 1),
        ("a.tif", np.int32, 0, 1_000_000, 1),
        ("a.tif", np.float32, 0, 4095, 1),
        ("a.tif", np.float32, -1, 1, 1),
    ],
)
def test_deep_images_are_named_until_their_range_is_stated(name, kind, low, high, channels):
    shares = RAMP if channels == 1 else np.dstack([RAMP, RAMP.T, RAMP[::-1]])
    deep(name, (low + shares * (high - low)).astype(kind))
    assert "value_range" in refused("image-range", load, name).fix
    assert np.abs(load(name, value_range=[low, high])[0] - np.atleast_3d(shares) * 255).max() <= 1.01


def test_deep_grey_with_transparency():
    values = np.dstack([RAMP * 4095, np.where(RAMP < 0.5, 65535, 0)]).astype(np.uint16)
    found = load(deep("a.png", values), value_range=[0, 4095])[0, ..., 0]
    assert np.abs(found - np.where(RAMP < 0.5, RAMP, 1) * 255).max() <= 1


@pytest.mark.parametrize("compression", ["raw", "lzw"])
def test_deep_colour_in_a_tiff(compression):
    shares = np.dstack([RAMP, RAMP.T, RAMP[::-1]])
    codec = av.CodecContext.create("tiff", "w")
    codec.width, codec.height, codec.pix_fmt, codec.options = 32, 32, "rgb48le", {"compression_algo": compression}
    (packet,) = codec.encode(av.VideoFrame.from_ndarray((shares * 4095).astype(np.uint16), "rgb48le"))
    refused("image-range", load, bytes(packet))
    assert np.abs(load(bytes(packet), value_range=[0, 4095])[0] - shares * 255).max() <= 1


def test_one_range_serves_every_image_and_the_cache_follows_it(cold_cache):
    files = deep("bright.png", (RAMP * 4095).astype(np.uint16)), deep("dark.png", (RAMP * 1023).astype(np.uint16))
    for white, peaks in ((4095, [255, 64]), (1023, [255, 255]), (65535, [16, 4])):
        assert load(*files, value_range=[0, white], cache=True).max((1, 2, 3)).round().tolist() == peaks
    assert load((RAMP * 1023).astype(np.uint16), value_range=[0, 4095]).max().round() == 64
    refused("config-value", ImageField, value_range=[4095, 0])


def test_14_bits_are_warned_of_once_and_full_ranges_are_quiet(caplog):
    for name, values in (("a.png", (RAMP * 65535).astype(np.uint16)), ("a.tif", RAMP.astype(np.float32))):
        assert np.abs(load(deep(name, values))[0, ..., 0] - RAMP * 255).max() <= 1
    assert not load(deep("black.png", np.zeros((4, 4), np.uint16))).any()
    assert not caplog.text
    load(*[deep("dim.png", (RAMP * 16383).astype(np.uint16))] * 3)
    assert (caplog.text.count("image-dim"), "[0, 16383]" in caplog.text) == (1, True)


@pytest.mark.parametrize("name", ["a.gif", "a.tif", "a.png", "a.webp"])
def test_frames_after_the_first_are_named(name, caplog):
    caplog.set_level("INFO", "sennit")
    first, second = Image.new("RGB", (8, 8), "white"), Image.new("RGB", (8, 8))
    first.save(name)
    assert (load(name).min() > 250, caplog.text) == (True, "")
    first.save(name, save_all=True, append_images=[second])
    assert (load(name, name).min() > 250, caplog.text.count("image-frames")) == (True, 1)


def test_nan_pixels_are_named():
    assert "NaN" in refused("image-range", load, deep("a.tif", np.full((4, 4), np.nan, np.float32))).message


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_every_orientation_in_every_format(name):
    stored = Image.open(picture("plain.png"))
    for orientation in range(1, 9):
        exif = stored.getexif()
        exif[0x0112] = orientation
        stored.save(name, exif=exif, quality=100, lossless=True) if name != "a.tif" else stored.save(name, exif=exif)
        assert np.abs(decode(name, "").astype(int) - np.array(ImageOps.exif_transpose(stored))).mean() < 3, orientation


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_broken_exif_costs_no_picture(name):
    Image.open(picture("plain.png")).save(name, exif=b"Exif\0\0not a TIFF header")
    assert decode(name, "").shape == (40, 48, 3)


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("pillow_limit", [100, 1500, Image.MAX_IMAGE_PIXELS])
def test_max_pixels_decides_whatever_pillow_allows(pillow_limit, monkeypatch):
    files = [picture(f"a.{suffix}") for suffix in ("png", "jpg", "tif", "webp", "gif", "bmp", "ppm", "tga", "jp2")]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    assert load(*files[:8], max_pixels=48 * 40).shape == (8, 40, 48, 3)
    for image in (*files, Image.new("RGB", (48, 40))):
        for limit in (48 * 40 - 1, 10):
            assert "max_pixels" in refused("limit-pixels", load, image, max_pixels=limit).fix
    assert pillow_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html></html>", "a web page"),
        (b'<?xml version="1.0"?>\n<svg></svg>', "an SVG drawing"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (b'{"error": "rate limit"}', "it is text"),
        (b"%PDF-1.7\n", "a PDF document"),
        (bytes(4096), "zeros"),
        (bytes(128) + b"DICM\2\0", "a DICOM file"),
        (bytes(range(200, 256)), "no known image format"),
    ],
)
def test_a_file_that_is_no_image_says_what_it_is(content, cause):
    Path("a.jpg").write_bytes(content)
    assert cause in refused("media-damaged", load, "a.jpg").message


def test_a_clip_in_an_image_field_is_named():
    assert "`video`" in refused("media-damaged", load, write("a.mp4", range(2))).fix


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "gif", "bmp", "tif"])
def test_a_truncated_image_is_called_cut_short(suffix):
    whole = Path(picture(f"a.{suffix}", size=(200, 200))).read_bytes()
    for kept in (20, len(whole) // 2):
        assert "cut short" in refused("media-damaged", load, whole[:kept]).message, kept


def test_heic_names_its_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "pip install pillow-heif" in refused("extra-missing", load, b"\0\0\0\x18ftypheic" + bytes(40)).fix


def test_heic_is_read_where_its_package_is_installed():
    pillow_heif = pytest.importorskip("pillow_heif")
    image, file = Image.open(picture("a.png", size=(128, 64))), io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=95)
    assert np.abs(load(file.getvalue())[0] - np.array(image)).mean() < 3
    refused("limit-pixels", load, file.getvalue(), max_pixels=100)
    refused("media-damaged", load, file.getvalue()[:-200])


def test_settings_that_cannot_act_are_named(caplog):
    path = picture("a.png")
    to_floats = v2.Compose([v2.Resize((8, 8)), v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)])
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    for options, unused in (
        ({"crop_area": 0.9, "color_strength": 0.1, "augment": ["crop", "color"]}, []),
        ({"crop_area": 0.9, "color_strength": 0.1, "augment": "flip"}, ["crop_area", "color_strength"]),
        ({"size": None, "fit": "pad"}, ["fit"]),
        ({"transform": to_floats, "size": 8}, []),
        ({"transform": to_floats, "augment": "flip", "size": 32}, ["augment", "size"]),
        ({"processor": processor, "size": 16, "mean": processor.image_mean}, []),
        ({"processor": processor, "size": 32, "mean": 0.5, "fit": "pad"}, ["mean", "size", "fit"]),
    ):
        caplog.clear()
        list(Loader([{"image": path}] * 2, {"image": ImageField(**options)}, 1, workers=0))
        assert [message.split("`")[1] for message in caplog.messages] == unused
    with pytest.raises(sennit.ConfigError, match="divided"):
        ImageField(std=0)
