"""A text, or a pair of texts."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sennit.config.settings import as_list
from sennit.data.fields import defaults
from sennit.data.fields.base import Item
from sennit.data.fields.exporting import Examples, ExportTarget, OnnxSteps, ProcessorCall
from sennit.data.fields.tabular.base import row_group
from sennit.data.fields.text import export
from sennit.data.fields.text.excerpts import Side
from sennit.data.fields.text.tokens import TokenField, TokenSettings, text_of
from sennit.data.sample import Sample
from sennit.errors import BadSample, quote
from sennit.hashing import digest

_ODD_SPACE = re.compile(r"\s{2,}|[^\S ]")


class TextField(TokenField):
    """Reads a text or a pair of texts, as tokens.

    Of two or more columns, the first is one side of a pair and the rest the other.

    A cell that holds a list of captions gives a random one in training, and the first otherwise.
    """

    class Settings(TokenSettings):
        allow_empty: bool = False
        """Take rows whose text is empty, rather than leave them out."""

    settings: Settings

    @property
    def truncation_side(self) -> Side:
        return self.tokenizer.truncation_side

    def texts(self, sample: Sample) -> str | tuple[str, str]:
        return self.chosen_texts(sample, None if sample.training else 0)

    def chosen_texts(self, sample: Sample, choice: int | None) -> str | tuple[str, str]:
        """Of a cell that holds a list, takes the text of that number, or else a random one."""
        texts = []
        for column in self.columns():
            value = sample[column]
            if isinstance(value, list | tuple):
                choice = sample.seed_for(self.name) if choice is None else choice
                value = value[choice % len(value)] if value else None
            texts.append(text_of(value, column, self.settings.allow_empty).strip())
        return texts[0] if len(texts) == 1 else (texts[0], " ".join(texts[1:]))

    def load(self, sample: Sample) -> Item:
        return self._item(self.cutting.encode(*as_list(self.shortened(self.texts(sample)))))

    def load_many(self, samples: Sequence[Sample]) -> list[Item | BadSample]:
        if type(self).load is not TextField.load:
            return super().load_many(samples)
        texts = list(map(self._texts_or_bad, samples))
        encodings = iter(self.cutting.encode_batch_fast([text for text in texts if not isinstance(text, BadSample)]))
        items: list[Item | BadSample] = []
        for text in texts:
            try:
                items.append(text if isinstance(text, BadSample) else self._item(next(encodings)))
            except BadSample as bad:
                items.append(bad)
        return items

    def _texts_or_bad(self, sample: Sample) -> str | tuple[str, str] | BadSample:
        try:
            return self.shortened(self.texts(sample))
        except BadSample as bad:
            return bad

    def _item(self, encoding: Any) -> Item:
        if not len(encoding):
            raise BadSample("cell-empty", f"column {quote(self.columns()[0])} gives no tokens.", "fill it in.")
        return self.as_item(encoding.ids, encoding.type_ids)

    def measure(self, samples: Sequence[Sample]) -> list[list[int]]:
        def has_choices(sample: Sample) -> bool:
            return any(isinstance(sample[column], list | tuple) for column in self.columns())

        return [
            [0 if isinstance(item, BadSample) else self.max_length if has_choices(sample) else len(item["input_ids"])]
            for sample, item in zip(samples, self.load_many(samples), strict=True)
        ]

    def describe(self, sample: Sample, item: Item) -> dict[str, object]:
        return super().describe(sample, item) | {"written": list(as_list(self.texts(sample)))}

    def group(self, sample: Sample) -> str:
        """Rows without a text have nothing in common."""
        has_none = self.settings.allow_empty and not any(as_list(self.texts(sample)))
        return row_group(sample) if has_none else defaults.group(self, sample)

    def identity(self, sample: Sample) -> str:
        return plain_text(self.texts(sample))

    def version(self, sample: Sample) -> str:
        return digest(self.texts(sample), self.tokenizer.fingerprint)

    def tokens_cut(self, sample: Sample, item: Item) -> int:
        if len(item["input_ids"]) < self.max_length:
            return 0
        return self.tokens_over(self.texts(sample))

    def write_processor(self, target: ExportTarget) -> list[str]:
        settings = {"model_max_length": self.max_length, "model_input_names": list(target.keys)}
        export.write_tokenizer(self, target.folder, padding_side="right", truncation_side="right", **settings)
        return []

    def processor_call(self, sample: Sample) -> ProcessorCall:
        texts, padding = as_list(self.texts(sample)), self.settings.padding
        return lambda processors: processors.tokenizer(*texts, padding=padding, truncation=True, return_tensors="pt")

    def settings_without_onnx(self) -> list[str]:
        return []

    def onnx_steps(self) -> OnnxSteps:
        backend, pad_id = self.tokenizer.backend(self.max_length, self.truncation_side), self.tokenizer.pad_id
        length = self.max_length if self.settings.padding == "max_length" else None
        backend.enable_padding(pad_id=pad_id, pad_token=backend.id_to_token(pad_id), length=length)
        steps = {"type": "text", "columns": self.columns(), "allow_empty": self.settings.allow_empty}
        return OnnxSteps(steps, length is None, backend)

    def onnx_row(self, sample: Sample) -> dict[str, object]:
        cells = {column: sample[column] for column in self.columns()}
        return {key: next(iter(cell), None) if isinstance(cell, list | tuple) else cell for key, cell in cells.items()}

    def examples(self, folder: Path) -> Examples:
        return Examples([{self.name: text} for text in export.example_texts(self)], self.variant(column=self.name))


def plain_text(texts: str | tuple[str, str]) -> str:
    """Returns a text without what does not tell it from another: its case and its spacing."""
    return _ODD_SPACE.sub(" ", " ".join(as_list(texts)).lower()).strip()
