"""Writes that a kill or a full disk cannot leave half done."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sennit.errors import Place, SennitError

PARTIAL = ".partial"
_LARGEST_SUMMARY = 64 << 20


@contextmanager
def atomically(target: Path, folder: bool = False, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path beside `target` that takes its place once the block has ended well.

    A file replaces an earlier one. A folder must be new. `durable` waits for the disk, which caches need not do.
    """
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        with writing(target):
            (scratch if folder else target.parent).mkdir(parents=True, exist_ok=True)
            yield scratch
            if durable:
                for path in scratch.rglob("*") if folder else [scratch]:
                    if path.is_file():
                        with path.open("rb+") as file:
                            os.fsync(file.fileno())
            scratch.replace(target)
    finally:
        remove(scratch)


@contextmanager
def writing(target: Path, fix: str = "") -> Iterator[None]:
    """Turn a failed write into a message."""
    try:
        yield
    except OSError as error:
        raise SennitError(
            "write-failed",
            f"cannot be written: {error.strerror or error}.",
            fix or "free some space or choose a folder that you may write to, then run the command again.",
            Place(str(target)),
        ) from error


def display(path: str | Path) -> str:
    """A path as short as it can be while it stays right from the working folder."""
    return str(path).removeprefix(f"{Path.cwd()}{os.sep}")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_lines(path: Path, rows: Iterable[Any]) -> None:
    """As JSON Lines."""
    with atomically(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def is_run_folder(path: str | Path) -> bool:
    """Whether sennit made this folder for a run. Other tools write a summary.json too, so its content decides."""
    file = Path(path) / "summary.json"
    try:
        if not file.is_file() or file.stat().st_size > _LARGEST_SUMMARY:
            return False
        summary = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return (
        isinstance(summary, dict)
        and isinstance(summary.get("format"), int)
        and isinstance(summary.get("status"), str)
        and re.fullmatch(r"[0-9a-f]{12}", str(summary.get("id"))) is not None
    )


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Read a JSON file that sennit stored, refusing one whose `format` is later than this release knows."""
    try:
        stored: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        version = int(stored["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SennitError(
            "file-damaged", f"cannot be read: {error}.", "restore it from a copy.", Place(str(path))
        ) from error
    require_format(version, newest, path)
    return stored


def require_format(version: int, newest: int, path: str | Path) -> None:
    if version > newest:
        raise SennitError(
            "format-newer",
            f"has format {version}, and this sennit reads up to {newest}.",
            "upgrade sennit.",
            Place(str(path)),
        )
