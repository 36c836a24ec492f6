"""One class, or several."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, cast

import numpy as np
import pydantic

from sennit.batch import IGNORE
from sennit.config.settings import invalid
from sennit.data.cells import as_items, unbracketed
from sennit.data.columns import as_text, comparable, match
from sennit.data.fields.base import Field, FieldSettings, Item
from sennit.data.fields.protocols import Survey
from sennit.data.fields.targets import label_review
from sennit.data.fields.targets.label_lists import with_lists_opened
from sennit.data.sample import Sample
from sennit.data.sources.base import Source
from sennit.errors import BadSample, ConfigError, Finding, SennitError, listing, quote

_MOST_LABELS = 1_000_000
_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}
_BITS = {"1": True, "true": True, "0": False, "false": False}
_NO_LABEL = "-1"  # In a ClassLabel column.
_ZERO_DECIMALS = re.compile(r"(?<=\d),00?$")


def _distinct_names(names: Any) -> Any:
    if not isinstance(names, list | tuple):
        return names
    texts = [as_text(name) for name in names]
    if len(set(texts)) < len(texts):
        raise invalid(f"holds {quote(Counter(texts).most_common(1)[0][0])} twice.", "list each once.")
    return texts


Names = Annotated[list[str], pydantic.BeforeValidator(_distinct_names)]


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by value, text sorted."""
    names = list(names)
    if all(re.fullmatch(r"[-+]?\d+(\.\d+)?", name) for name in names):
        return sorted(names, key=float)
    return sorted(names, key=lambda name: (comparable(name), name))


class LabelField(Field):
    """Reads a class, or several.

    Several columns are read as a yes or no for each class. A label that the model lacks becomes -100.
    """

    class Settings(FieldSettings):
        names: Names | None = None
        """The classes, in the order of the model's outputs. Those of the training split unless stated."""
        multi: bool | None = None
        """Whether a row can have several. True if cells hold lists, or with `separator`."""
        separator: str | None = None
        """What parts the labels in one cell, such as "|"."""
        vector: bool | None = None
        """Whether a cell has a 0 or 1 for each class, as in [1, 0, 0, 1]. Told from the training split."""
        literal: bool = False
        """Take each cell as it stands: read no printed list, vector or class name into it."""
        numbered: bool = True
        """Whether a number in the data may stand for the name at that position."""
        weight: Annotated[float, pydantic.Field(ge=0)] = 1.0
        """Of this label's loss, among several label fields."""

    settings: Settings
    modality = "label"
    threadsafe = True
    is_target = True
    counts: Sequence[int] = ()
    """The training rows of each class. A saved model has none."""
    rows = 0
    """The training rows that those are counted in."""
    _compared: tuple[list[str] | None, list[str] | None, bool] = (None, None, False)
    """The last answer of `_has_classes`, which every row asks for."""

    @property
    def names(self) -> list[str]:
        """The classes, which are known once the field is fitted."""
        return cast(list[str], self.settings.names)

    @property
    def is_multi_label(self) -> bool:
        return bool(self.settings.multi)

    def values(self, sample: Sample) -> list[str]:
        """Returns a row's labels, as the data spells them."""
        items = self._items(sample)
        if not self.settings.vector:
            return items
        if len(items) != len(self.names) or not _is_vector(items):
            message = f"column {quote(self.columns()[0])} is {quote(sample[self.columns()[0]])}"
            raise BadSample(
                "cell-type", f"{message}, and not a 0 or 1 for each of {len(self.names)} classes.", "correct it."
            )
        return [name for name, item in zip(self.names, items, strict=True) if _BITS[item.lower()]]

    def _items(self, sample: Sample) -> list[str]:
        columns = self.columns()
        if len(columns) > 1:
            return [column for column in columns if _is_true(sample[column], column)]
        cell = sample[columns[0]]
        items = [cell] if self._is_printed_name(cell) else as_items(cell)
        if isinstance(cell, str) and items == [cell]:
            items = self._split(cell)
        if any(isinstance(item, list | dict) for item in items):
            raise BadSample("cell-type", f"column {quote(columns[0])} is {quote(cell)}.", "name a label in it.")
        texts = [text for item in items if (text := as_text(item))]
        class_names = self._class_names(sample.source)
        return self._named(texts, class_names) if class_names else texts

    def _split(self, cell: str) -> list[str]:
        """Returns the labels in a text that is no quoted list."""
        separator = self.settings.separator
        may_be_list = (self.settings.multi or separator) and not self._is_printed_name(cell)
        if may_be_list and (items := unbracketed(cell, separator or ",")) is not None:
            return items
        return cell.split(separator) if separator else [cell]

    def _is_printed_name(self, cell: Any) -> bool:
        """A class may be named as a list is printed, such as the interval "[0, 10]"."""
        if not isinstance(cell, str) or not cell.startswith(("[", "(", "{", "set(")):
            return False
        return self.settings.literal or as_text(cell) in (self.settings.names or ())

    def _class_names(self, source: Source) -> list[str] | None:
        by_column = None if self.settings.literal else source.notation.class_names
        return by_column.get(match(self.columns()[0], by_column) or "") if by_column else None

    def _named(self, numbers: list[str], class_names: list[str]) -> list[str]:
        """Returns a ClassLabel's numbers as its names, unless the model's classes have other names."""
        if numbers == [_NO_LABEL] and _NO_LABEL not in (self.settings.names or ()):
            message = f"column {quote(self.columns()[0])} is -1, which this data set uses for no label."
            raise BadSample("row-unlabelled", message, "drop such rows with `where`.")
        if not self._has_classes(class_names):
            return numbers
        return [as_text(class_names[int(n)]) if n.isdigit() and int(n) < len(class_names) else n for n in numbers]

    def _has_classes(self, class_names: list[str]) -> bool:
        names, known = self.settings.names, self._compared
        if known[0] is not class_names or known[1] is not names:
            are_among = names is None or set(map(comparable, class_names)) <= set(map(comparable, names))
            known = self._compared = (class_names, names, are_among)
        return known[2]

    def needs_survey(self) -> bool:
        return True

    def survey(self, samples: Iterable[Sample]) -> Survey:
        labels: dict[str, list[int]] = {}
        bracketed: dict[str, list[int]] = {}
        vectors: Counter[tuple[int, bool]] = Counter()
        class_names, unlabelled = None, list[int]()
        ones: Counter[int] = Counter()
        several = repeating = rows = read = 0
        for sample in samples:
            class_names = class_names or self._class_names(sample.source)
            try:
                items = self._items(sample)
            except BadSample as bad:
                unlabelled += [sample.row] * (bad.findings[0].code == "row-unlabelled")
                continue
            rows, read = rows + bool(items), read + 1
            if len(items) > 1:
                several, repeating = several + 1, repeating + (len(set(items)) < len(items))
                if _is_vector(items):
                    vectors[len(items), sum(_BITS[item.lower()] for item in items) == 1] += 1
                    ones.update(at for at, item in enumerate(items) if _BITS[item.lower()])
            for item in items:
                if item in labels or len(labels) < _MOST_LABELS:
                    labels.setdefault(item, [0, sample.row])[0] += 1
            if len(items) == 1 and items[0] in labels and self._may_be_list(items[0], sample):
                bracketed.setdefault(items[0], [0, sample.row])[0] += 1
        return {
            "labels": labels,
            "bracketed": bracketed,
            "rows": rows,
            "read": read,
            "ones": [ones[at] for at in range(max(ones, default=-1) + 1)],
            "several": several,
            "repeating": repeating,
            "vectors": [[width, is_one_hot, count] for (width, is_one_hot), count in vectors.items()],
            "class_names": class_names,
            "unlabelled": unlabelled,
            "names_stated": self.settings.names is not None,
        }

    def _may_be_list(self, label: str, sample: Sample) -> bool:
        """Tells whether a row's one label is its whole cell, and has brackets that only the column can explain."""
        if len(self.columns()) > 1 or unbracketed(label) is None or self._is_printed_name(label):
            return False
        cell = sample[self.columns()[0]]
        return isinstance(cell, str) and as_text(cell) == label and not self.settings.separator

    def unlabelled_rows(self, survey: Survey) -> list[int]:
        return survey["unlabelled"]

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        settings, is_table = self.settings, len(self.columns()) > 1
        if is_table and (settings.separator or settings.vector):
            message = f'field "{self.name}" reads a 0 or 1 from each of several columns, so no cell holds a list.'
            raise ConfigError("config-value", message, "remove its `separator` and `vector`.")
        if not is_table and (settings.vector or (settings.vector is None and not settings.literal)):
            settings = self._fitted_to_vectors(surveys)
        if settings.multi is None:
            multi = is_table or bool(settings.separator) or any(survey["several"] for survey in surveys)
            settings = settings.changed(multi=multi)
        if settings.names is None:
            surveys = list(map(with_lists_opened, surveys)) if settings.multi else surveys
            class_names = [as_text(name) for survey in surveys for name in survey["class_names"] or ()]
            found = self.columns() if is_table else _names_in(surveys, class_names, settings.literal)
            if not found:
                message = f"column {quote(self.columns()[0])} holds no labels in the training split."
                raise SennitError("label-none", message, f"set data.fields.{self.name}.column to one that does.")
            settings = settings.changed(names=found, numbered=settings.numbered and bool(class_names))
        self.settings = settings
        self._numbers = {name: number for number, name in enumerate(self.names)}
        self._loose = {comparable(name): number for number, name in enumerate(self.names)}
        if settings.numbered and not any(name.lstrip("-").isdigit() for name in self.names):
            self._loose |= {str(number): number for number in range(len(self.names))}
        self._count(surveys)

    def _count(self, surveys: list[Survey]) -> None:
        counts = [0] * len(self.names)
        for survey in surveys:
            if self.settings.vector:
                by_number = enumerate(survey["ones"][: len(counts)])
            else:
                labels = (with_lists_opened(survey) if self.settings.multi else survey)["labels"]
                by_number = ((self.number(label), rows) for label, (rows, _) in labels.items())  # type: ignore[assignment]
            for number, rows in by_number:
                if number != IGNORE:
                    counts[number] += rows
        self.counts = counts if surveys else ()
        self.rows = sum(survey["read"] if self.settings.multi else survey["rows"] for survey in surveys)

    def _fitted_to_vectors(self, surveys: list[Survey]) -> Any:
        """Returns the settings, filled in for 0/1 vectors if nearly all rows hold one of the same length."""
        settings = self.settings
        vectors = [counted for survey in surveys for counted in survey["vectors"]]
        widths: Counter[int] = Counter()
        for width, _, count in vectors:
            widths[width] += count
        width, count = widths.most_common(1)[0] if widths else (0, 0)
        if not count or not (settings.vector or count > 0.9 * sum(survey["rows"] for survey in surveys)):
            if settings.vector and surveys:
                message = f"column {quote(self.columns()[0])} holds no lists of 0 and 1."
                raise SennitError("label-none", message, f"remove data.fields.{self.name}.vector.")
            return settings
        if settings.names is not None and len(settings.names) != width:
            message = f"column {quote(self.columns()[0])} holds vectors of {width} values, and the field has "
            fix = f"list a name for each position in data.fields.{self.name}.names, or set its `vector: false`."
            raise ConfigError("config-value", f"{message}{len(settings.names)} names.", fix)
        is_one_hot = all(has_one for length, has_one, _ in vectors if length == width)
        return settings.changed(
            vector=True,
            names=settings.names or list(map(str, range(width))),
            multi=not is_one_hot if settings.multi is None else settings.multi,
        )

    def number(self, label: str) -> int:
        found = self._numbers.get(label)
        if found is None:
            found = self._loose.get(comparable(label))
        return self._loose.get(_ZERO_DECIMALS.sub("", label), IGNORE) if found is None else found

    def review(self, survey: Survey, source: Source, training: bool) -> Iterable[Finding]:
        survey = with_lists_opened(survey) if self.settings.multi else survey
        return () if self.settings.vector else label_review.review(self, survey, source, training)

    def load(self, sample: Sample) -> Item:
        values, column = self.values(sample), quote(self.columns()[0])
        numbers = [self.number(value) for value in values]
        if sample.training and IGNORE in numbers:  # A stream, of which only the start was surveyed.
            message = f"column {column} is {listing(values)}, which is not among {listing(self.names, 6)}."
            raise BadSample("label-unknown", message, f"list all labels in data.fields.{self.name}.names.")
        if self.settings.multi:
            labels = np.zeros(len(self.names), np.float32)
            labels[[number for number in numbers if number != IGNORE]] = 1
            return {"labels": labels}
        if not values:
            raise BadSample("cell-empty", f"column {column} is empty.", "fill it in, or remove the row.")
        if len(values) > 1:
            raise BadSample("cell-type", f"column {column} holds {listing(values)}.", "set the field's `multi: true`.")
        return {"labels": np.array(numbers[0], np.int64)}

    def describe(self, sample: Sample, item: Item) -> dict[str, object]:
        names = [self.names[n] if (n := self.number(value)) != IGNORE else value for value in self.values(sample)]
        if self.settings.multi:
            return {"labels": names}
        return {"label": names[0], "number": int(item["labels"])}


def _is_vector(items: list[str]) -> bool:
    return all(item.lower() in _BITS for item in items)


def _names_in(surveys: list[Survey], class_names: list[str], literal: bool) -> list[str]:
    """Returns the names that the data set gives its classes, and then each other label in its commonest spelling."""
    named = set(map(comparable, class_names))
    others = [
        spellings[0] for label, spellings in label_review.spellings_by_label(surveys).items() if label not in named
    ]
    if not literal and all(_ZERO_DECIMALS.search(label) for label in others):  # Whole numbers with a decimal comma.
        others = [_ZERO_DECIMALS.sub("", label) for label in others]
    return list(dict.fromkeys([*class_names, *in_order(others)]))


def _is_true(value: Any, column: str) -> bool:
    text = _ZERO_DECIMALS.sub("", comparable(value))
    if text not in _TRUTHS:
        raise BadSample("cell-type", f"column {quote(column)} is {quote(value)}.", "write 1 or 0.")
    return _TRUTHS[text]
