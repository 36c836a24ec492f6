from pathlib import Path

import av
import numpy as np
import pytest

from sennit.api.identifying import Identities
from sennit.data import AudioField, Loader, Sample, VideoField, read
from tests.data.fields.clips.clip_files import RATE, number_of, numbered, write
from tests.helpers import refused

EVEN = list(range(60))
UNEVEN = [number for number in EVEN if not (10 <= number < 28 or number in (40, 41, 53, 54, 55))]
B_FRAMES = {"x264-params": "b-adapt=0:scenecut=0"}
CODECS = {
    "h264": ("libx264", B_FRAMES),
    "open-gop": ("libx264", {"x264-params": "b-adapt=0:scenecut=0:open-gop=1:keyint=10"}),
    "intra-refresh": ("libx264", {"x264-params": "intra-refresh=1:keyint=10:bframes=0"}),
    "hevc": ("libx265", {"x265-params": "log-level=none:keyint=10:b-adapt=0:scenecut=0:pools=none"}),
    "av1": ("libsvtav1", {"preset": "12"}),
    "vp9": ("libvpx-vp9", {"cpu-used": "8"}),
    "mpeg2": ("mpeg2video", {"bf": "2", "qmax": "3"}),
    "mpeg4": ("mpeg4", {"bf": "2", "qmax": "3"}),
    "mjpeg": ("mjpeg", {}),
    "gif": ("gif", {}),
    "wmv": ("wmv2", {"qmax": "3"}),
}


def batch_of(rows, **fields):
    return next(iter(Loader(rows, fields, len(rows), workers=0, max_bad_rows=0)))


def pictures(path, frames, windows=((None, None),), **options):
    """[windows, frames, height, width, 3]"""
    field = VideoField(size=None, mean=0, std=1 / 255, frames=frames, start="from", end="to", **options)
    rows = [{"video": path, "from": start, "to": end} for start, end in windows]
    return batch_of(rows, video=field)["pixel_values_videos"].round().byte().permute(0, 1, 3, 4, 2).numpy()


def numbers(path, frames, start=None, end=None):
    return [number_of(picture) for picture in pictures(path, frames, [(start, end)])[0]]


def full_decode(path):
    with av.open(path) as clip:
        return {number_of(pixels): pixels for pixels in (f.to_ndarray(format="rgb24") for f in clip.decode(video=0))}


def assert_equals_a_full_decode(path, written):
    decoded = full_decode(path)
    assert list(decoded) == written
    ticks = range(written[0], written[-1] + 1)
    on_show = np.stack([decoded[max(number for number in written if number <= tick)] for tick in ticks])
    assert np.array_equal(pictures(path, len(ticks))[0], on_show)
    windows = [(at / RATE, (at + 1) / RATE) for at in range(len(ticks))]
    assert np.array_equal(pictures(path, 1, windows)[:, 0], on_show)


@pytest.mark.parametrize(
    "name",
    [
        *("h264.mp4", "h264.ts", "h264.flv", "h264.avi", "open-gop.mp4", "open-gop.mkv", "open-gop.ts", "open-gop.avi"),
        *("intra-refresh.mp4", "hevc.mp4", "hevc.ts", "av1.mp4", "av1.webm", "vp9.webm", "mpeg2.ts", "mpeg4.avi"),
        *("mjpeg.avi", "gif.gif", "wmv.wmv"),
    ],
)
def test_frames_at_uneven_times_are_those_of_a_full_decode(name):
    assert_equals_a_full_decode(write(name, UNEVEN, *CODECS[name.partition(".")[0]]), UNEVEN)


@pytest.mark.parametrize("name", ["mpeg2.mpg", "mpeg2.m2v", "h264.h264"])
def test_streams_with_few_times_or_none(name):
    assert_equals_a_full_decode(write(name, EVEN, *CODECS[name.partition(".")[0]]), EVEN)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv"])
def test_times_count_from_the_start_of_the_clip(name):
    assert_equals_a_full_decode(write(name, UNEVEN, options=B_FRAMES, first=5000), UNEVEN)


def test_long_pauses_in_an_avi_are_no_damage():
    assert numbers(write("a.avi", [0, 20, 40, 60], options=B_FRAMES), 8)[::7] == [0, 60]


def test_an_edit_list_hides_frames():
    assert_equals_a_full_decode(write("a.mp4", EVEN, options=B_FRAMES, first=-5), EVEN[5:])


@pytest.mark.parametrize(
    ("name", "muxer"), [("a.mkv", {"live": "1"}), ("a.mp4", {"movflags": "frag_keyframe+empty_moov"})]
)
def test_a_recording_that_states_no_length(name, muxer):
    assert_equals_a_full_decode(write(name, UNEVEN, options=B_FRAMES, muxer=muxer), UNEVEN)


def test_a_broadcast_that_was_joined_midway():
    whole = Path(write("a.ts", EVEN, options=B_FRAMES)).read_bytes()
    Path("late.ts").write_bytes(whole[188 * 20 :])
    assert numbers("late.ts", 48) == EVEN[12:]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_frames_span_the_picture_and_not_the_sound(name):
    write(name, range(20), first=15, sound=(0, 8))
    assert numbers(name, 4) == [2, 7, 12, 17]
    assert numbers(name, 2, 2.0, 3.0) == [7, 12]
    refused("clip-window", numbers, name, 2, 5, 6)


def test_a_stretch_is_drawn_from_the_picture_for_both_fields():
    write("a.mp4", range(40), sound=(2, 12))
    video = VideoField("clip", frames=1, size=None, mean=0, std=1 / 255, seconds=0.2)
    batch = batch_of([{"clip": "a.mp4"}] * 24, video=video, audio=AudioField("clip"))
    shown = np.array([number_of(frames[0].permute(1, 2, 0)) for frames in batch["pixel_values_videos"]])
    is_loud = batch["input_features"][:, 9].amax(1).numpy() > 1
    is_clear = abs(shown - 20) > 1
    assert 0 < is_loud.sum() < len(shown)
    assert np.array_equal(is_loud[is_clear], shown[is_clear] >= 20)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_turned_and_mirrored_as_a_player_shows_them(degrees, mirrored):
    write("a.mp4", [37], options={"crf": "4"}, display={"degrees": degrees, "hflip": mirrored})
    expected = np.rot90(numbered(37), degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(pictures("a.mp4", 1)[0, 0].astype(int) - expected).mean() < 3


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "h264.ts", "mpeg4.avi"])
def test_a_segment_is_read_without_decoding_what_lies_before_it(name, monkeypatch):
    from sennit.data.fields.clips import frames

    decoded, decoder = [], frames._decoder

    class Counting:
        def __init__(self, *arguments):
            self.__dict__["inner"] = decoder(*arguments)

        def __getattr__(self, key):
            return getattr(self.inner, key)

        def decode(self, packet):
            decoded.append(packet)
            return self.inner.decode(packet)

    monkeypatch.setattr(frames, "_decoder", Counting)
    assert numbers(write(name, range(250), *CODECS[name.partition(".")[0]]), 2, 22, 23) == [222, 227]
    assert 0 < len(decoded) < 50


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "h264.flv", "av1.webm", "mjpeg.avi", "gif.gif"])
def test_a_clip_that_is_cut_short_is_named_but_its_start_can_be_used(name):
    muxer = {"movflags": "faststart"} if name.endswith("mp4") else None
    whole = Path(write(name, EVEN, *CODECS[name.partition(".")[0]], muxer=muxer)).read_bytes()
    Path(name).write_bytes(whole[: len(whole) * 3 // 4])
    for window in ((None, None), (5.5, 5.9)):
        assert "cut short" in refused("media-damaged", numbers, name, 8, *window).message
    assert numbers(name, 2, 0, 1) == [2, 7]


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "mpeg4.avi"])
def test_damage_within_a_clip_is_named(name):
    content = bytearray(Path(write(name, EVEN, *CODECS[name.partition(".")[0]])).read_bytes())
    with av.open(name) as clip:
        keyframe = bytes([packet for packet in clip.demux() if packet.is_keyframe][2])
    at = content.index(keyframe) + len(keyframe) // 2
    content[at : at + len(keyframe) // 3] = bytes(len(keyframe) // 3)
    Path(name).write_bytes(content)
    refused("media-damaged", numbers, name, 60)
    assert numbers(name, 2, 5, 6) == [52, 57]


def test_joined_recordings_whose_times_start_again_are_named():
    Path("twice.ts").write_bytes(Path(write("a.ts", EVEN)).read_bytes() * 2)
    assert "times start again" in refused("media-damaged", numbers, "twice.ts", 8).message


@pytest.mark.parametrize(("content", "cause"), [(b"", "empty"), (b"<!DOCTYPE html><p>Gone</p>", "a web page")])
def test_a_file_that_is_no_clip_says_what_it_is(content, cause):
    Path("a.mp4").write_bytes(content)
    assert cause in refused("media-damaged", numbers, "a.mp4", 1).message


def test_max_pixels_limits_frames():
    write("a.mp4", range(3))
    assert pictures("a.mp4", 1, max_pixels=64 * 64).shape == (1, 1, 64, 64, 3)
    refused("limit-pixels", pictures, "a.mp4", 1, max_pixels=64 * 64 - 1)


def test_a_second_clip_column_is_named(caplog):
    write("a.mp4", range(3))
    batch_of([{"left": "a.mp4", "right": "a.mp4"}], video=VideoField(["left", "right"], size=8))
    assert "`column[1]`" in caplog.text


def test_an_end_far_past_the_clip_is_named_as_it_was_written(caplog):
    write("a.mp4", range(20))
    assert numbers("a.mp4", 2, 0, 2.5) == numbers("a.mp4", 2)
    assert not caplog.text
    assert numbers("a.mp4", 2, 0, 1500) == numbers("a.mp4", 2)
    assert "from 0 s to 1500 s is cut short" in caplog.text
    assert "from 500 s to 1500 s" in refused("clip-window", numbers, "a.mp4", 2, 500, 1500).message


@pytest.mark.parametrize("column", ["video", "video_id"])
def test_the_predictions_for_segments_carry_their_times(column):
    rows = [{column: "a.mp4", "from": start, "to": start + 1} for start in (0, 1)]
    source = read(rows)
    identities = Identities(source, {"video": VideoField(column=column, start="from", end="to")}, [])
    found = [identities.of(Sample(row, source, row)) for row in (0, 1)]
    assert [list(identity.values()) for identity in found] == [list(row.values()) for row in rows]
