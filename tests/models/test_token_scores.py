"""The loss over the vocabulary in chunks equals that of whole logits, which it never makes."""

import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sennit
from sennit.models.heads import token_scores
from sennit.tasks.sft import Sft
from sennit.training.engine import Engine
from tests import tiny
from tests.helpers import (
    assert_same,
    experiment,
    first_batch,
    gradients,
    language_config,
    write_chats,
    write_documents,
)

CHUNK_TOKENS = 3


class MostLogits(TorchDispatchMode):
    """Records the most tokens for which any tensor had a value for each word of the vocabulary."""

    def __init__(self, vocab_size, width):
        super().__init__()
        self.vocab_size, self.width, self.tokens = vocab_size, width, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            shape = getattr(tensor, "shape", ())
            if len(shape) > 1 and shape[-1] == self.vocab_size and shape[0] != self.width:
                self.tokens = max(self.tokens, tensor.numel() // self.vocab_size)
        return result


def take_chunks(monkeypatch, vocab_size):
    monkeypatch.setattr(token_scores, "MOST_LOGITS_AT_ONCE", 0)
    monkeypatch.setattr(token_scores, "CHUNK", CHUNK_TOKENS * vocab_size)


def decoder(path, kind, **changes):
    tokenizer = tiny.byte_tokenizer()
    sizes = tiny.SMALL | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "initializer_range": 0.3}
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **sizes, **ids, **changes)).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


def assert_chunks_change_nothing(built, monkeypatch, tolerance=1e-5, is_taken=True):
    for name, weight in built.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    engine, batch = Engine(built.model, built.compute), first_batch(built)

    def outcome():
        with engine.evaluating():
            rows, _ = built.task.evaluation_step(engine, batch)
        return gradients(built, training=True), [row.hits for row in rows], [row.token_loss for row in rows]

    whole = outcome()
    table = next(module for module in built.model.modules() if isinstance(module, torch.nn.Embedding))
    take_chunks(monkeypatch, table.num_embeddings)
    with MostLogits(*table.weight.shape) as most:
        chunked = outcome()
    assert_same(chunked[0], whole[0], tolerance)
    assert (chunked[1], chunked[2]) == (whole[1], pytest.approx(whole[2], rel=100 * tolerance))
    assert (most.tokens <= table.embedding_dim // 4) == is_taken


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"data__layout": "padded"},
        {"model__lora": {"r": 2}},
        {"model__lora": {"r": 2, "targets": ["q_proj", "lm_head"]}},
        {"model__lora": {"r": 2}, "data__fields__chat__add_tokens": ["cat sat"]},
    ],
    ids=["tied", "padded", "frozen", "adapted", "added tokens"],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_any_head_of_a_decoder(models, monkeypatch, changes):
    built = experiment(language_config("sft", models.llama, write_chats("chats.jsonl"), **changes))
    assert_chunks_change_nothing(built, monkeypatch)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma2", {"final_logit_softcapping": 3.0, "head_dim": 8}),
        ("cohere", {"logit_scale": 0.3}),
        ("granite", {"logits_scaling": 7.0}),
    ],
)
def test_logits_that_are_capped_or_scaled(tmp_path, monkeypatch, kind, changes):
    built = experiment(language_config("sft", decoder(tmp_path / kind, kind, **changes), write_chats("chats.jsonl")))
    assert_chunks_change_nothing(built, monkeypatch)


def test_masked_tokens_and_encoder_decoders(models, monkeypatch):
    configs = [
        language_config("mlm", models.bert, write_documents("documents.jsonl")),
        language_config("sft", models.t5, write_chats("chats.jsonl")),
    ]
    for config in configs:
        with monkeypatch.context() as patch:
            assert_chunks_change_nothing(experiment(config), patch)


@pytest.mark.parametrize("lora", [None, {"r": 2}])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_with_a_loss_scale(models, monkeypatch, precision, lora):
    chats = write_chats("chats.jsonl")
    built = experiment(language_config("sft", models.qwen2, chats, trainer__precision=precision, model__lora=lora))
    engine, batch = Engine(built.model.train(), built.compute), first_batch(built)
    engine.loss_scale = 1024.0

    def gradient():
        built.model.zero_grad()
        built.task.step(engine.step([batch]))
        return torch.cat([weight.grad.flatten() for weight in built.model.parameters() if weight.grad is not None])

    whole = gradient()
    take_chunks(monkeypatch, models.bytes["vocab_size"])
    assert (gradient() - whole).norm() < {"bf16": 2e-2, "fp16": 3e-3}[precision] * whole.norm()


@pytest.mark.parametrize("after", ["a mask", "a trained bias", "a mean"])
def test_a_model_that_does_more_with_its_logits_makes_them_whole(models, monkeypatch, caplog, after):
    built = experiment(language_config("sft", models.qwen2, write_chats("chats.jsonl"), data__layout="padded"))
    model = built.model.backbone.model
    model.bias = torch.nn.Parameter(torch.zeros(model.config.vocab_size))
    change = {
        "a mask": lambda logits: logits.masked_fill(torch.arange(logits.shape[-1]) == 3, -50.0),
        "a trained bias": lambda logits: logits + model.bias,
        "a mean": lambda logits: logits - logits.mean(-1, keepdim=True).square(),
    }[after]
    model.register_forward_hook(lambda module, args, output: output.__setitem__("logits", change(output.logits)))
    with caplog.at_level("INFO", "sennit"):
        assert_chunks_change_nothing(built, monkeypatch, is_taken=False)
    assert caplog.text.count("[logits-whole]") == 1


def test_a_subclass_and_a_loaded_model_still_get_logits(models, monkeypatch):
    @sennit.register("confident_sft")
    class Confident(Sft):
        def losses(self, output, batch):
            return {"loss": super().losses(output, batch)["loss"] + output["logits"].logsumexp(1).sum()}

    take_chunks(monkeypatch, models.bytes["vocab_size"])
    chats = write_chats("chats.jsonl")
    plain, confident = (experiment(language_config(task, models.qwen2, chats)) for task in ("sft", "confident_sft"))
    batch = first_batch(plain)
    logits = plain.model(batch, as_logits=True)["logits"]
    assert gradients(confident)[0] == pytest.approx(gradients(plain)[0] + logits.logsumexp(1).mean().item())
    run = sennit.train(language_config("sft", models.qwen2, chats, trainer__steps=1, optimizer__lr=0))
    assert_same(sennit.load(run.path, device="cpu", precision="fp32").model(batch)["logits"], logits)
