"""Loads an exported folder with transformers' Auto classes alone, and compares it with the trained model.

Given the same tensors, the two must agree, or the export is another model. Given raw rows, they differ by whatever the
exported tokenizer and processor do otherwise than the fields, which is measured and said.
"""

import inspect
import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import xxhash
from PIL import Image

from sennit.batch import Batch
from sennit.config.settings import as_list
from sennit.data.fields.chat.chat_images import with_placeholders
from sennit.data.fields.chat.conversations import IMAGE
from sennit.data.fields.chat.field import ChatField
from sennit.data.fields.clips.video import VideoField
from sennit.data.fields.image.field import ImageField
from sennit.data.fields.text.field import TextField
from sennit.data.io.media import Media
from sennit.data.sample import Sample
from sennit.errors import Place, SennitError, first_line, listing, log, plural, warn
from sennit.interop.adapter_base import AdapterBase
from sennit.interop.export_rows import Rows
from sennit.models import Network
from sennit.models.base import Checkpoint
from sennit.models.heads import Logits, TokenLogits
from sennit.models.pretrained.loading import quietly

Tensors = dict[str, Any]

_ROUNDING = 1e-3
"""As a share of the outputs' size. Merging adapters in fp32 costs about 1e-6."""
_NOTICEABLE = 0.02
"""In probability or cosine. Resizing in another order, or a crop one pixel aside, mostly stays below it."""
_POSITIONS = 8
_WHOLE = ""


class RawText(NamedTuple):
    texts: list[str]
    padding: str


class RawChat(NamedTuple):
    messages: list[dict[str, Any]] | str
    needs_processor: bool


class RawPictures(NamedTuple):
    pictures: list[Image.Image | bytes]


Raw = RawText | RawChat | RawPictures


class Probe(NamedTuple):
    """One row, and what the trained model makes of it."""

    place: Place
    raw: dict[str, Raw | None]
    """By field, as a user has it. None for a field that transformers has no processor for."""
    arguments: dict[str, Tensors]
    """What the fields made of it: for each tower of a dual encoder, or for the whole model."""
    outputs: list[torch.Tensor]


@dataclass
class Reference:
    """All that the comparison needs of the trained model, which can then leave memory."""

    probes: list[Probe]
    origin: str
    auto_class: str
    multi_label: bool
    limits: list[str] = field(default_factory=list)
    """What the exported preprocessing is known to leave out."""
    weights: dict[str, str] = field(default_factory=dict)
    base: AdapterBase | None = None
    """The checkpoint that an exported adapter goes on."""


def weight_digests(model: torch.nn.Module) -> dict[str, str]:
    digests = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        digests[name] = xxhash.xxh3_128_hexdigest(weight.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digests


@torch.no_grad()
def record_probes(model: Network, checkpoint: Checkpoint, rows: Rows) -> Reference:
    """Before any adapter is merged."""
    probes = []
    for batch in rows.batches:
        (sample,) = batch.samples
        raw = {name: _raw(sample.fields[name], sample) for name in model.inputs}
        probes.append(Probe(sample.place, raw, *_run_trained(model, checkpoint, batch)))
    specs = model.blueprint.heads.values()
    multi_label = all(isinstance(spec, Logits) and spec.independent for spec in specs)
    return Reference(probes, rows.origin, checkpoint.auto_class, multi_label)


def _run_trained(model: Network, checkpoint: Checkpoint, batch: Batch) -> tuple[dict[str, Tensors], list[torch.Tensor]]:
    arguments, specs = checkpoint.arguments(batch), model.blueprint.heads
    if any(isinstance(spec, TokenLogits) for spec in specs.values()):  # Only the last few positions are compared.
        return arguments, _run(checkpoint.model, arguments)
    states = model.backbone.states(batch)
    if _WHOLE in arguments:
        return arguments, [torch.cat(list(states.outputs.values()), 1)]
    return arguments, [F.normalize(vector, dim=-1) for vector in states.vectors.values()]


def _run(model: Any, arguments: dict[str, Tensors]) -> list[torch.Tensor]:
    """A transformers model's logits, at the last few positions if it gives them for each token, or its embeddings."""
    if _WHOLE not in arguments:
        return [_embedding(model, tower) for tower in arguments.values()]
    options = {"logits_to_keep": _POSITIONS} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    output = model(**arguments[_WHOLE], **options)
    logits = [value for key, value in output.items() if key.endswith("logits")]
    return [value[:, -_POSITIONS:].clone() if value.ndim == 3 else value for value in logits]


def _embedding(model: Any, arguments: Tensors) -> torch.Tensor:
    if "input_ids" in arguments:
        features = model.get_text_features(**arguments)
    else:
        features = model.get_image_features(**arguments | {"pixel_values": arguments["pixel_values"].flatten(0, -4)})
    return F.normalize(features.pooler_output.mean(0, keepdim=True), dim=-1)


def _raw(field: Any, sample: Sample) -> Raw | None:
    if isinstance(field, ChatField):
        return RawChat(_conversation(field, sample), bool(field.settings.processor))
    if isinstance(field, TextField):
        return RawText(as_list(field.texts(sample)), field.settings.padding)
    if isinstance(field, VideoField):
        frames = field.variant(size=None).load(sample)["pixel_values_videos"]
        return RawPictures([Image.fromarray(frame) for frame in frames.transpose(0, 2, 3, 1)])
    if isinstance(field, ImageField):
        (value, *_) = field.values(sample)
        if isinstance(value, np.ndarray | torch.Tensor):
            plain = field.variant(size=None, presize=None, transform=None, processor=None)
            value = Image.fromarray(plain.load(sample)["pixel_values"].transpose(1, 2, 0))
        return RawPictures([value if isinstance(value, Image.Image) else Media.of(value, sample.folder).read()])
    return None


def _conversation(field: ChatField, sample: Sample) -> list[dict[str, Any]] | str:
    """Without the last answer, and without the field's system message, which the exported template must add."""
    messages = field.variant(system=None).messages(sample)
    if isinstance(messages, str):
        return messages
    messages = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    if not field.settings.processor:
        return messages
    pictures, conversation = [Image.fromarray(picture) for picture in field.pictures(sample, {})], []
    for message in with_placeholders(messages, len(pictures)):
        parts: list[dict[str, Any]] = []
        for piece in filter(None, re.split(rf"\n?({IMAGE})\n?", message["content"])):
            parts.append(
                {"type": "image", "image": pictures.pop(0)} if piece == IMAGE else {"type": "text", "text": piece}
            )
        conversation.append(message | {"content": parts})
    return conversation


class _Processors:
    """The exported preprocessing, called as transformers' documentation calls it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def image_processor(self) -> Any:
        from transformers import AutoImageProcessor

        return AutoImageProcessor.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(self.folder, trust_remote_code=False)

    def arguments(self, probe: Probe) -> dict[str, Tensors]:
        arguments = {}
        for tower, prepared in probe.arguments.items():
            arguments[tower] = {key: value for key, value in prepared.items() if not isinstance(value, torch.Tensor)}
        for name, raw in probe.raw.items():
            assert raw
            arguments[name if name in arguments else _WHOLE].update(self._tensors(raw))
        return arguments

    def _tensors(self, raw: Raw) -> Any:
        from transformers.image_utils import load_image

        if isinstance(raw, RawText):
            return self.tokenizer(*raw.texts, padding=raw.padding, truncation=True, return_tensors="pt")
        if isinstance(raw, RawPictures):
            opened = [Image.open(io.BytesIO(value)) if isinstance(value, bytes) else value for value in raw.pictures]
            return self.image_processor([load_image(picture) for picture in opened], return_tensors="pt")
        if isinstance(raw.messages, str):
            return self.tokenizer(raw.messages, return_tensors="pt")
        return (self.processor if raw.needs_processor else self.tokenizer).apply_chat_template(
            raw.messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )


@torch.no_grad()
def check_export(folder: Path, reference: Reference, place: Place) -> None:
    """Raises if the folder holds another model than the trained one."""
    with quietly(), warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        model = _load(folder, reference, place)
        if model is None:
            return
        digests = weight_digests(model) if reference.weights else {}
        if changed := [name for name, digest in digests.items() if reference.weights.get(name) != digest]:
            raise _differs(f"transformers loads other weights from it: {listing(changed, 3)}", reference, place)
        if not reference.probes:
            message = "was not run against the trained model, since there are no rows to try it on."
            warn("export-unchecked", message, "export it from its run folder, with the data in place.", place)
            return
        gap = max(_relative_gap(probe, _run(model, probe.arguments)) for probe in reference.probes)
        if not gap <= _ROUNDING:
            raise _differs(f"on the same tensors, its outputs differ by {gap:.1%}", reference, place)
        rows = f"{plural(len(reference.probes), 'row')} {reference.origin}"
        log.info("On %s, the export's outputs differ from the trained model's by %.1e of their size.", rows, gap)
        _check_preprocessing(model, _Processors(folder), reference, place)


def _differs(cause: str, reference: Reference, place: Place) -> SennitError:
    fix = "use the run's model/ folder, which sennit.load opens anywhere. If LoRA adapts tied layers, try --adapter."
    if reference.base:
        base = reference.base.name
        fix = f"leave out --adapter: the frozen weights are not those of {base}, or peft cannot hold the rest."
    message = f"was not written, since the export is not the trained model: {cause}."
    return SennitError("export-differs", message, fix, place)


def _load(folder: Path, reference: Reference, place: Place) -> Any:
    """None if an adapter's base is out of reach."""
    import transformers
    from peft import PeftModel

    auto = getattr(transformers, reference.auto_class)
    try:
        if not reference.base:
            return auto.from_pretrained(folder, trust_remote_code=False, use_kernels=False).eval()
        try:
            base = reference.base.load(auto, folder)
        except (OSError, ValueError) as error:
            message = f"was not run against the trained model, since its base cannot be loaded: {first_line(error)}."
            warn("export-unchecked", message, "make the base available, or leave out --adapter.", place)
            return None
        return PeftModel.from_pretrained(base, folder).get_base_model().eval()
    except (OSError, ValueError, RuntimeError, TypeError, KeyError) as error:
        raise _differs(f"transformers cannot load it: {first_line(error)}", reference, place) from error


def _relative_gap(probe: Probe, outputs: list[torch.Tensor]) -> float:
    gaps = [(ours - theirs).norm() / (ours.norm() + 1e-3) for ours, theirs in zip(probe.outputs, outputs, strict=True)]
    return float(torch.stack(gaps).nan_to_num(torch.inf).max())


def _check_preprocessing(model: Any, processors: _Processors, reference: Reference, place: Place) -> None:
    limits, (what, measure) = list(reference.limits), _measure(reference)
    gaps, measured = [], "The difference cannot be measured."
    for probe in reference.probes if all(reference.probes[0].raw.values()) else ():
        try:
            arguments = processors.arguments(probe)
            outputs = _run(model, arguments)
        except Exception as error:  # Pillow, a template, a processor and the model each refuse a row in their own ways.
            limits.append(f"transformers fails on the row at {probe.place}: {first_line(error)[:200]}")
            break
        if not _has_same_tokens(probe.arguments, arguments):
            limits.append("the exported tokenizer gives other tokens")
        gaps.append(max(measure(ours, theirs) for ours, theirs in zip(probe.outputs, outputs, strict=True)))
    if gaps:
        measured = f"From raw rows through its own preprocessing, {what} by up to {max(gaps):.4f}."
    if not limits and max(gaps) <= _NOTICEABLE:
        log.info("%s", measured)
        return
    causes = "; ".join(dict.fromkeys(limits)) or "transformers decodes, resizes and rounds pictures in its own way"
    message = f"does not prepare its input as the trained model does: {causes}. {measured}"
    warn("export-preprocessing", message, "do those steps in your own code, or predict with sennit.load.", place)


def _has_same_tokens(ours: dict[str, Tensors], theirs: dict[str, Tensors]) -> bool:
    with_tokens = [tower for tower, arguments in ours.items() if "input_ids" in arguments]
    return all(torch.equal(ours[tower]["input_ids"], theirs[tower]["input_ids"]) for tower in with_tokens)


def _measure(reference: Reference) -> tuple[str, Callable[[torch.Tensor, torch.Tensor], float]]:
    """A difference between two outputs in terms that a user can judge, and its name."""
    if reference.auto_class == "AutoModel":
        return "an embedding's cosine with the trained one falls", lambda ours, theirs: abs(
            1 - float(ours[0] @ theirs[0])
        )

    def in_probability(ours: torch.Tensor, theirs: torch.Tensor) -> float:
        if ours.shape != theirs.shape:  # Other tokens, of which only the last positions correspond.
            ours, theirs = ours[:, -1], theirs[:, -1]
        if reference.multi_label:
            return float((ours.sigmoid() - theirs.sigmoid()).abs().max())
        return float((ours.softmax(-1) - theirs.softmax(-1)).abs().max())

    return "a probability differs", in_probability
