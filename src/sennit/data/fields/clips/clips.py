"""An open clip, and the stretch of time that each of its streams covers.

Times are seconds from the start of the clip's earliest stream, as a player counts them. Headers often state no length,
an estimate, or the longest stream's, so a stream's end is read from its last packets, which are not decoded.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import av

from sennit.data.fields.image import file_kinds
from sennit.data.io.media import Media
from sennit.errors import BadSample, first_line

# Formats that hold their own data. A playlist named .mp4 would have FFmpeg fetch whatever it lists.
_FORMATS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,flv,asf,gif,apng,wav,w64,aiff,mp3,flac,ogg,aac,h264,hevc,ivf"
_WITHOUT_DISPLAY_TIMES = ("avi", "asf", "mpegvideo")
_WITH_INFERRED_TIMES = ("mpeg", "mpegvideo", "h264", "hevc")
"""Formats in which a frame's time may follow from earlier frames, and so be wrong after a seek."""
_STATING_THEIR_END = ("mov", "matroska", "flv", "flac")
_JOINABLE = ("mpeg", "mpegts")
"""Formats whose files people join end to end, after which their times may start again."""
_JOINABLE_BYTES_READ_WHOLE = 16 << 20
_LEADS = (0, 1, 4, 16, 64, 256)
"""Seconds by which a seek aims early. Some formats land on any packet, and not on the keyframe before it."""
_SHORTFALL = 0.3
"""Seconds by which a whole clip may end before its header says that it does."""
_UNKNOWN_RIFF_SIZE = 0x7FFF0000
"""Programs that write to a pipe state a size from this up."""
_ENDLESS = 1e9


@dataclass(frozen=True)
class Span:
    start: float
    last: float
    """When the last frame begins."""
    end: float
    is_cut: bool
    """Whether the file lacks a part that should follow `end`."""

    @property
    def promised_end(self) -> float:
        """Where a sample's window may reach. `Clip.require` refuses one that reaches into a lost part."""
        return _ENDLESS if self.is_cut else self.end


@dataclass
class _Tail:
    """What a run of packets up to the end of the file shows."""

    last: float | None = None
    """When the stream's last frame begins."""
    end: float = 0.0
    end_of_any_stream: float = 0.0
    has_keyframe: bool = False
    is_broken: bool = False


class Clip:
    def __init__(self, file: IO[bytes], media: Media) -> None:
        self._file, self.media = file, media
        head = file.read(file_kinds.HEAD)
        self._size = file.seek(0, io.SEEK_END)
        self._lacks_bytes = self._is_shorter_than_stated(head)
        try:
            self.container = self._open()
        except (av.FFmpegError, OSError) as error:
            if kind := file_kinds.other_kind(head):
                raise self.damaged(f"it is {kind[0]}", kind[1]) from error
            if isinstance(error, av.ArgumentError):
                raise self.damaged("it is in no format that is read as a clip", "convert it to MP4.") from error
            raise
        self._is_fresh = True
        self._ticks: dict[int, float] = {}
        self.format: str = self.container.format.name.partition(",")[0]
        self.origin: float = (self.container.start_time or 0) / av.time_base
        self.stated_duration: float = max(0, self.container.duration or 0) / av.time_base
        self.has_display_times = self.format not in _WITHOUT_DISPLAY_TIMES
        self.can_seek = self.format not in _WITH_INFERRED_TIMES

    def _open(self) -> Any:
        self._file.seek(0)
        # With `options`, PyAV up to 16 crashes on formats whose header lists no streams.
        return av.open(self._file, "r", container_options={"format_whitelist": _FORMATS}, metadata_errors="ignore")

    def _is_shorter_than_stated(self, head: bytes) -> bool:
        """Tells whether the file is cut off. FFmpeg takes what is left of an AVI, a WAV or a GIF for the whole."""
        if head.startswith(b"RIFF"):
            return self._size + file_kinds.HEAD < int.from_bytes(head[4:8], "little") < _UNKNOWN_RIFF_SIZE
        if head.startswith(b"GIF8"):
            self._file.seek(max(0, self._size - 8))
            return not self._file.read().rstrip().endswith((b";", b"\0"))
        return False

    def damaged(self, cause: str, fix: str = file_kinds.COPY_AGAIN) -> BadSample:
        return BadSample("media-damaged", f"{self.media} is not a whole clip: {cause}.", fix)

    def require(self, span: Span, end: float) -> None:
        if span.is_cut and end > span.end:
            raise self.damaged(f"it is cut short after {span.end:.2f} s")

    @property
    def streams(self) -> Any:
        return self.container.streams

    def picture(self) -> int:
        """Returns the number of the first video stream that is not cover art."""
        cover = av.stream.Disposition.attached_pic
        return self._first([stream for stream in self.streams.video if cover not in stream.disposition], "picture")

    def sound(self) -> int:
        return self._first(self.streams.audio, "sound")

    def _first(self, streams: list[Any], what: str) -> int:
        if not streams:
            raise BadSample("media-damaged", f"{self.media} has no {what}.", "remove the row.")
        if streams[0].codec_context is None:
            message = f"{self.media} has its {what} in a codec that FFmpeg cannot decode."
            raise BadSample("media-damaged", message, "convert it to H.264 and AAC.")
        return streams[0].index

    def seconds(self, ticks: int, index: int) -> float:
        return ticks * self._tick(index) - self.origin

    def _tick(self, index: int) -> float:
        if index not in self._ticks:  # PyAV makes a Fraction at each look, which costs more than reading a packet.
            self._ticks[index] = float(self.streams[index].time_base)
        return self._ticks[index]

    def frame_length(self, index: int) -> float:
        """Returns the seconds that a frame lasts if it states no length."""
        stream = self.streams[index]
        return 1 / float(stream.guessed_rate or stream.average_rate or 25) if stream.type == "video" else 0.0

    def time_of(self, packet: Any) -> float | None:
        """Returns when a packet is shown or, in formats that do not store that, when it is decoded."""
        ticks = packet.pts if self.has_display_times else packet.dts
        return None if ticks is None else self.seconds(ticks, packet.stream_index)

    def from_start(self, *indices: int) -> Iterator[Any]:
        """Yields the packets of some streams, or of all. Seeking to the start would lose the first in some formats."""
        if not self._is_fresh:
            self.container.close()
            self.container = self._open()
        return self._packets(indices)

    def from_before(self, time: float, index: int, all_streams: bool = False) -> Iterator[Iterator[Any]]:
        """Runs of packets that begin at about `time`, and then ever earlier, for a reader to try in turn."""
        for lead in _LEADS:
            if time - lead < 0:
                return
            stream, self._is_fresh = self.streams[index], False
            try:
                self.container.seek(int((self.origin + time - lead) / self._tick(index) + 1e-3), stream=stream)
            except av.FFmpegError:
                continue
            yield self._packets(() if all_streams else (index,))

    def _packets(self, indices: tuple[int, ...]) -> Iterator[Any]:
        self._is_fresh = False
        packets = self.container.demux([self.streams[index] for index in indices])
        return (packet for packet in packets if packet.size)

    def span(self, index: int) -> Span:
        start = self._start(index)
        tail = self._tail(index, start)
        if tail.last is None:
            raise self.damaged("it is cut short before its first frame")
        stream, end = self.streams[index], tail.end
        if self.format == "mov" and stream.duration:
            stated = self.seconds((stream.start_time or 0) + stream.duration, index)
            is_cut = tail.is_broken or tail.end < stated - _SHORTFALL
            # A packet's duration follows the order of decoding here, and may not be that of the last frame shown.
            end = stated if stated > tail.last and not is_cut else end
        elif self.format == "avi":  # Its index comes last, and can be done without.
            is_cut = self._lacks_bytes and tail.end + _SHORTFALL < self.seconds(stream.frames, index)
        else:
            is_cut = self._lacks_bytes or self._ends_early(tail)
        return Span(start, tail.last, end, is_cut)

    def _ends_early(self, tail: _Tail) -> bool:
        # These formats count their length from time 0, wherever their streams start.
        is_short = self.origin + tail.end_of_any_stream < self.stated_duration - _SHORTFALL
        return self.format in _STATING_THEIR_END and (is_short or tail.is_broken)

    def _start(self, index: int) -> float:
        stream = self.streams[index]
        start = 0.0 if stream.start_time is None else max(0.0, self.seconds(stream.start_time, index))
        if stream.type != "video":
            return start
        # A recording that was joined midway shows nothing before its first keyframe.
        keyframe = next((packet for packet in self.from_start(index) if packet.is_keyframe), None)
        time = None if keyframe is None else self.time_of(keyframe)
        return start if time is None else max(start, time)

    def _tail(self, index: int, start: float) -> _Tail:
        is_read_whole = self.format in _JOINABLE and self._size <= _JOINABLE_BYTES_READ_WHOLE
        if self.stated_duration > _LEADS[1] and not is_read_whole:
            for packets in self.from_before(self.stated_duration - _LEADS[1], index, all_streams=True):
                tail = self._scan(packets, index, start)
                # Outside MP4, a subtitle that began long before may be what ends the clip.
                if tail.has_keyframe and (self.format == "mov" or not self._ends_early(tail)):
                    return tail
        return self._scan(self.from_start(), index, start)

    def _scan(self, packets: Iterator[Any], index: int, start: float) -> _Tail:
        tail = _Tail(end=start)
        try:
            for packet in packets:
                tail.is_broken = packet.is_corrupt
                if not packet.is_discard:
                    self._extend(tail, packet, index)
        except av.FFmpegError:
            tail.is_broken = True
        return tail

    def _extend(self, tail: _Tail, packet: Any, index: int) -> None:
        time, number = self.time_of(packet), packet.stream_index
        length = packet.duration * self._tick(number) if packet.duration else self.frame_length(number)
        if time is not None:
            tail.end_of_any_stream = max(tail.end_of_any_stream, time + length)
        if number != index:
            return
        if time is None:
            time = tail.end
        else:
            tail.has_keyframe |= packet.is_keyframe
        if self.format in _JOINABLE and packet.is_keyframe and time < (tail.last or 0) - _SHORTFALL:
            fix = "give it one run of times, with `ffmpeg -i FILE -c copy NEW.mp4`."
            raise self.damaged(f"its times start again after {tail.end:.2f} s", fix)
        tail.last = time if tail.last is None else max(tail.last, time)
        tail.end = max(tail.end, time + length)


@contextmanager
def opened(media: Media) -> Iterator[Clip]:
    try:
        with media.open() as file:
            clip = Clip(file, media)
            try:
                yield clip
            finally:
                clip.container.close()
    except av.FFmpegError as error:
        message = f"{media} is not a whole clip: {error.strerror or first_line(error)}."
        raise BadSample("media-damaged", message, file_kinds.COPY_AGAIN) from error
