"""A run resumes with the frozen weights and the trainable set that it began with."""

import json
import shutil
from pathlib import Path

import pytest
import transformers as hf
from safetensors.torch import load_file

import sennit
from sennit.models import Network
from tests import tiny
from tests.helpers import assert_same, curve, interrupted, language_config, merged, weights, write_documents


@pytest.mark.parametrize("eval_every", [1, 100])
def test_a_run_resumes_without_the_run_that_it_started_from(models, eval_every):
    config = language_config("mlm", models.bert, write_documents("d.jsonl"), optimizer__lr=2e-2)
    sennit.train(merged(config, output="first", model__lora={"r": 4}))
    config = merged(config, model__init_from="first", model__lora={"r": 2}, trainer__eval_every=eval_every)
    whole = sennit.train(config, "output=whole")
    interrupted(config, 2)
    shutil.rmtree("first")
    run = sennit.train(config)
    assert curve(run) == pytest.approx(curve(whole), abs=1e-5)
    assert_same(*(load_file(each.path / "model/frozen.safetensors") for each in (run, whole)))
    assert [path.parent.name for path in run.path.rglob("frozen.safetensors")] == ["model"]


def test_a_run_without_a_record_of_new_weights_keeps_them_frozen(models, monkeypatch):
    hf.AutoModel.from_pretrained(models.bert).save_pretrained("bert")
    tiny.word_tokenizer().save_pretrained("bert")
    config = language_config("mlm", "./bert", write_documents("d.jsonl"), model__lora={"r": 2})
    with monkeypatch.context() as patched:
        patched.setattr(Network, "unfreeze", lambda model, names: None)
        whole = sennit.train(config, "output=whole")
        interrupted(config, 2)
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary.pop("new_weights")
    Path("run/summary.json").write_text(json.dumps(summary))
    assert_same(weights(sennit.train(config)), weights(whole))


def test_a_new_head_resumes(models):
    hf.AutoModel.from_pretrained(models.bert).save_pretrained("bert")
    tiny.word_tokenizer().save_pretrained("bert")
    config = language_config("mlm", "./bert", write_documents("d.jsonl"), model__lora={"r": 2})
    whole = sennit.train(config, "output=whole")
    interrupted(config, 2)
    assert_same(weights(sennit.train(config)), weights(whole))
