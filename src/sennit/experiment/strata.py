"""The class of each row, which `data.stratify` spreads over a split and `data.balance` draws evenly from."""

import math
from contextlib import suppress

import numpy as np

from sennit.data import cache
from sennit.data.columns import comparable
from sennit.data.fields.base import Field
from sennit.data.fields.tabular.base import cell_of
from sennit.data.fields.targets.quantity import TargetField
from sennit.data.loading.samples import Samples
from sennit.data.sample import Sample
from sennit.data.sampling.strata import quantile_strata
from sennit.data.sources.base import Source
from sennit.data.sources.views import require_columns
from sennit.errors import BadSample, ConfigError
from sennit.experiment.saved import build_field
from sennit.experiment.schema import DataSettings
from sennit.hashing import digest, number

_MOST_CLASSES_BALANCED = 5000


def _field_named(data: DataSettings, key: str, source: Source) -> Field:
    """Returns the first target for `true`, the field of that name, or else a field for that column."""
    stated = getattr(data, key)
    for name, settings in data.fields.items():
        field = build_field(name, settings)
        is_named = stated == name or (field.is_target and stated in (True, *field.columns()))
        if is_named:
            return field.variant(**source.settings.fields.get(name, {}))
    if stated is True:
        raise ConfigError("config-value", f"data.{key} is true, and no field is a target.", "name a column there.")
    return Field(stated)


def strata_of(source: Source, data: DataSettings, key: str) -> tuple[np.ndarray, object]:
    """Returns a number for each row, and what describes them. A quantity's strata are its tenths."""
    field = _field_named(data, key, source)
    require_columns(source, field.columns(), f"data.{key}")
    about = [field.columns(), isinstance(field, TargetField)]

    def value(sample: Sample) -> float:
        with suppress(BadSample):
            if isinstance(field, TargetField):
                return field.numbers(sample)[0]
            return number(*(comparable(cell_of(sample, column)) for column in field.columns())) >> 12
        return math.nan

    def compute() -> np.ndarray:
        values = np.array([value(Sample(0, source, row)) for row in range(len(source))], np.float64)
        return quantile_strata(values) if isinstance(field, TargetField) else np.nan_to_num(values).astype(np.int64)

    return cache.array(source.fingerprint and digest(source.fingerprint, "strata", about), compute), about


def classes_to_balance(samples: Samples, data: DataSettings) -> np.ndarray:
    """Returns the class of each training sample, or refuses data whose samples have no one class to be drawn by."""
    named = samples.fields.get(_field_named(data, "balance", samples.sources[0]).name)
    obstacles = {
        "a stream cannot be drawn from": samples.stream is not None,
        "the sources have weights of their own": any(source.weight for source in samples.settings),
        "a row gives several samples": len(samples) != sum(map(len, samples.sources)),
        "a row may have several labels": getattr(named, "is_multi_label", False),
    }
    if not any(obstacles.values()):
        classes = np.concatenate([strata_of(source, data, "balance")[0] for source in samples.sources])
        if len(np.unique(classes)) <= _MOST_CLASSES_BALANCED:
            return classes
    obstacle = next((text for text, holds in obstacles.items() if holds), "there are more than 5,000 classes")
    raise ConfigError("config-value", f"data.balance cannot act: {obstacle}.", "use task.class_weights=balanced.")
