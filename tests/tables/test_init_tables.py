import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

import sennit
from tests.helpers import picture, refused
from tests.tables.listings import listings, table_config, write_csv

ENGLISH = "a friendly young dog who loves long walks and is very good with small children but needs the garden"
GERMAN = "ein freundlicher junger Hund der lange Wege liebt und sehr gut mit kleinen Kindern ist aber Garten braucht"


def pets(text=ENGLISH):
    rng, rows, words = np.random.default_rng(0), [], text.split()
    for at in range(120):
        speed = int(rng.integers(4))
        row = {
            "PetID": f"{rng.integers(1 << 40):x}",
            "Age": "" if at % 9 == 0 else int(rng.integers(1, 90)),
            "Fee": f"${rng.integers(2000):,}.50",
            "Breed1": int(rng.choice([307, 266, 20, 141])),
            "Postcode": str(rng.choice(["01067", "80331", "20095"])),
            "Vaccinated": str(rng.choice(["yes", "no", ""])),
            "Listed": f"{datetime.date(2023, 1, 1) + datetime.timedelta(int(rng.integers(600))):%d/%m/%Y}",
            "Country": "MY",
            "Description": "" if at == 77 else " ".join(np.roll(words, at)[: rng.integers(6, 12)]),
            "Notes": " ".join(np.roll(words, -at)[: rng.integers(3, 7)]) + f" {at}",
            "front": "" if at % 10 == 0 else picture(f"photos/{at % 7}.jpg", seed=at % 7),
            "side": f"{at % 5 + 1}.jpg",
            "Outcome": ["same day", "week", "month", "never"][speed],
            "Speed": speed,
        }
        rows.append(row)
    return rows


def written(data, **options):
    Path("config.yaml").unlink(missing_ok=True)
    return yaml.safe_load(sennit.init(data, **options).read_text())


def test_every_column_is_given_its_kind_or_named(caplog):
    config = written(write_csv("pets.csv", pets()), label="Speed")
    assert config["task"] == "classify" and config["ensemble"] is True
    assert config["data"]["fields"] == {
        "image": {"path": ["{front}", "photos/{side}"], "allow_empty": True, "fit": "pad"},
        "text": {"column": ["Description", "Notes"], "max_length": 256, "allow_empty": True},
        "number": {"column": ["Age", "Fee"]},
        "category": {"column": ["Breed1", "Postcode", "Vaccinated"]},
        "date": {"column": "Listed", "format": "%d/%m/%Y"},
        "label": {"column": "Speed"},
    }
    left_out = '"PetID" (an id); "Country" (always the same); "Outcome" (gives the target away)'
    assert left_out in Path("config.yaml").read_text() and "column-leaks" in caplog.text
    assert "multilingual" not in config["model"]["encoders"]["text"]["name"]


def test_text_in_another_language_gets_a_multilingual_encoder_though_it_is_ascii():
    encoders = written(write_csv("pets.csv", pets(GERMAN)), label="Speed")["model"]["encoders"]
    assert "multilingual" in encoders["text"]["name"]


def test_what_best_writes_trains_with_no_edit(models, monkeypatch):
    monkeypatch.setattr("sennit.scaffold.presets.SMALL_ENCODERS", {"image": models.vit, "text": models.bert})
    monkeypatch.setattr("sennit.scaffold.presets.FURTHER_ENCODERS", {"siglip": models.siglip, "e5": models.bert})
    config = written(write_csv("pets.csv", pets()), label="Fee", preset="best")
    assert list(config["model"]["encoders"]) == ["image", "text", "image_siglip", "text_e5", "text_siglip"]
    run = sennit.train("config.yaml", "trainer.steps=2", "ensemble.members=kernel", "data.fields.text.max_length=32")
    assert run.summary["refitted"] and not any(run.summary["skipped"].values())
    assert all("Fee" in result for result in sennit.load(run).predict("pets.csv"))


@pytest.mark.parametrize(
    ("name", "values", "task"),
    [
        ("price", range(1000, 91000, 450), "regress"),
        ("age", [18 + at % 60 for at in range(200)], "regress"),
        ("rating", [at % 9 / 2 for at in range(200)], "regress"),
        ("stars", [at % 5 + 1 for at in range(200)], "classify"),
        ("label", [at % 40 for at in range(200)], "classify"),
        ("category_id", [1000 + 37 * (at % 30) for at in range(200)], "classify"),
    ],
)
def test_a_quantity_is_told_from_classes(name, values, task):
    rows = [{"area": row["area"], name: value} for row, value in zip(listings(200), values, strict=True)]
    stated = written(write_csv("rows.csv", rows), label=name)["task"]
    assert (stated if isinstance(stated, str) else stated["type"]) == task


def test_the_target_in_other_units_is_left_out_and_a_fair_column_is_not(caplog):
    rows = [row | {"in_euros": row["price"] * 0.9} for row in listings(200)]
    fields = written(write_csv("rows.csv", rows), label="price")["data"]["fields"]
    assert fields["number"] == {"column": ["area", "days"]}
    assert caplog.text.count("column-leaks") == 1


def test_dates_that_can_be_read_either_way_get_a_warning(caplog):
    rows = [row | {"on": f"{row['id'] % 12 + 1}/{row['id'] % 11 + 1}/2024"} for row in listings(60)]
    written(write_csv("rows.csv", rows), label="price")
    assert "date-ambiguous" in caplog.text


def test_a_frame_trains_and_predicts_as_its_file_does():
    rows = listings(60)
    rows[3]["area"] = None
    config = table_config(rows, val=None, trainer__steps=3)
    frame = pd.DataFrame(rows).astype({"area": "Float64", "zip": "category"}).set_axis(range(100, 160))
    from_file = sennit.load(sennit.train(config)).predict("train.csv")
    config["data"]["train"], config["output"] = frame, "runs/frame"
    run = sennit.train(config)
    results = sennit.load(run).predict(frame, as_frame=True)
    assert results["price"].tolist() == pytest.approx([result["price"] for result in from_file])
    assert results.index.equals(frame.index)
    assert sennit.evaluate(run, split="train")["rows"] == 60
    config["data"]["train"] = frame.head(50)
    refused("resume-differs", sennit.train, config)


def test_init_takes_a_frame_with_dates_and_pictures():
    frame = pd.DataFrame(listings(40)).assign(listed=pd.date_range("2024-01-01", periods=40))
    frame["photo"] = [Image.new("RGB", (8, 8), (at, 0, 0)) for at in range(40)]
    fields = written(frame, label="price")["data"]["fields"]
    assert (fields["image"]["column"], fields["date"]) == ("photo", {"column": "listed"})
    shown = sennit.show("config.yaml", "model.encoders.image.name=null")
    assert len(shown["samples"]) == 32 and not shown["skipped"]


def test_units_and_words_among_numbers_are_read(caplog):
    rows = listings(200)
    for row in rows:
        row["area"] = "unknown" if row["id"] % 20 == 0 else f"{row['area']} m2"
        row["price"] = "on request" if row["id"] % 25 == 0 else f"${row['price']:,}"
    fields = written(write_csv("rows.csv", rows), label="price")["data"]["fields"]
    assert fields["number"] == {"column": ["area", "days"], "units": ["m2"], "blanks": ["unknown"]}
    assert fields["target"] == {"column": "price", "blanks": ["on request"]} and "on request" in caplog.text
    report = sennit.check("config.yaml")
    assert report.ok and not report.bad_rows
    assert report.coverage["train"]["rows"] + report.coverage["val"]["rows"] == 192


def test_a_spreadsheets_totals_and_errors_are_named_and_cost_no_column(caplog):
    rows = listings(30)
    rows[0]["area"], rows[1]["area"] = "#DIV/0!", "about 80"
    rows.append(dict.fromkeys(rows[0], "") | {"id": "Total", "price": sum(row["price"] for row in rows)})
    fields = written(write_csv("rows.csv", rows), label="price")["data"]["fields"]
    assert "area" in fields["number"]["column"] and "rows.csv:32: the last row" in caplog.text
    assert [row.line for row in sennit.check("config.yaml").bad_rows] == [3]
