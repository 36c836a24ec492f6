"""Built-in encoders for spectrograms, region features and plain numbers."""

import torch
import torch.nn.functional as F
from torch import nn

from sennit.batch import Batch, to_device
from sennit.models.encoders.base import Encoder
from sennit.models.pretrained.loading import Pretrained
from sennit.models.states import Tokens

_AUDIO_LAYERS = 3


class AudioEncoder(Encoder):
    """Convolutions over time, to a token for every 80 ms."""

    def build(self, field: str, pretrained: Pretrained) -> None:
        self.width = self.settings.width
        widths = [self.input.width or 0] + [self.width] * (_AUDIO_LAYERS - 1)
        self.convolutions = nn.ModuleDict({str(at): nn.Conv1d(w, self.width, 5, 2, 2) for at, w in enumerate(widths)})
        self.norms = nn.ModuleDict({at: nn.LayerNorm(self.width) for at in self.convolutions})

    def encode(self, batch: Batch) -> torch.Tensor | Tokens:
        values, real = batch[self.input.keys[0]], batch[self.input.keys[1]]
        for at, convolution in self.convolutions.items():
            # Zero after a clip's end, as its own padding would be if it ran alone.
            values = F.gelu(self.norms[at](convolution((values * real[..., None]).transpose(1, 2)).transpose(1, 2)))
            real = real[:, ::2]
        tokens = Tokens(values, batch.host(self.input.keys[1])[:, :: 2**_AUDIO_LAYERS].bool())
        return tokens if self.grid else tokens.mean()


class RegionEncoder(Encoder):
    """Gives the features as they are. Pooled, they are normalised first, since their scale differs widely."""

    def build(self, field: str, pretrained: Pretrained) -> None:
        self.width = (self.input.width or 0) * (1 if self.grid else self.input.count)

    def settings_read(self) -> set[str]:
        return set()

    def encode(self, batch: Batch) -> torch.Tensor | Tokens:
        features, boxes, mask, *which = self.input.keys
        tokens = Tokens(batch[features], batch.host(mask).bool(), batch[boxes], batch[which[0]] if which else None)
        if self.grid:
            return tokens
        values = F.layer_norm(tokens.values, tokens.values.shape[-1:])
        masks = (
            [tokens.mask & (batch.host(which[0]) == at) for at in range(self.input.count)] if which else [tokens.mask]
        )
        return torch.cat([Tokens(values, mask).mean() for mask in masks], 1)


class ArrayEncoder(Encoder):
    """Runs a linear layer over the last dimension. Any other dimensions are tokens."""

    def build(self, field: str, pretrained: Pretrained) -> None:
        self.width = self.settings.width
        self.linear = nn.Linear(self.input.width or 1, self.width)

    def standardised(self, batch: Batch) -> torch.Tensor:
        """Returns [batch, tokens, width]. asinh leaves usual values nearly as they are, and reins in outliers."""
        values = batch[self.input.keys[0]].float()
        values = values.reshape(values.shape[0], -1, self.linear.in_features)
        if not self.input.std:
            return values
        mean, std = to_device(torch.tensor([self.input.mean, self.input.std]), values.device)
        return torch.asinh((values - mean) / std)

    def encode(self, batch: Batch) -> torch.Tensor | Tokens:
        key = self.input.keys[0]
        values = F.gelu(self.linear(self.standardised(batch)))
        mask = torch.ones(values.shape[:2], dtype=torch.bool)
        if f"{key}_mask" in batch:
            real = batch.host(f"{key}_mask").bool()
            mask = real.repeat_interleave(values.shape[1] // real.shape[1], 1)
        return Tokens(values, mask) if self.grid else Tokens(values, mask).mean()
