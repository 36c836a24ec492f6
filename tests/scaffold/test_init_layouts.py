"""`init` gives each row its own file, its own stretch of a clip, and its own split."""

import random
from pathlib import Path

import pytest

from sennit.data import read
from sennit.experiment.schema import read_config
from tests.helpers import picture, write_clip, write_rows
from tests.scaffold.test_init import init

IDS = random.Random(0).sample(range(24), 24)


def table(path, header, rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(",".join(map(str, row)) + "\n" for row in [header.split(","), *rows]))


def pictures(folder):
    for n in IDS:
        picture(f"{folder}/{n}.png")


@pytest.mark.parametrize(
    ("header", "chosen", "is_unclear"),
    [
        (",label,id", "id", False),
        (",label,sku", "sku", True),
        ("id,label,image_id", "image_id", False),
        ("left,label,right", "left", True),
    ],
)
def test_the_column_that_names_the_files(cli, header, chosen, is_unclear):
    pictures("set/images")
    table("set/train.csv", header, [(row, row % 2, n) for row, n in enumerate(IDS)])
    data, _, err = init(cli, "set")
    assert (data["fields"]["image"]["path"], "media-unclear" in err) == (f"images/{{{chosen}}}.png", is_unclear)


def test_a_label_that_finds_files_does_not_name_them(cli):
    pictures("set/images")
    table("set/train.csv", "label,sku", [(n % 2, n) for n in range(24)])
    data, _, err = init(cli, "set")
    assert (data["fields"]["image"]["path"], "media-unclear" in err) == ("images/{sku}.png", False)


@pytest.mark.parametrize("cell", ["{}", "{}.png"])
def test_each_split_has_the_pictures_in_its_own_folder(cli, cell):
    for split in ("train", "val", "test"):
        table(f"set/{split}.csv", "id,label", [(cell.format(n), n % 2) for n in IDS])
    pictures("set/train_images")
    pictures("set/test_images")
    data, out, _ = init(cli, "set")
    name = "{id}.png" if cell == "{}" else "{id}"
    assert (data["fields"]["image"]["path"], data["val"]) == (f"train_images/{name}", "set/val.csv")
    assert data["test"] == {"path": "set/test.csv", "fields": {"image": {"path": f"test_images/{name}"}}}
    assert f"'source.fields.image.path=test_images/{name}'" in out
    assert read_config("config.yaml")[0].data.test.fields["image"]["path"] == f"test_images/{name}"


@pytest.mark.parametrize(
    ("header", "task"), [("video,start,end,label", "classify"), ("video,start_time,end_time,caption", "contrastive")]
)
def test_the_times_of_segments(cli, header, task):
    clip = write_clip("a.mp4", [0, 0.04])
    table("t.csv", header, [(clip, n % 3, n % 3 + 0.5, f"a thing of kind {n % 2}") for n in range(12)])
    data, out, _ = init(cli, "t.csv")
    assert [data["fields"]["video"][key] for key in ("start", "end")] == header.split(",")[1:3]
    assert (f"task: {task}" in out, "left out" in out) == (True, False)


def test_a_column_of_splits(cli):
    named = ["train"] * 6 + ["dev"] * 3 + ["Test"] * 2 + ["extra"]
    table("t.csv", "text,kind,Split", [(f"a fine thing {n}", n % 2, split) for n, split in enumerate(named)])
    data, out, err = init(cli, "t.csv")
    settings = read_config("config.yaml")[0].data
    assert [len(read(source)) for source in (settings.train, settings.val, settings.test)] == [6, 3, 2]
    assert (data["fields"]["label"], "left out" in out) == ({"column": "kind"}, False)
    assert '"extra" in 1 row' in err


def test_all_parts_of_a_split_are_read_or_named(cli):
    rows = [(f"a fine thing {n}", n % 2) for n in range(6)]
    for name in ("parts/train_part1", "parts/train_part2", "two/train", "two/train_more"):
        table(f"{name}.csv", "text,label", rows)
    assert "files-aside" not in init(cli, "parts")[2]
    assert len(read(read_config("config.yaml")[0].data.train)) == 12
    assert "train_more.csv: is not read, since another file was chosen" in " ".join(
        cli("init", "two", "-o", "b.yaml")[2].split()
    )


def test_a_data_set_inside_the_data_folder_of_mmf(cli):
    home = Path("mmf/datasets/memes/defaults")
    pictures(home / "images")
    (home / "annotations").mkdir()
    write_rows(home / "annotations/train.jsonl", [{"img": f"{n}.png", "label": n % 2} for n in IDS])
    data, _, _ = init(cli, "mmf")
    assert (data["train"], data["fields"]["image"]["path"]) == (f"{home}/annotations/train.jsonl", "../images/{img}")
    Path("mmf/datasets/other/defaults/annotations").mkdir(parents=True)
    status, _, err = cli("init", "mmf", "-o", "b.yaml")
    assert (status, "several data sets" in err) == (2, True)


@pytest.mark.parametrize("home", ["top/memes", "top/mmf/data/datasets/memes/defaults"])
def test_a_data_set_further_down_is_found(cli, home):
    pictures(f"{home}/images")
    write_rows(f"{home}/annotations/train.jsonl", [{"img": f"{n}.png", "label": n % 2} for n in IDS])
    assert init(cli, "top")[0]["train"] == f"{home}/annotations/train.jsonl"


@pytest.mark.parametrize("folders", [["images"], ["images/train", "images/val"], ["images", "masks"], ["train/images"]])
def test_one_folder_of_pictures_is_no_set_of_classes(cli, folders):
    for folder in folders:
        pictures(f"set/{folder}")
    Path("set/labels").mkdir()
    Path("set/labels/0.txt").write_text("0 0.5 0.5 0.1 0.1")
    status, _, err = cli("init", "set")
    assert (status, "init-unclear" in err, Path("config.yaml").exists()) == (2, True, False)


def test_a_folder_that_no_split_reads_is_named(cli):
    for split in ("train", "val", "extra"):
        for label in "ab":
            picture(f"set/{split}/{label}/1.png")
    assert "extra: is not read, since it was not chosen" in init(cli, "set")[2]


def test_a_config_with_a_secret_is_private(cli):
    write_rows("t.jsonl", [{"text": f"a fine thing {n}", "label": n % 2, "page": "a"} for n in range(6)])
    init(cli, "t.jsonl", "source.where.page.not=https://me:s3cr3t@example.invalid/")
    assert Path("config.yaml").stat().st_mode & 0o777 == 0o600
