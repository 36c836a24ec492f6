"""However a step of several sets is carried out, it is the same step."""

from pathlib import Path

import pytest
import torch

import sennit
from sennit import Head, Logits
from sennit.models.backbones.concat import Concat
from sennit.training.engine import Engine
from tests.helpers import (
    assert_same,
    curve,
    experiment,
    interrupted,
    merged,
    read_rows,
    refused,
    weights,
    write_chats,
    write_documents,
    write_rows,
)
from tests.sets.configs import (
    IMAGE,
    SGD,
    a_set,
    alone,
    first_step,
    small_model,
    step_gradients,
    three_tasks,
    two_sets,
    with_sets,
)
from tests.training.test_distributed import on_ranks, stop_at


@sennit.register("first_release_parity")
class FirstReleaseParity(sennit.Task):
    head = Head("logits", 2)

    def losses(self, output, batch):
        targets = torch.tensor([sample["id"] % 2 for sample in batch.samples])
        return {"loss": torch.nn.functional.cross_entropy(output, targets, reduction="sum")}


@sennit.register("two_terms")
class TwoTerms(sennit.Task):
    heads = {"label": Logits(1)}
    weights = {"size": 0.1}

    def counts(self, batch):
        return {"fit": len(batch.samples), "size": sum(sample["id"] for sample in batch.samples)}

    def losses(self, output, batch):
        return {"fit": (output["label"] - 1).square().sum(), "size": output["label"].abs().sum()}


def retrieval_and_classes(memes, **changes):
    sets = {
        "pairs": a_set(memes, "pairs", "contrastive", {"image": IMAGE, "text": {}}, 0, 20),
        "colour": a_set(memes, "colour", "classify", {"image": IMAGE, "label": {"column": "colour"}}, 20, 11),
    }
    return with_sets(sets, small_model("dual_encoder"), **changes)


def masked_and_classes(memes, models, **changes):
    masked = {"image": IMAGE, "text": {"type": "sentence_pairs", "next_sentence": False}}
    sets = {
        "masked": a_set(memes, "masked", "mlm", masked, 20, 11),
        "match": a_set(memes, "match", "classify", {"image": IMAGE, "text": {}, "label": {}}, 0, 20),
    }
    model = {"type": "visual_bert", "encoders": {"image": {"width": 16, "grid": 2}, "text": models.bert}}
    return with_sets(sets, model, **changes)


def pretraining(memes, models, **changes):
    sets = {
        name: a_set(memes, name, {"type": "pretrain", "region_rate": rate}, {"image": IMAGE, "text": {}}, start, 11)
        for name, rate, start in (("few", 0.25, 20), ("most", 0.75, 40))
    }
    sets["match"] = a_set(memes, "match", "classify", {"image": IMAGE, "text": {}, "label": {}}, 0, 20)
    model = {"type": "visual_bert", "encoders": {"image": {"width": 16, "grid": 2}, "text": models.bert}}
    return with_sets(sets, model, **changes)


def two_chats(models, **changes):
    files = {"first": write_chats("first.jsonl", 9), "second": write_chats("second.jsonl", 3, seed=1)}
    task = {"type": "sft", "metrics": ["anls"], "max_new_tokens": 2, "generated_rows": 2}
    sets = {name: {"task": task, "data": {"train": file, "val": file}} for name, file in files.items()}
    return with_sets(sets, {"type": "hf", "name": models.llama}, **changes)


def two_corpora(models):
    fields = {"text": {"type": "sentence_pairs", "next_sentence": False}}
    files = {name: write_documents(f"{name}.jsonl", 5, seed) for seed, name in enumerate(("first", "second"))}
    sets = {
        name: {"task": "mlm", "data": {"train": file, "val": file, "fields": fields}} for name, file in files.items()
    }
    return with_sets(sets, {"type": "hf", "name": models.bert})


def texts_on_a_bert(memes, models):
    sets = {
        "match": a_set(memes, "match", "classify", {"text": {}, "label": {}}, 0, 20),
        "words": a_set(memes, "words", "regress", {"text": {}, "label": {"column": "words"}}, 20, 11),
    }
    return with_sets(sets, {"type": "hf", "name": models.bert})


def plugins(memes):
    sets = {
        "old": a_set(memes, "old", "first_release_parity", {"image": IMAGE, "text": {}}, 0, 20),
        "new": a_set(memes, "new", "two_terms", {"text": {}}, 20, 11),
    }
    return with_sets(sets, small_model(hidden=16))


def fusion(kind, **more):
    def config(memes, models):
        encoders = {"image": {"width": 16, "grid": 2}, "text": models.bert}
        return two_sets(memes, {"type": kind, "encoders": encoders, **more})

    return config


CONFIGS = {
    "concat": lambda memes, models: three_tasks(memes),
    "late": lambda memes, models: three_tasks(memes, small_model("late", hidden=16)),
    "dual_encoder": lambda memes, models: retrieval_and_classes(memes),
    "plugins": lambda memes, models: plugins(memes),
    "mlm": masked_and_classes,
    "pretrain": pretraining,
    "mmbt": fusion("mmbt"),
    "vilbert": fusion("vilbert"),
    "mbt": fusion("mbt", width=16, layers=2),
    "hf-rows": texts_on_a_bert,
    "hf-sft": lambda memes, models: two_chats(models),
    "hf-mlm": lambda memes, models: two_corpora(models),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_accumulated_equals_one_batch(memes, models, name):
    built = experiment(CONFIGS[name](memes, models))
    whole = step_gradients(built)
    assert {term.partition("/")[0] for term in whole[0]} == set(built.sets)
    assert_same(step_gradients(built, micro=2), whole, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_each_kind_of_model_passes_the_doctor_and_reloads_as_it_was_saved(memes, models, name):
    config = CONFIGS[name](memes, models)
    run = sennit.train(config, "trainer.check=true", "trainer.steps=2")
    assert not {"no-gradient", "field-ignored", "setting-unused"} & {found["code"] for found in run.summary["findings"]}
    assert sennit.evaluate(run)["metrics"] == pytest.approx(run.metrics["val"], abs=1e-5)
    for task, of_set in config["sets"].items():
        results = sennit.load(run).predict(of_set["data"]["val"], task=task)
        assert all(result["task"] == task and "error" not in result for result in results)


def test_the_gradient_is_that_of_each_set_alone_by_its_weight_and_its_share(memes):
    built = experiment(three_tasks(memes))
    _, step = first_step(built)
    assert {name: part.size for name, part in step.parts.items()} == {"match": 5, "answer": 2, "length": 1}
    _, found = step_gradients(built)
    built.model.zero_grad()
    for name, factor in {"match": 1 * 5 / 8, "answer": 0.5 * 2 / 8, "length": 2 * 1 / 8}.items():
        part, (batch,) = built.sets[name], step.parts[name].batches
        (total,) = part.task.losses(Engine(part.model, part.compute)(batch), batch).values()
        (factor * total / len(batch.samples)).backward()
    assert_same(
        found, {name: weight.grad for name, weight in built.model.named_parameters() if weight.grad is not None}
    )


def test_the_backbone_hides_the_regions_that_the_running_set_predicts(memes, models):
    built = experiment(pretraining(memes, models))
    for name, hidden in (("few", 1), ("most", 3)):
        (batch,) = first_step(built)[1].parts[name].batches
        predicted = built.sets[name].model(batch)["regions"]["is_masked"]
        assert predicted.sum(1).tolist() == [hidden] * len(predicted)
        assert torch.equal(built.model.blueprint.masked_tokens("image", batch, torch.ones_like(predicted)), predicted)


def test_one_set_learns_what_it_would_alone(memes):
    config = two_sets(memes, **SGD, trainer__batch_size=20)
    del config["sets"]["colour"]
    run, single = sennit.train(config), sennit.train(alone(config, "match", output="alone"))
    assert curve(run) == curve(run, "match/loss") == pytest.approx(curve(single), abs=1e-5)
    assert sennit.load(run).predict("match-val.jsonl")[0]["task"] == "match"


def test_resumed_equals_uninterrupted_with_other_workers(memes):
    config = three_tasks(memes, model__dropout=0.2, trainer__steps=7, trainer__log_every=2, mix="temperature")
    config = merged(config, sets__match__data__fields__image__augment="flip")
    rows = read_rows("answer-train.jsonl")
    write_rows("answer-train.jsonl", [rows[0] | {"img": "absent.jpg"}, *rows[1:]])
    interrupted(config, 5)
    resumed, whole = sennit.train(config, "data.workers=2"), sennit.train(config, "output=whole")
    for key in ("loss", "match/loss", "answer/loss", "length/loss"):
        assert curve(resumed, key) == curve(whole, key)
    assert_same(weights(resumed), weights(whole), 0)
    assert read_rows("run/skipped.jsonl") == read_rows("whole/skipped.jsonl")
    assert [(row["split"], row["line"]) for row in read_rows("run/skipped.jsonl")] == [("answer/train", 1)]


@sennit.register("small_memory")
class SmallMemory(Concat):
    def forward(self, batch):
        if len(batch.samples) > 2:
            torch.empty(1 << 60, dtype=torch.uint8)
        return super().forward(batch)


def test_steps_stay_the_same_when_memory_runs_out(memes):
    config = three_tasks(memes, **SGD, trainer__steps=2)
    sennit.train(merged(config, model__type="small_memory", output="cramped"))
    assert losses_of("cramped") == pytest.approx(losses_of(sennit.train(config)), rel=1e-4)


@sennit.register("fails_on_a_row")
class FailsOnARow(TwoTerms):
    def losses(self, output, batch):
        divisors = torch.tensor([[float(sample["id"] != 23)] for sample in batch.samples])
        return super().losses({"label": output["label"] / divisors}, batch)


def test_a_loss_that_is_not_finite_is_traced_to_the_row_of_its_set(memes):
    finding = refused("loss-nonfinite", sennit.train, plugins(memes), "sets.new.task=fails_on_a_row")
    assert (finding.file, finding.line) == ("new-train.jsonl", 3)


def losses_of(run):
    rows = [row for row in sennit.Run(Path(run)).history if row["split"] == "train"]
    return {(row["step"], key): row[key] for row in rows for key in row if key.endswith(("loss", "grad_norm"))}


@pytest.mark.slow
def test_ranks_train_as_one_does(memes, models):
    shape = {"trainer__steps": 6, "trainer__batch_size": 7, "trainer__micro_batch_size": 2, **SGD}
    configs = {
        "inputs": three_tasks(memes, **shape),
        "frozen": three_tasks(memes, model__encoders__image={"name": models.vit, "frozen": True}, **shape),
        "contrastive": retrieval_and_classes(memes, **shape),
        "pretrain": pretraining(memes, models, **shape),
        "sft": two_chats(models, **shape),
    }
    for name, config in configs.items():
        sennit.train(config, f"output={name}")
    in_steps = [(step, "length/loss") in losses_of("inputs") for step in range(1, 7)]
    assert any(in_steps) and not all(in_steps)
    jobs = [
        merged(config, output=f"{name}-{how}", trainer__strategy=how)
        for name, config in configs.items()
        for how in ("ddp", "fsdp")
    ]
    moving = merged(configs["inputs"], output="inputs-resumed")
    on_ranks(2, [*jobs, stop_at(merged(moving, trainer__strategy="fsdp"), 3)])
    sennit.train(moving)
    for other in [job["output"] for job in (*jobs, moving)]:
        name = other.partition("-")[0]
        assert losses_of(other) == pytest.approx(losses_of(name), rel=1e-4, abs=1e-5), other
        expected = sennit.Run(Path(name)).metrics["val"]
        assert sennit.Run(Path(other)).metrics["val"] == pytest.approx(expected, rel=1e-3, abs=1e-5), other
        assert_same(weights(other), weights(name), 1e-4)
