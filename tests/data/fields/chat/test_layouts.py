"""Every layout of a row is read into the same conversation, and what is not read is named."""

import base64
import datetime
import json
from pathlib import Path

import pandas
import pyarrow
import pyarrow.parquet
import pytest
import torch

from sennit.data import ChatField, Loader
from sennit.data.fields.chat.conversations import Conversation, ToolCall, Turn
from sennit.data.fields.chat.layouts import Layout
from tests.data.fields.chat.chats import TOOLS, TRL, answer, call, loaded, result, system, trained, user
from tests.helpers import picture, refused, write_rows

BREST = {"port": "Brest"}
WRITTEN = json.dumps({"name": "tide", "arguments": BREST})
BARE = [TOOLS[0]["function"]]


def part(kind, value):
    return {"type": kind, "value": value}


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


CALLS = {
    "transformers": {
        "messages": [system("S"), user("Q"), answer("", tool_calls=[call(BREST)]), result("4"), answer("A")],
        "tools": TOOLS,
    },
    "openai": {
        "messages": [
            {"role": "developer", "content": "S"},
            user([{"type": "text", "text": "Q"}]),
            answer(None, tool_calls=[call(json.dumps(BREST))], refusal=None),
            result("4"),
            answer("A"),
        ],
        "tools": TOOLS,
    },
    "openai functions": {
        "messages": [
            system("S"),
            user("Q"),
            answer(None, function_call={"name": "tide", "arguments": json.dumps(BREST)}),
            {"role": "function", "content": "4"},
            answer("A"),
        ],
        "functions": BARE,
    },
    "sharegpt": {
        "conversations": sharegpt(("human", "Q"), ("function_call", WRITTEN), ("observation", "4"), ("gpt", "A")),
        "system": "S",
        "tools": json.dumps(BARE),
    },
    "parts with values": {
        "messages": [
            system([part("text", "S")]),
            user([part("text", "Q")]),
            answer([part("tool_call", WRITTEN)]),
            result([part("text", "4")]),
            answer([part("text", "A")]),
        ],
        "tools": json.dumps(TOOLS),
    },
    "anthropic": {
        "system": "S",
        "messages": [
            user("Q"),
            answer([{"type": "tool_use", "name": "tide", "input": BREST}]),
            user([{"type": "tool_result", "content": "4"}]),
            answer("A"),
        ],
        "tools": [{"name": "tide", "description": "Its height", "input_schema": BARE[0]["parameters"]}],
    },
    "trl": {
        "prompt": [system("S"), user("Q")],
        "completion": [answer("", tool_calls=[call(BREST)]), result("4"), answer("A")],
        "tools": TOOLS,
    },
}
REASONING = {
    "a key": {"messages": [user("Q"), answer("A", reasoning_content="R")]},
    "another key": {"messages": [user("Q"), answer("A", thinking="R")]},
    "a part": {"messages": [user("Q"), answer([{"type": "thinking", "thinking": "R"}, part("text", "A")])]},
    "inline": {"conversations": sharegpt(("human", "Q"), ("gpt", "<think>R</think>A"))},
    "inline, with no opening": {"instruction": "Q", "output": "R\n</think>\n\nA"},
    "a column": {"question": "Q", "reasoning": "R", "answer": "A"},
}


def field(models, template="qwen3", **settings):
    return ChatField(tokenizer=models.llama, template=TRL[template], max_length=4096, **settings)


def texts(chat, rows):
    items, findings = loaded(rows, chat)
    return [chat.tokenizer.whole.decode(ids, False) for _, ids in trained(items)], findings


@pytest.mark.parametrize("layout", CALLS)
def test_the_layouts_of_tool_calls_agree(layout):
    made = Turn("assistant", tool_calls=(ToolCall("tide", BREST),))
    turns = (Turn("system", "S"), Turn("user", "Q"), made, Turn("tool", "4"), Turn("assistant", "A"))
    found = Layout().read(CALLS[layout])
    assert [(turn.role, turn.content, turn.tool_calls) for turn in found.turns] == [
        (turn.role, turn.content, turn.tool_calls) for turn in turns
    ]
    assert (json.dumps(found.tools), found.answers, found.unused) == (json.dumps(TOOLS), [2, 4], ())


def test_the_layouts_of_reasoning_give_the_same_tokens(models):
    for template, expected in (("qwen3", "<think>\nR\n</think>\n\nA"), ("gptoss", "<|channel|>analysis<|message|>R")):
        found, findings = texts(field(models, template), list(REASONING.values()))
        assert (found, findings) == (found[:1] * len(REASONING), [])
        assert found[0].startswith(expected)


def test_words_before_a_call_and_calls_made_together_are_one_answer():
    tagged = f"<think>R</think><tool_call>{WRITTEN}</tool_call>"
    turns = sharegpt(("human", "Q"), ("gpt", "Wait."), ("function_call", f"[{WRITTEN}]"), ("function_call", tagged))
    expected = (Turn("user", "Q"), Turn("assistant", "Wait.", "R", (ToolCall("tide", BREST),) * 2))
    assert Layout().read({"conversations": turns}) == Conversation(expected)


def test_a_file_gives_the_same_tokens_as_json_parquet_and_csv(models):
    sums = {"type": "object", "properties": {"terms": {"type": "array", "items": {"type": "integer"}}}}
    adding = [{"type": "function", "function": {"name": "add", "parameters": sums}}]
    rows = [
        CALLS["transformers"],
        {"messages": [user("Q"), answer("", tool_calls=[call({"terms": [1, 2]}, "add")])], "tools": adding},
        {"messages": [user("Q"), answer("no", weight=0), user("Q"), answer("A", reasoning_content="R")], "tools": None},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    pandas.DataFrame([{key: json.dumps(cell) for key, cell in row.items()} for row in rows]).to_csv("rows.csv")
    expected = trained(loaded(write_rows("rows.jsonl", rows), field(models))[0])
    for source in ("rows.parquet", "rows.csv", pandas.read_parquet("rows.parquet")):
        items, findings = loaded(source, field(models))
        assert (trained(items), findings) == (expected, [])


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"loss": "False"}, {"masked": True}])
def test_an_answer_that_is_marked_stays_as_context(models, mark):
    rows = [
        {"messages": [user("Q"), answer("99", **mark), user("Again"), answer("A")], "tools": t} for t in (None, TOOLS)
    ]
    assert texts(field(models, "qwen2_5"), rows) == (["A<|im_end|>"] * 2, [])


def test_of_a_prompt_and_a_completion_only_the_completion_is_trained(models):
    row = {"prompt": [user("Q"), answer("old"), user("Q")], "completion": [answer("A")]}
    assert texts(field(models, "qwen2_5"), [row]) == (["A<|im_end|>"], [])


def test_every_column_of_the_question_is_read_and_other_prose_is_named():
    row = {"instruction": "Be brief.", "context": "Peru", "question": "Its capital?", "answer": "Lima", "id": "7"}
    found = Layout().read(row | {"prompt": "### Be brief. ### Lima", "category": "open qa"})
    assert (found.turns[0].content, found.unused) == ("Be brief.\n\nPeru\n\nIts capital?", ())
    [unused] = Layout().read(row | {"choices": ["Lima", "Quito"]}).unused
    assert '"choices"' in unused.message
    assert not Layout(ignore=["choices"]).read(row | {"choices": ["Lima", "Quito"]}).unused


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("conversations", sharegpt(("human", "Why?"), ("gpt", "So."))),
        ("context", "Peru"),
        ("history", [["Why?", "So."]]),
        ("reasoning", "Hmm."),
        ("response", "Quito"),
        ("image_path", "a.jpg"),
        ("video_file", "a.mp4"),
    ],
)
def test_a_column_beside_the_messages_is_named_unless_it_repeats_them(models, column, cell):
    turns = (("human", "Its capital?"), ("gpt", "It is Lima."))
    copies = {"prompt": "Its capital?", "answer": "Lima", "conversations": sharegpt(*turns), "source": "talk.mp4"}
    row = {"messages": [user("Its capital?"), answer("It is Lima.")], **copies}
    _, [finding] = loaded(write_rows("rows.jsonl", [row, row | {column: cell}]), field(models))
    assert (finding.code, finding.line, f'"{column}"' in finding.message) == ("chat-unused", 2, True)


def test_a_table_of_mixed_layouts_reads_each_row_by_its_filled_columns():
    rows = [
        {"messages": [user("Q"), answer("A")]},
        {"conversations": sharegpt(("human", "Q"), ("gpt", "A"))},
        {"instruction": "Q", "output": "A"},
        {"prompt": "Q", "completion": "A"},
        {"messages": [{"role": "user", "parts": [{"text": "Q"}]}, answer({"type": "text", "text": "A"})]},
    ]
    nulls = {column: None for row in rows for column in row}
    for found in (Layout().read(nulls | row) for row in rows):
        assert (found, found.unused) == (Conversation((Turn("user", "Q"), Turn("assistant", "A"))), ())


def test_nothing_of_a_call_is_lost_in_silence():
    made = call({"day": datetime.datetime(2024, 5, 1), "at": datetime.datetime(2024, 5, 1, 9)}, thought="Hmm.")
    found = Layout().read({"system": [part("text", "S")], "messages": [user("Q"), answer("", tool_calls=[made])]})
    assert found.turns[0] == Turn("system", "S")
    assert found.turns[2].tool_calls[0].arguments == {"day": "2024-05-01", "at": "2024-05-01T09:00:00"}
    assert ['"thought"' in unused.message for unused in found.unused] == [True]


def test_an_unknown_key_is_named_once_with_its_line_unless_it_is_ignored(models):
    odd = {"messages": [user([{"type": "text", "text": "Q", "lang": "en"}]), answer("A", rating=5)]}
    path = write_rows("rows.jsonl", [{"messages": [user("Q"), answer("A")]}, odd, odd])
    _, findings = loaded(path, field(models))
    assert [(Path(found.file).name, found.line, found.code) for found in findings] == [
        ("rows.jsonl", 2, "chat-unused")
    ] * 2
    assert not loaded(path, field(models, ignore=["lang", "rating"]))[1]


@pytest.mark.parametrize(
    ("code", "row"),
    [
        ("chat-media", {"messages": [user([{"type": "video_url", "video_url": "a.mp4"}]), answer("A")]}),
        ("chat-media", {"messages": [user([{"type": "input_audio", "input_audio": {}}]), answer("A")]}),
        ("chat-media", {"messages": [user("<video>"), answer("A")], "videos": ["a.mp4"]}),
        ("chat-images", {"messages": [user([{"type": "image"}]), answer("A")]}),
        ("chat-part", {"messages": [user([{"type": "file", "file": "a.pdf"}]), answer("A")]}),
        ("chat-role", {"messages": [user("Q", tool_calls=[call(BREST)]), answer("A")]}),
        ("chat-no-answer", {"messages": [user("Q"), answer("A", weight=0)]}),
        ("chat-no-answer", {"messages": [user("Q"), answer("", reasoning_content="R")]}),
        ("cell-type", {"messages": [user("Q"), answer("A", weight=0.5)]}),
        ("cell-type", {"messages": [user("Q"), answer("", tool_calls=[call("{'port': ")])]}),
        ("cell-type", {"messages": [user("Q"), answer("", tool_calls=[{"name": "tide", "kwargs": BREST}])]}),
        ("cell-type", {"messages": [user("Q"), answer("A")], "tools": "tide"}),
    ],
)
def test_a_row_that_cannot_be_used_is_named_by_its_line(models, code, row):
    path = write_rows("rows.jsonl", [CALLS["trl"], row])
    assert refused(code, loaded, path, field(models)).line == 2


def test_images_in_parts_equal_images_in_a_column(models):
    red, blue = picture("data/red.png", (200, 0, 0)), picture("data/blue.png", (0, 0, 200))
    uri = f"data:image/png;base64,{base64.b64encode(Path(blue).read_bytes()).decode()}"

    def talk(first, second, **columns):
        turns = [user([first, part("text", "Q")]), answer("A"), user([second, part("text", "Q")]), answer("B")]
        return {"messages": turns, **columns}

    rows = [
        talk(part("text", "<image>"), {"type": "image"}, images=[Path(red).name, Path(blue).name]),
        talk({"type": "image", "image": "red.png"}, {"type": "image_url", "image_url": {"url": uri}}),
        talk({"type": "image", "path": "red.png"}, {"type": "image", "text": None}, image="blue.png"),
    ]
    chat = ChatField(tokenizer=models.llava, processor=models.llava)
    expected, *others = Loader(write_rows("data/rows.jsonl", rows), {"chat": chat}, 1, max_bad_rows=0, workers=0)
    assert not torch.equal(*expected["pixel_values"])
    for batch in others:
        assert all(torch.equal(batch[key], expected[key]) for key in ("input_ids", "labels", "pixel_values"))


@pytest.mark.parametrize("layout", [*CALLS, *REASONING])
def test_init_recognises_the_layout(cli, layout):
    row = json.dumps((CALLS | REASONING)[layout])
    write_rows(
        "rows.jsonl", [json.loads(row.replace('"Q"', f'"Why {n}?"').replace('A"', f'So {n}."')) for n in range(30)]
    )
    assert cli("init", "rows.jsonl", "-o", "config.yaml")[0] == 0
    assert "task: sft" in Path("config.yaml").read_text()
