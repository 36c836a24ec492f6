"""Packed attention equals plain attention, whichever kernel a device gives it."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

import sennit
from sennit.models.dropout import attention_with_dropout
from sennit.models.unpadded.attention import attend
from sennit.models.unpadded.packing import Packing
from sennit.training.devices import Compute
from tests.devices import grid
from tests.devices.pretend_cuda import A100, H100, T4, pretend_cuda
from tests.devices.pretend_gpu import Gpu
from tests.helpers import language_config, write_chats, write_documents

LENGTHS = [140, 3, 137, 1, 18]
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 0.015, torch.float16: 0.003}
"""As shares of a tensor's norm: a few times the rounding of each type."""


def largest_error(device, dtype, causal=False, rate=0.0, value_width=8):
    """Compares the output and the three gradients with fp32 attention on each sample alone."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, heads, sum(LENGTHS), width) for heads, width in ((4, 8), (2, 8), (2, value_width))]
    exact = [torch.randn(shape, generator=generator).to(dtype).float().requires_grad_() for shape in shapes]
    samples = zip(*(heads.split(LENGTHS, 2) for heads in exact), strict=True)
    outputs = [F.scaled_dot_product_attention(*sample, is_causal=causal, enable_gqa=True) for sample in samples]
    plain = torch.cat(outputs, 2).transpose(1, 2)
    inputs = [heads.detach().to(device, dtype).requires_grad_() for heads in exact]
    packing = Packing(torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None], torch.device(device))
    packed = attend(*inputs, packing, causal=causal, rate=rate)
    plain.square().sum().backward()
    packed.float().square().sum().backward()
    pairs = [(packed, plain), *((found.grad, wanted.grad) for found, wanted in zip(inputs, exact, strict=True))]
    errors = [(found.detach().cpu().float() - wanted.detach()).norm() / wanted.norm() for found, wanted in pairs]
    return torch.stack(errors).max().item()


@pytest.mark.parametrize("value_width", [8, 12])
@pytest.mark.parametrize("rate", [0, 1e-9])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", ["cpu", "a100", "t4", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_packed_attention_equals_plain_attention(kind, causal, rate, value_width):
    dtype = {"cpu": torch.float32, "a100": torch.bfloat16}.get(kind, torch.float16)
    with pretend_cuda(A100 if kind == "a100" else T4) if kind in ("a100", "t4") else nullcontext() as gpu:
        error = largest_error("cpu" if kind == "cpu" else "cuda:0", dtype, causal, rate, value_width)
    assert error < TOLERANCES[dtype]
    if gpu:
        assert set(gpu.kernels) == {"flash" if kind == "a100" else "sdpa"}


@pytest.mark.gpu
@pytest.mark.parametrize("rate", [0, 1e-9])
def test_a_real_gpu_takes_flash_attention(monkeypatch, rate):
    if torch.cuda.get_device_capability() < A100:
        pytest.skip("needs an Ampere GPU or a later one")
    monkeypatch.setattr(Packing, "groups", lambda *_: pytest.fail("it fell back to padded groups"))
    assert largest_error("cuda:0", torch.bfloat16, rate=rate) < TOLERANCES[torch.bfloat16]


def test_the_operator_beneath_flash_attention_has_the_arguments_that_it_is_given():
    schema = torch.ops.aten._flash_attention_forward.default._schema
    names = "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask scale"
    assert [argument.name for argument in schema.arguments][:11] == names.split()
    assert schema.returns[0].name == "output"


def _wrong_gradient(kernel, query, *arguments):
    return kernel(query * 2 - query.detach(), *arguments)


def _wrong_beyond_one_block(kernel, *arguments):
    output, *rest = kernel(*arguments)
    return output * (1 if arguments[5] <= 128 else 0.8), *rest


def _ignoring_dropout(kernel, *arguments):
    return kernel(*arguments[:7], 0.0, *arguments[8:])


def _other_dropout_in_backward(kernel, *arguments):
    (first, *rest), (second, *_) = kernel(*arguments), kernel(*arguments)
    return first.detach() + (second - second.detach()), *rest


@pytest.mark.parametrize(
    "fault", [_wrong_gradient, _wrong_beyond_one_block, _ignoring_dropout, _other_dropout_in_backward]
)
def test_a_faulty_flash_kernel_is_not_taken(monkeypatch, fault):
    sound = Gpu.flash_attention

    def faulty(gpu, *arguments, scale):
        return fault(lambda *given: sound(gpu, *given, scale=scale), *arguments)

    monkeypatch.setattr(Gpu, "flash_attention", faulty)
    with pretend_cuda() as gpu:
        assert largest_error("cuda:0", torch.bfloat16, rate=1e-9) < TOLERANCES[torch.bfloat16]
    assert gpu.kernels["sdpa"]


def test_bert_trains_with_flash_attention_and_its_trial_changes_no_draw(models):
    config = language_config("mlm", models.bert, write_documents("d.jsonl", 4), trainer__steps=1, data__val=None)
    config = grid.on_gpu(config, model__dropout=0.1, trainer__activation_checkpointing=True)
    with pretend_cuda() as gpu:
        first = sennit.train(config)
        gpu.kernels.clear()
        second = sennit.train(config, "output=after-the-trial")
    assert gpu.kernels["flash"] >= 4  # Two layers, each computed twice.
    assert first.history[0]["grad_norm"] == second.history[0]["grad_norm"]


def test_a_padded_model_keeps_away_from_cudnn(models):
    config = language_config("sft", models.llama, write_chats("c.jsonl", 4), trainer__steps=1, data__layout="padded")
    with pretend_cuda(H100) as gpu:
        run = sennit.train(grid.on_gpu(config, trainer__activation_checkpointing=True))
        sennit.load(run).predict("c.jsonl", max_new_tokens=2)
    assert set(gpu.kernels) == {"sdpa"}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("mask", [None, "bool", "float"])
def test_attention_with_dropout_equals_torchs(mask):
    query, key, value = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    masks = {None: None, "bool": torch.tensor([[True, True, False, True, False]]), "float": torch.randn(5, 5)}
    arguments = (query, key, value, masks[mask], 0.0, mask is None)
    expected = F.scaled_dot_product_attention(*arguments, enable_gqa=True)
    torch.testing.assert_close(attention_with_dropout(*arguments, enable_gqa=True), expected)


def test_on_mps_any_models_attention_dropout_avoids_torchs_kernel():
    heads = torch.randn(3, 1, 2, 5, 8)
    torch.manual_seed(0)
    expected = attention_with_dropout(*heads, dropout_p=0.5)
    torch.manual_seed(0)
    with Compute(torch.device("mps"), "fp32").attention_kernels(training=True):
        assert torch.equal(F.scaled_dot_product_attention(*heads, dropout_p=0.5), expected)
    assert not torch.allclose(expected, F.scaled_dot_product_attention(*heads), atol=0.01)
