"""VisualBERT (Li et al. 2019): one BERT over the text and then the regions."""

from typing import Any

import torch
from torch import nn

from sennit.batch import Batch
from sennit.errors import SennitError
from sennit.models.backbones.bert_fusion import BertFusion
from sennit.models.base import Blueprint
from sennit.models.unpadded.packing import Packing


class VisualBert(BertFusion):
    """Every region has visual position 0 and visual segment 1, so only those rows of the two tables are kept."""

    def __init__(self, settings: Any, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        segments = self.visual.get(
            "visual_token_type_embeddings", getattr(self.embeddings, "token_type_embeddings", None)
        )
        positions = self.visual.get("visual_position_embeddings", self.embeddings.position_embeddings)
        self.visual_position = nn.Parameter(positions.weight[self.position_offset].detach().clone())
        self.visual_segment = nn.Parameter(
            torch.zeros(self.width) if segments is None else segments.weight[:2][-1].detach().clone()
        )
        if trained := self.visual.get("visual_projection"):
            if trained.in_features != self.projection.in_features:
                message = f"the checkpoint takes features of {trained.in_features}, not {self.projection.in_features}."
                raise SennitError(
                    "features-width", message, "use the features that it was trained on, or a plain BERT."
                )
            self.projection = trained
        self.classifier = self.classifier_of(self.width)

    def hidden_states(self, batch: Batch) -> tuple[torch.Tensor, Packing]:
        picture = self.embed_picture(batch)
        picture = picture._replace(values=picture.values + self.visual_position + self.visual_segment)
        return self.through_bert(self.embed_text(batch), picture)

    def forward(self, batch: Batch) -> torch.Tensor:
        hidden, packing = self.hidden_states(batch)
        return self.classifier(packing.first(hidden))
