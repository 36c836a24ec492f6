"""From whatever names some data to its rows."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from sennit import registry
from sennit.config.settings import as_list, component
from sennit.config.validation import validated
from sennit.data.sources import listing, views
from sennit.data.sources.base import AnyFormat, Source, SourceSettings, source_settings
from sennit.data.sources.detect import detect
from sennit.data.sources.files import FileSource
from sennit.data.sources.filters import filtered
from sennit.data.sources.formats.hub import DatasetsSource
from sennit.data.sources.formats.webdataset import WebDatasetSource
from sennit.data.sources.frames import is_frame, records_of
from sennit.data.sources.joins import Joined
from sennit.data.sources.objects import ObjectSource
from sennit.data.sources.streams import Stream
from sennit.errors import ConfigError, Finding, Place, SennitError, quote
from sennit.hashing import digest


def read(data: Any, **settings: Any) -> Any:
    """Opens some data as `sennit.data.read` does, and leaves it to the caller to announce the source's findings."""
    if isinstance(data, Source | Stream) and not settings:
        return data
    if isinstance(data, SourceSettings):
        return _open(data)
    if isinstance(data, Mapping) and ("path" in data or "type" in data):
        return _open(validated(source_settings, {**data, **settings}))
    if isinstance(data, str | os.PathLike) or _is_paths(data):
        return _open(validated(source_settings, {"path": data, **settings}))
    if type(data).__module__.startswith("datasets."):
        return _with_views(DatasetsSource(validated(DatasetsSource.Settings.model_validate, settings), data))
    stated = validated(SourceSettings.model_validate, settings)
    if is_frame(data):
        data = records_of(data)
    is_iterable_dataset = any(base.__name__ == "IterableDataset" for base in type(data).__mro__)
    is_indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__") and not is_iterable_dataset
    if is_indexed and not isinstance(data, Mapping):
        return _with_views(ObjectSource(data, stated))
    if (isinstance(data, Iterable) and not isinstance(data, Mapping)) or callable(data):
        return Stream.of(data, stated)
    fix = "give a path, a list of dicts, a Dataset or an iterable."
    raise ConfigError("config-value", f"{quote(data)} is not data that can be read.", fix)


def repeated_in_mix(sources: Iterable[Source | Stream]) -> list[Finding]:
    """Returns a finding for the files that several sources of a mix read with the same settings."""
    files_by_settings: dict[str, list[str]] = {}
    for source in sources:
        while isinstance(source, views.View):
            source = source.source
        if isinstance(source, FileSource):
            settings = digest(source.settings.model_dump(exclude={"path"}))
            files_by_settings.setdefault(settings, []).extend(dict.fromkeys(source.files))
    return [finding for files in files_by_settings.values() for finding in listing.repeated(files)]


def _is_paths(data: object) -> bool:
    return isinstance(data, list | tuple) and bool(data) and all(isinstance(item, str | os.PathLike) for item in data)


def index_shards(settings: SourceSettings) -> None:
    """Indexes a source if it is made of shards. Ranks that call this at the same time share that work."""
    typed = _with_type(settings)
    if isinstance(typed, WebDatasetSource.Settings) and not typed.stream:
        source = registry.lookup("source", typed.type)(typed)
        if not source.must_stream:
            len(source)


def _open(settings: SourceSettings) -> Source | Stream:
    settings = _with_type(settings)
    return _with_views(registry.lookup("source", settings.type)(settings))


def _with_type(settings: SourceSettings) -> SourceSettings:
    """Tells the format from the files, unless it is stated."""
    if isinstance(settings, AnyFormat):
        if not settings.path:
            raise ConfigError("config-required", "a source has neither `path` nor `type`.", "add `path: FILE`.")
        paths = listing.expand(as_list(settings.path)).paths
        if not paths:
            message = "matches only files that sennit wrote."
            raise SennitError("source-empty", message, "correct the pattern.", Place(as_list(settings.path)[0]))
        kind = detect(paths)
        stated = {key: getattr(settings, key) for key in settings.model_fields_set}
        settings = validated(lambda node: component("source", node), stated | {"type": kind}, (f"the {kind} source",))
    return settings


def _with_views(source: Source) -> Source | Stream:
    settings = source.settings
    if isinstance(source, FileSource) and (settings.stream or source.must_stream):
        return Stream.of_files(source)
    if isinstance(source, DatasetsSource) and not hasattr(source.dataset, "__len__"):
        return Stream.of(source.dataset, settings, source.notation)
    if settings.interleave:
        fix = "add `stream: true`, or remove `interleave`: with an index, each rank reads only its own rows anyway."
        raise ConfigError("config-value", "`interleave` is for a stream.", fix, Place(source.name))
    for join in settings.join:
        other = _open(join.source)
        if isinstance(other, Stream):
            raise ConfigError("config-value", f"{other.name} is a stream, so it cannot be joined.", "unzip it.")
        source = Joined(source, other, join)
    if settings.explode:
        source = views.Exploded(source, settings.explode)
    return filtered(source, settings.where) if settings.where else source
