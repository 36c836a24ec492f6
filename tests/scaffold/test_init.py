"""`init` says what it guessed, and writes a config that reads the same rows."""

import base64
from pathlib import Path

import openpyxl
import pytest
import yaml

from sennit.data import read
from sennit.experiment.schema import read_config
from tests.helpers import picture, write_rows

REVIEWS = [[n, f"Очень хороший товар номер {n}", "ab"[n % 2]] for n in range(12)]


def init(cli, *arguments):
    status, out, err = cli("init", *arguments)
    assert status == 0, err
    return yaml.safe_load(Path("config.yaml").read_text("utf-8"))["data"], out, " ".join(err.split())


def test_the_answers_of_reading_go_into_the_config(cli):
    lines = ["Export;;", "id;text;label", *(";".join(map(str, row)) for row in REVIEWS)]
    Path("t.csv").write_text("\n".join(lines), "cp1251")
    data, out, err = init(cli, "t.csv")
    assert data["train"] == {"path": "t.csv", "delimiter": ";", "header": 2, "encoding": "cp1251"}
    assert "encoding-guessed" in err and "title-rows" in err
    assert 'Columns left out: "id"' in out
    again = read(read_config("config.yaml")[0].data.train)
    assert (list(again), again.findings) == (list(read("t.csv")), [])


def test_an_answer_that_it_asks_for_can_be_given(cli):
    Path("t.csv").write_text("text,label\n" + "a fine thing here,犬\na poor thing here,猫\n" * 3, "cp932")
    status, _, err = cli("init", "t.csv")
    assert (status, "source.encoding=" in err) == (1, True)
    assert init(cli, "t.csv", "source.encoding=cp932")[0]["train"] == {"path": "t.csv", "encoding": "cp932"}


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.active.append(["Exported from the shop"])
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in [["id", "text", "label"], *rows]:
            sheet.append(row)
    book.save("shop.xlsx")
    return "shop.xlsx"


def test_the_longest_sheet_is_chosen_and_the_others_named(cli):
    data, _, err = init(cli, workbook(Data=REVIEWS))
    assert data["train"] == {"path": "shop.xlsx", "sheet": "Data"}
    assert 'not from "Sheet"' in err


def test_sheets_named_for_splits_are_the_splits(cli):
    data, _, _ = init(cli, workbook(Test=REVIEWS, Training=REVIEWS[:8]))
    assert (data["train"]["sheet"], data["val"], data["test"]["sheet"]) == ("Training", "10%", "Test")


@pytest.mark.parametrize("inside", ["", "defaults/"])
@pytest.mark.parametrize(
    ("file", "cell", "path"),
    [
        ("images/{}.png", "{}.png", "../images/{img}"),
        ("images/img/{}.png", "img/{}.png", "../images/{img}"),
        ("images/{}.png", "images/{}.png", "../{img}"),
        ("images/all/{}.png", "{}", "../images/all/{img}.png"),
    ],
)
def test_the_layout_of_mmf(cli, inside, file, cell, path):
    rows = []
    for n in range(12):
        picture(f"set/{inside}{file.format(f'p{n}')}")
        rows.append({"img": cell.format(f"p{n}"), "text": f"a thing {n}", "label": n % 2})
    Path(f"set/{inside}annotations").mkdir()
    for name in ("train", "dev_seen", "dev_unseen"):
        write_rows(f"set/{inside}annotations/{name}.jsonl", rows)
    data, _, err = init(cli, "set")
    assert (data["train"], data["val"]) == tuple(f"set/{inside}annotations/{n}.jsonl" for n in ("train", "dev_seen"))
    assert (data["fields"]["image"]["path"], list(data["fields"])) == (path, ["image", "text", "label"])
    assert "dev_unseen.jsonl" in err


def test_a_column_of_base64_is_the_image(cli):
    picture("a.png")
    cell = base64.b64encode(Path("a.png").read_bytes()).decode()
    data, _, _ = init(cli, write_rows("t.jsonl", [{"photo": cell, "label": n % 2} for n in range(6)]))
    assert data["fields"]["image"]["column"] == "photo"


def test_names_that_look_like_references_or_patterns_stay_text(cli, tmp_path):
    Path("set [${1}]").mkdir()
    write_rows("set [${1}]/train.jsonl", [{"Of ${product}": f"a fine thing {n}", "label": n % 2} for n in range(6)])
    init(cli, "set [${1}]")
    data = read_config("config.yaml")[0].data
    assert (len(read(data.train)), data.fields["text"].column) == (6, "Of ${product}")
