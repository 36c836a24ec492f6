"""VisualBERT (Li et al. 2019): one BERT over the text and then the regions."""

import torch
import torch.nn.functional as F
from torch import nn

from sennit.batch import Batch, to_device
from sennit.errors import SennitError
from sennit.models.backbones.bert_fusion import BertFusion, Segment, SingleStreamSettings
from sennit.models.base import Blueprint
from sennit.models.states import States, Tokens


class VisualBert(BertFusion):
    """Every region has visual position 0 and the same visual segment, so only one row of each table is kept."""

    class Settings(SingleStreamSettings):
        visual_segment: Segment = 1
        """The row of the checkpoint's segment table that regions start from. transformers has 1, and MMF 0."""
        pass_per_image: bool = False
        """Run the text once with each of a row's images, and put the pooled vectors side by side."""

    settings: Settings
    settings_of_meaning = (*BertFusion.settings_of_meaning, "pooler", "pass_per_image")

    def __init__(self, settings: Settings, blueprint: Blueprint) -> None:
        super().__init__(settings, blueprint)
        segments = self.visual.get(
            "visual_token_type_embeddings", getattr(self.embeddings, "token_type_embeddings", None)
        )
        positions = self.visual.get("visual_position_embeddings", self.embeddings.position_embeddings)
        self.visual_position = nn.Parameter(positions.weight[self.position_offset].detach().clone())
        rows = torch.zeros(1, self.width) if segments is None else segments.weight[: settings.visual_segment + 1]
        self.visual_segment = nn.Parameter(rows[-1].detach().clone())
        if trained := self.visual.get("visual_projection"):
            if trained.in_features != (features := self.encoders[self.visual_field].width):
                message = f"the checkpoint takes features of {trained.in_features}, not {features}."
                raise SennitError(
                    "features-width", message, "use the features that it was trained on, or a plain BERT."
                )
            self.projection = trained
        self.add_pooler(self.width * self.passes)

    @property
    def passes(self) -> int:
        return self.inputs[self.visual_field].count if self.settings.pass_per_image else 1

    @property
    def pictures_in_a_pass(self) -> int:
        return super().pictures_in_a_pass // self.passes

    def forward(self, batch: Batch) -> States:
        words, features = self.embed_text(batch), self.features(batch)
        picture = self.embed_picture(batch, features)
        picture = picture._replace(values=picture.values + self.visual_position + self.visual_segment)
        all_words, all_pictures = self._for_each_pass(words, picture)
        hidden, packing = self.through_bert(all_words, all_pictures)
        pooled = self.pooled(hidden, packing, F.pad(all_words.mask, (0, picture.mask.shape[1])))

        def tokens() -> tuple[Tokens, Tokens]:
            of_text, of_picture = packing.unpack(hidden).tensor_split([words.mask.shape[1]], 1)
            if self.passes > 1:
                of_picture = of_picture * to_device(all_pictures.mask, hidden.device)[..., None]
                of_text = torch.stack(of_text.tensor_split(self.passes)).mean(0)
                of_picture = torch.stack(of_picture.tensor_split(self.passes)).sum(0)
            return words._replace(values=of_text), picture._replace(values=of_picture)

        first = pooled.unflatten(0, (self.passes, -1)).transpose(0, 1).flatten(1)
        return self.as_states(batch, first, tokens, features)

    def _for_each_pass(self, words: Tokens, picture: Tokens) -> tuple[Tokens, Tokens]:
        """Repeats the batch for each pass, in which the regions of the other images count as padding."""
        if self.passes == 1:
            return words, picture
        if picture.pictures is None:
            message = "model.pass_per_image needs to know each token's image, and this encoder does not say."
            raise SennitError("model-contract", message, "return Tokens with `pictures`.")
        images = picture.pictures.cpu()
        masks = torch.cat([picture.mask & (images == image) for image in range(self.passes)])
        all_words = Tokens(words.values.repeat(self.passes, 1, 1), words.mask.repeat(self.passes, 1))
        return all_words, Tokens(picture.values.repeat(self.passes, 1, 1), masks)
