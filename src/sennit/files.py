"""Writes that a kill or a full disk cannot leave half done."""

import errno
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sennit.errors import Place, SennitError

PARTIAL = ".partial"
_LARGEST_SUMMARY = 64 << 20
_ACCESS_DENIED, _SHARING_VIOLATION = 5, 32
_PAUSES_FOR_AN_OPEN_FILE = (0.05, 0.1, 0.25, 0.5, 1, 2, 2, 4)
"""In seconds, about ten in all."""


def scratch_for(target: Path) -> Path:
    """Returns a new name beside `target`, for something that is not whole yet."""
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")


def scratch_target(path: Path) -> str | None:
    """Returns the name that `scratch_for` made this one from, or None for another, such as `.notes.partial`."""
    match = re.fullmatch(rf"\.(.+)\.[0-9a-f]{{8}}{re.escape(PARTIAL)}", path.name)
    if match is None:
        return None
    return scratch_target(Path(match[1])) or match[1]


@contextmanager
def atomically(target: Path, folder: bool = False, durable: bool = True) -> Iterator[Path]:
    """Yields a scratch path beside `target` that takes its place once the block has ended well.

    A file replaces an earlier one. A folder must be new. `durable` waits for the disk, which caches need not do.
    """
    scratch = scratch_for(target)
    try:
        with writing(target):
            (scratch if folder else target.parent).mkdir(parents=True, exist_ok=True)
            yield scratch
            if durable:
                for path in scratch.rglob("*") if folder else [scratch]:
                    if path.is_file():
                        with path.open("rb+") as file:
                            os.fsync(file.fileno())
            move(scratch, target)
    finally:
        remove(scratch)


def move(source: Path, target: Path) -> None:
    """Renames a file or folder, in place of any file at `target`.

    Windows refuses while another program has either open. A virus scanner or an indexer soon lets go, so this waits.
    """
    for pause in _PAUSES_FOR_AN_OPEN_FILE:
        try:
            source.replace(target)
            return
        except OSError as error:
            if not _is_held_open(error):
                raise
        time.sleep(pause)
    source.replace(target)


def _is_held_open(error: OSError) -> bool:
    return getattr(error, "winerror", None) in (_ACCESS_DENIED, _SHARING_VIOLATION)


@contextmanager
def writing(target: Path, fix: str = "") -> Iterator[None]:
    """Turns a failed write into a message."""
    try:
        yield
    except OSError as error:
        if _is_held_open(error):
            fix = "close any program that has it open, or choose a folder that you may write to, then run it again."
        raise SennitError(
            "write-failed",
            f"cannot be written: {error.strerror or error}.",
            fix or "free some space or choose a folder that you may write to, then run the command again.",
            Place(str(target)),
        ) from error


def display(path: str | Path) -> str:
    """Makes a path as short as it can be while it stays right from the working folder."""
    return str(path).removeprefix(f"{Path.cwd()}{os.sep}")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def remove_files(folder: Path, files: Iterable[Path]) -> None:
    """Removes these files, and the folders inside `folder` that they leave empty."""
    for file in files:
        file.unlink(missing_ok=True)
        _remove_empty_parents(file, folder)


def move_files(folder: Path, files: Iterable[Path], target: Path) -> None:
    """Moves these files of `folder`, in order, to the same places in `target`. All else stays where it is."""
    for file in files:
        moved = target / file.relative_to(folder)
        moved.parent.mkdir(parents=True, exist_ok=True)
        try:
            move(file, moved)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            with atomically(moved) as scratch:  # One of the folders is a link to another disk.
                shutil.copy2(file, scratch, follow_symlinks=False)
            file.unlink()
        _remove_empty_parents(file, folder)


def _remove_empty_parents(file: Path, top: Path) -> None:
    with suppress(OSError):
        for inner in file.relative_to(top).parents[:-1]:
            (top / inner).rmdir()


def write_text(path: Path, text: str, private: bool = False) -> None:
    """Only its owner may read a `private` file."""
    with atomically(path) as scratch:
        scratch.touch(0o600 if private else 0o666)
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_lines(path: Path, rows: Iterable[object]) -> None:
    """Writes JSON Lines."""
    with atomically(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)


def is_run_folder(path: str | Path) -> bool:
    """Tells whether sennit made this folder for a run, by its summary.json's content: other tools write one too."""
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
    """Reads a JSON file that sennit stored, refusing one whose `format` is later than this release knows."""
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
