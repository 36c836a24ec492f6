"""What the fields that read plain cells of a table have in common."""

from sennit.data.columns import as_text
from sennit.data.fields.base import Field
from sennit.data.fields.defaults import portable
from sennit.data.sample import Sample
from sennit.errors import BadSample
from sennit.hashing import digest

NO_VALUE = {"", "na", "n/a", "#n/a", "#nv", "nan", "nat", "<na>", "null", "none", "\\n", "-", "\u2013", "\u2014", "?"}
NO_VALUE |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}


def is_blank(cell: object) -> bool:
    """Tells whether a cell that should hold a number or a date says that there is none."""
    return as_text(cell).lower() in NO_VALUE


def cell_of(sample: Sample, column: str) -> object:
    """Returns None where a row leaves the key out, as rows of JSON do. A source with no such column is refused."""
    try:
        return sample[column]
    except BadSample as bad:
        if bad.findings[0].code != "column-missing":
            raise
        return None


def row_group(sample: Sample) -> str:
    """Returns a group that only a row's exact copies share."""
    return digest(portable(dict(sample.record)))


class TabularField(Field):
    threadsafe = True

    def group(self, sample: Sample) -> str:
        """Equal numbers or categories do not make two rows one thing, as an equal picture does."""
        return row_group(sample)

    def settings_without_onnx(self) -> list[str]:
        return []

    def onnx_row(self, sample: Sample) -> dict[str, object]:
        return {column: cell_of(sample, column) for column in self.columns()}
