import csv
import shutil
from pathlib import Path

import pytest

import sennit
from tests.helpers import as_file, classify_config, language_config, read_rows, refused, write_chats, write_rows
from tests.tables.listings import listings, table_config, write_csv


def test_flipped_labels_come_first_with_their_lines_and_pictures(memes, models, cli):
    rows = [row | {"img": str(memes / row["img"])} for row in read_rows(memes / "train.jsonl")]
    for at in (4, 31, 58):
        rows[at] |= {"colour": "red" if at % 2 else "blue"}
    rows[31]["text"] += " <script>x</script>"
    rows.append(rows[0] | {"img": shutil.copy(rows[0]["img"], "copy.jpg"), "colour": "blue"})
    config = classify_config(memes, data__train=write_rows("rows.jsonl", rows), data__val="10%")
    config["data"]["fields"]["label"] = {"column": "colour"}
    config["model"]["encoders"] = {
        name: {"name": folder, "frozen": True} for name, folder in (("image", models.vit), ("text", models.bert))
    }
    status, out, _ = cli("audit", as_file(config), "-o", "suspects.csv")
    table = list(csv.DictReader(Path("suspects.csv").read_text().splitlines()))
    assert status == 0 and len(table) == 97 and "rows.jsonl:32" in out
    first = {(row["line"], row["given"], row["likelier"]) for row in table[:4]}
    assert first == {("5", "blue", "red"), ("32", "red", "blue"), ("59", "blue", "red"), ("97", "blue", "red")}
    twins = {row["line"]: row["duplicate_of"] for row in table if row["duplicate_of"]}
    assert twins == {"1": "rows.jsonl:97", "97": "rows.jsonl:1"}
    page = Path("suspects.html").read_text()
    assert page.count("data:image/jpeg") >= 6 and "<script" not in page and not Path("run").exists()

    Path("mine.html").write_text("mine")
    assert cli("audit", "config.yaml", "-o", "mine.csv")[0] == 0 and Path("mine.html").read_text() == "mine"
    assert cli("audit", "config.yaml", "-o", "rows.jsonl")[0] == 2


@pytest.mark.parametrize("model", ["concat", "mbt"])
def test_a_price_with_a_zero_too_many_is_found_in_any_split(model):
    rows, val = listings(120), listings(20, seed=1)
    prices = rows[7]["price"], val[2]["price"]
    rows[7]["price"], val[2]["price"] = 10 * prices[0], prices[1] // 10
    config = table_config(rows, val=write_csv("val.csv", val), ensemble={"members": "linear"}, optimizer={"lr": 5e-3})
    config["model"] = {"type": model} | ({"width": 16, "layers": 2} if model == "mbt" else {})
    found = sennit.audit(config, folds=2, as_frame=True)
    first = found.head(2).sort_values("file")
    assert len(found) == 140 and list(zip(first["file"], first["line"], strict=True)) == [
        ("train.csv", 9),
        ("val.csv", 4),
    ]
    assert first["likelier"].tolist() == pytest.approx(prices, rel=0.4)


def test_a_task_without_labels_is_refused(models):
    refused("config-value", sennit.audit, language_config("sft", models.llama, write_chats("chats.jsonl")))
