"""A field under the settings that one source gives it. Some can differ between sources, and some cannot."""

from collections.abc import Collection, Mapping, Sequence

import torch

from sennit.batch import Batch
from sennit.data.fields.base import Field
from sennit.data.sources.base import SourceSettings
from sennit.errors import ConfigError, closest, quote

_OF_THE_MODEL = ("type", "prefix", "names", "multi", "weight", "max_answers", "min_count")
_OF_THE_BATCH = ("size", "frames", "mels", "padding", "processor", "dtype", "shape", "width")
_OF_FINISHING = ("mean", "std")


def variants(fields: Mapping[str, Field], sources: Sequence[SourceSettings]) -> list[dict[str, Field]]:
    """Returns for each source the fields as it reads them."""
    return [
        {
            name: field.variant(**source.fields[name]) if name in source.fields else field
            for name, field in fields.items()
        }
        for source in sources
    ]


def require_known(names: Collection[str], sources: Sequence[SourceSettings]) -> None:
    for source in sources:
        for name in source.fields.keys() - set(names):
            fix = f'did you mean "{near}"?' if (near := closest(name, names)) else "remove it."
            raise ConfigError("config-unknown-key", f"a source has settings for {quote(name)}, which is no field.", fix)


def require_one_batch(fields: Mapping[str, Field], by_source: Sequence[Mapping[str, Field]]) -> None:
    """Refuses a source's setting that its rows could not keep, in a batch with others or in the model."""
    for name, field in fields.items():
        for key in (*_OF_THE_MODEL, *_OF_THE_BATCH):
            values = [getattr(read[name].settings, key, None) for read in by_source]
            if key in _OF_THE_MODEL:
                values.append(getattr(field.settings, key, None))
            if others := [value for value in values if value != values[0]]:
                message = (
                    f'field "{name}" has the `{key}` {quote(values[0])} for one source, and also {quote(others[0])}.'
                )
                fix = f"all rows go to one model, so state it once, as data.fields.{name}.{key}."
                raise ConfigError("config-value", message, fix)


def finish(by_source: Sequence[Field], batch: Batch) -> None:
    """Runs `Field.finish` for each row under the settings of its source."""
    first = by_source[0]
    if all(getattr(f.settings, key, 0) == getattr(first.settings, key, 0) for f in by_source for key in _OF_FINISHING):
        first.finish(batch)
        return
    origins = torch.tensor([sample.origin for sample in batch.samples])
    unfinished = dict(batch)
    for origin in origins.unique().tolist():
        whole = Batch(dict(unfinished), batch.samples)
        by_source[origin].finish(whole)
        for key, tensor in whole.items():
            if batch.get(key) is unfinished.get(key):
                batch[key] = tensor
            elif tensor is not unfinished.get(key):
                batch[key][origins == origin] = tensor[origins == origin]
