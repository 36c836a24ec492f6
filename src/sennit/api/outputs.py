"""The one guard for what commands write: an output never replaces an input, nor a file of a run or a model.

Files are compared as the file system knows them, so links and other spellings make no difference. An output that does
not exist yet replaces nothing, and costs no look at the data.
"""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sennit.api.pretrained import PretrainedModel, checkpoint_files
from sennit.api.reading import as_listed
from sennit.config.plugins import plugin_names
from sennit.config.sets import without_set
from sennit.config.settings import as_list
from sennit.config.tree import Written, leaves
from sennit.data.columns import Record
from sennit.data.fields.base import Field
from sennit.data.fields.protocols import NamesFiles
from sennit.data.io import expanding, storage
from sennit.data.sample import Sample
from sennit.data.sources import listing
from sennit.data.sources.base import SourceSettings
from sennit.data.sources.files import FileSource
from sennit.data.sources.frames import is_frame, records_of
from sennit.data.sources.objects import HeldRows, as_record
from sennit.data.sources.opening import read
from sennit.data.sources.streams import Stream
from sennit.doctor.report import Report, listening
from sennit.errors import BadSample, ConfigError, Place, SennitError
from sennit.experiment.saved import SavedModel, build_field
from sennit.experiment.schema import SPLITS, ExperimentSettings, from_tree, is_share
from sennit.experiment.stored_config import run_tree
from sennit.files import display, is_run_folder
from sennit.training.run_files import CONFIG, MODEL_ABOUT, SUMMARY, model_files, owned_files
from sennit.training.run_folder import RunFolder

_NEVER_WRITTEN = {".yaml": "a config", ".yml": "a config", ".py": "code"}
_NEVER_MEDIA = (".csv", ".tsv", ".json", ".jsonl", ".html")
"""No built-in field reads such files, so writing results again does not cost a pass over the rows."""
_FILE_NAME = re.compile(r"[^\n]{1,4096}\.\w{1,8}")


class Output:
    """A file that a command is about to write. Each method refuses it if it is among some of the command's inputs."""

    def __init__(self, path: str | Path, is_report_of: Path | None = None) -> None:
        self.path, self._real = Path(path), Path(os.path.realpath(path))
        self._status = self.path.stat() if self.path.exists() else None
        if is_report_of and self._real == is_report_of.resolve() / "report.html":
            self._status = None
        if self._status is None:
            return
        if not self.path.is_file():
            raise self._refusal("is a folder or a device, not a file")
        if kind := _NEVER_WRITTEN.get(self._real.suffix.lower()):
            raise self._refusal(f"is {kind}")
        for folder in {*self._real.parents, *self.path.absolute().parents}:
            self._apart_from_stored(folder)

    def apart_from_run(self, run: str | Path) -> None:
        """Protects what the run in this folder, or around this model folder, was trained on, present or not."""
        folder = next((path for path in (Path(run), Path(run).absolute().parent) if is_run_folder(path)), None)
        if self._status is None or folder is None:
            return
        self._apart_from_stored(folder)
        self._apart_from([folder / name for name in RunFolder(folder).summary().get("configs", ())], "the run's config")
        try:
            tree = run_tree(folder, ["trainer.callbacks=[]", "trainer.trackers=[]"], quiet=True)
            plugins = plugin_names(tree.pop("plugins", None))
            settings = from_tree(tree)
        except SennitError:
            return  # A config that cannot be read names no data.
        self._apart_from(plugins, "a plugin")
        self.apart_from_config(settings, {})

    def apart_from_config(self, settings: ExperimentSettings, tree: Mapping[str, Any]) -> None:
        """Protects the config's own files, and all that it names."""
        if self._status is None:
            return
        self._apart_from(config_files(tree), "the config")
        for key, path in named_paths(settings):
            if not without_set(key).startswith(tuple(f"data.{split}" for split in SPLITS)) and self._is_inside(path):
                raise self._refusal(f"is part of {key}")
            self._apart_from([path], f"named by {key}")
        for set_name, part in settings.parts.items():
            fields = {name: build_field(name, field) for name, field in part.data.fields.items()}
            for split in SPLITS:
                stated = getattr(part.data, split)
                for source in () if is_share(stated) else as_list(stated):
                    self._apart_from_source(source, fields, f"sets.{set_name}." * bool(set_name) + f"data.{split}")

    def apart_from_model(self, saved: SavedModel) -> None:
        """Protects a loaded model's files, and what its run was trained on."""
        if self._status is not None and isinstance(saved, PretrainedModel):
            self._apart_from(checkpoint_files(saved.folder), f"a file of the model {display(saved.name)}")
        self.apart_from_run(saved.folder)

    def apart_from_given(self, rows: Any, fields: Mapping[str, Field]) -> None:
        """Protects the rows of a call from Python, in any form that `predict` takes."""
        if self._status is None:
            return
        if (listed := as_listed(rows)) is not None:
            self.apart_from_rows(list(map(as_record, listed)), fields)
        elif is_frame(rows):
            self.apart_from_rows(records_of(rows), fields)
        else:
            with listening(Report(), show=False):
                settings = rows if isinstance(rows, SourceSettings) else read(rows).settings
            self.apart_from_rows(settings, fields)

    def apart_from_rows(self, rows: Any, fields: Mapping[str, Field]) -> None:
        """Protects what `predict` reads: a source or a list of rows, and the files that the fields name."""
        for field in fields.values():
            paths = [value for _, value in field.settings if isinstance(value, str) and Path(value).is_absolute()]
            self._apart_from(paths, f'read by the field "{field.name}"')
        if not isinstance(rows, list):
            self._apart_from_source(rows, fields, "the input")
            return
        for row in rows:
            self._apart_from(media_in(row, str(Path.cwd()), list(fields.values())), "named by the input")

    def _apart_from_source(self, settings: Any, fields: Mapping[str, Field], name: str) -> None:
        """Protects the files of a source and of its joins, and the media that its rows name for `fields`."""
        if self._status is None:
            return
        with listening(Report(), show=False):
            self._apart_from(_files_of(settings), f"a file of {name}")
            has_plugins = any(not type(field).__module__.startswith("sennit.") for field in fields.values())
            if has_plugins or self._real.suffix.lower() not in _NEVER_MEDIA:
                self._apart_from(_media_of(settings, fields), f"named by a row of {name}")

    def _apart_from_stored(self, folder: Path) -> None:
        if is_run_folder(folder):
            self._apart_from([folder / SUMMARY, *owned_files(folder)], f"a file of the run {display(folder)}")
        elif (folder / MODEL_ABOUT).is_file() and (folder / "model.safetensors").is_file():
            self._apart_from(model_files(folder), f"a file of the model {display(folder)}")

    def _apart_from(self, paths: Iterable[str | Path], role: str) -> None:
        if any(map(self._is, paths)):
            raise self._refusal(f"is {role}")

    def _is(self, path: str | Path) -> bool:
        try:
            return self._status is not None and os.path.samestat(os.stat(path), self._status)  # noqa: PTH116
        except (OSError, ValueError):
            return False

    def _is_inside(self, folder: str) -> bool:
        """Tells whether it is in a folder that is read whole. A run's own files are known one by one."""
        return Path(os.path.realpath(folder)) in self._real.parents and not is_run_folder(folder)

    def _refusal(self, reason: str) -> ConfigError:
        message = f"{reason}, and the output would replace it."
        return ConfigError("output-occupied", message, "choose another output.", Place(display(self.path)))


def require_inputs_outside(folder: RunFolder, settings: ExperimentSettings) -> None:
    """Raises if a new run would read anything of the run in `folder`, which it replaces."""
    files = [file.resolve() for file in owned_files(folder.path) if file.name != CONFIG]
    model = folder.model.resolve()
    for key, name in named_paths(settings):
        path = Path(name).resolve()
        is_model = key == "model.init_from" and path == folder.path.resolve()
        if is_model or path in files or (path.is_dir() and path.is_relative_to(model)):
            message = f"holds {key} ({display(name)}), which the new run reads and would replace."
            raise ConfigError("output-occupied", message, "choose another `output`.", Place(display(folder.path)))


def named_paths(settings: ExperimentSettings) -> Iterator[tuple[str, str]]:
    """Yields each existing file or folder that the settings name as an input, with its key."""
    for key, value in leaves(settings.model_dump(mode="json")):
        if key == ("output",) or key[-2:] == ("data", "root") or "where" in key:
            continue
        for text in as_list(value):
            path = re.sub(r"(?<=\.py):\w+$", "", text) if isinstance(text, str) else ""
            if Path(path).is_absolute() and Path(path).name and os.path.lexists(path):
                yield ".".join(map(str, key)), path


def config_files(tree: Mapping[str, Any]) -> list[Path]:
    """Returns the files in which the values of a config were written."""
    names = set()
    for key, value in leaves(tree):
        names |= {part.origin.place.file for part in (*key, value) if isinstance(part, Written)}
    return sorted(Path(name).absolute() for name in names if name and Path(name).is_file())


def _is_local(settings: Any) -> bool:
    return any(Path(path).is_absolute() for path in as_list(settings.path) if path)


def _files_of(settings: Any) -> Iterator[str]:
    for join in settings.join:
        yield from _files_of(join.source)
    if not _is_local(settings):
        return
    for pattern in filter(os.path.isabs, as_list(settings.path)):
        with suppress(SennitError):  # What is missing cannot be replaced.
            yield from expanding.expand(pattern)
    with suppress(SennitError, OSError):
        source = read(settings.changed(join=[], where={}, explode=None, stream=False))
        if isinstance(source, FileSource):
            yield from (*source.files, *source.also_reads())
            return
        for path in as_list(settings.path):
            yield from listing.walk(path).paths


def _media_of(settings: Any, fields: Mapping[str, Field]) -> Iterator[str]:
    """Yields each file that a row may name, whether `where` keeps the row or not."""
    if not _is_local(settings):
        return
    variants = [field.variant(**settings.fields.get(name, {})) for name, field in fields.items()]
    with suppress(SennitError, OSError):
        for record, folder in records_with_folders(read(settings.changed(where={}))):
            yield from media_in(record, folder, variants)


def media_in(record: Record, folder: str, fields: list[Field]) -> Iterator[str]:
    names = set(_file_names(record))
    sample = Sample(0, HeldRows([(record, Place(), folder)]), 0)
    for field in fields:
        if isinstance(field, NamesFiles):
            with suppress(BadSample):
                names.update(field.file_names(sample))
    for name in names:
        plain = name.strip().replace("\\", "/")
        for spelling in {name, unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain)}:
            yield storage.join(folder, spelling)


def records_with_folders(source: Any) -> Iterator[tuple[Record, str]]:
    if isinstance(source, Stream):
        return ((record, folder) for record, _, folder in source.placed() if isinstance(record, Mapping))
    return ((record, source.folder(row)) for row, record in source.readable())


def _file_names(value: Any) -> Iterator[str]:
    """Yields the texts that look like a file's name, at any depth, as in a chat's messages."""
    if isinstance(value, str):
        if _FILE_NAME.fullmatch(value.strip()):
            yield value
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _file_names(item)
