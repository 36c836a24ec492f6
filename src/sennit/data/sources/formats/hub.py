"""Hugging Face `datasets`: a hub id, a folder that `save_to_disk` wrote, or an object."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from sennit.config.settings import NameOrFolder
from sennit.data.columns import Record
from sennit.data.sources.base import Notation, Source, SourceSettings
from sennit.errors import Finding, Place, SennitError, first_line, listing, require


class DatasetsSource(Source):
    class Settings(SourceSettings):
        path: NameOrFolder = ""
        subset: str | None = None
        """The data set's configuration name."""
        split: str = "train"
        """Which of its splits."""

    settings: Settings
    threadsafe = True

    def __init__(self, settings: Settings | None = None, dataset: Any = None) -> None:
        super().__init__(settings)
        datasets = require("datasets", "datasets")
        is_from_hub = dataset is None and not is_saved(self.settings.path)
        dataset = self._load(datasets) if dataset is None else dataset
        if not is_from_hub:
            self.findings = list(self._unused_settings(has_splits=isinstance(dataset, dict)))
        if isinstance(dataset, dict):
            if self.settings.split not in dataset:
                fix = f"set the source's `split` to one of {listing(dataset)}."
                raise SennitError("split-missing", f'has no split "{self.settings.split}".', fix, Place(self.name))
            dataset = dataset[self.settings.split]
        for name, feature in (dataset.features or {}).items():
            if getattr(feature, "decode", False):  # The fields decode, by the same rules as for files.
                dataset = dataset.cast_column(name, type(feature)(decode=False))
        self.dataset = dataset
        if isinstance(dataset, datasets.Dataset):
            self.threadsafe = dataset.format["type"] != "custom"
            # The library makes a new one whenever it cannot hash a step, so it is never stale.
            self.fingerprint = dataset._fingerprint if self.threadsafe else None

    def _unused_settings(self, has_splits: bool) -> Iterator[Finding]:
        causes = {"subset": "only a data set on the hub has subsets"} if self.settings.subset else {}
        if self.settings.split != "train" and not has_splits:
            causes["split"] = "this is a single split already, and all its rows are read"
        for key, cause in causes.items():
            yield Finding("setting-unused", "warning", f"`{key}` has no effect: {cause}.", "remove it.", self.name)

    def _load(self, datasets: ModuleType) -> Any:
        path = self.settings.path
        try:
            if is_saved(path):
                return datasets.load_from_disk(path)
            return datasets.load_dataset(path, self.settings.subset, streaming=self.settings.stream)
        except Exception as error:  # The hub, the network and each builder fail in their own ways.
            fix = "check the name and `subset`, your connection, and that you have access."
            raise SennitError("source-missing", f"cannot be loaded: {first_line(error)}.", fix, Place(path)) from error

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Record:
        return self.dataset[int(row)]

    @property
    def name(self) -> str:
        return self.settings.path or "Dataset"

    @cached_property
    def notation(self) -> Notation:
        features = self.dataset.features
        return Notation(self.settings.decimal, class_names(features.to_dict() if features else {}))

    def columns(self) -> list[str]:
        return list(self.dataset.column_names) if self.threadsafe else super().columns()


def class_names(features: Mapping[str, Any]) -> dict[str, list[str]]:
    """Returns the names of each ClassLabel column, or list of them, from features as `datasets` serialises them."""
    found = {}
    for column, feature in features.items():
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(inner, Mapping) and inner.get("_type") == "ClassLabel" and inner.get("names"):
            found[column] = [str(name) for name in inner["names"]]
    return found


def is_saved(path: str) -> bool:
    return any((Path(path) / name).is_file() for name in ("state.json", "dataset_dict.json"))
