"""A detector's features for the regions of an image, with their boxes."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
from PIL import Image, ImageDraw

from sennit.batch import Input
from sennit.config.settings import LocalPath
from sennit.data.columns import as_text
from sennit.data.fields import defaults
from sennit.data.fields.base import Item
from sennit.data.fields.image.decode import decode
from sennit.data.fields.image.pixels import resize
from sennit.data.fields.media import MediaField, MediaSettings
from sennit.data.fields.protocols import Survey
from sennit.data.fields.regions.region_files import RegionFile, Regions, from_npy, open_regions
from sennit.data.fields.tabular.array import require_finite
from sennit.data.io.media import Media
from sennit.data.sample import Sample
from sennit.errors import BadSample, listing

_SURVEYED = 25
_PICTURE = 224


class RegionsField(MediaField):
    """Boxes are x1, y1, x2, y2 as shares of the image, and zero where the file has none.

    With several columns, `region_image` says which image each region is from.
    """

    class Settings(MediaSettings):
        file: LocalPath | None = None
        """An HDF5, LMDB or TSV file, or a folder of .npy files. Without it, each row names its own .npy file."""
        ids: LocalPath | None = None
        """The pickle that maps ids to rows of an HDF5 file. `<name>_imgid2idx.pkl` unless stated."""
        max_regions: Annotated[int, pydantic.Field(ge=1)] = 100
        """The first so many of an image are kept."""
        width: int | None = None
        """The length of a feature. That of the first rows unless stated."""
        detector: dict[str, Any] | None = None
        """How `sennit extract` made the features, so that a trained model can take raw images."""

    settings: Settings
    modality = "regions"
    detect: Callable[[np.ndarray], Regions] | None = None
    """If set, rows name images, and this finds their regions."""

    @cached_property
    def _file(self) -> RegionFile | None:
        return open_regions(self.settings.file, self.settings.ids) if self.settings.file else None

    def variant(self, **changes: object) -> "RegionsField":
        other = super().variant(**changes)
        if {"file", "ids"} & set(changes):
            other.__dict__.pop("_file", None)
        return other

    def _read(self, value: Any, sample: Sample) -> Regions:
        if self._file:
            return self._file.find(value)
        if self.detect and not str(value).lower().endswith(".npy"):
            return self.detect(decode(value, sample.folder))
        return from_npy(Media.of(value, sample.folder))

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        if self._file and self._file.detector and not self.settings.detector:
            self.settings = self.settings.changed(detector=self._file.detector)
        if self.settings.width is None and example:
            widths = Counter(self._widths(example))
            self.settings = self.settings.changed(width=max(widths, key=widths.__getitem__, default=None))

    def _widths(self, example: Sample) -> Iterable[int]:
        for row in range(min(len(example.source), _SURVEYED)):
            with suppress(BadSample, IndexError):
                sample = Sample(row, example.source, row)
                yield self._read(self.values(sample)[0], sample).features.shape[-1]

    def load(self, sample: Sample) -> Item:
        parts = [self._checked(self._read(value, sample), value) for value in self.values(sample)]
        features, boxes = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        item = {"region_features": features, "region_boxes": boxes, "region_mask": np.ones(len(boxes), np.int64)}
        if len(parts) > 1:
            item["region_image"] = np.repeat(np.arange(len(parts)), [len(part[0]) for part in parts])
        return item

    def _checked(self, regions: Regions, value: Any) -> tuple[np.ndarray, np.ndarray]:
        what, features, most = f"the features of {listing([value])}", regions.features, self.settings.max_regions
        features = features[0] if features.ndim == 3 and len(features) == 1 else features
        if features.size and (features.ndim != 2 or features.shape[1] != (self.settings.width or features.shape[1])):
            message = f"{what} have the shape {list(features.shape)}, not [regions, {self.settings.width}]."
            raise BadSample("features-width", message, "extract all features with the same detector.")
        features = features[:most].astype(np.float32)
        require_finite(features, f"the array of {what}")
        if regions.boxes is None:
            return features, np.zeros((len(features), 4), np.float32)
        if regions.boxes[:most].shape != (len(features), 4):
            message = f"{what} have {len(features)} regions, and boxes of the shape {list(regions.boxes.shape)}."
            raise BadSample("features-width", message, "extract them again.")
        require_finite(regions.boxes[:most], f"a box of {what}")
        # Where a file does not hold the image's size, the boxes' own extent is the best guess.
        size = np.array(regions.size or regions.boxes[:, 2:].max(0).clip(1))
        return features, (regions.boxes[:most] / np.tile(size, 2)).astype(np.float32)

    def identity(self, sample: Sample) -> str:
        return "|".join(map(as_text, self.values(sample)))

    def input(self, example: Item) -> Input:
        count = int(example["region_image"].max()) + 1 if "region_image" in example else 1
        width = example["region_features"].shape[-1]
        return Input("regions", tuple(map(self.key, example)), self.settings.prefix, width, count)

    def describe(self, sample: Sample, item: Item) -> dict[str, object]:
        boxes = item["region_boxes"].astype(float).round(3).tolist()
        return {"key": self.identity(sample), "shape": list(item["region_features"].shape), "boxes": boxes}

    def pictures(self, sample: Sample, item: Item) -> list[np.ndarray]:
        try:
            canvas = resize(decode(self.values(sample)[0], sample.folder, _PICTURE), (_PICTURE, _PICTURE))
        except BadSample:
            canvas = np.full((_PICTURE, _PICTURE, 3), 235, np.uint8)
        picture = Image.fromarray(canvas)
        for box in item["region_boxes"].reshape(-1, 2, 2) * (_PICTURE - 1):
            ImageDraw.Draw(picture).rectangle([*box.min(0).tolist(), *box.max(0).tolist()], outline=(230, 60, 30))
        return [np.array(picture)]

    def save(self, folder: Path) -> dict[str, Any]:
        # With its detector, a model needs no feature file: it works on any image, wherever it is moved.
        return defaults.saved_settings(self) | ({"file": None, "ids": None} if self.settings.detector else {})
