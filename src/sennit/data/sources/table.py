"""Parsed rows in a mapped Arrow file: opening costs the same at any size, and workers share the pages.

A row is JSON, followed by any bytes that it embeds. Typed columns would be smaller, but people's files are not typed:
one answer is 2 and the next is "two". Decoding a row costs about 2 µs.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from sennit.data import cache
from sennit.data.columns import Record
from sennit.data.io.media import Media
from sennit.errors import BadSample, Finding, grouped

_ROWS_IN_A_CHUNK = 16_384
_BYTES_IN_A_CHUNK = 8 << 20
_MOST_COLUMNS = 10_000
MOST_BAD_ROWS_LISTED = 10_000
_BAD = b"!"
_OWNER_ONLY = 0o600
_URL = re.compile(rb':\\?/\\?/[^\s"]*')  # JSON may escape its slashes.
_SCHEMA = pa.schema([("row", pa.large_binary()), ("file", pa.int64()), ("line", pa.int64()), ("check", pa.int64())])
_encode_plain = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode
_decode_plain = json.JSONDecoder().decode


class Row(NamedTuple):
    """Holds a parser's record or the reason that there is none, and the line on which it starts."""

    record: Record | BadSample
    line: int | None = None
    text: str | None = None
    """The record as JSON, if the parser has that already."""


class Guess(NamedTuple):
    """Holds a parser's answer to a setting that was not stated. None stands for the usual one, such as UTF-8."""

    setting: str
    value: str | int | None


class Summary:
    """Gathers what an index says of all its rows, as they pass."""

    def __init__(self) -> None:
        self.count = 0
        self.columns: dict[str, None] = {}
        self.bad_rows: list[int] = []
        self.has_secret = False
        """Whether a row holds a URL that others must not read."""
        self._content = xxhash.xxh3_128()

    @property
    def content(self) -> str:
        return self._content.hexdigest()

    def add(self, row: Row) -> bytes:
        """Counts a row in, and returns the bytes that stand for it."""
        self.count += 1
        if isinstance(row.record, BadSample):
            self._content.update(_BAD)
            if len(self.bad_rows) < MOST_BAD_ROWS_LISTED:
                self.bad_rows.append(self.count - 1)
            found = row.record.findings[0]
            return _BAD + json.dumps([found.code, found.message, found.fix]).encode()
        data = row.text.encode(errors="surrogatepass") if row.text else _encode(row.record)
        self._content.update(data)
        self.has_secret = self.has_secret or _has_url_with_secret(data)
        if len(self.columns) < _MOST_COLUMNS and not row.record.keys() <= self.columns.keys():
            self.columns.update(dict.fromkeys(row.record))
        return data


def write(folder: Path, rows: Iterable[tuple[int, Row | Finding | Guess]]) -> None:
    """Stores rows, each with the number of its file."""
    findings: list[Finding] = []
    guesses: dict[Guess, None] = {}
    summary, starts, file_starts = Summary(), [0], []
    chunk: list[tuple[bytes, int, int, int]] = []
    size, last_file, is_private = 0, -1, False
    with pa.OSFile(str(folder / "rows.arrow"), "wb") as sink, pa.ipc.new_file(sink, _SCHEMA) as writer:

        def flush() -> None:
            writer.write_batch(pa.record_batch(list(map(list, zip(*chunk, strict=True))), schema=_SCHEMA))
            starts.append(starts[-1] + len(chunk))
            chunk.clear()

        for file, row in rows:
            if isinstance(row, Guess):
                guesses[row] = None
                continue
            if isinstance(row, Finding):
                findings = grouped([*findings, row])
                continue
            data = summary.add(row)
            if summary.has_secret and not is_private:
                (folder / "rows.arrow").chmod(_OWNER_ONLY)
                is_private = True
            if file != last_file:
                file_starts.append(starts[-1] + len(chunk))
                last_file = file
            chunk.append((data, file, row.line or 0, xxhash.xxh32_intdigest(data)))
            size += len(data)
            if len(chunk) == _ROWS_IN_A_CHUNK or size > _BYTES_IN_A_CHUNK:
                flush()
                size = 0
        if chunk:
            flush()
    np.save(folder / "file_starts.npy", np.array(file_starts, np.int64))
    about = {
        "starts": starts,
        "columns": list(summary.columns),
        "content": summary.content,
        "bad_rows": summary.bad_rows,
    }
    noticed = {"findings": [asdict(found) for found in findings], "guesses": list(guesses)}
    (folder / "about.json").write_text(json.dumps(about | noticed))


def _has_url_with_secret(data: bytes) -> bool:
    """Tells whether a row holds a URL with a password, or with a query, which may be a signature."""
    end = data.find(b"\0")  # Embedded bytes follow it.
    return any(b"@" in url or b"?" in url for url in _URL.findall(data, 0, len(data) if end < 0 else end))


def _encode(record: Record) -> bytes:
    try:
        return _encode_plain(record).encode(errors="surrogatepass")
    except TypeError:
        pass
    blobs = bytearray()

    def other(value: Any) -> Any:
        if isinstance(value, Media) and value.data is None:
            return {"$part": [value.offset, value.size]}  # Of the row's own file.
        if isinstance(value, bytes | bytearray | memoryview | Media):
            start = len(blobs)
            blobs.extend(value.read() if isinstance(value, Media) else value)
            return {"$bytes": [start, len(blobs)]}
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.dumps(record, default=other, skipkeys=True).encode() + b"\0" + blobs


class _Chunk(NamedTuple):
    offsets: memoryview
    data: memoryview
    files: memoryview
    lines: memoryview
    checks: memoryview


class Table:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        about = json.loads((folder / "about.json").read_text())
        self._starts: list[int] = about["starts"]
        self.columns: list[str] = about["columns"]
        self.content: str = about["content"]
        self.bad_rows: list[int] = about["bad_rows"]
        self.findings = [Finding(**found) for found in about["findings"]]
        self.guesses = [Guess(*guess) for guess in about["guesses"]]
        self.file_starts = np.load(folder / "file_starts.npy")
        self._mapped = pa.memory_map(str(folder / "rows.arrow")).read_buffer()
        self._chunks: dict[int, _Chunk] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def record(self, row: int, files: list[str]) -> Record:
        chunk, at = self._locate(row)
        data = bytes(chunk.data[chunk.offsets[at] : chunk.offsets[at + 1]])
        if xxhash.xxh32_intdigest(data) != chunk.checks[at]:
            raise cache.damaged(self.folder)
        if data[:1] == _BAD:
            raise BadSample(*json.loads(data[1:]))
        end = data.find(b"\0")
        if end < 0:
            return _decode_plain(data.decode(errors="surrogatepass"))

        def restore(node: dict[str, Any]) -> Any:
            if "$bytes" in node:
                return data[end + 1 + node["$bytes"][0] : end + 1 + node["$bytes"][1]]
            return Media(files[chunk.files[at]], *node["$part"]) if "$part" in node else node

        return json.loads(data[:end], object_hook=restore)

    def origin(self, row: int) -> tuple[int, int | None]:
        """Returns the number of a row's file, and its line."""
        chunk, at = self._locate(row)
        return chunk.files[at], chunk.lines[at] or None

    def _locate(self, row: int) -> tuple[_Chunk, int]:
        size = self._starts[-1]
        if not -size <= row < size:
            raise IndexError(f"row {row} of {size}")
        row %= size
        index = bisect_right(self._starts, row) - 1
        return self._chunks.get(index) or self._open(index), row - self._starts[index]

    def _open(self, index: int) -> _Chunk:
        try:
            rows, *numbers = pa.ipc.open_file(self._mapped).get_batch(index).columns
        except (pa.ArrowException, OSError) as error:
            raise cache.damaged(self.folder) from error
        offsets, files, lines, checks = (memoryview(c.buffers()[1]).cast("B").cast("q") for c in (rows, *numbers))
        chunk = self._chunks[index] = _Chunk(offsets, memoryview(rows.buffers()[2]), files, lines, checks)
        return chunk
