"""ViLBERT (Lu et al. 2019): a stream for text and a stream for regions, which attend to each other."""

from typing import Annotated, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import nn

from sennit.batch import Batch
from sennit.config.settings import invalid_at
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
        visual_heads: PositiveInt | None = None
        """Of the visual layers' attention. One for each 128 of their width unless stated."""
        visual_hidden: PositiveInt | None = None
        """The width of the visual feed-forward blocks. `visual_width` unless stated."""
        visual_layers: NonNegativeInt | None = None
        """One for each co-attention unless stated."""
        co_attention: list[tuple[NonNegativeInt, NonNegativeInt]] | None = None
        """In place of `rounds`: for each co-attention, the text layer and the visual layer after it, from 0."""
        co_attention_width: PositiveInt | None = None
        """Of its queries and values, and of the pooled vector. `visual_width` unless stated."""
        co_attention_heads: PositiveInt | None = None
        """As for `visual_heads`."""
        mean_region: bool = True
        """Put the mean of the regions first, and pool that. Without it the first region is pooled, as in MMF."""
        fusion: Literal["mul", "sum"] = "mul"
        """How the two pooled vectors meet."""

        @model_validator(mode="after")
        def _in_order(self) -> Self:
            if self.co_attention is not None and self.rounds:
                raise invalid_at(("rounds",), "is stated beside `co_attention`.", "remove one of the two.")
            if any(list(layers) != sorted(layers) for layers in zip(*self.co_attention or (), strict=True)):
                raise invalid_at(("co_attention",), "goes back to an earlier layer.", "list them in rising order.")
            return self

    settings: Settings
    settings_of_meaning = (
        *BertFusion.settings_of_meaning,
        *("visual_heads", "co_attention", "co_attention_heads", "mean_region", "fusion"),
    )

    def __init__(self, settings: Settings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        text, visual, style = self.width, self.visual_width, self.style
        inner, visual_hidden = settings.co_attention_width or visual, settings.visual_hidden or visual
        text_hidden = getattr(self.config, "intermediate_size", 4 * text)
        heads, co_heads = self._heads("visual_heads", visual), self._heads("co_attention_heads", inner)
        self.meetings, depth = self._layout()
        self.box_projection = nn.Linear(5, visual)
        self.visual_norm = nn.Sequential(style.norm(visual), nn.Dropout(0.1))
        self.text_co_attention = nn.ModuleList(
            PostNormLayer(style, text, co_heads, text_hidden, visual, inner) for _ in self.meetings
        )
        self.visual_co_attention = nn.ModuleList(
            PostNormLayer(style, visual, co_heads, visual_hidden, text, inner) for _ in self.meetings
        )
        self.visual_layers = nn.ModuleList(PostNormLayer(style, visual, heads, visual_hidden) for _ in range(depth))
        self.text_pooler, self.visual_pooler = nn.Linear(text, inner), nn.Linear(visual, inner)
        for pooler in (self.text_pooler, self.visual_pooler):
            pooler.requires_grad_(blueprint.needs_vectors)
        self.add_pooler(inner)
        # A new norm would rescale the text between two pretrained layers. It starts at the scale of the one before.
        for (text_layer, _), layer in zip(self.meetings, self.text_co_attention, strict=True):
            before = [self.embeddings, *self.layers][text_layer]
            norms = [module for module in before.modules() if isinstance(module, nn.LayerNorm)]
            nn.init.constant_(layer.output_norm.weight, norms[-1].weight.detach().mean().item())  # type: ignore[union-attr, arg-type]

    @property
    def visual_width(self) -> int:
        return self.settings.visual_width or max(8, self.width // 6 * 8)

    def _heads(self, setting: str, width: int) -> int:
        heads: int = getattr(self.settings, setting) or heads_for(width, min(128, max(width // 2, 1)))
        if width % heads:
            message = f"model.{setting} is {heads}, which does not divide the width of {width}."
            raise ConfigError("config-value", message, "change one of the two.")
        return heads

    def _layout(self) -> tuple[list[tuple[int, int]], int]:
        """Gives the text layer and the visual layer after each co-attention, and the number of visual layers."""
        settings, text_depth = self.settings, len(self.layers)
        meetings = settings.co_attention
        if meetings is None:
            rounds = settings.rounds or max(1, text_depth // 2)
            if rounds > text_depth:
                message = f"model.rounds is {rounds}, and the BERT has {text_depth} layers."
                raise ConfigError("config-value", message, "lower it.")
            meetings = [(text_depth - rounds + at, at) for at in range(rounds)]
        depth = len(meetings) if settings.visual_layers is None else settings.visual_layers
        if meetings and (meetings[-1][0] > text_depth or meetings[-1][1] > depth):
            message = f"co-attention {list(meetings[-1])} is past {text_depth} text and {depth} visual layers."
            raise ConfigError("config-value", message, "correct model.co_attention or model.visual_layers.")
        return meetings, depth

    def _regions(self, picture: Tokens) -> Tokens:
        """Adds each region's box. With `mean_region`, a region for the whole image goes first."""
        values, mask = picture.values, picture.mask
        # An encoder of the user's own may not say where its tokens are.
        boxes = values.new_zeros(*mask.shape, 4) if picture.boxes is None else picture.boxes
        if self.settings.mean_region:
            values, mask = torch.cat([picture.mean()[:, None], values], 1), F.pad(mask, (1, 0), value=True)
            boxes = F.pad(boxes, (0, 0, 1, 0))
            boxes[:, 0, 2:] = 1
        area = (boxes[..., 2:] - boxes[..., :2]).prod(-1, keepdim=True)
        return Tokens(values + self.box_projection(torch.cat([boxes, area], -1)), mask)

    def forward(self, batch: Batch) -> States:
        words, features = self.embed_text(batch), self.features(batch)
        regions = self._regions(self.embed_picture(batch, features))
        by_word, by_region = self.packing(words), self.packing(regions)
        text, visual = self.normalised(by_word.pack(words.values)), self.visual_norm(by_region.pack(regions.values))
        text_done = visual_done = 0
        for at, (text_end, visual_end) in enumerate([*self.meetings, (len(self.layers), len(self.visual_layers))]):
            for index in range(visual_done, visual_end):
                visual = self.visual_layers[index](visual, by_region)
            for index in range(text_done, text_end):
                text = self.layers[index](text, None, packing=by_word)
            text_done, visual_done = text_end, visual_end
            if at < len(self.meetings):
                text, visual = (
                    self.text_co_attention[at](text, by_word, visual, by_region),
                    self.visual_co_attention[at](visual, by_region, text, by_word),
                )
        of_text = F.relu(self.text_pooler(by_word.first(text)))
        of_picture = F.relu(self.visual_pooler(by_region.first(visual)))
        pooled = of_text * of_picture if self.settings.fusion == "mul" else of_text + of_picture

        def tokens() -> tuple[Tokens, Tokens]:
            of_regions = by_region.unpack(visual)[:, int(self.settings.mean_region) :]
            return words._replace(values=by_word.unpack(text)), Tokens(of_regions, features.mask)

        return self.as_states(batch, pooled, tokens, features)
