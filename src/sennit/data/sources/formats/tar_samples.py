"""The samples of one WebDataset shard: which members of a tar file belong together, and the record that they make."""

import json
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from sennit.data.io import storage
from sennit.data.io import text as text_io
from sennit.data.io.media import Media
from sennit.data.sources.formats.folders import MEDIA
from sennit.data.sources.formats.json_walk import too_deep
from sennit.data.sources.formats.tar_links import Links, is_link, links_of_zipped
from sennit.data.sources.table import Row
from sennit.errors import BadSample, Finding, Place, SennitError, first_line, listing, plural, quote
from sennit.files import display

Member = Media | BadSample
"""A member of a shard, or why it cannot be read. Text, and whatever cannot be found again by its place, has `data`."""

_NAMES = {"txt": "text", "text": "text", "caption": "text", "cls": "label", **MEDIA}
PARSED = ("txt", "text", "caption", "cls", "json")
_CLUTTER = re.compile(r"\._.*|\.DS_Store|\.gitkeep")
_OPEN_SAMPLES = 1000
"""How far apart a sample's members may lie in a gzipped shard, whose bytes must be held."""


def rows(file: str) -> Iterator[Row | Finding]:
    """Yields a row for each sample of a shard, then what is odd about the shard."""
    shard = Shard(file)
    for number, (key, members) in enumerate(shard.samples(), 1):
        yield Row(record_of(key, members), number)
    yield from shard.findings()


class Shard:
    """Makes one pass over a tar file, and accounts for each of its members."""

    def __init__(self, file: str) -> None:
        self.file = file
        self._is_zipped = False
        self._links: Links | None = None
        self._unnamed: dict[int, str] = {}
        """Members that are not called KEY.EXTENSION, by their offset."""
        self._linked_to: set[int] = set()
        self._kinds: Counter[frozenset[str]] = Counter()
        """How many samples have each set of members."""
        self._first_of_kind: dict[frozenset[str], tuple[int, str]] = {}

    def samples(self) -> Iterator[tuple[str, dict[str, Member]]]:
        """Yields each sample's key, and its members by extension."""
        for number, (key, members) in enumerate(self._grouped(), 1):
            kind = frozenset(_NAMES.get(name, name) for name in members)
            self._kinds[kind] += 1
            self._first_of_kind.setdefault(kind, (number, key))
            yield key, members

    def findings(self) -> Iterator[Finding]:
        """Names incomplete samples and unread members, once `samples` has ended."""
        kinds, file = self._kinds, display(self.file)
        usual = max(kinds, key=lambda kind: (kinds[kind], len(kind)), default=frozenset())
        for kind, count in kinds.items():
            if lacking := sorted(usual - kind):
                number, key = self._first_of_kind[kind]
                message = f"sample {quote(key)} has no {listing(lacking)}, as the others do."
                fix = "pack it again, with each sample's members next to each other."
                yield Finding("sample-incomplete", "warning", message, fix, file, number, count)
        if unread := [name for offset, name in self._unnamed.items() if offset not in self._linked_to]:
            message = f"holds {plural(len(unread), 'member')} that no sample reads: {listing(unread, 5)}."
            fix = "name a sample's files KEY.EXTENSION, as in 0001.jpg, or leave them out of the shard."
            yield Finding("members-unread", "warning", message, fix, file)

    def _grouped(self) -> Iterator[tuple[str, dict[str, Member]]]:
        samples: dict[str, dict[str, Member]] = {}
        seen: set[tuple[str, str]] = set()
        for key, suffix, value in self._members():
            samples.setdefault(key, {})[suffix] = _repeated(f"{key}.{suffix}") if (key, suffix) in seen else value
            seen.add((key, suffix))
            if self._is_zipped and len(samples) > _OPEN_SAMPLES:
                oldest = next(iter(samples))
                yield oldest, samples.pop(oldest)
        yield from samples.items()

    def _members(self) -> Iterator[tuple[str, str, Member]]:
        with storage.opened(self.file, unzip=False) as binary, ExitStack() as stack:
            self._is_zipped = storage.is_gzip(binary)
            try:
                archive = stack.enter_context(tarfile.open(fileobj=binary, mode="r|gz" if self._is_zipped else "r:"))
                for member in archive:
                    folder, slash, base = member.name.removeprefix("./").rpartition("/")
                    stem, _, suffix = base.partition(".")
                    if stem and suffix and (member.isfile() or is_link(member)):
                        yield folder + slash + stem, suffix.lower(), self._value(archive, member, suffix.lower(), stack)
                    elif not member.isdir() and not _CLUTTER.fullmatch(base):
                        self._unnamed[member.offset] = member.name
                if not self._is_zipped and (binary.seek(archive.offset), binary.read(512))[1] != bytes(512):
                    raise tarfile.ReadError("it ends without its closing block")
            except tarfile.TarError as error:
                message, fix = f"is not a whole tar file: {first_line(error)}.", "copy or download it again."
                raise SennitError("file-damaged", message, fix, Place(display(self.file))) from error

    def _value(self, archive: tarfile.TarFile, member: tarfile.TarInfo, suffix: str, stack: ExitStack) -> Member:
        _refuse_outside(member, self.file)
        if is_link(member):
            if self._links is None:
                self._links = stack.enter_context(links_of_zipped(self.file)) if self._is_zipped else Links(archive)
            target = self._links.target(member)
            if target is None:
                return _broken_link(member)
            archive, member = self._links.archive, target
            self._linked_to.add(target.offset)
        has_place = not (self._is_zipped or member.issparse())
        if has_place and suffix not in PARSED:
            return Media(self.file, member.offset_data, member.size)
        if member.size > 16 * text_io.MAX_LINE:
            raise text_io.too_long(Place(display(self.file)))
        data = archive.extractfile(member).read()  # type: ignore[union-attr]
        return Media(self.file, member.offset_data, member.size, data) if has_place else Media(data=data)


def _refuse_outside(member: tarfile.TarInfo, file: str) -> None:
    if member.name.startswith("/") or ".." in member.name.split("/"):
        message = f"the member {quote(member.name)} points outside the archive."
        raise SennitError("tar-unsafe", message, "pack it again with relative names.", Place(display(file)))


def _broken_link(link: tarfile.TarInfo) -> BadSample:
    message = f"the member {quote(link.name)} is a link to {quote(link.linkname)}, which is no file in the shard."
    return BadSample("media-missing", message, "pack the files themselves, as `tar --dereference` does.")


def _repeated(name: str) -> BadSample:
    return BadSample("sample-repeated", f"the shard holds {quote(name)} twice.", "give each sample its own name.")


def record_of(key: str, members: dict[str, Member]) -> dict[str, Any] | BadSample:
    record: dict[str, Any] = {"__key__": key}
    for suffix, member in members.items():
        if isinstance(member, BadSample):
            return member
        value: Any = member if member.data is None else member.data
        if suffix in PARSED:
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
