"""DataFrames. One that a config names is kept as a file, so that its run can be resumed and scored like any other."""

import base64
import io
import json
from collections.abc import Iterable, Mapping
from datetime import date
from pathlib import Path
from typing import Any

import xxhash
from PIL import Image

from sennit.config.settings import LocalPath
from sennit.data.sources.formats.decoding import TextSettings
from sennit.data.sources.formats.json_files import JsonLinesSource
from sennit.errors import ConfigError, require
from sennit.files import write_text


class FrameSource(JsonLinesSource):
    """Reads the rows of a DataFrame that were kept as JSON Lines. Line 1 is its first row."""

    class Settings(TextSettings):
        folder: LocalPath = "."
        """Where the rows' relative media paths start."""

    settings: Settings

    def folder_of(self, file: str) -> str:
        return self.settings.folder


def is_frame(value: object) -> bool:
    return hasattr(value, "columns") and hasattr(value, "to_dict")


def records_of(frame: Any) -> list[dict[str, Any]]:
    """Returns the rows of a pandas or polars frame, with None for every kind of missing value."""
    if hasattr(frame, "to_dicts"):
        return frame.to_dicts()
    if frame.columns.has_duplicates:
        message = f'the DataFrame has two columns named "{frame.columns[frame.columns.duplicated()][0]}".'
        raise ConfigError("config-value", message, "rename one, or drop it.")
    if all(frame.index.names) and not set(frame.index.names) & set(frame.columns):  # An index with a name is data.
        frame = frame.reset_index()
    return frame.astype(object).where(frame.notna(), None).rename(columns=str).to_dict("records")


def kept(frame: Any, folder: Path, media_folder: str | Path) -> dict[str, str]:
    """Writes a frame to a file that is named for its content, and returns the settings of a source that reads it."""
    text = "".join(json.dumps(row, default=_as_json) + "\n" for row in records_of(frame))
    path = folder.absolute() / f"{xxhash.xxh3_64_hexdigest(text.encode())}.jsonl"
    if not path.exists():
        write_text(path, text)
    return {"type": "frame", "path": str(path), "folder": str(Path(media_folder).absolute())}


def with_frames_kept(node: Any, folder: Path, media_folder: str | Path) -> Any:
    """Returns a part of a config, with a source in place of each frame."""
    if is_frame(node):
        return kept(node, folder, media_folder)
    if isinstance(node, list | tuple):
        return [with_frames_kept(item, folder, media_folder) for item in node]
    if not isinstance(node, Mapping):
        return node
    source = kept(node["path"], folder, media_folder) if is_frame(node.get("path")) else {}
    rest = {key: value for key, value in node.items() if not (source and key == "path")}
    return source | {key: with_frames_kept(value, folder, media_folder) for key, value in rest.items()}


def _as_json(cell: object) -> object:
    if isinstance(cell, Image.Image):
        file = io.BytesIO()
        (cell.convert("RGB") if cell.mode == "CMYK" else cell).save(file, "PNG", exif=cell.getexif())
        cell = file.getvalue()
    if isinstance(cell, bytes):
        return f"data:application/octet-stream;base64,{base64.b64encode(cell).decode()}"
    if isinstance(cell, date):
        return cell.isoformat()
    return cell.tolist() if hasattr(cell, "tolist") else str(cell)


def as_data_frame(rows: Iterable[Mapping[str, Any]], like: object = None) -> Any:
    """Returns results as a pandas DataFrame. They get the index of `like`, if that has a row for each."""
    pandas = require("pandas", "pandas")
    frame = pandas.DataFrame(list(rows))
    return frame.set_axis(like.index) if isinstance(like, pandas.DataFrame) and len(like) == len(frame) else frame
