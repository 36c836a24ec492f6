"""Rows that load, and still are not what their author meant."""

from pathlib import Path

import pytest

import sennit
from sennit.data import ChatField
from tests.data.fields.chat.chats import TOOLS, answer, call, loaded, result, user
from tests.helpers import language_config, refused, write_chats, write_rows


def findings(models, row, **settings):
    return loaded([row], ChatField(tokenizer=models.qwen2, **settings))[1]


def test_a_row_that_is_formatted_already_is_named(models):
    (found,) = findings(models, {"prompt": "<|im_start|>user\nwhy<|im_end|>\n", "completion": "no<|im_end|>"})
    assert (found.code, "<|im_end|>" in found.message) == ("chat-doubtful", True)


@pytest.mark.parametrize(("order", "codes"), [("ab", []), ("ba", ["chat-doubtful"])])
def test_results_in_another_order_than_their_calls_are_named(models, order, codes):
    calling = answer("", tool_calls=[call({"port": name}, id=name) for name in "ab"])
    messages = [user("why"), calling, *(result("4", tool_call_id=name) for name in order), answer("no")]
    found = findings(models, {"messages": messages, "tools": TOOLS}, template="chatml-tools")
    assert [finding.code for finding in found] == codes


@pytest.mark.parametrize(("label", "ignore", "count"), [(True, [], 0), (False, [], 1), (False, ["label"], 0)])
def test_an_answer_that_is_marked_as_bad_is_named(models, label, ignore, count):
    assert len(findings(models, {"prompt": "why", "completion": "no", "label": label}, ignore=ignore)) == count


def test_a_template_may_be_a_file_and_an_unknown_name_is_refused(models):
    text = "{% for m in messages %}{{ m.role + ': ' + m.content + '<|im_end|>' }}{% endfor %}"
    text += "{{ 'assistant: ' if add_generation_prompt }}"
    Path("mine.jinja").write_text(text)
    config = language_config("sft", models.qwen2, write_chats("c.jsonl"), trainer__steps=1)
    sennit.train(config, "data.fields.chat.template=mine.jinja")
    Path("mine.jinja").unlink()
    assert sennit.load("run").fields["chat"].settings.template == text
    assert "chatml-tools" in refused("config-value", sennit.check, config, "data.fields.chat.template=chatml").fix


def test_plain_text_is_said_to_be_continued_and_can_be_asked(models, caplog):
    sennit.train(language_config({"type": "sft", "max_new_tokens": 4}, models.qwen2, write_chats("c.jsonl")))
    rows = write_rows("questions.jsonl", [{"text": "why"}])
    caplog.set_level("INFO", "sennit")
    (asked,) = sennit.load("run", "data.fields.chat.prompt=text").predict(rows)
    assert "chat-doubtful" not in caplog.text
    assert asked["response"] == sennit.load("run").predict([{"prompt": "why"}])[0]["response"]
    sennit.load("run").predict(rows)
    assert "data.fields.chat.prompt=text" in caplog.text


def test_init_gives_tool_calls_a_template_that_has_them(cli, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    messages = [user("why"), answer("", tool_calls=[call({"port": "Brest"})])]
    assert "template: chatml-tools" in cli("init", write_rows("c.jsonl", [{"messages": messages}] * 10))[1]
