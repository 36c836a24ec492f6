"""The sources of a config's splits, where `val` and `test` may be shares of `train`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sennit.config.settings import as_list, share_of
from sennit.data.columns import as_text, find, match
from sennit.data.fields import queries
from sennit.data.fields.base import Field
from sennit.data.fields.protocols import SharesFiles
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.data.sources.opening import read
from sennit.data.sources.shares import split_off
from sennit.data.sources.streams import Stream
from sennit.data.sources.views import require_columns
from sennit.errors import BadSample, ConfigError, Place, SennitError, plural, warn
from sennit.experiment.ablation import splitting_field
from sennit.experiment.saved import build_field
from sennit.experiment.schema import DataSettings, is_share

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
    if columns := as_list(data.group_by):
        require_columns(source, columns, "data.group_by")
        return split_off(source, share, lambda row: str([as_text(Sample(0, source, row)[c]) for c in columns]), columns)
    field = _splitting_field(data.split_by if data.split_by and run_format > 1 else data.fields, source)
    if run_format > 1 and (parts := _split_by_media(source, share, field)):
        return parts
    return split_off(source, share, lambda row: queries.group(field, Sample(0, source, row)), field.columns())


def _splitting_field(fields: Mapping[str, Any], source: Source) -> Field:
    name = splitting_field({name: settings.type for name, settings in fields.items()})
    field = build_field(name, fields[name]).variant(**source.settings.fields.get(name, {}))
    require_columns(source, field.columns(), f'field "{name}"')
    return field


def _split_by_media(source: Source, share: str, field: Field) -> tuple[Source, Source] | None:
    """Keeps rows together that share a file: the segments of a clip, a chat's images, or one image of a pair."""
    samples = (Sample(0, source, row, loaded=record) for row, record in source.readable())
    if not (isinstance(field, SharesFiles) and field.can_share_files):
        return None
    if not any(_has_files(field, sample) for sample in samples):
        return None

    def files(row: int) -> str | list[str]:
        sample = Sample(0, source, row)
        return field.files(sample) or queries.group(field, sample)

    try:
        rest, held = split_off(
            source, share, files, ["files", field.name, field.settings.model_dump(include=_WHERE_FILES_ARE)]
        )
        if len(source) < _FEWEST_ROWS_TO_COMPARE or len(held) <= max(len(rest), 2 * share_of(share, len(source))):
            return rest, held
    except SennitError as error:
        if error.findings[0].code != "split-impossible":
            raise
    message = f"has too few separate files to hold out {share} of its {plural(len(source), 'row')} by file"
    fix = "give data.val a file of its own, or say what belongs together with data.group_by."
    warn("split-shares-files", f"{message}, so a file can be on both sides.", fix, Place(source.name))
    return None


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
            if len(target.columns()) > 1 or (cell and not (is_class_label and cell == "-1")):
                return True
    return next(source.readable(), None) is None  # Rows that cannot be read are named when they are loaded.
