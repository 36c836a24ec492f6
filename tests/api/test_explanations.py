"""Explanations of models whose reasons are known."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

import sennit
from sennit import Explain
from sennit.api.occluding import word_spans
from tests.helpers import EXACT, classify_config, language_config, picture, read_rows, refused, words, write_rows


def importances(parts):
    return [part["importance"] for part in parts]


@pytest.fixture(scope="module")
def run(tmp_path_factory, memes):
    output = tmp_path_factory.mktemp("explained") / "run"
    return sennit.train(classify_config(memes, trainer__steps=1, output=str(output))).path


@pytest.fixture
def known(run):
    """Its log odds are 3 if the text has "cat", less 1 for "dog", plus the red in the top right of the picture."""
    predictor = sennit.load(run, "data.fields.image.fit=stretch")
    vocabulary, settings = predictor.fields["text"].vocabulary(), predictor.fields["image"].settings

    def forward(batch):
        has = {word: (batch["input_ids"] == vocabulary[word]).any(1).float() for word in ("cat", "dog")}
        red = batch["pixel_values"][:, 0, 1:7, 25:31].mean((1, 2)) * settings.std[0] + settings.mean[0]
        odds = 3 * has["cat"] - has["dog"] + 4 * (red - 128 / 255)
        return {"label": torch.stack([torch.zeros_like(odds), odds], 1)}

    predictor.network.forward = forward
    Image.new("RGB", (96, 64), (255, 0, 0)).save("red.png")
    return predictor


ROW = {"img": "red.png", "text": "the dog, a cat sat"}
OF_RED = 4 * 127 / 255


def test_each_part_gets_what_the_model_is_known_to_give_it(known):
    (result,) = known.predict([ROW], explain=Explain(grid=4), batch_size=5)
    explanation = result.pop("explanation")
    assert [result] == known.predict([ROW])
    assert (explanation["target"], explanation["score"]) == ("1", pytest.approx(2 + OF_RED, abs=1e-4))
    image, text = explanation["fields"].values()
    assert importances([image, text]) == pytest.approx([OF_RED, 2], abs=1e-4)
    assert [ROW["text"][word["start"] : word["end"]] for word in text["words"]] == [
        "the",
        "dog",
        ",",
        "a",
        "cat",
        "sat",
    ]
    assert importances(text["words"]) == pytest.approx([0, -1, 0, 0, 3, 0], abs=1e-4)
    expected = [OF_RED * (area["box"] == [0.75, 0, 1, 0.25]) for area in image["areas"]]
    assert (len(expected), max(expected)) == (16, OF_RED)
    assert importances(image["areas"]) == pytest.approx(expected, abs=0.02)
    (other,) = known.predict([ROW], explain=Explain("0", grid=1))
    assert importances(other["explanation"]["fields"]["text"]["words"]) == pytest.approx([0, 1, 0, 0, -3, 0], abs=1e-4)
    refused("config-value", known.predict, [ROW], explain=Explain("2"))


def test_the_picture_marks_the_area_and_replaces_only_its_like(known):
    def drawn():
        failed, result = known.predict([{}, ROW], explain=Explain(grid=4, pictures="why"))
        assert "explanation" not in failed
        return np.asarray(Image.open(result["explanation"]["picture"])).astype(int)

    pixels = drawn()
    top, bottom = np.flatnonzero((pixels[:, 100] == (255, 0, 0)).all(1))[[0, -1]]
    warmth = (pixels[..., 0] - pixels[..., 2])[top:bottom, 390:740]
    rows, columns = np.nonzero(warmth > 60)
    assert len(rows) > warmth.size / 20 and rows.max() < len(warmth) / 4 + 1 and columns.min() > 260
    assert np.array_equal(drawn(), pixels)
    picture("why/row-2.png")
    refused("output-occupied", drawn)


def test_the_command_explains_a_file_through_a_frozen_encoder(memes, models, cli):
    encoders = {"image": {"name": models.vit, "frozen": True}, "text": {"width": 16, "layers": 1}}
    sennit.train(classify_config(memes, model__encoders=encoders, trainer__steps=1))
    rows = [row | {"img": str(memes / row["img"])} for row in read_rows(memes / "val.jsonl")[:2]]
    assert cli("predict", "run", write_rows("rows.jsonl", rows), "--explain", "--grid", 2, "-o", "out.jsonl")[0] == 0
    Image.new("RGB", (48, 40), (128,) * 3).save("grey.png")
    for row, result in zip(rows, read_rows("out.jsonl"), strict=True):
        (hidden,) = sennit.load("run").predict([row | {"img": "grey.png"}])
        odds = [
            math.log(p / (1 - p)) for p in (each["probabilities"][str(result["label"])] for each in (result, hidden))
        ]
        assert result["explanation"]["fields"]["image"]["importance"] == pytest.approx(odds[0] - odds[1], abs=1e-4)
    assert sorted(path.name for path in Path("out-explained").iterdir()) == ["row-1.png", "row-2.png"]
    _, out, _ = cli("predict", "run", "image=grey.png", "text=a cat", "--explain")
    assert Path(json.loads(out)["explanation"]["picture"]).is_file()
    assert cli("predict", "run", "rows.jsonl", "--grid", 2)[0] == 2


def test_a_trained_regression_rests_on_the_column_that_made_its_target():
    rng = random.Random(0)
    rows = [{"size": rng.uniform(0, 10), "noise": rng.uniform(0, 10), "v": [rng.random()] * 2} for _ in range(64)]
    fields = {
        "x": {"type": "number", "column": ["size", "noise"]},
        "v": {"type": "array"},
        "target": {"column": "price"},
    }
    data = {"train": write_rows("t.jsonl", [row | {"price": 100 + 10 * row["size"]} for row in rows]), "fields": fields}
    trainer = {"steps": 100, "batch_size": 32, "check": False, **EXACT}
    run = sennit.train(
        {"task": "regress", "data": data, "optimizer": {"lr": 5e-3}, "trainer": trainer, "output": "run"}
    )
    (result,) = sennit.load(run).predict([{"size": 9.5, "noise": 9.5, "v": [0.5, 0.5]}], explain=True)
    explanation = result["explanation"]
    assert (explanation["target"], explanation["score"]) == ("price", pytest.approx(result["price"]))
    size, noise = importances(explanation["fields"]["x"]["columns"])
    assert size > 25 and max(abs(noise), abs(explanation["fields"]["v"]["importance"])) < size / 3


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_word_of_a_prompt_counts_by_the_likelihood_of_the_answer(models, kind):
    name = getattr(models, kind)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = (hf.AutoModelForCausalLM if kind == "llama" else hf.AutoModelForSeq2SeqLM).from_pretrained(name)
    answer = tokenizer("a good dog", add_special_tokens=False)["input_ids"]

    @torch.no_grad()
    def likelihood(text):
        ids, labels = tokenizer(text)["input_ids"], answer
        if kind == "llama":
            ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
            ids, labels = ids["input_ids"] + answer, [-100] * len(ids["input_ids"]) + answer
        return -len(answer) * float(model(torch.tensor([ids]), labels=torch.tensor([labels])).loss)

    (result,) = sennit.load(name).predict([{"prompt": "what is red"}], explain=Explain("a good dog"), max_new_tokens=1)
    expected = [likelihood("what is red") - likelihood(text) for text in ("is red", "what red", "what is")]
    assert importances(result["explanation"]["fields"]["chat"]["words"]) == pytest.approx(expected, abs=1e-4)


def test_pictures_count_in_chats_and_under_labels(models):
    Image.new("RGB", (32, 32), (128,) * 3).save("half.png")
    half = Image.open("half.png")
    half.paste((255, 0, 0), (0, 0, 16, 32))
    half.save("half.png")
    row, settings = {"image": "half.png", "text": "a cat"}, Explain(grid=2)
    chat = sennit.load(models.llava).predict(
        [{"image": "half.png", "prompt": "why"}], explain=settings, max_new_tokens=2
    )
    clip = sennit.load(models.clip)
    results = [*chat, *clip.zero_shot([row], ["cat", "dog"], explain=settings), *clip.predict([row], explain=settings)]
    for result in results:
        areas = next(iter(result["explanation"]["fields"].values()))["areas"]
        assert [abs(value) > 1e-5 for value in importances(areas)] == [True, False, True, False]
    assert results[2]["explanation"]["score"] == pytest.approx(results[2]["similarity"], abs=1e-5)
    refused("model-unfit", clip.predict, [{"text": "a"}], explain=True)


def test_a_guess_for_a_mask_is_explained_by_the_other_words(models):
    rng = random.Random(0)
    texts = write_rows("t.jsonl", [{"text": f"A {words(rng)}. The {words(rng)}."} for _ in range(8)])
    predictor = sennit.load(sennit.train(language_config("mlm", models.bert, texts, trainer__steps=1)))
    whole, without = predictor.predict([{"text": "red [MASK] sat"}, {"text": "[MASK] sat"}], top_k=999, explain=True)
    explanation = whole["explanation"]
    odds = [math.log(p / (1 - p)) for p in (row["masks"][0][explanation["target"]] for row in (whole, without))]
    red, sat = explanation["fields"]["text"]["words"]
    assert (red["importance"], sat["word"]) == (pytest.approx(odds[0] - odds[1], abs=1e-4), "sat")


def test_words_are_found_in_other_scripts_and_grouped_in_long_texts():
    def found(text):
        return [text[start:end] for start, end in word_spans(text)]

    assert found("isn't café 猫が हिन्दी!") == ["isn't", "café", "猫", "が", "हिन्दी", "!"]
    assert found("a b c " * 200) == ["a b c"] * 200
