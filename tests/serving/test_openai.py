"""The routes of OpenAI's API, through its own client."""

import json
import time

import openai
import pytest
import torch

import sennit
from sennit.api.completing import _Cutter
from sennit.tasks.sft import Sft
from tests.helpers import language_config, write_rows
from tests.serving.servers import served, uri

QUESTION = [{"role": "user", "content": "what is red"}]
ANSWER = "a cat sat on the mat"
TOOLS = [{"type": "function", "function": {"name": "paint", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def tuned(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    rows = write_rows(folder / "chats.jsonl", [{"messages": [*QUESTION, {"role": "assistant", "content": ANSWER}]}])
    changes = {"trainer__steps": 60, "trainer__eval_every": 60, "trainer__batch_size": 1, "optimizer__lr": 1e-2}
    return sennit.train(language_config("sft", models.qwen2, rows, output=str(folder / "run"), **changes)).path


def client_of(server, key="none"):
    return openai.OpenAI(base_url=str(server.base_url.join("/v1")), api_key=key, max_retries=0)


def pieces_of(stream):
    chunks = list(stream)
    choices = [chunk.choices[0] for chunk in chunks if chunk.choices]
    return [choice.delta.content for choice in choices if choice.delta.content], choices[-1].finish_reason, chunks[-1]


def test_a_chat_answer_is_predicts_whole_and_streamed(tuned):
    assert sennit.load(tuned).predict([{"messages": QUESTION}])[0]["response"] == ANSWER
    with served(tuned, api_key="sesame") as server:
        client = client_of(server, "sesame")
        ask = {"model": client.models.list().data[0].id, "messages": QUESTION}
        whole = client.chat.completions.create(**ask)
        assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (ANSWER, "stop")
        stream = client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
        pieces, reason, last = pieces_of(stream)
        assert ("".join(pieces), reason, last.usage) == (ANSWER, "stop", whole.usage)
        assert len(pieces) > 3
        cut = client.chat.completions.create(**ask, max_tokens=3)
        assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (3, "length")
        stopped = client.chat.completions.create(**ask, stop=["sat on", "zebra"])
        assert stopped.choices[0].message.content == "a cat "
        assert stopped.usage.completion_tokens < whole.usage.completion_tokens
        assert "".join(pieces_of(client.chat.completions.create(**ask, stop="sat on", stream=True))[0]) == "a cat "
        hot = [client.chat.completions.create(**ask, temperature=2, seed=seed, max_tokens=20) for seed in (1, 1, 2)]
        assert hot[0].choices == hot[1].choices != hot[2].choices
        long = [{"role": "user", "content": "cat " * 5000}]
        for wrong in ({"n": 2}, {"messages": [], "stream": True}, {"messages": [{"role": "nobody", "content": "a"}]}):
            with pytest.raises(openai.BadRequestError):
                client.chat.completions.create(**ask | wrong)
        with pytest.raises(openai.APIStatusError, match=r"413.*--max-tokens"):
            client.chat.completions.create(**ask | {"messages": long, "stream": True})
        with pytest.raises(openai.AuthenticationError):
            client_of(server).chat.completions.create(**ask)


def test_text_that_may_start_a_stop_is_held_back_and_not_lost():
    given = []
    cutter = _Cutter(["<end>"], given.append)
    for piece in ("a <e", "gg <", "en"):
        cutter.add(piece)
    assert given == ["a ", "<egg "]
    cutter.give()
    assert "".join(given) == "a <egg <en"


def test_the_model_stops_writing_when_the_client_has_gone(tuned, monkeypatch):
    steps, predict = [], Sft.predict

    def endless(self, model, batch, **options):
        def slowly(ids, scores):
            steps.append(time.sleep(0.01))
            return scores

        return predict(
            self, model, batch, **options, min_new_tokens=options["max_new_tokens"], logits_processor=[slowly]
        )

    monkeypatch.setattr(Sft, "predict", endless)
    with served(tuned) as server:
        create = client_of(server).chat.completions.create
        with create(model="", messages=QUESTION, max_tokens=400, stream=True) as stream:
            next(stream)
        create(model="", messages=QUESTION, max_tokens=1)
    assert len(steps) < 200


@pytest.mark.slow
def test_tool_calls_come_back_as_calls(models):
    call = {"type": "function", "function": {"name": "paint", "arguments": {"c": 1}}}
    rows = write_rows(
        "t.jsonl", [{"messages": [*QUESTION, {"role": "assistant", "tool_calls": [call]}], "tools": TOOLS}]
    )
    changes = {"trainer__steps": 200, "trainer__eval_every": 200, "trainer__batch_size": 1, "optimizer__lr": 1e-2}
    config = language_config("sft", models.qwen2, rows, data__fields={"chat": {"template": "chatml-tools"}}, **changes)
    with served(sennit.train(config)) as server:
        create = client_of(server).chat.completions.create
        (choice,) = create(model="", messages=QUESTION, tools=TOOLS).choices
        *_, last = create(model="", messages=QUESTION, tools=TOOLS, stream=True)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    for (made,) in (choice.message.tool_calls, last.choices[0].delta.tool_calls):
        assert (made.function.name, json.loads(made.function.arguments)) == ("paint", {"c": 1})


def test_a_picture_in_a_chat_is_sent_and_never_fetched(models, memes):
    picture = memes / "img/1.jpg"
    rows = write_rows("chats.jsonl", [{"prompt": "what is", "response": "a cat", "image": str(picture)}])
    run = sennit.train(language_config("sft", models.llava, rows, trainer__steps=1, trainer__batch_size=1))

    def showing(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "what is"}]
        return [{"role": "user", "content": parts}]

    (wanted,) = sennit.load(run).predict([{"messages": showing(uri(picture))}], max_new_tokens=4)
    with served(run) as server:
        create = client_of(server).chat.completions.create
        answer = create(model="", messages=showing(uri(picture)), max_tokens=4)
        assert answer.choices[0].message.content == wanted["response"]
        with pytest.raises(openai.BadRequestError, match="can name no URL"):
            create(model="", messages=showing(str(picture)))


def test_embeddings_are_predicts(dual):
    texts = ["red cat", "a blue dog on the mat"]
    wanted = [result["text_embedding"] for result in sennit.load(dual).predict([{"text": text} for text in texts])]
    with served(dual) as server:
        create = client_of(server).embeddings.create
        for options in ({}, {"encoding_format": "float"}):
            found = [item.embedding for item in create(model="any", input=texts, **options).data]
            torch.testing.assert_close(torch.tensor(found), torch.tensor(wanted))
        for wrong in ({"input": ["a", ""]}, {"input": [[1, 2]]}, {"input": "a", "dimensions": 3}):
            with pytest.raises(openai.BadRequestError):
                create(model="any", **wrong)


def test_an_answer_that_was_begun_is_refused(tuned):
    begun = [*QUESTION, {"role": "assistant", "content": "a cat"}]
    with served(tuned) as server, pytest.raises(openai.BadRequestError, match="last message"):
        client_of(server).chat.completions.create(model="mine", messages=begun)
