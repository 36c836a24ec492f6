import json
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import sennit
from sennit.models.backbones.concat import Concat
from sennit.training.optimizer import ScheduleSettings, build_optimizer
from tests.helpers import (
    as_file,
    assert_same,
    classify_config,
    curve,
    experiment,
    interrupted,
    language_config,
    read_rows,
    refused,
    start,
    steps_logged,
    wait_until,
    weights,
    write_chats,
    write_rows,
)

AUGMENTED = {"data__fields__image__augment": ["crop", "flip", "color"]}


@sennit.register("faulty")
class Faulty(Concat):
    most_rows = 1000
    poisoned = None

    def forward(self, batch):
        if len(batch.samples) > self.most_rows:
            torch.empty(1 << 60, dtype=torch.uint8)
        if self.poisoned in batch.ids and self.training:
            batch["pixel_values"][batch.ids.index(self.poisoned)] = 1e38
        return super().forward(batch)


def assert_same_run(first, second):
    assert curve(first) == curve(second)
    assert curve(first, split="val") == curve(second, split="val")
    assert_same(weights(first), weights(second), 0)


def test_workers_change_nothing(memes):
    config = classify_config(memes, **AUGMENTED)
    assert_same_run(sennit.train(config), sennit.train(config, "data.workers=3", "output=b"))


@pytest.mark.parametrize(
    "override", ["trainer.micro_batch_size=5", "trainer.activation_checkpointing=true", "data.layout=padded"]
)
def test_execution_changes_neither_loss_nor_gradient(memes, override):
    config = classify_config(memes, model__dropout=0, optimizer={"type": "sgd", "lr": 0.1}, **AUGMENTED)
    first, second = sennit.train(config), sennit.train(config, override, "output=b")
    for key in ("loss", "grad_norm"):
        assert curve(first, key) == pytest.approx(curve(second, key), rel=1e-4)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.slow
def test_compiled_layers_train_alike(models, recompute):
    config = language_config("sft", models.llama, write_chats("c.jsonl"), trainer__steps=2, data__val=None)
    with torch.compiler.set_stance(force_backend="eager"):  # Traced, without the minutes of generating code.
        compiled = sennit.train(config, "trainer.compile=true", f"trainer.activation_checkpointing={recompute}")
    assert curve(compiled, "grad_norm") == pytest.approx(curve(sennit.train(config, "output=b"), "grad_norm"), rel=1e-4)


def test_the_loop_equals_a_plain_one(memes):
    config = classify_config(
        memes, model__dropout=0, schedule="constant", trainer__max_grad_norm=0.2, optimizer__weight_decay=0
    )
    config["schedule"] = {"type": "constant", "warmup": 0}
    built, losses = experiment(config), []
    optimizer = torch.optim.AdamW(built.model.parameters(), 3e-3, weight_decay=0)
    for ids in list(built.prefetcher("train").planned(0))[:6]:
        batch = built.prefetcher("train").batch(built.samples("train").pick(ids))
        loss = torch.nn.functional.cross_entropy(built.model(batch)["label"], batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(built.model.parameters(), 0.2)
        optimizer.step()
        losses.append(loss.item())
    assert curve(sennit.train(config)) == pytest.approx(losses, abs=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_full(memes, precision):
    config = classify_config(memes, model__dropout=0, trainer__steps=3, trainer__batch_size=2)
    full, half = sennit.train(config), sennit.train(config, f"trainer.precision={precision}", "output=b")
    assert curve(half, "grad_norm") == pytest.approx(curve(full, "grad_norm"), rel=0.1)
    assert curve(half) != curve(full)


@pytest.mark.parametrize("kind", ["concat", "mmbt"])
def test_cached_features_equal_fresh_ones(memes, models, cold_cache, kind, monkeypatch):
    from sennit.models.encoders.vision import VisionEncoder

    encoded, original = [], VisionEncoder.encode
    monkeypatch.setattr(
        VisionEncoder, "encode", lambda self, batch: encoded.append(len(batch["pixel_values"])) or original(self, batch)
    )
    encoders = {
        "image": {"name": models.vit, "frozen": True},
        "text": {"name": models.bert, "frozen": kind == "concat"},
    }
    config = classify_config(memes, model={"type": kind, "encoders": encoders}, trainer__steps=20)
    cold = sennit.train(config)
    assert sum(encoded) == 96 + 32
    assert_same_run(cold, sennit.train(config, "output=warm"))
    assert sum(encoded) == 96 + 32
    assert curve(sennit.train(config, "output=other", "data.fields.image.fit=pad")) != pytest.approx(
        curve(cold), abs=1e-4
    )
    monkeypatch.setattr(sennit.Network, "cacheable", lambda self: {})
    assert curve(sennit.train(config, "output=fresh")) == pytest.approx(curve(cold), abs=1e-4)


@pytest.mark.slow
def test_killed_and_restarted_equals_uninterrupted(memes):
    config = classify_config(memes, trainer__steps=60, trainer__save_every=7, data__workers=2, **AUGMENTED)
    process = start("train", as_file(config))
    wait_until(lambda: steps_logged("run") > 9 or process.poll() is not None)
    process.send_signal(signal.SIGSTOP)
    refused("run-locked", sennit.train, config)
    process.kill()
    process.communicate()
    assert steps_logged("run") < 60
    assert_same_run(sennit.train(config), sennit.train(config, "output=whole"))


def test_a_signal_saves_and_a_damaged_checkpoint_falls_back(memes, caplog):
    config = classify_config(memes, trainer__steps=12, trainer__save_every=3, trainer__log_every=2, **AUGMENTED)
    interrupted(config, 7)
    assert json.loads(Path("run/summary.json").read_text())["status"] == "interrupted"
    shutil.copytree("run", "damaged")
    newest = next(Path("damaged/checkpoints/step-000007").glob("*.distcp"))
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    whole = sennit.train(config, "output=whole")
    assert_same_run(sennit.train(config), whole)
    assert_same_run(sennit.train(config, "output=damaged"), whole)
    assert "checkpoint-damaged" in caplog.text
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-000009", "step-000012"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")
@pytest.mark.parametrize("limit", [20_000, 400_000])
def test_a_full_disk_leaves_the_run_ready_to_resume(memes, limit):
    import resource

    config = classify_config(memes, trainer__steps=12, trainer__eval_every=4, trainer__monitor="loss")
    interrupted(config, 5)
    before, usual = weights("run"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        refused("write-failed", sennit.train, config)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert weights("run").keys() == before.keys()
    assert_same_run(sennit.train(config), sennit.train(config, "output=whole"))


def test_no_earlier_run_is_overwritten(memes):
    shutil.copytree(memes, "data")
    config = classify_config(Path("data"), trainer__steps=2)
    before = weights(sennit.train(config))
    assert (
        "optimizer.lr was 0.003, and is 0.1"
        in refused("resume-differs", sennit.train, config, "optimizer.lr=0.1").message
    )
    refused("resume-differs", sennit.train, config, "trainer.steps=1")
    shutil.copytree("data", "moved")
    write_rows("data/train.jsonl", read_rows("data/train.jsonl")[1:])
    assert "rows of data.train" in refused("resume-differs", sennit.train, config).message
    assert_same(weights(sennit.train(classify_config(Path("moved"), trainer__steps=2))), before, 0)
    assert (
        len(
            curve(
                sennit.train(
                    "run/config.yaml", "trainer.steps=4", "data.train=moved/train.jsonl", "data.val=moved/val.jsonl"
                )
            )
        )
        == 4
    )
    Path("run/notes.txt").write_text("mine")
    assert len(curve(sennit.train(config, overwrite=True))) == 2
    assert Path("run/notes.txt").exists()
    Path("other/model").mkdir(parents=True)
    refused("output-occupied", sennit.train, config, "output=other", overwrite=True)


def test_the_best_model_is_kept_and_patience_stops(memes):
    flipped = [
        row | {"img": str(memes / row["img"]), "colour": {"red": "blue"}.get(row["colour"], "red")}
        for row in read_rows(memes / "val.jsonl")
    ]
    config = classify_config(
        memes, data__val=write_rows("v.jsonl", flipped), data__test="v.jsonl", data__fields__label={"column": "colour"}
    )
    run = sennit.train(config, "trainer={steps: 50, eval_every: 4, patience: 2, monitor: loss}")
    losses = curve(run, split="val")
    assert losses.index(min(losses)) == len(losses) - 3
    assert run.metrics["test"]["loss"] == sennit.evaluate(run.path)["metrics"]["loss"] == pytest.approx(min(losses))


def test_running_out_of_memory_shrinks_the_micro_batch_only(memes, monkeypatch):
    config = classify_config(memes, model__type="faulty", model__dropout=0, optimizer={"type": "sgd", "lr": 0.1})
    roomy = sennit.train(config)
    monkeypatch.setattr(Faulty, "most_rows", 4)
    assert curve(sennit.train(config, "output=b"), "grad_norm") == pytest.approx(curve(roomy, "grad_norm"), rel=1e-4)
    assert sennit.evaluate("b")["rows"] == 32
    monkeypatch.setattr(Faulty, "most_rows", 0)
    refused("out-of-memory", sennit.train, config, "output=c")


def test_a_nan_stops_before_the_update_and_names_the_sample(memes, monkeypatch):
    config = classify_config(memes, model__type="faulty", trainer__save_every=1, trainer__eval_every=1)
    monkeypatch.setattr(Faulty, "poisoned", sennit.show(config, step=3)["samples"][5]["id"])
    finding = refused("loss-nonfinite", sennit.train, config)
    assert finding.line == Faulty.poisoned + 1
    assert "step 3" in finding.message
    assert "encoders.image.body" in finding.message
    assert all(each.isfinite().all() for each in weights("run").values())


def test_every_bad_row_is_in_the_ledger_once(memes):
    shutil.copytree(memes, "data")
    Path("data/img/3.jpg").write_bytes(b"")
    Path("data/img/100.jpg").unlink()
    with Path("data/train.jsonl").open("a") as file:
        file.write('{"id": \n')
    config = classify_config(Path("data"), trainer__steps=20, data__max_bad_rows=1)
    for _ in range(2):
        refused("too-many-bad-rows", sennit.train, config, "trainer.save_every=1")
    shutil.copy(memes / "img/3.jpg", "data/img/3.jpg")
    run = sennit.train(config)
    found = {(row["split"], row["line"], row["code"]) for row in read_rows("run/skipped.jsonl")}
    assert found == {("train", 3, "media-damaged"), ("train", 97, "json-syntax"), ("val", 4, "media-missing")}
    assert len(read_rows("run/skipped.jsonl")) == 3
    assert sennit.evaluate(run.path).items() >= {"rows": 31, "skipped": 1}.items()


def test_token_budgets_and_streams_resume_exactly(memes):
    for at, changes in enumerate(
        [
            {"trainer__batch_tokens": 60, "trainer__group_by_length": True},
            {"data__train": {"path": str(memes / "train.jsonl"), "stream": True, "shuffle_buffer": 20}},
        ]
    ):
        config = classify_config(memes, trainer__steps=14, output=f"run{at}", **changes)
        interrupted(config, 10)
        assert_same_run(sennit.train(config), sennit.train(config, f"output=whole{at}"))


def test_groups_and_schedules(memes, models):
    built = experiment(classify_config(memes, model__encoders__text=models.bert, optimizer__lr=1e-3))
    groups = build_optimizer(built.settings.optimizer, built.model).param_groups
    own = {
        name: next((g["lr"], g["weight_decay"]) for g in groups if any(p is each for p in g["params"]))
        for name, each in built.model.named_parameters()
    }
    assert [own[f"heads.label_head.layers.joint.{part}"] for part in ("weight", "bias")] == [(1e-3, 0.01), (1e-3, 0)]
    assert [
        own[f"backbone.encoders.text.body.embeddings.{part}.weight"] for part in ("word_embeddings", "LayerNorm")
    ] == [
        (1e-4, 0.01),
        (1e-4, 0),
    ]
    assert [ScheduleSettings(type="linear", warmup=2).factor(step, 6) for step in range(1, 7)] == [
        0.5,
        1,
        1,
        0.75,
        0.5,
        0.25,
    ]


def test_trackers_go_on_with_the_same_run(memes, monkeypatch, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for key, value in {
        "ERROR_REPORTING": "false",
        "SILENT": "true",
        "CONFIG_DIR": tmp_path,
        "CACHE_DIR": tmp_path,
        "X_DISABLE_STATS": "true",
    }.items():
        monkeypatch.setenv(f"WANDB_{key}", str(value))
    config = classify_config(memes, trainer__trackers=["tensorboard", {"type": "wandb", "mode": "offline"}])
    interrupted(config, 3)
    run = sennit.train(config)
    logged = EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")
    assert [each.value for each in logged] == pytest.approx(curve(run))
    files = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    assert {file.stem for file in files} == {f"run-{run.summary['id']}"}
    assert all(b"train/loss" in file.read_bytes() for file in files)


@pytest.mark.slow
def test_mlflow_goes_on_with_its_run_after_a_resume(memes, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    uri = f"sqlite:///{Path('mlflow.db').absolute().as_posix()}"
    config = classify_config(memes, trainer__trackers=[{"type": "mlflow", "uri": uri, "experiment": "mine"}])
    interrupted(config, 3)
    run, client = sennit.train(config, "trainer.steps=7"), mlflow.MlflowClient(uri)
    (logged,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert (logged.info.status, logged.data.params["optimizer.lr"]) == ("FINISHED", "0.003")
    losses = sorted(client.get_metric_history(logged.info.run_id, "train/loss"), key=lambda point: point.step)
    assert [point.value for point in losses] == pytest.approx(curve(run))
    refused("tracker-failed", sennit.train, config, "output=other", "trainer.trackers={type: mlflow, uri: nothing://x}")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gpu_follows_the_cpu(memes, models, precision):
    config = classify_config(
        memes, model={"type": "mmbt", "dropout": 0, "encoders": {"text": models.bert, "image": {}}}, trainer__check=True
    )
    on_gpu = sennit.train(config, "trainer.device=cuda", f"trainer.precision={precision}", "output=gpu")
    assert curve(on_gpu) == pytest.approx(curve(sennit.train(config)), rel=0.05)
