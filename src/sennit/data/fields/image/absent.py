"""The picture that stands in where a row has none, under `allow_empty`."""

import io
from collections.abc import Callable, Iterator
from typing import Any

from PIL import Image

from sennit.config.settings import as_list
from sennit.data.columns import Template
from sennit.data.fields.protocols import Tally
from sennit.data.fields.tabular.base import is_blank
from sennit.data.io.media import Media
from sennit.data.sample import Sample
from sennit.errors import BadSample, Finding
from sennit.hashing import digest

_FEWEST_ROWS_TO_REFUSE = 20


def _grey() -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (64, 64), "grey").save(file, "PNG")
    return file.getvalue()


STAND_IN = _grey()
KEY = digest(STAND_IN)
"""What `MediaField.files` calls it."""


def with_stand_ins(sample: Sample, paths: str | list[str] | None, cells: Callable[[Sample], list[Any]]) -> list[Any]:
    """Returns a row's pictures. `cells` gives them for a field without `paths`."""
    values = [_filled(path, sample) for path in as_list(paths)] if paths else cells(sample)
    return [STAND_IN if _is_absent(value, sample.folder) else value for value in values]


def _filled(path: str, sample: Sample) -> str | None:
    try:
        return Template(path).fill(sample.record)
    except BadSample as bad:
        if bad.findings[0].code != "cell-empty":
            raise
        return None


def _is_absent(value: object, folder: str) -> bool:
    if not isinstance(value, str):
        return value is None or (isinstance(value, float | list) and not (value and value == value))
    if is_blank(value):
        return True
    try:
        Media.of(value, folder).version()
    except BadSample as bad:
        return bad.findings[0].code == "media-missing"
    return False


def review(absent: Tally, field: str, split: str) -> Iterator[Finding]:
    """A wrong folder would make every picture absent, so many of them are not passed over."""
    if absent.affected:
        message = f'{absent.share:.0%} of the {split} rows that were loaded have no picture for "{field}".'
        fix = f"if they should have one, check data.fields.{field}.path and its folder." if absent.share > 0.5 else ""
        is_all = absent.affected == absent.rows >= _FEWEST_ROWS_TO_REFUSE
        yield Finding("image-absent", "error" if is_all else "warning" if fix else "info", message, fix, *absent.first)
