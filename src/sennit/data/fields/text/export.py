"""Writes a field's tokenizer as transformers loads it, and gives texts to try it on."""

import json
from pathlib import Path

from sennit.data.fields.text.tokens import TokenField
from sennit.files import remove, write_json

SENTENCE = "The red cat sat on a mat, far from home."


def write_tokenizer(field: TokenField, folder: Path, **settings: object) -> None:
    """Saves the tokenizer with `settings` in its tokenizer_config.json."""
    field.save(folder)
    remove(folder / "sennit_tokenizer.json")
    path = folder / "tokenizer_config.json"
    write_json(path, json.loads(path.read_text(encoding="utf-8")) | settings)


def example_texts(field: TokenField) -> list[str]:
    """Returns a plain text, one with the newest token, which may be an added one, and one that is cut."""
    newest = field.tokenizer.whole.id_to_token(field.tokenizer.vocab_size - 1)
    return [SENTENCE, f"{newest} {SENTENCE}", " ".join([SENTENCE] * 100)]
