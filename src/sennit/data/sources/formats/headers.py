"""From rows of cells to records: finds the header beneath any title rows, and accounts for every row after it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Annotated

from pydantic import Field

from sennit.config.settings import Settings
from sennit.data.sources.files import MEDIA
from sennit.data.sources.listing import extension
from sennit.data.sources.table import Guess, Row
from sennit.errors import BadSample, Finding, Place, SennitError, listing, plural, quote

Cells = tuple[int, list[str] | BadSample]
"""A line number, and the cells of the row that starts there."""

_LOOKAHEAD = 60
_MOST_TITLE_ROWS = 15


class HeaderSettings(Settings):
    header: Annotated[int, Field(ge=1)] | None = None
    """The line that holds the column names. Found unless stated."""
    columns: list[str] | None = None
    """Names for the columns of a file without a header."""


def records(rows: Iterable[Cells], settings: HeaderSettings, file: str) -> Iterator[Row | Finding | Guess]:
    rows = (row for row in rows if isinstance(row[1], BadSample) or _has_content(row[1]))
    head = list(islice(rows, _LOOKAHEAD + (settings.header or 0)))
    if not head:
        return
    at = _header_index(head, settings, file)
    header = [str(cell) for cell in head[at][1]] if at >= 0 else []  # type: ignore[union-attr]
    if not settings.header and not settings.columns:
        yield Guess("header", head[at][0] if at else None)
        yield from _doubts(head, at, file)
    names = settings.columns or [" ".join(cell.replace("\ufeff", "").split()) for cell in header]
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    allowed = len(names)
    names, repeated = _distinct(names)
    if repeated:
        message = f"the header has {listing(repeated)} more than once. The later ones are read as name_2 and so on."
        yield Finding("column-repeated", "warning", message, "give each column its own name.", file, head[at][0])
    for line, cells in chain(head[at + 1 :], rows):
        if isinstance(cells, BadSample):
            yield Row(cells, line)
        elif cells == header:
            yield Finding("header-repeated", "info", "the header stands here again, and is no row.", "", file, line)
        elif len(cells) == width:
            yield Row(dict(zip(names, cells, strict=False)), line)
        elif len(cells) > allowed and _has_content(cells[allowed:]):
            message = f"the row has {len(cells)} cells, and the header has {width}: {quote(cells)}."
            yield Row(BadSample("row-width", message, "put quotes around a cell that holds the separator."), line)
        else:
            if len(cells) < width:
                message = f"the row has {plural(len(cells), 'cell')}, and the header has {width}."
                yield Finding("row-short", "warning", message, "check it for a lost cell or a line break.", file, line)
            pairs = enumerate(zip(names, cells, strict=False))
            yield Row({name: cell for index, (name, cell) in pairs if index < width or _has_content([cell])}, line)


def _doubts(head: list[Cells], at: int, file: str) -> Iterator[Finding]:
    """Yields what to say of a header that was found rather than stated."""
    rows = [[] if isinstance(cells, BadSample) else cells for _, cells in head]
    line, header = head[at][0], rows[at]
    if at:
        message = f"is taken as the header, and the {plural(at, 'row')} above it as a title."
        is_doubtful = any(len(cells) >= len(header) and all(map(str.strip, map(str, cells))) for cells in rows[:at])
        fix = "if that is wrong, set the source's `header`."
        yield Finding("title-rows", "warning" if is_doubtful else "info", message, fix, file, line)
    below = [cells for cells in rows[at + 1 :] if cells != header]
    is_numbered = header == [str(position) for position in range(len(header))]  # As pandas names nameless columns.
    if not is_numbered and _are_values(header, below):
        message = f"is taken as the header, but looks like a row of data: {quote(header)}."
        fix = f"name the columns with the source's `columns`, or set `header: {line}` if these are their names."
        yield Finding("header-doubtful", "warning", message, fix, file, line)


def _are_values(cells: list[str], below: list[list[str]]) -> bool:
    """Tells whether a cell is a media file's name, or comes again and again in its column."""
    for position, cell in enumerate(cells):
        repeats = sum(other[position : position + 1] == [cell] for other in below)
        if extension(str(cell).strip()) in MEDIA or (_has_content([cell]) and repeats > 1):
            return True
    return False


def _has_content(cells: Sequence[str]) -> bool:
    return any(cell.strip() if isinstance(cell, str) else cell is not None for cell in cells)


def _header_index(head: list[Cells], settings: HeaderSettings, file: str) -> int:
    if settings.columns and not settings.header:
        return -1
    rows = {index: cells for index, (_, cells) in enumerate(head) if not isinstance(cells, BadSample)}
    if settings.header:
        at = next((index for index in rows if head[index][0] == settings.header), None)
        if at is None:
            fix = "set the source's `header` to the line that holds the column names."
            raise SennitError("header-missing", "holds no column names.", fix, Place(file, settings.header))
        return at
    if isinstance(first := head[0][1], BadSample) and not rows:
        raise SennitError.of([first.at(Place(file, head[0][0]))])
    filled = {index: {at for at, cell in enumerate(cells) if _has_content([cell])} for index, cells in rows.items()}
    counts = Counter(chain.from_iterable(filled.values()))
    usual = {column for column, count in counts.items() if count * 2 >= len(rows)}
    early = [index for index in rows if index <= _MOST_TITLE_ROWS]
    named = [index for index in early if _are_names(rows[index])]
    # The first column may be nameless, as pandas writes its index.
    whole = [
        index for index in named if filled[index] >= (usual - {0} or usual) and len(filled[index]) * 2 >= len(usual)
    ]
    mostly = [index for index in early if len(filled[index] & usual) * 2 > len(usual)]
    if whole and not (mostly and mostly[0] < whole[0] and _is_like_data(whole[0], rows)):
        return whole[0]
    return mostly[0] if mostly else next(iter(rows))


def _are_names(cells: list[str]) -> bool:
    names = [str(cell).strip() for cell in cells if _has_content([cell])]
    if len(names) > 1 and all(name.endswith(":") for name in names):
        return True  # In a title, as in "Made on:", a value follows the colon.
    return not any(re.fullmatch(r"[-+]?[\d.,:/ -]+|.*:|#.* .*", name) for name in names)


def _is_like_data(index: int, rows: dict[int, list[str]]) -> bool:
    """Tells whether a row's cells come again in their columns, or look like file names, as column names do not."""
    others = [cells for other, cells in rows.items() if other > index]
    return any(
        re.search(r"\.\w{3,4}$", str(cell)) or any(cells[at : at + 1] == [cell] for cells in others)
        for at, cell in enumerate(rows[index])
        if _has_content([cell])
    )


def _distinct(names: list[str]) -> tuple[list[str], list[str]]:
    seen: Counter[str] = Counter()
    distinct = []
    for position, name in enumerate(names, 1):
        seen[name] += 1
        distinct.append(f"column_{position}" if not name else name if seen[name] == 1 else f"{name}_{seen[name]}")
    return distinct, [name for name, count in seen.items() if name and count > 1]
