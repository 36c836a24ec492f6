"""Evaluation by generation, through real runs of tiny models."""

import json
import logging
from pathlib import Path

import pytest

import sennit
from sennit.metrics import EvaluationRow
from sennit.metrics.texts import Cider
from sennit.models import Network
from tests.helpers import (
    as_file,
    curve,
    experiment,
    interrupted,
    language_config,
    merged,
    picture,
    read_rows,
    refused,
    write_chats,
    write_pairs,
    write_rows,
)

SEEN = []
TOOL = {"name": "paint", "parameters": {"type": "object", "properties": {"colour": {"type": "string"}}}}
CAPTIONS = {number: [f"a cat {number}", f"the dog {number} sat", f"red thing {number}"] for number in (7, 8, 9, 10)}


@sennit.register("answer_length")
class AnswerLength(sennit.Metric):
    of_generated_text = True
    higher_is_better = False

    def compute(self, rows):
        SEEN[:] = [(row.prediction, row.target) for row in rows]
        return sum(len(row.prediction) for row in rows) / len(rows)


def generating(model, data, *metrics, **changes):
    task = {"type": "sft", "metrics": list(metrics), "max_new_tokens": 5}
    return merged(language_config(task, model, data), **changes)


def seen(config, *overrides):
    sennit.evaluate(config, *overrides)
    return list(SEEN)


def tool_chat(colour):
    call = {"type": "function", "function": {"name": "paint", "arguments": {"colour": colour}}}
    turns = [("user", colour), ("assistant", ""), ("tool", "good"), ("assistant", "yes")]
    messages = [{"role": role, "content": content} for role, content in turns]
    messages[1]["tool_calls"] = [call]
    return {"messages": messages, "tools": [TOOL]}


def write_coco():
    images = [{"id": n, "file_name": Path(picture(f"images/{n:012d}.jpg", seed=n)).name} for n in CAPTIONS]
    notes = [{"id": at, "image_id": n, "caption": CAPTIONS[n][at]} for at in range(3) for n in CAPTIONS]
    Path("captions.json").write_text(json.dumps({"images": images, "annotations": notes}))
    return images


def captioning(models, data, *metrics, **chat):
    chat = {"prompt_template": "Describe the picture.", "response": "text"} | chat
    return generating(models.llava, data, *metrics, data__fields={"chat": chat}, trainer__steps=1)


def test_the_scored_answers_are_those_of_predict_at_any_batch_size(models):
    config = generating(models.llama, write_chats("c.jsonl"), "answer_length", task__temperature=1.5)
    run = sennit.train(config)
    scored = seen(run.path)
    results = sennit.load(run).predict("c.jsonl", temperature=0)
    last = [row["messages"][-1]["content"] for row in read_rows("c.jsonl")]
    assert sorted(scored) == sorted((result["response"], (text,)) for result, text in zip(results, last, strict=True))
    assert len({prediction for prediction, _ in scored}) > 1
    assert run.metrics["val"]["stopped"] == sum(result["stopped"] for result in results) / 16
    assert seen(run.path, "trainer.batch_size=1", "task.generated_rows=5") == scored[:5]
    write_rows("reversed.jsonl", read_rows("c.jsonl")[::-1])
    assert seen(run.path, "data.val=reversed.jsonl", "task.generated_rows=5", "seed=3") == scored[:5]


def test_batches_shrink_when_memory_runs_out(models, monkeypatch):
    config = generating(models.llama, write_chats("c.jsonl", 7), "answer_length")
    roomy, generate = seen(config), Network.generate

    def cramped(model, batch, **options):
        if len(batch.samples) > 2:
            raise MemoryError
        return generate(model, batch, **options)

    monkeypatch.setattr(Network, "generate", cramped)
    assert seen(config) == roomy


def test_an_encoder_decoder_is_scored_on_what_it_predicts(models):
    rows = [{"prompt": "a cat " * number, "response": "no"} for number in (1, 2, 3)]
    run = sennit.train(generating(models.t5, write_rows("c.jsonl", rows), "answer_length", trainer__steps=1))
    assert sorted(SEEN) == sorted((result["response"], ("no",)) for result in sennit.load(run).predict(rows))


def test_a_run_without_such_a_metric_generates_nothing(models, monkeypatch):
    monkeypatch.setattr(Network, "generate", None)
    run = sennit.train(generating(models.llama, write_chats("c.jsonl"), trainer__steps=1))
    assert list(run.metrics["val"]) == ["loss", "perplexity", "token_accuracy"]
    assert "examples" not in run.summary


def test_a_resumed_run_shows_the_untuned_answers_as_text_and_follows_its_monitor(models, caplog):
    rows = [{"prompt": f"<script>\x1b[2J {number}", "response": "a cat"} for number in range(6)]
    shape = {"trainer__monitor": "answer_length", "trainer__eval_every": 1, "trainer__check": True}
    config = generating(models.llama, write_rows("c.jsonl", rows), "answer_length", optimizer__lr=2e-2, **shape)
    untuned = [example["answer"] for example in sennit.evaluate(config)["examples"]]
    interrupted(config, 2)
    with caplog.at_level(logging.INFO, "sennit"):
        run = sennit.train(config)
    tuned = [example["answer"] for example in sennit.evaluate(run.path)["examples"]]
    shown = [(example["before"], example["after"]) for example in run.summary["examples"]]
    assert shown == list(zip(untuned, tuned, strict=True))
    assert untuned != tuned
    lengths = curve(run, "answer_length", "val")
    assert run.metrics["val"]["answer_length"] == min(lengths) < max(lengths)
    report = (run.path / "report.html").read_text()
    assert report.count("<b>Before:</b>") == report.count("<b>After:</b>") == caplog.text.count("before:") == 3
    assert "<script>" not in report
    assert "\x1b[2J" not in caplog.text


def test_a_model_that_learns_its_calls_is_scored_on_them_and_not_on_the_last_turn(models):
    data = write_rows("c.jsonl", [tool_chat("red"), tool_chat("blue")])
    changes = {"data__fields": {"chat": {"template": "chatml-tools"}}, "task__max_new_tokens": 90}
    config = generating(models.llama, data, "tool_call_accuracy", "exact_match", **changes)
    run = sennit.train(config, "trainer.steps=120", "trainer.eval_every=120", "optimizer.lr=1e-2")
    assert [run.metrics["val"][name] for name in ("tool_call_accuracy", "exact_match", "stopped")] == [1, 1, 1]
    rows = [tool_chat("red"), tool_chat("blue")]
    rows[1]["messages"][1]["tool_calls"][0]["function"]["arguments"] = {"colour": "green"}
    metrics = sennit.evaluate(run.path, f"data.val={write_rows('other.jsonl', rows)}")["metrics"]
    assert metrics["tool_call_accuracy"] == 0.5


def test_a_metric_with_nothing_to_score_is_refused_before_the_first_step(models):
    config = generating(models.llama, write_chats("c.jsonl"), "tool_call_accuracy")
    assert "tool call" in refused("metric-unfit", sennit.train, config).message
    assert not Path("run/checkpoints").exists()


def test_a_prompt_past_max_length_is_named_and_not_scored(models, caplog):
    turns = [("user", "a"), ("assistant", "no"), ("user", "cat " * 60), ("assistant", "yes")]
    messages = [{"role": role, "content": content} for role, content in turns]
    data = write_rows("c.jsonl", [{"messages": messages[:2]}, {"messages": messages}])
    config = generating(models.llama, data, "exact_match", data__fields={"chat": {"max_length": 48}})
    assert sennit.evaluate(config)["generated"] == 1
    assert "c.jsonl:2: no generated answer is scored" in caplog.text


def test_every_layout_of_captions_asks_once_for_an_image_with_all_its_references(models):
    names = [image["file_name"] for image in write_coco()]
    by_name = dict(zip(names, CAPTIONS.values(), strict=True))
    images = [{"filename": name, "sentences": [{"raw": text} for text in texts]} for name, texts in by_name.items()]
    Path("karpathy.json").write_text(json.dumps({"images": images}))
    lines = [f"{name}#{at}\t{text}\n" for name, texts in by_name.items() for at, text in enumerate(texts)]
    Path("flickr.token").write_text("".join(lines))
    metrics = sennit.evaluate(captioning(models, "captions.json", "answer_length", "cider"))["metrics"]
    scored = list(SEEN)
    assert sorted(list(target) for _, target in scored) == sorted(CAPTIONS.values())
    assert metrics["cider"] == Cider().compute([EvaluationRow(prediction=text, target=to) for text, to in scored])
    for path, kind in (("captions.json", "coco_images"), ("karpathy.json", "karpathy"), ("flickr.token", "flickr")):
        assert seen(captioning(models, {"path": path, "type": kind}, "answer_length")) == scored


def test_training_draws_each_of_an_images_captions(models):
    write_coco()
    built = experiment(captioning(models, {"path": "captions.json", "type": "coco_images"}))
    samples, chat = built.samples("train"), built.fields["chat"]
    drawn = [chat.conversation(samples.pick([0], epoch)[0]).turns for epoch in range(20)]
    assert {answer.content for _, answer in drawn} == set(CAPTIONS[7])
    assert {(ask.content, ask.images) for ask, _ in drawn} == {
        ("<image>Describe the picture.", ("images/000000000007.jpg",))
    }


def test_predict_writes_cocos_results_with_one_caption_for_each_image(models, cli):
    images = write_coco()
    sennit.train(captioning(models, "captions.json"))
    Path("image_info.json").write_text(json.dumps({"images": images}))
    rows = [{"image": f"images/{image['file_name']}", "caption": "a"} for image in images for _ in range(2)]
    written = []
    for source in ("captions.json", "image_info.json", "images", write_rows("rows.jsonl", rows)):
        status, _, error = cli("predict", "run", source, "-o", "results.json")
        assert status == 0, error
        written.append(json.loads(Path("results.json").read_text()))
    assert [(list(row), row["image_id"]) for row in written[0]] == [(["image_id", "caption"], n) for n in CAPTIONS]
    assert written[1:] == written[:1] * 3


def test_a_vqa_question_is_put_into_the_template_and_scored_against_all_answers(models, cli):
    write_coco()
    answers = ["red"] * 7 + ["blue"] * 3
    questions = [{"question_id": n, "image_id": 7, "question": f"what {n}?"} for n in range(2)]
    notes = [{"question_id": n, "answers": [{"answer": answer} for answer in answers]} for n in range(2)]
    Path("questions.json").write_text(json.dumps({"questions": questions}))
    Path("annotations.json").write_text(json.dumps({"annotations": notes}))
    chat = {"prompt_template": "{{Briefly}}: {question}", "response": "answers"}
    config = captioning(models, "questions.json", "answer_length", "vqa_accuracy", **chat)
    run = sennit.train(as_file(config), "trainer.steps=30", "trainer.eval_every=30", "optimizer.lr=1e-2")
    assert [target for _, target in SEEN] == [tuple(answers)] * 2
    assert {example["prompt"] for example in run.summary["examples"]} == {
        f"<image>{{Briefly}}: what {n}?" for n in (0, 1)
    }
    assert run.metrics["val"]["vqa_accuracy"] == pytest.approx(1)
    assert cli("predict", "run", "questions.json", "-o", "results.json")[0] == 0
    assert json.loads(Path("results.json").read_text()) == [{"question_id": n, "answer": "red"} for n in range(2)]


def test_a_caption_never_loses_its_image_in_silence(models, caplog):
    write_coco()
    assert "prompt_template" in refused("chat-images", sennit.train, generating(models.llava, "captions.json")).fix
    refused("chat-images", sennit.train, merged(captioning(models, "captions.json"), model__name=models.llama))
    elsewhere = write_rows("rows.jsonl", [{"photo": "images/000000000007.jpg", "text": "a cat", "question": "what"}])
    assert "no image" in refused("chat-images", sennit.train, captioning(models, elsewhere)).message
    refused("config-required", sennit.train, captioning(models, "captions.json", response=None))
    experiment(captioning(models, elsewhere, prompt_template="Say {question}"))
    assert 'column "photo" names an image' in caplog.text
    experiment(generating(models.llama, "captions.json"))
    assert 'column "image" names an image' in caplog.text


def test_a_caption_is_named_by_its_file_and_a_rows_own_question_is_not_dropped_in_silence(models, caplog):
    write_coco()
    sennit.train(captioning(models, "captions.json"))
    picture("photos/dog.jpg")
    assert [row["image_id"] for row in sennit.load("run").predict("photos")] == ["dog.jpg"]
    assert "chat-unused" not in caplog.text
    sennit.load("run").predict([{"image": "photos/dog.jpg", "question": "what is red"}])
    assert 'column "question" is not asked' in caplog.text


def test_init_writes_a_config_that_captions(models, cli):
    write_coco()
    assert cli("init", "captions.json", "--task", "sft")[0] == 0
    (sample, *_) = sennit.show("config.yaml", f"model.name={models.llava}", "data.val=null")["samples"]
    trained = [run["text"] for run in sample["fields"]["chat"]["runs"] if run["role"] == "trained"]
    assert "<image>" in sample["fields"]["chat"]["text"]
    assert any(caption in trained[0] for captions in CAPTIONS.values() for caption in captions)


def test_dpo_scores_generated_answers_against_the_chosen_ones(models):
    pairs = write_pairs("pairs.jsonl")
    task = {"type": "dpo", "metrics": ["answer_length"], "max_new_tokens": 3}
    scored = seen(language_config(task, models.llama, pairs))
    assert sorted(target for _, target in scored) == sorted((row["chosen"][0]["content"],) for row in read_rows(pairs))


def test_the_check_names_a_metric_without_rows_and_a_monitor_without_its_metric(models):
    chats = write_chats("c.jsonl")
    assert [
        found.code for found in sennit.check(generating(models.llama, chats, "tool_call_accuracy")).of("error")
    ] == ["metric-unfit"]
    (found,) = sennit.check(generating(models.llama, chats), "trainer.monitor=rouge_l").of("error")
    assert found.fix.startswith("add rouge_l to task.metrics") and "loss_loss" not in found.fix
