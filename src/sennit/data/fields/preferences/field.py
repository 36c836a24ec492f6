"""Preference pairs. A pair is one sample, and two rows of its batch: the chosen answer, and then the rejected one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from os.path import commonprefix
from typing import Any

import numpy as np
import torch

from sennit.batch import IGNORE
from sennit.data.fields import defaults
from sennit.data.fields.base import Item
from sennit.data.fields.chat import rows
from sennit.data.fields.chat.conversations import Conversation, Message, Turn
from sennit.data.fields.chat.dialect import Dialect
from sennit.data.fields.chat.encoding import Draft, Encoded
from sennit.data.fields.chat.field import ChatField
from sennit.data.fields.preferences import pairs
from sennit.data.fields.preferences.pairs import Pair, PairSettings, TextPair
from sennit.data.sample import Sample
from sennit.errors import BadSample, Place, note
from sennit.hashing import digest

_REJECTED = "rejected_"
"""Goes before the keys of the rejected row in an item."""
_ROWS_TO_DECIDE = 100


class PairField(ChatField):
    """Reads a prompt with a chosen and a rejected answer.

    `labels` mark the answers as TRL does, with what the template writes after the last stop token.
    """

    Settings = PairSettings
    settings: PairSettings
    expands = False
    truncation_note = "The two answers are then compared by their beginnings."
    _derived = tuple(name for name in ChatField._derived if name != "expands")

    def fit(self, surveys: list[Any], example: Sample | None) -> None:
        self.refuse_idle("response", "on pairs", "name the columns of the answers as `chosen` and `rejected`.")
        self.refuse_idle("split_answers", "on pairs")
        if self.settings.plain_text:
            self.refuse_idle("system", "on plain text", "keep one of `system` and `plain_text`.")
        super().fit(surveys, example)
        if self.settings.plain_text is None and example is not None:
            self.settings = self.settings.changed(plain_text=not self.settings.system and self._are_continued(example))

    def _are_continued(self, example: Sample) -> bool:
        """Tells whether the first rows are texts that go on, and says how strings will be read."""
        settings, seams = self.settings.changed(plain_text=True), []
        for row, record in islice(example.source.readable(), _ROWS_TO_DECIDE):
            with suppress(BadSample):
                pair = pairs.read(replace(example, row=row, loaded=record), settings, self.name)
                if isinstance(pair, TextPair):
                    seams.append(pair.has_seam)
        are_continued = 2 * sum(seams) > len(seams)
        if seams:
            how = "joined as they stand" if are_continued else "written as turns by the chat template, as in `sft`"
            other = "have the chat template write them" if are_continued else "join them as they stand, as TRL does"
            fix = f"to {other}, set data.fields.{self.name}.plain_text={str(not are_continued).lower()}."
            message = f"a prompt and its answers that are strings are {how}."
            note("pair-strings", message, fix, Place(example.source.name))
        return are_continued

    # The prompt, which is all that prediction, splitting and the comparison of splits look at.

    def _prompt(self, sample: Sample) -> Conversation | str:
        """A row for prediction need not have answers."""
        settings, record = self.settings, sample.record
        if not pairs.is_pair(record, settings.chosen, settings.rejected):
            found = rows.read(sample, settings, self.name, with_answer=False)
            if isinstance(found, Conversation) and settings.plain_text and pairs.is_one_string(found, sample, settings):
                return found.turns[0].content
            return found
        return pairs.read(sample, settings, self.name).prompt

    def conversation(self, sample: Sample) -> Conversation | str:
        prompt = self._prompt(sample)
        return prompt if isinstance(prompt, str) else self.with_images(prompt, sample)

    def answered(self, sample: Sample) -> Conversation | str:
        """The chosen answer is the reference."""
        pair = pairs.read(sample, self.settings, self.name)
        return pair.prompt if isinstance(pair, TextPair) else self._joined(pair.prompt, pair.chosen, sample)

    def _joined(self, prompt: Conversation, answer: tuple[Turn, ...], sample: Sample) -> Conversation:
        context = replace(prompt, turns=tuple(replace(turn, trained=False) for turn in prompt.turns))
        return self.with_images(context.followed_by(*answer), sample)

    def messages(self, sample: Sample) -> list[Message] | str:
        prompt = self._prompt(sample)
        return prompt if isinstance(prompt, str) else Dialect().messages(rows.under_settings(prompt, self.settings))

    def group(self, sample: Sample) -> str:
        """Pairs with one prompt stay on one side of a split."""
        with suppress(BadSample):
            return digest(self.texts(sample), self.files(sample))
        return defaults.group(self, sample)

    # Items.

    def load(self, sample: Sample) -> Item:
        if self.generating:
            return super().load(sample)
        chosen, rejected = (self._item(encoded, is_prompt=False) for encoded in self._encode_pair(sample))
        if np.array_equal(chosen["input_ids"], rejected["input_ids"]):
            message = f"the two answers differ only after max_length, which is {self.max_length:,} tokens."
            raise BadSample("pair-truncated", message, f"raise data.fields.{self.name}.max_length.")
        return chosen | {_REJECTED + key: array for key, array in rejected.items()}

    def _encode_pair(self, sample: Sample) -> list[Encoded]:
        pair = pairs.read(sample, self.settings, self.name)
        self._require_two_answers(pair)
        if isinstance(pair, TextPair):
            return self._encode_texts(pair, sample)
        drafts = [self._draft(pair.prompt, answer, sample) for answer in (pair.chosen, pair.rejected)]
        if drafts[0].rendered.text == drafts[1].rendered.text:
            message = "the two answers are the same once the chat template has written them."
            raise BadSample("pair-identical", message, "remove the row, or set the field's `reasoning` or `template`.")
        return [self._encoded(draft, sample) for draft in drafts]

    def _require_two_answers(self, pair: Pair | TextPair) -> None:
        if pair.chosen == pair.rejected:
            message = "the chosen and the rejected answer are the same, so neither can be preferred."
            raise BadSample("pair-identical", message, "correct one of them, or remove the row.")
        for column, answer in ((self.settings.chosen, pair.chosen), (self.settings.rejected, pair.rejected)):
            if not (answer.strip() if isinstance(answer, str) else _ends_in_an_answer(answer)):
                raise pairs.no_answer(column)

    def _draft(self, prompt: Conversation, answer: tuple[Turn, ...], sample: Sample) -> Draft:
        whole = self._joined(prompt, answer, sample)
        draft = self._encoder.literal(whole) if self.settings.literal else self._encoder.single(whole)
        *earlier, (start, _) = draft.rendered.answers
        return draft._replace(rendered=draft.rendered._replace(answers=[*earlier, (start, len(draft.rendered.text))]))

    def _encode_texts(self, pair: TextPair, sample: Sample) -> list[Encoded]:
        """Tokenises each text whole. Its answer starts at the first token that the prompt alone does not have."""
        self._name(pair.unused, sample)
        if self.processor:
            self.processor.refuse_placeholders([pair.prompt, pair.chosen, pair.rejected])
        if rows.image_values(sample, self.settings):
            message = "the row has images and plain texts, which have no turn to show them in."
            raise BadSample("chat-images", message, "give the prompt a column of its own, or write it as messages.")
        end = self._token("eos")
        texts = [pair.prompt + answer.removesuffix(end) + end for answer in (pair.chosen, pair.rejected)]
        prompt, *sides = map(self._ids, [pair.prompt, *texts])
        if sides[0] == sides[1]:
            message = "the two answers give the same tokens, so neither can be preferred."
            raise BadSample("pair-identical", message, "correct one of them, or remove the row.")
        start = max(1, len(commonprefix([prompt, *sides])))  # noqa: RUF071 - These are no paths.
        return [Encoded(np.array(ids, np.int64), np.arange(len(ids)) >= start, {}, "") for ids in sides]

    def _ids(self, text: str) -> list[int]:
        ids = self.tokenizer.whole.encode(text).ids
        return ids[1:] if ids[:2] == [self.tokenizer.ids["bos"]] * 2 else ids

    def batch_rows(self, item: Item) -> list[Item]:
        chosen = {key: array for key, array in item.items() if not key.startswith(_REJECTED)}
        rejected = {key.removeprefix(_REJECTED): array for key, array in item.items() if key not in chosen}
        return [chosen, rejected] if rejected else [chosen]

    def collate(self, items: Sequence[Item]) -> dict[str, torch.Tensor]:
        return super().collate([row for item in items for row in self.batch_rows(item)])

    def _tokens(self, item: Item) -> int:
        return sum(len(row["input_ids"]) for row in self.batch_rows(item))

    def measure(self, samples: Sequence[Sample]) -> list[list[int]]:
        return [[0 if isinstance(item, BadSample) else self._tokens(item)] for item in self.load_many(samples)]

    def tokens_cut(self, sample: Sample, item: Item) -> int:
        if self.generating or all(len(row["input_ids"]) < self.max_length for row in self.batch_rows(item)):
            return 0
        return sum(map(self._length, self._encode_pair(sample))) - self._tokens(item)

    def describe(self, sample: Sample, item: Item) -> dict[str, object]:
        """Shows the chosen row whole, and the rejected one from where its answer starts."""
        shown: dict[str, Any] = super().describe(sample, item)
        for row in self.batch_rows(item)[1:]:
            shown["rejected"] = {"ids": row["input_ids"].tolist(), "trained": (row["labels"] != IGNORE).tolist()}
            _, *answer = self._runs(row)
            shown["runs"] += [{"text": "\n[rejected] ", "role": "plain"}, *answer]
        return shown


def _ends_in_an_answer(turns: tuple[Turn, ...]) -> bool:
    return turns[-1].role == "assistant" and not turns[-1].is_empty
