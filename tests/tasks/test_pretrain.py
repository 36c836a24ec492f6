"""Pretraining on pictures with captions."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForMaskedLM

import sennit
from sennit.batch import IGNORE
from tests.helpers import (
    assert_same,
    classify_config,
    curve,
    experiment,
    first_batch,
    gradients,
    interrupted,
    merged,
    opened,
    read_rows,
    refused,
    weights,
    write_rows,
)

FUSIONS = ("visual_bert", "vilbert", "mmbt")


def config(memes, kind="visual_bert", regions=False, **changes):
    """Each caption starts with the colour of its picture."""
    for split in ("train", "val"):
        rows = read_rows(memes / f"{split}.jsonl")
        for row in rows:
            row |= {"img": str(memes / row["img"]), "text": f"{row['colour']} {row['text'].partition(' ')[2]}"}
        write_rows(f"{split}.jsonl", [row | {"regions": row["img"].replace(".jpg", ".npy")} for row in rows])
    picture = {"regions": {}} if regions else {"image": {"column": "img", "size": 32}}
    encoders = {"text": {"width": 32, "layers": 2}} | ({} if regions else {"image": {"width": 16, "grid": 2}})
    base = classify_config(memes, task="pretrain", model={"type": kind, "dropout": 0, "encoders": encoders})
    fields = picture | {"text": {"type": "masked_text"}}
    return merged(merged(base, data__train="train.jsonl", data__val="val.jsonl", data__fields=fields), **changes)


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("kind", FUSIONS)
def test_micro_batches_and_packing_change_no_gradient(memes, kind, regions):
    settings = config(memes, kind, regions, task={"type": "pretrain", "region_rate": 0.4})
    built = experiment(settings)
    whole = gradients(built, count=8)
    assert {name.split(".")[1] for name in whole[1] if name.startswith("heads")} == {
        f"{head}_head" for head in ("words", "regions", "matching")
    }
    assert_same(gradients(built, micro=3, count=8), whole)
    assert_same(gradients(experiment(settings, "data.layout=padded"), micro=1, count=8), whole)


def test_workers_and_a_resume_change_no_weight(memes):
    settings = config(memes, regions=True, trainer__steps=10)
    sennit.train(settings)
    other = merged(settings, output="other", data__workers=2)
    interrupted(other, 5)
    sennit.train(other)
    assert curve("other") == curve("run")
    assert_same(weights("other"), weights("run"), 0)


def test_a_negative_is_never_a_caption_that_the_picture_has(memes):
    """Picture 1 shares a caption with picture 2, in another spelling, and has one more in another row."""
    captions = [(1, "red cat"), (1, "a dog"), (2, "Red  Cat"), (2, ["the mat", "a mat"]), (3, "a dog"), (4, "hello")]
    write_rows("few.jsonl", [{"img": str(memes / f"img/{n}.jpg"), "text": text} for n, text in captions])
    settings = config(memes, data__train="few.jsonl", data__fields__text={"type": "masked_text", "mask": "none"})
    samples, negatives = opened(settings).samples("train"), {number: set() for number, _ in captions}
    for epoch in range(60):
        loaded = samples.load(samples.pick(range(6), epoch))
        for sample, item in zip(loaded.samples, loaded.items, strict=True):
            if item["text"]["matching_label"]:
                negatives[captions[sample.row][0]].add(
                    samples.fields["text"].tokenizer.whole.decode(item["text"]["input_ids"])
                )
    assert negatives[1] == {"the mat", "a mat", "hello"}
    assert negatives[2] == {"a dog", "hello"}
    write_rows(
        "one.jsonl", [{"img": str(memes / "img/1.jpg"), "text": text} for text in ("a", "cat", "dog", "mat") * 3]
    )
    assert "mismatch_rate=0" in refused("captions-too-few", sennit.train, settings, "data.train=one.jsonl").fix


def test_masks_do_not_give_a_negative_away_and_only_true_pairs_train_words(memes):
    built = experiment(config(memes))
    batch, mask_id = first_batch(built, 96), built.fields["text"].tokenizer.ids["mask"]
    differs, has_mask = batch["matching_label"] == 1, (batch["input_ids"] == mask_id).any(1).float()
    assert 30 < differs.sum() < 66
    assert abs(has_mask[differs].mean() - has_mask[~differs].mean()) < 0.2
    assert torch.equal((batch["labels"] == IGNORE).all(1), differs)


@pytest.mark.parametrize("kind", FUSIONS)
def test_the_model_does_not_see_a_masked_region(memes, kind):
    built = experiment(config(memes, kind, regions=True))
    batch, model = first_batch(built), built.model.eval()
    before = model(batch)["regions"]
    assert (before["is_masked"].sum(1) == 1).all()
    assert not (before["is_masked"] & (batch["region_mask"] == 0)).any()
    batch["region_features"] = batch["region_features"] + before["is_masked"][..., None] * torch.randn(16)
    after = model(batch)["regions"]
    assert_same(after["predicted"], before["predicted"])
    assert not torch.allclose(after["features"], before["features"])


def test_a_detectors_classes_are_predicted_where_the_field_reads_them(memes):
    settings = config(memes, "vilbert", regions=True, data__fields__regions={"classes": True})
    assert "cls_prob" in refused("features-width", sennit.train, settings).message
    rows = read_rows("train.jsonl")[:12]
    for row in rows:
        features = np.load(row["regions"])
        row["regions"] = f"{row['id']}.npy"
        np.save(row["regions"], {"features": features, "cls_prob": torch.tensor(features[:, :5]).softmax(1).numpy()})
    settings = merged(settings, data__train=write_rows("classes.jsonl", rows), data__val="classes.jsonl")
    built = experiment(settings)
    batch = first_batch(built, 12)
    output = built.model(batch)
    is_masked = output["regions"]["is_masked"]
    is_true = (batch["matching_label"][:, None] == 0).expand_as(is_masked)[is_masked]
    predicted, targets = output["regions"]["predicted"][is_true], batch["region_classes"][is_masked][is_true]
    wanted = F.kl_div(predicted.log_softmax(1), targets, reduction="batchmean")
    assert_same(built.task.losses(output, batch)["regions"] / built.task.counts(batch)["regions"], wanted)
    assert "region_accuracy" in sennit.train(settings, "trainer.steps=1").metrics["val"]
    assert "match" in sennit.load("run").predict([{"regions": str(memes / "img/1.npy"), "text": "red"}])[0]


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert"])
def test_the_head_for_words_starts_as_the_berts_own(memes, models, name):
    reference = AutoModelForMaskedLM.from_pretrained(getattr(models, name)).eval()
    for weight in reference.parameters():
        weight.data.normal_(0, 0.3)
    reference.save_pretrained("bert")
    settings = config(memes, model__encoders__text="./bert", data__fields__text__tokenizer=getattr(models, name))
    model = experiment(merged(settings, model__norm_eps=1e-12)).model
    output = reference(input_ids=torch.tensor([[5, 6, 7]]), output_hidden_states=True)
    layers = model.heads["words_head"].layers
    assert_same(layers(output.hidden_states[-1]), output.logits, 1e-3)
    assert layers[-1].weight is model.backbone.embeddings.word_embeddings.weight


def test_losses_that_cannot_act_are_named(memes, caplog):
    assert "mismatch_rate=0" in refused("config-value", experiment, config(memes), "task.matching_weight=0").fix
    refused("model-unfit", experiment, config(memes, "concat", model__encoders__image={"width": 16}))
    caplog.clear()
    off = ["task.region_rate=0", "data.fields.text.mismatch_rate=0"]
    refused("nothing-to-train", experiment, config(memes), *off, "data.fields.text.mask=none")
    experiment(config(memes), *off, "task.regions_weight=2")
    assert "task.regions_weight has no effect" in caplog.text
    assert "model.encoders.image.frozen" not in caplog.text
    experiment(config(memes))
    assert "model.encoders.image.frozen" in caplog.text


@pytest.mark.slow
def test_it_learns_from_the_picture_and_carries_over_to_other_tasks(memes, caplog):
    settings = config(memes, trainer={"steps": 120, "batch_size": 24, "eval_every": 120, "precision": "fp32"})
    settings = merged(settings, optimizer__lr=2e-3, task={"type": "pretrain", "region_rate": 0})
    for split in ("train.jsonl", "val.jsonl"):
        write_rows(split, [row | {"text": f"{row['colour']} cat"} for row in read_rows(split)])
    sennit.train(settings, "output=words", "data.fields.text.mismatch_rate=0")
    pictures = [str(memes / f"img/{number}.jpg") for number in (97, 98)]
    results = sennit.load("words").predict([{"img": picture, "text": "[MASK] cat"} for picture in pictures])
    assert [next(iter(result["masks"][0])) for result in results] == ["red", "blue"]
    assert sennit.evaluate("words", reliance=True)["reliance"]["image"]["drop"] > 0
    run = sennit.train(settings, "model.init_from=words", "data.fields.text.mask=none")
    assert run.metrics["val"]["matching_accuracy"] > 0.9
    predictor = sennit.load(run)

    fields = {"image": settings["data"]["fields"]["image"], "text": {}}
    encoders = {"image": {"width": 16}, "text": {"width": 16, "layers": 1}}
    dual = merged(settings, task="contrastive", output="dual", data__fields=fields, trainer__steps=1)
    sennit.train(merged(dual, model={"type": "dual_encoder", "encoders": encoders}, optimizer__lr=0))
    metrics = sennit.evaluate("dual", rerank="run", candidates=32)["metrics"]
    assert metrics["text_to_image_r1_reranked"] == 1 > metrics["text_to_image_r1"]
    unchanged = sennit.evaluate("dual", rerank="run", candidates=1)["metrics"]
    assert unchanged["text_to_image_r5_reranked"] == unchanged["text_to_image_r5"]
    found = sennit.load("dual").search(str(memes / "img"), "red cat", top=4, rerank=predictor, candidates=128)
    assert all(int(Path(result["image"]).stem) % 2 == 1 and result["match"] > 0.5 for result in found)
    refused("model-unfit", sennit.evaluate, "dual", rerank="dual")

    caplog.clear()
    tuned = merged(settings, task="classify", data__fields=fields | {"label": {}}, model__init_from="run")
    start, stored = experiment(tuned).model.state_dict(), weights("run")
    assert not [name for name in stored if name.startswith("backbone") and not torch.equal(start[name], stored[name])]
    assert "WARNING" not in caplog.text


def test_init_from_keeps_all_three_heads(memes):
    settings = config(memes, regions=True, trainer__steps=1)
    stored = weights(sennit.train(settings))
    start = experiment(settings, "model.init_from=run", "seed=1").model.state_dict()
    assert_same({name: start[name] for name in stored}, stored, 0)


@pytest.mark.parametrize("kind", ["visual_bert", "vilbert"])
def test_a_model_without_matching_trains_quietly_and_gives_no_match(memes, kind, caplog):
    settings = config(memes, kind, regions=True, trainer__steps=1, trainer__check=True)
    sennit.train(settings, "data.fields.text.mismatch_rate=0", "data.fields.text.max_length=12")
    assert "no-gradient" not in caplog.text
    refused("config-value", sennit.evaluate, "run", "data.fields.text.mismatch_rate=0.5")
    caplog.clear()
    (result,) = sennit.load("run").predict([{"regions": str(memes / "img/1.npy"), "text": "[MASK] a " * 9}])
    assert (list(result), len(result["masks"])) == (["regions", "masks"], 5)
    assert "gets no guess" in caplog.text
