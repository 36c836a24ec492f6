"""What sennit holds on a pretend GPU, and how often it waits for it."""

import gc
import threading

import pytest
import torch
import torch.nn.functional as F

import sennit
from sennit.batch import to_device
from sennit.data import ImageField, Loader
from sennit.data.loading.transfer import CudaTransfer
from sennit.models.encoders.vision import _pooled_to_grid
from sennit.training.engine import Engine
from tests.devices import grid
from tests.devices.pretend_cuda import pretend_cuda
from tests.helpers import classify_config, experiment, first_batch, language_config, wait_until, write_rows


def long_chats_config(model, **changes):
    rows = [{"prompt": f"{number} " + "cat dog " * (60 - number), "response": "yes"} for number in range(4)]
    config = language_config("sft", model, write_rows("long.jsonl", rows), trainer__steps=2, trainer__batch_size=4)
    return grid.on_gpu(config, data__val=None, **changes)


def peak_of(action, *arguments, memory=None):
    gc.collect()
    with pretend_cuda(memory=memory) as gpu:
        result = action(*arguments)
    return gpu.peak, result


def test_a_checkpointed_run_passes_its_check_in_a_quarter_more_memory(models):
    config = long_chats_config(models.llama, trainer__micro_batch_size=1, trainer__activation_checkpointing=True)
    training, _ = peak_of(sennit.train, config)
    _, report = peak_of(sennit.check, config | {"output": "other"}, memory=1.25 * training)
    assert not report.of("error")
    for trial in ("loss, gradients, accumulated == whole", "largest batch fits", "an evaluation"):
        assert report.coverage["experiments"][trial].startswith("passed")


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"trainer__micro_batch_size": 2, "model__lora": {"r": 2}}, id="lora"),
        pytest.param({"trainer__activation_checkpointing": True}, id="checkpointed", marks=pytest.mark.slow),
        pytest.param({}, id="whole", marks=pytest.mark.slow),
    ],
)
def test_the_check_takes_little_more_memory_than_training(models, changes):
    config = long_chats_config(models.llama, **changes)
    training, _ = peak_of(sennit.train, config)
    checking, report = peak_of(sennit.check, config | {"output": "other"})
    assert set(report.coverage["experiments"].values()) == {"passed"}
    assert checking < 1.25 * training


@pytest.mark.slow
def test_a_run_that_fits_only_in_smaller_micro_batches_passes_its_check(models):
    config = long_chats_config(models.llama)
    training, _ = peak_of(sennit.train, config, "trainer.micro_batch_size=1")
    _, report = peak_of(sennit.check, config | {"output": "other"}, memory=1.25 * training)
    assert [finding.code for finding in report.findings if finding.severity == "error"] == []
    assert "micro-batch-shrunk" in [finding.code for finding in report.findings]


def test_under_fsdp_the_check_runs_what_fits_on_one_device(models):
    config = long_chats_config(models.llama, trainer__strategy="fsdp", trainer__micro_batch_size=2)
    outcomes = peak_of(sennit.check, config)[1].coverage["experiments"]
    assert [name for name, outcome in outcomes.items() if outcome != "passed"] == ["largest batch fits"]
    _, report = peak_of(sennit.check, config, "trainer.nproc=8", memory=80_000)  # The weights take 116,000 bytes.
    assert not report.of("error")
    assert report.coverage["experiments"] == {"all": "skipped: the whole model does not fit on one device"}


def test_weights_that_do_not_fit_are_named_as_the_cause(memes):
    _, report = peak_of(sennit.check, grid.on_gpu(classify_config(memes)), memory=2000)
    assert ["weights" in finding.message for finding in report.of("error")] == [True]


def test_the_loader_stays_on_its_gpu_and_sends_one_step_ahead(memes, monkeypatch):
    sent, send = [], CudaTransfer.send
    monkeypatch.setattr(CudaTransfer, "send", lambda transfer, batch: sent.append(1) or send(transfer, batch))
    loaded = threading.Semaphore(0)

    class Counted(ImageField):
        def collate(self, items):
            loaded.release()
            return super().collate(items)

    with pretend_cuda(index=1) as gpu:
        torch.cuda.set_device(1)
        fields = {"image": Counted(column="img", size=32)}
        batches = iter(Loader(memes / "train.jsonl", fields, 4, workers=2, prefetch=8, device="cuda"))
        assert next(batches)["pixel_values"].device == gpu.device
        assert all(loaded.acquire(timeout=60) for _ in range(9))
        wait_until(lambda: len(sent) >= 2)
        batches.close()
    assert len(sent) == 2
    assert gpu.contexts == {1}


def test_encoding_waits_no_more_often_for_more_pictures(memes, models):
    config = grid.on_gpu(classify_config(memes, model__encoders__image={"name": models.vit}))
    with pretend_cuda() as gpu, torch.no_grad():
        built = experiment(config)
        model, counts = built.model.to(gpu.device).eval(), []
        model(first_batch(built, 12))  # The first batch of a kind is also tried for shortcuts.
        for size in (2, 12):
            batch, gpu.waits = first_batch(built, size), []
            model(batch)
            counts.append(len(gpu.waits))
    assert counts == [1, 1]


def test_gradients_are_scaled_in_one_call(memes):
    with pretend_cuda() as gpu:
        built = experiment(grid.on_gpu(classify_config(memes)))
        engine = Engine(built.model.to(gpu.device), built.compute)
        built.task.step(engine.step([first_batch(built)]))
        before = engine.gradient_norm().item()
        gpu.calls.clear()
        engine.scale_gradients(0.25)
        assert gpu.calls.total() == 1
        assert engine.gradient_norm().item() == pytest.approx(before / 4)


@pytest.mark.parametrize(("device", "waits"), [("cuda", False), ("mps", True)])
def test_only_a_copy_to_cuda_does_not_wait(device, waits):
    class Copies(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return not kwargs["non_blocking"]

    tensor, device = torch.ones(2), torch.device(device)
    with Copies():
        assert to_device(tensor, device) is waits


@pytest.mark.parametrize("shape", [(7, 7), (4, 10), (2, 1), (6, 9)])
def test_pooling_to_a_grid_equals_torchs(shape):
    features = torch.randn(2, 3, *shape)
    torch.testing.assert_close(_pooled_to_grid(features, (3, 3), torch.mean), F.adaptive_avg_pool2d(features, 3))
