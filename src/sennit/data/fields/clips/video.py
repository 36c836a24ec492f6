"""Frames from a clip."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
from PIL import Image

from sennit.batch import Batch, Input
from sennit.data.fields.base import Item
from sennit.data.fields.clips import clips
from sennit.data.fields.clips.frames import frames_at
from sennit.data.fields.clips.timed import TimedField, WindowSettings
from sennit.data.fields.exporting import EXAMPLE_ROWS, Examples, ExportTarget, ProcessorCall
from sennit.data.fields.image import export, pixels
from sennit.data.fields.protocols import Survey
from sennit.data.fields.unused_settings import further_clips, warn_of_unused
from sennit.data.sample import Sample


class VideoField(TimedField):
    """Reads frames of a clip. [frames, 3, height, width]. A clip with too few frames repeats them."""

    class Settings(WindowSettings, pixels.PixelSettings):
        frames: Annotated[int, pydantic.Field(ge=1)] = 8
        """How many in a sample."""
        sampling: Literal["uniform", "random"] = "uniform"
        """The picture is cut into equal stretches. Each gives its middle frame, or in training a random one."""

    settings: Settings
    modality = "video"

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        if example:
            warn_of_unused(self.name, [*self.settings.unused(), *further_clips(self.settings)])

    def load(self, sample: Sample) -> Item:
        settings, media = self.settings, self.media(sample)
        rng = sample.rng(self.name)
        offsets = rng.random(settings.frames) if sample.training and settings.sampling == "random" else 0.5
        with clips.opened(media) as clip:
            stream = clip.picture()
            span = clip.span(stream)
            start, end = self.window(sample, media, span.promised_end)
            clip.require(span, end)
            start = max(start, span.start) if span.start < end else start
            times = start + (np.arange(settings.frames) + offsets) * (end - start) / settings.frames
            frames = frames_at(clip, stream, span, times.tolist(), settings.max_pixels)
        augment = settings.augment if sample.training else []
        if "crop" not in augment:
            frames = [pixels.fit(frame, settings) for frame in frames]
        if augment:
            frames = list(map(pixels.Augmentation(settings, rng), frames))
        return {"pixel_values_videos": np.stack(list(map(pixels.channels_first, frames)))}

    def finish(self, batch: Batch) -> None:
        key = self.key("pixel_values_videos")
        batch[key] = pixels.normalise(batch[key], self.settings)

    def version(self, sample: Sample) -> str | None:
        return None if sample.training and self.settings.sampling == "random" else super().version(sample)

    def input(self, example: Item) -> Input:
        count, _, height, width = example["pixel_values_videos"].shape
        keys = (self.key("pixel_values_videos"),)
        return Input("video", keys, self.settings.prefix, count=count, image_size=(height, width))

    def describe(self, sample: Sample, item: Item) -> dict[str, object]:
        return {"files": [str(self.media(sample))], "shape": list(item["pixel_values_videos"].shape)}

    def pictures(self, sample: Sample, item: Item) -> list[np.ndarray]:
        return pixels.as_pictures(item["pixel_values_videos"], self.settings)

    def write_processor(self, target: ExportTarget) -> list[str]:
        processor_class = export.FOR_CLIPS if target.takes_clips else export.FOR_IMAGES
        limits = export.write_pixel_settings(self.settings, processor_class, target.folder)
        frames = f"the caller must take the middle frames of {self.settings.frames} equal stretches of a clip"
        return [*limits, frames if target.takes_clips else f"{frames}, and average their features"]

    def processor_call(self, sample: Sample) -> ProcessorCall:
        frames = self.variant(size=None).load(sample)["pixel_values_videos"]
        return partial(export.process_pictures, [Image.fromarray(frame) for frame in frames.transpose(0, 2, 3, 1)])

    def examples(self, folder: Path) -> Examples:
        paths = [folder / f"{self.name}{number}.gif" for number in range(EXAMPLE_ROWS)]
        for number, path in enumerate(paths):
            first, *others = (export.example_picture(number, seed) for seed in range(8))
            first.save(path, save_all=True, append_images=others, duration=100)
        return Examples(
            [{self.name: str(path)} for path in paths], self.variant(column=self.name, start=None, end=None)
        )
