"""Parquet, Arrow and Excel. Embedded images are copied into the index, where any row is one read away."""

import json
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import IO, Any

import pyarrow as pa

from sennit.data.columns import Record, match
from sennit.data.io import storage
from sennit.data.sources.base import Notation, SourceSettings
from sennit.data.sources.files import FileSource
from sennit.data.sources.formats import headers
from sennit.data.sources.formats.hub import class_names
from sennit.data.sources.table import Guess, Row
from sennit.errors import Finding, Place, SennitError, first_line, listing, quote
from sennit.files import display

_ROWS_AT_ONCE = 256


def _damaged(file: str, kind: str, error: Exception) -> SennitError:
    message = f"is not a whole {kind} file: {first_line(error)}."
    return SennitError("file-damaged", message, "save, copy or download it again.", Place(display(file)))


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
                raise _damaged(file, "Parquet or Arrow", error) from error

    @cached_property
    def notation(self) -> Notation:
        """With the class names that `datasets` leaves in a file's schema."""
        with storage.opened(self.files[0]) as binary:
            try:
                metadata = _schema(binary).metadata or {}
            except pa.ArrowException as error:
                raise _damaged(self.files[0], "Parquet or Arrow", error) from error
        features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features")
        return Notation(self.settings.decimal, class_names(features or {}))


def _schema(binary: IO[bytes]) -> Any:
    magic = binary.read(6)
    binary.seek(0)
    if magic.startswith(b"PAR1"):
        from pyarrow.parquet import read_schema

        return read_schema(binary)
    return (pa.ipc.open_file if magic == b"ARROW1" else pa.ipc.open_stream)(binary).schema


def _batches(binary: IO[bytes]) -> Iterator[Any]:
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


class ExcelSource(FileSource):
    class Settings(SourceSettings, headers.HeaderSettings):
        sheet: str | None = None
        """The first with any cells, unless stated."""

    def accepts(self, file: str) -> bool:
        return file.lower().endswith((".xlsx", ".xlsm"))

    def parse(self, file: str) -> Iterator[Row | Finding | Guess]:
        with _workbook(file) as book:
            filled = [sheet.title for sheet in book.worksheets if any(any(cells) for _, cells in _rows(sheet))]
            name = match(self.settings.sheet, book.sheetnames) if self.settings.sheet else (filled or [None])[0]
            if name is None:
                message = f"has no sheet {quote(self.settings.sheet)}." if self.settings.sheet else "holds no cells."
                fix = f"set the source's `sheet` to one of {listing(book.sheetnames)}."
                raise SennitError("sheet-missing", message, fix, Place(display(file)))
            if len(filled) > 1 and not self.settings.sheet:
                message = f"has the sheets {listing(filled)}, and only {quote(name)} is read."
                yield Guess("sheet", name)
                yield Finding("sheet-chosen", "warning", message, "set the source's `sheet`.", display(file))
            yield from headers.records(_rows(book[name]), self.settings, display(file))


@contextmanager
def _workbook(file: str) -> Iterator[Any]:
    import openpyxl

    with storage.opened(file) as binary:
        try:
            book = openpyxl.load_workbook(binary, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError, ValueError) as error:
            raise _damaged(file, "Excel", error) from error
        yield book


def sheet_sizes(file: str) -> dict[str, int]:
    """The number of filled rows in each sheet that has any."""
    with _workbook(file) as book:
        sizes = {sheet.title: sum(any(cells) for _, cells in _rows(sheet)) for sheet in book.worksheets}
    return {name: size for name, size in sizes.items() if size}


def _rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # Some programs state a size that is too small.
    width = 0
    for line, row in enumerate(sheet.iter_rows(), 1):
        width = max(width, len(row))
        yield line, [_text(cell) for cell in row] + [""] * (width - len(row))


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        padded = re.fullmatch("0+", cell.number_format or "")  # The id 007, kept as a number shown with zeros.
        return str(int(value)).zfill(len(padded[0]) if padded else 0)
    return "" if value is None else str(value).removesuffix(" 00:00:00")
