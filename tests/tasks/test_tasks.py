import numpy as np
import pytest
import torch
import transformers
from sklearn import metrics as sk

import sennit
from sennit.metrics import EvaluationRow, retrieval
from sennit.metrics.classes import F1, Accuracy, Auroc, MacroF1
from tests.helpers import (
    assert_same,
    classify_config,
    experiment,
    first_batch,
    gradients,
    picture,
    read_rows,
    refused,
    write_rows,
)


def measured(outputs, predictions, targets):
    rows = [
        EvaluationRow(output=output, prediction=prediction, target=target)
        for output, prediction, target in zip(outputs, predictions, targets, strict=True)
    ]
    metrics = {"accuracy": Accuracy(), "macro_f1": MacroF1(), "f1": F1(), "auroc": Auroc()}
    return {name: metric.value(rows) for name, metric in metrics.items() if not metric.misfit(rows[0])}


@pytest.mark.parametrize("classes", [2, 5])
def test_metrics_match_scikit_learn(classes):
    rng = np.random.default_rng(0)
    chances, labels = (rng.integers(1, 5, (300, classes))).astype(float), rng.integers(0, classes, 300)
    chances /= chances.sum(1, keepdims=True)
    said = chances.argmax(1)
    area = sk.roc_auc_score(labels, chances[:, 1] if classes == 2 else chances, multi_class="ovr")
    expected = {
        "accuracy": sk.accuracy_score(labels, said),
        "macro_f1": sk.f1_score(labels, said, average="macro"),
        "auroc": area,
    }
    assert measured(chances, said, labels) == pytest.approx(
        expected | ({"f1": sk.f1_score(labels, said)} if classes == 2 else {})
    )
    many = rng.integers(0, 2, chances.shape)
    expected = {"accuracy": sk.accuracy_score(many, chances >= 0.3), "auroc": sk.roc_auc_score(many, chances)}
    expected |= {
        key: sk.f1_score(many, chances >= 0.3, average=kind) for key, kind in (("f1", "micro"), ("macro_f1", "macro"))
    }
    assert measured(chances, chances >= 0.3, many) == pytest.approx(expected)


def test_an_unseen_label_is_a_miss_and_one_class_has_no_auroc():
    found = measured(np.array([[0.9, 0.1], [0.9, 0.1]]), [0, 0], [0, -100])
    assert found["accuracy"] == 0.5
    assert (found["auroc"], found["macro_f1"]) == (None, pytest.approx(1 / 3))


def test_several_heads_and_many_labels(memes):
    rows = [
        row | {"img": str(memes / row["img"]), "tags": [row["colour"], row["text"].split()[0]]}
        for row in read_rows(memes / "train.jsonl")
    ]
    config = classify_config(
        memes, data__train=write_rows("t.jsonl", rows), data__val="t.jsonl", trainer__steps=90, trainer__eval_every=90
    )
    config["data"]["fields"] |= {
        "label": {"column": "colour"},
        "tags": {"type": "label", "prefix": "tags_", "weight": 0.5},
    }
    run = sennit.train(config)
    found = run.metrics["val"]
    assert found["loss"] == pytest.approx(found["label_loss"] + 0.5 * found["tags_loss"])
    assert min(found["label_accuracy"], found["tags_f1"]) > 0.85
    assert sennit.load(run).predict(rows[:1])[0].items() >= {"label": "red", "id": 1}.items()


def test_vqa_smooths_labels_as_torch_does_and_ignores_an_unknown_answer(memes):
    rows = [{"text": "a cat", "answers": answer} for answer in ("a", "c", "other")]
    config = classify_config(memes, task={"type": "vqa", "label_smoothing": 0.2}, model__encoders={})
    config["data"] = {"train": write_rows("t.jsonl", rows), "fields": {"text": {}, "answers": {"names": list("abc")}}}
    built, logits = experiment(config), torch.arange(9.0).view(3, 3).sin()
    expected = torch.nn.functional.cross_entropy(logits[:2], torch.tensor([0, 2]), reduction="sum", label_smoothing=0.2)
    torch.testing.assert_close(built.task.losses({"answers": logits}, first_batch(built, 3))["loss"], expected)


@pytest.mark.parametrize("loss", ["softmax", "bce"])
def test_vqa_counts_an_answer_outside_the_vocabulary_as_a_miss(memes, loss):
    rows = [
        row | {"img": str(memes / row["img"]), "answers": row["colour"].upper(), "answer_type": "Yes/No"}
        for row in read_rows(memes / "val.jsonl")
    ]
    config = classify_config(memes, task={"type": "vqa", "loss": loss}, trainer__steps=25, trainer__eval_every=25)
    config["data"] |= {
        "train": write_rows("t.jsonl", rows),
        "val": write_rows("v.jsonl", [*rows[:3], rows[3] | {"answers": 7, "answer_type": "number"}]),
    }
    config["data"]["fields"] |= {"label": False, "answers": {}}
    assert (
        sennit.train(config).metrics["val"].items()
        >= {"vqa_accuracy": 0.75, "vqa_accuracy_yes_no": 1, "vqa_accuracy_number": 0}.items()
    )


def retrieval_config(memes, model=None, **changes):
    encoders = {"image": {"width": 16}, "text": {"width": 16, "layers": 1}}
    config = classify_config(
        memes, task="contrastive", model={"type": "dual_encoder", **(model or {"encoders": encoders})}, **changes
    )
    del config["data"]["fields"]["label"]
    return config


@pytest.mark.parametrize("loss", ["softmax", "sigmoid"])
def test_the_contrastive_gradient_is_that_of_the_whole_step(memes, loss):
    built = experiment(retrieval_config(memes), f"task.loss={loss}")
    assert_same(gradients(built, micro=2, count=7), gradients(built, count=7), 1e-4)


def test_the_second_pass_replays_dropout(memes):
    built, seen = experiment(retrieval_config(memes, model__dropout=0.5)), []
    built.model.register_forward_hook(
        lambda model, arguments, output: seen.append(output["embeddings"]["embeddings"]["text"].detach())
    )
    gradients(built, micro=2, count=4, training=True)
    assert torch.equal(torch.cat(seen[:2]), torch.cat(seen[2:]))


@pytest.mark.parametrize(("name", "loss"), [("clip", "softmax"), ("siglip", "sigmoid")])
def test_checkpoints_give_the_loss_of_transformers_and_export(memes, models, name, loss):
    config = retrieval_config(memes, {"name": getattr(models, name), "lora": {"r": 2}}, trainer__check=True)
    config["task"] = {"type": "contrastive", "loss": loss}

    def expected(folder):
        batch = {key: value for key, value in first_batch(built, 4).items() if key in ("input_ids", "pixel_values")}
        return transformers.AutoModel.from_pretrained(folder).eval()(**batch, return_loss=True)

    built = experiment(config)
    assert gradients(built, count=4)[0] == pytest.approx(expected(getattr(models, name)).loss.item(), abs=1e-4)
    run = sennit.train(config)
    tuned = [row["image_embedding"] for row in sennit.load(run).predict(memes / "train.jsonl")[:4]]
    assert_same(torch.tensor(tuned), expected(sennit.export(run, "tuned")).image_embeds)


def test_rows_that_share_an_image_are_positives(memes):
    rows = [{"img": picture(f"{n // 2}.jpg", seed=n // 2), "text": f"caption {word}"} for n, word in enumerate("abcd")]
    task = experiment(retrieval_config(memes, data__train=write_rows("t.jsonl", rows))).task
    points = torch.eye(2).repeat_interleave(2, 0)
    perfect = {"embeddings": {"image": points, "text": points}, "scale": torch.tensor(100.0), "bias": torch.tensor(0.0)}
    batch = first_batch(experiment(retrieval_config(memes, data__train="t.jsonl")), 4)
    measurements = task.measurements(task.evaluation_rows({"embeddings": perfect}, batch), {})
    assert [len(measurements[name].rows) for name in ("text_to_image_r1", "image_to_text_r1")] == [4, 2]
    found = {name: measurement.value for name, measurement in measurements.items()}
    assert (found["text_to_image_r1"], found["image_to_text_r1"], found["loss"]) == (1, 1, pytest.approx(np.log(2)))


def test_recall_in_blocks_and_ties(monkeypatch):
    monkeypatch.setattr(retrieval, "_SCORES_AT_ONCE", 50)
    queries, candidates, pairs = (
        torch.randn(30, 4),
        torch.randn(20, 4),
        np.stack([np.arange(30), np.arange(30) % 20], 1),
    )
    order = (queries @ candidates.T).argsort(1, descending=True)
    assert retrieval.rank_matches(queries, candidates, pairs)[0].tolist() == [
        row.tolist().index(n % 20) for n, row in enumerate(order)
    ]
    assert set(retrieval.rank_matches(queries, torch.ones(20, 4), pairs)[0]) == {19}


def test_search_and_zero_shot(memes):
    rows = [
        {"img": str(memes / row["img"]), "text": f"a photo of {row['colour']}"}
        for row in read_rows(memes / "train.jsonl")
    ]
    predictor = sennit.load(
        sennit.train(
            retrieval_config(memes, data__train=write_rows("t.jsonl", rows), data__val=None, trainer__steps=30)
        )
    )
    for name, colour in (("a", (220, 30, 30)), ("b", (30, 30, 220))):
        picture(f"photos/{name}.jpg", colour)
    assert predictor.search("photos", "a photo of blue", top=1)[0]["image"].endswith("b.jpg")
    assert [row["label"] for row in predictor.zero_shot("photos", ["blue", "red"])] == ["red", "blue"]


def test_a_model_that_does_not_suit_the_task_is_named(memes):
    assert "dual_encoder" in refused("model-unfit", sennit.train, retrieval_config(memes), "model.type=concat").fix
