"""Two encoders into one space: any two with new projections, or a CLIP or SigLIP checkpoint."""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

from sennit.batch import Batch
from sennit.config.settings import NameOrFolder
from sennit.errors import ConfigError, SennitError, listing
from sennit.models.base import Blueprint, Model, ModelSettings
from sennit.models.encoders import EncoderSettings
from sennit.models.ignored import Ignored, changed_keys
from sennit.models.pretrained.lora import LoraSettings

_LARGEST_SCALE = math.log(100)


class DualEncoder(Model):
    """Gives unit `embeddings` for whichever of its two fields the batch has, with `scale` and `bias` for logits."""

    class Settings(ModelSettings):
        name: NameOrFolder | None = None
        """A CLIP or SigLIP checkpoint. `encoders` can then freeze a tower."""
        lora: LoraSettings | None = None
        """For both towers of that checkpoint."""
        width: Annotated[int, Field(ge=1)] = 256
        """Of the shared space, where it is new."""
        temperature: Annotated[float, Field(gt=0)] = 0.07
        """Where the learned temperature starts."""

    heads = ("embeddings",)

    @classmethod
    def encoder_settings(cls, settings: Any, name: str) -> EncoderSettings:
        own = super().encoder_settings(settings, name)
        if not settings.name:
            return own
        return own.changed(name=settings.name, lora=own.lora or (None if own.frozen else settings.lora))

    @classmethod
    def fields_used(cls, settings: Any, fields: list[str]) -> list[str]:
        return fields if len(settings.encoders) < 2 else super().fields_used(settings, fields)

    def __init__(self, settings: Any, blueprint: Blueprint) -> None:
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
            self.largest_scale = max(_LARGEST_SCALE, math.log(200) * (bias is not None))
        else:
            self.projections = nn.ModuleDict(
                {name: self._projection(each.width) for name, each in self.encoders.items()}
            )
            self.logit_scale, bias = nn.Parameter(torch.tensor(-math.log(settings.temperature))), None
            self.largest_scale = _LARGEST_SCALE
        self.logit_bias = nn.Parameter(torch.tensor(-10.0)) if bias is None else bias
        self.logit_bias.requires_grad_(self.head.multi_label)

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

    def forward(self, batch: Batch) -> dict[str, Any]:
        embeddings = {
            name: F.normalize(self.projections[name](encoder(batch)).float(), dim=-1)
            for name, encoder in self.encoders.items()
            if encoder.given.keys[0] in batch or encoder.given.encoded_key in batch
        }
        scale = self.logit_scale.clamp(max=self.largest_scale).exp().reshape(())
        return {"embeddings": embeddings, "scale": scale, "bias": self.logit_bias.reshape(()) * 1}
