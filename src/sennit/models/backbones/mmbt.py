"""MMBT (Kiela et al. 2019): [CLS], a few image tokens and [SEP] go before the text, into one BERT."""

import torch
import torch.nn.functional as F

from sennit.batch import Batch
from sennit.models.backbones.bert_fusion import BertFusion, FusionSettings
from sennit.models.base import Blueprint
from sennit.models.states import States, Tokens
from sennit.models.unpadded.packing import Padding


class Mmbt(BertFusion):
    """The image is segment 0 and the text segment 1, and each counts its positions from the start."""

    grid = 2

    def __init__(self, settings: FusionSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        table = getattr(self.embeddings, "token_type_embeddings", None)
        self.own_segments = self.table(2, self.width) if table is None or table.num_embeddings < 2 else None
        self.add_pooler(self.width)

    def forward(self, batch: Batch) -> States:
        keys = self.inputs[self.text_field].keys
        ids, mask = batch[keys[0]], batch.host(keys[1]).bool()
        words, picture = self.embeddings.word_embeddings(ids), self.embed_picture(batch)
        segments = (self.own_segments or self.embeddings.token_type_embeddings)(torch.arange(2, device=ids.device))
        # The text's own first and last tokens are [CLS] and [SEP], under whatever names its tokenizer has for them.
        start, end = words[:, :1], Padding(mask, ids.device).last(words)[:, None]
        front_mask = F.pad(picture.mask, (1, 1), value=True)
        places = Padding(front_mask, ids.device).positions()
        front = torch.cat([start, picture.values, end], 1) + self.positions(front_mask.shape[1])[places] + segments[0]
        text = words[:, 1:] + self.positions(words.shape[1] - 1) + segments[1]
        hidden, packing = self.through_bert(Tokens(front, front_mask), Tokens(text, mask[:, 1:]))

        def tokens() -> tuple[Tokens, Tokens]:
            padded, edge = packing.unpack(hidden), front_mask.shape[1]
            of_text = torch.cat([padded[:, :1], padded[:, edge:]], 1)
            return Tokens(of_text, mask), picture._replace(values=padded[:, 1 : edge - 1])

        return self.as_states(batch, packing.first(hidden), tokens)
