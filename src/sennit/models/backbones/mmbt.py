"""MMBT (Kiela et al. 2019): [CLS], a few image tokens and [SEP] go before the text, into one BERT."""

from typing import Any

import torch
import torch.nn.functional as F

from sennit.batch import Batch
from sennit.models.backbones.bert_fusion import BertFusion
from sennit.models.base import Blueprint
from sennit.models.encoders import Tokens
from sennit.models.unpadded.packing import Packing


class Mmbt(BertFusion):
    """The image is segment 0 and the text segment 1, and each counts its positions from the start."""

    grid = 2

    def __init__(self, settings: Any, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        table = getattr(self.embeddings, "token_type_embeddings", None)
        self.own_segments = self.table(2, self.width) if table is None or table.num_embeddings < 2 else None
        self.classifier = self.classifier_of(self.width)

    def forward(self, batch: Batch) -> torch.Tensor:
        keys = self.inputs[self.text_field].keys
        ids, mask = batch[keys[0]], batch.host(keys[1]).bool()
        words, picture = self.embeddings.word_embeddings(ids), self.embed_picture(batch)
        segments = (self.own_segments or self.embeddings.token_type_embeddings)(torch.arange(2, device=ids.device))
        # The text's own first and last tokens are [CLS] and [SEP], under whatever names its tokenizer has for them.
        start, end = words[:, :1], Packing(mask, ids.device, packed=False).last(words)[:, None]
        front_mask = F.pad(picture.mask, (1, 1), value=True)
        places = Packing(front_mask, ids.device).positions()
        front = torch.cat([start, picture.values, end], 1) + self.positions(front_mask.shape[1])[places] + segments[0]
        text = words[:, 1:] + self.positions(words.shape[1] - 1) + segments[1]
        hidden, packing = self.through_bert(Tokens(front, front_mask), Tokens(text, mask[:, 1:]))
        return self.classifier(packing.first(hidden))
