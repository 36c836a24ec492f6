"""An export, loaded by transformers alone, answers raw rows as the trained model does, or says by how much not."""

import logging
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from PIL import Image

import sennit
from sennit.models.pretrained.preprocessing import expected_by
from tests import tiny
from tests.helpers import (
    classify_config,
    language_config,
    merged,
    picture,
    read_rows,
    refused,
    write_chats,
    write_clip,
    write_documents,
    write_rows,
)

QUICK = {"trainer__steps": 2, "optimizer__lr": 1e-2}


@pytest.fixture(autouse=True)
def _everything_is_logged(caplog):
    caplog.set_level("INFO", "sennit")


def exported(run, caplog, **options):
    """The warnings of an export into `out`, and the difference that it measured from raw rows."""
    caplog.clear()
    sennit.export(run, "out", **options)
    warnings = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    return warnings, float(re.search(r"by up to (\d\.\d+)", caplog.text)[1])


def image_run(model, **image):
    rows = [{"image": picture(f"{n}.png", size=(64, 128), seed=n), "label": "ab"[n % 2]} for n in range(6)]
    data = write_rows("images.jsonl", rows)
    return sennit.train(language_config("classify", model, data, data__fields={"image": image, "label": {}}, **QUICK))


def text_run(model, **changes):
    rows = [
        {"text": f"{word} cat sat on a mat far from home", "label": "ab"[n % 2]} for n, word in enumerate(tiny.WORDS)
    ]
    config = language_config("classify", model, write_rows("texts.jsonl", rows), data__fields={"text": {}, "label": {}})
    return sennit.train(merged(config, **QUICK | changes))


@pytest.mark.parametrize("fit", ["pad", "crop", "stretch"])
def test_each_fit_is_in_the_processor(models, fit, caplog):
    run = image_run(models.vit, size=32, fit=fit, mean=[0.2, 0.4, 0.8], std=0.3)
    warnings, gap = exported(run, caplog)
    assert (warnings, gap) == ([], pytest.approx(0, abs=0.01))
    assert "6 rows of data.val" in caplog.text
    scores = {result["label"]: result["score"] for result in hf.pipeline("image-classification", "out")("0.png")}
    assert scores == pytest.approx(sennit.load(run).predict({"image": "0.png"})[0]["probabilities"], abs=0.01)
    assert expected_by("out", "image").get("fit", "crop") == fit


@pytest.mark.parametrize(
    ("image", "cause"), [({"size": [16, 48], "fit": "pad"}, "fit: pad"), ({"transform": "dark.py:dark"}, "transform")]
)
def test_what_a_processor_cannot_do_is_measured(models, image, cause, caplog):
    Path("dark.py").write_text("def dark(image):\n    return image.point(lambda value: value // 4)\n")
    run = image_run(models.resnet, **{"size": 32} | image)
    (warning,), gap = exported(run, caplog, trust_code=True)
    assert cause in warning
    model, processor = (
        hf.AutoModelForImageClassification.from_pretrained("out"),
        hf.AutoImageProcessor.from_pretrained("out"),
    )
    theirs = model(**processor([Image.open(f"{n}.png") for n in range(6)], return_tensors="pt")).logits.softmax(1)[:, 1]
    ours = torch.tensor([row["proba"] for row in sennit.load(run, trust_code=True).predict("images.jsonl")])
    assert gap == pytest.approx((ours - theirs).abs().max().item(), abs=2e-4)


def test_the_tokenizer_cuts_and_pads_as_in_training(models, caplog):
    run = text_run(models.distilbert, data__fields__text={"max_length": 6, "prefix": "own_"})
    assert exported(run, caplog) == ([], 0)
    texts = [row["text"] for row in read_rows("texts.jsonl")[:3]] + ["cat"]
    inputs = hf.AutoTokenizer.from_pretrained("out")(texts, truncation=True, padding=True, return_tensors="pt")
    theirs = hf.AutoModelForSequenceClassification.from_pretrained("out")(**inputs).logits.softmax(1)[:, 1]
    ours = [row["proba"] for row in sennit.load(run).predict([{"text": text} for text in texts])]
    assert theirs.tolist() == pytest.approx(ours, abs=1e-5)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_chat_model_keeps_its_system_message_and_generation_settings(models, name, caplog):
    config = language_config("sft", getattr(models, name), write_chats("chats.jsonl"), model__lora={"r": 2}, **QUICK)
    config["task"] = {"type": "sft", "max_new_tokens": 5, "repetition_penalty": 1.5}
    run = sennit.train(merged(config, data__fields={"chat": {"system": 'say "é"\n{{ no }} \\'}}))
    assert exported(run, caplog) == ([], 0)
    tokenizer, messages = hf.AutoTokenizer.from_pretrained("out"), [{"role": "user", "content": "what"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = hf.AutoModelForCausalLM.from_pretrained("out").generate(**inputs)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(ids).strip() == sennit.load(run).predict({"messages": messages})[0]["response"]


def test_a_vision_language_model_is_tried_with_its_images(models, caplog):
    rows = [{"prompt": "what", "response": word, "image": picture("0.png")} for word in tiny.WORDS[:6]]
    chat = {"prompt": "prompt", "response": "response", "system": "hello", "processor_options": {"do_normalize": False}}
    config = language_config("sft", models.llava, write_rows("v.jsonl", rows), data__fields={"chat": chat}, **QUICK)
    run = sennit.train(config)
    assert exported(run, caplog) == ([], 0)
    shutil.rmtree("out")
    Path("v.jsonl").unlink()
    assert exported(run, caplog) == ([], 0)
    assert "3 rows that were generated" in caplog.text


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_a_dual_encoder_is_tried_on_both_towers(memes, models, name, caplog):
    model = {"type": "dual_encoder", "name": getattr(models, name), "lora": {"r": 2}}
    run = sennit.train(classify_config(memes, task="contrastive", model=model, **QUICK))
    warnings, gap = exported(run, caplog)
    assert (warnings, gap) == ([], pytest.approx(0, abs=0.01))


def test_a_video_model_says_how_to_choose_frames(caplog):
    hf.VideoMAEModel(hf.VideoMAEConfig(**tiny.SMALL, **tiny.PICTURE, num_frames=2)).save_pretrained("mae")
    clip = write_clip("a.mp4", [n / 25 for n in range(10)])
    data = write_rows("clips.jsonl", [{"video": clip, "label": "ab"[n % 2]} for n in range(6)])
    fields = {"video": {"frames": 2, "size": 32}, "label": {}}
    (warning,), gap = exported(sennit.train(language_config("classify", "./mae", data, data__fields=fields)), caplog)
    assert "2 equal stretches" in warning
    assert gap < 0.01


def test_an_adapter_carries_a_new_head(models, caplog):
    hf.AutoModel.from_pretrained(models.bert).save_pretrained("bert")
    tiny.word_tokenizer().save_pretrained("bert")
    run = sennit.train(language_config("mlm", "./bert", write_documents("d.jsonl"), model__lora={"r": 2}, **QUICK))
    assert exported(run, caplog, merge=False) == ([], 0)
    theirs = peft.PeftModel.from_pretrained(hf.AutoModelForPreTraining.from_pretrained("bert"), "out")
    assert torch.equal(theirs.cls.seq_relationship.weight, sennit.load(run).model.model.cls.seq_relationship.weight)


def test_a_plugin_field_exports_its_own_preprocessing(models, caplog):
    @sennit.register("ids")
    class Ids(sennit.Field):
        modality, threadsafe = "text", True

        def load(self, sample):
            ids = hf.AutoTokenizer.from_pretrained(models.bert)(sample["text"])["input_ids"]
            return {"input_ids": ids, "attention_mask": [1] * len(ids)}

        def input(self, example):
            return sennit.Input("text", tuple(example), vocab_size=len(tiny.WORDS), pad_id=0, max_length=32)

        def write_processor(self, target):
            hf.AutoTokenizer.from_pretrained(models.bert).save_pretrained(target.folder)
            return []

        def processor_call(self, sample):
            text = sample["text"]
            return lambda processors: processors.tokenizer(text, return_tensors="pt")

    run = text_run(models.bert, data__fields={"text": {"type": "ids"}, "label": {}})
    assert exported(run.path, caplog, trust_code=True) == ([], 0)


def test_answers_that_were_trained_with_sigmoids_are_exported_so(models):
    rows = write_rows("questions.jsonl", [{"text": f"a {word}", "answers": word} for word in ("cat", "dog") * 3])
    task, fields = {"type": "vqa", "loss": "sigmoid"}, {"text": {}, "answers": {}}
    sennit.export(sennit.train(language_config(task, models.bert, rows, data__fields=fields, **QUICK)).path, "out")
    assert hf.AutoConfig.from_pretrained("out").problem_type == "multi_label_classification"


def test_another_model_than_the_trained_one_is_not_written(models, caplog):
    text_run(models.bert, output="first")
    run = text_run(models.bert, model__init_from="first", model__lora={"r": 2})
    Path("out").mkdir()
    before = sorted(Path().iterdir())
    assert "--adapter" in refused("export-differs", sennit.export, run, "out", merge=False).fix
    assert (sorted(Path().iterdir()), list(Path("out").iterdir())) == (before, [])
    assert exported(run, caplog) == ([], 0)


def test_pooling_that_transformers_lacks_is_an_error(memes, models):
    model = {"type": "dual_encoder", "name": models.clip, "encoders": {"text": {"pooling": "mean"}}}
    run = sennit.train(classify_config(memes, task="contrastive", model=model, **QUICK))
    refused("export-differs", sennit.export, run, "out")
    assert not Path("out").exists()


def test_a_model_folder_alone_is_tried_on_generated_rows_and_replaces_nothing(models, caplog):
    run = text_run(models.bert)
    shutil.copytree(run.path / "model", "alone")
    assert exported("alone", caplog) == ([], 0)
    assert "export-rows-generated" in caplog.text
    for taken in ("run", "run/model", "texts.jsonl", "out", models.bert):
        refused("output-occupied", sennit.export, run, taken)


def test_what_a_caller_must_add_is_said(memes, models, caplog):
    config = language_config("contrastive", models.clip, memes / "val.jsonl", model__type="dual_encoder", **QUICK)
    towers = sennit.train(merged(config, data__fields={"image": {"column": "img", "size": 48}, "text": {}}))
    (warning,), _ = exported(towers.path, caplog)
    assert "interpolate_pos_encoding=True" in warning
    shutil.rmtree("out")
    fields = {"text": {}, "label": {}, "again": {"type": "label", "column": "label", "prefix": "again_"}}
    (warning,), _ = exported(text_run(models.bert, output="two", data__fields=fields).path, caplog)
    assert 'the logits of "label", "again" stand side by side' in warning
