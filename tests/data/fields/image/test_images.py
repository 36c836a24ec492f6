import io
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from torchvision.transforms import v2

from sennit.data import ImageField, Loader
from sennit.data.fields.image.decode import decode
from tests.helpers import picture, refused


def load(*images, augment=None, training=True, **options):
    field = ImageField(**{"mean": 0, "std": 1 / 255} | options, augment=augment)
    loader = Loader(
        [{"image": image} for image in images], {"image": field}, 8, augment=training, workers=0, max_bad_rows=0
    )
    return next(iter(loader))


@pytest.mark.parametrize("size", [(640, 480), (333, 500), (30, 20)])
def test_pixels_match_pillow(size):
    path = picture("a.jpg", size=size)
    expected = v2.Compose([v2.Resize(224, Image.Resampling.BICUBIC), v2.CenterCrop(224), v2.PILToTensor()])(
        Image.open(path)
    )
    assert (load(path)["pixel_values"][0] - expected).abs().mean() < 0.1


def test_a_large_jpeg_is_decoded_smaller_with_the_same_look():
    path = picture("big.jpg", size=(2000, 1500))
    assert decode(path, "", needed=224).shape == (375, 500, 3)
    Image.open(path).save("big.png")
    assert (load(path)["pixel_values"] - load("big.png")["pixel_values"]).abs().mean() < 1


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_images_are_upright(orientation, name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.open(picture("plain.png")).save(name, exif=exif)
    assert np.abs(decode(name, "").astype(int) - np.array(ImageOps.exif_transpose(Image.open(name)))).max() <= 1


def test_every_mode_looks_as_in_a_viewer():
    palette = Image.new("P", (4, 4), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    cases = [
        (Image.new("I;16", (4, 4), 32896), "PNG", (128, 128, 128)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 128)), "PNG", (127, 127, 127)),
        (Image.new("L", (4, 4), 70), "JPEG", (70, 70, 70)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (palette, "GIF", (10, 20, 30)),
    ]
    for image, kind, colour in cases:
        image.save("named.jpg", kind)
        assert np.abs(decode("named.jpg", "").astype(int) - colour).max() <= 1, image.mode


def test_bad_files_are_named():
    whole, png = Path(picture("a.jpg", size=(200, 200))).read_bytes(), Path(picture("a.png")).read_bytes()
    for content, cause in (
        (b"", "empty"),
        (whole[: len(whole) // 2], "cut short"),
        (b"<html>", "web page"),
        (png[:-400], "whole"),
    ):
        Path("bad.jpg").write_bytes(content)
        finding = refused("media-damaged", load, "a.jpg", "bad.jpg")
        assert (cause in finding.message, "bad.jpg" in finding.message, finding.line) == (True, True, 2)
    refused("media-missing", load, "none.jpg")
    huge = bytearray(whole)
    huge[whole.index(b"\xff\xc0") + 5 : whole.index(b"\xff\xc0") + 9] = b"\xea\x60\xea\x60"
    refused("limit-pixels", load, bytes(huge))


def test_paths_as_other_systems_write_them():
    expected = load(picture("img/café 12.jpg"))["pixel_values"]
    for spelling in (
        "img\\café 12.jpg",
        " img/cafe\u0301 12.jpg ",
        "img/café 12.0.jpg",
        Path("img/café 12.jpg").read_bytes(),
    ):
        assert torch.equal(load(spelling)["pixel_values"], expected)
    picture("img/0007.jpg")
    assert torch.equal(load("7", path="img/{image:04d}.jpg")["pixel_values"], expected)


def test_fits_pairs_and_own_sizes():
    wide, tall = picture("w.png", (255, 0, 0), (80, 20)), picture("t.png", size=(10, 30))
    padded = load(wide, size=16, fit="pad", mean=0.5, std=0.5)["pixel_values"][0, 0]
    assert padded[:6].abs().max() < 0.01 < padded[6:10].min()
    assert load([wide, tall], size=[8, 12], fit="stretch")["pixel_values"].shape == (1, 2, 3, 8, 12)
    own = load(wide, tall, size=None, mean=0.5)
    assert own["pixel_mask"].sum((1, 2)).tolist() == [1600, 300]
    assert not own["pixel_values"][1, :, :, 10:].any()
    assert load(picture("strip.png", size=(30000, 1)))["pixel_values"].shape == (1, 3, 224, 224)


@pytest.mark.parametrize(
    "options", [{}, {"augment": "crop"}, {"augment": ["flip", "color"]}, {"augment": "crop", "presize": 20}]
)
def test_the_cache_changes_no_pixel_and_follows_the_file(options, cold_cache):
    for seed in (1, 2):
        path = picture("a.png", seed=seed)
        fresh = load(path, path, size=16, **options)["pixel_values"]
        for _ in range(2):
            assert torch.equal(load(path, path, size=16, cache=True, **options)["pixel_values"], fresh)
    segments = list(cold_cache.glob("pixels/*/*.bin"))
    assert len(segments) == 2
    for damaged in (segments, cold_cache.glob("pixels/*/index.sqlite")):
        for file in damaged:
            file.write_bytes(b"\x07" * file.stat().st_size)
        assert torch.equal(load(path, path, size=16, cache=True, **options)["pixel_values"], fresh)


def test_a_full_cache_only_slows(cold_cache, monkeypatch, caplog):
    monkeypatch.setenv("SENNIT_CACHE_LIMIT", "1KB")
    assert torch.equal(load(picture("a.png"), cache=True)["pixel_values"], load("a.png")["pixel_values"])
    assert "cache-full" in caplog.text


def test_own_transforms_and_processors():
    path = picture("a.png")
    transform = v2.Compose([v2.Resize((8, 8)), v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)])
    assert torch.equal(load(path, transform=transform)["pixel_values"][0], transform(Image.open(path)))
    Path("own.py").write_text("def grey(image):\n    return image.convert('L')\n")
    grey = load(path, transform="own.py:grey", size=8)["pixel_values"][0]
    assert torch.equal(grey[0], grey[1])
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    expected = processor(Image.open(io.BytesIO(Path(path).read_bytes())), return_tensors="pt")["pixel_values"]
    assert torch.equal(load(path, processor=processor)["pixel_values"], expected)
