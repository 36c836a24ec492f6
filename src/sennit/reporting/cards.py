"""Samples as cards: their pictures, and a caption for each other field."""

import base64
import io
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sennit.data.loading.samples import Samples
from sennit.reporting.descriptions import TokenRun, headline, one_line, token_runs, written_texts
from sennit.reporting.steps import SeenStep

Card = dict[str, Any]

_PICTURES = 4


class _Caption(NamedTuple):
    """What a card says of one field."""

    name: str
    is_target: bool
    text: str
    runs: list[TokenRun] | None
    cut: int
    """The tokens of a text that the model did not get."""


def sample_cards(samples: Samples, ids: list[int], with_targets: bool = True) -> list[Card]:
    return step_cards(SeenStep(0, samples, samples.load(samples.pick(ids))), with_targets)


def step_cards(step: SeenStep, with_targets: bool = True) -> list[Card]:
    """Shows an input field by its pictures if it has any, and otherwise by its description."""
    cards, first_readers = [], dict[str, str]()
    for name, field in step.samples.fields.items():  # Several encoders may read one column, which is shown once.
        first_readers.setdefault(str((type(field), field.columns(), getattr(field.settings, "path", None))), name)
    for sample, by_field in zip(step.as_json()["samples"], step.pictures(), strict=True):
        captions, by_field = [], {name: by_field[name] for name in first_readers.values()}
        for name in by_field:
            description = sample["fields"][name]
            is_target, runs = step.samples.fields[name].is_target, token_runs(description)
            is_captioned = with_targets if is_target else runs or not by_field[name]
            if is_captioned:
                text = headline(description) if is_target else one_line(description)
                cut = description.get("cut", 0) if runs else 0
                if written := written_texts(description):
                    captions.append(_Caption(name, is_target, text, [TokenRun(text=written, role="plain")], cut))
                if not written or (with_targets and any(run["role"] != "plain" for run in runs or ())):
                    captions.append(_Caption(name, is_target, text, runs, 0 if written else cut))
        pictures = [picture for field_pictures in by_field.values() for picture in field_pictures]
        chosen = pictures[:: math.ceil(len(pictures) / _PICTURES) or 1]
        file = Path(sample["file"] or "").name
        cards.append(sample | {"file": file, "captions": captions, "pictures": list(map(_embedded, chosen))})
    return cards


def _embedded(pixels: np.ndarray) -> str:
    picture, data = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((224, 224))
    picture.save(data, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
