"""Cells such as `[red]`, which are a list in a column of lists and a class's name in any other."""

from sennit.data.cells import unbracketed
from sennit.data.columns import as_text
from sennit.data.fields.protocols import Survey


def with_lists_opened(survey: Survey) -> Survey:
    """Returns a label column's survey as it is once the column is known to hold lists."""
    labels = {label: list(found) for label, found in survey["labels"].items()}
    for cell, (count, row) in survey["bracketed"].items():
        labels[cell][0] -= count
        for label in map(as_text, unbracketed(cell) or ()):
            total, first = labels.get(label, (0, row))
            labels[label] = [total + count, min(first, row)]
    return survey | {"labels": {label: found for label, found in labels.items() if found[0]}, "bracketed": {}}
