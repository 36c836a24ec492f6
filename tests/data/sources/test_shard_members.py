import io
import tarfile
from pathlib import Path
from tarfile import DIRTYPE, FIFOTYPE, LNKTYPE, SYMTYPE

import pytest
import torch

from sennit.data import ImageField, Loader, read
from sennit.data.sources.formats import tar_samples
from tests.data.sources.test_sources import pixels
from tests.helpers import picture

WAYS = {"indexed": ("a.tar", {}), "streamed": ("a.tar", {"stream": True}), "gzipped": ("a.tar.gz", {})}


def shard(way, members):
    """A member is (name, bytes), or (name, type, what it links to)."""
    path, settings = WAYS[way]
    with tarfile.open(path, "w:gz" if path.endswith(".gz") else "w") as archive:
        for name, *content in members:
            info, data = tarfile.TarInfo(name), b""
            if len(content) == 2:
                info.type, info.linkname = content
            else:
                data = content[0]
                info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return read(path, **settings)


@pytest.fixture
def photos(monkeypatch):
    monkeypatch.setattr(tar_samples, "_OPEN_SAMPLES", 2)
    return [picture(f"{n}.jpg", seed=n) for n in range(2)]


@pytest.mark.parametrize("way", WAYS)
def test_links_give_what_they_point_to(way, photos, caplog):
    first, second = (Path(photo).read_bytes() for photo in photos)
    images = [
        ("./d/0.jpg", first),
        ("./d/1.jpg", SYMTYPE, "../blobs/second"),
        ("./d/2.jpg", SYMTYPE, "3.jpg"),
        ("./d/3.jpg", LNKTYPE, "./d/0.jpg"),
        ("./d/4.jpg", LNKTYPE, "d/0.jpg"),
    ]
    members = [("d", DIRTYPE, ""), ("d/._0.jpg", b"from macOS")]
    for number, image in enumerate(images):
        members += [image, (f"d/{number}.txt", LNKTYPE, "d/0.txt") if number else ("d/0.txt", b"a cat")]
    source = shard(way, [*members, ("blobs/second", second)])
    assert [row["text"] for row in source] == ["a cat"] * 5
    assert torch.equal(pixels(source), pixels([{"image": photos[n]} for n in (0, 1, 0, 0, 0)]))
    assert not caplog.text
    assert not getattr(source, "findings", None)


@pytest.mark.parametrize("way", WAYS)
def test_each_member_that_gives_no_sample_is_named(way, photos, caplog):
    data = Path(photos[0]).read_bytes()
    members = [
        ("0.jpg", data),
        ("1.jpg", SYMTYPE, str(Path(photos[0]).absolute())),
        ("2.jpg", SYMTYPE, "2.jpg"),
        ("3.jpg", data),
        ("README", b"about"),
        ("4.jpg", FIFOTYPE, ""),
        ("0.jpg", data),
    ]
    source = shard(way, members)
    loader = Loader(source, {"image": ImageField(size=8)}, 8, max_bad_rows=5)
    assert list(loader)
    messages = "\n".join(sorted(finding.message for finding in loader.skipped))
    assert len(loader.skipped) == 3
    assert '"1.jpg" is a link to' in messages
    assert '"2.jpg" is a link to "2.jpg"' in messages
    assert 'holds "0.jpg" twice' in messages
    assert 'no sample reads: "README", "4.jpg"' in caplog.text + str(getattr(source, "findings", ""))
