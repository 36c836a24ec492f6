"""ViLBERT (Lu et al. 2019): a stream for text and a stream for regions, which attend to each other."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import nn

from sennit.batch import Batch
from sennit.errors import ConfigError
from sennit.models.backbones.bert_fusion import BertFusion, FusionSettings
from sennit.models.backbones.layers import PostNormLayer
from sennit.models.base import Blueprint
from sennit.models.encoders.text import heads_for
from sennit.models.states import States, Tokens


class Vilbert(BertFusion):
    """On BERT-base the defaults are the paper's: six rounds, and a visual stream 1024 wide with 8 heads."""

    class Settings(FusionSettings):
        rounds: Annotated[int, Field(ge=1)] | None = None
        """Of co-attention, a visual layer and a text layer. Half of the BERT's layers unless stated."""
        visual_width: Annotated[int, Field(ge=8)] | None = None
        """4/3 of the BERT's unless stated."""

    settings: Settings

    def __init__(self, settings: Settings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        text, visual = self.width, self.visual_width
        rounds = settings.rounds or max(1, len(self.layers) // 2)
        if rounds > len(self.layers):
            message = f"model.rounds is {rounds}, and the BERT has {len(self.layers)} layers."
            raise ConfigError("config-value", message, "lower it.")
        heads = heads_for(visual, min(128, max(visual // 2, 1)))
        hidden = getattr(self.config, "intermediate_size", 4 * text)
        self.box_projection = nn.Linear(5, visual)
        self.visual_norm = nn.Sequential(nn.LayerNorm(visual), nn.Dropout(0.1))
        self.text_co_attention = nn.ModuleList(
            PostNormLayer(text, heads, hidden, visual, visual) for _ in range(rounds)
        )
        self.visual_co_attention = nn.ModuleList(PostNormLayer(visual, heads, visual, text) for _ in range(rounds))
        self.visual_layers = nn.ModuleList(PostNormLayer(visual, heads, visual) for _ in range(rounds))
        self.text_pooler, self.visual_pooler = nn.Linear(text, visual), nn.Linear(visual, visual)
        self.add_pooler(visual)
        # A new norm would rescale the text between two pretrained layers. It starts at the scale of the one before.
        for before, layer in zip([self.embeddings, *self.layers][-rounds - 1 :], self.text_co_attention, strict=False):
            norms = [module for module in before.modules() if isinstance(module, nn.LayerNorm)]
            nn.init.constant_(layer.output_norm.weight, norms[-1].weight.detach().mean().item())  # type: ignore[union-attr, arg-type]

    @property
    def visual_width(self) -> int:
        return self.settings.visual_width or max(8, self.width // 6 * 8)

    def _regions(self, batch: Batch) -> Tokens:
        """Puts a region for the whole image first, which is the mean of the others."""
        picture = self.embed_picture(batch)
        if picture.boxes is None:  # An encoder of the user's own may not say where its tokens are.
            picture = picture._replace(boxes=picture.values.new_zeros(*picture.mask.shape, 4))
        assert picture.boxes is not None
        values = torch.cat([picture.mean()[:, None], picture.values], 1)
        boxes = F.pad(picture.boxes, (0, 0, 1, 0))
        boxes[:, 0, 2:] = 1
        area = (boxes[..., 2:] - boxes[..., :2]).prod(-1, keepdim=True)
        return Tokens(
            values + self.box_projection(torch.cat([boxes, area], -1)), F.pad(picture.mask, (1, 0), value=True)
        )

    def forward(self, batch: Batch) -> States:
        words, regions = self.embed_text(batch), self._regions(batch)
        by_word, by_region = self.packing(words), self.packing(regions)
        text, visual = self.normalised(by_word.pack(words.values)), self.visual_norm(by_region.pack(regions.values))
        for at, layer in enumerate(self.layers, len(self.visual_layers) - len(self.layers)):
            if at >= 0:
                text, visual = (
                    self.text_co_attention[at](text, by_word, visual, by_region),
                    self.visual_co_attention[at](visual, by_region, text, by_word),
                )
                visual = self.visual_layers[at](visual, by_region)
            text = layer(text, None, packing=by_word)
        pooled = F.relu(self.text_pooler(by_word.first(text))) * F.relu(self.visual_pooler(by_region.first(visual)))

        def tokens() -> tuple[Tokens, Tokens]:
            of_regions = Tokens(by_region.unpack(visual)[:, 1:], regions.mask[:, 1:])
            return words._replace(values=by_word.unpack(text)), of_regions

        return self.as_states(batch, pooled, tokens)
