"""LoRA on a base that is held in 4 bits, or in the precision that it computes in."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import PeftModel

import sennit
from sennit.models.pretrained.quantizing import dequantize, quantized_layers
from tests.helpers import (
    assert_same,
    curve,
    experiment,
    gradients,
    interrupted,
    language_config,
    merged,
    refused,
    weights,
    write_chats,
)
from tests.models.pretrained.outputs import IDS, logits_of


def in_4_bits(model, **changes):
    stated = {"model__quantize": "4bit", "model__lora": {"r": 4}, "optimizer__lr": 2e-2}
    return language_config("sft", model, write_chats("chats.jsonl"), **stated | changes)


def logits(run):
    return logits_of(sennit.load(run, device="cpu", precision="fp32").model)


def test_gradients_are_those_of_the_same_values_in_ordinary_layers(models):
    built = experiment(in_4_bits(models.qwen2))
    layers = quantized_layers(built.model)
    assert len(layers) == 14
    assert all(layer.weight.nbytes == layer.in_features * layer.out_features // 2 for layer in layers.values())
    for name, weight in built.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    quantized = gradients(built)
    dequantize(built.model)
    assert not quantized_layers(built.model)
    assert_same(quantized, gradients(built))


@pytest.mark.parametrize(("name", "precision"), [("qwen2", "bf16"), ("gpt2", "fp32")])
def test_a_run_resumes_and_its_exports_are_the_trained_model(models, name, precision):
    base = getattr(models, name)
    config = in_4_bits(base, trainer__precision=precision, trainer__eval_every=2, data__val=None)
    sennit.train(merged(config, output="whole"))
    interrupted(config, 2)
    sennit.train(config)
    assert curve("run") == curve("whole")
    assert curve("run")[-1] < curve("run")[0]
    assert_same(weights("run"), weights("whole"))

    trained = logits("run")
    sennit.export("run", "merged")
    assert_same(hf.AutoModelForCausalLM.from_pretrained("merged")(IDS).logits, trained, 1e-4)
    sennit.export("run", "adapter", merge=False)
    quantization = hf.BitsAndBytesConfig(**json.loads(Path("adapter/quantization_config.json").read_text()))
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    loaded = hf.AutoModelForCausalLM.from_pretrained(base, quantization_config=quantization, dtype=dtype)
    for layer in loaded.modules():  # This kernel of bitsandbytes fails on a layer that is narrower than its blocks.
        layer.support_avx512bf16_for_cpu = False
    gap = PeftModel.from_pretrained(loaded, "adapter")(IDS).logits - trained
    assert gap.norm() < 0.03 * trained.norm()


@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_init_from_goes_into_and_out_of_4_bits(models, name):
    config = in_4_bits(getattr(models, name), trainer__steps=2, data__val=None)
    sennit.train(config)
    for changes in ({}, {"model__quantize": None, "model__lora": None}):
        started = experiment(merged(config, output="next", model__init_from="run", **changes)).model.eval()
        assert_same(logits_of(started), logits("run"), 1e-4)


def test_an_adapter_that_rounding_would_undo_is_named(models):
    config = in_4_bits(models.qwen2, trainer__steps=1, data__val=None)
    sennit.train(config)
    report = sennit.check(merged(config, output="next", model__init_from="run", model__lora={"r": 2}))
    assert [finding.code for finding in report.of("warning")] == ["weights-unused"]


def test_a_checkpoint_in_nf4_is_taken_as_it_is(models):
    quantization = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    stored = hf.AutoModelForCausalLM.from_pretrained(models.qwen2, quantization_config=quantization).train()
    stored.save_pretrained("nf4")
    hf.AutoTokenizer.from_pretrained(models.qwen2).save_pretrained("nf4")
    config = in_4_bits(str(Path("nf4").resolve()), trainer__steps=1, data__val=None)
    assert_same(logits_of(experiment(config).model), stored(IDS).logits, 1e-4)
    assert "model.quantize=4bit" in refused("model-unfit", experiment, merged(config, model__quantize=None)).fix
    sennit.export(sennit.train(config).path, "adapter", merge=False)


def test_what_cannot_work_is_refused_or_named(models, monkeypatch):
    assert "lora" in refused("config-value", experiment, in_4_bits(models.qwen2, model__lora=None)).fix
    assert "ddp" in refused("config-value", experiment, in_4_bits(models.qwen2, trainer__strategy="fsdp")).fix
    assert [finding.code for finding in sennit.check(in_4_bits(models.mixture)).of("warning")].count(
        "experts-unquantized"
    ) == 1
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    assert "[quantize]" in refused("extra-missing", experiment, in_4_bits(models.qwen2)).fix


def test_an_fp32_checkpoint_is_held_in_the_compute_precision_under_lora(models):
    config = in_4_bits(models.qwen2, model__quantize=None, trainer__precision="bf16", trainer__steps=2)
    built = experiment(config)
    dtypes = {(weight.requires_grad, weight.dtype) for weight in built.model.parameters()}
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}
    assert not built.model.backbone.model.use_kernels
    assert (sennit.export(sennit.train(config).path, "adapter", merge=False) / "adapter_config.json").exists()


@pytest.mark.hub
def test_smollm2_learns_in_4_bits():
    changes = {"optimizer__lr": 1e-3, "trainer__batch_size": 4, "trainer__steps": 5, "data__val": None}
    config = in_4_bits("HuggingFaceTB/SmolLM2-135M-Instruct", **changes)
    write_chats("chats.jsonl", count=4)
    sennit.train(config)
    assert curve("run")[-1] < 0.9 * curve("run")[0]
    assert Path("run/model/frozen.safetensors").stat().st_size < 180e6  # In fp32 it takes 538 MB.
    predictor = sennit.load("run", device="cpu", precision="fp32")
    (answer,) = predictor.predict([{"prompt": "What is the capital of France?"}], max_new_tokens=12)
    assert "Paris" in answer["response"]
