"""The pretrained encoders that each preset gives a field. docs/results.md has the measurements behind them."""

from typing import Literal

from sennit.scaffold.guess import Guess
from sennit.scaffold.table_fields import GuessedField

Preset = Literal["fast", "best"]

SMALL_ENCODERS = {
    "image": "facebook/dinov2-small",
    "video": "timm/resnet18.a1_in1k",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
    "other languages": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
}
FURTHER_ENCODERS = {
    "siglip": "google/siglip-base-patch16-224",
    "e5": "intfloat/e5-small-v2",
    "other languages": "FacebookAI/xlm-roberta-base",
}


def choose_encoders(guess: Guess, preset: Preset) -> dict[str, str | None]:
    """Returns the model for each input field. `best` adds fields to the guess, to read a column with several."""
    encoders = {}
    for field in guess.inputs:
        encoders[field] = SMALL_ENCODERS.get("other languages" if field == "text" and not guess.is_english else field)
    if preset == "fast":
        return encoders

    def add(field: str, suffix: str, encoder: str) -> None:
        kept = {key: value for key, value in guess.fields[field].settings.items() if key not in ("fit", "max_length")}
        guess.fields[f"{field}_{suffix}"] = GuessedField({"type": field, **kept}, "the same, for another encoder")
        encoders[f"{field}_{suffix}"] = FURTHER_ENCODERS[encoder]

    if "image" in encoders:
        add("image", "siglip", "siglip")
    if "text" in encoders:
        add("text", *(("e5", "e5") if guess.is_english else ("xlmr", "other languages")))
    if {"image", "text"} <= encoders.keys() and guess.is_english and guess.has_short_texts:
        add("text", "siglip", "siglip")
    return encoders
