import base64
import io
import wave
from pathlib import Path
from urllib.parse import quote_from_bytes

import numpy as np
import pytest
import torch

from sennit.data import Media
from sennit.data.io.media import embedded_kind
from tests.data.sources.test_sources import pixels
from tests.helpers import picture, refused, write_clip

SPELLINGS = {
    "standard": lambda data: base64.b64encode(data).decode(),
    "url-safe, unpadded": lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    "in lines": lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
    "printed": lambda data: str(base64.b64encode(data)),
    "printed in lines": lambda data: str(base64.encodebytes(data)),
    "printed bytes": str,
    "printed by pandas": lambda data: str({"bytes": data, "path": "a.png"}),
    "data URI": lambda data: f"data:application/octet-stream;name=a.b;base64,{base64.b64encode(data).decode()}",
}


@pytest.fixture
def files():
    sound = io.BytesIO()
    with wave.open(sound, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(range(200)))
    images = [Path(picture(f"a.{suffix}")).read_bytes() for suffix in ("jpg", "png", "webp", "gif", "bmp", "tiff")]
    videos = [Path(write_clip(f"a.{suffix}", [0, 0.04])).read_bytes() for suffix in ("mp4", "mkv", "ts")]
    return {"image": images, "video": videos, "audio": [sound.getvalue()]}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_the_file(files, spelling):
    for kind, contents in files.items():
        for data in contents:
            cell = SPELLINGS[spelling](data)
            assert Media.of(f" {cell}\n", "").read() == data
            assert embedded_kind(cell) == kind


def test_other_cells_that_hold_a_file():
    data, array = Path(picture("a.png")).read_bytes(), io.BytesIO()
    np.save(array, np.arange(3))
    assert Media.of(base64.b64encode(data), "").read() == data
    assert Media.of(f"data:image/png,{quote_from_bytes(data)}", "").read() == data
    assert Media.of(base64.b64encode(array.getvalue()).decode(), "").read() == array.getvalue()


def test_a_table_of_base64_equals_the_files():
    photos = [picture(f"{n}.jpg", seed=n) for n in range(3)]
    cells = [base64.b64encode(Path(photo).read_bytes()).decode() for photo in photos]
    Path("a.tsv").write_text("image\tlabel\n" + "".join(f"{cell}\t1\n" for cell in cells))
    assert torch.equal(pixels("a.tsv"), pixels([{"image": photo} for photo in photos]))


@pytest.mark.parametrize(
    "name",
    [
        "a" * 240,
        "0f" * 32,
        "/9j/" + "a" * 60 + ".jpg",
        "/".join(["folder"] * 300),
        "data:1.jpg",
        "b'day' " * 9,
        "Qk1" * 20,
    ],
)
def test_a_name_is_no_file(name):
    assert embedded_kind(name) is None
    assert Media.of(name, "").location == name.strip()


def test_damaged_base64_is_named_in_a_line():
    cell = base64.b64encode(Path(picture("a.png")).read_bytes()).decode()
    for damaged in (cell[:2001], f"{cell[:2000]}*{cell[2000:]}", str(cell.encode())[:2000]):
        message = refused("media-damaged", Media.of, damaged, "").message
        assert "base64" in message
        assert len(message) < 160
