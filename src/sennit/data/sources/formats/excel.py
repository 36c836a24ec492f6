"""Excel workbooks. Cells are read as the text that a CSV file of the sheet would hold."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sennit.data.columns import match
from sennit.data.io import storage
from sennit.data.sources.base import SourceSettings
from sennit.data.sources.files import FileSource
from sennit.data.sources.formats import headers
from sennit.data.sources.table import Guess, Row
from sennit.errors import Finding, Place, SennitError, listing, quote
from sennit.files import display

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet


class ExcelSource(FileSource):
    class Settings(SourceSettings, headers.HeaderSettings):
        sheet: str | None = None
        """The first with any cells, unless stated."""

    settings: Settings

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
def _workbook(file: str) -> Iterator["Workbook"]:
    import openpyxl

    with storage.opened(file) as binary:
        try:
            book = openpyxl.load_workbook(binary, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError, ValueError) as error:
            raise storage.damaged(file, "Excel", error) from error
        yield book


def sheet_sizes(file: str) -> dict[str, int]:
    """Counts the filled rows in each sheet that has any."""
    with _workbook(file) as book:
        sizes = {sheet.title: sum(any(cells) for _, cells in _rows(sheet)) for sheet in book.worksheets}
    return {name: size for name, size in sizes.items() if size}


def _rows(sheet: "ReadOnlyWorksheet") -> Iterator[tuple[int, list[str]]]:
    sheet.reset_dimensions()  # Some programs state a size that is too small.
    width = 0
    for line, row in enumerate(sheet.iter_rows(), 1):
        width = max(width, len(row))
        yield line, [_text(cell) for cell in row] + [""] * (width - len(row))


def _text(cell: "ReadOnlyCell") -> str:
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        padded = re.fullmatch("0+", cell.number_format or "")  # The id 007, kept as a number shown with zeros.
        return str(int(value)).zfill(len(padded[0]) if padded else 0)
    return "" if value is None else str(value).removesuffix(" 00:00:00")
