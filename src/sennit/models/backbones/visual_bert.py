"""VisualBERT (Li et al. 2019): one BERT over the text and then the regions."""

import torch
from torch import nn

from sennit.batch import Batch
from sennit.errors import SennitError
from sennit.models.backbones.bert_fusion import BertFusion, FusionSettings
from sennit.models.base import Blueprint
from sennit.models.states import States, Tokens


class VisualBert(BertFusion):
    """Every region has visual position 0 and visual segment 1, so only those rows of the two tables are kept."""

    def __init__(self, settings: FusionSettings, blueprint: Blueprint) -> None:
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
        self.add_pooler(self.width)

    def forward(self, batch: Batch) -> States:
        words, picture = self.embed_text(batch), self.embed_picture(batch)
        picture = picture._replace(values=picture.values + self.visual_position + self.visual_segment)
        hidden, packing = self.through_bert(words, picture)

        def tokens() -> tuple[Tokens, Tokens]:
            of_text, of_picture = packing.unpack(hidden).tensor_split([words.mask.shape[1]], 1)
            return words._replace(values=of_text), picture._replace(values=of_picture)

        return self.as_states(batch, packing.first(hidden), tokens)
