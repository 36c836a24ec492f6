import base64
import pickle
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pytest
import torch

from sennit.data import ArrayField, AudioField, Loader, RegionsField, VideoField
from tests.helpers import refused, write_clip

FEATURES = {n: np.random.default_rng(n).random((count, 8), np.float32) for n, count in ((9, 3), (12, 2))}
BOXES = {n: np.tile(np.float32([20, 10, 100, 50]), (len(own), 1)) for n, own in FEATURES.items()}
NAMES = {n: f"COCO_val2014_{n:012d}" for n in FEATURES}


def info(n):
    return {"bbox": BOXES[n], "num_boxes": len(BOXES[n]), "image_width": 200, "image_height": 100}


def npy_folder():
    Path("f").mkdir()
    for n, own in FEATURES.items():
        np.save(f"f/{NAMES[n]}.npy", np.concatenate([own, np.zeros((2, 8), np.float32)]))
        np.save(f"f/{NAMES[n]}_info.npy", info(n))
    return "f"


def lmdb_file(subdir=False):
    with lmdb.open("f.lmdb", subdir=subdir) as store, store.begin(write=True) as writing:
        writing.put(b"keys", pickle.dumps([f"val/{name}".encode() for name in NAMES.values()]))
        for n, own in FEATURES.items():
            writing.put(f"val/{NAMES[n]}".encode(), pickle.dumps({"features": own, **info(n)}))
    return "f.lmdb"


def tsv(middle=("200", "100")):
    lines = [
        [str(n), *middle, str(len(own)), *(base64.b64encode(a).decode() for a in (BOXES[n], own))]
        for n, own in FEATURES.items()
    ]
    Path("f.tsv").write_text("".join("\t".join(line) + "\n" for line in lines))
    return "f.tsv"


def hdf5(layout):
    with h5py.File("f.h5", "w") as file:
        if layout == "per image":
            for n, own in FEATURES.items():
                file[f"{n}_features"], file[f"{n}_boxes"] = own, BOXES[n]
        else:
            join = np.concatenate if layout == "ragged" else lambda arrays: np.stack([each[:2] for each in arrays])
            file["image_features"], file["image_bb"] = join(list(FEATURES.values())), join(list(BOXES.values()))
            if layout == "ragged":
                file["pos_boxes"] = [[0, 3], [3, 5]]
            Path("f_imgid2idx.pkl").write_bytes(pickle.dumps({9: 0, 12: 1}, protocol=2))
    return "f.h5"


def first(rows, **fields):
    return next(iter(Loader(rows, fields, 8, max_bad_rows=0, workers=0)))


LAYOUTS = {
    "npy": npy_folder,
    "lmdb file": lmdb_file,
    "lmdb folder": lambda: lmdb_file(True),
    "bottom-up tsv": tsv,
    "lxmert tsv": lambda: tsv(("100", "200", "", "", "", "")),
    **{f"hdf5 {layout}": lambda layout=layout: hdf5(layout) for layout in ("fixed", "ragged", "per image")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_region_layout(layout):
    field = RegionsField("image", file=LAYOUTS[layout]())
    batch = first([{"image": f"{NAMES[n]}.jpg"} for n in (12, 9)], regions=field)
    count = 2 if "fixed" in layout else 3
    assert batch["region_mask"].sum(1).tolist() == [2, count]
    assert np.array_equal(batch["region_features"][1], FEATURES[9][:count])
    assert batch["region_boxes"][0, 0].tolist() == pytest.approx(
        [0.2, 0.2, 1, 1] if "hdf5" in layout else [0.1, 0.1, 0.5, 0.5]
    )
    assert torch.equal(
        first([{"image": NAMES[12]}], regions=pickle.loads(pickle.dumps(field)))["region_features"][0],
        batch["region_features"][0, :2],
    )
    refused("media-missing", first, [{"image": "7.jpg"}], regions=field)


@pytest.mark.parametrize(
    ("array", "code"),
    [
        (np.full((2, 8), np.nan), "features-nonfinite"),
        (np.ones((0, 8)), "features-empty"),
        (np.ones((2, 5)), "features-width"),
    ],
)
def test_bad_features_are_named_by_row(array, code):
    np.save("good.npy", FEATURES[9])
    np.save("bad.npy", array)
    assert (
        refused(
            code, first, [{"regions": f"{name}.npy"} for name in ("good", "good", "bad")], regions=RegionsField()
        ).line
        == 3
    )


def test_arrays():
    np.save("a.npy", [5, 6])
    assert first([{"x": "[1, 2]"}, {"x": "3 4"}, {"x": "a.npy"}], x=ArrayField())["x"].tolist() == [
        [1, 2],
        [3, 4],
        [5, 6],
    ]
    assert first([{"a": "1.5", "b": 2}], x=ArrayField(["a", "b"]))["x"].tolist() == [[1.5, 2]]
    assert first([{"x": [1]}, {"x": [2, 3]}], x=ArrayField())["x_mask"].tolist() == [[1, 0], [1, 1]]
    assert refused("features-width", first, [{"x": [1, 2]}] * 7 + [{"x": [1]}], x=ArrayField()).line == 8
    refused("features-nonfinite", first, [{"x": [1, None]}], x=ArrayField())
    refused("cell-type", first, [{"x": "many"}], x=ArrayField())


def frames(path, row=None, **options):
    field = VideoField(size=None, mean=0, std=1 / 255, **options)
    return first([{"video": path, **(row or {})}], video=field)["pixel_values_videos"][0]


def numbers(video):
    return (video[:, 1, 12:, 12:].mean((1, 2)) / 5).round().int().tolist()


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4")])
def test_frames_are_those_on_show_at_their_times(name, codec):
    path = write_clip(name, np.arange(48) / 25, codec=codec)
    assert numbers(frames(path, frames=5)) == [4, 14, 24, 33, 43]
    assert numbers(frames(path, {"a": "0:01", "b": 1.4}, frames=2, start="a", end="b")) == [27, 32]


def test_short_uneven_and_rotated_clips():
    assert numbers(frames(write_clip("short.mp4", [0, 0.04]), frames=4)) == [0, 0, 1, 1]
    uneven = write_clip("uneven.mkv", [0, 0.1, 0.2, 1.5, 1.6, 1.96])
    assert numbers(frames(uneven, frames=4)) == [2, 2, 2, 4]
    turned = frames(write_clip("phone.mp4", np.arange(5) / 25, rotation=-90), frames=1)[0]
    assert turned.shape == (3, 64, 32)
    assert turned[0, :6, -6:].min() > 200


def test_bad_clips_are_named():
    path = write_clip("a.mp4", np.arange(48) / 25)
    Path("cut.mp4").write_bytes(Path(path).read_bytes()[:900])
    Path("list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    for bad in ("cut.mp4", "list.mp4"):
        refused("media-damaged", frames, bad)
    assert "no sound" in refused("media-damaged", first, [{"audio": path}], audio=AudioField()).message
    refused("clip-window", frames, path, {"a": 9}, start="a")


def test_sound_and_picture_share_a_window():
    path = write_clip("a.mp4", np.arange(50) / 25, tone=lambda time: np.where(time < 1, 500, 3000))
    fields = {
        "video": VideoField("clip", frames=1, size=None, mean=0, std=1 / 255, seconds=0.2),
        "audio": AudioField("clip"),
    }
    batch = first([{"clip": path}] * 8, **fields)
    shown, pitch = numbers(batch["pixel_values_videos"][:, 0]), batch["input_features"][:, 9].argmax(1).tolist()
    assert batch["input_features"].shape == (8, 18, 128)
    clear = [(frame >= 25, band) for frame, band in zip(shown, pitch, strict=True) if abs(frame - 25) > 1]
    assert {is_late for is_late, _ in clear} == {False, True}
    assert all(abs(band - (84.2 if is_late else 26.6)) < 1 for is_late, band in clear)  # 3,000 and 500 Hz in mels
