"""What stands in for a protocol that a field lacks."""

from collections.abc import Mapping
from typing import Any

from sennit.batch import Input
from sennit.data.fields.base import Field, Item
from sennit.data.fields.protocols import Fits, Survey
from sennit.data.io.media import Media
from sennit.data.sample import Sample
from sennit.hashing import digest

_MOST_VALUES_SHOWN = 16


def fit_as(field: Field, overrides: Mapping[str, object], surveys: list[Survey], example: Sample | None) -> None:
    """Fits a field under the settings of the source that `example` is from, and then takes those settings back."""
    stated = field.settings
    if overrides:
        field.settings = field.variant(**overrides).settings
    taken_back = {key: value for key, value in stated if value != getattr(field.settings, key)}
    if isinstance(field, Fits):
        field.fit(surveys, example)
    field.settings = field.settings.model_copy(update=taken_back)
    field.is_fitted = True


def model_input(field: Field, example: Item) -> Input:
    """Takes the first array as the main one. Its first dimension varies if it comes with a mask."""
    key, array = next(iter(example.items()))
    fixed_sizes = array.shape[1:] if f"{key}_mask" in example else array.shape
    width = fixed_sizes[-1] if fixed_sizes else 1
    return Input(field.modality, tuple(map(field.key, example)), field.settings.prefix, width=width)


def description(item: Item) -> dict[str, object]:
    """Gives the values of small arrays, and the shapes of the others."""
    return {
        key: array.tolist() if array.size <= _MOST_VALUES_SHOWN else {"shape": array.shape}
        for key, array in item.items()
    }


def saved_settings(field: Field) -> dict[str, Any]:
    return field.settings.model_dump(mode="json")


def group(field: Field, sample: Sample) -> str:
    """Keeps rows together whose cells for this field are equal."""
    cells = [portable(sample[column]) for column in field.columns()]
    return digest(cells or portable(dict(sample.record)))


def portable(cell: object) -> object:
    """Returns a cell without the location of any archive that it points into."""
    if isinstance(cell, Mapping):
        return {str(key): portable(value) for key, value in cell.items()}
    return [cell.offset, cell.size] if isinstance(cell, Media) else cell
