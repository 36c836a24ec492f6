"""`sft` with an encoder-decoder."""

import pytest
import torch
import transformers as hf

import sennit
from tests import tiny
from tests.helpers import assert_same, curve, experiment, gradients, language_config, refused, write_rows

PAIRS = [
    ("the cat sat on the mat", "yes"),
    ("why", "a dog ran far home"),
    ("what is red", "no no"),
    ("hello", "a film"),
]


def pairs_config(model, **changes):
    rows = write_rows("pairs.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS])
    return language_config("sft", model, rows, **{"trainer__batch_size": 4} | changes)


def test_loss_and_gradients_are_those_of_transformers_on_each_row_alone(models):
    reference, tokenizer = (auto.from_pretrained(models.t5) for auto in (hf.AutoModelForSeq2SeqLM, hf.AutoTokenizer))
    rows = [tokenizer(prompt, text_target=answer, return_tensors="pt") for prompt, answer in PAIRS]
    counts = [row["labels"].numel() for row in rows]
    loss = sum(reference(**row).loss * count for row, count in zip(rows, counts, strict=True)) / sum(counts)
    loss.backward()
    expected = {f"backbone.model.{name}": weight.grad for name, weight in reference.named_parameters()}
    built = experiment(pairs_config(models.t5))
    for micro in (4, 3):
        assert_same(gradients(built, micro, count=4, training=True), (loss.item(), expected))
    assert sennit.evaluate(pairs_config(models.t5))["metrics"]["loss"] == pytest.approx(loss.item())


def test_it_learns_answers_and_its_export_gives_them(models, caplog):
    changes = {"trainer__steps": 60, "trainer__eval_every": 60, "optimizer__lr": 1e-2, "trainer__check": True}
    sennit.train(pairs_config(models.t5, **changes))
    predicted = sennit.load("run").predict([{"prompt": prompt} for prompt, _ in PAIRS])
    assert [(row["response"], row["stopped"]) for row in predicted] == [(answer, True) for _, answer in PAIRS]
    caplog.clear()
    folder = sennit.export("run", "exported")
    assert "export-" not in caplog.text
    model, tokenizer = (auto.from_pretrained(folder) for auto in (hf.AutoModelForSeq2SeqLM, hf.AutoTokenizer))
    generated = model.generate(**tokenizer(PAIRS[1][0], return_tensors="pt"))
    assert tokenizer.decode(generated[0], skip_special_tokens=True) == PAIRS[1][1]


def test_it_takes_lora_in_4_bits(models):
    sennit.train(pairs_config(models.t5, model__lora={"r": 2}, model__quantize="4bit", optimizer__lr=1e-2))
    assert curve("run")[-1] < curve("run")[0]
    assert (sennit.export("run", "adapter", merge=False) / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model__lora": {"r": 2}},
        {"model__lora": {"r": 2}, "model__quantize": "4bit"},
        {"data__fields__chat": {"add_tokens": ["<new>"]}},
        {"data__fields__chat": {"add_tokens": ["<new>"]}, "model__lora": {"r": 2}},
    ],
    ids=["all", "lora", "4bit", "added", "added-lora"],
)
def test_a_head_with_its_own_weights_keeps_them(models, changes):
    run = sennit.train(pairs_config(models.flan, trainer__steps=1, optimizer__lr=0, **changes))
    assert sennit.evaluate(run.path)["metrics"]["loss"] == pytest.approx(run.metrics["val"]["loss"])
    original = hf.AutoModelForSeq2SeqLM.from_pretrained(models.flan)
    exported = hf.AutoModelForSeq2SeqLM.from_pretrained(sennit.export("run", "exported"))
    assert not torch.equal(original.lm_head.weight, original.shared.weight)
    for name in ("lm_head.weight", "shared.weight"):
        assert torch.equal(exported.get_parameter(name)[: original.config.vocab_size], original.get_parameter(name))


def test_a_conversation_is_a_prompt_and_its_last_answer(models):
    turns = [("user", "why"), ("assistant", "no"), ("user", "what"), ("assistant", "a cat")]
    rows = write_rows("chats.jsonl", [{"messages": [{"role": role, "content": text} for role, text in turns]}])
    (sample,) = sennit.show(language_config("sft", models.t5, rows))["samples"]
    shown = sample["fields"]["chat"]
    assert shown["text"] == "User: why\nAssistant: no\nUser: what</s>"
    assert [run["text"] for run in shown["runs"] if run["role"] == "trained"] == ["a cat</s>"]


def test_what_does_not_suit_it_is_refused(models):
    texts = write_rows("texts.jsonl", [{"text": "a cat sat."}] * 4)
    assert "chat-no-answer" in [found.code for found in sennit.check(language_config("sft", models.t5, texts)).findings]
    config = pairs_config(models.llama, data__fields__chat={"type": "seq2seq"})
    assert "chat" in refused("model-unfit", experiment, config).fix


@pytest.mark.hub
def test_flan_t5_answers_as_in_transformers_and_learns():
    name, prompt = "google/flan-t5-small", "Translate to German: The house is small."
    sennit.train(pairs_config(name, trainer__steps=1, optimizer__lr=0, model__lora={"r": 4}, output="still"))
    model, tokenizer = (auto.from_pretrained(name) for auto in (hf.AutoModelForSeq2SeqLM, hf.AutoTokenizer))
    with torch.no_grad():
        expected = tokenizer.decode(model.generate(**tokenizer(prompt, return_tensors="pt"))[0], True)
    assert (
        sennit.load("still", precision="fp32").predict([{"prompt": prompt}, {"prompt": "Hi"}])[0]["response"]
        == expected
    )
    sennit.train(pairs_config(name, trainer__steps=8, model__lora={"r": 4}, optimizer__lr=3e-3, trainer__check=True))
    assert curve("run")[-1] < 0.7 * curve("run")[0]


def test_answers_that_the_tokenizer_cannot_write_are_named(models):
    tokenizer = tiny.word_tokenizer()
    tokenizer.eos_token = "[SEP]"
    tokenizer.save_pretrained("words")
    for answer, is_named in (("a cat", False), ("a cat \u732b", True)):
        rows = write_rows("rows.jsonl", [{"prompt": "the cat sat", "completion": answer}])
        report = sennit.check(language_config("sft", models.t5, rows, data__fields__chat={"tokenizer": "words"}))
        assert any("could never write" in found.message for found in report.findings) == is_named
