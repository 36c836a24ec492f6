"""Two encoders into one space: any two with new projections, or a CLIP or SigLIP checkpoint."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import nn

from sennit.batch import Batch
from sennit.config.settings import NameOrFolder
from sennit.errors import ConfigError, SennitError, listing
from sennit.models.base import Backbone, Blueprint, Checkpoint, ModelSettings
from sennit.models.encoders import EncoderSettings
from sennit.models.heads.embeddings import FIRST_BIAS, FIRST_TEMPERATURE, LARGEST_LOG_SCALE, Embeddings, embedded
from sennit.models.ignored import Ignored, changed_keys
from sennit.models.pretrained.lora import LoraSettings
from sennit.models.states import States, StateSizes


class DualEncoder(Backbone):
    """Gives a vector for whichever of its two fields the batch has. The head for embeddings comes attached."""

    class Settings(ModelSettings):
        name: NameOrFolder | None = None
        """A CLIP or SigLIP checkpoint. `encoders` can then freeze a tower."""
        lora: LoraSettings | None = None
        """For both towers of that checkpoint."""
        width: Annotated[int, Field(ge=1)] = 256
        """Of the shared space, where it is new."""
        temperature: Annotated[float, Field(gt=0)] = FIRST_TEMPERATURE
        """Where the learned temperature starts."""

    settings: Settings

    @classmethod
    def encoder_settings(cls, settings: ModelSettings, name: str) -> EncoderSettings:
        assert isinstance(settings, cls.Settings)
        stated = super().encoder_settings(settings, name)
        if not settings.name:
            return stated
        return stated.changed(name=settings.name, lora=stated.lora or (None if stated.frozen else settings.lora))

    @classmethod
    def fields_used(cls, settings: ModelSettings, fields: list[str]) -> list[str]:
        return fields if len(settings.encoders) < 2 else super().fields_used(settings, fields)

    def __init__(self, settings: Settings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        if len(self.inputs) != 2:
            message = f"dual_encoder takes two fields, and has {listing(self.inputs)}."
            raise ConfigError("model-fields", message, "list the two under model.encoders.")
        self.encoders = self.build_encoders()
        self.lowers_pretrained_lr = not settings.name
        if settings.name:
            checkpoint = next(iter(self.encoders.values())).checkpoint[0]
            if not hasattr(checkpoint, "logit_scale"):
                message = f'model.name is "{settings.name}", which is no CLIP or SigLIP.'
                raise SennitError("model-unfit", message, "name a model for each field under model.encoders.")
            self.projections = nn.ModuleDict({name: nn.Identity() for name in self.encoders})
            self.logit_scale, bias = checkpoint.logit_scale, getattr(checkpoint, "logit_bias", None)
            if "temperature" in changed_keys(settings):
                nn.init.constant_(self.logit_scale, -math.log(settings.temperature))
            if len({encoder.width for encoder in self.encoders.values()}) > 1:
                message = f'with this `pooling`, the towers of "{settings.name}" give vectors of different widths.'
                raise ConfigError("config-value", message, "leave `pooling` out, to use the checkpoint's own.")
            self.largest_scale = max(LARGEST_LOG_SCALE, math.log(200) * (bias is not None))
        else:
            self.projections = nn.ModuleDict(
                {name: self._projection(encoder.width) for name, encoder in self.encoders.items()}
            )
            self.logit_scale, bias = nn.Parameter(torch.tensor(-math.log(settings.temperature))), None
            self.largest_scale = LARGEST_LOG_SCALE
        self.logit_bias = nn.Parameter(torch.tensor(FIRST_BIAS)) if bias is None else bias
        attached = {name: spec for name, spec in blueprint.heads.items() if isinstance(spec, Embeddings)}
        self.attached_heads = tuple(attached)
        self.logit_scale.requires_grad_(self.logit_scale.requires_grad and bool(attached))
        self.logit_bias.requires_grad_(any(spec.learns_bias for spec in attached.values()))
        widths = {name: encoder.width if settings.name else settings.width for name, encoder in self.encoders.items()}
        self.state_sizes = StateSizes(widths, separates_fields=True)

    def ignored_settings(self) -> Iterator[Ignored]:
        settings = self.settings
        stated = {name: settings.encoders.get(name) or EncoderSettings() for name in self.inputs}
        for ignored in super().ignored_settings():
            is_shared = ignored.key[2:3] == ("lora",) and not stated[ignored.key[1]].lora
            yield ignored._replace(key=ignored.key[2:]) if is_shared else ignored
        if -math.log(settings.temperature) > self.largest_scale + 1e-9:
            least = math.exp(-self.largest_scale)
            cause = f"is {settings.temperature:g}, and the temperature is held at {least:.3g} or above"
            yield Ignored(("temperature",), cause, "raise it.", changes_model=True)
        if not settings.name:
            if settings.lora:
                cause = "is for the towers of model.name, which is not set, so every weight would train"
                yield Ignored(("lora",), cause, "put `lora` under each encoder in model.encoders.", changes_model=True)
            return
        if "width" in changed_keys(settings):
            yield Ignored(("width",), "has no effect: the checkpoint brings its own shared space", "remove it.")
        if settings.lora and all(encoder.frozen or encoder.lora for encoder in stated.values()):
            yield Ignored(("lora",), "has no effect: each tower is frozen or has its own", "remove it.")
        for name, encoder in stated.items():
            if encoder.name not in (None, settings.name):
                cause, fix = "names another model than model.name, which gives both towers", "remove one of the two."
                yield Ignored(("encoders", name, "name"), cause, fix, changes_model=True)

    def _projection(self, width: int) -> nn.Module:
        return nn.Sequential(nn.LayerNorm(width), nn.Dropout(0.1), nn.Linear(width, self.settings.width, bias=False))

    def forward(self, batch: Batch) -> States:
        present = {name: encoder for name, encoder in self.encoders.items() if encoder.has_input(batch)}
        vectors = {name: self.projections[name](encoder(batch)) for name, encoder in present.items()}
        log_scale = self.logit_scale.clamp(max=self.largest_scale)
        outputs = {name: embedded(vectors, log_scale, self.logit_bias) for name in self.attached_heads}
        return States(vectors, outputs=outputs)

    def checkpoint(self) -> Checkpoint | None:
        if not self.settings.name or self.blueprint.heads.keys() - set(self.attached_heads):
            return None
        whole = next(iter(self.encoders.values())).checkpoint[0]
        whole.logit_scale.data = self.logit_scale.data.clamp(max=self.largest_scale)
        if getattr(whole, "logit_bias", None) is not None:
            whole.logit_bias.data = self.logit_bias.data
        is_resized = any(getattr(encoder, "options", None) for encoder in self.encoders.values())
        limit = "the images are not of the checkpoint's size, so calls need interpolate_pos_encoding=True"
        return Checkpoint(whole, "AutoModel", self._tower_arguments, limits=(limit,) if is_resized else ())

    def _tower_arguments(self, batch: Batch) -> dict[str, dict[str, Any]]:
        return {name: encoder.arguments(batch) for name, encoder in self.encoders.items()}
