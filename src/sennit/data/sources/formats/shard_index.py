"""The index of one WebDataset shard: where each member lies, in about 25 bytes a sample.

Samples are lines of JSON, deflated in runs. A line holds the key and, for each member, its offset and size. Text is
read from the shard again when it is asked for, unless it is as short as a label or is to be kept.
"""

import json
import zlib
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from sennit.data.columns import Record
from sennit.data.io import storage
from sennit.data.io.media import Media
from sennit.data.sources.formats.tar_samples import PARSED, Member, Shard, record_of
from sennit.data.sources.table import Row, Summary
from sennit.errors import BadSample

RUN = 32
"""Neighbours that are deflated together. They also stay close in the shuffled order, to read in sequence."""
_LONGEST_KEPT = 16
_BYTES_AS_TEXT = "latin-1"
_to_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class About:
    """Says what a shard holds, without its samples."""

    count: int
    content: str
    columns: list[str]
    bad_rows: list[int]
    findings: list[dict[str, Any]]
    has_secret: bool

    def as_array(self) -> np.ndarray:
        return np.frombuffer(_to_json(asdict(self)).encode(), np.uint8)

    @classmethod
    def of(cls, array: np.ndarray) -> "About":
        return cls(**json.loads(array.tobytes()))


def index_shard(file: str, keep_text: bool) -> tuple[About, np.ndarray]:
    """Reads a shard's headers and texts. Returns what it holds, and the bytes that `ShardIndex` reads."""
    shard, summary = Shard(file), Summary()
    lines: list[str] = []
    try:
        for key, members in shard.samples():
            record = record_of(key, members)
            summary.add(Row(record))
            lines.append(_line(key, members, record, keep_text))
    except FileNotFoundError as error:
        raise storage.missing(file) from error
    except OSError as error:
        raise storage.unreadable(file, error) from error
    runs = [zlib.compress("\n".join(lines[at : at + RUN]).encode()) for at in range(0, len(lines), RUN)]
    starts = np.cumsum([8 * (len(runs) + 1), *map(len, runs)], dtype="<i8")
    findings = list(map(asdict, shard.findings()))
    has_secret = keep_text and summary.has_secret
    about = About(summary.count, summary.content, list(summary.columns), summary.bad_rows, findings, has_secret)
    return about, np.frombuffer(b"".join([starts.tobytes(), *runs]), np.uint8)


def _line(key: str, members: dict[str, Member], record: Record | BadSample, keep_text: bool) -> str:
    if isinstance(record, BadSample):
        finding = record.findings[0]
        return _to_json([None, [finding.code, finding.message, finding.fix]])
    stored: dict[str, str | tuple[int, int | None]] = {}
    for suffix, member in members.items():
        assert isinstance(member, Media)
        if member.data is not None and (keep_text or not member.location or len(member.data) <= _LONGEST_KEPT):
            stored[suffix] = member.data.decode(_BYTES_AS_TEXT)
        else:
            stored[suffix] = member.offset, member.size
    return _to_json([key, stored])


class ShardIndex:
    """Gives a shard's records by number, from the bytes that `index_shard` made."""

    def __init__(self, file: str, data: np.ndarray) -> None:
        self._file, self._data = file, data

    def record(self, row: int) -> Record:
        run, inside = divmod(row, RUN)
        start, end = self._data[8 * run : 8 * run + 16].view("<i8").tolist()
        key, stored = json.loads(zlib.decompress(self._data[start:end].data).split(b"\n")[inside])
        if key is None:
            raise BadSample(*stored)
        record = record_of(key, {suffix: self._member(suffix, value) for suffix, value in stored.items()})
        if isinstance(record, BadSample):
            raise record
        return record

    def _member(self, suffix: str, stored: str | list[int]) -> Media:
        if isinstance(stored, str):
            return Media(data=stored.encode(_BYTES_AS_TEXT))
        offset, size = stored
        if suffix not in PARSED:
            return Media(self._file, offset, size)
        try:
            return Media(data=storage.read_bytes(self._file, offset, size))
        except FileNotFoundError as error:
            raise storage.missing(self._file) from error
