"""The report of every task, and the page of a comparison, in a real browser."""

import csv
from pathlib import Path

import pytest

import sennit
from tests.browser import browsing
from tests.helpers import classify_config, language_config, merged, read_rows, write_rows

MARKUP = "</td></script><img src=x onerror=alert(1)><x-mark>Café"


def hostile_memes(memes):
    rows = []
    for row in read_rows(memes / "val.jsonl"):
        more = {"price": 10.5 * row["id"], "tags": [MARKUP, "b", "c"][: 1 + row["id"] % 3], MARKUP: row["id"] % 2}
        texts = {"text": f"{MARKUP} {row['text']}", "label": f"{MARKUP}{row['label']}", "note": f'=1+1,"\n{row["id"]}'}
        rows.append(row | texts | more | {"img": str(memes / row["img"])})
    return write_rows("rows.jsonl", rows)


def config_for(task, memes, models):
    if task in ("mlm", "sft", "dpo"):
        asked = [[{"role": "user", "content": f"{MARKUP} {'a ' * count}"}] for count in range(6)]
        good, bad = ([{"role": "assistant", "content": f"{word} {MARKUP}"}] for word in ("good", "bad"))
        rows = {
            "mlm": [{"text": f"A cat {MARKUP} {count}. A dog sat. A red mat."} for count in range(6)],
            "sft": [{"messages": prompt + good} for prompt in asked],
            "dpo": [{"prompt": prompt, "chosen": good, "rejected": bad} for prompt in asked],
        }
        settings = {"type": "sft", "metrics": "exact_match", "max_new_tokens": 4} if task == "sft" else task
        model = models.bert if task == "mlm" else models.llama
        return language_config(settings, model, write_rows("rows.jsonl", rows[task]), trainer__steps=2)
    rows = hostile_memes(memes)
    config = classify_config(memes, data__train=rows, data__val=rows, trainer__steps=2, trainer__eval_every=1)
    inputs = {key: config["data"]["fields"][key] for key in ("image", "text")}
    changes = {
        "classify": {},
        "many-labels": {"data__fields": inputs | {"label": {"column": "tags"}, "colour": {"type": "label"}}},
        "regress": {"task": task, "data__fields": inputs | {"target": {"column": "price"}}},
        "vqa": {"task": task, "data__fields": inputs | {"answers": {"column": "label"}}},
        "contrastive": {"task": task, "data__fields": inputs},
        "pretrain": {"task": task, "data__fields": inputs},
    }
    config = merged(config, **changes.get(task, {}))
    if task == "contrastive":
        config["model"] = {"type": "dual_encoder", "encoders": config["model"]["encoders"]}
    if task == "pretrain":
        config["model"] = {"type": "visual_bert", "encoders": {"text": models.bert, "image": {"name": models.vit}}}
        config["model"]["encoders"]["image"] |= {"frozen": True, "grid": 2}
    if task == "sets":
        data, _ = config.pop("data"), config.pop("task")
        priced = data | {"fields": inputs | {"target": {"column": "price"}}}
        config["sets"] = {"a": {"task": "classify", "data": data}, "b": {"task": "regress", "data": priced}}
    return config


SHOWN = {
    "classify": ("always saying", "ROC", "from 0.5", "Calibration", "Precision and recall by class", "Confusion"),
    "many-labels": ("by class on val, for label", "Confusion on val, for colour", "All mistakes", "Scores by column"),
    "regress": ("always saying", "Predicted against true", "mean error"),
    "vqa": ("always saying", "Calibration", "All mistakes"),
    "contrastive": ("guessing gets text_to_image_r1 0.0", "What queries find"),
    "pretrain": ("guessing gets",),
    "mlm": ("guessing gets loss",),
    "sft": ("exact_match is 0.000", "Generated answers", "Answers before and after"),
    "dpo": ("guessing gets reward_accuracy 0.500",),
    "sets": ("Confusion on val of a", "Predicted against true"),
}


def assert_sound(page):
    assert page.locator("x-mark, img[src=x]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 31)"


def on_a_phone(file):
    return browsing(Path(file).absolute().as_uri(), viewport={"width": 360, "height": 700}, color_scheme="dark")


@pytest.mark.parametrize("task", SHOWN)
def test_the_report_of_a_task_is_sound_and_shows_what_its_users_look_for(task, memes, models):
    sennit.train(config_for(task, memes, models))
    with on_a_phone("run/report.html") as page:
        assert_sound(page)
        text = page.inner_text("body")
    assert [
        part for part in ("Score on val", "Overfitting", "all of its 2 steps", *SHOWN[task]) if part not in text
    ] == []
    assert MARKUP in text
    assert "[CLS]" not in text or task in ("mlm", "pretrain")  # Their samples also show the masked tokens.


def test_mistakes_are_filtered_and_saved_and_a_formula_stays_text(memes, models):
    run = sennit.train(config_for("classify", memes, models))
    rows = {row["id"]: row for row in read_rows("rows.jsonl")}
    wrong = [
        result for result in sennit.load(run).predict("rows.jsonl") if result["label"] != rows[result["id"]]["label"]
    ]
    wanted = {result["id"] for result in wrong if rows[result["id"]]["colour"] == "red"}
    assert 0 < len(wanted) < len(wrong)
    with on_a_phone("run/report.html") as page:
        assert page.locator(".filtered tbody tr:visible").count() == len(wrong)
        page.fill(".filtered input", "no such words")
        assert page.inner_text(".filtered output") == f"0 of {len(wrong)}"
        page.fill(".filtered input", "RED")
        with page.expect_download() as download:
            page.click("text=Save as CSV")
        download.value.save_as("saved.csv")
    with Path("saved.csv").open(encoding="utf-8-sig", newline="") as file:
        saved = list(csv.DictReader(file))
    assert {int(row["id"]) for row in saved if row["colour"] == "red"} == wanted
    assert all("red" in row["text"] + row["colour"] + row["img"] for row in saved)
    for row in saved:
        given = rows[int(row["id"])]
        assert (row["text"], row["expected"], row["note"]) == (given["text"], given["label"], f"'{given['note']}")


def test_a_comparison_lays_curves_over_each_other_and_a_notebook_shows_a_report(memes, models, cli):
    config = config_for("classify", memes, models)
    run = sennit.train(config, "output=runs/a")
    sennit.train(merged(config, data__fields__label={"column": MARKUP}), "output=runs/b", "optimizer.lr=0.02")
    assert cli("compare", "runs", "-o", "page.html")[0] == 0
    assert cli("compare", "runs", "-o", "runs/a/report.html")[0] != 0
    with on_a_phone("page.html") as page:
        assert_sound(page)
        assert page.locator("svg[aria-label='val loss'] polyline").count() == 2
        assert all(part in page.inner_text("#ranking") for part in ("optimizer.lr", "0.02", MARKUP))
        assert "trainer.batch_size" not in page.inner_text("body")
    Path("notebook.html").write_text(f'<meta charset="utf-8">{run._repr_html_()}', encoding="utf-8")
    with on_a_phone("notebook.html") as page:
        assert page.frame_locator("iframe").locator(".filtered output").inner_text()
