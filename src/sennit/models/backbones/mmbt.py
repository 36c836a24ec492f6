"""MMBT (Kiela et al. 2019): [CLS], a few image tokens and [SEP] go before the text, into one BERT."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

from sennit.batch import Batch
from sennit.models.backbones.bert_fusion import BertFusion, Segment, SingleStreamSettings
from sennit.models.base import Blueprint
from sennit.models.states import States, Tokens
from sennit.models.unpadded.packing import Padding


class Mmbt(BertFusion):
    """The image and the text are different segments, and each counts its positions from the start."""

    class Settings(SingleStreamSettings):
        image_segment: Segment = 0
        """The text has the other. The paper has 0, and MMF 1."""
        fc7_width: Annotated[int, Field(ge=1)] | None = None
        """If stated, features pass a layer of this width, with a ReLU, before they are projected."""
        text_keeps_cls: bool = False
        """Start the text with a second [CLS], as MMF did until October 2020."""

    settings: Settings
    settings_of_meaning = (*BertFusion.settings_of_meaning, "pooler", "image_segment", "text_keeps_cls")
    grid = 2

    def __init__(self, settings: Settings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        table = getattr(self.embeddings, "token_type_embeddings", None)
        self.own_segments = self.table(2, self.width) if table is None or table.num_embeddings < 2 else None
        self.add_pooler(self.width)

    def build_projection(self, features: int) -> nn.Module:
        if not (width := self.settings.fc7_width):
            return super().build_projection(features)
        return nn.Sequential(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, self.width))

    def forward(self, batch: Batch) -> States:
        keys = self.inputs[self.text_field].keys
        ids, mask = batch[keys[0]], batch.host(keys[1]).bool()
        words, features = self.embeddings.word_embeddings(ids), self.features(batch)
        picture, segment = self.embed_picture(batch, features), self.settings.image_segment
        segments = (self.own_segments or self.embeddings.token_type_embeddings)(torch.arange(2, device=ids.device))
        # The text's own first and last tokens are [CLS] and [SEP], under whatever names its tokenizer has for them.
        start, end = words[:, :1], Padding(mask, ids.device).last(words)[:, None]
        front_mask = F.pad(picture.mask, (1, 1), value=True)
        places = Padding(front_mask, ids.device).positions()
        front = torch.cat([start, picture.values, end], 1) + self.positions(front_mask.shape[1])[places]
        skipped = 0 if self.settings.text_keeps_cls else 1
        text_mask = mask[:, skipped:]
        text = words[:, skipped:] + self.positions(text_mask.shape[1]) + segments[1 - segment]
        hidden, packing = self.through_bert(Tokens(front + segments[segment], front_mask), Tokens(text, text_mask))
        edge = front_mask.shape[1]

        def tokens() -> tuple[Tokens, Tokens]:
            padded = packing.unpack(hidden)
            of_text = torch.cat([padded[:, :skipped], padded[:, edge:]], 1)
            return Tokens(of_text, mask), picture._replace(values=padded[:, 1 : edge - 1])

        return self.as_states(batch, self.pooled(hidden, packing, F.pad(text_mask, (edge, 0))), tokens, features)
