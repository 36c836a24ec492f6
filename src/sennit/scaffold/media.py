"""Finds the pictures, clips or sounds that a table's rows stand for."""

import re
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice
from pathlib import Path

from sennit.config.settings import is_url
from sennit.data.cells import as_items
from sennit.data.columns import Template, as_text
from sennit.data.io.embedded import embedded_kind
from sennit.data.io.media import Media
from sennit.data.sources.files import MEDIA
from sennit.data.sources.listing import extension
from sennit.errors import BadSample, Place, listing, quote, warn
from sennit.scaffold.columns import Columns
from sennit.scaffold.splits import split_of

_PROBED, _FOLDERS, _MOST_CLASSES = 8, 60, 20
_TIME = re.compile(r"(\d+:){0,2}\d*[.,]?\d+")
_TIME_NAMES = ("{}", "{}_time", "{}_s", "{}_sec", "{}_seconds", "{}_timestamp", "time_{}")


@dataclass
class FoundMedia:
    kind: str
    settings: dict[str, str]
    """The field's `column` or `path`."""
    example: Media | None
    folder: str = ""
    """The start of `path` that leads from the table to the files."""

    @property
    def template(self) -> str:
        return self.settings.get("path") or f"{{{self.settings['column']}}}"

    @property
    def columns(self) -> list[str]:
        return [self.settings["column"]] if "column" in self.settings else Template(self.template).columns


class _Role(IntEnum):
    """Ranks columns by how likely they name a file, since any small numbers find files such as 1.png."""

    MEDIA_ID = 0
    ID = 1
    OTHER = 2
    ROW_NUMBER = 3
    LABEL = 4


def find_media(columns: Columns) -> FoundMedia | None:
    names = sorted(columns.names, key=lambda name: name not in ("image", "video", "audio"))
    for column in names:
        if media := _in_cells(columns, column):
            return media
    file_columns = [column for column in names if _kind_of_file(columns.first_value(column))]
    folders = _folders(columns, "train")
    for column in file_columns:
        for folder in folders:
            if media := _in_folder(columns, folder, f"{{{column}}}"):
                return media
    for folder in folders:
        for suffix in _suffixes(columns, folder):
            if media := _by_id(columns, names, folder, suffix):
                return media
    if not file_columns:
        return None
    return FoundMedia(_kind_of_file(columns.first_value(file_columns[0])), {"column": file_columns[0]}, None)


def more_pictures(columns: Columns, first: FoundMedia) -> list[FoundMedia]:
    """Returns the other columns that name a picture for each row."""
    found = []
    for column in columns.names if first.kind == "image" and first.example else ():
        if column not in first.columns and _kind_of_file(columns.first_value(column)) == "image":
            tried = (
                _in_folder(columns, folder, f"{{{column}}}") for folder in (first.folder, *_folders(columns, "train"))
            )
            found += list(islice(filter(None, tried), 1))
    return found


def lacks_files(columns: Columns, media: FoundMedia) -> bool:
    """Tells whether more of the sampled rows name a local file that is not there than a run would leave out."""
    if not (media.example and media.example.location) or media.example.size or is_url(media.example.location):
        return False
    template, missing = Template(media.template), 0
    for number, row in zip(columns.row_numbers, columns.rows, strict=True):
        try:
            Media.of(template.fill(row), columns.source.folder(number)).resolved()
        except BadSample:
            missing += 1
    return missing > max(1, 0.01 * len(columns.rows))


def path_for_split(columns: Columns, split: str, in_training: FoundMedia) -> str | None:
    """Returns the `path` of a split's files, if they are not where the training split's would be."""
    if not in_training.example or not in_training.example.location:
        return None
    file_name = in_training.template.removeprefix(in_training.folder)
    folders = _folders(columns, split)
    # Ids often start again in each split, so a folder that is named for it wins over the training split's.
    named_for_it = [folder for folder in folders if split_of(folder) == split]
    for folder in (*named_for_it, in_training.folder, *folders):
        if media := _in_folder(columns, folder, file_name):
            return None if folder == in_training.folder else media.template
    return None


def segment_columns(columns: Columns) -> dict[str, str]:
    """Returns the `start` and `end` of a video or audio field, if two columns hold the times of segments."""
    for form in _TIME_NAMES:
        start = columns.named(form.format("start"), form.format("begin"))
        end = columns.named(form.format("end"), form.format("stop"))
        if start and end:
            cells = columns.values(start) + columns.values(end)
            if 2 * sum(bool(_TIME.fullmatch(as_text(cell))) for cell in cells) > len(cells):
                return {"start": start, "end": end}
    return {}


def has_sound(media: FoundMedia) -> bool:
    from sennit.data.fields.clips import clips

    if media.example:
        with suppress(BadSample), clips.opened(media.example) as clip:
            return bool(clip.streams.audio)
    return False


def _kind_of_file(cell: object) -> str:
    return MEDIA.get(extension(cell.strip()), "") if isinstance(cell, str) else ""


def _in_cells(columns: Columns, column: str) -> FoundMedia | None:
    """Recognises a column whose cells hold the media themselves, or lists of files."""
    cell, settings = columns.first_value(column), {"column": column}
    if isinstance(cell, bytes | Media) or (isinstance(cell, dict) and "bytes" in cell):
        return FoundMedia(column if column in ("video", "audio") else "image", settings, Media.of(cell, ""))
    if isinstance(cell, str) and (kind := embedded_kind(cell)):
        return FoundMedia(kind, settings, Media.of(cell, ""))
    if isinstance(cell, dict) and {"array", "sampling_rate"} <= cell.keys():
        return FoundMedia("audio", settings, Media(data=b""))
    files = as_items(cell)
    if files and files != [cell] and extension(str(files[0])) in MEDIA:
        return FoundMedia(MEDIA[extension(str(files[0]))], settings, None)
    return None


def _by_id(columns: Columns, names: list[str], folder: str, suffix: str) -> FoundMedia | None:
    """Chooses among the columns whose values, with the suffix, name files in the folder."""
    fitting = {}
    for column in names:
        if media := _in_folder(columns, folder, f"{{{column}}}{suffix}"):
            fitting[column] = media
    if not fitting:
        return None
    roles = {column: _role(columns, column) for column in fitting}
    chosen = min(roles, key=roles.__getitem__)
    rivals = []
    for column, role in roles.items():
        is_as_likely = role == roles[chosen] or (roles[chosen], role) == (_Role.OTHER, _Role.ROW_NUMBER)
        if is_as_likely and columns.values(column) != columns.values(chosen):
            rivals.append(column)
    if rivals:
        message = f"its files are taken to be named by {quote(chosen)}, but {listing(rivals)} would find files too."
        fix = "look at the rows with `sennit show`, and correct the field's `path` if they have the wrong files."
        warn("media-unclear", message, fix, Place(columns.source.name))
    return fitting[chosen]


def _role(columns: Columns, column: str) -> _Role:
    name = column.lower()
    if re.fullmatch(r"column_1|index|level_0|__index_level_0__", name):
        return _Role.ROW_NUMBER
    if re.search(r"(image|img|photo|picture|video|clip|audio|file)[ _-]?(id|name|number|no)?$", name):
        return _Role.MEDIA_ID
    if name == "id":
        return _Role.ID
    # An id repeats too, where a file has several rows, but it has more values than most labels.
    is_label = columns.has_few_values(column) and len(set(map(as_text, columns.values(column)))) <= _MOST_CLASSES
    return _Role.LABEL if is_label else _Role.OTHER


def _folders(columns: Columns, split: str) -> list[str]:
    """Lists where media may be: beside or beneath the table, and as MMF has it, beside the table's folder.

    Folders that are named for another split come last.
    """
    base = Path(columns.source.folder(0))
    if not base.is_dir():
        return [""]
    patterns = ["*/", "*/*/", "../images/", "../images/*/"]
    if base.name == "annotations":
        patterns += ["../*/", "../*/*/"]
    folders = [""]
    for pattern in patterns:
        folders += [
            f"{folder.relative_to(base).as_posix()}/" for folder in sorted(islice(base.glob(pattern), _FOLDERS))
        ]
    return sorted(dict.fromkeys([*folders, "../"]), key=lambda folder: split_of(folder) not in (None, split))


def _suffixes(columns: Columns, folder: str) -> list[str]:
    path = Path(columns.source.folder(0)) / folder
    files = islice(path.iterdir(), 50) if path.is_dir() else ()
    return list(dict.fromkeys(file.suffix for file in files if extension(file.name) in MEDIA))


def _in_folder(columns: Columns, folder: str, file_name: str) -> FoundMedia | None:
    """Tries a template on some rows. Most must find a file, and an id must not find the same one for all."""
    template, files = Template(folder + file_name), []
    rows = zip(columns.row_numbers, columns.rows, strict=True)
    probed = list(islice(((at, row) for at, row in rows if row.get(template.columns[0]) not in (None, "")), _PROBED))
    for number, row in probed:
        with suppress(BadSample):
            files.append(Media(Media.of(template.fill(row), columns.source.folder(number)).resolved()))
    has_suffix = not file_name.endswith("}")
    if 2 * len(files) <= len(probed):
        return None
    # The first rows may all be segments or captions of one file, so the column decides.
    if has_suffix and len(columns.rows) > 1 and len(set(map(as_text, columns.values(template.columns[0])))) < 2:
        return None
    settings = {"path": template.text} if folder or has_suffix else {"column": template.columns[0]}
    return FoundMedia(MEDIA[extension(files[0].location)], settings, files[0], folder)
