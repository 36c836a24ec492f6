import random

import peft
import pytest
import torch
import transformers as hf

import sennit
from tests import tiny
from tests.helpers import (
    assert_same,
    experiment,
    first_batch,
    gradients,
    language_config,
    picture,
    refused,
    weights,
    words,
    write_chats,
    write_documents,
    write_rows,
)


def write_labelled(count=24):
    rng = random.Random(0)
    return write_rows(
        "labelled.jsonl",
        [{"text": f"{words(rng)} {tiny.WORDS[8 + n % 2]}", "label": "ab"[n % 2]} for n in range(count)],
    )


def configured(task, name, **changes):
    data = {"mlm": write_documents, "sft": write_chats}[task]("d.jsonl") if task != "classify" else write_labelled()
    fields = {"data__fields": {"text": {}, "label": {}}} if task == "classify" else {}
    return language_config(task, name, data, **fields | changes)


CASES = [("mlm", "bert"), ("mlm", "roberta"), ("mlm", "distilbert"), ("mlm", "mpnet")]
CASES += [("sft", name) for name in ("llama", "qwen2", "gpt2")] + [
    ("classify", name) for name in ("bert", "distilbert", "qwen2", "gpt2")
]


@pytest.mark.parametrize("layout", ["auto", "padded"])
@pytest.mark.parametrize(("task", "name"), CASES)
def test_loss_and_gradients_equal_those_of_transformers(models, task, name, layout, caplog):
    caplog.set_level("INFO", "sennit")
    changes = (
        {"data__fields": {"text": {"type": "sentence_pairs", "next_sentence": name == "bert"}}} if task == "mlm" else {}
    )
    built = experiment(configured(task, getattr(models, name), data__layout=layout, **changes))
    own = built.model.backbone.model
    assert built.model.runs_packed == (layout == "auto" and name != "mpnet")
    assert ("runs-padded" in caplog.text) == (layout == "auto" and name == "mpnet")
    own.save_pretrained("plain")
    oracle, batch = (
        type(own)
        .from_pretrained(built.settings.model.name if task == "sft" else "plain", attn_implementation="eager")
        .eval(),
        dict(first_batch(built)),
    )
    assert not batch["attention_mask"].all()
    if name not in ("bert", "visual_bert"):
        batch.pop("token_type_ids", None)
    loss = oracle(**batch).loss
    loss.backward()
    expected = (
        loss.item(),
        {f"backbone.model.{key}": each.grad for key, each in oracle.named_parameters() if each.grad is not None},
    )
    for micro in (None, 4, 1):
        assert_same(gradients(built, micro), expected)


def test_a_decoder_with_no_pad_id_scores_a_row_the_same_alone(models):
    run = sennit.train(configured("classify", models.qwen2, trainer__batch_size=8, trainer__check=True))
    rows = [{"text": "good<|im_end|>"}, {"text": "a very very good film"}, {"text": "good"}]
    predictor = sennit.load(run)
    together = [row["proba"] for row in predictor.predict(rows)]
    assert together == pytest.approx([predictor.predict([row])[0]["proba"] for row in rows], abs=1e-5)
    assert together[0] != pytest.approx(together[2], abs=1e-4)


def test_a_tuned_model_answers_and_stops_in_a_batch(models):
    rows = [
        {"prompt": prompt, "response": response}
        for prompt, response in (("what", "a red cat"), ("why why why far", "no"))
    ]
    run = sennit.train(
        language_config(
            "sft",
            models.llama,
            write_rows("d.jsonl", rows),
            trainer__steps=60,
            trainer__eval_every=60,
            optimizer__lr=1e-2,
        )
    )
    predictor = sennit.load(run)
    assert predictor.predict([{"prompt": row["prompt"]} for row in rows]) == [
        {"response": row["response"], "stopped": True} for row in rows
    ]
    assert predictor.predict(rows[:1], max_new_tokens=2) == [{"response": "a red", "stopped": False}]


def test_masks_can_be_predicted_and_pairs_written(models, cli):
    config = configured("mlm", models.bert)
    (result,) = sennit.load(sennit.train(config)).predict([{"text": "the [MASK] sat on [MASK]"}])
    assert [len(guesses) for guesses in result["masks"]] == [5, 5]
    assert cli("prepare", "run/config.yaml", "--pairs", "pairs.jsonl")[0] == 0
    assert sennit.show(config, "data.train=pairs.jsonl")["digest"] == sennit.show(config)["digest"]


def test_mlm_from_scratch_and_from_a_stream(models):
    config = configured(
        "mlm", models.bert, model__pretrained=False, trainer__steps=30, trainer__eval_every=100, optimizer__lr=5e-3
    )
    config["data"]["train"] = {"path": "d.jsonl", "stream": True}
    assert experiment(config).model.pretrained_names == set()
    assert (
        sennit.train(config, "trainer.check=true").metrics["val"]["mlm_loss"]
        < sennit.evaluate(config)["metrics"]["mlm_loss"] - 0.3
    )


def logits(model, folder, text="a red cat"):
    return model.eval()(**hf.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")).logits


@pytest.mark.parametrize(
    ("task", "name"), [("sft", "llama"), ("sft", "qwen2"), ("sft", "gpt2"), ("classify", "qwen2"), ("classify", "bert")]
)
def test_lora_with_added_tokens_reloads_and_exports(models, task, name):
    key = "chat" if task == "sft" else "text"
    config = configured(task, getattr(models, name), model__lora={"r": 4}, optimizer__lr=1e-2, trainer__check=True)
    run = sennit.train(config, f"data.fields.{key}.add_tokens=[a, good, bad, cat, <x>, <y>, mat]")
    assert [
        found["code"]
        for found in run.summary["findings"]
        if found["severity"] != "info" and found["code"] != "split-overlap"
    ] == []
    assert any("trainable_tokens" in key for key in weights(run))
    assert sennit.evaluate(run.path)["metrics"] == pytest.approx(run.metrics["val"], abs=1e-5)
    own = sennit.load(run).model
    own.packed_body.set_packed(False)
    auto = hf.AutoModelForCausalLM if task == "sft" else hf.AutoModelForSequenceClassification
    expected = logits(own.model, sennit.export(run, "merged"), "a cat <y>")
    assert_same(logits(auto.from_pretrained("merged"), "merged", "a cat <y>"), expected)
    sennit.export(run, "apart", merge=False)
    base = auto.from_pretrained(getattr(models, name))
    sennit.align_padding(base, hf.AutoTokenizer.from_pretrained("apart"))
    assert_same(logits(peft.PeftModel.from_pretrained(base, "apart"), "apart", "a cat <y>"), expected)
    refused("output-occupied", sennit.export, run, "merged")


def test_an_exported_head_keeps_its_labels(models):
    run = sennit.train(configured("classify", models.bert))
    sennit.export(run, "tuned")
    write_rows(
        "numbered.jsonl",
        [{"text": row["text"], "label": "ab".index(row["label"])} for row in sennit.data.read("labelled.jsonl")],
    )
    config = configured("classify", "./tuned", data__train=None, data__val="numbered.jsonl")
    assert sennit.evaluate(config)["metrics"] == pytest.approx(run.metrics["val"], abs=1e-5)


def test_a_bf16_checkpoint_trains_in_fp32(models):
    hf.AutoModelForCausalLM.from_pretrained(models.llama, dtype=torch.bfloat16).save_pretrained("half")
    tiny.byte_tokenizer().save_pretrained("half")
    for lora in (None, {"r": 2}):
        run = sennit.train(
            configured("sft", "./half", model__lora=lora, trainer__precision="bf16", trainer__check=True),
            overwrite=True,
        )
        assert {each.dtype for each in weights(run).values()} == {torch.float32}
        assert sennit.load(run).model.runs_packed
        assert sennit.evaluate(run.path)["metrics"] == pytest.approx(run.metrics["val"], rel=1e-3)


def write_pictured_chats():
    rows = [
        {"conversations": [{"from": "human", "value": "what"}, {"from": "gpt", "value": word}]}
        for word in tiny.WORDS[:7]
    ]
    return write_rows(
        "v.jsonl", [row | ({"image": picture("0.jpg")} if at == 0 else {}) for at, row in enumerate(rows)]
    )


def test_a_vision_language_model_with_text_rows_mixed_in(models):
    config = language_config("sft", models.llava, write_pictured_chats(), trainer__check=True)
    built = experiment(config)
    assert built.model.runs_packed
    oracle = hf.AutoModelForImageTextToText.from_pretrained(models.llava).eval()
    assert gradients(built)[0] == pytest.approx(oracle(**first_batch(built)).loss.item(), abs=1e-5)
    assert_same(gradients(built), gradients(built, micro=1))
    predictor = sennit.load(sennit.train(config, "model.lora.r=2"))
    together = predictor.predict("v.jsonl", max_new_tokens=3)
    assert together == predictor.predict("v.jsonl", max_new_tokens=3, batch_size=1)


def test_align_padding_is_idempotent_and_only_grows(models):
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(models.llama), tiny.byte_tokenizer()
    rows = model.get_input_embeddings().weight.clone()
    assert len(sennit.align_padding(model, tokenizer)) == 3
    assert tokenizer.pad_token_id == model.config.pad_token_id == model.generation_config.pad_token_id is not None
    assert sennit.align_padding(model, tokenizer) == []
    assert len(model.get_input_embeddings().weight) == len(rows) > len(tokenizer)
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    assert "grew" in sennit.align_padding(model, tokenizer)[0]
    assert torch.equal(model.get_input_embeddings().weight[: len(rows)], rows)
