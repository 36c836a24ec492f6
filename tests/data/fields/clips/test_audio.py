import wave
from pathlib import Path

import av
import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from sennit.data import AudioField, Loader, read
from sennit.data.fields.clips.audio import log_mel
from sennit.data.sample import Sample
from tests.data.fields.clips.clip_files import write
from tests.helpers import refused, write_rows


def tone(rate, hertz=440, seconds=0.5):
    return (np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate) / 2).astype(np.float32)


def write_wav(path, samples, rate):
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.rint(samples * 32768).astype("<i2").tobytes())
    return path


def features(rows, **options):
    loader = Loader(rows, {"audio": AudioField(**options)}, 1, workers=0, max_bad_rows=0)
    return next(iter(loader))["input_features"][0].numpy()


def of_cell(cell, **options):
    return features([{"audio": cell}], **options)


@pytest.mark.parametrize(("rate", "points", "mels"), [(16000, 1024, 128), (8000, 512, 64), (44100, 4096, 80)])
def test_bands_are_triangles_on_the_htk_scale(rate, points, mels):
    size = round(rate * 0.025)
    noise = np.random.default_rng(0).normal(0, 0.1, size).astype(np.float32)
    power = np.abs(np.fft.rfft(noise * torch.hann_window(size).numpy(), points)) ** 2
    pitch = 2595 * np.log10(1 + np.fft.rfftfreq(points, 1 / rate) / 700)
    corners = np.linspace(0, pitch[-1], mels + 2)
    bands = np.array([power @ np.interp(pitch, corners[at : at + 3], [0, 1, 0]) for at in range(mels)])
    assert np.allclose(log_mel(noise, rate, mels)[0], (np.log(bands + 1e-6) + 5) / 4.5, atol=1e-4)


def test_bands_that_cover_no_frequency_are_named(caplog):
    cell = {"array": tone(16000), "sampling_rate": 16000}
    of_cell(cell)
    assert not caplog.text
    of_cell(cell, mels=512)
    assert "audio-bands" in caplog.text


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_samples_in_a_cell_equal_the_same_sound_in_a_file(rate):
    whole = np.rint(tone(rate) * 32768).astype(np.int16)
    samples = whole / 32768
    expected = of_cell(write_wav("a.wav", samples, rate))
    channels = np.stack([samples * 1.5, samples * 0.5])
    for array in (samples, samples.tolist(), torch.tensor(samples), whole, whole.tolist(), channels, channels.T):
        for others in ({}, {"path": "gone.wav", "bytes": None}):
            assert np.allclose(of_cell({"array": array, "sampling_rate": rate} | others), expected, atol=1e-4)
    assert np.array_equal(of_cell({"array": None, "path": "a.wav"}), expected)


def test_resampling_keeps_the_pitch_and_removes_what_is_too_high():
    expected = log_mel(tone(16000), 16000, 128)
    found = of_cell({"array": tone(48000) + tone(48000, 13000), "sampling_rate": 48000})
    assert found.shape == expected.shape
    assert np.abs(found - expected)[2:-2].max() < 0.1


def test_samples_from_tables_and_data_sets():
    cell = {"array": tone(22050).tolist(), "sampling_rate": 22050}
    rows = [{"audio": cell, "from": 0.1, "to": 0.3}]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "a.parquet")
    expected = features(rows, start="from", end="to")
    assert len(expected) == 18
    in_memory = datasets.Dataset.from_list(rows)
    for data in ("a.parquet", write_rows("a.jsonl", rows), in_memory, in_memory.with_format("numpy")):
        assert np.allclose(features(data, start="from", end="to"), expected, atol=1e-3)


def test_samples_are_named_grouped_and_cached_by_their_content():
    first, second = np.pad(tone(16000), 100), np.pad(tone(16000, 880), 100)
    sounds = [(first, 16000), (first.tolist(), 16000), (second, 16000), (first, 8000)]
    source = read([{"audio": {"array": array, "sampling_rate": rate}} for array, rate in sounds])
    field = AudioField("audio")
    for name in (field.identity, field.version, field.group):
        names = [name(Sample(row, source, row)) for row in range(len(sounds))]
        assert (names[0] == names[1], len(set(names))) == (True, 3)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ({"array": [0.0, 0.5]}, "no `sampling_rate`"),
        ([0.0, 0.5], "no `sampling_rate`"),
        ({"array": [0.0, 0.5], "sampling_rate": 44.1}, "44.1"),
        ({"array": [0.0, float("nan")], "sampling_rate": 8000}, "nan"),
        ({"array": [0.5, 30000.0], "sampling_rate": 8000}, "30000"),
        ({"array": [0.0, None], "sampling_rate": 8000}, "not samples"),
        ({"array": np.zeros((128, 300)), "sampling_rate": 8000}, "[128, 300]"),
        ({"array": [[0.0], [0.0, 0.5]], "sampling_rate": 8000}, "differ in length"),
    ],
)
def test_cells_that_hold_no_sound_are_named(cell, cause):
    assert cause in refused("cell-type", of_cell, cell).message


def loud_seconds(found):
    loud = np.flatnonzero(found.max(1) > 1.5) / 100
    return loud[0], loud[-1]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.mpg"])
def test_sound_that_starts_late_keeps_its_time(name):
    write(name, range(50), first=100, sound=(12, 14))
    assert loud_seconds(of_cell(name)) == pytest.approx((2, 4), abs=0.04)
    segment = features([{"audio": name, "from": 1.5, "to": 3}], start="from", end="to")
    assert loud_seconds(segment) == pytest.approx((0.5, 1.5), abs=0.04)


def test_lost_sound_is_silence_and_shifts_nothing():
    with av.open(write("a.mkv", range(30), sound=(0, 3))) as whole, av.open("gap.mka", "w") as holed:
        stream = holed.add_stream_from_template(whole.streams.audio[0])
        for packet in whole.demux(audio=0):
            if packet.size and not 1 < packet.pts * packet.time_base < 2:
                packet.stream = stream
                holed.mux(packet)
    found = of_cell("gap.mka")
    assert loud_seconds(found) == pytest.approx((0, 3), abs=0.06)
    assert found[110:190].max() < -1


def test_sound_that_is_cut_short_is_named():
    whole = Path(write_wav("a.wav", tone(16000, seconds=2), 16000)).read_bytes()
    Path("cut.wav").write_bytes(whole[: len(whole) // 2])
    assert "cut short after 1.00 s" in refused("media-damaged", of_cell, "cut.wav").message
    unknown = b"\xff" * 4
    Path("piped.wav").write_bytes(whole[:4] + unknown + whole[8:40] + unknown + whole[44:])
    assert np.array_equal(of_cell("piped.wav"), of_cell("a.wav"))
