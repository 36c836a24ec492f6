"""What the rows of a stranger may make sennit read. A server sets this while it works on requests."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

from sennit.config.settings import is_url
from sennit.errors import BadSample


@dataclass(frozen=True)
class Confinement:
    folder: str | None
    """The only place whose files a row may name."""
    max_pixels: int
    max_prompt_tokens: int

    def allows(self, location: str) -> bool:
        """Links are followed, so one that leads out of the folder is refused."""
        if self.folder is None or is_url(location) != is_url(self.folder):
            return False
        if is_url(self.folder):
            name = location.removeprefix(f"{self.folder}/")
            return name != location and not any(mark in name for mark in ("..", "%", "::", "?"))
        try:
            return Path(os.path.realpath(location)).is_relative_to(os.path.realpath(self.folder))
        except (OSError, ValueError):
            return False


_current: ContextVar[Confinement | None] = ContextVar("confinement", default=None)


def current() -> Confinement | None:
    return _current.get()


@contextmanager
def confined(confinement: Confinement | None) -> Iterator[None]:
    token = _current.set(confinement)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def within(folder: str) -> Iterator[None]:
    """Moves the confinement, if there is one, to a store that the model itself names."""
    with confined((outer := current()) and replace(outer, folder=folder)):
        yield


def require_allowed(location: str) -> None:
    """The refusal is the same whether the file exists or not."""
    if (confinement := current()) and not confinement.allows(location):
        outside = " outside the folder that the server allows" if confinement.folder else " of the server"
        fix = "send the file itself, as a data: URI or an upload. The server's --allow-folder lets rows name files."
        raise BadSample("file-refused", f"a row can name no URL, and no file{outside}.", fix)
