"""The base of backbones, which turn a batch into states. They know no task, and read no labels."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, Self

import torch
from pydantic import Field, SerializeAsAny
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from sennit.batch import Batch, Input
from sennit.config.settings import ComponentSettings, LocalPath
from sennit.errors import ConfigError, listing
from sennit.models.encoders import Encoder, EncoderSettings, build_encoder
from sennit.models.heads import HeadSpec
from sennit.models.ignored import Ignored
from sennit.models.pretrained.loading import Pretrained
from sennit.models.pretrained.preprocessing import expected_by
from sennit.models.states import States, StateSizes
from sennit.models.unpadded.body import PackedBody

if TYPE_CHECKING:
    from peft import PeftModel


@dataclass(frozen=True)
class Blueprint:
    """Holds all that a backbone is built from, beside its own settings."""

    inputs: Mapping[str, Input]
    """By field name."""
    heads: Mapping[str, HeadSpec]
    """By name. A backbone looks at them only to attach those that its checkpoint brings."""
    pretrained: Pretrained = field(default_factory=Pretrained)
    packed: bool = True
    """Whether to run without padding, where that is safe."""
    frozen_dtype: torch.dtype = torch.float32
    """What large frozen weights may be held in."""
    on_meta_device: bool = False
    """Whether a large model may be built without storage, because its weights will come from another rank."""

    @property
    def token_fields(self) -> set[str]:
        """Names the fields whose token states some head reads."""
        return {name for spec in self.heads.values() for name in spec.token_fields}

    @property
    def needs_vectors(self) -> bool:
        """Tells whether some head reads a vector for each row."""
        return any(spec.reads_vectors for spec in self.heads.values())

    def masked_tokens(self, field: str, batch: Batch, is_real: torch.Tensor) -> torch.Tensor | None:
        """Marks those of a picture's tokens that some head is to predict, and that the backbone must not see."""
        specs = (spec for spec in self.heads.values() if batch.heads is None or spec in batch.heads)
        marks = (spec.masked_tokens(field, batch, is_real) for spec in specs)
        return next((mark for mark in marks if mark is not None), None)


class Checkpoint(NamedTuple):
    """Presents a backbone as a transformers model, which can be exported."""

    model: Any
    auto_class: str
    arguments: Callable[[Batch], dict[str, dict[str, Any]]]
    """Gives what the model is called with: for each tower by its field, or for the whole model under the empty name."""
    takes_clips: bool = False
    """Whether a clip goes in whole, and not one frame at a time."""
    limits: tuple[str, ...] = ()
    """What a caller of the exported model must do, each as a clause."""


class ModelSettings(ComponentSettings):
    encoders: dict[str, SerializeAsAny[EncoderSettings] | None] = {}
    """By field; a bare string is the name. If any is listed, the fields that are not go unused."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """A number overrides every dropout in the model."""
    init_from: LocalPath | None = None
    """An earlier run, whose matching weights start this one."""
    train_batch_norm: bool = False
    """Update pretrained BatchNorm statistics, which makes the result depend on the micro-batch size."""


class Backbone(nn.Module):
    """Turns a batch into States.

    A subclass builds its layers and sets `state_sizes` in `__init__`, and its `forward(batch)` returns States.
    """

    kind: ClassVar[str] = "model"
    Settings: ClassVar[Any] = ModelSettings
    state_sizes = StateSizes()
    attached_heads: Collection[str] = ()
    """The heads that it holds itself, and whose outputs are in its States."""
    lowers_pretrained_lr = True
    """False for a model that is pretrained as a whole, where the stated rate is meant for those weights."""
    builds_without_weights = False
    """Whether it is a transformers model that heeds `on_meta_device`, so that its memory can be told beforehand."""
    is_multimodal = False
    """Whether it has a vision tower that runs only for batches with images."""
    new_weights: tuple[str, ...] = ()
    """The parameters that LoRA froze though no checkpoint holds them."""
    settings_of_meaning: ClassVar[tuple[str, ...]] = ()
    """The settings that change what weights compute, and not their shapes. `init_from` warns where they differ."""

    def __init__(self, settings: ModelSettings, blueprint: Blueprint) -> None:
        super().__init__()
        self.settings, self.inputs, self.blueprint = settings, blueprint.inputs, blueprint

    @classmethod
    def build(cls, settings: ModelSettings, blueprint: Blueprint) -> Self:
        """Makes the backbone."""
        return cls(settings, blueprint)

    def forward(self, batch: Batch) -> States:
        """Returns the states of a batch."""
        raise NotImplementedError

    def states(self, batch: Batch) -> States:
        """This is what the Network calls."""
        return self(batch)

    def generate(self, batch: Batch, **options: Any) -> torch.Tensor:
        """Continues each row of a batch that is padded on the left, and returns the new tokens."""
        raise ConfigError("model-unfit", f"the model {self.settings.type} cannot generate.", "set model.type to hf.")

    def pooling_encoders(self) -> Mapping[str, Encoder]:
        """Gives, by field, the encoders whose outputs its States have as `pooled`. An ensemble needs them."""
        return {}

    def checkpoint(self) -> Checkpoint | None:
        """Gives the transformers model that does all that this one does, if there is one."""
        return None

    def build_encoders(self, grid: int | None = None, fields: list[str] | None = None) -> Any:
        """Makes an Encoder for each input, by field: `encoder(batch)` is [batch, width], or with `grid` Tokens."""
        encoders = nn.ModuleDict()
        for name in self.inputs if fields is None else fields:
            if "." in name or hasattr(encoders, name):
                raise ConfigError("config-value", f'"{name}" cannot be the key of a field.', "rename it.")
            settings = self.encoder_settings(self.settings, name)
            encoders[name] = build_encoder(name, settings, self.inputs[name], self.blueprint.pretrained, grid)
        return encoders

    @classmethod
    def encoder_settings(cls, settings: ModelSettings, name: str) -> EncoderSettings:
        """Returns the settings of a field's encoder."""
        return settings.encoders.get(name) or EncoderSettings()

    @classmethod
    def fields_used(cls, settings: ModelSettings, fields: list[str]) -> list[str]:
        """Says which of the input fields the model reads. The others are not loaded."""
        return [name for name in fields if name in settings.encoders] if settings.encoders else fields

    @classmethod
    def field_type(cls, settings: ModelSettings, stated: str) -> str:
        """Names the type of field that gives this model what the stated type gives others. It has the same settings."""
        return stated

    @classmethod
    def field_defaults(cls, settings: ModelSettings, name: str, modality: str) -> dict[str, Any]:
        """Gives the settings for a field that the config leaves open, such as its tokenizer."""
        source = cls.encoder_settings(settings, name).name
        return expected_by(source, modality) if source else {}

    def only(self, *modalities: str) -> str:
        """Names the one input field of these modalities."""
        found = [name for name, field_input in self.inputs.items() if field_input.modality in modalities]
        if len(found) != 1:
            wanted, present = " or ".join(modalities), listing(found) or "none"
            message = f"{self.settings.type} takes one field of {wanted}, and has {present}."
            raise ConfigError("model-fields", message, "list the fields to use under model.encoders.")
        return found[0]

    def blocks(self) -> list[nn.Module]:
        """Lists the repeated layers that every forward pass runs."""
        return list(repeated_layers(self))

    def peft_models(self) -> list["PeftModel"]:
        """Lists peft's wrappers of the parts that have LoRA."""
        return [adapted for module in self.modules() for adapted in getattr(module, "adapted", ())]

    def ignored_settings(self) -> Iterator[Ignored]:
        """Yields the settings that are not at their defaults, and have no effect on this model."""
        for encoder in self._encoders():
            yield from encoder.ignored_settings()
        norms = {module for module in self.modules() if isinstance(module, _BatchNorm)}
        frozen = {module for encoder in self._encoders() if encoder.settings.frozen for module in encoder.modules()}
        if self.settings.train_batch_norm and not norms - frozen:
            yield Ignored(("train_batch_norm",), "has no effect: no part that trains has a BatchNorm", "remove it.")

    def padded_parts(self) -> list[str]:
        """Says why each text model in it runs padded, after packing was tried."""
        reasons = [body.why_padded for body in self.packed_bodies() if body.why_padded]
        return reasons + [encoder.why_padded for encoder in self._encoders() if encoder.why_padded]

    @property
    def runs_packed(self) -> bool:
        return any(body.packed for body in self.packed_bodies())

    def packed_bodies(self) -> list[PackedBody]:
        return [
            body for module in self.modules() if isinstance(body := getattr(module, "packed_body", None), PackedBody)
        ]

    def _encoders(self) -> list[Encoder]:
        return [module for module in self.modules() if isinstance(module, Encoder)]


def repeated_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, Encoder) and child.settings.frozen:
            continue
        if isinstance(child, nn.ModuleList) and all(type(layer).forward is not nn.Module.forward for layer in child):
            yield from child
        else:
            yield from repeated_layers(child)
