"""Sound, as a log-mel spectrogram."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
import pydantic

from sennit.data.fields import defaults
from sennit.data.fields.base import Field, Item
from sennit.data.fields.clips import clips, sound
from sennit.data.fields.clips.timed import TimedField, WindowSettings
from sennit.data.fields.protocols import Survey
from sennit.data.fields.unused_settings import further_clips, warn_of_unused
from sennit.data.io.media import Media
from sennit.data.sample import Sample
from sennit.errors import BadSample, warn

_WINDOW_SECONDS, _HOP_SECONDS = 0.025, 0.01
_PADDING = 0.1
"""Seconds by which encoders pad sound, and so by which packets may differ from an exact length in the header."""
_FLOOR = 1e-6
_USUAL_MEAN, _USUAL_SPREAD = -5.0, 4.5


class AudioField(TimedField):
    """Reads sound, as a spectrogram.

    [time, mels] at 100 rows a second, scaled to about -2..2, with `input_features_mask`.
    """

    class Settings(WindowSettings):
        sample_rate: Annotated[int, pydantic.Field(ge=1000)] = 16_000
        """Sound is resampled to this, in Hz."""
        mels: Annotated[int, pydantic.Field(ge=1)] = 128
        """Frequency bands."""

    settings: Settings
    modality = "audio"
    _has_picture = False
    """Whether a video field reads the same clip."""

    def link(self, fields: Mapping[str, Field]) -> None:
        super().link(fields)
        videos = [field for field in fields.values() if isinstance(field, TimedField) and field.modality == "video"]
        self._has_picture = any(video.clip_source == self.clip_source for video in videos)

    def fit(self, surveys: list[Survey], example: Sample | None) -> None:
        rate, mels = self.settings.sample_rate, self.settings.mels
        empty = sum(not len(weights) for _, weights in _filters(rate, mels))
        if example:
            warn_of_unused(self.name, further_clips(self.settings))
        if example and empty:
            message = f'{empty} of the {mels} bands of field "{self.name}" cover no frequency at {rate:,} Hz.'
            warn("audio-bands", message, "lower its `mels`.")

    def media(self, sample: Sample) -> Media:
        cell = self._cell(sample)
        if sound.holds_samples(cell):
            return sound.as_media(cell)
        if isinstance(cell, np.ndarray) or (isinstance(cell, list) and cell and isinstance(cell[0], int | float)):
            return sound.as_media({"array": cell})  # It is refused for want of a rate.
        return super().media(sample)

    def _cell(self, sample: Sample) -> Any:
        return None if self.settings.path else sample[self.columns()[0]]

    def group(self, sample: Sample) -> str:
        cell = self._cell(sample)
        if sound.holds_samples(cell) and not (cell.get("path") or cell.get("bytes")):
            with suppress(BadSample):
                return sound.as_media(cell).name()
        return defaults.group(self, sample)

    def load(self, sample: Sample) -> Item:
        media, rate = self.media(sample), self.settings.sample_rate
        with clips.opened(media) as clip:
            stream = clip.sound()
            span = clip.span(stream)
            start, end = self.window(sample, media, self._duration(clip, span))
            clip.require(span, end)
            samples = sound.samples_between(clip, stream, start, end, rate)
        features = log_mel(samples, rate, self.settings.mels)
        return {"input_features": features, "input_features_mask": np.ones(len(features), np.int64)}

    def _duration(self, clip: clips.Clip, span: clips.Span) -> float:
        duration = clip.stated_duration if abs(clip.stated_duration - span.end) < _PADDING else span.end
        duration = span.promised_end if span.is_cut else duration
        if not self._has_picture:
            return duration
        picture_end = clip.span(clip.picture()).promised_end
        # Both fields draw a stretch of `seconds` from the same length, or they would draw different ones.
        return picture_end if self.settings.seconds else max(duration, picture_end)

    def describe(self, sample: Sample, item: Item) -> dict[str, object]:
        return {"files": [str(self.media(sample))], "shape": list(item["input_features"].shape)}

    def pictures(self, sample: Sample, item: Item) -> list[np.ndarray]:
        grey = ((item["input_features"].T[::-1] + 2) * 64).clip(0, 255).astype(np.uint8)
        return [np.repeat(grey[..., None], 3, axis=2)]


def log_mel(samples: np.ndarray, rate: int, mels: int) -> np.ndarray:
    size, hop = round(rate * _WINDOW_SECONDS), round(rate * _HOP_SECONDS)
    samples = np.pad(samples, (0, max(0, size - len(samples))))
    frames = np.lib.stride_tricks.sliding_window_view(samples, size)[::hop] * np.hanning(size + 1)[:-1].astype(
        np.float32
    )
    power = np.abs(np.fft.rfft(frames, _points(rate))).astype(np.float32) ** 2
    # Filter by filter: each is narrow, and a matrix product would start BLAS threads inside a worker.
    bands = [(power[:, first : first + len(weights)] * weights).sum(1) for first, weights in _filters(rate, mels)]
    return (np.log(np.stack(bands, 1) + _FLOOR) - _USUAL_MEAN) / _USUAL_SPREAD


def _points(rate: int) -> int:
    """Returns the length of the Fourier transform: fine enough that even the lowest filter covers a frequency."""
    return 2 << (round(rate * _WINDOW_SECONDS) - 1).bit_length()


@lru_cache(maxsize=8)
def _filters(rate: int, mels: int) -> list[tuple[int, np.ndarray]]:
    """Triangles on the HTK mel scale, each as its first frequency bin and its weights."""
    from transformers.audio_utils import mel_filter_bank

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # `fit` reports empty bands.
        bank = mel_filter_bank(_points(rate) // 2 + 1, mels, 0, rate / 2, rate, triangularize_in_mel_space=True)
    return [(int((row > 0).argmax()), row[row > 0]) for row in bank.T.astype(np.float32)]
