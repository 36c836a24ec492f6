"""Samples of sound, from a clip or from a cell that holds them as `{array, sampling_rate}`."""

import struct
from collections.abc import Iterator, Mapping
from itertools import chain, dropwhile
from typing import Any

import av
import numpy as np

from sennit.data.fields.clips.clips import Clip
from sennit.data.io.media import Media
from sennit.errors import BadSample, quote

_SETTLING = 0.25
"""A decoder needs a few frames before its output is right."""
_LEAST_GAP = 0.1
"""Seconds. Times that are off by less are rounding, and not lost sound."""
_RATES = range(1000, 1_000_001)
_MOST_CHANNELS = 64
_LOUDEST = 16
"""Floats may overshoot 1, but beyond this they are on another scale."""
_FORM = 'write it as {"array": [0.0, 0.25, ...], "sampling_rate": 16000}.'


def samples_between(clip: Clip, index: int, start: float, end: float, rate: int) -> np.ndarray:
    """Returns mono samples from `start` to `end`, or to where the sound stops. Where it has a gap, they are silence."""
    runs = []
    for time, samples in _runs(clip, index, start, end, rate):
        offset = round((time - start) * rate)
        runs.append((max(0, offset), samples[max(0, -offset) :]))
    if not runs:
        raise clip.damaged("its sound cannot be decoded")
    length = min(round((end - start) * rate), max(offset + len(samples) for offset, samples in runs))
    result = np.zeros(length, np.float32)
    for offset, samples in runs:
        result[offset : offset + len(samples)] = samples[: max(0, length - offset)]
    return result


def _packets(clip: Clip, index: int, start: float) -> Iterator[Any]:
    if clip.can_seek and start > _SETTLING:
        for packets in clip.from_before(start - _SETTLING, index):
            first = next(packets, None)
            time = None if first is None else clip.time_of(first)
            if time is not None and time <= start - _SETTLING / 2:
                return chain([first], packets)
    return dropwhile(lambda packet: _is_before(clip.time_of(packet), start - 2 * _SETTLING), clip.from_start(index))


def _is_before(time: float | None, limit: float) -> bool:
    return time is not None and limit > 0 and time < limit


def _decoded(clip: Clip, index: int, start: float) -> Iterator[Any]:
    packets = _packets(clip, index, start)
    codec = clip.streams[index].codec_context
    for number, packet in enumerate(chain(packets, [None])):
        try:
            yield from codec.decode(packet)
        except av.InvalidDataError:
            if number:  # A seek, or a recording that was joined midway, may begin within a frame.
                raise


def _runs(clip: Clip, index: int, start: float, end: float, rate: int) -> Iterator[tuple[float, np.ndarray]]:
    """Stretches of unbroken sound in one format, each with the time at which it starts."""
    run: _Run | None = None
    for frame in _decoded(clip, index, start):
        due = run.end if run else 0.0
        time = due if frame.pts is None else clip.seconds(frame.pts, index)
        if run is None or time > due + _LEAST_GAP or _form(frame) != run.form:
            if run:
                yield run.start, run.samples()
            run = _Run(time, _form(frame), rate)
        run.add(frame)
        if time > end:
            break
    if run:
        yield run.start, run.samples()


def _form(frame: Any) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name


class _Run:
    def __init__(self, start: float, form: tuple[int, str, str], rate: int) -> None:
        self.start, self.end, self.form = start, start, form
        self._resampler = av.AudioResampler("flt", rate=rate)
        self._pieces: list[Any] = []

    def add(self, frame: Any) -> None:
        self.end += frame.samples / frame.sample_rate
        self._pieces += self._resampler.resample(frame)

    def samples(self) -> np.ndarray:
        pieces = self._pieces + self._resampler.resample(None)
        mono = [piece.to_ndarray().reshape(piece.samples, -1).mean(1) for piece in pieces]
        return np.concatenate(mono) if mono else np.zeros(0, np.float32)


def holds_samples(cell: Any) -> bool:
    return isinstance(cell, Mapping) and cell.get("array") is not None


def as_media(cell: Mapping[str, Any]) -> Media:
    """Returns the cell as a mono WAV file of floats, so that it is cut, resampled, named and cached as any file is."""
    rate = _rate(cell.get("sampling_rate"))
    data = _mono(cell["array"]).astype("<f4").tobytes()
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 3, 1, rate, 4 * rate, 4, 32)
    body = b"WAVE" + form + struct.pack("<4sI", b"data", len(data)) + data
    return Media(data=struct.pack("<4sI", b"RIFF", len(body)) + body)


def _rate(value: Any) -> int:
    try:
        rate = round(float(value))
    except (TypeError, ValueError, OverflowError):
        rate = 0
    if rate not in _RATES:
        problem = "no `sampling_rate`" if value is None else f"the `sampling_rate` {quote(value)}, which is none in Hz"
        raise BadSample("cell-type", f"the sound has {problem}.", _FORM)
    return rate


def _mono(values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
        if array.dtype == object:  # pandas holds channels as an array of arrays.
            array = np.array(array.tolist())
    except ValueError:
        raise BadSample("cell-type", "the sound's channels differ in length.", "make them equally long.") from None
    if not array.size:
        raise BadSample("media-damaged", "the sound's `array` is empty.", "give the row its sound, or remove it.")
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2) or array.size // max(array.shape) > _MOST_CHANNELS:
        message = f"the sound's `array` is {array.dtype}{list(array.shape)}, and not samples, or channels of them."
        raise BadSample("cell-type", message, _FORM)
    samples = _from_minus_one_to_one(array)
    return samples if samples.ndim == 1 else samples.mean(int(np.argmin(samples.shape)))


def _from_minus_one_to_one(array: np.ndarray) -> np.ndarray:
    samples: np.ndarray = array.astype(np.float32)
    if array.dtype == np.uint8:
        samples = (samples - 128) / 128
    elif array.dtype.kind == "i":
        # A list's whole numbers arrive as int64, which no sound is recorded in, and are taken for 16 bits.
        samples /= 2**15 if array.itemsize == 8 else -np.iinfo(array.dtype).min
    peak = np.abs(samples).max()
    if not peak <= (_LOUDEST if array.dtype.kind == "f" else 1):
        message = f"the sound's `array` reaches {np.abs(array).max():g}."
        raise BadSample("cell-type", message, "give finite numbers from -1 to 1, or whole numbers of 16 bits.")
    return samples
