"""The frames that are on show at given times.

The reference is a decode of the whole clip. Where every packet says when it is shown, only those between a wanted frame
and the keyframe before it are decoded. Otherwise, and whenever that fails, the clip is decoded in order.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, dropwhile
from typing import Any

import av
import numpy as np

from sennit.data.fields.clips.clips import Clip, Span
from sennit.data.fields.image.image_files import check_size

Timed = tuple[float, Any]
"""A packet or a frame, after the time at which it is shown."""

_EPSILON = 1e-6
_MOST_REORDERED = 16
"""How many frames can be decoded before a frame and shown after it."""
_SKIPPING_CODECS = ("h264", "mpeg1video", "mpeg2video")
"""Those that can pass over frames which no other refers to, and change no other frame by it."""
_SETTLING = 1.0
"""Seconds that are decoded before a wanted frame, where packets do not say when they are shown."""


def frames_at(clip: Clip, index: int, span: Span, times: Sequence[float], max_pixels: int) -> list[np.ndarray]:
    """Returns the upright frames on show at rising `times`, all of the first one's size."""
    codec = clip.streams[index].codec_context
    check_size(codec.width, codec.height, max_pixels, clip.media)
    times = [max(time, span.start) + _EPSILON for time in times]
    frames: list[Any] = []
    while clip.has_display_times and clip.can_seek and len(frames) < len(times):
        found = _from_one_keyframe(clip, index, times[len(frames) :])
        if not found:
            break
        frames += found
    if len(frames) < len(times):
        frames += _in_order(clip, index, span, times[len(frames) :])
    check_size(frames[0].width, frames[0].height, max_pixels, clip.media)
    pictures = {frame: _upright(frame, frames[0].width, frames[0].height) for frame in dict.fromkeys(frames)}
    return [pictures[frame] for frame in frames]


def _upright(frame: Any, width: int, height: int) -> np.ndarray:
    pixels = frame.to_ndarray(format="rgb24", width=width, height=height)
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    # It sends the pixel at (x, y) to (a x + c y, b x + d y), and so can mirror as well as turn.
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _from_keyframe_before(clip: Clip, index: int, time: float) -> Iterator[Any] | None:
    """Packets from a keyframe that is due by `time`."""
    for packets in clip.from_before(time, index):
        for packet in packets:
            shown = clip.time_of(packet)
            if shown is not None and shown > time:
                break
            if shown is not None and packet.is_keyframe:
                return chain([packet], packets)
    return None


def _from_first_keyframe(clip: Clip, index: int) -> Iterator[Any]:
    return dropwhile(lambda packet: not packet.is_keyframe, clip.from_start(index))


def _decoder(clip: Clip, index: int) -> Any:
    codec = clip.streams[index].codec_context
    if not codec.is_open:
        codec.thread_count = 1  # The loader's workers are the parallelism.
    codec.skip_frame = "DEFAULT"
    return codec


def _from_one_keyframe(clip: Clip, index: int, times: Sequence[float]) -> list[Any]:
    """Frames for as many of the first `times` as share a keyframe, or none if they cannot be found this way."""
    packets = _from_keyframe_before(clip, index, times[0]) or _from_first_keyframe(clip, index)
    codec = _decoder(clip, index)
    group, end = _group(clip, packets, times, _MOST_REORDERED if codec.codec.reorder else 0)
    shown = sorted((time, packet.pts) for time, packet in group if time >= group[0][0] and not packet.is_discard)
    if not shown or shown[0][0] > times[0]:
        return []
    wanted = [shown[bisect_right(shown, (time, 0)) - 1][1] for time in times if time < end]
    last = max(at for at, (_, packet) in enumerate(group) if packet.pts in wanted)

    def decoded() -> Iterator[Any]:
        for _, packet in group[: last + 1]:
            if codec.name in _SKIPPING_CODECS:
                codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield from codec.decode(packet)
        yield from codec.decode(None)

    frames = {}
    try:
        for frame in decoded():
            if frame.is_corrupt and frame.pts is not None and shown[0][1] <= frame.pts <= wanted[-1]:
                return []
            if frame.pts in wanted:
                frames[frame.pts] = frame
    except av.FFmpegError:
        return []
    finally:
        codec.flush_buffers()
    return [frames[pts] for pts in wanted] if frames.keys() == set(wanted) else []


def _group(clip: Clip, packets: Iterable[Any], times: Sequence[float], reordered: int) -> tuple[list[Timed], float]:
    """Returns the timed packets from the last keyframe before `times`, and the time from which another keyframe serves.

    They run on past that keyframe, because in an open group some frames that follow it in the file are shown before it.
    """
    group: list[Timed] = []
    end, later = times[-1] + _EPSILON, 0
    for packet in packets:
        time = clip.time_of(packet)
        if time is None:
            return [], end
        if packet.is_keyframe and time <= times[0]:
            group = []
        elif packet.is_keyframe and not packet.is_discard:
            end = min(end, time)
        group.append((time, packet))
        later += time >= end
        if later > reordered:
            break
    return group, end


def _in_order(clip: Clip, index: int, span: Span, times: Sequence[float]) -> list[Any]:
    timed = _timed_frames(clip, index, _from_first_keyframe(clip, index), span.start)
    first = next(timed, None)
    if first is None:
        raise clip.damaged("its frames cannot be decoded")
    # Without display times, a frame is known by the packet that pushes it out of the decoder, a fixed delay later.
    delay = 0 if clip.has_display_times else first[0] - span.start
    times = [time + delay for time in times]
    if clip.can_seek and times[0] - delay > span.start + _SETTLING:
        packets = _from_keyframe_before(clip, index, times[0] - delay - _SETTLING)
        timed = _timed_frames(clip, index, packets or (), None)
        first = next(timed, None)
        if first is None or first[0] > times[0]:
            timed = _timed_frames(clip, index, _from_first_keyframe(clip, index), span.start)
            first = next(timed)
    return _on_show(clip, first, timed, times, span.last)


def _on_show(clip: Clip, first: Timed, rest: Iterable[Timed], times: Sequence[float], last: float) -> list[Any]:
    """`last` is when the clip's last frame is due."""
    frames: list[Any] = []
    since, current = first
    damaged_at = since if current.is_corrupt else None
    for time, frame in chain(rest, [(float("inf"), None)]):
        while len(frames) < len(times) and times[len(frames)] < time:
            if damaged_at is not None:
                raise clip.damaged(f"its picture is damaged at {damaged_at:.2f} s")
            if frame is None and min(times[len(frames)], last) - since > _SETTLING:
                raise clip.damaged(f"its frames cannot be decoded after {since:.2f} s")
            frames.append(current)
        if frame is None or len(frames) == len(times):
            break
        since, current = time, frame
        damaged_at = None if frame.key_frame else damaged_at
        if frame.is_corrupt and damaged_at is None:
            damaged_at = time
    return frames


def _timed_frames(clip: Clip, index: int, packets: Iterable[Any], start: float | None) -> Iterator[Timed]:
    """Frames as they are shown. One without a time follows the one before. `start` is None after a seek."""
    codec, length = _decoder(clip, index), clip.frame_length(index)
    due = start
    for packet in chain(packets, [None]):
        for frame in codec.decode(packet):
            ticks = frame.pts if clip.has_display_times else frame.dts
            if due is None and (ticks is None or not frame.key_frame):
                continue
            time = due if ticks is None else clip.seconds(ticks, index)
            assert time is not None
            due = time + length
            yield time, frame
