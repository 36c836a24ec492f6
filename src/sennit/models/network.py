"""A backbone with a task's heads on it: the module that trains."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from sennit.batch import Batch
from sennit.errors import ConfigError, SennitError
from sennit.models.base import Backbone
from sennit.models.dropout import replace_dropouts
from sennit.models.encoders import Encoder
from sennit.models.heads import UnfitBackbone
from sennit.models.heads.token_logits import whole_logits
from sennit.models.states import States, StateSizes


class Network(nn.Module):
    """Turns a batch into each head's output, by the head's name. It can be traced by `torch.export`."""

    def __init__(self, backbone: Backbone, sizes_by_head: Mapping[str, StateSizes] | None = None) -> None:
        """`sizes_by_head` is for the heads that will see only some of the backbone's states."""
        super().__init__()
        self.backbone, self.heads = backbone, nn.ModuleDict()
        self.settings, self.inputs, self.blueprint = backbone.settings, backbone.inputs, backbone.blueprint
        self.lowers_pretrained_lr = backbone.lowers_pretrained_lr
        self.pretrained_names: frozenset[str] = frozenset()
        """The parameters that came from a checkpoint."""
        self.ensemble: Callable[[dict[str, Any], Backbone, States, Batch], dict[str, Any]] | None = None
        """Blends the heads' outputs with those of other models, once training is over."""
        self.head_names = {name: name for name in self.blueprint.heads}
        """For each output, the name of its head in the backbone. They differ where sets share one."""
        self._still_modules: tuple[nn.Module, ...] = ()
        for name, spec in self.blueprint.heads.items():
            if name in backbone.attached_heads:
                continue
            sizes = (sizes_by_head or {}).get(name, backbone.state_sizes)
            try:
                self.heads[head_key(name)] = spec.build(name, sizes, self.inputs)
            except UnfitBackbone as unfit:
                message = f"the model {self.settings.type} {unfit.lack}, which this task needs."
                raise ConfigError("model-unfit", message, f"set model.type to {unfit.fitting_type}.") from None

    def forward(self, tensors: Mapping[str, torch.Tensor], as_logits: bool = False) -> Any:
        """Returns each head's output by name.

        With `as_logits`, a head over the vocabulary gives logits even where its task asked for scores.
        """
        batch = tensors if isinstance(tensors, Batch) else Batch(tensors)
        specs = {head: self.backbone.blueprint.heads[head] for head in self.head_names.values()}
        # A traced model has outputs of fixed shapes, so it gives them at every position.
        wanted = {} if torch.compiler.is_exporting() else {name: spec.positions(batch) for name, spec in specs.items()}
        batch.positions = {name: positions for name, positions in wanted.items() if positions is not None}
        batch.heads = tuple(specs.values())
        states = self.backbone.states(batch)
        if not isinstance(states, States):
            message = f"{type(self.backbone).__name__}.forward returned {type(states).__name__}."
            raise SennitError("model-contract", message, 'return sennit.States(vectors={"joint": ...}).')
        outputs = {name: output for name, output in states.outputs.items() if name not in self.backbone.blueprint.heads}
        for name, head in self.head_names.items():
            output = states.outputs[head] if head in states.outputs else self.heads[head_key(head)](states, batch)
            is_training = self.training and torch.is_grad_enabled()
            outputs[name] = whole_logits(output) if as_logits else specs[head].finish(output, batch, is_training)
        return self.ensemble(outputs, self.backbone, states, batch) if self.ensemble else outputs

    def generate(self, batch: Batch, **options: Any) -> torch.Tensor:
        """Continues each row of a batch that is padded on the left, and returns the new tokens."""
        return self.backbone.generate(batch, **options)

    @contextmanager
    def without_adapters(self) -> Iterator[None]:
        """Within this, LoRA adapters are off, so the pretrained weights answer as their checkpoint would."""
        trained = [(parameter, parameter.requires_grad) for parameter in self.parameters()]

        def restore() -> None:
            """peft resets what trains as it switches, and FSDP keeps what it sees in its first pass."""
            for parameter, requires_grad in trained:
                parameter.requires_grad_(requires_grad)

        with ExitStack() as stack:
            stack.callback(restore)
            for adapted in self.backbone.peft_models():
                stack.enter_context(adapted.disable_adapter())
            restore()
            yield

    def finish_building(self) -> None:
        """Sets dropout, notes what is pretrained, and tries packing. Call it once the weights are in place."""
        pretrained = self.blueprint.pretrained
        replace_dropouts(self, self.settings.dropout)
        self.pretrained_names = frozenset(name for name, weight in self.named_parameters() if pretrained.holds(weight))
        if not self.settings.train_batch_norm:

            def is_trained(norm: _BatchNorm) -> bool:
                return pretrained.holds(norm.weight) or bool(self.settings.init_from)

            norms = (module for module in self.modules() if isinstance(module, _BatchNorm))
            self._still_modules = tuple(norm for norm in norms if norm.affine and is_trained(norm))
        pretrained.forget()
        for packed_body in self.backbone.packed_bodies() if self.blueprint.packed else ():
            if not next(packed_body.body.parameters()).is_meta:
                packed_body.pack_if_safe()

    def keep_in_evaluation_mode(self, module: nn.Module) -> None:
        self._still_modules += (module.eval(),)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._still_modules if mode else ():
            module.eval()
        return self

    @property
    def new_weights(self) -> list[str]:
        """Names the parameters that LoRA froze though no checkpoint holds them. `unfreeze` must be called for them."""
        return [f"backbone.{name}" for name in self.backbone.new_weights]

    def unfreeze(self, names: Collection[str]) -> None:
        for name, parameter in self.named_parameters():
            if name in names and not parameter.requires_grad:
                parameter.data = parameter.data.float()
                parameter.requires_grad_(True)

    def cacheable(self) -> dict[str, Encoder]:
        """Finds, by field, the frozen encoders whose output can stand in for the field."""
        encoders = [module for module in self.modules() if isinstance(module, Encoder)]
        found = {}
        for name, field_input in self.inputs.items():
            readers = [encoder for encoder in encoders if encoder.input is field_input]
            if len(readers) == 1 and readers[0].is_cacheable:
                found[name] = readers[0]
        return found

    def blocks(self) -> list[nn.Module]:
        """Lists the repeated layers that every forward pass runs. They are sharded and checkpointed one by one."""
        return self.backbone.blocks()

    @property
    def runs_packed(self) -> bool:
        return self.backbone.runs_packed

    @property
    def is_multimodal(self) -> bool:
        """Says whether it has a vision tower that runs only for batches with images."""
        return self.backbone.is_multimodal


def head_key(name: str) -> str:
    """Gives a head's name among the weights. Heads are often named for a field, which may be "type" or hold a dot."""
    return f"{name.replace('.', '_')}_head"
