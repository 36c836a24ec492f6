"""Checkpoints of other sizes, settings and forms than MMF's fixtures have."""

import json
import os
import pickle
import shutil
import sys
from collections import OrderedDict
from pathlib import Path
from types import ModuleType

import lmdb
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import sennit
from tests.helpers import EXACT, refused, start
from tests.interop.mmf.mmf_like import write_mmf_run

BEST, ROWS = "mmf/save/best.ckpt", "mmf/data/dev.jsonl"


def assert_predicts(model, logits, *overrides):
    results = sennit.load(model, *overrides).predict(ROWS)
    found = torch.tensor([list(result["probabilities"].values()) for result in results])
    torch.testing.assert_close(found.log(), logits.log_softmax(1), rtol=0, atol=1e-5)


def warnings_of(caplog):
    return [record.args[0] for record in caplog.records if record.levelname == "WARNING"]


def change(**changes):
    torch.save(torch.load(BEST) | changes, BEST)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("visual_bert", {"hidden_act": "relu", "layer_norm_eps": 1e-3}),
        ("visual_bert", {"pooler_strategy": "vqa", "num_attention_heads": 2}),
        ("vilbert", {"hidden_act": "gelu_new", "v_hidden_act": "gelu_new"}),
        ("vilbert", {"fusion_method": "sum", "t_biattention_id": [1], "v_biattention_id": [3]}),
        ("vilbert", {"with_coattention": False}),
        ("mmbt", {"text_encoder__params__hidden_act": "swish"}),
        ("mmbt", {"modal_encoder__type": "identity", "modal_hidden_size": 10, "keeps_cls": True}),
    ],
)
def test_other_sizes_and_settings_give_mmfs_outputs(kind, options, caplog):
    logits = write_mmf_run("mmf", kind, **options)
    assert_predicts(sennit.import_mmf(BEST, "model", text_keeps_cls="keeps_cls" in options), logits)
    assert not warnings_of(caplog)


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("visual_bert", "bypass_transformer", "true"),
        ("visual_bert", "pooler_strategy", "mine"),
        ("vilbert", "dynamic_attention", "true"),
        ("vilbert", "training_head_type", "nlvr2"),
        ("vilbert", "v_hidden_act", "relu"),
        ("mmbt", "use_modal_end_token", "false"),
        ("mmbt", "modal_encoder.type", "projection"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(kind, key, value):
    write_mmf_run("mmf", kind)
    assert (
        key
        in refused("mmf-unsupported", sennit.import_mmf, BEST, "model", f"model_config.{kind}.{key}={value}").message
    )
    assert os.listdir() == ["mmf"]  # noqa: PTH208


def test_every_weight_is_used_or_named(caplog):
    write_mmf_run("mmf", "vilbert")
    weights = torch.load(BEST)["model"]
    change(model=weights | {"model.my_gate.weight": torch.ones(2)})
    sennit.import_mmf(BEST, "model")
    assert "model.my_gate.weight" in warnings_of(caplog)[0].message
    unused = json.loads(Path("model/model/imported.json").read_text())["unused_weights"]
    assert all(".key" in name for reason, names in unused.items() if reason != "unknown" for name in names)
    change(model={name: weight for name, weight in weights.items() if "t_pooler" not in name})
    assert "t_pooler.dense.weight" in refused("weights-missing", sennit.import_mmf, BEST, "other").message
    change(model=weights)
    found = refused("weights-missing", sennit.import_mmf, BEST, "other", "model_config.vilbert.num_labels=2")
    assert "model.classifier.1.weight is [3, 6]" in found.message
    assert sorted(os.listdir()) == ["mmf", "model"]  # noqa: PTH208


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("zipped", [True, False])
def test_objects_in_a_checkpoint_are_read_and_nothing_is_run(zipped, caplog):
    logits = write_mmf_run("mmf", "visual_bert")
    stored = torch.load(BEST)
    stored |= {"config": OmegaConf.create(stored["config"]), "lr_scheduler": Runs(), "best": np.float64(0.5)}
    torch.save(stored, BEST, _use_new_zipfile_serialization=zipped)
    Path("mmf/save/config.yaml").unlink()
    assert_predicts(sennit.import_mmf(BEST, "model"), logits)
    assert not Path("ran").exists()
    assert [finding.code for finding in warnings_of(caplog)] == ["pickle-refused"]


def test_a_checkpoint_of_pythia_has_older_keys_in_an_object(monkeypatch):
    logits = write_mmf_run("mmf", "mmbt")
    module = ModuleType("pythia.utils.configuration")
    module.ConfigNode = type("ConfigNode", (OrderedDict,), {"__module__": module.__name__})
    for name in ("pythia", module.__name__):
        monkeypatch.setitem(sys.modules, name, module)
    stored = torch.load(BEST)
    config = json.dumps(stored["config"]).replace("l_config", "l_attributes").replace("t_config", "t_attributes")
    config = json.loads(config.replace("max_features", "features_max_len"), object_pairs_hook=module.ConfigNode)
    weights = {f"module.base.{name[6:]}".replace("Norm.weight", "Norm.gamma"): w for name, w in stored["model"].items()}
    torch.save({"state_dict": weights, "config": config}, BEST)
    del module.ConfigNode
    assert_predicts(sennit.import_mmf(BEST, "model"), logits)


def test_files_that_are_no_checkpoint_and_outputs_that_exist_are_refused():
    write_mmf_run("mmf", "visual_bert")
    Path("cut.ckpt").write_bytes(Path(BEST).read_bytes()[:5000])
    refused("file-damaged", sennit.import_mmf, "cut.ckpt", "model")
    torch.save([1, 2], "list.pth")
    refused("weights-missing", sennit.import_mmf, "list.pth", "model")
    torch.save(torch.load(BEST)["model"], "bare.pth")
    assert "--config" in refused("config-missing", sennit.import_mmf, "bare.pth", "model").fix
    shutil.copy(BEST, "mmf/save/current.ckpt")
    assert "current.ckpt" in refused("config-value", sennit.import_mmf, "mmf/save", "model").message
    refused("output-occupied", sennit.import_mmf, BEST, "mmf")
    Path("mmf/bert/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nred")
    assert "--text-model" in refused("tokenizer-missing", sennit.import_mmf, BEST, "model").fix


def test_features_in_an_lmdb_serve_and_other_features_bring_a_warning(caplog):
    logits = write_mmf_run("mmf", "vilbert")
    for name, scale in (("same.lmdb", 1), ("other.lmdb", 20)):
        with lmdb.open(name) as store, store.begin(write=True) as writing:
            for number in range(len(logits)):
                info = np.load(f"mmf/data/features/{number:05}_info.npy", allow_pickle=True).item()
                features = scale * np.load(f"mmf/data/features/{number:05}.npy")
                writing.put(str(number).encode(), pickle.dumps(info | {"features": features}))
            writing.put(b"keys", pickle.dumps([str(number).encode() for number in range(len(logits))]))
    shutil.rmtree("mmf/data/features")
    assert_predicts(sennit.import_mmf(BEST, "model", features="same.lmdb"), logits)
    assert not warnings_of(caplog)
    sennit.load("model", "data.fields.regions.file=other.lmdb").predict(ROWS)
    assert [finding.code for finding in warnings_of(caplog)] == ["features-differ"]


@pytest.mark.parametrize("kind", ["visual_bert", "vilbert", "mmbt"])
def test_a_run_that_starts_from_an_import_takes_its_settings(kind, caplog):
    logits = write_mmf_run("mmf", kind)
    shutil.move(sennit.import_mmf(BEST, "first"), "model")
    fields = {"regions": {"column": "img", "file": "mmf/data/features"}, "text": {"allow_empty": True}, "label": {}}
    config = {"task": "classify", "data": {"train": ROWS, "fields": fields}, "model": {"init_from": "model"}}
    config |= {"optimizer": {"lr": 0}, "trainer": {"steps": 1, "check": False, **EXACT}}
    assert_predicts(sennit.train(config, "output=run"), logits)
    assert not warnings_of(caplog)
    sennit.train(config, "output=changed", "model.activation=relu")
    assert "model.activation" in warnings_of(caplog)[0].message


@pytest.mark.slow
def test_the_commands_take_an_mmf_folder_to_a_prediction():
    logits = write_mmf_run("mmf", "mmbt")
    said = start("import", "mmf/save", "-o", "model", "--features", "mmf/data/features").communicate()[0]
    assert "needs features from the detector that it was trained on" in said
    assert start("predict", "model", ROWS, "-o", "out.jsonl").wait() == 0
    assert [json.loads(line)["label"] for line in Path("out.jsonl").read_text().splitlines()] == logits.argmax(
        1
    ).tolist()


def test_absent_features_and_a_config_of_other_sizes_are_named(caplog):
    write_mmf_run("mmf", "visual_bert")
    shutil.rmtree("mmf/data/features")
    sennit.import_mmf(BEST, "model", "model_config.visual_bert.num_hidden_layers=1")
    assert "num_hidden_layers" in warnings_of(caplog)[0].message
    assert "data.fields.regions.file=PATH" in sennit.load("model").predict(ROWS)[0]["error"]
    assert "--features" in refused("source-missing", sennit.import_mmf, BEST, "other", features="nowhere").fix
