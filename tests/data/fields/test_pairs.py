"""Every layout of a preference pair gives the same two rows, and a pair that cannot teach is named."""

import json
import logging

import pytest

from sennit.data import Loader, PairField
from tests.helpers import picture, refused, write_rows

USER, ANSWER = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", "{}<|im_end|>\n"


def turns(*texts, first=0):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts, first)]


def shared(*texts, first=0):
    return [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(texts, first)]


def batch_of(model, rows, **settings):
    field = PairField(tokenizer=model, **settings)
    (batch,) = Loader(write_rows("pairs.jsonl", rows), {"pair": field}, len(rows), workers=0, max_bad_rows=0)
    return field, batch


def texts(model, row, **settings):
    """Returns the unscored and the scored text of the chosen row, and then of the rejected one."""
    field, batch = batch_of(model, [row], **settings)
    is_scored, decode = batch["labels"] != -100, field.tokenizer.whole.decode
    masks = zip(batch["input_ids"], batch["attention_mask"].bool() & ~is_scored, is_scored, strict=True)
    return [decode(ids[mask].tolist(), False) for ids, *both in masks for mask in both]


ASKED = ("hello", "yes", "why")
LAYOUTS = {
    "explicit": {"prompt": turns(*ASKED), "chosen": turns("good", first=1), "rejected": turns("bad", first=1)},
    "answers as strings": {"prompt": turns(*ASKED), "chosen": "good", "rejected": "bad"},
    "implicit": {"chosen": turns(*ASKED, "good"), "rejected": turns(*ASKED, "bad")},
    "implicit beside copies": {
        "prompt": "hello",
        "messages": turns(*ASKED, "good"),
        "Chosen": turns(*ASKED, "good"),
        "Rejected": turns(*ASKED, "bad"),
    },
    "in cells of JSON": {"chosen": json.dumps(turns(*ASKED, "good")), "rejected": json.dumps(turns(*ASKED, "bad"))},
    "sharegpt": {
        "conversations": shared(*ASKED),
        "chosen": shared("good", first=1)[0],
        "rejected": shared("bad", first=1)[0],
    },
    "alpaca": {"history": [["hello", "yes"]], "instruction": "why", "input": "", "chosen": "good", "rejected": "bad"},
    "messages with the answer": {"messages": turns(*ASKED, "good"), "chosen": "good", "rejected": "bad"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_scores_only_the_last_answers(models, layout, caplog):
    prompt = USER.format("hello") + ANSWER.format("yes") + USER.format("why")
    assert texts(models.llama, LAYOUTS[layout]) == [prompt, ANSWER.format("good"), prompt, ANSWER.format("bad")]
    assert not caplog.text


def test_strings_are_turns_unless_they_go_on_from_their_prompt(models, caplog):
    row = {"q": "why", "better": "good", "worse": "bad"}
    columns = {"prompt": "q", "chosen": "better", "rejected": "worse"}
    with caplog.at_level(logging.INFO, "sennit"):
        assert texts(models.llama, row, **columns)[:2] == [USER.format("why"), ANSWER.format("good")]
    assert "plain_text=true" in caplog.text
    assert "".join(texts(models.llama, row, plain_text=True, **columns)[:2]) == "whygood<|im_end|>"
    row = {"prompt": "the cat", "chosen": " sat", "rejected": " ran"}
    assert texts(models.llama, row)[:2] == ["the cat", " sat<|im_end|>"]
    assert texts(models.llama, row, plain_text=False)[0] == USER.format("the cat")


def test_of_several_turns_only_the_models_own_are_scored(models):
    row = {"chosen": turns("hello", "good", "why", "red"), "rejected": turns("hello", "bad")}
    assert texts(models.llama, row)[1::2] == ["good<|im_end|>" + ANSWER.format("red"), ANSWER.format("bad")]


@pytest.mark.parametrize(
    ("code", "words", "row"),
    [
        ("pair-identical", "are the same", {"prompt": "why", "chosen": "good", "rejected": "good"}),
        ("pair-identical", "are the same", {"chosen": turns("why", "good"), "rejected": turns("why", "good")}),
        ("pair-identical", "are the same", {"chosen": "the cat", "rejected": "the cat"}),
        ("pair-truncated", "only after", {"prompt": "why", "chosen": "a " * 50 + "good", "rejected": "a " * 50 + "b"}),
        ("chat-truncated", "all of the answer", {"prompt": "a " * 50, "chosen": "good", "rejected": "bad"}),
        ("chat-no-answer", '"rejected"', {"prompt": "why", "chosen": "good", "rejected": " "}),
        ("chat-no-answer", '"chosen"', {"prompt": turns("why"), "chosen": [], "rejected": turns("bad", first=1)}),
        ("chat-no-answer", '"chosen"', {"chosen": turns("why", ""), "rejected": turns("why", "bad")}),
        ("chat-no-answer", '"chosen"', {"chosen": None, "rejected": turns("why", "bad")}),
        ("pair-prompt", "turn 1", {"chosen": turns("why", "good"), "rejected": turns("what", "bad")}),
        ("pair-prompt", "no known column", {"ask": "why", "chosen": "good", "rejected": "bad"}),
        ("pair-missing", "KTO", {"messages": turns("why", "good"), "label": True}),
        ("pair-missing", "do not include", {"messages": turns("why", "good")}),
    ],
)
def test_a_pair_that_cannot_teach_is_named(models, code, words, row):
    finding = refused(code, batch_of, models.llama, [LAYOUTS["explicit"], row], max_length=40)
    assert words in finding.message
    assert finding.line == 2


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "what is red", "chosen": turns("why", "good"), "rejected": turns("why", "bad")},
        {"ask": "what is red", "chosen": "the cat", "rejected": "the dog"},
    ],
)
def test_a_prompt_that_is_not_read_is_named(models, row, caplog):
    batch_of(models.llama, [row])
    assert f'column "{next(iter(row))}"' in caplog.text


def test_both_rows_of_a_pair_have_its_images(models):
    pictured = {
        "conversations": shared("<image>why"),
        "chosen": "good",
        "rejected": "bad",
        "images": [picture("a.png")],
    }
    _, batch = batch_of(models.llava, [LAYOUTS["explicit"], pictured], processor=models.llava)
    assert batch.shapes["pixel_values"] == [None, None, (1, 3, 32, 32), (1, 3, 32, 32)]
    assert batch["pixel_values"][0].equal(batch["pixel_values"][1])
