"""The base of encoders, which turn one field's tensors into a vector or a row of tokens."""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import nn

from sennit.batch import Batch, Input
from sennit.config.settings import NameOrFolder, Settings, component, invalid
from sennit.errors import SennitError
from sennit.models.ignored import Ignored, ignored_by_encoder, ignored_by_lora
from sennit.models.pretrained.loading import Pretrained
from sennit.models.pretrained.lora import LoraSettings
from sennit.models.states import Tokens

Positive = Annotated[int, Field(ge=1)]
Grid = Positive | tuple[Positive, Positive]


class EncoderSettings(Settings):
    shorthand = "name"

    type: str | None = None
    """An encoder that a plugin registers. The built-in one for the field's modality unless stated."""
    name: NameOrFolder | None = None
    """A transformers or timm model, by hub name or folder. Without it, a small built-in one trains from scratch."""
    frozen: bool = False
    """Keep its weights. Each distinct input is then encoded once, and cached."""
    pretrained: bool = True
    """False takes the architecture alone."""
    lora: LoraSettings | None = None
    """Train adapters in place of its weights."""
    pooling: Literal["auto", "cls", "mean", "last", "both"] = "auto"
    """How tokens become one vector. `both` puts the first token and the mean side by side."""
    grid: Grid | None = None
    """For fusion models: a picture becomes this many tokens across and down, or [down, across]."""
    grid_pooling: Literal["mean", "max"] = "mean"
    """How the features within a cell of the grid become its token."""
    width: Annotated[int, Field(ge=8, multiple_of=8)] = 128
    """Of a built-in encoder."""
    layers: Positive = 2
    """Of the built-in text encoder."""

    @model_validator(mode="wrap")
    @classmethod
    def _as_its_type(cls, value: Any, validate: Callable[[Any], Self]) -> Self:
        if cls is EncoderSettings and isinstance(value, Mapping) and value.get("type"):
            return component("encoder", value)
        return validate(value)

    @model_validator(mode="after")
    def _lora_needs_a_base(self) -> Self:
        if self.lora and (self.frozen or not self.name):
            raise invalid("has `lora`, which needs a `name` and excludes `frozen`.", "LoRA freezes the rest by itself.")
        return self


class Encoder(nn.Module):
    """Turns one field's tensors into a vector or a row of tokens.

    A subclass makes its layers and sets `width` in `build`, and its `encode(batch)` gives vectors or Tokens.

    Calling it gives [batch, width], or Tokens if it was built with a grid, whichever of the two `encode` gave.
    """

    kind: ClassVar[str] = "encoder"

    class Settings(EncoderSettings):
        pass

    why_padded: str | None = None
    width: int
    adapted: tuple[Any, ...] = ()
    """peft's wrapper, if it has LoRA. In a tuple, so that it is no part of this module."""

    def __init__(
        self, field: str, settings: EncoderSettings, field_input: Input, pretrained: Pretrained, grid: Grid | None
    ) -> None:
        super().__init__()
        self.field, self.settings, self.input, self.grid = field, settings, field_input, grid
        self.build(field, pretrained)
        if not hasattr(self, "width"):
            message = f"{type(self).__name__}.build did not say how wide its output is."
            raise SennitError("model-contract", message, "set self.width there.")

    def build(self, field: str, pretrained: Pretrained) -> None:
        """Makes the layers, and sets `width`."""
        raise NotImplementedError

    def encode(self, batch: Batch) -> torch.Tensor | Tokens:
        """Returns [batch, width], or Tokens."""
        raise NotImplementedError

    def placed(self, tokens: Tokens) -> Tokens:
        """Adds what follows from the shape alone, and so is not cached."""
        return tokens

    def freeze(self) -> None:
        """Stops the weights from training."""
        self.requires_grad_(False)

    def settings_read(self) -> set[str]:
        """Names the keys of its settings that have an effect on it."""
        return {"width", "frozen", *type(self.settings).model_fields.keys() - EncoderSettings.model_fields.keys()}

    def poolings(self) -> list[str]:
        """Lists the values of `pooling` that it can carry out."""
        return ["auto", "mean"]

    def ignored_settings(self) -> Iterator[Ignored]:
        key, pooling = ("encoders", self.field), self.settings.pooling
        read = self.settings_read() | (set() if self.grid else {"pooling"})
        yield from ignored_by_encoder(key, self.settings, read)
        if not self.grid and pooling != "auto" and pooling not in (possible := self.poolings()):
            cause = f'is "{pooling}", and this {self.input.modality} encoder has no such token to take'
            yield Ignored((*key, "pooling"), cause, f"set it to {' or '.join(possible)}.", changes_model=True)
        for adapted in self.adapted:
            yield from ignored_by_lora((*key, "lora"), self.settings.lora, adapted)

    @property
    def is_cacheable(self) -> bool:
        is_fixed = not any(parameter.requires_grad for parameter in self.parameters())
        return self.settings.frozen and self.settings.name is not None and is_fixed

    def forward(self, batch: Batch) -> Any:
        key = self.input.encoded_key
        if key in batch:
            return self.placed(Tokens(batch[key], batch.host(f"{key}_mask").bool())) if self.grid else batch[key]
        output = self._checked(self.encode(batch))
        if not self.grid:
            return output.mean() if isinstance(output, Tokens) else output.float()
        if not isinstance(output, Tokens):
            output = Tokens(output[:, None], torch.ones(output.shape[0], 1, dtype=torch.bool))
        return self.placed(output._replace(values=output.values.float()))

    def _checked(self, output: torch.Tensor | Tokens) -> torch.Tensor | Tokens:
        values, dimensions = (output.values, 3) if isinstance(output, Tokens) else (output, 2)
        if not isinstance(values, torch.Tensor) or values.ndim != dimensions:
            given = f"the shape {list(values.shape)}" if isinstance(values, torch.Tensor) else type(values).__name__
            fix = "return [rows, width], or sennit.Tokens whose values are [rows, tokens, width]."
            raise SennitError("model-contract", f"{type(self).__name__}.encode returned {given}.", fix)
        return output._replace(mask=output.mask.bool()) if isinstance(output, Tokens) else output

    def has_input(self, batch: Batch) -> bool:
        return self.input.keys[0] in batch or self.input.encoded_key in batch

    def rows(self, batch: Batch) -> list[np.ndarray]:
        """Returns the output for each sample, to be cached."""
        output = self(batch)
        if not self.grid:
            return list(output.cpu().numpy())
        return [values[mask] for values, mask in zip(output.values.cpu().numpy(), output.mask.numpy(), strict=True)]

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.settings.frozen)
