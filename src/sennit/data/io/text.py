"""Turns bytes into text as people save it: in any usual encoding, with any line end, gzipped or not."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import chardet

from sennit.data.io import storage
from sennit.errors import BadSample, Finding, Place, SennitError, quote
from sennit.files import display

MAX_LINE = 64_000_000
"""Characters in one line or one JSON row: a whole book has under 5 million."""
_BLOCK = 1 << 20
_BLOCKS_SEARCHED = 256
_LEAST_CONFIDENCE = 0.05  # On small tables in legacy encodings, all of chardet's wrong answers are below this.
_WORD = re.compile(rb"[\x30-\xff]+")  # No encoding uses a lower byte inside a character.
_UNDECODED = re.compile("[\udc80-\udcff]")


class Encoding(NamedTuple):
    """Holds what a file's bytes show of its encoding."""

    name: str | None
    """None stands for UTF-8."""
    doubt: Finding | None = None


def wide_encoding(head: bytes) -> str | None:
    """Names UTF-16 or UTF-32 if the first bytes are in one. Text in any other encoding has no zero bytes."""
    if b"\0" not in head and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return None
    encoding, _ = _detect(head)
    return encoding if encoding and encoding.startswith(("utf-16", "utf-32")) else None


@contextmanager
def open_text(file: str, encoding: str | None) -> Iterator[tuple[IO[str], Encoding | None]]:
    """Opens a file with its line ends as they are. Also gives the guess that was made if `encoding` is None."""
    with storage.opened(file) as binary:
        guessed = None
        if encoding is None:
            guessed = _guess(binary, display(file))
            encoding = guessed.name or "utf-8"
            binary.seek(0)
        if codecs.lookup(encoding).name == "utf-8":
            encoding = "utf-8-sig"
        try:
            yield io.TextIOWrapper(binary, encoding, errors="surrogateescape", newline=""), guessed
        except UnicodeError as error:
            fix = "set the source's `encoding`, or save the file as UTF-8."
            raise SennitError("encoding", f"is not {encoding} text: {error}.", fix, Place(display(file))) from error


def lines(text: IO[str], file: str) -> Iterator[tuple[int, str]]:
    """Yields each line with its number, and refuses one that is longer than MAX_LINE."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise too_long(Place(display(file), number))
        yield number, line


def too_long(place: Place) -> SennitError:
    fix = "check that this is the right file and format, or split the row."
    return SennitError("limit-line", f"a row is longer than the limit of {MAX_LINE:,} characters.", fix, place)


def undecoded(line: str) -> BadSample | None:
    """Returns the complaint about a line with bytes that its encoding does not have."""
    if line.isascii() or not (found := _UNDECODED.search(line)):
        return None
    return BadSample(
        "encoding",
        f"byte 0x{ord(found[0]) - 0xDC00:02X} after {quote(line[: found.start()][-20:])} is not in "
        "the file's encoding.",
        "save the whole file as UTF-8, or set the source's `encoding`.",
    )


def _guess(binary: IO[bytes], name: str) -> Encoding:
    block = binary.read(_BLOCK)
    if wide := wide_encoding(block):
        return Encoding(wide)
    for _ in range(_BLOCKS_SEARCHED):
        if not block or not block.isascii():
            break
        block = binary.read(_BLOCK)
    block += binary.readline(_BLOCK)
    if _is_mostly_utf8(block):
        return Encoding(None)
    # Only the words that are not ASCII: among English ones, chardet takes Korean for Windows-1252 and is sure of it.
    words = b" ".join(dict.fromkeys(word for word in _WORD.findall(block) if not word.isascii()))
    encoding, confidence = _detect(words)
    fix = "set the source's `encoding` (such as cp1252, cp1251, shift_jis or big5), or save the file as UTF-8."
    if encoding and words.decode(encoding, "replace") == words.decode("cp1252", "replace"):
        encoding = "cp1252"  # A lone "é" or a curly quote gives little confidence, and is the same in its neighbours.
    elif not encoding or confidence < _LEAST_CONFIDENCE:
        lines = block.splitlines()
        if 100 * sum(not line.isascii() for line in lines) <= len(lines):
            return Encoding(None)  # Stray bytes, each of which costs its row.
        raise SennitError("encoding", "is not UTF-8, and too little of it shows its encoding.", fix, Place(name))
    message = f"is not UTF-8, and is read as {encoding}: {quote(words[:200].decode(encoding, 'ignore'), 50)}."
    doubt = Finding("encoding-guessed", "warning", message, f"if that looks wrong, {fix}", name)
    return Encoding(encoding, doubt)


def _is_mostly_utf8(block: bytes) -> bool:
    text = block.decode(errors="surrogateescape")
    not_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return 2 * len(_UNDECODED.findall(text)) <= not_ascii


def _detect(data: bytes) -> tuple[str | None, float]:
    found = chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB, prefer_superset=True, compat_names=False)
    return found["encoding"], found["confidence"]
