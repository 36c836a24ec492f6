"""The card of an export for transformers: its example runs, and the user's text in it stays text."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import sennit
from tests.helpers import classify_config, language_config, picture, write_chats, write_rows


def example_prints(folder, monkeypatch, capsys):
    picture(f"{folder}/picture.jpg")
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(folder)
    capsys.readouterr()
    exec(code, {})
    return capsys.readouterr().out


def test_a_classifiers_card_has_its_metrics_and_data_and_keeps_labels_as_text(models, monkeypatch, capsys):
    labels = ["<img src=x> | **bold**", "`` [link](page) `", "two\n# lines"]
    data = write_rows("rows.jsonl", [{"text": f"a {at}", "label": labels[at % 3]} for at in range(6)])
    run = sennit.train(language_config("classify", models.bert, data, data__fields={"text": {}, "label": {}}))
    card = (sennit.export("run", "out") / "README.md").read_text()
    assert run.summary["data"]["train"][0] in card and f"{run.summary['metrics']['val']['loss']:.4g}" in card
    assert "differ from the trained model's" in card
    page = MarkdownIt().enable("table").render(card)
    assert not re.search("<img|<strong|<a ", page) and page.count("<h1") == 1
    assert "<code>&lt;img src=x&gt; | **bold**</code>" in page and "<code>`` [link](page) `</code>" in page
    assert example_prints("out", monkeypatch, capsys).startswith("tensor([[")


@pytest.mark.slow
@pytest.mark.parametrize("merge", [True, False])
def test_the_example_of_a_chat_model_generates(merge, models, monkeypatch, capsys):
    sennit.train(language_config("sft", models.llama, write_chats("chats.jsonl"), model__lora={"r": 2}))
    assert example_prints(sennit.export("run", "out", merge=merge), monkeypatch, capsys).strip()


@pytest.mark.slow
def test_the_example_of_a_clip_scores_a_pair(models, memes, monkeypatch, capsys):
    fields, model = {"image": {"column": "img"}, "text": {}}, {"type": "dual_encoder", "name": models.clip}
    sennit.train(classify_config(memes, task="contrastive", data__fields=fields, model=model, trainer__steps=1))
    assert example_prints(sennit.export("run", "out"), monkeypatch, capsys).startswith("tensor([[")
