"""Hashes that are the same in every process, on every machine and in every release."""

import inspect
import json
from pathlib import Path

import xxhash


def digest(*parts: object) -> str:
    """Returns a name for some JSON-like values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def number(*parts: int | str) -> int:
    """Returns 64 bits, for a seed or a sort key."""
    return xxhash.xxh3_64_intdigest("\x1f".join(map(str, parts)).encode(errors="surrogatepass"))


def file_digest(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            state.update(block)
    return state.hexdigest()


def code_digest(component: type) -> str | None:
    """Names the code of a class for a cache key. Returns None if some of it has no file, as in a notebook.

    A built-in class counts by its name alone, since the cache's versions say when its results change.
    A plugin counts by the files of its class and of its bases outside sennit. Their modules' names count too,
    since that of a plugin file changes with the files beside it that it imports.
    """
    digests = [component.__qualname__]
    if _is_built_in(component):
        return digest(digests)
    for base in component.__mro__[:-1]:
        if _is_built_in(base):
            continue
        try:
            digests += [base.__module__, file_digest(Path(inspect.getfile(base)))]
        except (TypeError, OSError):
            return None
    return digest(digests)


def _is_built_in(component: type) -> bool:
    return component.__module__.startswith("sennit.")
