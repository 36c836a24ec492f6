"""FSDP2. Only the first rank has loaded a large model; the others receive their shards, a tensor at a time."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.nn.modules.batchnorm import _BatchNorm

from sennit.errors import SennitError
from sennit.models import Network
from sennit.ranks import Ranks
from sennit.training.devices import Compute
from sennit.training.unused_weights import WeightUse
from sennit.tying import untie


def shard(model: Network, blocks: list[nn.Module], compute: Compute, ranks: Ranks) -> WeightUse | None:
    """Shards the model in place. If a batch can leave weights unused, returns the record of their use."""
    device = compute.device
    _share_what_the_first_rank_found(model, blocks, ranks)
    whole = _keep_whole(model, device, ranks)
    loaded = {name: weight.data for name, weight in model.named_parameters() if weight not in whole}
    _broadcast_buffers(model, device)
    _hollow_out(model, whole)
    mesh = init_device_mesh(device.type, (ranks.size,))
    for block in blocks:
        fully_shard(block, mesh=mesh, ignored_params=whole, mp_policy=_gathering_policy(block, compute))
    # The embeddings and heads are gathered once a pass and stay fp32, so the states between blocks do, as under DDP.
    fully_shard(model, mesh=mesh, ignored_params=whole)
    _fill_shards(model, loaded, mesh, device, ranks)
    return _allow_unused_weights(model, blocks, whole, ranks) if model.is_multimodal else None


def _share_what_the_first_rank_found(model: Network, blocks: list[nn.Module], ranks: Ranks) -> None:
    model.pretrained_names = ranks.gather(model.pretrained_names)[0]
    _untie_as_the_first_rank(model, ranks)
    for packed_body in model.backbone.packed_bodies():
        if set(packed_body.body.modules()) & set(blocks):
            packed_body.shard_among(ranks)


def _untie_as_the_first_rank(model: Network, ranks: Ranks) -> None:
    """Only the rank that has read the checkpoint knows whether its head differs from its embedding table."""
    names = [name for name, _ in model.named_parameters()]
    shared = {name for name, _ in model.named_parameters(remove_duplicate=False)} - set(names)
    first_names = ranks.gather(names)[0]
    for name in shared.intersection(first_names):
        owner, _, key = name.rpartition(".")
        untie(model.get_submodule(owner), key)
    if not all(ranks.gather([name for name, _ in model.named_parameters()] == first_names)):
        message = "the checkpoint's weights give the model another shape than its config does, so it cannot be sharded."
        raise SennitError("model-unfit", message, "set trainer.strategy=ddp.")


def _keep_whole(model: Network, device: torch.device, ranks: Ranks) -> set[nn.Parameter]:
    """Frozen encoders run in the loader, outside any collective, and FSDP cannot split a single number."""
    whole = {weight for encoder in model.cacheable().values() for weight in encoder.parameters()}
    for scalar in (weight for weight in model.parameters() if not weight.ndim):
        whole.add(scalar)
        if scalar.requires_grad:
            scalar.register_hook(lambda gradient: _mean_over_ranks(gradient, ranks))
    for weight in whole:
        weight.data = weight.data.to(device)
    return whole


def _gathering_policy(block: nn.Module, compute: Compute) -> MixedPrecisionPolicy:
    """A block is gathered in half precision, which autocast would make of it anyway. Gradients are summed in fp32.

    That needs CUDA's autocast, which casts a norm's weights back. It leaves out BatchNorm, with its fp32 statistics.
    """
    is_plain = all(weight.is_floating_point() for weight in block.parameters())
    has_statistics = any(isinstance(module, _BatchNorm) for module in block.modules())
    if compute.device.type != "cuda" or compute.precision == "fp32" or has_statistics or not is_plain:
        return MixedPrecisionPolicy()
    return MixedPrecisionPolicy(compute.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)


def _fill_shards(
    model: Network, loaded: dict[str, torch.Tensor], mesh: DeviceMesh, device: torch.device, ranks: Ranks
) -> None:
    filled = {}
    for name, parameter in model.named_parameters():
        if name in loaded:
            source = loaded.pop(name)
            tensor = source.to(device) if ranks.is_first else torch.empty_like(source, device=device)
            shards = distribute_tensor(tensor, mesh, parameter.placements)  # type: ignore[attr-defined]
            filled[id(parameter)] = nn.Parameter(shards, parameter.requires_grad)
    everywhere = model.named_parameters(remove_duplicate=False)
    state = {name: filled[id(parameter)] for name, parameter in everywhere if id(parameter) in filled}
    model.load_state_dict(state, strict=False, assign=True)


def _allow_unused_weights(model: Network, blocks: list[nn.Module], whole: set[nn.Parameter], ranks: Ranks) -> WeightUse:
    """FSDP exchanges only the gradients that exist, so a rank without an image would send less than the others."""
    elsewhere = whole | {weight for block in blocks for weight in block.parameters()}
    outer = {name: w for name, w in model.named_parameters() if w.requires_grad and w not in elsewhere}
    use = WeightUse(outer, ranks)
    sends_zeros = hasattr(model, "set_reduce_scatter_unused_params")
    if sends_zeros:
        model.set_reduce_scatter_unused_params(True, recurse=False)  # type: ignore[operator]

    def watch_gathered(model: nn.Module, args: object) -> None:
        for name in outer if torch.is_grad_enabled() else ():
            gathered = model.get_parameter(name)
            use.watch(name, gathered)
            if not sends_zeros and gathered.grad is None:  # An older torch, where this costs their memory early.
                gathered.grad = torch.zeros_like(gathered)

    model.register_forward_pre_hook(watch_gathered)  # It runs after FSDP's own hook, which gathers.
    return use


def _mean_over_ranks(gradient: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    mean = gradient / ranks.size
    dist.all_reduce(mean)
    return mean


def _broadcast_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            real = torch.empty_like(buffer, device=device) if buffer.is_meta else buffer.to(device)
            setattr(module, name, real := real.contiguous())
            dist.broadcast(real, 0)


def _hollow_out(model: nn.Module, kept: set[nn.Parameter]) -> None:
    """Replaces weights by shapes without storage, so that sharding moves nothing whole onto a device."""
    hollow: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            if old not in kept:
                _, new = hollow.setdefault(id(old), (old, nn.Parameter(old.detach().to("meta"), old.requires_grad)))
                setattr(module, name, new)
