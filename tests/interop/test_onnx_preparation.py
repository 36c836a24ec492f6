"""The graphs that prepare a row give what the fields give."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from sennit.batch import Batch
from sennit.data.fields.image.field import ImageField
from sennit.data.fields.tabular.category import CategoryField
from sennit.data.fields.tabular.date import DateField
from sennit.data.fields.tabular.number import NumberField
from sennit.data.sample import Sample
from sennit.data.sources.opening import read
from sennit.interop.onnx import example
from sennit.interop.onnx.numbers import write_number_graph
from sennit.interop.onnx.pictures import write_picture_graph
from tests.helpers import ROOT

SIZES = [(60, 80), (80, 60), (32, 32), (1, 300), (190, 2), (5, 7), (97, 33), (64, 128), (333, 200), (390, 401)]


def both_ways(field, rows, write_graph, folder):
    """Each row's arrays from the field, and from the example."""
    field.name = "x"
    source = read(rows)
    samples = [Sample(at, source, at) for at in range(len(rows))]
    field.fit([field.survey(samples)] if hasattr(field, "survey") else [], None)
    steps, file = field.onnx_steps().settings, folder / "prepare.onnx"
    if write_graph:
        write_graph(steps, file)
    for sample, row in zip(samples, rows, strict=True):
        batch = Batch(field.collate([field.load(sample)]))
        field.finish(batch)
        found = example.arrays(row, "x", steps, str(file))
        yield [tensor[0] for tensor in batch.values()], [torch.tensor(np.array(array)) for array in found]


def noise(name, size, mode="RGB", **options):
    pixels = np.random.default_rng(size).integers(0, 256, (*size, 4), np.uint8)
    Image.fromarray(pixels).convert(mode).save(name, **options)
    return {"x": name}


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 32},
        {"size": [24, 40]},
        {"size": [31, 20], "fit": "pad", "mean": 0.5},
        {"size": [24, 40], "fit": "stretch"},
        {"size": 32, "presize": 48},
        {"size": 32, "resize": 37},
        {"size": 32, "resize": [40, 50]},
    ],
    ids=str,
)
def test_a_picture_gets_the_very_pixels_of_the_field(settings, tmp_path):
    rows = [noise(f"{at}.{kind}", size) for at, size in enumerate(SIZES) for kind in ("png", "jpg")]
    for expected, found in both_ways(ImageField(**settings), rows, write_picture_graph, tmp_path):
        assert torch.equal(expected[0], found[0])


def test_turned_grey_cmyk_transparent_and_absent_pictures_are_read_alike(tmp_path):
    rows = [noise("grey.jpg", (200, 300), "L"), noise("cmyk.jpg", (200, 300), "CMYK"), noise("a.png", (9, 9), "RGBA")]
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[274] = orientation
        rows.append(noise(f"{orientation}.jpg", (100, 131), exif=exif))
    field = ImageField(size=32, allow_empty=True)
    for expected, found in both_ways(field, [*rows, {"x": ""}], write_picture_graph, tmp_path):
        assert torch.equal(expected[0], found[0])


def test_a_picture_in_memory_is_handed_to_the_example_without_loss():
    field, pixels = ImageField(size=32), np.random.default_rng(0).integers(0, 256, (9, 7, 3), np.uint8)
    field.name = "x"
    (file,) = field.onnx_row(Sample(0, read([{"x": Image.fromarray(pixels)}]), 0))["x"]
    assert isinstance(file, io.BytesIO) and (example.picture(file, field.onnx_steps().settings) == pixels).all()


def test_numbers_are_scaled_held_and_marked_as_blank_alike(tmp_path):
    cells = [*(2.0**power for power in range(20)), 0, "-3.5", "", "N/A", "Unknown", None]
    rows = [{"tail": cell, "even": at % 5} for at, cell in enumerate(cells * 4)] + [{"tail": 1, "even": 1e9}]
    field = NumberField(["tail", "even"], blanks=["unknown"])
    pairs = list(both_ways(field, rows, write_number_graph, tmp_path))
    assert field.scales[0].log_unit and pairs[-1][0][0][1] == 8
    for expected, found in pairs:
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-7)


def test_dates_get_the_same_days_and_cycles(tmp_path):
    cells = ["31/12/2024", "01/02/1960", "2021-03-04T15:30:00+02:00", "", "2000-01-01"]
    rows = [{"from": cell, "to": other} for cell, other in zip(cells, cells[::-1], strict=True)]
    for expected, found in both_ways(DateField(["from", "to"], format="%d/%m/%Y"), rows, write_number_graph, tmp_path):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-7)


def test_every_spelling_of_a_category_gets_its_number(tmp_path):
    rows = [{"x": cell} for cell in ("Navy  Blue", " navy blue", "00501", 501, 501.0, "0", "", None, True, "other")]
    field = CategoryField(vocabularies=[["navy blue", "501", "0", "", "true"]])
    pairs = list(both_ways(field, rows, None, tmp_path))
    assert [int(found[0]) for _, found in pairs] == [int(expected[0]) for expected, _ in pairs]
    assert {int(found[0]) for _, found in pairs} == set(range(6))


def test_the_manual_shows_the_example_that_exports_carry():
    assert Path(example.__file__).read_text() in (ROOT / "docs/onnx.md").read_text()
