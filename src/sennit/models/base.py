"""What every model is."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field
from torch import nn

from sennit.batch import Batch, Head, Input
from sennit.config.settings import ComponentSettings, LocalPath
from sennit.errors import ConfigError, listing
from sennit.models.dropout import replace_dropouts
from sennit.models.encoders import Encoder, EncoderSettings, build_encoder
from sennit.models.ignored import Ignored
from sennit.models.pretrained.loading import Pretrained
from sennit.models.pretrained.preprocessing import expected_by
from sennit.models.unpadded.body import PackedBody


@dataclass(frozen=True)
class Blueprint:
    """All that a model is built from, beside its own settings."""

    inputs: Mapping[str, Input]
    """By field name."""
    head: Head
    pretrained: Pretrained = field(default_factory=Pretrained)
    packed: bool = True
    """Whether to run without padding, where that is safe."""
    frozen_dtype: torch.dtype = torch.float32
    """What large frozen weights may be held in."""
    hollow: bool = False
    """Whether a large model may be built without storage, because its weights will come from another rank."""


class ModelSettings(ComponentSettings):
    encoders: dict[str, EncoderSettings | None] = {}
    """By field; a bare string is the name. If any is listed, the fields that are not go unused."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """A number overrides every dropout in the model."""
    init_from: LocalPath | None = None
    """An earlier run, whose matching weights start this one."""
    train_batch_norm: bool = False
    """Update pretrained BatchNorm statistics, which makes the result depend on the micro-batch size."""


class Model(nn.Module):
    """A subclass builds its layers in `__init__`, and gives `forward(batch)`: logits, for most tasks."""

    kind: ClassVar[str] = "model"
    Settings: ClassVar[Any] = ModelSettings
    heads: ClassVar[tuple[str, ...] | None] = None
    """The kinds of Head that it can give. None leaves that unchecked."""
    lowers_pretrained_lr = True
    """False for a model that is pretrained as a whole, where the stated rate is meant for those weights."""

    def __init__(self, settings: Any, blueprint: Blueprint) -> None:
        super().__init__()
        self.settings, self.inputs, self.head = settings, blueprint.inputs, blueprint.head
        self.blueprint = blueprint

    def forward(self, batch: Batch) -> Any:
        raise NotImplementedError

    def build_encoders(self, grid: int | None = None, fields: list[str] | None = None) -> Any:
        """An Encoder for each input, by field: `encoder(batch)` is [batch, encoder.width], or with `grid` Tokens."""
        plan, encoders = self.blueprint, nn.ModuleDict()
        for name in self.inputs if fields is None else fields:
            if "." in name or hasattr(encoders, name):
                raise ConfigError("config-value", f'"{name}" cannot be the key of a field.', "rename it.")
            settings = self.encoder_settings(self.settings, name)
            encoders[name] = build_encoder(name, settings, self.inputs[name], plan.pretrained, grid)
        return encoders

    @classmethod
    def encoder_settings(cls, settings: Any, name: str) -> EncoderSettings:
        return settings.encoders.get(name) or EncoderSettings()

    @classmethod
    def fields_used(cls, settings: Any, fields: list[str]) -> list[str]:
        """Which of the input fields the model reads. The others are not loaded."""
        return [name for name in fields if name in settings.encoders] if settings.encoders else fields

    @classmethod
    def field_defaults(cls, settings: Any, name: str, modality: str) -> dict[str, Any]:
        """Settings for a field that the config leaves open, such as its tokenizer."""
        source = cls.encoder_settings(settings, name).name
        return expected_by(source, modality) if source else {}

    def only(self, *modalities: str) -> str:
        """The one input field of these modalities."""
        found = [name for name, given in self.inputs.items() if given.modality in modalities]
        if len(found) != 1:
            message = (
                f"{self.settings.type} takes one field of {' or '.join(modalities)}, and has "
                f"{listing(found) or 'none'}."
            )
            raise ConfigError("model-fields", message, "list the fields to use under model.encoders.")
        return found[0]

    def cacheable(self) -> dict[str, Encoder]:
        """By field, the frozen encoders whose output can stand in for the field."""
        encoders = [module for module in self.modules() if isinstance(module, Encoder)]
        by_field = {name: [each for each in encoders if each.given is given] for name, given in self.inputs.items()}
        return {name: each[0] for name, each in by_field.items() if len(each) == 1 and each[0].is_cacheable}

    def blocks(self) -> list[nn.Module]:
        """The repeated layers that every forward pass runs: the units of sharding and of activation checkpointing."""
        return list(repeated_layers(self))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._still_norms if mode else ():
            module.eval()
        return self

    _still_norms: tuple[nn.Module, ...] = ()
    pretrained_names: frozenset[str] = frozenset()
    """The parameters that came from a checkpoint."""
    new_weights: tuple[str, ...] = ()
    """The parameters that LoRA froze though no checkpoint holds them. `unfreeze` must be called for them."""

    def unfreeze(self, names: Collection[str]) -> None:
        for name, parameter in self.named_parameters():
            if name in names and not parameter.requires_grad:
                parameter.data = parameter.data.float()
                parameter.requires_grad_(True)

    def ignored_settings(self) -> Iterator[Ignored]:
        """The settings that are not at their defaults, and have no effect on this model. Called after `settle`."""
        for module in self.modules():
            if isinstance(module, Encoder):
                yield from module.ignored_settings()
        if self.settings.train_batch_norm and not self._has_unfrozen_batch_norm():
            yield Ignored(("train_batch_norm",), "has no effect: no part that trains has a BatchNorm", "remove it.")

    def _has_unfrozen_batch_norm(self) -> bool:
        norms = {module for module in self.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)}
        frozen = [module for module in self.modules() if isinstance(module, Encoder) and module.settings.frozen]
        return bool(norms - {module for encoder in frozen for module in encoder.modules()})

    def padded_parts(self) -> list[str]:
        """Why each text model in it runs padded, after packing was tried."""
        reasons = [trunk.why_padded for trunk in self.trunks() if trunk.why_padded]
        for module in self.modules():
            if isinstance(module, Encoder) and module.given.modality == "text" and not module.trunk:
                reasons.append(f"{module.settings.name} runs padded, since it is a tower of a CLIP or SigLIP")
        return reasons

    def settle(self) -> None:
        """Called once it is built and has its weights."""
        pretrained = self.blueprint.pretrained
        replace_dropouts(self, self.settings.dropout)
        self.pretrained_names = frozenset(name for name, each in self.named_parameters() if pretrained.holds(each))
        norms = (module for module in self.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm))
        if not self.settings.train_batch_norm:
            self._still_norms = tuple(norm for norm in norms if norm.affine and pretrained.holds(norm.weight))
        pretrained.forget()
        for trunk in self.trunks() if self.blueprint.packed else ():
            if not next(trunk.body.parameters()).is_meta:
                trunk.pack_if_safe()

    @property
    def runs_packed(self) -> bool:
        return any(trunk.packed for trunk in self.trunks())

    def trunks(self) -> list[PackedBody]:
        return [trunk for module in self.modules() if isinstance(trunk := getattr(module, "trunk", None), PackedBody)]


def repeated_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, Encoder) and child.settings.frozen:
            continue
        is_list = isinstance(child, nn.ModuleList) and all(
            type(each).forward is not nn.Module.forward for each in child
        )
        yield from child if is_list else repeated_layers(child)  # type: ignore[misc]
