"""Frames and sound from a clip, by time.

Only the packets between a wanted frame and the keyframe before it are decoded, and of those only the ones that other
frames refer to. AVI and MPEG streams carry unreliable timestamps, so they are decoded in order and counted.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import av
import numpy as np

from sennit.data.fields.decode import MAX_PIXELS, check_size
from sennit.data.media import Media
from sennit.errors import BadSample, first_line

# Formats that hold their own data. A playlist named .mp4 would have FFmpeg fetch whatever it lists.
_FORMATS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,flv,asf,gif,wav,w64,aiff,mp3,flac,ogg,aac,h264,hevc"
_TIMED_FORMATS = ("mov", "matroska", "flv")
_SOUND_LEAD = 0.25
_SHORTFALL = 1.0
"""Seconds by which a stream may end before its header says that it does."""


@contextmanager
def opened(media: Media) -> Iterator[Any]:
    try:
        with (
            media.open() as file,
            av.open(file, "r", options={"format_whitelist": _FORMATS}, metadata_errors="ignore") as clip,
        ):
            yield clip
    except av.FFmpegError as error:
        raise _damaged(media, error.strerror or first_line(error)) from error


def _damaged(media: Media, cause: str) -> BadSample:
    return BadSample("media-damaged", f"{media} is not a whole clip: {cause}.", "copy it again, or remove the row.")


def duration(clip: Any) -> float:
    if clip.duration and clip.duration > 0:
        return clip.duration / av.time_base
    # A recording that was never closed, as browsers make, states none.
    ends = [(p.pts + (p.duration or 0)) * p.time_base for p in clip.demux() if p.pts is not None]
    clip.seek(0)
    return float(max(ends, default=0)) - _start(clip)


def _start(clip: Any) -> float:
    return (clip.start_time or 0) / av.time_base


def frames_at(clip: Any, media: Media, times: Sequence[float]) -> list[np.ndarray]:
    """The upright frames on show at rising `times`, in seconds from the clip's start."""
    if not clip.streams.video:
        raise BadSample("media-damaged", f"{media} has no picture.", "remove the row.")
    stream = clip.streams.video[0]
    stream.thread_count = 1  # The loader's workers are the parallelism.
    check_size(stream.width, stream.height, MAX_PIXELS, media)
    is_timed = clip.format.name.startswith(_TIMED_FORMATS)
    frames = list((_by_seeking if is_timed else _by_counting)(clip, stream, media, times))
    if len(frames) < len(times):
        raise _damaged(media, "its frames cannot be decoded")
    pictures = {id(f): np.rot90(f.to_ndarray(format="rgb24"), round(f.rotation / 90)) for f in dict.fromkeys(frames)}
    return [pictures[id(frame)] for frame in frames]


def _by_seeking(clip: Any, stream: Any, media: Media, times: Sequence[float]) -> Iterator[Any]:
    pending = [int((_start(clip) + time) / stream.time_base + 1e-6) for time in times]
    codec = stream.codec_context
    while pending:
        clip.seek(pending[0], stream=stream)
        group: list[Any] = []
        end = None
        for packet in clip.demux(stream):
            if packet.pts is None:
                continue
            if packet.is_keyframe and group and packet.pts > pending[0]:
                end = packet.pts
                break
            if packet.is_keyframe:
                group = []
            group.append(packet)
        shown = sorted(packet.pts for packet in group if packet.pts >= group[0].pts and not packet.is_discard)
        stated_end = stream.duration and (stream.start_time or 0) + stream.duration
        last_end = max((packet.pts + (packet.duration or 0) for packet in group), default=0)
        if not shown or (end is None and stated_end and (stated_end - last_end) * stream.time_base > _SHORTFALL):
            raise _damaged(media, "it is cut short")
        here = [time for time in pending if end is None or time < end]
        wanted = [shown[max(0, bisect_right(shown, time) - 1)] for time in here]
        decoded: dict[int, Any] = {}
        for packet in group[: 1 + max(at for at, packet in enumerate(group) if packet.pts in wanted)]:
            codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            decoded |= {frame.pts: frame for frame in codec.decode(packet) if frame.pts in wanted}
        decoded |= {frame.pts: frame for frame in codec.decode(None)}
        codec.flush_buffers()
        yield from (decoded[time] for time in wanted if time in decoded)
        pending = pending[len(here) :]


def _by_counting(clip: Any, stream: Any, media: Media, times: Sequence[float]) -> Iterator[Any]:
    rate = float(stream.guessed_rate or stream.average_rate or 25)
    pending = [int(time * rate + 1e-6) for time in times]
    frame, count = None, 0
    for count, frame in enumerate(clip.decode(stream)):
        while pending and pending[0] <= count:
            yield frame
            pending.pop(0)
        if not pending:
            return
    if frame and (pending[-1] - count) / rate < _SHORTFALL:
        yield from [frame] * len(pending)


def sound(clip: Any, media: Media, start: float, end: float, rate: int) -> np.ndarray:
    """Mono samples from `start` to `end`, or to where the sound stops."""
    if not clip.streams.audio:
        raise BadSample("media-damaged", f"{media} has no sound.", "remove the row.")
    stream, origin = clip.streams.audio[0], _start(clip)
    if start > _SOUND_LEAD:  # A decoder needs a few frames to settle.
        clip.seek(int((origin + start - _SOUND_LEAD) / stream.time_base), stream=stream)
    resampler = av.AudioResampler("fltp", rate=rate)
    pieces, first = [], None
    for frame in clip.decode(stream):
        time = (frame.time if frame.time is not None else origin) - origin
        first = time if first is None else first
        pieces += resampler.resample(frame)
        if time > end:
            break
    pieces += resampler.resample(None)
    if first is None or not pieces:
        raise _damaged(media, "its sound cannot be decoded")
    samples = np.concatenate([piece.to_ndarray().mean(0) for piece in pieces])
    skipped = round((start - first) * rate)
    samples = samples[skipped:] if skipped >= 0 else np.pad(samples, (-skipped, 0))
    return samples[: round((end - start) * rate)]
