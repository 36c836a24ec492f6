import os
import unicodedata
from pathlib import Path

import pytest
from braceexpand import braceexpand

from sennit.data import Media, read
from sennit.data.io import expanding, patterns, similar_names
from tests.helpers import refused, write_rows


def touch(*paths):
    for path in paths:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(path)


def split_accents(text):
    return unicodedata.normalize("NFD", text)


@pytest.mark.parametrize("folder", ["data [2024]", "{a,b}", "v{1..3}", "one { only", "what?", "${home}"])
def test_a_folder_that_exists_is_no_pattern(folder):
    files = [write_rows(f"{folder}/part [x]/{n}.jsonl", [{"n": n}]) for n in range(3)]
    write_rows("data 2/part x/9.jsonl", [{"n": 9}])
    for pattern in ("*.jsonl", "{0..2}.jsonl", "[0-2].jsonl", "{0,{1,2}}.json?"):
        assert expanding.expand(f"{folder}/part [x]/{pattern}") == files
    assert [row["n"] for row in read(f"{folder}/**/*.jsonl")] == [0, 1, 2]
    assert refused("source-missing", read, f"{folder}/part [x]/{{2..3}}.jsonl").file.endswith("/3.jsonl")


def test_accents_match_in_each_part_of_a_path():
    stored = f"données/{split_accents('été')}/noël/{split_accents('café')}.jsonl"
    touch(stored)
    for written in ("données/été/noël/café.jsonl", split_accents(stored)):
        assert Media.of(written, "").read() == stored.encode()
        for pattern in (
            written,
            written.replace(".jsonl", ".*"),
            "données/*/noël/café.*",
            "données/été/*/{café,café}*",
        ):
            assert all(Path(found).samefile(stored) for found in expanding.expand(pattern))


@pytest.mark.parametrize(
    "pattern",
    ["a", "{1..10..3}{b,,c}", "{9..-2}x{a..e}", "{a,{1..4}{x,y},{z}}", "{{1..3}}", "a,b{01..12..0}", "{Z..a}"],
)
def test_names_are_counted_as_they_expand(pattern):
    assert patterns.count_names(pattern) == len(list(braceexpand(pattern, escape=False)))


@pytest.mark.parametrize(
    "pattern",
    ["{0..1000000}", "{0..999}/{0..999}{a,b}", "{a,{0..999999}}", "{a,b}" * 64, "{a," * 5000, f"{{0..{'9' * 5000}}}"],
    ids=lambda pattern: pattern[:24],
)
def test_too_many_names_are_refused(pattern):
    for start in ("", "http://127.0.0.1:9/"):
        assert "1,000,000" in refused("limit-braces", expanding.expand, f"{start}{pattern}.tar").message


def test_under_the_limit_the_first_missing_name_ends_the_search(monkeypatch):
    looked_at, lexists = [], os.path.lexists
    monkeypatch.setattr(os.path, "lexists", lambda path: looked_at.append(path) or lexists(path))
    assert refused("source-missing", expanding.expand, "{000..999}-{000..999}.tar").file == "000-000.tar"
    assert len(looked_at) < 20


@pytest.mark.parametrize(
    ("stored", "written", "cause"),
    [
        ("set/images/1.JPG", "images/1.jpg", "upper and lower case"),
        ("set/Images/1.jpg", "images/1.jpg", "upper and lower case"),
        ("set/images/1.png", "images/1.jpg", "another extension"),
        ("set/images/1.jpg.jpg", "images\\1.jpg", "another extension"),
        ("set/images/1.jpg", "images/1", "another extension"),
        ("set/images/0001.jpg", "images/1.jpg", "leading zeros"),
        ("set/images/COCO_val2014_001.jpg", "images/1.jpg", "similar name"),
        ("set/image/1.jpg", "images/1.jpg", "similar name"),
        ("set/images/1.jpg", "1.jpg", "another folder"),
        ("set/images/train/1.jpg", "1.jpg", "another folder"),
        ("set/1.jpg", "images/1.jpg", "another folder"),
        ("images/train/1.jpg", "images/train/1.jpg", "another folder"),
        ("set/images/1.jpg", "/no/such/home/images/1.jpg", "another folder"),
        ("set/images/1.jpg", "C:\\Users\\ann\\1.jpg", "another folder"),
    ],
)
def test_a_missing_file_names_its_near_match(stored, written, cause, monkeypatch):
    Path("work/set").mkdir(parents=True)
    monkeypatch.chdir("work")
    touch(stored)
    message = refused("media-missing", Media.of(written, str(Path("set").absolute())).read).message
    assert f"but {stored} does" in message
    assert cause in message


def test_a_missing_file_names_its_cause(monkeypatch):
    touch("work/set/images/2.jpg", "work/set/images/1.txt", "work/set/images/3.jpg/inside")
    monkeypatch.chdir("work")
    Path("set/images/4.jpg").symlink_to("gone.jpg")
    Path("set/mount").symlink_to("unplugged")
    expected = {
        "images/1.jpg": "does not exist.",
        "images/3.jpg": "is a folder, not a file.",
        "images/4.jpg": 'is a broken link to "gone.jpg".',
        "mount/5.jpg": 'does not exist: set/mount is a broken link to "unplugged".',
        "frames/a/5.jpg": 'does not exist: there is no folder "frames" in set.',
        "images/2.jpg/5.jpg": "does not exist: set/images/2.jpg is a file, not a folder.",
    }
    for written, cause in expected.items():
        assert refused("media-missing", Media.of(written, "set").read).message == f"set/{written} {cause}"
    assert len(refused("media-missing", Media.of("a caption, not a path\n" * 99, "set").read).message) < 240
    assert refused("source-missing", read, "set/Images").fix == 'did you mean "images"?'


def test_a_folder_is_listed_once_for_all_its_missing_files(monkeypatch):
    touch(*(f"set/{n}.png" for n in range(30)))
    listed, listdir = [], os.listdir
    monkeypatch.setattr(similar_names, "_SMALL_FOLDER", 10)
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    for n in range(60):
        touch(f"set/downloaded-{n}")
        assert (f"{n}.png" in refused("media-missing", Media.of(f"{n}.jpg", "set").read).message) == (n < 30)
    assert listed == ["set"]


def replace_keeping_times(path, text):
    before = Path(path).stat()
    Path(path).write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_file_with_the_same_size_and_time_is_noticed():
    Path("a.csv").write_text("text,label\na,1\n")
    assert read("a.csv")[0]["label"] == "1"
    replace_keeping_times("a.csv", "text,label\na,0\n")
    assert read("a.csv")[0]["label"] == "0"

    Path("a.jpg").write_text("one")
    version, changed_at = Media("a.jpg").version(), Path("a.jpg").stat().st_ctime_ns
    assert Media("a.jpg").version() == version
    while Path("a.jpg").stat().st_ctime_ns == changed_at:  # Until the file system's clock has ticked.
        replace_keeping_times("a.jpg", "two")
    assert Media("a.jpg").version() != version
