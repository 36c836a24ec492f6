import json
import shutil
from pathlib import Path

import pytest

import sennit
from sennit.data.loading.causes import MOST_CAUSES_OF_A_CODE, grouped_by_cause
from sennit.data.loading.ledger import Ledger, Skipped
from sennit.errors import Finding, quote
from tests.helpers import as_file, classify_config, picture, read_rows, write_rows

NAMES = ["img/1.jpg", "a b/this is my dog (2).JPEG", 'it\'s "x".png', "猫.webp", "C:\\pics\\Old Photo", "plain"]
VALUES = [3, -2.5, "a", 'say "hi"', "x " * 90, [1, "b"], {"k": ["v"] * 40}]


def damaged(memes):
    """Rows 1 to 5 are empty files, 6 is a web page and 7 has no text. Row 2 of val is a web page too."""
    shutil.copytree(memes, "data")
    rows = read_rows("data/train.jsonl")
    for row, name in zip(rows, ["a.jpg", "my dog.jpg", "it is 3.png", "ünï.jpeg", "e.jpg", "page.jpg"], strict=False):
        row["img"] = name
        Path("data", name).write_text("<html>" if name == "page.jpg" else "")
    rows[6]["text"] = ""
    write_rows("data/train.jsonl", rows)
    Path("data/img/98.jpg").write_text("<html>")
    return classify_config(Path("data"), data__max_bad_rows=10, trainer__steps=8)


def test_check_lists_every_bad_row_and_folds_only_equal_causes(memes, cli):
    printed = json.loads(cli("check", as_file(damaged(memes)), "--json")[1])
    rows = [(row["split"], Path(row["file"]).name, row["line"], row["code"]) for row in printed["bad_rows"]]
    assert rows == [
        *(("train", "train.jsonl", line, "media-damaged") for line in range(1, 7)),
        ("train", "train.jsonl", 7, "cell-empty"),
        ("val", "val.jsonl", 2, "media-damaged"),
    ]
    assert ["web page" in row["message"] for row in printed["bad_rows"]] == [False] * 5 + [True, False, True]
    folded = [(found["line"], found["count"]) for found in printed["findings"] if found["code"] == "media-damaged"]
    assert folded == [(1, 5), (6, 1), (2, 1)]


def test_training_shows_a_rare_cause_among_frequent_ones(memes, caplog):
    config = damaged(memes)
    sennit.train(config)
    assert (caplog.text.count("it is empty"), caplog.text.count("page.jpg")) == (3, 1)
    with pytest.raises(sennit.SennitError, match="web page"):
        sennit.train(config, "output=strict", "data.max_bad_rows=6")


def test_missing_files_are_folded_by_why_they_are_missing(memes):
    stems = ["a", "my old dog", "it is here (1)", "sub/b c"]
    names = [f"{stem}.jpg" for stem in stems] + ["gone.jpg", "long gone.jpg"]
    for stem in stems:
        picture(f"{stem}.png")
    rows = [{"img": name, "text": "a", "label": n % 2} for n, name in enumerate(names)]
    report = sennit.check(classify_config(memes, data__train=write_rows("t.jsonl", rows)))
    assert [found.count for found in report.findings if found.code == "media-missing"] == [4, 2]


def counts(code, messages):
    return [found.count for found in grouped_by_cause(Finding(code, "error", message) for message in messages)]


def test_names_values_and_numbers_do_not_make_a_cause():
    causes = ["is not a whole image: it is empty.", "is not a whole image: it is a web page.", "does not exist."]
    assert counts("media-damaged", [f"{name} {cause}" for cause in causes for name in NAMES]) == [len(NAMES)] * 3
    cells = [f"column {column} is {quote(value)}." for column in ('"a"', '"b"') for value in VALUES]
    assert counts("cell-type", cells) == [len(VALUES)] * 2
    widths = ["the row has 1 cell, and the header has 3.", "the row has 1,200 cells, and the header has 3."]
    assert counts("row-width", widths) == [2]
    statuses = [
        f"http://host/{n}.jpg?x={n} cannot be fetched: HTTP {status}." for n, status in enumerate([403, 404, 403])
    ]
    assert counts("media-missing", statuses) == [2, 1]


def test_endless_causes_give_a_bounded_report(caplog):
    findings = [Finding("mine", "error", f"the word {'z' * n} is odd.", "mend it.", "t.csv", n) for n in range(1, 101)]
    *shown, rest = grouped_by_cause(findings)
    assert len(shown) == MOST_CAUSES_OF_A_CODE
    assert "90 more rows" in rest.message
    Ledger(100, 100).add(Skipped(n, found) for n, found in enumerate(findings))
    assert len(caplog.records) == MOST_CAUSES_OF_A_CODE + 1
