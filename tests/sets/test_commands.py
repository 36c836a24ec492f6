"""Each command on a config or a run with several sets."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch

import sennit
from sennit.api import inspection
from sennit.experiment.schema import read_config
from tests.helpers import (
    as_file,
    curve,
    experiment,
    merged,
    opened,
    read_rows,
    refused,
    weights,
    write_pairs,
    write_rows,
)
from tests.sets.configs import IMAGE, a_set, alone, small_model, three_tasks, two_sets, with_sets


@pytest.fixture(scope="module")
def project(memes, tmp_path_factory):
    """A folder with config.yaml, its data, and its finished run."""
    folder = tmp_path_factory.mktemp("sets")
    with chdir(folder):
        config = two_sets(memes, sets__match__task={"type": "classify", "calibrate": True, "threshold": "f1"})
        sennit.train(as_file(merged(config, sets__colour__data__test="colour-val.jsonl")))
    return folder


def test_each_set_has_its_metrics_and_the_run_is_judged_by_their_mean(project):
    run = sennit.Run(project / "run")
    val = run.metrics["val"]
    assert val["score"] == pytest.approx((val["match/auroc"] + val["colour/auroc"]) / 2)
    assert val["loss"] == pytest.approx((val["match/loss"] + 0.5 * val["colour/loss"]) / 1.5)
    assert "match/calibration_error" in val and "colour/calibration_error" not in val
    assert {name.partition("/")[0] for name in run.metrics["test"]} == {"loss", "score", "colour"}
    assert sennit.evaluate(run)["metrics"] == pytest.approx(val)
    assert sennit.compare(run)["sorted_by"] == "val score"
    page = inspection.report(run.path, output=Path("again.html")).read_text()
    assert all(f"Confusion on val of {name}" in page for name in ("match", "colour"))


def test_eval_takes_the_overrides_of_a_set(project, cli):
    write_rows("few.jsonl", [row | {"hue": row.pop("colour")} for row in read_rows(project / "colour-val.jsonl")[:3]])
    changes = "sets.colour.data.val=few.jsonl", "sets.colour.data.fields.label.column=hue"
    status, output, _ = cli("eval", project / "run", *changes, "--reliance", "--json")
    result = json.loads(output)
    assert (status, result["sets"]["colour"]["rows"], result["sets"]["match"]["rows"]) == (0, 3, 7)
    assert set(result["reliance"]) == {"match/image", "match/text", "colour/image", "colour/text"}
    fixed = refused("config-value", sennit.evaluate, project / "run", "sets.colour.task=vqa")
    assert fixed.message.startswith("sets.colour.task.type cannot be changed")
    assert "sets.NAME.data.val" in refused("config-value", sennit.evaluate, project / "run", "data.val=few.jsonl").fix


def test_predict_names_the_task(project, cli):
    shutil.copytree(project / "run/model", "model")
    rows, model = str(project / "match-val.jsonl"), sennit.load("model")
    assert model.tasks == ["match", "colour"]
    assert set(model.predict(rows, task="colour")[0]["probabilities"]) == {"blue", "red"}
    results = model.predict(rows, task="match")
    hits = [result["label"] == row["label"] for result, row in zip(results, read_rows(rows), strict=True)]
    assert sum(hits) / len(hits) == sennit.Run(project / "run").metrics["val"]["match/accuracy"]
    status, output, _ = cli("predict", "model", rows, "--task", "match")
    assert (status, list(map(json.loads, output.splitlines()))) == (0, results)
    assert {result["task"] for result in results} == {"match"}
    for changed in (
        sennit.load("model", "task.threshold=0.999", task="match"),
        sennit.load("model", "sets.match.task.threshold=0.999"),
    ):
        assert {result["label"] for result in changed.predict(rows, task="match")} == {0}
    status, _, errors = cli("predict", "model", rows)
    assert status == 2 and 'the tasks "match", "colour", and no task is named' in errors
    assert "colour" in refused("config-value", sennit.load, "model", task="color").fix
    refused("config-value", sennit.load("model", task="match").predict, rows, task="colour")
    refused("config-value", sennit.load, "model", "task.threshold=0.9")


def test_a_copied_project_reads_its_own_files_and_refuses_other_settings(project):
    shutil.copytree(project, "copy")
    assert sennit.train("copy/config.yaml", "sets.match.data.workers=1", "trainer.steps=5").summary["step"] == 5
    for change in ("sets.colour.weight=1", "mix=temperature", "sets.match.task.label_smoothing=0.1"):
        assert change.partition("=")[0] in refused("resume-differs", sennit.train, "copy/run", change).message
    shutil.copytree(project, "other")
    write_rows("other/colour-val.jsonl", read_rows("other/colour-val.jsonl")[:2])
    assert sennit.evaluate("other/run")["sets"]["colour"]["rows"] == 2
    assert "colour-val.jsonl" in refused("resume-differs", sennit.train, "other/run").message


def test_what_takes_one_task_refuses_sets_by_name(project):
    config = project / "config.yaml"
    assert "`sets`" in refused("config-value", sennit.audit, config).message
    assert "`sets`" in refused("config-value", sennit.sweep, config, folds=2).message
    assert "`sets`" in refused("export-unsupported", sennit.export, project / "run", "exported").message
    assert "`sets`" in refused("model-unfit", sennit.evaluate, project / "run", rerank=project / "run").message
    refused("config-required", sennit.chat, project / "run")
    refused("output-occupied", sennit.show, config, sheet=project / "colour-train.jsonl")


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        ("task=classify", "config-value", "task cannot stand beside `sets`"),
        ("data.train=match-train.jsonl", "config-value", "data.train cannot stand beside `sets`"),
        ("ensemble=true", "config-value", "ensemble cannot be fitted"),
        ("trainer.batch_tokens=100", "config-value", "trainer.batch_tokens cannot be used"),
        ("trainer.monitor=accuracy", "config-value", "which is not measured"),
        ("trainer.monitor=colour/mae", "config-value", '"colour/mae", which this task does not measure'),
        ("mix.temperature=3", "config-value", "mix.temperature has no effect"),
        ("sets.colour.wieght=2", "config-unknown-key", "sets.colour.wieght is not a setting"),
        ("sets.colour.data.train=null", "config-required", "sets.colour.data.train is missing"),
        ("sets.colour.data.train.stream=true", "config-value", "sets.colour.data.train is a stream"),
        ("sets.colour.data.fields.image.size=48", "sets-unfit", '"match" and "colour" differ in its image size'),
        ("sets.colour.data.fields.text.add_tokens=[zebra]", "sets-unfit", 'the field "text" goes to one encoder'),
        ("sets.colour.data.fields.label.column=hue", "column-missing", 'in the set "colour"'),
    ],
)
def test_what_cannot_train_is_refused_before_a_step(memes, change, code, words):
    assert words in refused(code, sennit.train, two_sets(memes), "trainer.check=true", change).message
    assert not Path("run/metrics.jsonl").exists()


def test_models_and_tasks_that_cannot_be_shared_are_refused(memes, models):
    assert (
        'the set "answer" has no "text"'
        in refused("model-fields", experiment, three_tasks(memes, small_model("mbt"))).message
    )
    classes = a_set(memes, "match", "classify", {"text": {}, "label": {}}, 0, 20)
    masked = a_set(memes, "match", "mlm", {"text": {"type": "sentence_pairs", "next_sentence": False}}, 0, 20)
    config = with_sets({"a": classes, "b": masked}, {"type": "hf", "name": models.bert})
    assert "one head" in refused("sets-unfit", experiment, config).message
    pairs = {"task": "dpo", "data": {"train": write_pairs("pairs.jsonl")}}
    assert (
        "dpo"
        in refused("sets-unfit", experiment, with_sets({"a": pairs}, {"type": "hf", "name": models.llama})).message
    )
    retrieval = a_set(memes, "few", "contrastive", {"image": IMAGE, "text": {}}, 40, 3)
    report = sennit.check(with_sets({"a": classes, "b": retrieval}, small_model("dual_encoder")))
    assert [finding.code for finding in report.of("error")] == ["negatives-none"]


def test_the_doctor_names_the_set_of_each_finding(memes):
    config = two_sets(memes, sets__match__data__val=None, sets__colour__ratio=2)
    write_rows("colour-val.jsonl", read_rows("colour-val.jsonl") + read_rows("match-train.jsonl")[:1])
    write_rows("match-train.jsonl", [*read_rows("match-train.jsonl"), {"img": "absent.jpg", "text": "a", "label": 0}])
    report = sennit.check(config)
    found = {finding.code: finding.message for finding in report.findings}
    assert report.ok and [row.split for row in report.bad_rows] == ["match/train"]
    assert found["split-overlap"].startswith('in the set "colour"') and 'split of "match"' in found["split-overlap"]
    assert '"match" has no validation split' in found["val-missing"]
    assert found["setting-unused"].startswith("sets.colour.ratio has no effect")
    assert report.coverage["experiments"]["colour: reloaded == saved"] == "passed"


def test_a_shared_input_learns_from_every_set_and_others_keep_their_own_keys():
    def of(name, rows, fields):
        rows = [row | {"label": at % 2} for at, row in enumerate(rows)]
        return {
            "task": "classify",
            "data": {"train": write_rows(f"{name}.jsonl", rows), "fields": fields | {"label": {}}},
        }

    first = of("a", [{"text": "apple", "city": "Oslo", "age": n} for n in range(4)], {"text": {}})
    second = of("b", [{"t": "pear", "town": "Rome", "age": 100 + n} for n in range(4)], {"text": {"column": "t"}})
    third = of("c", [{"title": f"plum {n}"} for n in range(4)], {"title": {"type": "text"}})
    first["data"]["fields"] |= {"city": {"type": "category"}, "age": {"type": "number"}}
    second["data"]["fields"] |= {"city": {"type": "category", "column": "town"}, "age": {"type": "number"}}
    built = experiment(with_sets({"a": first, "b": second, "c": third}, {"type": "concat", "hidden": 8}))
    for name in "ab":
        fields = built.sets[name].fields
        assert {"apple", "pear"} <= fields["text"].vocabulary().keys() and "plum" not in fields["text"].vocabulary()
        assert len(fields["city"].vocabularies[0]) == 2
    assert built.model.inputs["title"].keys[0] == "title_input_ids"


def test_a_field_is_dropped_from_one_set_or_from_all(memes):
    def inputs(override):
        data = opened(two_sets(memes), override)
        return [list(part.fields) for part in data.sets.values()], list(data.settings.model.encoders)

    assert inputs("sets.match.data.fields.image=false") == (
        [["text", "label"], ["image", "text", "label"]],
        ["image", "text"],
    )
    assert inputs("model.encoders.image=false") == ([["text", "label"]] * 2, ["text"])


def test_init_from_carries_the_heads_whose_labels_match(memes, project):
    trained, config = weights(project / "run"), two_sets(memes)
    head, pooler = "heads.{}label_head.layers.joint.weight", "backbone.pooler.0.weight"
    for name in ("match", "colour"):
        single = experiment(alone(config, name, model__init_from=project / "run")).model.state_dict()
        assert torch.equal(single[head.format("")], trained[head.format(f"{name}/")])
        assert torch.equal(single[pooler], trained[pooler])
    swapped = merged(config, model__init_from=project / "run", sets__colour__data__fields__label__names=["red", "blue"])
    assert torch.equal(
        experiment(swapped).model.state_dict()[head.format("colour/")], trained[head.format("colour/")].flip(0)
    )
    trained = weights(sennit.train(alone(config, "colour", trainer__steps=1)))
    fresh, started = (experiment(config, *changes).model.state_dict() for changes in ([], ["model.init_from=run"]))
    assert torch.equal(started[head.format("colour/")], trained[head.format("")])
    assert torch.equal(started[head.format("match/")], fresh[head.format("match/")])


def test_a_sweep_compares_mixes_and_a_time_limit_keeps_a_model(memes):
    config = three_tasks(memes, trainer__steps=2, sets__answer__data__val=None)
    compared = sennit.sweep(config, "mix=size,ratio").compare()
    assert compared["sorted_by"] == "val loss"
    assert {group["settings"]["mix.type"] for group in compared["groups"]} == {"size", "ratio"}
    run = sennit.train(config, "output=short", "trainer.steps=100000", "trainer.time_limit=1")
    assert run.summary["step"] < 100000 and {"match/accuracy", "length/mae"} <= run.metrics["val"].keys()


def test_frozen_features_are_prepared_once_for_all_sets(memes, models, cold_cache, monkeypatch):
    config = two_sets(memes, model__encoders__image={"name": models.vit, "frozen": True}, trainer__steps=2)
    inspection.prepare(config)
    monkeypatch.setattr(sennit.Encoder, "rows", None)
    assert sennit.train(config).summary["status"] == "finished"


def test_the_monitor_chooses_by_one_set_and_a_score_needs_shares(memes):
    config = three_tasks(memes, trainer__eval_every=1, optimizer__lr=0.05)
    assert "length/loss" in refused("config-value", sennit.train, config, "trainer.monitor=score").message
    assert not curve("run")
    run = sennit.train(config, "trainer.monitor=length/mae")
    errors = curve(run, "length/mae", "val")
    assert run.summary["best_step"] == 1 + errors.index(min(errors))
    assert set(sennit.load(run).predict([{"text": "red"}], task="length")[0]) >= {"words", "task"}


def test_the_stated_settings_come_back_as_other_ranks_read_them(memes):
    config = three_tasks(memes, data__root=".", sets__answer__data__workers=2, mix={"type": "temperature"})
    settings, _ = read_config(config)
    for only_stated in (True, False):
        Path("written.yaml").write_text(settings.as_yaml(only_stated))
        assert read_config("written.yaml")[0].as_tree() == settings.as_tree()
        changed, _ = read_config("written.yaml", ["data.workers=3"])
        assert [part.data.workers for part in changed.parts.values()] == [3, 2, 3]


def test_a_config_is_scored_as_it_loads_on_the_sets_that_have_the_split(memes):
    config = three_tasks(memes, sets__answer__data__val=None)
    assert list(sennit.evaluate(config)["sets"]) == ["match", "length"]
    assert {row["set"] for row in sennit.show(config, split="val")["samples"]} == {"match", "length"}
    assert "no set has a test split" in refused("config-required", sennit.evaluate, config, split="test").message
