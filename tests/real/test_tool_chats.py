"""LLaMA-Factory's chats with tools and reasoning give the tokens of transformers' templates."""

import json

import pytest
import transformers

from sennit.data import ChatField, read
from tests.data.fields.chat.chats import TRL, answer, loaded, served, trained

pytestmark = pytest.mark.data


def calls(*texts):
    return [{"type": "function", "function": json.loads(text)} for text in texts]


def as_messages(row):
    """Rewrites a row of either file for transformers, with none of sennit's code."""
    messages = []
    for turn in row.get("conversations", ()):
        role = {"human": "user", "gpt": "assistant", "observation": "tool"}.get(turn["from"])
        messages.append(
            {"role": role, "content": turn["value"]} if role else answer("", tool_calls=calls(turn["value"]))
        )
    for turn in row.get("messages", ()):
        text, reasoning, made = (
            [part["value"] for part in turn["content"] if part["type"] == kind]
            for kind in ("text", "reasoning", "tool_call")
        )
        keys = {"reasoning_content": "".join(reasoning) or None, "tool_calls": calls(*made) or None}
        messages.append({"role": turn["role"], "content": "".join(text), **keys})
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in json.loads(row["tools"])
    ]
    return messages, tools or None


@pytest.mark.parametrize("name", ["glaive_en.json", "reason_tool_use.jsonl"])
@pytest.mark.parametrize("template", [None, "qwen3"])
def test_every_row_loads_with_transformers_tokens(real, name, template):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real / "qwen2.5")
    tokenizer.chat_template = TRL.get(template, tokenizer.chat_template)
    rows = read(real / "tool_chats" / name)
    items, findings = loaded(rows, ChatField(tokenizer=tokenizer, max_length=32768))
    found = iter(trained(items))
    for row in rows:
        messages, tools = as_messages(row)
        positions = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index, prompt in zip(positions, served(tokenizer, messages, tools=tools), strict=True):
            before, ids = next(found)
            assert before == prompt
            # A plain chat is one sample, in which earlier answers stand as the template writes earlier turns.
            is_plain = not tools and not any(message.get("reasoning_content") for message in messages)
            text = tokenizer.apply_chat_template(messages if is_plain else messages[: index + 1], tools, tokenize=False)
            rest = text.removeprefix(tokenizer.decode(prompt))
            assert tokenizer.decode(ids) == tokenizer.decode(
                tokenizer.encode("".join(rest.partition("<|im_end|>")[:2]))
            )
    assert next(found, None) is None
    loses_reasoning = template is None and name.startswith("reason")
    assert ["reasoning" in finding.message for finding in findings] == [True] * loses_reasoning
