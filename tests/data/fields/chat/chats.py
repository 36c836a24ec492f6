"""Rows of chats, the templates that trl ships, and the comparison with what transformers serves."""

import importlib.util
import re
from pathlib import Path

import numpy as np

from sennit.data import Loader
from sennit.errors import listener
from tests import tiny

_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TRL = {file.stem: file.read_text(encoding="utf-8") for file in sorted(_FOLDER.glob("*.jinja"))}
_TOKEN = r"<[|\uff5c][\w\u2581/]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|s|assistant|\w+_of_\w+)>"

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Its height", "parameters": PORT}}]


def tokenizer_for_all(template=None):
    """Makes one small tokenizer that has the special tokens of every template."""
    special = sorted({token for source in TRL.values() for token in re.findall(_TOKEN, source)})
    return tiny.byte_tokenizer(template, eos="<eos>", special=["<eos>", "<bos>", *special], bos_token="<bos>")


def system(text):
    return {"role": "system", "content": text}


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def answer(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def call(arguments, name="tide", **keys):
    return {**keys, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content, **keys):
    return {"role": "tool", "content": content, **keys}


def loaded(rows, field):
    """Returns the item of every sample in order, and the findings that loading announced."""
    findings, items = [], []
    token = listener.set(lambda finding: findings.append(finding) or False)
    try:
        for batch in Loader(rows, {"chat": field}, 1, max_bad_rows=0, workers=0):
            items.append({key: batch[key][0].numpy() for key in ("input_ids", "labels") if key in batch})
    finally:
        listener.reset(token)
    return items, [finding for finding in findings if finding.code != "padding-aligned"]


def trained(items):
    """Returns the ids before each trained answer, and its own."""
    pairs = []
    for item in items:
        ids, edges = item["input_ids"].tolist(), np.diff(item["labels"] >= 0, prepend=False, append=False)
        pairs += [(ids[:start], ids[start:end]) for start, end in np.flatnonzero(edges).reshape(-1, 2)]
    return pairs


def served(tokenizer, messages, **options):
    """Returns the ids that transformers gives the model before each answer."""
    return [
        tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True, **options)["input_ids"]
        for index, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
