import io
import json
import pickle
import tarfile
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch

from sennit.data import ArrayField, ImageField, LabelField, Loader, read
from sennit.data.sources.shares import split_off
from sennit.experiment.data import open_all_sources
from tests.helpers import configured, picture, refused, write_rows


def pixels(data, **options):
    return torch.cat([batch["pixel_values"] for batch in Loader(data, {"image": ImageField(size=16, **options)}, 4)])


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


@pytest.fixture
def photos():
    return [picture(f"images/{n}.jpg", seed=n) for n in range(3)]


def test_embedded_images_equal_their_files(photos):
    expected = pixels([{"image": path} for path in photos])
    table = pa.Table.from_pylist([{"image": {"bytes": Path(path).read_bytes(), "path": None}} for path in photos])
    pyarrow.parquet.write_table(table, "a.parquet", row_group_size=2)
    pyarrow.feather.write_feather(table, "a.arrow")
    dataset = datasets.Dataset.from_dict({"image": photos}).cast_column("image", datasets.Image())
    datasets.DatasetDict(train=dataset).save_to_disk("saved")
    for data in ("a.parquet", "a.arrow", dataset, "saved", dataset.to_iterable_dataset(), "images", "images/*.jpg"):
        assert torch.equal(pixels(data), expected), data
    Path("cut.parquet").write_bytes(Path("a.parquet").read_bytes()[:-20])
    refused("file-damaged", lambda: len(read("cut.parquet")))


def test_excel_keeps_ids_and_skips_the_title():
    book = openpyxl.Workbook()
    for row in (["Our products"], [], ["id", "text", "label"], [7, "NA", 1.0], [8, "b", 0]):
        book.active.append(row)
    book.active["A4"].number_format = "000"
    book.save("t.xlsx")
    source = read("t.xlsx")
    assert (source[0], source.place(1).line) == ({"id": "007", "text": "NA", "label": "1"}, 5)


def test_folders_and_plain_text(photos):
    for name in ("pos/1.txt", "neg/2.txt", "unsup/3.txt", "urls.txt", "pos/.DS_Store"):
        Path("imdb", name).parent.mkdir(parents=True, exist_ok=True)
        Path("imdb", name).write_text(f"about {name}")
    assert [(row["label"], row["text"]) for row in read("imdb")] == [
        ("neg", "about neg/2.txt"),
        ("pos", "about pos/1.txt"),
    ]
    for name in ("0", "1", "2", "9"):
        Path(f"images/{name}.txt").write_text(f"caption {name}\n")
    captioned = read("images")
    assert (captioned[1], captioned.findings[0].file) == (
        {"image": "1.jpg", "text": "caption 1"},
        str(Path("images/9.txt")),
    )
    Path("lines.txt").write_text("One, and more words here.\nTwo.\n")
    Path("groups.txt").write_text("One.\nTwo.\n\nThree.\n")
    assert [len(read("lines.txt")), read("groups.txt")[0], read("groups.txt").place(1).line] == [
        2,
        {"text": "One.\nTwo."},
        4,
    ]


def test_caption_layouts_find_their_images(photos):
    expected = pixels([{"image": photos[1]}])
    coco = {"images": [{"id": 5, "file_name": "1.jpg"}], "annotations": [{"image_id": 5, "caption": "a"}]}
    karpathy = {
        "images": [
            {"filename": f"{n}.jpg", "split": s, "sentences": [{"raw": "a"}]} for n, s in enumerate(["train", "val"])
        ]
    }
    Path("coco.json").write_text(json.dumps(coco))
    Path("karpathy.json").write_text(json.dumps(karpathy))
    Path("tokens.txt").write_text("0.jpg#0\tb\n1.jpg#0\ta\n")
    Path("names.txt").write_text("1.jpg\n")
    for source in (
        read("coco.json"),
        read("karpathy.json", where={"split": "val"}),
        read("tokens.txt", names="names.txt"),
    ):
        assert [row["text"] for row in source] == ["a"]
        assert torch.equal(pixels(source), expected)
    assert "stream" in refused("config-value", lambda: read("coco.json", stream=True)).fix


def test_a_folder_of_classes_finds_its_images_as_a_stream_too():
    for n, label in enumerate(["cat", "dog"]):
        picture(f"pets/{label}/{n}.jpg", seed=n)
    assert torch.equal(pixels(read("pets", stream=True)), pixels("pets"))


def test_vqa_joins_by_id_and_reports_orphans():
    picture("val2014/COCO_val2014_000000000042.jpg")
    questions = [{"question_id": n, "image_id": 42, "question": f"q{n}"} for n in (1, 2, 3)]
    notes = [{"question_id": n, "answer_type": "other", "answers": [{"answer": f"a{n}"}] * 10} for n in (2, 1, 9)]
    Path("v2_OpenEnded_mscoco_val2014_questions.json").write_text(json.dumps({"questions": questions}))
    Path("v2_mscoco_val2014_annotations.json").write_text(json.dumps({"annotations": notes}))
    source = read("v2_OpenEnded_mscoco_val2014_questions.json")
    assert (source[0]["text"], source[0]["answers"], source[0]["image"]) == (
        "q1",
        ["a1"] * 10,
        "val2014/COCO_val2014_000000000042.jpg",
    )
    assert refused("join-orphan", source.__getitem__, 2).line == 3
    assert source.findings[0].code == "join-orphan"


class Evil:
    def __reduce__(self):
        return Path.touch, (Path("was-run").absolute(),)


def test_an_imdb_is_read_without_running_code():
    rows = [
        {"version": 1},
        {"image_id": 1, "question_str": "q", "feature_path": "1.npy", "valid_answers": ["a"], "box": np.ones(2)},
    ]
    np.save("imdb.npy", np.array(rows, dtype=object))
    (row,) = read("imdb.npy")
    assert (row["text"], row["answers"], row["regions"], row["box"]) == ("q", ["a"], "1.npy", [1, 1])
    np.save("evil.npy", np.array([Evil()], dtype=object))
    refused("pickle-refused", lambda: len(read("evil.npy")))
    Path("rows.pkl").write_bytes(pickle.dumps([Evil()]))
    refused("format-unknown", read, "rows.pkl")
    assert not Path("was-run").exists()


def test_shards_are_indexed_by_key(photos):
    images = [(f"d/{n}.jpg", Path(path).read_bytes()) for n, path in enumerate(photos)]
    apart = [*images, ("d/1.txt", b"one"), ("d/0.txt", b"zero"), ("d/0.json", b'{"w": 3}')]
    write_tar("s-00.tar", apart)
    write_tar("s-01.tar", apart[3:])
    write_tar("z.tar.gz", apart, "w:gz")
    source = read("s-{00..01}.tar")
    assert (len(source), source[0]["text"], source[0]["json"], source[1]["text"]) == (5, "zero", {"w": 3}, "one")
    assert source.findings[0].code == "sample-incomplete"
    assert torch.equal(pixels("s-00.tar"), pixels("images"))
    assert torch.equal(pixels("z.tar.gz"), pixels("images"))
    refused("tar-unsafe", lambda: len(read(write_tar("bad.tar", [("../x.txt", b"x")]))))
    for size in (2000, 512 + 512 * -(-len(images[0][1]) // 512)):
        Path("cut.tar").write_bytes(Path("s-00.tar").read_bytes()[:size])
        refused("file-damaged", lambda: len(read("cut.tar")))


def test_shards_are_read_in_runs_and_each_sample_comes_once():
    write_tar("big.tar", [(f"{n}.cls", str(n % 2).encode()) for n in range(5000)])
    ids = [n for batch in Loader("big.tar", {"label": LabelField()}, 100, shuffle=True) for n in batch.ids]
    assert sorted(ids) == list(range(5000))
    assert len({n // 32 for n in ids[:2000]}) <= 64
    assert max(ids[:100]) - min(ids[:100]) > 3000


def test_where_explode_and_join():
    write_rows(
        "a.jsonl",
        [
            {"k": 1, "caps": ["x", "y"], "m": {"n": 5}},
            {"k": 2, "caps": ["z"], "m": {"n": 1}},
            {"k": 3, "caps": ["w"], "m": {"n": 9}},
        ],
    )
    Path("b.csv").write_text("key,label\n2.0,cat\n1,dog\n7,fox\n")
    assert [row["k"] for row in read("a.jsonl", where={"m.n": {"min": 2}, "k": {"not": 3}})] == [1]
    source = read("a.jsonl", explode="caps", join={"path": "b.csv", "on": "k", "to": "key"})
    assert [(source[n]["caps"], source[n]["label"], source.place(n).line) for n in range(3)] == [
        ("x", "dog", 1),
        ("y", "dog", 1),
        ("z", "cat", 2),
    ]
    assert [(each.file, each.line) for each in source.findings] == [("a.jsonl", 3), ("b.csv", 4)]
    refused("join-orphan", source.__getitem__, 3)
    refused("column-missing", read, "a.jsonl", where={"kk": 1})
    refused("source-empty", read, "a.jsonl", where={"k": 8})


def test_a_mix_keeps_its_shares_and_its_own_columns():
    small = read(write_rows("a.jsonl", [{"x": [-n]} for n in range(1, 11)]), weight=3)
    large = read(write_rows("b.jsonl", [{"y": [n]} for n in range(390)]), weight=1, fields={"x": {"column": "y"}})
    batches = [batch["x"].flatten().tolist() for batch in Loader([small, large], {"x": ArrayField()}, 40, shuffle=True)]
    assert [sum(value < 0 for value in batch) for batch in batches] == [30] * 10
    assert set(Counter(value for batch in batches for value in batch if value < 0).values()) == {30}


@pytest.mark.parametrize(("rows", "held"), [(2, 1), (4, 1), (5, 2), (8, 2), (14, 2), (30, 3), (1000, 100)])
def test_a_share_has_its_size_in_a_small_table_too(rows, held):
    source = read([{"text": f"good {n}"} for n in range(rows)])
    assert list(map(len, split_off(source, "10%", str, None))) == [rows - held, held]


def test_a_share_keeps_each_image_on_one_side(tmp_path):
    def sides(folder, seed=0):
        rows = [{"image": f"{n // 5}.jpg", "text": "a", "label": n % 2} for n in range(200)]
        data = {
            "train": write_rows(f"{folder}/t.jsonl", rows),
            "val": "20%",
            "fields": {"text": {}, "image": {}, "label": {}},
        }
        sources = open_all_sources(configured({"task": "classify", "seed": seed, "data": data}))
        return [[row["image"] for row in sources[split][0]] for split in ("train", "val")]

    train, val = sides("here")
    assert (len(train), len(val)) == (160, 40)
    assert not set(train) & set(val)
    assert sides("moved", seed=5)[1] == val
