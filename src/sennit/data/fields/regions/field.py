"""A detector's features for the regions of an image, with their boxes."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from PIL import Image, ImageDraw

from sennit.batch import Input
from sennit.config.settings import LocalPath
from sennit.data.columns import as_text
from sennit.data.fields import defaults
from sennit.data.fields.base import Item
from sennit.data.fields.exporting import OnnxSteps, ready_arrays
from sennit.data.fields.image.decode import decode
from sennit.data.fields.image.pixels import resize
from sennit.data.fields.media import MediaField, MediaSettings
from sennit.data.fields.protocols import Survey
from sennit.data.fields.regions.profile import FeatureProfile
from sennit.data.fields.regions.region_files import RegionFile, Regions, from_npy, open_regions
from sennit.data.fields.tabular.array import require_finite
from sennit.data.io.media import Media
from sennit.data.sample import Sample
from sennit.errors import BadSample, SennitError, listing, quote, warn

_SURVEYED = 25
_PICTURE = 224
_IMAGES = (".jpg", ".jpeg", ".png", ".webp")


class RegionsField(MediaField):
    """Reads a detector's features and boxes.

    Boxes are x1, y1, x2, y2 as shares of the image, and zero where the file has none.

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
        padding: Literal["masked", "attended"] = "masked"
        """`attended` fills each image up to `max_regions` with zeros that count as regions, as MMF's MMBT does."""
        use_num_boxes: bool = True
        """Whether a file's `num_boxes` says how many of its rows are regions. MMF takes all rows."""
        classes: Annotated[bool | int, pydantic.Field(union_mode="left_to_right")] = False
        """`true`, or their number: also read the detector's class probabilities, for `pretrain` to predict."""
        detector: dict[str, Any] | None = None
        """How `sennit extract` made the features, so that a trained model can take raw images."""
        profile: FeatureProfile | None = None
        """What the training split's features look like. A trained model warns of features that differ."""

    settings: Settings
    modality = "regions"
    detect: Callable[[np.ndarray], Regions] | None = None
    """If set, rows name images, and this finds their regions."""
    _awaits_comparison = False
    """Whether this is a trained model's field, which has not yet seen the features that it is given."""

    @cached_property
    def _file(self) -> RegionFile | None:
        return open_regions(self.settings.file, self.settings.ids) if self.settings.file else None

    def variant(self, **changes: object) -> "RegionsField":
        other = super().variant(**changes)
        if {"file", "ids"} & set(changes):
            other.__dict__.pop("_file", None)
        return other

    @property
    def class_count(self) -> int | None:
        """The number of the detector's classes, if they are read."""
        return int(self.settings.classes) or None

    def _read(self, value: Any, sample: Sample) -> Regions:
        if self._file:
            regions = self._file.find(value)
        elif self.detect and not str(value).lower().endswith(".npy"):
            regions = self.detect(decode(value, sample.folder))
        else:
            regions = self._from_own_file(value, sample)
        features = regions.features
        features = features[0] if features.ndim == 3 and len(features) == 1 else features
        count = regions.num_boxes if self.settings.use_num_boxes else None
        kept = slice(self.settings.max_regions if count is None else min(count, self.settings.max_regions))
        boxes, classes = (None if array is None else array[kept] for array in (regions.boxes, regions.classes))
        size = regions.size
        if size is None and regions.boxes is not None and regions.boxes.shape[1:] == (4,):
            size = tuple(regions.boxes[:count, 2:].max(0, initial=1))  # The boxes' own extent is the best guess.
        return Regions(features[kept] if features.ndim else features, boxes, size, classes)

    def _from_own_file(self, value: Any, sample: Sample) -> Regions:
        try:
            return from_npy(Media.of(value, sample.folder))
        except BadSample:
            if not (isinstance(value, str) and value.lower().endswith(_IMAGES)):
                raise
        message = f"{quote(value)} is an image, and the model takes region features, of which it has no file."
        raise BadSample("features-needed", message, f"name them, as in data.fields.{self.name}.file=PATH.")

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        detector = self._file and self._file.detector
        self._awaits_comparison = example is None
        if example is None and detector and detector["name"] != (self.settings.detector or {}).get("name"):
            self._warn_of_other_features(f"they are from {detector['name']}, by `sennit extract`")
        if detector and not self.settings.detector:
            self.settings = self.settings.changed(detector=detector)
        if example:
            self._learn(list(self._first_regions(example)), example)

    def _first_regions(self, example: Sample) -> Iterable[Regions]:
        for row in range(min(len(example.source), _SURVEYED)):
            with suppress(BadSample, IndexError):
                sample = Sample(row, example.source, row)
                if (regions := self._read(self.values(sample)[0], sample)).features.ndim:
                    yield regions

    def _learn(self, found: list[Regions], example: Sample) -> None:
        widths = Counter(regions.features.shape[-1] for regions in found)
        width = self.settings.width or max(widths, key=widths.__getitem__, default=None)
        images = [regions.features for regions in found if regions.features.shape[1:] == (width,)]
        images = [image.astype(np.float32) for image in images if image.size and np.isfinite(image).all()]
        profile = self.settings.profile or (FeatureProfile.of(images) if images else None)
        self.settings = self.settings.changed(width=width, profile=profile)
        if self.settings.classes is True and found:
            counts = [regions.classes.shape[-1] for regions in found if regions.classes is not None]
            if not counts:
                message = f'the features of "{self.name}" hold no class probabilities (`cls_prob`).'
                fix = f"remove data.fields.{self.name}.classes, to predict the features themselves."
                raise SennitError("features-width", message, fix, example.place)
            self.settings = self.settings.changed(classes=counts[0])

    def _warn_of_other_features(self, difference: str) -> None:
        self._awaits_comparison = False
        message = f'the features of "{self.name}" are not like those that the model was trained on: {difference}.'
        warn("features-differ", message, "give it features from the same detector. With others its answers are wrong.")

    def load(self, sample: Sample) -> Item:
        parts = [self._item(self._read(value, sample), value) for value in self.values(sample)]
        item = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        if len(parts) > 1:
            item["region_image"] = np.repeat(np.arange(len(parts)), [len(part["region_mask"]) for part in parts])
        return item

    def _item(self, regions: Regions, value: Any) -> Item:
        what = f"the features of {listing([value])}"
        features = self._features(regions, what)
        item = {"region_features": features, "region_boxes": _boxes(regions, what)}
        if self.class_count:
            if regions.classes is None or regions.classes.shape != (len(features), self.class_count):
                message = f"{what} lack {self.class_count} class probabilities for each region."
                raise BadSample("features-width", message, "extract all features with the same detector.")
            require_finite(regions.classes, f"a class probability of {what}")
            item["region_classes"] = regions.classes.astype(np.float32)
        count = self.settings.max_regions if self.settings.padding == "attended" else len(features)
        if count > len(features):
            item = {key: np.pad(array, ((0, count - len(array)), (0, 0))) for key, array in item.items()}
        return item | {"region_mask": np.ones(count, np.int64)}

    def _features(self, regions: Regions, what: str) -> np.ndarray:
        features, width = regions.features, self.settings.width
        if features.size and (features.ndim != 2 or features.shape[1] != (width or features.shape[1])):
            message = f"{what} have the shape {list(features.shape)}, not [regions, {width}]."
            raise BadSample("features-width", message, "extract all features with the same detector.")
        features = features.astype(np.float32)
        require_finite(features, f"the array of {what}")
        if self._awaits_comparison and self.settings.profile and not (self.detect and not self._file):
            self._awaits_comparison = False
            if difference := self.settings.profile.difference(features):
                self._warn_of_other_features(difference)
        return features

    def identity(self, sample: Sample) -> str:
        return "|".join(map(as_text, self.values(sample)))

    def input(self, example: Item) -> Input:
        count = int(example["region_image"].max()) + 1 if "region_image" in example else 1
        width = example["region_features"].shape[-1]
        keys = tuple(self.key(key) for key in example if key != "region_classes")
        return Input("regions", keys, self.settings.prefix, width, count)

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

    def for_prediction(self) -> "RegionsField":
        return self.variant(classes=False) if self.settings.classes else self

    def settings_without_onnx(self) -> list[str]:
        return []

    def onnx_steps(self) -> OnnxSteps:
        return OnnxSteps({"type": "arrays"}, length_varies=True)

    def onnx_row(self, sample: Sample) -> dict[str, object]:
        return ready_arrays(self, sample)

    def save(self, folder: Path) -> dict[str, Any]:
        # With its detector, a model needs no feature file: it works on any image, wherever it is moved.
        return defaults.saved_settings(self) | ({"file": None, "ids": None} if self.settings.detector else {})


def _boxes(regions: Regions, what: str) -> np.ndarray:
    count = len(regions.features)
    if regions.boxes is None:
        return np.zeros((count, 4), np.float32)
    if regions.boxes.shape != (count, 4):
        message = f"{what} have {count} regions, and boxes of the shape {list(regions.boxes.shape)}."
        raise BadSample("features-width", message, "extract them again.")
    require_finite(regions.boxes, f"a box of {what}")
    return (regions.boxes / np.tile(regions.size or 1, 2)).astype(np.float32)
