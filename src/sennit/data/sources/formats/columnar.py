"""Parquet and Arrow. Embedded images are copied into the index, where any row is one read away."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import IO

import pyarrow as pa

from sennit.data.columns import Record
from sennit.data.io import storage
from sennit.data.sources.base import Notation
from sennit.data.sources.files import FileSource
from sennit.data.sources.formats.hub import class_names

_ROWS_AT_ONCE = 256


class ArrowSource(FileSource):
    def accepts(self, file: str) -> bool:
        return file.lower().endswith((".parquet", ".pq", ".arrow", ".feather"))

    def parse(self, file: str) -> Iterator[Record]:
        with storage.opened(file) as binary:
            try:
                for batch in _batches(binary):
                    for start in range(0, len(batch), _ROWS_AT_ONCE):
                        yield from batch.slice(start, _ROWS_AT_ONCE).to_pylist()
            except pa.ArrowException as error:
                raise storage.damaged(file, "Parquet or Arrow", error) from error

    @cached_property
    def notation(self) -> Notation:
        """Adds the class names that `datasets` leaves in a file's schema."""
        with storage.opened(self.files[0]) as binary:
            try:
                metadata = _schema(binary).metadata or {}
            except pa.ArrowException as error:
                raise storage.damaged(self.files[0], "Parquet or Arrow", error) from error
        features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features")
        return Notation(self.settings.decimal, class_names(features or {}))


def _schema(binary: IO[bytes]) -> pa.Schema:
    magic = binary.read(6)
    binary.seek(0)
    if magic.startswith(b"PAR1"):
        from pyarrow.parquet import read_schema

        return read_schema(binary)
    return (pa.ipc.open_file if magic == b"ARROW1" else pa.ipc.open_stream)(binary).schema


def _batches(binary: IO[bytes]) -> Iterator[pa.RecordBatch]:
    magic = binary.read(6)
    binary.seek(0)
    if magic.startswith(b"PAR1"):
        from pyarrow.parquet import ParquetFile

        yield from ParquetFile(binary).iter_batches(_ROWS_AT_ONCE)
    elif magic == b"ARROW1":
        reader = pa.ipc.open_file(binary)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(binary)
