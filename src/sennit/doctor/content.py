"""Rows that load, but lose much on the way or cannot teach what they should."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sennit.data.fields.base import Field, Item
from sennit.data.fields.image.field import ImageField
from sennit.data.fields.targets.answers import AnswersField
from sennit.data.fields.targets.label import LabelField
from sennit.data.fields.text.tokens import TokenField
from sennit.data.sample import Sample
from sennit.errors import BadSample, Finding, Place

_SHAPES_LOOKED_AT = 32


@dataclass
class _Tally:
    total: float = 0
    rows: int = 0
    affected: int = 0
    first: Place | None = None

    def add(self, amount: float, sample: Sample) -> None:
        self.total, self.rows, self.affected = self.total + amount, self.rows + 1, self.affected + (amount > 0)
        self.first = self.first or (sample.place if amount > 0 else None)

    @property
    def mean(self) -> float:
        return self.total / max(self.rows, 1)


@dataclass
class Tallies:
    _by_kind: dict[tuple[str, str], _Tally] = field(default_factory=lambda: defaultdict(_Tally))

    def add(self, sample: Sample, items: dict[str, Item]) -> None:
        for name, item in items.items():
            for kind, amount in self._measure(sample.fields[name], sample, item):
                self._by_kind[name, kind].add(amount, sample)

    def _measure(self, each: Field, sample: Sample, item: Item) -> Iterator[tuple[str, float]]:
        if isinstance(each, TokenField):
            yield "cut", each.tokens_cut(sample, item)
            unknown = each.tokenizer.ids["unk"]
            if unknown not in (None, each.tokenizer.ids["eos"], each.tokenizer.pad_id):
                yield "unknown", float((item["input_ids"] == unknown).mean())
        elif isinstance(each, AnswersField):
            yield "unanswerable", float(not item["labels"].any())
        elif isinstance(each, ImageField) and self._by_kind[each.name, "cropped"].rows < _SHAPES_LOOKED_AT:
            own = each.settings
            if own.fit == "crop" and own.shape and not (own.transform or own.processor):
                with suppress(BadSample):
                    height, width = each.decode(each.values(sample)[0], sample.folder, needed=1).shape[:2]
                    ratio = width / height * own.shape[0] / own.shape[1]
                    yield "cropped", 1 - min(ratio, 1 / ratio)

    def findings(self, fields: Mapping[str, Any], split: str) -> Iterator[Finding]:
        for (name, kind), tally in self._by_kind.items():
            key, place, share = f"data.fields.{name}", tally.first or Place(), tally.affected / max(tally.rows, 1)
            if kind == "cut" and tally.affected:
                loses_stop = " An answer that is cut loses its stop token." if hasattr(fields[name], "stop_ids") else ""
                message = (
                    f"{tally.affected:,} of the {tally.rows:,} {split} rows that were loaded are "
                    "longer than max_length "
                    f"{fields[name].max_length:,}, by {tally.total / tally.affected:,.0f} tokens on "
                    f"average.{loses_stop}"
                )
                yield Finding(
                    "text-truncated", "warning" if share > 0.2 else "info", message, f"raise {key}.max_length.", *place
                )
            elif kind == "unknown" and tally.mean > 0.05:
                message = f'{tally.mean:.0%} of the tokens of "{name}" are unknown to its tokenizer.'
                fix = "use a model for this language, or check the source's `encoding`."
                yield Finding("tokens-unknown", "warning", message, fix, *place)
            elif kind == "unanswerable" and tally.affected:
                message = (
                    f"{share:.0%} of the {split} questions that were loaded have no answer in the "
                    "vocabulary, and count as misses."
                )
                fix = f"raise {key}.max_answers or lower its min_count, if the training split has these answers."
                yield Finding("answers-unknown", "warning" if share > 0.5 else "info", message, fix, *place)
            elif kind == "cropped" and tally.mean > 0.5:
                message = f'the centre crop of "{name}" discards {tally.mean:.0%} of an image on average.'
                fix = f"set {key}.fit to pad or stretch, or its size to [height, width]."
                yield Finding("crop-discards", "warning", message, fix, *place)


def label_findings(fields: Mapping[str, Field], rows: int, file: str) -> Iterator[Finding]:
    for name, each in fields.items():
        if isinstance(each, LabelField) and rows >= 20 and len(each.names) > 0.8 * rows and not each.settings.multi:
            message = f'"{name}" has {len(each.names):,} labels for {rows:,} rows, as an id or a free text would.'
            yield Finding("label-too-many", "warning", message, f"check data.fields.{name}.column.", file)
