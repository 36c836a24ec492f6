from pathlib import Path

import pytest
import yaml

import sennit
from sennit.experiment.schema import read_config
from tests.helpers import curve, merged, refused
from tests.interop.mmf.mmf_like import write_mmf_run
from tests.interop.mmf.test_checkpoints import warnings_of

SAVED = "mmf/save/config.yaml"


def imported(*overrides, source=SAVED, **options):
    Path("out.yaml").unlink(missing_ok=True)
    return read_config(sennit.import_mmf(source, "out.yaml", *overrides, **options))[0]


@pytest.fixture
def saved():
    write_mmf_run("mmf", "visual_bert")
    return yaml.safe_load(Path(SAVED).read_text())


def test_the_training_settings_carry_over(saved):
    settings = imported(
        *("training.update_frequency=4", "training.max_updates=100", "training.seed=7", "training.fp16=true"),
        *("training.clip_gradients=true", "training.max_grad_l2_norm=0.25", "training.evaluation_interval=10"),
        "training.early_stop={enabled: true, patience: 30, criteria: hateful_memes/roc_auc, minimize: false}",
        *("training.lr_scheduler=true", "scheduler.type=warmup_cosine", "optimizer.params.lr=5e-5"),
        "scheduler.params={num_warmup_steps: 20, num_training_steps: 200}",
        "model_config.visual_bert.finetune_lr_multiplier=0.1",
    )
    trainer, schedule = settings.trainer, settings.schedule
    assert (trainer.batch_size, trainer.micro_batch_size, trainer.steps, trainer.max_grad_norm) == (20, 5, 100, 0.25)
    assert (trainer.monitor, trainer.patience, trainer.precision, settings.seed) == ("auroc", 4, "fp16", 7)
    assert (settings.optimizer.lr, settings.optimizer.pretrained_lr) == pytest.approx((5e-5, 5e-6))
    assert [schedule.factor(step, 100) for step in (10, 111, 500)] == pytest.approx([0.5, 0.5, 0])
    plain = imported("training.trainer=lightning", "trainer.params={max_steps: 9, gradient_clip_val: 0.5}")
    assert (plain.trainer.steps, plain.trainer.max_grad_norm, plain.schedule.factor(1, 9)) == (9, 0.5, 1)


def test_every_key_is_translated_or_listed(saved, caplog):
    caplog.set_level("INFO", "sennit")
    left = ("training.my_key=3", "checkpoint.resume_zoo=visual_bert.pretrained.coco", "env.user_dir=code")
    imported(*left, "training.num_workers=4", "model_config.visual_bert.hidden_size=24")
    warned = " ".join(finding.message for finding in warnings_of(caplog))
    assert all(key.partition("=")[0] in warned for key in (*left, "hidden_size"))
    assert "num_workers" not in warned
    assert "training: num_workers" in caplog.text


def test_an_experiment_with_includes_gives_what_its_saved_config_gives(saved):
    """A name is looked for in MMF's package first, a list is replaced, and references resolve after merging."""
    wanted = imported("training.batch_size=3")
    files = {
        "checkout/projects/base.yaml": merged(saved, includes=["configs/size.yaml"], model=None, datasets=None),
        "checkout/mmf/configs/size.yaml": {"sizes": {"batch": 3}},
        "checkout/projects/configs/size.yaml": {"sizes": {"batch": 99}},
        "mmf/data.yaml": {"dataset_config": {"hateful_memes": {"annotations": {"val": ["other.jsonl", "more.jsonl"]}}}},
        "mmf/experiment.yaml": {
            "includes": ["./data.yaml", "../projects/base.yaml", "configs/models/visual_bert/classification.yaml"],
            "training": {"batch_size": "${sizes.batch}"},
        },
    }
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(yaml.safe_dump(content))
    assert imported(source="mmf/experiment.yaml", includes="checkout") == wanted
    found = refused("config-missing", imported, source="mmf/experiment.yaml")
    assert "../projects/base.yaml" in found.message
    assert "--includes" in found.fix
    refused("config-cycle", imported, "training.batch_size=${training.batch_size}1")
    refused("config-value", imported, "training.batch_size=${nowhere}")


def test_each_file_of_annotations_keeps_its_own_features(saved):
    Path("mmf/data/features").rename("mmf/data/moved")
    key = "dataset_config.hateful_memes"
    overrides = [f"{key}.features.{split}=[moved, ./moved/]" for split in ("train", "val", "test")]
    settings = imported(*overrides, f"{key}.annotations.train=[dev.jsonl, dev.jsonl]")
    assert [source.fields for source in settings.data.train] == [
        {},
        {"regions": {"file": str(Path("mmf/data/moved").absolute())}},
    ]
    assert len(curve(sennit.train("out.yaml", "output=run", "trainer.log_every=1", "trainer.check=false"))) == 2


def test_several_data_sets_become_sets(saved):
    datasets = saved["dataset_config"] | {"my_memes": saved["dataset_config"]["hateful_memes"]}
    mixing = {"type": "ratios", "params": {"sampling_ratios": {"hateful_memes": 0.25, "my_memes": 0.75}}}
    Path(SAVED).write_text(yaml.safe_dump(saved | {"dataset_config": datasets, "multitasking": mixing}))
    settings = imported("datasets=hateful_memes,my_memes", "training.early_stop.criteria=my_memes/accuracy")
    assert {name: of_set.ratio for name, of_set in settings.sets.items()} == mixing["params"]["sampling_ratios"]
    run = sennit.train("out.yaml", "output=run", "trainer.check=false")
    assert {"hateful_memes/accuracy", "my_memes/accuracy"} <= run.metrics["val"].keys()


def test_the_defaults_of_an_edited_mmf_are_read(saved):
    section = saved["model_config"].pop("visual_bert")
    Path(SAVED).write_text(yaml.safe_dump(saved))
    Path("fork/configs/models/visual_bert").mkdir(parents=True)
    Path("fork/configs/models/visual_bert/defaults.yaml").write_text(
        yaml.safe_dump({"model_config": {"visual_bert": section}})
    )
    assert imported(includes="fork").data.fields["regions"].width == section["visual_embedding_dim"]
