"""Sound, as a log-mel spectrogram."""

from functools import lru_cache
from typing import Annotated, Any

import numpy as np
import pydantic

from sennit.data.fields import clips
from sennit.data.fields.base import Item
from sennit.data.fields.timed import TimedField, WindowSettings
from sennit.data.sample import Sample

_WINDOW_SECONDS, _HOP_SECONDS = 0.025, 0.01
_FLOOR = 1e-6
_USUAL_MEAN, _USUAL_SPREAD = -5.0, 4.5


class AudioField(TimedField):
    """[time, mels] at 100 rows a second, scaled to about -2..2, with `input_features_mask`."""

    class Settings(WindowSettings):
        sample_rate: Annotated[int, pydantic.Field(ge=1000)] = 16_000
        """Sound is resampled to this, in Hz."""
        mels: Annotated[int, pydantic.Field(ge=1)] = 128
        """Frequency bands."""

    modality = "audio"

    def load(self, sample: Sample) -> Item:
        media, rate = self.media(sample), self.settings.sample_rate
        with clips.opened(media) as clip:
            samples = clips.sound(clip, media, *self.window(sample, media, clips.duration(clip)), rate)
        features = log_mel(samples, rate, self.settings.mels)
        return {"input_features": features, "input_features_mask": np.ones(len(features), np.int64)}

    def describe(self, sample: Sample, item: Item) -> Any:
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
    points = 2 << (size - 1).bit_length()  # Fine enough that even the lowest filter covers a frequency.
    power = np.abs(np.fft.rfft(frames, points)).astype(np.float32) ** 2
    # Filter by filter: each is narrow, and a matrix product would start BLAS threads inside a worker.
    bands = [
        (power[:, first : first + len(weights)] * weights).sum(1) for first, weights in _filters(rate, points, mels)
    ]
    return (np.log(np.stack(bands, 1) + _FLOOR) - _USUAL_MEAN) / _USUAL_SPREAD


@lru_cache(maxsize=8)
def _filters(rate: int, points: int, mels: int) -> list[tuple[int, np.ndarray]]:
    """Triangles on the HTK mel scale, each as its first frequency bin and its weights."""
    pitch = 1127 * np.log1p(np.fft.rfftfreq(points, 1 / rate) / 700)
    step = pitch[-1] / (mels + 1)
    triangles = (1 - np.abs(pitch / step - np.arange(1, mels + 1)[:, None])).clip(0).astype(np.float32)
    return [(int((row > 0).argmax()), row[row > 0]) for row in triangles]
