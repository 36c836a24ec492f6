from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import sennit
from tests.helpers import assert_same, classify_config, language_config, read_rows, refused, write_chats


def rounded(node):
    if isinstance(node, dict):
        return {key: rounded(value) for key, value in node.items()}
    if isinstance(node, list):
        return list(map(rounded, node))
    return pytest.approx(node, abs=1e-5) if isinstance(node, float) else node


def meme_rows(memes):
    return [row | {"img": str(memes / row["img"])} for row in read_rows(memes / "val.jsonl")]


def assert_threads_agree(predictor, rows, **options):
    requests = [rows[start : start + 1 + start % 3] for start in range(12)]
    alone = [predictor.predict(request, **options) for request in requests]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda request: predictor.predict(request, **options), requests * 4))
    assert not any("error" in result for results in alone for result in results)
    assert together == rounded(alone * 4)


def test_threads_that_share_a_classifier_get_the_answers_of_one_alone(memes, models):
    encoders = {"image": {"name": models.vit, "frozen": True}, "text": {"name": models.bert}}
    run = sennit.train(classify_config(memes, model__encoders=encoders, trainer__steps=1))
    assert_threads_agree(sennit.load(run.path), meme_rows(memes))


def test_threads_that_share_a_chat_model_get_the_answers_of_one_alone(models):
    chats = write_chats("chats.jsonl")
    run = sennit.train(language_config("sft", models.llama, chats, trainer__steps=1))
    assert_threads_agree(sennit.load(run.path), read_rows(chats), max_new_tokens=3)


def test_the_network_names_the_outputs_that_the_model_joins(memes):
    config = classify_config(memes, data__fields__colour={"type": "label", "prefix": "c_"}, trainer__steps=1)
    predictor = sennit.load(sennit.train(config).path)
    batch = next(iter(sennit.data.Loader(meme_rows(memes), predictor.fields, 4, workers=0)))
    named = predictor.network(batch)
    assert list(named) == ["label", "colour"]
    assert_same(predictor.model(batch), torch.cat(list(named.values()), 1))


def test_any_backbone_that_keeps_its_fields_apart_can_search_and_label(memes):
    config = classify_config(memes, task="contrastive", model__type="late", trainer__steps=1)
    del config["data"]["fields"]["label"]
    predictor, rows = sennit.load(sennit.train(config).path), meme_rows(memes)[:3]
    similarities = [
        [result["similarity"] for result in predictor.predict([row | {"text": text} for text in ("red", "blue")])]
        for row in rows
    ]
    scale = predictor.network.heads["embeddings_head"].logit_scale.detach().exp()
    labelled = predictor.zero_shot(rows, ["red", "blue"], "{}")
    probabilities = [list(result["probabilities"].values()) for result in labelled]
    assert_same(torch.tensor(probabilities), (scale * torch.tensor(similarities)).softmax(1))
    found = predictor.search([{"image": row["img"]} for row in rows], "red", top=2)
    assert [hit["similarity"] for hit in found] == rounded(sorted(red for red, _ in similarities)[:0:-1])
    refused("column-missing", predictor.zero_shot, [{"text": "red"}], ["red", "blue"])


def test_a_lone_cell_is_read_with_the_decimal_mark_of_the_training_rows():
    Path("t.csv").write_text(
        "Artikel-Nr.;Preis;Gewicht;label\n" + "".join(f"{n};{n},50;{n % 3};{n % 2}\n" for n in range(8))
    )
    fields = {"x": {"type": "array", "column": ["Preis", "Gewicht"]}, "label": {}}
    config = {"task": "classify", "data": {"train": "t.csv", "fields": fields}, "model": "concat", "output": "run"}
    predictor = sennit.load(sennit.train(config, "trainer.steps=1", "trainer.check=false"))
    for text, number in (("1.234", 1234), ("1,234", 1.234), ("1.5", 1.5)):
        (written,), (plain,) = (predictor.predict([{"Preis": price, "Gewicht": 500}]) for price in (text, number))
        assert written == plain
    assert list(predictor.predict("t.csv")[0])[:3] == ["Artikel-Nr.", "line", "proba"]


def test_a_run_in_bf16_answers_in_fp32_on_a_cpu_whatever_shares_the_batch(memes, models):
    encoders = {"image": {"name": models.vit}, "text": {"name": models.bert}}
    run = sennit.train(classify_config(memes, model__encoders=encoders, trainer__steps=1, trainer__precision="bf16"))
    rows, usual = meme_rows(memes), sennit.load(run.path, device="cpu")
    in_full = sennit.load(run.path, device="cpu", precision="fp32").predict(rows)
    assert usual.predict(rows) == in_full
    assert usual.predict(rows, batch_size=1) == rounded(in_full)
    assert sennit.load(run.path, device="cpu", precision="bf16").predict(rows) != in_full
