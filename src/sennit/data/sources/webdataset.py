"""WebDataset shards. The index holds where each member lies, so shards shuffle and resume like any other source."""

import json
import tarfile
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

from sennit.data import storage
from sennit.data.media import Media
from sennit.data.sources import decoding
from sennit.data.sources.files import FileSource
from sennit.data.sources.folders import MEDIA
from sennit.data.sources.json_walk import too_deep
from sennit.data.sources.table import Row
from sennit.errors import BadSample, Finding, Place, SennitError, first_line, listing, quote
from sennit.files import display

_NAMES = {"txt": "text", "text": "text", "caption": "text", "cls": "label", **MEDIA}
_PARSED = ("txt", "text", "caption", "cls", "json")
_RUN = 32
"""Neighbours that stay close in the shuffled order, so that reads are mostly in sequence."""
_OPEN_SAMPLES = 1000
"""How far apart a sample's members may lie in a gzipped shard, whose bytes must be held."""


class WebDatasetSource(FileSource):
    """A column for each extension, and `image`, `video`, `audio`, `text` and `label` for the usual ones."""

    def accepts(self, file: str) -> bool:
        return file.lower().endswith((".tar", ".tar.gz", ".tgz"))

    @property
    def must_stream(self) -> bool:  # type: ignore[override]
        with storage.opened(self.files[0], unzip=False) as binary:
            return storage.is_gzip(binary)

    @cached_property
    def blocks(self) -> list[int]:  # type: ignore[override]
        edges = [*self.table.file_starts.tolist(), len(self)]
        return [first for start, end in pairwise(edges) for first in range(start, end, _RUN)]

    def parse(self, file: str) -> Iterator[Row | Finding]:
        kinds: Counter[frozenset[str]] = Counter()
        firsts: dict[frozenset[str], tuple[int, str]] = {}
        for number, (key, members) in enumerate(self._samples(file), 1):
            kind = frozenset(_NAMES.get(name, name) for name in members)
            kinds[kind] += 1
            firsts.setdefault(kind, (number, key))
            yield Row(_record(key, members), number)
        usual = max(kinds, key=lambda kind: (kinds[kind], len(kind)), default=frozenset())
        for kind, count in kinds.items():
            if lacking := sorted(usual - kind):
                number, key = firsts[kind]
                message = f"sample {quote(key)} has no {listing(lacking)}, as the others do."
                yield Finding("sample-incomplete", "warning", message, "pack it again.", display(file), number, count)

    def _samples(self, file: str) -> Iterator[tuple[str, dict[str, Any]]]:
        samples: dict[str, dict[str, Any]] = {}
        with storage.opened(file, unzip=False) as binary:
            zipped = storage.is_gzip(binary)
            try:
                with tarfile.open(fileobj=binary, mode="r|gz" if zipped else "r:") as archive:
                    for member in archive:
                        folder, slash, base = member.name.removeprefix("./").rpartition("/")
                        stem, _, suffix = base.partition(".")
                        if not member.isfile() or not stem or not suffix:
                            continue
                        _refuse_unsafe(member, zipped or suffix.lower() in _PARSED, file)
                        value: Any = Media(file, member.offset_data, member.size)
                        if zipped or suffix.lower() in _PARSED:
                            value = archive.extractfile(member).read()  # type: ignore[union-attr]
                        members = samples.setdefault(folder + slash + stem, {})
                        members[suffix.lower()] = _repeated(member.name) if suffix.lower() in members else value
                        if zipped and len(samples) > _OPEN_SAMPLES:
                            oldest = next(iter(samples))
                            yield oldest, samples.pop(oldest)
                    if not zipped and (binary.seek(archive.offset), binary.read(512))[1] != bytes(512):
                        raise tarfile.ReadError("it ends without its closing block")
            except tarfile.TarError as error:
                message, fix = f"is not a whole tar file: {first_line(error)}.", "copy or download it again."
                raise SennitError("file-damaged", message, fix, Place(display(file))) from error
        yield from samples.items()


def _refuse_unsafe(member: tarfile.TarInfo, is_read: bool, file: str) -> None:
    if member.name.startswith("/") or ".." in member.name.split("/"):
        message = f"the member {quote(member.name)} points outside the archive."
        raise SennitError("tar-unsafe", message, "pack it again with relative names.", Place(display(file)))
    if is_read and member.size > 16 * decoding.MAX_LINE:
        raise decoding.too_long(Place(display(file)))


def _repeated(name: str) -> BadSample:
    return BadSample("sample-repeated", f"the shard holds {quote(name)} twice.", "give each sample its own name.")


def _record(key: str, members: dict[str, Any]) -> dict[str, Any] | BadSample:
    record: dict[str, Any] = {"__key__": key}
    for suffix, value in members.items():
        if isinstance(value, BadSample):
            return value
        if suffix in _PARSED:
            try:
                value = value.decode("utf-8-sig").strip()
                if suffix == "json" and (bad := too_deep(value)):
                    return bad
                value = json.loads(value) if suffix == "json" else value
            except ValueError as error:
                return BadSample("media-damaged", f"{key}.{suffix} cannot be read: {error}.", "pack it again.")
        record[suffix] = value
        record.setdefault(_NAMES.get(suffix, suffix), value)
    return record
