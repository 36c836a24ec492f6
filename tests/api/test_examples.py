import math
import runpy
import sys
from pathlib import Path

import pytest
import transformers as hf

import sennit
from sennit import demo
from tests.helpers import EXACT, ROOT, read_rows
from tests.training.test_distributed import torchrun

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "_SPLITS", {"train": 601, "dev_seen": 100})
        return str(demo.write_demo(tmp_path_factory.mktemp("demo")).parent)


def run_example(name, arguments, monkeypatch):
    """Returns the script's variables."""
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(EXAMPLES / name))


def test_plain_loop(folder, monkeypatch, capsys):
    run_example("plain_loop.py", [folder], monkeypatch)
    assert float(capsys.readouterr().out.split()[-1]) > 0.7


def test_clip_loop(folder, models, monkeypatch, capsys):
    variables = run_example("clip_loop.py", [folder, models.clip], monkeypatch)
    losses = [float(word) for word in capsys.readouterr().out.split()[1::2]]
    assert len(losses) == 20
    assert all(0 < loss < 4 * math.log(16) for loss in losses)
    batch, trained = variables["batch"].to("cpu"), variables["model"].cpu()
    texts = [sample["text"] for sample in batch.samples]
    assert batch["input_ids"].tolist() == hf.AutoTokenizer.from_pretrained(models.clip)(texts, padding=True).input_ids
    start = hf.CLIPModel.from_pretrained(models.clip)
    for tower in ("text_projection", "visual_projection"):
        moved = (getattr(trained, tower).weight - getattr(start, tower).weight).abs().max()
        assert 0 < moved < 1e-3


@pytest.mark.slow
def test_accelerate_loop_sees_each_sample_once(folder, models):
    process = torchrun(
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--nproc-per-node=2",
        EXAMPLES / "accelerate_loop.py",
        folder,
        models.bert,
    )
    assert "2 processes saw 601 samples, 601 of them distinct" in process.communicate(timeout=300)[0]


def test_a_data_set_and_a_model_by_plugin():
    Path("mail.txt").write_text(
        "".join(f"__label__spam BUY {n}!!\n__label__ham hello {n}\n" for n in range(20)) + "no label\n"
    )
    config = {
        "plugins": [EXAMPLES / "dataset_plugin.py", EXAMPLES / "model_plugin.py"],
        "task": "classify",
        "data": {
            "train": {"type": "fasttext", "path": "mail.txt"},
            "val": "25%",
            "workers": 1,
            "fields": {"shouting": {"column": "text"}, "label": {}},
        },
        "model": "gated",
        "optimizer": {"lr": 0.01},
        "trainer": {"epochs": 6, "batch_size": 8, **EXACT},
    }
    run = sennit.train(config)
    assert run.metrics["val"]["accuracy"] == 1
    assert [(row["line"], row["code"]) for row in read_rows(run.path / "skipped.jsonl")] == [(41, "label-absent")]
    assert len((EXAMPLES / "model_plugin.py").read_text().splitlines()) < 40


def test_a_task_can_own_its_step(memes):
    from sennit.tasks.classify import Classify
    from tests.helpers import classify_config, curve

    @sennit.register("doubled")
    class Doubled(Classify):
        def step(self, step):
            for batch, weight in step:
                loss = 2 * weight * self.losses(step.model(batch), batch)["label"] / len(batch.samples)
                step.backward(loss)
            return {"label": loss.detach()}

    usual, doubled = (
        sennit.train(classify_config(memes, task=task, output=task, trainer__steps=1))
        for task in ("classify", "doubled")
    )
    assert curve(doubled, "grad_norm")[0] == pytest.approx(2 * curve(usual, "grad_norm")[0])
