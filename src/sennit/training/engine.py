"""A model on its devices. The same calls work alone, under DDP and under FSDP2."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist

from sennit.batch import Batch
from sennit.models import Network
from sennit.ranks import ALONE, Ranks
from sennit.tasks import TrainStep
from sennit.training.devices import Compute
from sennit.training.timeline import Timeline
from sennit.training.unused_weights import WeightUse


class _Sealed:
    """Carries a batch past DDP and FSDP, which would rebuild a dict without its samples and host copies."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch


def _unseal(model: Network, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(argument.batch if isinstance(argument, _Sealed) else argument for argument in args)


class Engine:
    """Runs a model forward and backward, and reads and writes its weights, however they are spread."""

    def __init__(
        self, model: Network, compute: Compute, ranks: Ranks = ALONE, timeline: Timeline | None = None
    ) -> None:
        self.model, self.compute, self.ranks = model, compute, ranks
        self.timeline = timeline or Timeline(torch.device("cpu"))
        self.loss_scale = 1.0
        self.is_sharded = False
        self._wrapped: Any = model
        self._parameters: list[torch.nn.Parameter] | None = None
        self._weight_use: WeightUse | None = None

    def prepare(self, strategy: str, recompute: bool, compile_blocks: bool) -> None:
        """Makes the model ready to train. Parameters may be replaced, so the optimizer comes after this."""
        blocks = self.model.blocks()
        if recompute:
            self.checkpoint_activations()
        for block in blocks if compile_blocks else ():
            block.compile(dynamic=True)
        if self.ranks.size > 1:
            self.model.register_forward_pre_hook(_unseal)
        if self.ranks.size > 1 and strategy == "fsdp":
            from sennit.training.sharding import shard

            self._weight_use = shard(self.model, blocks, self.compute, self.ranks)
            self.is_sharded = True
            return
        self.model.to(self.compute.device)
        if self.ranks.size > 1:
            self._replicate()

    def checkpoint_activations(self) -> None:
        """Makes each block compute again in the backward pass. A second call changes nothing."""
        # torch's wrapper modules would rename the weights. This one works by hooks, and is made to go with FSDP2.
        from torch.distributed._composable import checkpoint

        kernels = self.compute.attention_kernels  # The second pass must choose the kernels that the first one did.
        for block in self.model.blocks():
            if checkpoint.state(block) is None:
                checkpoint(block, context_fn=lambda: (nullcontext(), kernels(training=True)))

    def _replicate(self) -> None:
        wrap = torch.nn.parallel.DistributedDataParallel
        is_renamed = "forward_sync_buffers" in signature(wrap).parameters  # From torch 2.13.
        options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        self._wrapped = wrap(self.model, gradient_as_bucket_view=True, **options)
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self._weight_use = WeightUse(trained, self.ranks)
        for name, weight in trained.items():
            self._weight_use.watch(name, weight)

    def __call__(self, batch: Batch) -> Any:
        with self.compute.autocast(), self.compute.attention_kernels(self.model.training):
            if self.ranks.size == 1 or not (self.is_sharded or torch.is_grad_enabled()):
                return self.model(batch)
            return self._wrapped(_Sealed(batch))

    def without_adapters(self) -> AbstractContextManager[None]:
        return self.model.without_adapters()

    def step(self, batches: Sequence[Batch], weights: Sequence[float] | None = None) -> TrainStep:
        return TrainStep(batches, weights or [1.0] * len(batches), self, self._backward, self.ranks, self._accumulating)

    def _backward(self, loss: torch.Tensor) -> None:
        if self._weight_use and not self.is_sharded:
            loss = self._weight_use.reaching_all(loss)
        with self.timeline.during("backward"):
            (loss * (self.ranks.size * self.loss_scale)).backward()  # Both wrappers average over the ranks.

    def _accumulating(self, more_follow: bool) -> AbstractContextManager[Any]:
        # FSDP reduces after every micro-batch: holding whole gradients between them would undo its saving.
        return self._wrapped.no_sync() if more_follow and self._wrapped is not self.model else nullcontext()

    def drop_unused_gradients(self) -> None:
        """Leaves a weight that no rank has used in this step without a gradient. All ranks must call it."""
        if self._weight_use:
            self._weight_use.drop_unused()

    def _gradients(self) -> list[torch.Tensor]:
        """A walk over the modules of a frozen encoder takes as long as a head's backward pass, so it is made once."""
        if self.is_sharded or self._parameters is None:  # FSDP swaps the parameters in and out.
            self._parameters = list(self.model.parameters())
        return [weight.grad for weight in self._parameters if weight.grad is not None]

    def gradient_norm(self) -> torch.Tensor:
        gradients = self._gradients()
        if self.is_sharded and not self.ranks.is_first:  # What is not sharded is on every rank, and counts once.
            gradients = [gradient for gradient in gradients if local(gradient) is not gradient]
        norm = torch.nn.utils.get_total_norm(list(map(local, gradients))).to(self.compute.device)
        if self.is_sharded:
            norm = norm.square()
            dist.all_reduce(norm)
            norm = norm.sqrt()
        return norm / self.loss_scale

    def scale_gradients(self, factor: float) -> None:
        if factor != 1 and (gradients := list(map(local, self._gradients()))):
            torch._foreach_mul_(gradients, factor)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.model.training
        self.model.eval()
        try:
            with torch.no_grad(), self.compute.attention_kernels(training=False):
                yield
        finally:
            self.model.train(was_training)
            if self.is_sharded:
                self.model.reshard()  # type: ignore[operator]

    @contextmanager
    def generating(self) -> Iterator[None]:
        """Within this, `model.generate` can be called. Under FSDP, all ranks must make the same calls."""
        with self.evaluating(), self.compute.autocast():
            if self.is_sharded:  # Generation does not go through the root's forward, which gathers its weights.
                self.model.unshard()  # type: ignore[operator]
            yield

    def weights(self, trained: bool) -> dict[str, torch.Tensor]:
        """Returns what training changes, with the buffers, or what it leaves alone. A tied weight is listed once."""
        parameters = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad == trained}
        saved = self.model.state_dict().keys() if trained else ()
        return parameters | {name: buffer for name, buffer in self.model.named_buffers() if name in saved}

    def whole_weights(self, trained: bool) -> dict[str, torch.Tensor]:
        """Gathers those weights on the first rank's host. All ranks must call it."""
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

    @contextmanager
    def replaced_weights(self, tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Within this, the trained weights have these values. Their own wait on the host."""
        if self.is_sharded:
            self.model.reshard()  # type: ignore[operator]
        shards = [local(weight.detach()) for weight in self.weights(trained=True).values()]
        held = [shard.to("cpu", copy=True) for shard in shards]
        try:
            self.load_whole(tensors)
            yield
        finally:
            for shard, values in zip(shards, held, strict=True):
                shard.copy_(values)


@torch.no_grad()
def fill(target: Any, whole: torch.Tensor) -> None:
    """Copies a whole tensor into one that may be sharded."""
    whole = whole.to(target.device)
    if hasattr(target, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    target.copy_(whole)


def local(tensor: Any) -> torch.Tensor:
    """Returns this rank's part of a sharded tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
