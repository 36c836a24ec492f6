"""Checkpoints that sennit never trained answer as they do in transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from PIL import Image

import sennit
from tests import tiny
from tests.helpers import assert_same, picture, refused

TEXTS = ["a very good film", "bad", "the red cat sat on the mat, far from home"]


def text_classifier(models, labels, **config):
    torch.manual_seed(0)
    config = hf.BertConfig(**models.words, **tiny.SMALL, id2label=dict(enumerate(labels)), **config)
    for part in (hf.BertForSequenceClassification(config), tiny.word_tokenizer()):
        part.save_pretrained("classifier")
    return "classifier"


def pictures():
    return [picture(f"photos/{n}.jpg", size=(90 + 40 * n, 70), seed=n) for n in range(3)]


def assert_as_pipeline(results, expected):
    for result, scores in zip(results, expected, strict=True):
        assert result["probabilities"] == pytest.approx({each["label"]: each["score"] for each in scores}, abs=1e-5)


@pytest.mark.parametrize(
    ("labels", "config"),
    [
        (["sad", "Angry", "glad"], {}),
        (["LABEL_0", "LABEL_1"], {}),
        (["rude", "spam", "long"], {"problem_type": "multi_label_classification"}),
        (["relevant"], {}),
    ],
)
def test_a_text_classifier_equals_its_pipeline(models, labels, config):
    name = text_classifier(models, labels, **config)
    pipeline = hf.pipeline("text-classification", name, top_k=None)
    assert_as_pipeline(sennit.load(name).predict([{"text": text} for text in TEXTS]), pipeline(TEXTS))
    paired = sennit.load(name, "data.fields.text.column=[query, passage]")
    expected = pipeline([{"text": TEXTS[0], "text_pair": TEXTS[2]}])
    assert_as_pipeline(paired.predict([{"query": TEXTS[0], "passage": TEXTS[2]}]), expected)


def test_an_image_classifier_equals_its_pipeline_and_tells_namesakes_apart(cli):
    config = hf.ViTConfig(**tiny.SMALL, **tiny.PICTURE, id2label={0: "crane", 1: "cat", 2: "crane"})
    config.initializer_range = 0.2
    hf.ViTForImageClassification(config).save_pretrained("vit")
    hf.ViTImageProcessor(size={"height": 32, "width": 32}, resample=3).save_pretrained("vit")
    expected = hf.pipeline("image-classification", "vit")(pictures())
    status, out, _ = cli("predict", "vit", "photos")
    assert status == 0
    for result, scores in zip(map(json.loads, out.splitlines()), expected, strict=True):
        assert list(result["probabilities"]) == ["crane (0)", "cat", "crane (2)"]
        assert sorted(result["probabilities"].values()) == pytest.approx(sorted(s["score"] for s in scores), abs=1e-5)
    assert cli("predict", "vit", "photos", "-o", "vit/config.json")[0] == 2


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_dual_encoder_equals_transformers(models, kind):
    shutil.copytree(getattr(models, kind), "dual")
    sizes = (
        {"size": {"shortest_edge": 40}, "crop_size": 32} if kind == "clip" else {"size": {"height": 32, "width": 32}}
    )
    processor = (hf.CLIPImageProcessor if kind == "clip" else hf.SiglipImageProcessor)(**sizes)
    processor.save_pretrained("dual")
    padding = {"padding": True} if kind == "clip" else {"padding": "max_length", "max_length": 16}
    tokens = hf.AutoTokenizer.from_pretrained("dual")(TEXTS, return_tensors="pt", **padding)
    pixels = processor(list(map(Image.open, pictures())), return_tensors="pt")["pixel_values"]
    with torch.no_grad():
        expected = hf.AutoModel.from_pretrained("dual")(tokens["input_ids"], pixels)
    predictor = sennit.load("dual")
    assert predictor.can_embed
    assert_same(torch.tensor(predictor.embed(TEXTS)), expected.text_embeds)
    results = predictor.zero_shot("photos", TEXTS, "{}")
    found = {
        key: torch.tensor([list(row.get(key, {}).values()) for row in results]) for key in ("probabilities", "matches")
    }
    assert_same(found["probabilities"], expected.logits_per_image.softmax(1))
    assert_same(found["matches"], expected.logits_per_image.sigmoid() if kind == "siglip" else torch.empty(3, 0))
    assert predictor.embed([]) == []
    assert "text 2" in refused("config-value", predictor.embed, ["a", " "]).message


def test_a_chat_model_equals_generate_under_its_own_penalty(models):
    shutil.copytree(models.llama, "chat")
    hf.GenerationConfig(repetition_penalty=1.8).save_pretrained("chat")
    tokenizer, model = hf.AutoTokenizer.from_pretrained("chat"), hf.AutoModelForCausalLM.from_pretrained("chat")
    expected = []
    for text in TEXTS:
        turns = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        answer = model.generate(prompt, max_new_tokens=8, eos_token_id=tokenizer.eos_token_id)[0, prompt.shape[1] :]
        expected.append(tokenizer.decode(answer, skip_special_tokens=True).strip())
    predictor = sennit.load("chat", "task.max_new_tokens=8")
    assert [result["response"] for result in predictor.predict([{"prompt": text} for text in TEXTS])] == expected
    assert sennit.chat("chat", "task.max_new_tokens=8").ask(TEXTS[0])["response"] == expected[0]
    assert not predictor.can_embed
    refused("model-unfit", predictor.embed, ["a"])


@pytest.mark.parametrize("kind", ["t5", "llava"])
def test_other_language_models_answer(models, kind):
    row = {"prompt": "what is red"} | ({"image": picture("a.jpg")} if kind == "llava" else {})
    assert set(sennit.load(getattr(models, kind)).predict([row], max_new_tokens=2)[0]) == {"response", "stopped"}


def test_a_checkpoint_without_a_trained_head_is_refused(models):
    assert "BertForPreTraining" in refused("model-unfit", sennit.load, models.bert).message
    shutil.copytree(models.bert, "claims")
    config = json.loads(Path("claims/config.json").read_text()) | {"architectures": ["BertForSequenceClassification"]}
    Path("claims/config.json").write_text(json.dumps(config))
    assert "classifier" in refused("weights-missing", sennit.load, "claims").message
    refused("model-unfit", sennit.load, text_classifier(models, ["stars"], problem_type="regression"))


def test_a_mistyped_folder_is_named_without_asking_the_hub(monkeypatch):
    asked = []

    def download(name, file):
        asked.append(name)
        raise OSError("404")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    Path("mine/fashion").mkdir(parents=True)
    assert "mine/fashion" in refused("run-missing", sennit.load, "mine/fashon").fix
    for name in ("mine/fashion", "runs/fashion", "fashion", "./other/fashion", "a/b/c"):
        refused("run-missing", sennit.load, name)
    assert not asked
    for name in ("mien/fashion", "hf:mine/model"):
        assert "no folder here" in refused("run-missing", sennit.load, name).message
    assert asked == ["mien/fashion", "mine/model"]


@pytest.mark.hub
def test_a_classifier_from_the_hub_equals_its_pipeline():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = hf.pipeline("text-classification", name, top_k=None)(TEXTS)
    results = sennit.load(name).predict([{"text": text} for text in TEXTS])
    assert_as_pipeline(results, expected)
    assert [result["label"] for result in results[:2]] == ["POSITIVE", "NEGATIVE"]
