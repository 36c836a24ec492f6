"""What a source is offered is read, or named in a finding."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
from PIL import Image

from sennit.data import read
from tests.helpers import refused

RUN_SUMMARY = json.dumps({"format": 1, "id": "0123456789ab", "status": "finished"})


def put(path, content="x"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() in (".jpg", ".heic"):
        Image.new("RGB", (8, 8)).save(path, "JPEG")
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return str(path)


def said(source):
    return {finding.code: finding.severity for finding in source.findings}


@pytest.fixture
def pets():
    for name in ("cat/1.jpg", "cat/2.jpg", "dog/3.jpg"):
        put(f"pets/{name}")


def test_files_of_another_kind_are_counted_and_can_be_let_in(pets):
    assert read("pets").findings == []
    put("pets/cat/4.HEIC"), put("pets/dog/5.heic")
    (finding,) = read("pets").findings
    assert (finding.code, finding.file) == ("files-unread", str(Path("pets/cat/4.HEIC")))
    assert "2 .heic" in finding.message and "image_extensions: [heic]" in finding.fix
    whole = read("pets", image_extensions="heic")
    assert (len(whole), whole.findings) == (5, [])


def test_paperwork_is_only_noted_and_a_table_beside_pictures_is_warned_of(pets):
    put("pets/README.txt"), put("pets/urls.txt"), put("pets/.DS_Store")
    assert said(read("pets")) == {"files-aside": "info"}
    put("pets/labels.csv", "a,b\n1,2\n")
    assert said(read("pets"))["table-unread"] == "warning"


def test_a_shard_in_another_format_is_named():
    put("shards/0.jsonl", '{"a": 1}\n'), put("shards/1.jsonl", '{"a": 2}\n'), put("shards/2.csv", "a\n3\n")
    (finding,) = read("shards").findings
    assert (finding.code, finding.file) == ("files-unread", str(Path("shards/2.csv")))


@pytest.mark.parametrize("pattern", ["pets", "pets/**/*.jpg"])
@pytest.mark.parametrize(("target", "code"), [("..", "link-loop"), ("../..", "link-loop"), ("../dog", "link-repeated")])
def test_links_give_no_picture_twice(pets, pattern, target, code):
    Path("pets/cat/link").symlink_to(target)
    source = read(pattern)
    assert ([row["label"] for row in source], said(source)) == (["cat", "cat", "dog"], {code: "warning"})


def test_a_link_to_other_data_is_followed_and_a_broken_one_named(pets):
    put("elsewhere/4.jpg")
    Path("pets/fox").symlink_to("../elsewhere")
    Path("pets/dog/gone.jpg").symlink_to("nothing.jpg")
    source = read("pets")
    assert (source[3]["label"], len(source), said(source)) == ("fox", 4, {"link-broken": "warning"})


@pytest.mark.parametrize("pattern", ["shards", "shards/**/*.jsonl"])
def test_a_run_or_the_cache_inside_the_data_is_no_data(pattern, monkeypatch):
    monkeypatch.setenv("SENNIT_CACHE", "shards/cache")
    put("shards/0.jsonl", '{"a": 1}\n'), put("shards/1.jsonl", '{"a": 2}\n')
    before = read(pattern).fingerprint
    put("shards/runs/a/summary.json", RUN_SUMMARY), put("shards/runs/a/metrics.jsonl", '{"step": 1}\n')
    assert (read(pattern).fingerprint, said(read(pattern))) == (before, {"run-inside-data": "info"})


def test_a_source_in_another_process_outlives_the_cache(cold_cache):
    source = read(put("t.csv", "a,b\n1,2\n"))
    assert len(source) == 1
    sent = pickle.dumps(source)
    shutil.rmtree(cold_cache)
    assert pickle.loads(sent)[0] == {"a": "1", "b": "2"}


def test_a_stray_blank_line_makes_no_paragraphs():
    lines = [f"Review {n}.\n" for n in range(400)]
    stray = read(put("a.txt", "".join([*lines[:300], "\n", *lines[300:]])))
    assert (len(stray), said(stray)) == (400, {"documents-unclear": "warning"})
    assert len(read("a.txt", document="paragraph")) == 2
    articles = read(put("b.txt", "\n".join("".join(lines[at : at + 20]) for at in range(0, 400, 20))))
    assert (len(articles), articles.findings) == (20, [])


PRICES = "id;price;split\n1;12,50;train\n2;1.234;train\n3;0,99;val\n4;;train\n5;ask us;train\n"


@pytest.mark.parametrize("stream", [False, True])
def test_where_compares_numbers_as_they_are_written(stream):
    assert [row["id"] for row in read(put("t.csv", PRICES), where={"price": {"min": 1}}, stream=stream)] == ["1", "2"]
    assert [row["id"] for row in read("t.csv", where={"price": 12.5}, stream=stream)] == ["1"]


def test_where_names_the_rows_that_it_cannot_compare():
    source = read(put("t.csv", PRICES), where={"price": {"min": 1000}})
    assert [row["id"] for row in source] == ["2"]
    assert {(f.code, f.severity, f.line) for f in source.findings} == {
        ("where-empty", "info", 5),
        ("where-uncompared", "warning", 6),
    }
    assert read("t.csv", where={"split": "val", "price": {"max": 5}}).findings == []
    refused("where-uncompared", read, put("u.csv", 'id,price\n1,"1,234"\n'), where={"price": {"min": 1}})


def test_where_names_a_value_that_no_row_has():
    (finding,) = read(put("t.csv", PRICES), where={"split": ["val", "trian"]}).findings
    assert (finding.code, finding.severity, finding.fix) == ("where-unmatched", "warning", 'did you mean "train"?')


@pytest.mark.parametrize(
    ("left", "right", "findings"),
    [
        ("abc", "abc", {}),
        ("aabbc", "abc", {}),
        ("abc", "aabbcc", {"join-repeated": "info"}),
        ("abc", "abcc", {"join-repeated": "warning"}),
        ("aabb", "aabb", {"join-repeated": "warning"}),
    ],
)
def test_keys_that_repeat_in_a_join(left, right, findings):
    put("left.csv", "key,text\n" + "".join(f"{key},t{n}\n" for n, key in enumerate(left)))
    put("right.csv", "key,label\n" + "".join(f"{key},l{n}\n" for n, key in enumerate(right)))
    source = read("left.csv", join={"path": "right.csv", "on": "key"})
    assert said(source) == findings
    assert all(finding.file == "right.csv" for finding in source.findings)


def test_a_joined_column_that_is_passed_over_is_named():
    put("left.csv", "key,label,size\na,old,1\n"), put("right.csv", "key,label,size\na,new,1.0\n")
    (finding,) = read("left.csv", join={"path": "right.csv", "on": "key"}).findings
    assert finding.code == "join-clash" and '"old" here and "new"' in finding.message


QUESTION = {"question_id": 1, "image_id": 9, "question": "What?"}
REPEATS = {
    "a.jsonl": '{"text": "a", "label": 0, "label": 1}\n',
    "b.json": '{"k": {"label": 0}, "k": {"label": 1}}',
    "coco.json": {
        "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 1, "file_name": "b.jpg"}],
        "annotations": [{"image_id": 1, "caption": "c"}],
    },
    "vqa.json": {"questions": [QUESTION, QUESTION]},
}


@pytest.mark.parametrize("name", REPEATS)
def test_keys_that_repeat_in_an_annotation_file(name):
    assert said(read(put(name, REPEATS[name]))) == {"key-repeated": "warning"}


def test_vqa_test_dev_finds_the_images_of_test():
    image = put("vqa/test2015/COCO_test2015_000000000009.jpg")
    source = read(put("vqa/v2_OpenEnded_mscoco_test-dev2015_questions.json", {"questions": [QUESTION]}))
    assert Path("vqa", source[0]["image"]) == Path(image)
