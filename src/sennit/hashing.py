"""Hashes that are the same in every process, on every machine and in every release."""

import inspect
import json
from functools import cache
from pathlib import Path
from typing import Any

import xxhash


def digest(*parts: Any) -> str:
    """A name for some JSON-like values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def number(*parts: int | str) -> int:
    """64 bits, for a seed or a sort key."""
    return xxhash.xxh3_64_intdigest("\x1f".join(map(str, parts)).encode(errors="surrogatepass"))


def file_digest(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            state.update(block)
    return state.hexdigest()


def code_digest(component: type) -> str | None:
    """A name for the code of a class and its bases, or None if some of it has no file, as in a notebook."""
    digests = [component.__qualname__]
    for base in component.__mro__[:-1]:
        if base.__module__.startswith("sennit."):
            digests.append(_package_digest(base.__module__.split(".")[1]))
            continue
        try:
            digests.append(file_digest(Path(inspect.getfile(base))))
        except (TypeError, OSError):
            return None
    return digest(digests)


@cache
def _package_digest(package: str) -> str:
    return digest([file_digest(path) for path in sorted((Path(__file__).parent / package).rglob("*.py"))])
