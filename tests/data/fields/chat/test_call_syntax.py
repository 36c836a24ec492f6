"""Tool calls are read back from what each template writes, and compared as data."""

import importlib.util
from pathlib import Path

import pytest

from sennit.data.fields.chat.call_syntax import EXAMPLE, CallSyntax
from sennit.data.fields.chat.conversations import Conversation, ToolCall, Turn
from sennit.data.fields.chat.dialect import QUESTION, TOOL
from sennit.data.fields.chat.field import ChatField
from sennit.metrics import EvaluationRow
from sennit.metrics.generated import ToolCallAccuracy

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
ONE_OF_EACH_SYNTAX = [
    *("qwen2_5", "qwen3", "llama3_1", "gptoss", "mistral_large_4", "inkling", "lfm2_2_5", "olmo3_instruct_v2"),
    *("gemma4", "qwen3_coder", "qwen3_coder_v2", "glm4moe", "deepseekv4_1_flash", "muse_glimmer"),
]
ARGUMENTS = {"city": "São Paulo (SP), {a: b}", "days": -2.5, "deep": {"list": [True, None, "x"]}, "on": False}
CALLS = (ToolCall("weather.get_now", ARGUMENTS), ToolCall("ping", {}))


def writer(models, template):
    chat = ChatField(tokenizer=models.llama, template=template)
    return lambda *calls: chat.written(Conversation((QUESTION,), (TOOL,)), Turn("assistant", tool_calls=calls))


@pytest.mark.parametrize("name", [*ONE_OF_EACH_SYNTAX, "chatml-tools"])
def test_calls_are_read_back_and_a_cut_one_is_not(models, name):
    write = writer(models, name if name == "chatml-tools" else (TEMPLATES / f"{name}.jinja").read_text())
    syntax, written = CallSyntax.of(write(EXAMPLE)), write(CALLS[0])
    assert syntax.calls(written) == CALLS[:1]
    assert syntax.calls(written[: written.index("Paulo")]) == ()
    assert syntax.calls("It is sunny (I think), {or: not}.") == ()
    if name not in ("llama3_1", "gptoss"):  # They write one call an answer.
        assert syntax.calls(write(*CALLS)) == CALLS


def test_json_is_read_under_any_spacing_and_order_but_only_within_the_templates_tags(models):
    syntax = CallSyntax.of(writer(models, "chatml-tools")(EXAMPLE))
    call = '{"arguments":{"b":1},\n "name":"f"}'
    assert syntax.calls(f"Let me see.<tool_call>{call}</tool_call>") == (ToolCall("f", {"b": 1}),)
    assert syntax.calls(call) == syntax.calls(f"<tool_call>{call}</tool_call><tool_call>{{oops") == ()


@pytest.mark.parametrize(
    ("given", "accuracy"),
    [
        ([("g", {}), ("f", {"b": [2.0], "a": 1})], 1),
        ([("f", {"a": True, "b": [2]}), ("g", {})], 0),
        ([("f", {"a": "1", "b": [2]}), ("g", {})], 0),
        ([("f", {"a": 1, "b": [2]})], 0),
        ([("f", {"a": 1, "b": [2]}), ("g", {}), ("g", {})], 0),
        ([("other", {})], 1),
        ([], 0),
    ],
)
def test_calls_are_compared_as_data_with_each_reference(given, accuracy):
    references = ((ToolCall("f", {"a": 1, "b": [2]}), ToolCall("g", {})), (ToolCall("other", {}),))
    row = EvaluationRow(prediction=tuple(ToolCall(*call) for call in given), target=references)
    assert ToolCallAccuracy().compute([row]) == accuracy
