"""Built-in encoders for the numbers and categories of a table."""

from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import nn

from sennit.batch import Batch, to_device
from sennit.models.encoders.base import Encoder
from sennit.models.pretrained.loading import Pretrained
from sennit.models.states import Tokens

TABULAR = ("number", "category")
"""The modalities that every fusion model takes beside its other fields."""


class NumberEncoder(Encoder):
    """Runs a layer over all the numbers of a row, and over the marks of its blanks."""

    def build(self, field: str, pretrained: Pretrained) -> None:
        self.width = self.settings.width
        self.linear = nn.Linear(2 * (self.input.width or 0), self.width)
        # A LayerNorm follows in most models. Without a bias of the inputs' size it would keep only their signs.
        nn.init.normal_(self.linear.bias)

    def encode(self, batch: Batch) -> torch.Tensor | Tokens:
        return F.gelu(self.linear(torch.cat([batch[key] for key in self.input.keys], 1)))


class CategoryEncoder(Encoder):
    """Adds up an embedding for each column. A value outside the vocabulary adds nothing."""

    def build(self, field: str, pretrained: Pretrained) -> None:
        self.width = self.settings.width
        *self._offsets, values = accumulate(self.input.categories, initial=0)
        self.table = nn.Embedding(1 + values, self.width, padding_idx=0)
        # Each value starts near a shared vector, so a rare one says little until it has been learned.
        nn.init.normal_(self.table.weight[1:], std=0.1)
        self.shared = nn.Parameter(0.3 * torch.randn(self.width))

    def encode(self, batch: Batch) -> torch.Tensor | Tokens:
        numbers = batch[self.input.keys[0]]
        rows = (numbers + to_device(torch.tensor(self._offsets), numbers.device)) * (numbers > 0)
        return self.shared + self.table(rows).sum(1)
