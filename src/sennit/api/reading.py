"""The rows that a model is asked about, each with the fields that can read it.

A file has one set of columns, and is refused if it lacks one. The rows of a list may come from different callers, so
each is read as it would be alone, and nothing that is wrong with one reaches the others.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from sennit.data.columns import advice, has_column
from sennit.data.fields.base import Field
from sennit.data.fields.protocols import Survey
from sennit.data.loading.samples import Loaded, Samples
from sennit.data.loading.workers import Work, in_this_process
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.data.sources.objects import HeldRows, as_record
from sennit.data.sources.streams import Placed, Stream
from sennit.errors import BadSample, Place, SennitError, closest, listing, quote

_ROWS_FOR_COLUMNS = 20


class Choice(NamedTuple):
    """Holds the fields for rows with certain columns."""

    fields: dict[str, Field]
    missing: tuple[str, str] | None
    """The first field whose column is not among them, with that column."""


class FieldChooser:
    """A field may come under its own name in place of its column. With `any_of`, rows need only one of the fields."""

    def __init__(self, fields: Mapping[str, Field], any_of: bool = False) -> None:
        self._fields, self._any_of = dict(fields), any_of
        self._stand_ins: dict[tuple[str, str], Field] = {}
        self.choose = lru_cache(maxsize=256)(self._choose)

    def _choose(self, columns: tuple[str, ...]) -> Choice:
        fields, lacking = {}, {}
        for name, field in self._fields.items():
            missing = [column for column in field.columns() if not has_column(column, columns)]
            stand_ins = [name, "image"] if field.modality == "regions" else [name]
            stand_in = next((column for column in stand_ins if has_column(column, columns)), None)
            if missing and stand_in:
                fields[name] = self._under(name, stand_in)
            elif missing:
                lacking[name] = missing[0]
            else:
                fields[name] = field
        if not lacking or (self._any_of and fields):
            return Choice(fields, None)
        return Choice(self._fields | fields, next(iter(lacking.items())))

    def _under(self, name: str, column: str) -> Field:
        if (name, column) not in self._stand_ins:
            field = self._fields[name]
            without_prompt = {"prompt": None} if hasattr(field.settings, "prompt") else {}
            self._stand_ins[name, column] = field.variant(column=column, **without_prompt)
        return self._stand_ins[name, column]

    def for_source(self, source: Source | Stream) -> dict[str, Field]:
        """Refuses a source that lacks a column, unless its own settings say where the field is."""
        columns = columns_of(source)
        fields, missing = self.choose(tuple(columns))
        if missing and columns and not source.settings.fields:
            name, column = missing
            near = closest(column, columns)
            fix = f'did you mean "{near}"? If so,' if near else f"its columns are {listing(columns, 20)}. To read one,"
            message = f'has no column {quote(column)}, which field "{name}" reads.'
            fix += f" add data.fields.{name}.column={near or 'NAME'}."
            raise SennitError("column-missing", message, fix, Place(source.name))
        return fields

    def for_row(self, row: object) -> Choice:
        return self.choose(tuple(map(str, as_record(row))))

    def stretches(self, rows: Sequence[object]) -> Iterator["ListedSamples"]:
        """Cuts a list wherever a row needs other fields than the one before it."""
        folder, held = str(Path.cwd()), list[Placed]()
        fields: dict[str, Field] | None = None
        refusals: dict[int, BadSample] = {}
        for number, row in enumerate(rows, 1):
            choice = self.for_row(row)
            if choice.missing:
                column, columns = choice.missing[1], list(map(str, as_record(row)))
                refusal = BadSample("column-missing", f"the row has no {quote(column)}.", advice(column, columns))
                refusals[len(held)] = refusal
            else:
                if fields is not None and choice.fields != fields:
                    yield ListedSamples(held, fields, refusals)
                    held, refusals = [], {}
                fields = choice.fields
            held.append((row, Place("rows", number), folder))
        if held:
            yield ListedSamples(held, fields or self._fields, refusals)


def columns_of(source: Source | Stream) -> list[str]:
    return list(map(str, (source.head(_ROWS_FOR_COLUMNS) if isinstance(source, Stream) else source).columns()))


def as_listed(rows: object) -> Sequence[object] | None:
    """Returns the rows if they are a list or a single one, and None for what is a source, such as a list of paths."""
    if isinstance(rows, Mapping):
        return None if "path" in rows else [rows]
    if isinstance(rows, list | tuple) and not (rows and all(isinstance(row, str | PathLike) for row in rows)):
        return rows
    return None


class _Listed(HeldRows):
    is_one_table = False

    def columns(self) -> list[str]:
        """Each row has its own, which have been checked."""
        return []


class ListedSamples(Samples):
    """Holds rows of a list. Whatever a field raises for one of them counts against that row alone."""

    def __init__(self, rows: list[Placed], fields: Mapping[str, Field], refusals: Mapping[int, BadSample]) -> None:
        self._refusals = refusals
        super().__init__([_Listed(rows)], fields, training=False)

    def _fit(self, fit_on: Mapping[str, list[Survey]]) -> None:
        if all(field.is_fitted for field in self.fields.values()):
            self.variants = self._unwrapped = [self.fields]
        else:
            super()._fit(fit_on)

    def load(self, samples: Sequence[Sample], work: Work = in_this_process) -> Loaded:
        return super().load(samples, partial(self._each_on_its_own, work))

    def _each_on_its_own(self, work: Work, field: Field | None, samples: Sequence[Sample]) -> list[Any]:
        if field is None:
            records: Iterable[Any] = work(None, samples)
            return [self._refusals.get(sample.row, record) for sample, record in zip(samples, records, strict=True)]
        try:
            return work(field, samples)
        except SennitError as error:
            if error.findings[0].code != "load-failed":
                raise
            if len(samples) == 1:
                return [BadSample.of(error.findings)]
        return [self._each_on_its_own(work, field, [sample])[0] for sample in samples]
