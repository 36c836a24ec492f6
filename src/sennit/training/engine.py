"""A model on its devices. The same calls work alone, under DDP and under FSDP2."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from sennit.batch import Batch
from sennit.models import Network
from sennit.ranks import ALONE, Ranks
from sennit.tasks import TrainStep
from sennit.training.devices import Compute


class _Sealed:
    """Carries a batch past DDP and FSDP, which would rebuild a dict without its samples and host copies."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch


def _unseal(model: Network, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(argument.batch if isinstance(argument, _Sealed) else argument for argument in args)


class Engine:
    def __init__(self, model: Network, compute: Compute, ranks: Ranks = ALONE) -> None:
        self.model, self.compute, self.ranks = model, compute, ranks
        self.loss_scale = 1.0
        self.is_sharded = False
        self._wrapped: Any = model

    def prepare(self, strategy: str, recompute: bool, compile_blocks: bool) -> None:
        """Make it ready to train. Parameters may be replaced, so the optimizer comes after this."""
        blocks = self.model.blocks()
        for block in blocks:
            if recompute:
                # torch's wrappers for this are private, and would rename the weights.
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
            if compile_blocks:
                block.compile(dynamic=True)
        if self.ranks.size > 1:
            self.model.register_forward_pre_hook(_unseal)
        if self.ranks.size > 1 and strategy == "fsdp":
            from sennit.training.sharding import shard

            shard(self.model, blocks, self.compute.device, self.ranks)
            self.is_sharded = True
            return
        self.model.to(self.compute.device)
        if self.ranks.size > 1:
            wrap = torch.nn.parallel.DistributedDataParallel
            is_renamed = "forward_sync_buffers" in signature(wrap).parameters  # From torch 2.13.
            options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
            # A weight may go unused on one rank, as a vision tower does where the batch has no image.
            self._wrapped = wrap(self.model, find_unused_parameters=True, gradient_as_bucket_view=True, **options)

    def __call__(self, batch: Batch) -> Any:
        with self.compute.autocast():
            if self.ranks.size == 1 or not (self.is_sharded or torch.is_grad_enabled()):
                return self.model(batch)
            return self._wrapped(_Sealed(batch))

    def without_adapters(self) -> AbstractContextManager[None]:
        return self.model.without_adapters()

    def step(self, batches: Sequence[Batch], weights: Sequence[float] | None = None) -> TrainStep:
        return TrainStep(batches, weights or [1.0] * len(batches), self, self._backward, self.ranks, self._accumulating)

    def _backward(self, loss: torch.Tensor) -> None:
        (loss * (self.ranks.size * self.loss_scale)).backward()  # Both wrappers average over the ranks.

    def _accumulating(self, more_follow: bool) -> AbstractContextManager[Any]:
        # FSDP reduces after every micro-batch: holding whole gradients between them would undo its saving.
        return self._wrapped.no_sync() if more_follow and self._wrapped is not self.model else nullcontext()

    def gradient_norm(self) -> torch.Tensor:
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        if self.is_sharded and not self.ranks.is_first:  # What is not sharded is on every rank, and counts once.
            gradients = [gradient for gradient in gradients if local(gradient) is not gradient]
        norm = torch.nn.utils.get_total_norm(list(map(local, gradients))).to(self.compute.device)
        if self.is_sharded:
            norm = norm.square()
            dist.all_reduce(norm)
            norm = norm.sqrt()
        return norm / self.loss_scale

    def scale_gradients(self, factor: float) -> None:
        for parameter in self.model.parameters() if factor != 1 else ():
            if parameter.grad is not None:
                local(parameter.grad).mul_(factor)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.model.training
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train(was_training)
            if self.is_sharded:
                self.model.reshard()  # type: ignore[operator]

    def weights(self, trained: bool) -> dict[str, torch.Tensor]:
        """What training changes, with the buffers, or what it leaves alone. A tied weight is listed once."""
        parameters = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad == trained}
        saved = self.model.state_dict().keys() if trained else ()
        return parameters | {name: buffer for name, buffer in self.model.named_buffers() if name in saved}

    def whole_weights(self, trained: bool) -> dict[str, torch.Tensor]:
        """On the first rank's host. All ranks must call it."""
        whole = {}
        for name, tensor in self.weights(trained).items():
            tensor = tensor.detach()
            tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            if self.ranks.is_first:
                whole[name] = tensor.cpu().contiguous()
        return whole

    def load_whole(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, weight in self.weights(trained=True).items():
            fill(weight, tensors[name])


@torch.no_grad()
def fill(target: Any, whole: torch.Tensor) -> None:
    """Copies a whole tensor into one that may be sharded."""
    whole = whole.to(target.device)
    if hasattr(target, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(whole)


def local(tensor: Any) -> torch.Tensor:
    """This rank's part of a sharded tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
