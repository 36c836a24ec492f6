"""Models that MMF itself trained and saved give MMF's outputs, from the raw data files."""

import json
import shutil
import zlib

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import load_file

import sennit
from sennit.batch import IGNORE, Batch
from sennit.data.sample import Sample
from tests.helpers import curve, refused

pytestmark = pytest.mark.data

CLASSIFIERS = ("visual_bert", "visual_bert_nlvr2", "visual_bert_vqa", "vilbert", "mmbt")
FORMS = ("best.ckpt", "*_final.pth", "zoo", "legacy.pth")
CASES = [(name, form) for name in CLASSIFIERS for form in FORMS if form != "legacy.pth" or "bert_" not in name]


@pytest.fixture
def fixtures(real):
    return real / "mmf"


def annotations(folder):
    return next(path for path in (folder / "data").iterdir() if path.name in ("dev.jsonl", "imdb_val.npy"))


def close(found, wanted):
    torch.testing.assert_close(torch.as_tensor(found).float(), torch.as_tensor(wanted).float(), rtol=0, atol=1e-5)


def assert_gives_mmfs_outputs(folder, model):
    expected, predictor, logits = json.loads((folder / "expected.json").read_text()), sennit.load(model), []
    predictor.network.register_forward_hook(lambda module, inputs, outputs: logits.extend(outputs.values()))
    results = predictor.predict(str(annotations(folder)))
    close(torch.cat(logits), load_file(folder / "outputs.safetensors")["scores"])
    for result, row in zip(results, expected["rows"], strict=True):
        assert all(result[key] == row[key] for key in ("id", "question_id", "answer") if key in row)
    metrics = sennit.evaluate(model)["metrics"]
    close(metrics["loss"], *expected["losses"].values())
    for name, value in expected.get("metrics", {}).items():
        name = name.rpartition("/")[2]
        close(metrics[{"binary_f1": "f1", "roc_auc": "auroc"}.get(name, name)], value)


@pytest.mark.parametrize(("name", "form"), CASES)
def test_a_classifier_gives_mmfs_logits_loss_and_metrics(fixtures, name, form, caplog):
    (source,) = (fixtures / name).glob(form)
    assert_gives_mmfs_outputs(fixtures / name, sennit.import_mmf(source, "imported"))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def resnet_weights():
    """The fixture leaves its ResNet-152 out, and says how to draw it again."""
    with torch.device("meta"):
        shapes = torch.nn.Sequential(*list(torchvision.models.resnet152().children())[:-2]).state_dict()
    for key, weight in shapes.items():
        z = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(weight.shape)
        if weight.ndim == 4:
            value = z * np.sqrt(2 / np.prod(weight.shape[1:]))
        elif key.endswith("weight"):
            value = (1 + 0.1 * z) * (0.1 if ".bn3." in key else 1)
        else:
            value = 1 + 0.1 * abs(z) if key.endswith("running_var") else 0.1 * z * weight.ndim
        yield f"model.bert.mmbt.modal_encoder.encoder.model.{key}", torch.tensor(value).to(weight.dtype)


def test_mmbt_on_raw_images_gives_mmfs_logits(fixtures):
    folder = fixtures / "mmbt_grid"
    torch.save(torch.load(folder / "mmbt_without_resnet.pth") | dict(resnet_weights()), "whole.pth")
    assert_gives_mmfs_outputs(folder, sennit.import_mmf("whole.pth", "imported", config=folder / "config.yaml"))
    found = refused("weights-missing", sennit.import_mmf, folder / "mmbt_without_resnet.pth", "lacking")
    assert "modal_encoder.encoder.model.0.weight" in found.message


@pytest.mark.parametrize("form", FORMS[:3])
@pytest.mark.parametrize("name", ["visual_bert_pretraining", "vilbert_pretraining"])
def test_a_pretraining_model_gives_mmfs_logits_and_losses_under_mmfs_masks(fixtures, name, form):
    folder = fixtures / name
    predictor = sennit.load(sennit.import_mmf(next(folder.glob(form)), "imported"))
    inputs, outputs = load_file(folder / "inputs.safetensors"), load_file(folder / "outputs.safetensors")
    task, regions = predictor._task, predictor._task.fields["regions"]
    source = sennit.data.read(str(annotations(folder)))
    samples = [Sample(row, source, row) for row in range(len(source))]
    batch = Batch(regions.collate(regions.load_many(samples)), samples)
    batch |= {"input_ids": inputs["input_ids"], "attention_mask": inputs["input_mask"]}
    batch["token_type_ids"], labels = inputs["segment_ids"], inputs["lm_label_ids"]
    close(batch["region_boxes"], inputs["image_info_0.bbox"][..., :4])
    blanked = (inputs["image_feature_0"] == 0).all(2, keepdim=True)
    batch["region_features"] = batch["region_features"].masked_fill(blanked, 0)
    with torch.no_grad():
        states = predictor.network.backbone(batch)
        found = predictor.network(batch, as_logits=True)
        is_word = inputs["input_mask"].bool()
        close(found["words"][is_word], outputs["mlm_logits"][:, : is_word.shape[1]][is_word])
        close(found["matching"], outputs["seq_relationship_logits"])
        batch |= {"labels": labels.masked_fill(labels < 0, IGNORE), "matching_label": torch.zeros(6, dtype=torch.long)}
        batch["regions_masked"] = torch.zeros(6, 6)
        found = predictor.network(batch)
        if "image_labels" in inputs:  # MMF leaves a tenth of the chosen regions in view, so these states are its own.
            batch["regions_masked"] = inputs["image_labels"] == 1
            found["regions"] = predictor.network.heads["regions_head"](states, batch)
            close(found["regions"]["predicted"], outputs["region_logits"][batch["regions_masked"]])
    counts = task.counts(batch)
    for term, total in task.losses(found, batch).items():
        close(total / counts[term], outputs[f"losses.masked_{'lm' if term == 'words' else 'img'}_loss"].squeeze())
    assert set(sennit.evaluate("imported")["metrics"]) >= {"loss", "mlm_accuracy"}


@pytest.mark.parametrize("name", ["concat_bert", "late_fusion", "m4c", "mmf_transformer", "uniter"])
def test_another_model_is_refused_by_name(fixtures, name):
    assert f'"{name}"' in refused("mmf-unsupported", sennit.import_mmf, fixtures / name / "best.ckpt", "out").message


@pytest.mark.parametrize("name", [*CLASSIFIERS, "visual_bert_pretraining", "vilbert_pretraining"])
def test_a_saved_config_builds_the_checkpoints_model_and_trains(fixtures, name, caplog):
    config = sennit.import_mmf(fixtures / name / "config.yaml", "config.yaml")
    sennit.import_mmf(fixtures / name / "best.ckpt", "imported")
    caplog.clear()
    arguments = ["model.init_from=imported", "output=run", "optimizer.lr=0", "optimizer.pretrained_lr=0"]
    run = sennit.train(config, *arguments, "trainer.check=false", "trainer.precision=fp32")
    assert len(curve(run)) == 2
    assert "weights-unused" not in caplog.text
    assert "settings-differ" not in caplog.text
    seed = f"seed={sennit.experiment.schema.read_config(config)[0].seed}"
    close(run.metrics["val"]["loss"], sennit.evaluate("imported", seed)["metrics"]["loss"])


def test_a_checkpoint_alone_needs_only_its_bert_features_and_answers(fixtures):
    folder = fixtures / "visual_bert_vqa"
    shutil.copy(folder / "best.ckpt", "best.ckpt")
    given = {"text_model": folder / "bert-tiny", "features": folder / "data/features"}
    assert "--answers" in refused("source-missing", sennit.import_mmf, "best.ckpt", "imported", **given).fix
    sennit.import_mmf("best.ckpt", "imported", answers=folder / "data/answers_vqa.txt", **given)
    shutil.move("imported", "moved")
    loss = sennit.evaluate("moved", f"data.val={annotations(folder)}")["metrics"]["loss"]
    close(loss, load_file(folder / "outputs.safetensors")["losses.logit_bce"])
