"""Text files as people save them: any usual encoding, any line end, gzipped or not."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Annotated, Any

from pydantic import AfterValidator

from sennit.config.settings import invalid
from sennit.data import storage
from sennit.data.sources.base import SourceSettings
from sennit.errors import BadSample, Finding, Place, SennitError, quote
from sennit.files import display

MAX_LINE = 64_000_000
"""Characters in one line or one JSON row: a whole book has under 5 million."""
_BLOCK = 1 << 20
_BLOCKS_SEARCHED = 256
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_UNDECODED = re.compile("[\udc80-\udcff]")


def _known_encoding(name: str) -> str:
    try:
        b"".decode(name) or "a".encode(name)
    except LookupError:
        raise invalid(f"is {quote(name)}, which is no encoding.", "write one such as utf-8, gbk or cp1252.") from None
    return name


class TextSettings(SourceSettings):
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """Told from the content unless stated."""


def wide_encoding(head: bytes) -> str | None:
    """The encoding, if the first bytes settle it."""
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    even, odd = head[:2000:2], head[1:2000:2]
    if len(odd) > 1 and (even.count(0) > len(even) / 2) != (odd.count(0) > len(odd) / 2):
        return "utf-16-be" if even.count(0) > odd.count(0) else "utf-16-le"
    return None


@contextmanager
def open_text(file: str, encoding: str | None) -> Iterator[tuple[IO[str], list[Finding]]]:
    """The text with its line ends as they are, and a finding if the encoding had to be guessed."""
    with storage.opened(file) as binary:
        findings: list[Finding] = []
        if encoding is None:
            encoding, findings = _guess(binary, display(file))
            binary.seek(0)
        elif codecs.lookup(encoding).name == "utf-8":
            encoding = "utf-8-sig"
        try:
            yield io.TextIOWrapper(binary, encoding, errors="surrogateescape", newline=""), findings
        except UnicodeError as error:
            fix = "set the source's `encoding`, or save the file as UTF-8."
            raise SennitError("encoding", f"is not {encoding} text: {error}.", fix, Place(display(file))) from error


def lines(text: IO[str], file: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise too_long(Place(display(file), number))
        yield number, line


def too_long(place: Place) -> SennitError:
    fix = "check that this is the right file and format, or split the row."
    return SennitError("limit-line", f"a row is longer than the limit of {MAX_LINE:,} characters.", fix, place)


def undecoded(line: str) -> BadSample | None:
    """The complaint about a line with bytes that its encoding does not have."""
    if line.isascii() or not (found := _UNDECODED.search(line)):
        return None
    return BadSample(
        "encoding",
        f"byte 0x{ord(found[0]) - 0xDC00:02X} after {quote(line[: found.start()][-20:])} is not in "
        "the file's encoding.",
        "save the whole file as UTF-8, or set the source's `encoding`.",
    )


def _guess(binary: IO[bytes], name: str) -> tuple[str, list[Finding]]:
    block = binary.read(_BLOCK)
    if wide := wide_encoding(block):
        return wide, []
    for _ in range(_BLOCKS_SEARCHED):
        if not block or not block.isascii():
            break
        block = binary.read(_BLOCK)
    if block.isascii():
        return "utf-8", []
    block += binary.readline(_BLOCK)
    as_utf8 = block.decode(errors="surrogateescape")
    errors = len(_UNDECODED.findall(as_utf8))
    if errors <= (len(as_utf8) - len(as_utf8.encode("ascii", "ignore"))) / 2:
        return "utf-8", []
    encoding = _legacy(block)
    example = next(line for line in block.splitlines() if not line.isascii())
    start = max(0, re.search(rb"[\x80-\xff]", example).start() - 15)  # type: ignore[union-attr]
    fix = "set the source's `encoding` (such as cp1251, shift_jis or big5), or save the file as UTF-8."
    if encoding is None:
        raise SennitError("encoding", "is not UTF-8, and its encoding cannot be told.", fix, Place(name))
    message = f"is not UTF-8, and is read as {encoding}: {quote(example[start:].decode(encoding, 'replace'), 50)}."
    return encoding, [Finding("encoding-guessed", "warning", message, f"if that looks wrong, {fix}", name)]


def _legacy(block: bytes) -> str | None:
    """Chinese comes in pairs of high bytes. In Western text they stand alone among ASCII letters."""
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", block)]
    if sum(run for run in runs if run % 2 == 0) > 0.8 * sum(runs) and (text := _decoded(block, "gb18030")):
        wide = "".join(character for character in text if not character.isascii())
        if len(wide.encode("gb2312", "ignore")) > 1.6 * len(wide):
            return "gb18030"
    if sum(run for run in runs if run <= 2) > 0.8 * sum(runs) and _decoded(block, "cp1252"):
        return "cp1252"
    return None


def _decoded(block: bytes, encoding: str) -> Any:
    try:
        return block.decode(encoding)
    except UnicodeError:
        return None
