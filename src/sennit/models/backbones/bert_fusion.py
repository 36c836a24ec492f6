"""What VisualBERT, ViLBERT and MMBT share: a BERT taken apart, and pictures as tokens of its width."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import nn

from sennit.batch import Batch
from sennit.errors import ConfigError, SennitError
from sennit.models.base import Backbone, Blueprint, ModelSettings
from sennit.models.encoders.tabular import TABULAR
from sennit.models.encoders.text import fit_to_tokenizer, rows_to_train, text_arguments, text_model, text_settings_read
from sennit.models.ignored import Ignored, ignored_by_encoder, ignored_by_lora
from sennit.models.pretrained.lora import add_lora, train_rows
from sennit.models.states import States, StateSizes, Tokens
from sennit.models.unpadded.hooks import position_offset, use_packed_attention
from sennit.models.unpadded.packing import Layout, layout

_BERTS = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "electra", "visual_bert")
_VISUAL = ("image", "video", "regions")


class FusionSettings(ModelSettings):
    normalize_features: bool | None = None
    """Layer-normalise visual features. On, unless the checkpoint was trained without."""


class BertFusion(Backbone):
    Settings: ClassVar[Any] = FusionSettings
    settings: FusionSettings
    grid: ClassVar[int] = 6
    """Tokens across a picture, unless its encoder's settings say otherwise."""

    @classmethod
    def fields_used(cls, settings: ModelSettings, fields: list[str]) -> list[str]:
        # Region features need no encoder, so naming only the BERT leaves no field out.
        return fields if len(settings.encoders) < 2 else super().fields_used(settings, fields)

    @property
    def runs_packed(self) -> bool:
        return self.blueprint.packed

    def __init__(self, settings: FusionSettings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        self.text_field, self.visual_field = self.only("text"), self.only(*_VISUAL)
        tabular = [name for name, field_input in self.inputs.items() if field_input.modality in TABULAR]
        if others := [name for name in self.inputs if name not in (self.text_field, self.visual_field, *tabular)]:
            message = f'{settings.type} takes a text and a picture, and has no use for the field "{others[0]}".'
            raise ConfigError("model-fields", message, "list the two under model.encoders, or use `mbt` or `concat`.")
        self.encoders = self.build_encoders(self.grid, [self.visual_field])
        self.tabular_encoders = self.build_encoders(fields=tabular)
        self.visual = self._open_bert()
        self.width = self.config.hidden_size
        wanted = settings.normalize_features
        features, pictures = self.encoders[self.visual_field].width, self.inputs[self.visual_field].count
        self.feature_norm = nn.LayerNorm(features) if (not self.visual if wanted is None else wanted) else nn.Identity()
        self.picture_embeddings = self.table(pictures, self.visual_width) if pictures > 1 else None
        self.projection = nn.Linear(features, self.visual_width)

    @property
    def visual_width(self) -> int:
        return self.width

    @staticmethod
    def table(rows: int, width: int) -> nn.Embedding:
        table = nn.Embedding(rows, width)
        nn.init.normal_(table.weight, std=0.02)
        return table

    def _open_bert(self) -> dict[str, Any]:
        """Sets `embeddings` and `layers`, and returns the visual parts if it is a VisualBERT checkpoint."""
        pretrained, field_input = self.blueprint.pretrained, self.inputs[self.text_field]
        text_settings = self.encoder_settings(self.settings, self.text_field)
        if text_settings.type:
            message = f"{self.settings.type} is built on a BERT's own layers, so its text takes no other encoder."
            raise ConfigError("model-unfit", message, "remove that encoder's `type`, or use `concat` or `mbt`.")
        bert = text_model(self.text_field, text_settings, field_input, pretrained)
        config, visual = bert.config, {}
        if (
            config.model_type not in _BERTS
            or getattr(config, "embedding_size", config.hidden_size) != config.hidden_size
        ):
            message = f'{self.settings.type} is built on a BERT, and "{text_settings.name}" is a {config.model_type}.'
            raise SennitError("model-unfit", message, "name a BERT, RoBERTa or DistilBERT, or use `concat` or `mbt`.")
        new_ids = fit_to_tokenizer(bert, field_input, text_settings.name or "the text encoder", pretrained)
        new_rows = rows_to_train(new_ids, field_input, pretrained)
        if config.model_type == "visual_bert":
            visual = {name: part for name, part in bert.embeddings.named_children() if name.startswith("visual")}
            bert = _as_bert(bert)
            pretrained.adopt(bert.parameters() if text_settings.pretrained else ())
        use_packed_attention(bert.config)
        self.config, self.position_offset = bert.config, position_offset(bert)
        self.adapted = (
            (add_lora(bert, text_settings.lora, trainable_token_indices=new_rows or None),)
            if text_settings.lora
            else ()
        )
        if text_settings.frozen:
            bert.requires_grad_(False)
        if text_settings.frozen and new_rows:
            train_rows(bert, new_rows)
        self.embeddings = bert.embeddings
        self.layers = (bert.transformer if config.model_type == "distilbert" else bert.encoder).layer
        return visual

    def ignored_settings(self) -> Iterator[Ignored]:
        yield from super().ignored_settings()
        key, settings = ("encoders", self.text_field), self.encoder_settings(self.settings, self.text_field)
        yield from ignored_by_encoder(key, settings, text_settings_read(settings))
        for adapted in self.adapted:
            yield from ignored_by_lora((*key, "lora"), settings.lora, adapted)

    def embed_text(self, batch: Batch) -> Tokens:
        """Adds word, position and segment embeddings, before the norm that text may share with the picture."""
        field_input = self.inputs[self.text_field]
        arguments = text_arguments(batch, field_input, self.config)
        values = self.embeddings.word_embeddings(arguments["input_ids"])
        values = values + self.positions(values.shape[1])
        return Tokens(values + self.segments(arguments), batch.host(field_input.keys[1]).bool())

    def positions(self, count: int) -> torch.Tensor:
        table = self.embeddings.position_embeddings
        if count + self.position_offset > table.num_embeddings:
            message = f"a sample has {count} visual tokens, and the BERT has {table.num_embeddings} positions."
            raise SennitError("max-length", message, "lower the encoder's `grid`, or the field's `max_regions`.")
        return table(torch.arange(count, device=table.weight.device) + self.position_offset)

    def segments(self, arguments: dict[str, torch.Tensor]) -> Any:
        table = getattr(self.embeddings, "token_type_embeddings", None)
        return 0 if table is None else table(arguments.get("token_type_ids", torch.zeros_like(arguments["input_ids"])))

    def embed_picture(self, batch: Batch) -> Tokens:
        tokens = self.encoders[self.visual_field](batch)
        packing = self.packing(tokens)
        values = packing.unpack(self.projection(self.feature_norm(packing.pack(tokens.values))))
        if self.picture_embeddings and tokens.pictures is not None:
            values = values + self.picture_embeddings(tokens.pictures)
        return tokens._replace(values=values)

    def packing(self, tokens: Tokens) -> Layout:
        return layout(tokens.mask, tokens.values.device, self.blueprint.packed)

    def normalised(self, values: torch.Tensor) -> torch.Tensor:
        return self.embeddings.dropout(self.embeddings.LayerNorm(values))

    def through_bert(self, *parts: Tokens) -> tuple[torch.Tensor, Layout]:
        """Runs one stack over several rows of tokens, end to end."""
        whole = Tokens(torch.cat([part.values for part in parts], 1), torch.cat([part.mask for part in parts], 1))
        packing = self.packing(whole)
        hidden = self.normalised(packing.pack(whole.values))
        for layer in self.layers:
            hidden = layer(hidden, None, packing=packing)
        return hidden, packing

    def add_pooler(self, width: int) -> None:
        """Adds the layers between the first token and the heads, and says what states there are."""
        self.pooler = nn.Sequential(nn.Dropout(0.1), nn.Linear(width, 2 * width), nn.GELU(), nn.LayerNorm(2 * width))
        self.tabular_projections = nn.ModuleDict(
            {name: nn.Linear(encoder.width, width) for name, encoder in self.tabular_encoders.items()}
        )
        for layers in (self.pooler, self.tabular_projections):
            layers.requires_grad_(self.blueprint.needs_vectors)
        token_widths = {self.text_field: self.width, self.visual_field: self.visual_width}
        self.state_sizes = StateSizes({"joint": 2 * width}, token_widths)

    def as_states(self, batch: Batch, first: torch.Tensor, tokens: Callable[[], tuple[Tokens, Tokens]]) -> States:
        """`tokens` gives the text's and the picture's. Padding them again is a copy, so it waits until it is needed."""
        for name, encoder in self.tabular_encoders.items():
            first = first + self.tabular_projections[name](encoder(batch))
        by_field = (
            zip((self.text_field, self.visual_field), tokens(), strict=True) if self.blueprint.token_fields else ()
        )
        return States({"joint": self.pooler(first)}, dict(by_field))


def _as_bert(visual_bert: Any) -> Any:
    """Puts the same weights in a BertModel, whose layers can run unpadded."""
    from transformers import BertConfig, BertModel

    shared = {key: value for key, value in visual_bert.config.to_dict().items() if key in BertConfig().to_dict()}
    bert = BertModel(BertConfig(**{key: value for key, value in shared.items() if key != "model_type"}), False)
    weights = visual_bert.state_dict()
    bert.load_state_dict({key: weights[key] for key in bert.state_dict()})
    return bert
