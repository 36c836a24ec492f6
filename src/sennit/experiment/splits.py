"""The sources of a config's splits, where `val` and `test` may be shares of `train`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from sennit.config.settings import as_list
from sennit.data import cache
from sennit.data.columns import as_text, find, match
from sennit.data.fields import queries
from sennit.data.fields.base import Field
from sennit.data.fields.protocols import SharesFiles
from sennit.data.fields.tabular.base import TabularField, is_blank
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.data.sources.opening import read
from sennit.data.sources.shares import GroupOf, group_numbers, rows_in, split_off
from sennit.data.sources.streams import Stream
from sennit.data.sources.views import require_columns
from sennit.errors import BadSample, ConfigError, Place, SennitError, plural, warn
from sennit.experiment.ablation import splitting_field
from sennit.experiment.saved import build_field
from sennit.experiment.schema import DataSettings, is_share
from sennit.experiment.strata import strata_of
from sennit.hashing import digest
from sennit.training.run_folder import FORMAT

Grouping = tuple[GroupOf, object]
"""Gives each row's group, with what describes that in a fingerprint."""

_FEWEST_ROWS_TO_COMPARE = 50
_WHERE_FILES_ARE = {"type", "column", "path", "images"}


def shares(data: DataSettings, run_format: int) -> dict[str, list[Any]]:
    """Returns the sources of `train`, and of each split that is a share of it."""
    if not data.train or is_share(data.train):
        raise ConfigError("config-required", "data.train names no source.", "set it to a file or folder.")
    parts = {"train": list(map(read, as_list(data.train)))}
    for split in ("test", "val"):
        if is_share(share := getattr(data, split)):
            pairs = [_split(source, share, data, run_format) for source in parts["train"]]
            parts |= {"train": [rest for rest, _ in pairs], split: [held for _, held in pairs]}
    return parts


def _split(source: Source | Stream, share: str, data: DataSettings, run_format: int) -> tuple[Source, Source]:
    if isinstance(source, Stream):
        raise ConfigError("split-impossible", "a share cannot be taken from a stream.", "give data.val a file.")
    strata, about_strata = strata_of(source, data, "stratify") if data.stratify else (None, None)

    def cut(group_of: GroupOf, about: object) -> tuple[Source, Source]:
        return split_off(source, share, group_of, [about, about_strata] if data.stratify else about, strata)

    by_files, plain = _groupings(source, data, run_format)
    if by_files:
        try:
            rest, held = cut(*by_files)
            if len(source) < _FEWEST_ROWS_TO_COMPARE or len(held) <= max(len(rest), 2 * rows_in(share, len(source))):
                return rest, held
        except SennitError as error:
            if error.findings[0].code != "split-impossible":
                raise
        message = f"has too few separate files to hold out {share} of its {plural(len(source), 'row')} by file"
        fix = "give data.val a file of its own, or say what belongs together with data.group_by."
        warn("split-shares-files", f"{message}, so a file can be on both sides.", fix, Place(source.name))
    return cut(*plain)


def groups_of(source: Source, data: DataSettings) -> np.ndarray:
    """Returns a number for each row, which is the same for rows that a share would keep on one side."""
    by_files, plain = _groupings(source, data, FORMAT)
    group_of, about = by_files or plain
    key = source.fingerprint and digest(source.fingerprint, "groups", about, list(data.fields))
    return cache.array(key, lambda: group_numbers(len(source), group_of))


def _groupings(source: Source, data: DataSettings, run_format: int) -> tuple[Grouping | None, Grouping]:
    """Returns the grouping by shared files, where rows can share some, and the one by equal cells."""
    if columns := as_list(data.group_by):
        require_columns(source, columns, "data.group_by")
        return None, (lambda row: str([as_text(Sample(0, source, row)[column]) for column in columns]), columns)
    field = _splitting_field(data.split_by if data.split_by and run_format > 1 else data.fields, source)
    if run_format == 1 and getattr(field.settings, "allow_empty", False):
        field = field.variant(allow_empty=False)  # Rows without a text were then one group.
    about = ["rows"] if isinstance(field, TabularField) else field.columns()
    plain = (lambda row: queries.group(field, Sample(0, source, row)), about)
    return _by_files(source, field) if run_format > 1 else None, plain


def _splitting_field(fields: Mapping[str, Any], source: Source) -> Field:
    name = splitting_field({name: settings.type for name, settings in fields.items()})
    field = build_field(name, fields[name]).variant(**source.settings.fields.get(name, {}))
    require_columns(source, field.columns(), f'field "{name}"')
    return field


def _by_files(source: Source, field: Field) -> Grouping | None:
    """Keeps rows together that share a file: the segments of a clip, a chat's images, or one image of a pair."""
    samples = (Sample(0, source, row, loaded=record) for row, record in source.readable())
    if not (isinstance(field, SharesFiles) and field.can_share_files):
        return None
    if not any(_has_files(field, sample) for sample in samples):
        return None

    def files(row: int) -> str | list[str]:
        sample = Sample(0, source, row)
        return field.files(sample) or queries.group(field, sample)

    return files, ["files", field.name, field.settings.model_dump(include=_WHERE_FILES_ARE)]


def _has_files(field: SharesFiles, sample: Sample) -> bool:
    with suppress(BadSample):
        return bool(field.files(sample))
    return False


def has_labels(source: Source, target: Field) -> bool:
    """Says whether any row has a value for a target."""
    try:
        require_columns(source, target.columns(), "")
    except SennitError:
        return False
    if not target.columns():
        return True
    for _, record in source.readable():
        with suppress(BadSample):
            cell = as_text(find(record, target.columns()[0]))
            is_class_label = match(target.columns()[0], source.notation.class_names)
            if isinstance(target, TabularField):
                if not all(is_blank(find(record, column)) for column in target.columns()):
                    return True
            elif len(target.columns()) > 1 or (cell and not (is_class_label and cell == "-1")):
                return True
    return next(source.readable(), None) is None  # Rows that cannot be read are named when they are loaded.
