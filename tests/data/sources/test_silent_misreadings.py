"""Files that could be read wrongly without a word: each is read right, or the user is told."""

import json
import os
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest

from sennit.data import LabelField, Loader, Media, read
from sennit.data.io import storage
from sennit.errors import BadSample
from tests.helpers import picture, refused, write_rows


def test_joined_columns_clash_though_their_case_differs():
    Path("l.csv").write_text("id,label\n1,a\n2,b\n")
    Path("r.csv").write_text("ID,Label\n1,a\n2,c\n")
    (clash,) = read("l.csv", join={"path": "r.csv", "on": "id"}).findings
    assert (clash.code, clash.severity, clash.file, clash.line) == ("join-clash", "warning", "l.csv", 3)
    assert '"label" is "b" here and "Label" is "c" in r.csv' in clash.message


def test_a_file_that_is_named_twice_is_reported(caplog):
    Path("t.csv").write_text("label\na\nb\n")
    Path("t2.csv").write_text("label\nb\na\n")
    Loader([read("t.csv"), read("t2.csv")], {"label": LabelField()})
    Loader([read("t.csv", where={"label": "a"}), read("t.csv", where={"label": "b"})], {"label": LabelField()})
    assert not caplog.text
    Loader([read("t.csv"), read("t*.csv")], {"label": LabelField()})
    assert "t.csv: is named more than once" in caplog.text
    assert [(found.code, found.file) for found in read(["t.csv", "t*.csv"]).findings] == [("file-repeated", "t.csv")]


def test_read_says_what_it_passes_over_and_the_loader_does_not_repeat_it(caplog):
    Path("t.csv").write_text("label,price\na,2\nb,n/a\nb,3\n")
    rows = read("t.csv", where={"price": {"min": 1}})
    assert caplog.text.count("[where-uncompared]") == 1
    Loader(rows, {"label": LabelField()})
    assert caplog.text.count("[where-uncompared]") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_where_knows_the_names_of_a_class_label(stream):
    features = {"label": {"_type": "ClassLabel", "names": ["neg", "pos", "mixed"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pa.table({"label": [1, 0, 2, 0]}, metadata=metadata), "t.parquet")

    def kept(wanted):
        return [row["label"] for row in read("t.parquet", where={"label": wanted}, stream=stream)]

    assert kept("neg") == kept(0) == [0, 0]
    assert kept(["Pos", 2]) == kept({"not": "neg"}) == [1, 2]
    assert '"neg", "pos", "mixed"' in refused("source-empty", read, "t.parquet", where={"label": "bad"}).fix


def test_a_data_frame_written_by_column_is_read_by_row():
    Path("frame.json").write_text('{"text":{"4":"a","0":"b","2":"caf\\u00e9"},"label":{"4":1,"0":0,"2":null}}')
    expected = [{"text": "a", "label": 1}, {"text": "b", "label": 0}, {"text": "café", "label": None}]
    assert list(read("frame.json")) == expected
    Path("by_id.json").write_text(json.dumps({name: {"0": "x", "1": "y"} for name in "abc"}))
    assert [row["key"] for row in read("by_id.json")] == ["a", "b", "c"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no file modes.")
@pytest.mark.parametrize(
    ("url", "is_private"),
    [("https://me:secret@host.invalid/a.png", True), ("s3://b/a.png?sig=secret", True), ("s3://b/a.png", False)],
)
@pytest.mark.parametrize("slash", ["/", "\\/"])
def test_only_its_owner_can_read_an_index_that_holds_a_secret(cold_cache, url, is_private, slash):
    Path("t.jsonl").write_text(json.dumps({"image": url, "text": "who? me@home"}).replace("/", slash))
    assert read("t.jsonl")[0]["image"] == url
    read("t.jsonl", where={"image": {"not": "a.png"}})
    (index,) = cold_cache.glob("index/*/rows.arrow")
    (survey,) = cold_cache.glob("survey/*/value.json")
    usual = (index.parent / "about.json").stat().st_mode & 0o777
    assert {file.stat().st_mode & 0o777 for file in (index, survey)} == {0o600 if is_private else usual}


@pytest.mark.parametrize("stream", [False, True])
def test_a_shard_without_rows_and_a_value_that_no_row_has_are_named_once(stream, caplog):
    for name, text in {"a": "label\ngood\nbad\n", "b": "", "c": "label\nbad\n"}.items():
        Path(f"part-{name}.csv").write_text(text)
    rows = read("part-*.csv", where={"label": ["god", "bad"]}, stream=stream)
    assert list(rows) == list(rows) == [{"label": "bad"}] * 2
    assert caplog.text.count("part-b.csv: holds no rows.") == caplog.text.count('did you mean "good"?') == 1


def test_a_split_of_a_data_set_that_has_none_is_named():
    dataset = datasets.Dataset.from_list([{"label": 1}])
    assert not read(dataset).findings
    assert "`split` has no effect" in read(dataset, split="test").findings[0].message


def test_the_cache_key_of_a_file_spells_out_no_secret(monkeypatch):
    monkeypatch.setattr(storage, "stamp", lambda location: "1")
    versions = {Media(f"https://me:secret{n}@host.invalid/a.png").version() for n in (1, 2)}
    assert len(versions) == 2
    assert "secret" not in str(versions)


def test_a_missing_table_is_not_sought_in_other_projects(tmp_path, monkeypatch):
    write_rows("other/train.jsonl", [{"a": 1}])
    write_rows("mine/train_old.jsonl", [{"a": 1}])
    monkeypatch.chdir("mine")
    missing = refused("source-missing", read, "train.jsonl")
    assert (missing.message, missing.fix) == ("does not exist.", 'did you mean "train_old.jsonl"?')


def test_a_folder_with_its_own_config_or_table_is_another_project(tmp_path):
    write_rows("other/train.jsonl", [{"a": 1}])
    picture("other/images/1.png")
    Path("mine/images").mkdir(parents=True)
    with pytest.raises(BadSample, match=r"1\.png does not exist\.\n"):
        Media.of("images/1.png", str(tmp_path / "mine")).read()
    Path("other/config.yaml").touch()
    Path("mine/config.yaml").touch()
    assert refused("source-missing", read, "mine/train.jsonl").message == "does not exist."


def test_the_fix_for_a_missing_file_suits_its_cause(tmp_path):
    def fix(name):
        with pytest.raises(BadSample) as caught:
            Media.of(name, str(tmp_path)).read()
        return caught.value.findings[0].fix

    assert fix("memory://nothing/a.png") == "correct the URL, or remove the row."
    assert "starts at the folder" in fix("images/a.png")
    picture("Cat.png")
    if not Path("cat.png").exists():
        assert "in the case that it has on disk" in fix("cat.png")
