"""Finds rows that load, but lose much on the way or cannot teach what they should."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from sennit.data.fields.base import Field, Item
from sennit.data.fields.protocols import ChecksRows, HasClasses, Tally, Truncates
from sennit.data.sample import Sample
from sennit.errors import Finding

_FEWEST_ROWS_TO_COUNT_LABELS = 20


class Tallies:
    """Holds what each field measures of the rows of one split."""

    def __init__(self) -> None:
        self._tokens_cut: dict[str, Tally] = defaultdict(Tally)
        self._by_field: dict[str, dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))

    def add(self, sample: Sample, items: Mapping[str, Item]) -> None:
        for name, item in items.items():
            field = sample.fields[name]
            if isinstance(field, Truncates):
                self._tokens_cut[name].add(field.tokens_cut(sample, item), sample)
            if isinstance(field, ChecksRows):
                field.tally(sample, item, self._by_field[name])

    def findings(self, fields: Mapping[str, Field], split: str) -> Iterator[Finding]:
        for name, field in fields.items():
            if isinstance(field, Truncates) and self._tokens_cut[name].affected:
                yield _truncation(name, field, self._tokens_cut[name], split)
            if isinstance(field, ChecksRows):
                yield from field.review_tallies(self._by_field[name], split)


def _truncation(name: str, field: Truncates, cut: Tally, split: str) -> Finding:
    message = (
        f"{cut.affected:,} of the {cut.rows:,} {split} rows that were loaded are longer than max_length "
        f"{field.max_length:,}, by {cut.total / cut.affected:,.0f} tokens on average."
    )
    if note := getattr(field, "truncation_note", None):
        message = f"{message} {note}"
    fix = f"raise data.fields.{name}.max_length."
    return Finding("text-truncated", "warning" if cut.share > 0.2 else "info", message, fix, *cut.first)


def label_findings(fields: Mapping[str, Field], rows: int, file: str) -> Iterator[Finding]:
    """Finds the fields that have nearly as many classes as the training split has rows."""
    if rows < _FEWEST_ROWS_TO_COUNT_LABELS:
        return
    for name, field in fields.items():
        if isinstance(field, HasClasses) and not field.is_multi_label and len(field.names) > 0.8 * rows:
            message = f'"{name}" has {len(field.names):,} labels for {rows:,} rows, as an id or a free text would.'
            yield Finding("label-too-many", "warning", message, f"check data.fields.{name}.column.", file)
