"""One field's tensors to a vector, or to a row of tokens."""

from sennit import registry
from sennit.batch import Input
from sennit.errors import ConfigError
from sennit.models.encoders.base import Encoder, EncoderSettings
from sennit.models.encoders.features import ArrayEncoder, AudioEncoder, RegionEncoder
from sennit.models.encoders.tabular import CategoryEncoder, NumberEncoder
from sennit.models.encoders.text import TextEncoder
from sennit.models.encoders.vision import VisionEncoder
from sennit.models.pretrained.loading import Pretrained
from sennit.models.states import Tokens

__all__ = ["Encoder", "EncoderSettings", "Tokens", "build_encoder"]

_BY_MODALITY: dict[str, type[Encoder]] = {
    "text": TextEncoder,
    "image": VisionEncoder,
    "video": VisionEncoder,
    "audio": AudioEncoder,
    "regions": RegionEncoder,
    "number": NumberEncoder,
    "category": CategoryEncoder,
}


def build_encoder(
    field: str, settings: EncoderSettings, field_input: Input, pretrained: Pretrained, grid: int | None
) -> Encoder:
    """With `grid` it gives tokens, that many across for a picture unless its settings say otherwise."""
    kind = _BY_MODALITY.get(field_input.modality, ArrayEncoder)
    if settings.type:
        kind = registry.lookup("encoder", settings.type)
    elif settings.name and kind not in (TextEncoder, VisionEncoder):
        message = f"model.encoders.{field} names a pretrained model, which {field_input.modality} fields cannot use."
        raise ConfigError("config-value", message, "remove the name, to train the built-in encoder.")
    encoder = kind(field, settings, field_input, pretrained, grid and (settings.grid or grid))
    if settings.frozen:
        encoder.freeze()
    return encoder
