"""Each answer is trained once, after the tokens that transformers' template gives at inference."""

import json
import pickle

import numpy as np
import pytest

from sennit.compat.settings import as_in_format_1
from sennit.data import ChatField, Loader, read
from sennit.data.fields.chat.conversations import Conversation, ToolCall, Turn
from sennit.data.fields.chat.serving import ChatTemplate
from sennit.data.sample import Sample
from sennit.errors import BadSample
from tests import tiny
from tests.data.fields.chat import chats
from tests.data.fields.chat.chats import TOOLS, TRL, answer, call, loaded, result, served, system, trained, user
from tests.helpers import refused, write_rows

PLAIN = [user("Q1"), answer("A1"), user("Q2"), answer("A2")]
THINKING = [user("Q1"), answer("A1", reasoning_content="R1"), user("Q2"), answer("A2", reasoning_content="R2")]
ON_COMMAND = tiny.CHATML + "{{ '[BRIEF]' if add_generation_prompt and '/brief' in messages[-1].content }}"


def calling(arguments=None, content=""):
    made = answer(content, tool_calls=[call(arguments or {"port": "Brest"}, id="abcdefgh1")])
    return [user("Q1"), made, result("4 m", tool_call_id="abcdefgh1", name="tide"), answer("A1"), *PLAIN[2:]]


@pytest.fixture(scope="module")
def tokenizer():
    return chats.tokenizer_for_all()


@pytest.fixture(scope="module")
def under(tokenizer):
    field = ChatField(tokenizer=tokenizer, max_length=100_000)
    field.tokenizer.full  # noqa: B018 - Loaded once, for all the variants.

    def variant(template, **settings):
        other = field.variant(template=TRL.get(template, template), **settings)
        other._named = set()
        return other

    return variant


def answers(tokenizer, items):
    return [tokenizer.decode(ids) for _, ids in trained(items)]


def as_the_template_takes(tokenizer, forms, words, **options):
    """Returns the first form of a conversation in whose last prompt transformers shows these words, if any."""
    in_parts = [[{**m, "content": [{"type": "text", "text": m["content"]}]} for m in form] for form in forms[:1]]
    for messages in forms + in_parts:
        try:
            prompts = served(tokenizer, messages, **options)
        except Exception:  # A template raises what it likes.
            continue
        if all(word in tokenizer.decode(prompts[-1]) for word in words):
            return prompts
    return None


# A template that ends in _training is trl's own copy of another, with the answers marked.
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * n.endswith("_training")) for n in TRL])
def test_every_template_of_trl_trains_what_it_serves(tokenizer, under, name):
    field, as_json = under(name), json.dumps({"port": "Brest"})
    forms_of_a_call = [calling(arguments, content) for content in ("", None) for arguments in (None, as_json)]
    cases = [
        ([PLAIN], None, ["Q2", "A1"], ["A1", "A2"]),
        ([[system("Rules"), *PLAIN]], None, ["Q2", "A1"], ["A1", "A2"]),
        ([THINKING], None, ["Q2", "A1"], ["A1", "A2"]),
        (forms_of_a_call, TOOLS, ["Brest", "4 m"], ["Brest", "A1", "A2"]),
    ]
    for forms, tools, shown, said in cases:
        rows = [{"messages": forms[0], "tools": tools}]
        prompts = as_the_template_takes(tokenizer, forms, shown, tools=tools, chat_template=TRL[name])
        if prompts is None:
            assert forms[0] is not PLAIN
            refused("chat-template", loaded, rows, field)
            continue
        items, findings = loaded(rows, field)
        assert [before for before, _ in trained(items)] == prompts
        for (_, ids), words in zip(trained(items), said, strict=True):
            assert words in tokenizer.decode(ids)
            assert [token in field.stop_ids for token in ids] == [False] * (len(ids) - 1) + [True]
        if forms[0] is THINKING:
            is_trained = all(f"R{number}" in text for number, text in enumerate(answers(tokenizer, items), 1))
            assert is_trained != any("reasoning" in finding.message for finding in findings)
        elif not tools:
            assert not findings
        if forms[0] is PLAIN:
            # The whole conversation is kept as it is, wherever that is also what is served.
            whole, _ = loaded(rows, field.variant(literal=True))
            if [before for before, _ in trained(whole)] == prompts:
                assert trained(whole) == trained(items)


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("olmo3_instruct", [*PLAIN[:2], system("Rules"), *PLAIN[2:]]),
        ("glm4moe", [*PLAIN[:2], system("Rules"), *PLAIN[2:]]),
        ("deepseekv3_v2", [*PLAIN[:2], system("Rules"), *PLAIN[2:]]),
        ("deepseekv3_v2", [system("Rules"), answer("Hello"), *PLAIN]),
        ("glm4moe", [*PLAIN[:2], answer("More"), *PLAIN[2:]]),
        ("qwen3", [*PLAIN[:2], user("<tool_response>4 m</tool_response>"), answer("A2")]),
        (ON_COMMAND, [*PLAIN, user("Q3 /brief"), answer("A3")]),
    ],
    ids=range(7),
)
def test_a_plain_chat_that_is_unlike_the_usual_ones_trains_what_it_serves(tokenizer, under, name, messages):
    field = under(name)
    pairs = trained(loaded([{"messages": messages}], field)[0])
    assert [before for before, _ in pairs] == served(tokenizer, messages, chat_template=field.settings.template)
    assert all(ids[-1] in field.stop_ids for _, ids in pairs)


@pytest.mark.parametrize("name", ["mistral_large_4", "gemma4_v5"])
def test_answers_that_a_template_runs_together_are_refused(under, name):
    rows = [{"messages": PLAIN}, {"messages": [*PLAIN, answer("More")]}]
    finding = refused("chat-template", loaded, rows, under(name))
    assert (finding.line, finding.fix) == (2, "join them into one message.")


def test_no_reasoning_is_trained_after_a_result_while_thinking_is_off(tokenizer, under):
    messages = [*calling()[:3], answer("A1", reasoning_content="R1")]
    items, findings = loaded([{"messages": messages}], under("deepseekv3_v5"))
    assert answers(tokenizer, items)[-1].startswith("A1")
    assert ["reasoning" in finding.message for finding in findings] == [True]


def test_an_answer_of_which_the_template_leaves_nothing_is_refused(under):
    rows = [{"messages": [user("Q"), answer("<think>R</think>")]}]
    assert "reasoning" in refused("chat-template", loaded, rows, under("deepseekv3_v5")).message


def test_a_run_of_format_1_reads_its_rows_as_it_began(tokenizer, under):
    field = under("qwen3")
    field = field.variant(**as_in_format_1(field.settings).model_dump(include={"literal", "ignore"}))
    [item], findings = loaded([{"messages": PLAIN, "tools": TOOLS, "video": "clip"}], field)
    whole = tokenizer.apply_chat_template(PLAIN, chat_template=TRL["qwen3"])["input_ids"]
    assert (item["input_ids"].tolist(), findings) == (whole, [])


def test_a_row_gives_only_as_many_samples_as_its_rewritten_turns_need(tokenizer, under):
    steps = [answer("", reasoning_content="R0", tool_calls=[call({"port": "Brest"})]), result("4 m")]
    row = {"messages": [THINKING[0], *steps, *THINKING[1:]], "tools": TOOLS}
    items, findings = loaded([{"messages": PLAIN}, row], under("qwen3"))
    assert ([len(trained([item])) for item in items], findings) == ([2, 2, 1], [])
    assert answers(tokenizer, items)[-2:] == [f"<think>\nR{n}\n</think>\n\nA{n}<|im_end|>" for n in (1, 2)]


@pytest.mark.parametrize("batching", [{"batch_size": 3}, {"batch_tokens": 200}])
def test_split_rows_are_the_same_samples_with_workers_and_from_a_stream(under, batching):
    rows = [{"messages": [user(f"Q{n}"), *(THINKING * 2)[1 : 2 * (n % 4 + 1)]]} for n in range(8)]
    path = write_rows("rows.jsonl", rows)

    def steps(source, field, workers):
        loader = Loader(source, {"chat": field}, workers=workers, max_bad_rows=0, **batching)
        return [batch["labels"].tolist() for batch in loader]

    alone = steps(path, under("qwen3"), 0)
    assert sum(map(len, alone)) == sum(n % 4 + 1 for n in range(8))
    assert steps(path, pickle.loads(pickle.dumps(under("qwen3"))), 2) == alone
    assert steps(read(path, stream=True), under("qwen3"), 0) == alone


def test_template_arguments_of_the_field_and_of_a_row_reach_the_prompt(tokenizer, under):
    prompts = served(tokenizer, PLAIN, chat_template=TRL["qwen3"], enable_thinking=False)
    stated = loaded([{"messages": PLAIN}], under("qwen3", template_arguments={"enable_thinking": False}))
    in_row = loaded([{"messages": PLAIN, "chat_template_kwargs": {"enable_thinking": False}}], under("qwen3"))
    for items, findings in (stated, in_row):
        assert ([before for before, _ in trained(items)], findings) == (prompts, [])
        assert answers(tokenizer, items) == ["A1<|im_end|>", "A2<|im_end|>"]
    _, [finding] = loaded([{"messages": PLAIN}], under("qwen3", template_arguments={"enable_thinkin": False}))
    assert (finding.code, finding.fix) == ("setting-unused", 'did you mean "enable_thinking"?')


def test_reasoning_that_has_no_place_is_named_or_placed_by_the_setting(tokenizer, under):
    rows = [{"messages": PLAIN}, {"messages": THINKING[:2]}]
    for field in (under("qwen2_5"), under("qwen3", template_arguments={"enable_thinking": False})):
        items, [finding] = loaded(rows, field)
        assert (finding.code, finding.line, "reasoning" in finding.message) == ("chat-unused", 2, True)
        assert answers(tokenizer, items)[-1] == "A1<|im_end|>"
    for setting, expected in (("inline", "<think>\nR1\n</think>\n\nA1<|im_end|>"), ("drop", "A1<|im_end|>")):
        items, findings = loaded(rows[1:], under("qwen2_5", reasoning=setting))
        assert (answers(tokenizer, items), findings) == ([expected], [])


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_reasoning_that_a_template_cuts_from_finished_turns_is_trained(tokenizer, under, opening):
    template = tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    field = under(template.replace("assistant\n", f"assistant\n{opening}"))
    items, findings = loaded([{"messages": [user("Q"), answer("<think>\nR\n</think>\n\nA")]}], field)
    assert (opening + answers(tokenizer, items)[0], findings) == ("<think>\nR\n</think>\n\nA<|im_end|>", [])


def test_a_system_message_that_moves_to_the_last_question_is_seen_before_each_answer(tokenizer, under):
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
        "{{ messages[0].content ~ ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}[/INST]"
        "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    items, findings = loaded([{"messages": [system("Rules"), *PLAIN]}, {"messages": PLAIN}], under(template))
    assert not findings
    assert [tokenizer.decode(item["input_ids"]) for item in items] == [
        "[INST] Rules Q1[/INST] A1</s>",
        "[INST] Q1[/INST] A1</s>[INST] Rules Q2[/INST] A2</s>",
        "[INST] Q1[/INST] A1</s>[INST] Q2[/INST] A2</s>",
    ]


def test_what_a_template_leaves_out_is_found_whatever_it_is(under):
    two_calls = [user("Q"), answer("", tool_calls=[call({"port": "Brest"}), call({"port": "Cork"})])]
    finding = refused("chat-template", loaded, [{"messages": PLAIN}, {"messages": two_calls}], under("gptoss"))
    assert (finding.line, "one of several tool calls" in finding.message) == (2, True)
    recent = tiny.CHATML.replace("in messages", "in messages[-8:]")
    assert (
        "a user's"
        in refused("chat-template", loaded, [{"messages": PLAIN * 3}], under(recent, split_answers=True)).message
    )
    deaf = tiny.CHATML.replace("in messages", "in messages if m.role != 'system'")
    row = {"messages": [system("e"), user("Q", name="Ann"), answer("A")], "tools": TOOLS, "documents": [{"text": "D"}]}
    said = " ".join(finding.message for finding in loaded([row], under(deaf))[1])
    assert all(what in said for what in ("a system message", "list of tools", '"documents"', '"name"'))


def test_a_rewrite_that_no_example_shows_is_refused_until_answers_are_split(tokenizer, under):
    template = tiny.CHATML.replace("m.content", "m.content | truncate(50) if not loop.last else m.content")
    messages = [user("Q1"), answer("<think>R</think>" + "good " * 20), *PLAIN[2:]]
    assert "split_answers" in refused("chat-template", loaded, [{"messages": messages}], under(template)).fix
    messages[1] = answer("good " * 20)
    assert "split_answers" in refused("chat-template", loaded, [{"messages": messages}], under(template)).fix
    shortening = tiny.CHATML.replace("m.content", "m.content.replace('very ', '') if not loop.last else m.content")
    messages[1] = answer("very good")
    items, _ = loaded([{"messages": messages}], under(shortening, split_answers=True))
    assert [before for before, _ in trained(items)] == served(tokenizer, messages, chat_template=shortening)
    assert answers(tokenizer, items) == ["very good<|im_end|>", "A2<|im_end|>"]


def test_long_conversations_are_not_rendered_once_for_each_answer(under, monkeypatch):
    renderings, render = [], ChatTemplate.render
    field = under("qwen2_5", max_length=600)
    assert not field.expands
    field.load(Sample(0, read([{"messages": calling(), "tools": TOOLS[:0]}]), 0))
    monkeypatch.setattr(ChatTemplate, "render", lambda *given, **named: renderings.append(1) or render(*given, **named))
    field.load(Sample(0, read([{"messages": PLAIN * 500}]), 0))
    assert len(renderings) == 2
    field.load(Sample(0, read([{"messages": calling() * 200}]), 0))
    assert len(renderings) < 250


def test_one_answer_and_its_prompt_give_the_same_tokens_as_the_row(tokenizer, under):
    field = under("qwen3")
    source = read([{"messages": THINKING, "tools": TOOLS}])
    prompt, last = field.conversation(Sample(0, source, 0)).prompt_and_answer()
    item, in_row = field.answer_item(prompt, last), field.load(Sample(0, source, 0, part=1))
    assert all(np.array_equal(item[key], in_row[key]) for key in in_row)
    [(before, _)] = trained([item])
    assert field.prompt_item(prompt)["input_ids"].tolist() == before
    assert field.for_prediction().load(Sample(0, source, 0))["input_ids"].tolist() == before
    with pytest.raises(BadSample, match="empty"):
        field.answer_item(prompt, Turn("assistant", " "))


def test_a_response_keeps_the_special_tokens_of_calls_and_reasoning(tokenizer, under):
    field, asked = under("qwen3"), Conversation((Turn("user", "Q"),), tuple(TOOLS))
    text = '<think>\nR\n</think>\n\n<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>'
    assert field.response(tokenizer.encode(f"<bos>{text}<|im_start|>")) == text
    assert field.written(asked, Turn("assistant", reasoning="R", tool_calls=(ToolCall("tide", {}),))) == text
    assert [under(name).written(asked, Turn("assistant", "A")) for name in ("qwen3", "gptoss")] == ["A", "A"]
