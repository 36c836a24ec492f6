"""What all sources that are text share: the `encoding` setting, and an account of the guess made without it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Annotated

from pydantic import AfterValidator

from sennit.config.settings import invalid
from sennit.data.io import text as text_io
from sennit.data.sources.base import SourceSettings
from sennit.data.sources.table import Guess
from sennit.errors import Finding, quote


def _known_encoding(name: str) -> str:
    try:
        b"".decode(name) or "a".encode(name)
    except LookupError:
        raise invalid(f"is {quote(name)}, which is no encoding.", "write one such as utf-8, gbk or cp1252.") from None
    return name


class TextSettings(SourceSettings):
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """Told from the content unless stated."""


@contextmanager
def open_text(file: str, encoding: str | None) -> Iterator[tuple[IO[str], list[Finding | Guess]]]:
    """Opens a text file. Also gives what a parser should yield about its encoding."""
    with text_io.open_text(file, encoding) as (text, guessed):
        noticed: list[Finding | Guess] = []
        if guessed is not None:
            noticed.append(Guess("encoding", guessed.name))
            if guessed.doubt:
                noticed.append(guessed.doubt)
        yield text, noticed
