"""Finds what the survey of a label column shows to be wrong or doubtful."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sennit.batch import IGNORE
from sennit.data.columns import comparable
from sennit.data.fields.protocols import Survey
from sennit.data.fields.targets.label_doubts import doubt_about, placeholders_among
from sennit.data.sources.base import Source
from sennit.errors import Finding, listing, quote

if TYPE_CHECKING:
    from sennit.data.fields.targets.label import LabelField


def review(field: "LabelField", survey: Survey, source: Source, training: bool) -> Iterator[Finding]:
    labels, column, key = survey["labels"], quote(field.columns()[0]), f"data.fields.{field.name}"
    if unknown := [label for label in labels if field.number(label) == IGNORE]:
        outcome = "" if training else " It counts as a miss."
        yield Finding(
            "label-unknown",
            "error" if training else "warning",
            f"column {column} is {quote(unknown[0])}, which is not among the model's labels "
            f"({listing(field.names, 6)}).{outcome}",
            f"correct the rows, or add it to {key}.names.",
            *source.place(labels[unknown[0]][1]),
            sum(labels[label][0] for label in unknown),
        )
    classes = {comparable(label) if field.number(label) == IGNORE else field.number(label) for label in labels}
    if not training and not field.settings.multi and len(classes) == 1:
        message = f"column {column} is {listing(labels)} in every row that this split takes, so its scores say little."
        fix = "give that split rows of each label. If it is a share of this file, make the share larger."
        yield Finding("label-single", "warning", message, fix, source.name)
    if training:
        yield from _review_reading(field, survey, source)


def _review_reading(field: "LabelField", survey: Survey, source: Source) -> Iterator[Finding]:
    labels, column, key = survey["labels"], quote(field.columns()[0]), f"data.fields.{field.name}"
    for spellings in spellings_by_label([survey]).values():
        if len(spellings) > 1 and len(set(map(field.number, spellings))) == 1:
            message = f"{listing(spellings)} in column {column} are read as one label."
            fix = f"if they differ, list both in {key}.names."
            yield Finding("label-spellings", "info", message, fix, *source.place(labels[spellings[1]][1]))
    if survey["names_stated"] or survey["class_names"]:
        return
    if placeholders := placeholders_among(list(labels)):
        message = (
            f"column {column} is {listing(placeholders)}, which usually stands for no value and is read as a class."
        )
        where = quote({field.columns()[0]: {"not": placeholders}}, 200)
        fix = f"drop those rows with the source's `where: {where}`. If it is a class, state {key}.names."
        count = sum(labels[label][0] for label in placeholders)
        yield Finding("label-placeholder", "warning", message, fix, *source.place(labels[placeholders[0]][1]), count)
    if doubt := doubt_about({label: count for label, (count, _) in labels.items()}, key):
        place = source.place(labels[doubt.label][1])
        yield Finding(doubt.code, "warning", f"column {column} {doubt.message}", doubt.fix, *place)
    elif 2 * survey["repeating"] > survey["rows"]:
        message = f"most lists in column {column} repeat a label, as a tag for each word or a vote of each judge"
        fix = f"give each row its classes once. If this is meant, state {key}.names."
        yield Finding("label-repeated", "warning", f"{message} would. Each is read as a set.", fix, source.name)


def spellings_by_label(surveys: list[Survey]) -> dict[str, list[str]]:
    """Returns the spellings of each label, the most frequent first."""
    counts: Counter[str] = Counter()
    for survey in surveys:
        counts.update({label: count for label, (count, _) in survey["labels"].items()})
    groups: dict[str, list[str]] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        groups.setdefault(comparable(label), []).append(label)
    return groups
