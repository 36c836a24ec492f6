"""What VisualBERT, ViLBERT and MMBT share: a BERT taken apart, and pictures as tokens of its width."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import nn

from sennit.batch import Batch, to_device
from sennit.errors import ConfigError, SennitError, warn
from sennit.models.backbones.layers import Activation, LayerStyle
from sennit.models.base import Backbone, Blueprint, ModelSettings
from sennit.models.encoders.tabular import TABULAR
from sennit.models.encoders.text import fit_to_tokenizer, rows_to_train, text_arguments, text_model, text_settings_read
from sennit.models.ignored import Ignored, ignored_by_encoder, ignored_by_lora
from sennit.models.pretrained.lora import add_lora, train_rows
from sennit.models.pretrained.masked_words import load_word_layers
from sennit.models.states import States, StateSizes, Tokens
from sennit.models.unpadded.hooks import position_offset, use_packed_attention
from sennit.models.unpadded.packing import Layout, Padding, layout

_BERTS = ("bert", "roberta", "xlm-roberta", "camembert", "distilbert", "electra", "visual_bert")
_VISUAL = ("image", "video", "regions")
Segment = Annotated[int, Field(ge=0, le=1)]


class FusionSettings(ModelSettings):
    normalize_features: bool | None = None
    """Layer-normalise visual features. On, unless the checkpoint was trained without."""
    head_width: Annotated[int, Field(ge=0)] | None = None
    """Of the layer between the pooled vector and the heads. Twice that vector's unless stated, and 0 for none."""
    norm_eps: Annotated[float, Field(gt=0)] = 1e-5
    """The epsilon of the layer norms that are not the BERT's own."""
    activation: Activation = "gelu"
    """Of the layers that are not the BERT's own."""
    tie_words: bool = True
    """Whether a head for masked words shares its weights with the word embeddings."""


class SingleStreamSettings(FusionSettings):
    pooler: Literal["cls", "tanh", "vqa"] = "cls"
    """What the heads read: the first token's state, that through BERT's pooler, or the state of the last word."""


class BertFusion(Backbone):
    Settings: ClassVar[Any] = FusionSettings
    settings: FusionSettings
    grid: ClassVar[int] = 6
    """Tokens across a picture, unless its encoder's settings say otherwise."""
    settings_of_meaning: ClassVar[tuple[str, ...]] = ("norm_eps", "activation")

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
        self.style = LayerStyle(settings.activation, settings.norm_eps)
        self.visual = self._open_bert()
        self.width = self.config.hidden_size
        wanted = settings.normalize_features
        features, pictures = self.encoders[self.visual_field].width, self.pictures_in_a_pass
        is_normalised = not self.visual if wanted is None else wanted
        self.feature_norm = self.style.norm(features) if is_normalised else nn.Identity()
        self.picture_embeddings = self.table(pictures, self.visual_width) if pictures > 1 else None
        self.projection = self.build_projection(features)

    def build_projection(self, features: int) -> nn.Module:
        return nn.Linear(features, self.visual_width)

    @property
    def pictures_in_a_pass(self) -> int:
        return self.inputs[self.visual_field].count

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
        if getattr(self.settings, "pooler", None) == "tanh":
            self.tanh_pooler = self._tanh_pooler(bert)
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

    def _tanh_pooler(self, bert: Any) -> nn.Module:
        """Copies the BERT's own, where it has one. The copy trains even if the BERT is frozen."""
        dense, pretrained = nn.Linear(bert.config.hidden_size, bert.config.hidden_size), self.blueprint.pretrained
        if (pooler := getattr(bert, "pooler", None)) and pretrained.holds(pooler.dense.weight):
            dense.load_state_dict(pooler.dense.state_dict())
            pretrained.adopt(dense.parameters())
        return nn.Sequential(dense, nn.Tanh()).requires_grad_(self.blueprint.needs_vectors)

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

    def features(self, batch: Batch) -> Tokens:
        return self.encoders[self.visual_field](batch)

    def embed_picture(self, batch: Batch, tokens: Tokens) -> Tokens:
        """Projects the picture's features, with zeros in place of those that a head is to predict."""
        packing, values = self.packing(tokens), tokens.values
        if (is_masked := self.blueprint.masked_tokens(self.visual_field, batch, tokens.mask)) is not None:
            values = values.masked_fill(to_device(is_masked, values.device)[..., None], 0)
        values = packing.unpack(self.projection(self.feature_norm(packing.pack(values))))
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

    def pooled(self, hidden: torch.Tensor, packing: Layout, is_text: torch.Tensor) -> torch.Tensor:
        """Gives one stream's vector for each row. `is_text` marks the text's tokens among all, on the host."""
        assert isinstance(self.settings, SingleStreamSettings)
        if self.settings.pooler == "vqa":  # The last word stands before the text's closing token.
            return Padding(is_text[:, 1:], hidden.device).last(packing.unpack(hidden)[:, :-1])
        return self.tanh_pooler(packing.first(hidden)) if self.settings.pooler == "tanh" else packing.first(hidden)

    def add_pooler(self, width: int) -> None:
        """Adds the layers between the first token and the heads, and says what states there are."""
        head_width = 2 * width if self.settings.head_width is None else self.settings.head_width
        self.pooler = nn.Sequential(nn.Dropout(0.1), *(self.style.transform(width, head_width) if head_width else ()))
        self.tabular_projections = nn.ModuleDict(
            {name: nn.Linear(encoder.width, width) for name, encoder in self.tabular_encoders.items()}
        )
        for layers in (self.pooler, self.tabular_projections):
            layers.requires_grad_(self.blueprint.needs_vectors)
        token_widths = {self.text_field: self.width, self.visual_field: self.visual_width}
        features = {self.visual_field: self.encoders[self.visual_field].width}
        self.state_sizes = StateSizes(
            {"joint": head_width or width}, token_widths, features=features, token_layers=self._token_layers
        )

    def _token_layers(self, field: str, outputs: int) -> nn.Sequential:
        """For the text, these start as the BERT's own head for masked words, if its checkpoint has one."""
        width = self.state_sizes.tokens[field]
        if field != self.text_field:
            self._warn_of_moving_targets()
            return nn.Sequential(*self.style.transform(width, width), nn.Linear(width, outputs))
        table, pretrained = self.embeddings.word_embeddings, self.blueprint.pretrained
        decoder = nn.Linear(width, len(table.weight))
        layers = nn.Sequential(*self.style.transform(width, width), decoder)
        text_settings = self.encoder_settings(self.settings, field)
        if text_settings.name and text_settings.pretrained and not pretrained.is_saved:
            pretrained.adopt(load_word_layers(layers, text_settings.name))
        if self.settings.tie_words:
            decoder.weight = table.weight
        return layers

    def _warn_of_moving_targets(self) -> None:
        trains = any(weight.requires_grad for weight in self.encoders.parameters())
        if trains and not self.blueprint.pretrained.is_saved:
            message = (
                f'the encoder of "{self.visual_field}" trains, so the features that are to be predicted can collapse.'
            )
            warn("targets-move", message, f"set model.encoders.{self.visual_field}.frozen=true, or task.region_rate=0.")

    def as_states(
        self, batch: Batch, first: torch.Tensor, tokens: Callable[[], tuple[Tokens, Tokens]], features: Tokens
    ) -> States:
        """`tokens` gives the text's and the picture's. Padding them again is a copy, so it waits until it is needed."""
        for name, encoder in self.tabular_encoders.items():
            first = first + self.tabular_projections[name](encoder(batch))
        by_field = (
            zip((self.text_field, self.visual_field), tokens(), strict=True) if self.blueprint.token_fields else ()
        )
        return States({"joint": self.pooler(first)}, dict(by_field), features={self.visual_field: features})


def _as_bert(visual_bert: Any) -> Any:
    """Puts the same weights in a BertModel, whose layers can run unpadded."""
    from transformers import BertConfig, BertModel

    shared = {key: value for key, value in visual_bert.config.to_dict().items() if key in BertConfig().to_dict()}
    bert = BertModel(BertConfig(**{key: value for key, value in shared.items() if key != "model_type"}), False)
    weights = visual_bert.state_dict()
    bert.load_state_dict({key: weights[key] for key in bert.state_dict()})
    return bert
