"""FSDP2. Only the first rank has loaded a large model; the others receive their shards, a tensor at a time."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

from sennit.models import Network
from sennit.ranks import Ranks


def shard(model: Network, blocks: list[nn.Module], device: torch.device, ranks: Ranks) -> None:
    bodies = model.backbone.packed_bodies()
    verdicts, model.pretrained_names = ranks.gather(([body.packed for body in bodies], model.pretrained_names))[0]
    for body, packed in zip(bodies, verdicts, strict=True):
        body.set_packed(packed)
    # Frozen encoders run in the loader, outside any collective, and FSDP cannot split a single number.
    whole = {weight for encoder in model.cacheable().values() for weight in encoder.parameters()}
    scalars = [
        (module, name)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
        if not weight.ndim
    ]
    for module, name in scalars:
        whole.add(parameter := getattr(module, name))
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: _mean_over_ranks(gradient, ranks))
    for parameter in whole:
        parameter.data = parameter.data.to(device)
    loaded = {name: weight.data for name, weight in model.named_parameters() if weight not in whole}
    _broadcast_buffers(model, device)
    _hollow_out(model, whole)
    mesh = init_device_mesh(device.type, (ranks.size,))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, ignored_params=whole)
    if hasattr(model, "set_reduce_scatter_unused_params") and model.is_multimodal:
        model.set_reduce_scatter_unused_params(True, recurse=False)  # type: ignore[operator]
    filled = {}
    for name, parameter in model.named_parameters():
        if name in loaded:
            source = loaded.pop(name)
            tensor = source.to(device) if ranks.is_first else torch.empty_like(source, device=device)
            shards = distribute_tensor(tensor, mesh, parameter.placements)  # type: ignore[attr-defined]
            filled[id(parameter)] = nn.Parameter(shards, parameter.requires_grad)
    everywhere = dict(model.named_parameters(remove_duplicate=False))
    model.load_state_dict(
        {k: filled[id(v)] for k, v in everywhere.items() if id(v) in filled}, strict=False, assign=True
    )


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
    """Replace weights by shapes without storage, so that sharding moves nothing whole onto a device."""
    hollow: dict[int, tuple[nn.Parameter, nn.Parameter]] = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            if old not in kept:
                _, new = hollow.setdefault(id(old), (old, nn.Parameter(old.detach().to("meta"), old.requires_grad)))
                setattr(module, name, new)
