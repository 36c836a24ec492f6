"""Images, alone or in pairs."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import PIL.Image
import pydantic
import torch

from sennit.batch import Batch, Input
from sennit.config.plugins import Function, load_function
from sennit.config.settings import NameOrFolder, as_list, invalid, invalid_at
from sennit.data.cache.store import Store
from sennit.data.fields import defaults
from sennit.data.fields.base import Item, as_array
from sennit.data.fields.exporting import EXAMPLE_ROWS, Examples, ExportTarget, OnnxSteps, ProcessorCall
from sennit.data.fields.image import absent, export, pixels
from sennit.data.fields.image.decode import MARGIN, decode
from sennit.data.fields.image.depth import Range
from sennit.data.fields.media import MediaField, MediaSettings
from sennit.data.fields.protocols import Survey, Tally
from sennit.data.fields.tabular.base import row_group
from sennit.data.fields.unused_settings import warn_of_unused
from sennit.data.io.media import Media
from sennit.data.sample import Sample
from sennit.errors import BadSample, Finding, SennitError, announce, first_line, plural
from sennit.hashing import code_digest, digest

_SHAPES_LOOKED_AT = 32


class ImageField(MediaField):
    """Reads a picture, or several."""

    class Settings(MediaSettings, pixels.PixelSettings):
        presize: pixels.Side | None = None
        """Shrink to this short side before anything else, which makes random crops and their cache cheaper."""
        resize: pixels.Side | tuple[pixels.Side, pixels.Side] | None = None
        """A short side or [height, width]. Does torchvision's Resize to it, and then its CenterCrop to `size`."""
        cache: bool = False
        """Keep decoded pixels on disk. It changes none of them."""
        transform: Function | None = None
        """Your function of a PIL image, as `file.py:name`. A tensor that it returns is used as it is."""
        processor: NameOrFolder | Any = None
        """A transformers image processor or its name, to do all the work in place of these settings."""
        value_range: Range | None = None
        """The values of black and white in images of more than 8 bits, such as [0, 4095]. Others are clipped."""
        allow_empty: bool = False
        """Take rows whose cell is blank or whose file does not exist, with a plain grey picture in its place."""

        @pydantic.field_validator("value_range")
        @classmethod
        def _rises(cls, value_range: Range | None) -> Range | None:
            if value_range and value_range[0] >= value_range[1]:
                raise invalid("does not rise.", "write the value of black first, as in [0, 4095].")
            return value_range

        @pydantic.model_validator(mode="after")
        def _resize_covers_size(self) -> Self:
            if self.resize and (self.presize or self.processor or self.fit != "crop"):
                raise invalid_at(("resize",), "excludes `presize`, `processor` and `fit`.", "remove one of them.")
            if self.resize and self.shape and (np.array(self.resize) < self.shape).any():
                raise invalid_at(("resize",), "is smaller than `size`, which is cut from it.", "raise it.")
            return self

    settings: Settings
    modality = "image"
    _count: int | None = None
    _reported: frozenset[str] = frozenset()
    _awaits_review = False
    """Whether the first batch has yet to show which settings a transform or a processor overrules."""

    @property
    def threadsafe(self) -> bool:  # type: ignore[override]
        return self.settings.transform is None

    def variant(self, **changes: object) -> "ImageField":
        other = super().variant(**changes)
        for derived in ("_stores", "_processor", "_transform"):
            other.__dict__.pop(derived, None)
        return other

    def values(self, sample: Sample) -> list[Any]:
        if not self.settings.allow_empty:
            return super().values(sample)
        return absent.with_stand_ins(sample, self.settings.path, super().values)

    def files(self, sample: Sample) -> list[str]:
        return [key for key in super().files(sample) if key != absent.KEY]

    def group(self, sample: Sample) -> str:
        """Rows without a picture have nothing in common."""
        has_none = self.settings.allow_empty and not self.files(sample)
        return row_group(sample) if has_none else defaults.group(self, sample)

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        with suppress(BadSample):
            self._count = len(self.values(example)) if example else None
        if example:
            warn_of_unused(self.name, self.settings.unused())
            self._awaits_review = True

    def expect(self, count: int) -> None:
        """Refuses rows with another number of images, for a saved field, which has seen no first row."""
        self._count = count

    def decode(self, value: Any, folder: str, needed: int | None = None) -> np.ndarray:
        """Decodes one of a row's images, under this field's limit and range of values."""
        return decode(value, folder, needed, self.settings.max_pixels, self.settings.value_range, self._report_once)

    def _report_once(self, finding: Finding) -> None:
        if finding.code not in self._reported:
            self._reported |= {finding.code}
            announce(finding)

    def load(self, sample: Sample) -> Item:
        (item,) = self._load([sample])
        if isinstance(item, BadSample):
            raise item
        return item

    def load_many(self, samples: Sequence[Sample]) -> list[Item | BadSample]:
        return self._load(samples) if type(self).load is ImageField.load else super().load_many(samples)

    def _load(self, samples: Sequence[Sample]) -> list[Item | BadSample]:
        # What comes before the first random choice is what can be cached.
        settings = self.settings
        fitted = not (settings.transform or settings.processor or (samples[0].training and "crop" in settings.augment))
        store = self._stores[fitted] if settings.cache else None
        named = [self._named(sample, store is not None) for sample in samples]
        keys = [key for images in named if isinstance(images, list) for _, key in images if key]
        known, new = store.get(keys) if store else {}, {}
        items: list[Item | BadSample] = []
        for sample, images in zip(samples, named, strict=True):
            if isinstance(images, BadSample):
                items.append(images)
                continue
            try:
                bases = []
                for value, key in images:
                    base = known.get(key)
                    if base is None:
                        base = self._base(value, sample.folder, fitted)
                        if key:
                            known[key] = new[key] = base
                    bases.append(base)
                items.append(self._item(sample, bases, fitted))
            except BadSample as bad:
                items.append(bad)
        if store:
            store.put(new)
        return items

    def _named(self, sample: Sample, with_keys: bool) -> list[tuple[Any, str]] | BadSample:
        try:
            values = self.values(sample)
            if self._count and len(values) != self._count:
                message = f"the row has {plural(len(values), 'image')}, and each row must have {self._count}."
                raise BadSample("image-count", message, "give each row equally many, or `explode` the column.")
            return [(v, Media.of(v, sample.folder).version() if with_keys and _is_file(v) else "") for v in values]
        except BadSample as bad:
            return bad

    def _base(self, value: Any, folder: str, fitted: bool) -> np.ndarray:
        settings = self.settings
        is_whole = settings.transform or settings.processor or settings.resize
        needed = None if is_whole or not settings.shape else max(settings.shape)
        if needed and not fitted:
            needed = round(needed / settings.crop_area**0.5)
        image = self.decode(value, folder, settings.presize or needed)
        image = pixels.shrink(image, settings.presize) if settings.presize else image
        if settings.resize:
            image = pixels.resize_and_crop(image, settings.resize, settings.shape)
        return pixels.channels_first(pixels.fit(image, settings)) if fitted else image

    def _item(self, sample: Sample, bases: list[np.ndarray], fitted: bool) -> Item:
        rng = sample.rng(self.name) if sample.training and self.settings.augment else None
        if fitted and rng is None:
            parts = [{"pixel_values": base} for base in bases]
        else:
            parts = [self._changed(base.transpose(1, 2, 0) if fitted else base, fitted, rng) for base in bases]
        if self.settings.shape is None and not self.settings.processor:
            parts = [part | {"pixel_mask": np.ones(part["pixel_values"].shape[-2:], np.int64)} for part in parts]
        return parts[0] if len(parts) == 1 else {k: v.numpy() for k, v in self.collate(parts).items()}

    def _changed(self, image: np.ndarray, fitted: bool, rng: np.random.Generator | None) -> Item:
        settings = self.settings
        if settings.transform:
            changed = self._transform(PIL.Image.fromarray(image))
            if isinstance(changed, torch.Tensor) and changed.is_floating_point():
                return {"pixel_values": as_array(changed)}
            if not isinstance(changed, PIL.Image.Image | np.ndarray | torch.Tensor):
                message = f'the transform of "{self.name}" returned {type(changed).__name__}.'
                raise SennitError("load-failed", message, "return a PIL image, an array or a tensor.")
            image = decode(changed, "")
        if settings.processor:
            settings = settings.model_copy(update={"size": None})
        if not fitted and not (rng and "crop" in settings.augment):
            image = pixels.fit(image, settings)
        image = pixels.Augmentation(settings, rng)(image) if rng else image
        if not settings.processor:
            return {"pixel_values": pixels.channels_first(image)}
        processed = self._processor(images=PIL.Image.fromarray(image), return_tensors="pt")
        return {key: as_array(value[0]) for key, value in processed.items()}

    @cached_property
    def _stores(self) -> dict[bool, Store]:
        keys = {"size", "fit", "mean", "presize", "resize", "crop_area", "max_pixels", "value_range"}
        kept = self.settings.model_dump(include=keys)
        about = code_digest(ImageField), kept, bool(self.settings.transform or self.settings.processor)
        return {fitted: Store("pixels", digest(about, fitted)) for fitted in (False, True)}

    @cached_property
    def _transform(self) -> Any:
        assert self.settings.transform
        return load_function(self.settings.transform)

    @cached_property
    def _processor(self) -> Any:
        name = self.settings.processor
        if not isinstance(name, str):
            return getattr(name, "image_processor", name)
        from transformers import AutoImageProcessor

        try:
            return AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            message = f'the image processor "{name}" cannot be loaded: {first_line(error)}.'
            raise SennitError("model-missing", message, "give a hub name or a folder that has one.") from error

    def finish(self, batch: Batch) -> None:
        key, mask = self.key("pixel_values"), self.key("pixel_mask")
        if self._awaits_review:
            self._awaits_review = False
            warn_of_unused(self.name, self._overruled(batch[key]))
        batch[key] = pixels.normalise(batch[key], self.settings)
        if mask in batch:
            batch[key] *= batch[mask].unsqueeze(-3)

    def _overruled(self, pictures: torch.Tensor) -> Iterator[tuple[str, str]]:
        """A pretrained model fills in `size`, `mean` and `std`, so these count only where the result differs."""
        settings, defaults = self.settings, pixels.PixelSettings()
        if settings.processor:
            reason = "`processor` does that work"
            for key in ("mean", "std"):
                stated, applied = getattr(settings, key), getattr(self._processor, f"image_{key}", None)
                if stated != getattr(defaults, key) and applied is not None and not np.allclose(stated, applied):
                    yield key, reason
        elif settings.transform and pictures.is_floating_point():
            reason = "`transform` returns a tensor of floats, which is used as it is"
            if settings.augment:
                yield "augment", reason
        else:
            return
        if settings.shape not in (None, defaults.shape, tuple(pictures.shape[-2:])):
            yield "size", reason
        if settings.fit == "pad" and settings.shape:
            yield "fit", reason

    def identity(self, sample: Sample) -> str | None:
        values = self.values(sample)
        if self.settings.allow_empty and not self.files(sample):
            return None
        return "|".join(Media.of(v, sample.folder).name() for v in values) if all(map(_is_file, values)) else None

    def version(self, sample: Sample) -> str | None:
        settings, values = self.settings, self.values(sample)
        is_unknown_code = settings.transform or not isinstance(settings.processor, str | None)
        if is_unknown_code or (sample.training and settings.augment) or not all(map(_is_file, values)):
            return None
        return "|".join(Media.of(value, sample.folder).version() for value in values)

    def content(self, sample: Sample) -> str:
        return "|".join(Media.of(value, sample.folder).content() for value in self.values(sample))

    def input(self, example: Item) -> Input:
        *count, _, height, width = example["pixel_values"].shape
        keys = tuple(map(self.key, example))
        return Input("image", keys, self.settings.prefix, count=count[0] if count else 1, image_size=(height, width))

    def describe(self, sample: Sample, item: Item) -> dict[str, object]:
        files = [str(Media.of(value, sample.folder)) for value in self.values(sample) if _is_file(value)]
        return {"files": files, "shape": list(item["pixel_values"].shape)}

    def pictures(self, sample: Sample, item: Item) -> list[np.ndarray]:
        return pixels.as_pictures(item["pixel_values"], self.settings)

    def thumbnail(self, sample: Sample, side: int) -> np.ndarray | None:
        values = self.values(sample)
        return self.decode(values[0], sample.folder, side) if len(values) == 1 else None

    def tally(self, sample: Sample, item: Item, tallies: Mapping[str, Tally]) -> None:
        settings, cropped = self.settings, tallies["cropped"]
        if settings.allow_empty:
            tallies["absent"].add(float(not self.files(sample)), sample)
        is_cropped = settings.fit == "crop" and not (settings.transform or settings.processor or settings.resize)
        if is_cropped and settings.shape and cropped.rows < _SHAPES_LOOKED_AT:
            with suppress(BadSample):
                height, width = self.decode(self.values(sample)[0], sample.folder, needed=1).shape[:2]
                ratio = width / height * settings.shape[0] / settings.shape[1]
                cropped.add(1 - min(ratio, 1 / ratio), sample)

    def review_tallies(self, tallies: Mapping[str, Tally], split: str) -> Iterator[Finding]:
        yield from absent.review(tallies["absent"], self.name, split)
        cropped = tallies["cropped"]
        if cropped.mean > 0.5:
            message = f'the centre crop of "{self.name}" discards {cropped.mean:.0%} of an image on average.'
            fix = f"set data.fields.{self.name}.fit to pad or stretch, or its size to [height, width]."
            yield Finding("crop-discards", "warning", message, fix, *cropped.first)

    def save(self, folder: Path) -> dict[str, Any]:
        if self.settings.processor:
            self._processor.save_pretrained(folder)
        saved = self.settings.model_dump(mode="json", exclude={"processor"})
        return saved | {"processor": folder if self.settings.processor else None, "cache": False}

    def write_processor(self, target: ExportTarget) -> list[str]:
        settings, limits = self.settings, []
        if settings.transform:
            limits.append(f"transformers cannot run the `transform` {Path(settings.transform).name}")
        is_resized_later = settings.shape and not settings.processor and (settings.presize or 0) >= max(settings.shape)
        if settings.presize and not is_resized_later:
            limits.append(f"transformers cannot first shrink an image to the `presize` of {settings.presize}")
        if settings.resize:
            limits.append(f"transformers is not told to first resize an image to {settings.resize}")
        if settings.processor:
            self.save(target.folder)
            return limits
        return limits + export.write_pixel_settings(settings, export.FOR_IMAGES, target.folder)

    def processor_call(self, sample: Sample) -> ProcessorCall:
        value = self.values(sample)[0]
        if isinstance(value, np.ndarray | torch.Tensor):
            plain = self.variant(size=None, presize=None, resize=None, transform=None, processor=None)
            value = PIL.Image.fromarray(plain.load(sample)["pixel_values"].transpose(1, 2, 0))
        picture = value if isinstance(value, PIL.Image.Image) else Media.of(value, sample.folder).read()
        return partial(export.process_pictures, [picture])

    def settings_without_onnx(self) -> list[str]:
        settings = self.settings
        return [key for key in ("transform", "processor") if getattr(settings, key)] or ["size: null"] * (
            settings.shape is None
        )

    def onnx_steps(self) -> OnnxSteps:
        settings = self.settings
        steps = settings.model_dump(mode="json", include={"fit", "mean", "std", "presize", "resize", "allow_empty"})
        paths = as_list(settings.path) or [f"{{{column}}}" for column in self.columns()]
        needed = settings.presize or (None if settings.resize else max(settings.shape or ()))
        draft = [MARGIN * needed] * 2 if needed else None
        return OnnxSteps({"type": "image", "paths": paths, "draft": draft, "size": settings.shape, **steps})

    def onnx_row(self, sample: Sample) -> dict[str, object]:
        def as_file(value: Any) -> io.BytesIO:
            if _is_file(value):
                return io.BytesIO(Media.of(value, sample.folder).read())
            PIL.Image.fromarray(self.decode(value, sample.folder)).save(file := io.BytesIO(), "PNG")
            return file

        return {self.name: list(map(as_file, self.values(sample)))}

    def examples(self, folder: Path) -> Examples:
        pictures = map(export.example_picture, range(EXAMPLE_ROWS))
        return Examples([{self.name: picture} for picture in pictures], self.variant(column=self.name))


def _is_file(value: Any) -> bool:
    return not isinstance(value, PIL.Image.Image | np.ndarray | torch.Tensor)
