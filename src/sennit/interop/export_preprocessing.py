"""Has each field write its preprocessing for transformers, and gathers what those files cannot say."""

from collections.abc import Mapping
from pathlib import Path

from sennit.batch import Input
from sennit.data.fields.base import Field
from sennit.data.fields.exporting import Exports, ExportTarget
from sennit.errors import listing
from sennit.models import Network
from sennit.models.base import Checkpoint
from sennit.models.heads import Logits


def write_preprocessing(model: Network, checkpoint: Checkpoint, fields: Mapping[str, Field], folder: Path) -> list[str]:
    """Returns what sennit does to a row and transformers will not, each as a clause."""
    limits = []
    for name, field_input in model.inputs.items():
        field = fields[name]
        if isinstance(field, Exports):
            target = ExportTarget(folder, _keys_given(field_input, checkpoint), checkpoint.takes_clips)
            limits += field.write_processor(target)
        else:
            limits.append(f'transformers has no processor for the {field_input.modality} field "{name}"')
    limits += checkpoint.limits
    classifiers = [name for name, spec in model.blueprint.heads.items() if isinstance(spec, Logits)]
    if len(classifiers) > 1:
        limits.append(f"the logits of {listing(classifiers)} stand side by side, and each needs a softmax of its own")
    return limits


def _keys_given(field_input: Input, checkpoint: Checkpoint) -> tuple[str, ...]:
    """Leaves out the tokenizer's outputs that this kind of transformers model is not called with."""
    config = checkpoint.model.config.get_text_config()
    unused = set() if (getattr(config, "type_vocab_size", 0) or 0) > 1 else {"token_type_ids"}
    if config.model_type.startswith("siglip"):
        unused.add("attention_mask")
    keys = (key.removeprefix(field_input.prefix) for key in field_input.keys)
    return tuple(key for key in keys if key not in unused)
