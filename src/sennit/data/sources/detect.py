"""Tells a source's format from its first bytes. A name is a hint only where the content leaves a choice."""

import json
import re
from collections import Counter

from sennit.data.io import storage
from sennit.data.io.text import wide_encoding
from sennit.data.sources.files import MEDIA, TABLES
from sennit.data.sources.formats.delimited import is_prose, sniff
from sennit.data.sources.formats.hub import is_saved
from sennit.data.sources.listing import extension, walk
from sennit.errors import Place, SennitError
from sennit.files import display

_HEAD = 1 << 18
_MAGIC = {
    b"PAR1": "parquet",
    b"ARROW1": "arrow",
    b"\xff\xff\xff\xff": "arrow",
    b"\x93NUMPY": "mmf_imdb",
}
_REFUSED = {
    b"\xd0\xcf\x11\xe0": ("is an Excel file of the old kind, or one with a password.", "save it as .xlsx or .csv."),
    b"PK": ("is a zip archive.", "unpack it."),
    b"\x89HDF": ("is an HDF5 file.", "give annotations as the source, and this as a `regions` field's `file`."),
    b"\x80": ("is a pickle.", "save the rows as JSON Lines or Parquet."),
    b"\x28\xb5\x2f\xfd": ("is compressed with zstd.", "unpack it, or compress it with gzip."),
    b"BZh9": ("is compressed with bzip2.", "unpack it, or compress it with gzip."),
    b"\xfd7zXZ": ("is compressed with xz.", "unpack it, or compress it with gzip."),
}


def detect(paths: list[str]) -> str:
    """Returns the source type for some files or folders, going by the first."""
    path = paths[0]
    try:
        if not storage.is_folder(path):
            many_texts = len(paths) > 1 and extension(path) == "txt" and len(set(map(storage.parent, paths))) > 1
            return "folder" if extension(path) in MEDIA or many_texts else _of_file(path)
        if is_saved(path):
            return "datasets"
        files = walk(path).paths
        kinds = Counter(extension(file) for file in files)
        tables = [file for file in files if extension(file) in TABLES]
        if len(tables) <= sum(count for kind, count in kinds.items() if kind in MEDIA or kind == "txt"):
            return "folder"
        usual = max(TABLES, key=lambda kind: (kinds[kind] and kind in ("tar", "tgz"), kinds[kind]))
        return _of_file(next(file for file in tables if extension(file) == usual))
    except FileNotFoundError as error:
        raise storage.missing(path) from error


def _of_file(file: str) -> str:
    with storage.opened(file) as binary:
        head = binary.read(_HEAD)
    place = Place(display(file))
    for magic, name in _MAGIC.items():
        if head.startswith(magic):
            return name
    if head[257:262] == b"ustar":
        return "webdataset"
    if head.startswith(b"PK\3\4") and (b"xl/" in head or b"[Content_Types].xml" in head):
        return "excel"
    for magic, (message, fix) in _REFUSED.items():
        if head.startswith(magic) and not re.fullmatch(rb"[\t\r\n -~]*", head[:32]):
            raise SennitError("format-unknown", message, fix, place)
    text = head.decode(wide_encoding(head) or "utf-8", "replace").lstrip()
    if not text:
        raise SennitError("source-empty", "is empty.", "check that it was saved or copied whole.", place)
    if re.match(r"<!doctype html|<html|version https://git-lfs", text, re.IGNORECASE):
        raise SennitError(
            "format-unknown", "is a web page or a pointer, not the data.", "download the raw file.", place
        )
    if len(re.findall(r"[\x00-\x08]", text)) > len(text) / 50 + 2:
        raise SennitError("format-unknown", "is in no format that is known.", "`sennit list` shows them.", place)
    return _of_text(text, extension(file))


def _of_text(text: str, suffix: str) -> str:
    lines = [line for line in re.split(r"\r\n|\r|\n", text) if line.strip()][:200]
    if re.match(r'\{\s*("|\}|$)|\[\s*([{"\[\]]|$)', text) or suffix in ("json", "jsonl", "ndjson"):
        return _of_json(text, lines, suffix)
    if re.match(r"[^\t]+#\d+\t", lines[0]):
        return "flickr"
    if suffix in ("csv", "tsv", "tab"):
        return "csv" if suffix == "csv" else "tsv"
    delimiter, width, share = sniff(lines)
    short_names = all(len(cell.split()) <= 3 for cell in lines[0].split(delimiter))
    is_table = delimiter == "\t" or (short_names and len(lines) > 1 and not is_prose(lines, delimiter))
    return "csv" if width > 1 and share > 0.9 and is_table else "text"


def _of_json(text: str, lines: list[str], suffix: str) -> str:
    def has(*keys: str) -> bool:
        return all(f'"{key}"' in text for key in keys)

    whole = [row for line in lines[:20] if line[0] == "{" and isinstance(row := _parsed(line), dict)]
    if len(lines) == 1 and whole:
        is_lines = suffix != "json" or not any(isinstance(value, list | dict) for value in whole[0].values())
    else:
        is_lines = bool(whole) and text[0] != "[" and lines[0].strip() != "{" and not lines[0].rstrip().endswith("[")
    if is_lines or (suffix in ("jsonl", "ndjson") and text[0] != "[" and lines[0].strip() != "{"):
        is_nlvr2 = whole and re.fullmatch(r"\w+-\d+-\d+-\d+", str(whole[0].get("identifier")))
        return "nlvr2" if is_nlvr2 and "sentence" in whole[0] else "jsonl"
    if text[0] == "{":
        if has("questions", "question_id", "image_id", "question"):
            return "vqa"
        if has("images", "sentences", "filename"):
            return "karpathy"
        if has("images", "file_name", "id") or has("annotations", "image_id", "caption"):
            return "coco"
    return "json"


def _parsed(line: str) -> object:
    try:
        return json.loads(line.strip().removesuffix(","))
    except (ValueError, RecursionError):
        return None
