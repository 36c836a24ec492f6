"""Small clips whose frames show their own numbers."""

from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np

RATE = 10
_PIXEL_FORMATS = {"gif": "rgb8", "mjpeg": "yuvj420p", "prores": "yuv422p10le"}
_SOUND_CODECS = {"webm": "libopus", "mpg": "mp2", "avi": "pcm_s16le", "wmv": "wmav2"}
_SOUND_RATE = 48_000


def numbered(number):
    """Eight bars, one for each bit, above a pattern that drifts so that encoders use B-frames."""
    pixels = np.empty((64, 64, 3), np.uint8)
    pixels[:] = (128 + 100 * np.sin((np.arange(64) + number) / 5))[None, :, None]
    pixels[:8] = np.repeat(np.unpackbits(np.uint8(number)), 8)[None, :, None] * 255
    return pixels


def number_of(pixels):
    return int(np.packbits(np.asarray(pixels)[4, 4::8, 1] > 127)[0])


def write(*arguments, **options):
    # As root, SVT-AV1 leaves its calling thread at real-time priority, where later tests would starve the machine.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_write, *arguments, **options).result()


def _write(path, numbers, codec="libx264", options=None, first=0, sound=None, muxer=None, display=None):
    """Frame n is on show from (first + n) / RATE seconds. `sound` is the start and end of a 1 kHz tone."""
    with av.open(path, "w", options=muxer or {}) as clip:
        video = clip.add_stream(codec, rate=RATE, options={"g": "12"} | (options or {}))
        video.width, video.height, video.pix_fmt = 64, 64, _PIXEL_FORMATS.get(codec, "yuv420p")
        if display:
            video.set_display_rotation(**display)
        packets = []
        if sound:
            audio = clip.add_stream(_SOUND_CODECS.get(path.rpartition(".")[2], "aac"), _SOUND_RATE, layout="mono")
            audio.bit_rate = 64_000
            moments = np.arange(round((sound[1] - sound[0]) * _SOUND_RATE)) / _SOUND_RATE
            tone = np.sin(2000 * np.pi * moments).astype(np.float32) / 2
            for at in range(0, len(tone), 1200):
                piece = av.AudioFrame.from_ndarray(tone[None, at : at + 1200], "fltp", "mono")
                piece.sample_rate, piece.time_base = _SOUND_RATE, Fraction(1, _SOUND_RATE)
                piece.pts = round(sound[0] * _SOUND_RATE) + at
                packets += audio.encode(piece)
            packets += audio.encode()
        for number in numbers:
            frame = av.VideoFrame.from_ndarray(numbered(number), "rgb24")
            frame.pts, frame.time_base = first + number, Fraction(1, RATE)
            packets += video.encode(frame)
        packets += video.encode()
        clip.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path
