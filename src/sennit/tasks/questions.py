"""Chooses the prompts of a split that a model is to answer, each with all of its references.

Rows that have the same prompt and images, as an image's captions do, are one question. Those with the lowest hashes
are taken, so the choice depends on the rows' content alone, and a larger one holds every smaller one.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from sennit.data.fields.chat.conversations import Conversation, Turn
from sennit.data.fields.chat.field import ChatField
from sennit.data.loading.samples import Samples
from sennit.data.sample import Sample
from sennit.errors import BadSample
from sennit.hashing import digest


@dataclass(frozen=True)
class Question:
    key: str
    """The hash of the prompt and its images."""
    sample: Sample
    """The first of its rows."""
    chat: ChatField
    """The field as that row's source reads it."""
    prompt: Conversation
    references: tuple[Turn, ...]

    @property
    def wants_calls(self) -> bool:
        return bool(self.references[0].tool_calls)


def choose(samples: Samples, name: str, wants_calls: bool, most: int | None) -> list[Question]:
    """Returns questions that the field `name` answers with a text, or with calls, in the order of their hashes."""
    rows_by_key: dict[str, list[int]] = defaultdict(list)
    for sample in _first_samples(samples):
        with suppress(BadSample):  # The pass that measures the loss names the row.
            if question := _question(samples, sample, name, wants_calls):
                rows_by_key[question.key].append(sample.id)
    chosen = []
    for key in heapq.nsmallest(most or len(rows_by_key), rows_by_key):
        rows = [_question(samples, sample, name, wants_calls) for sample in samples.pick(rows_by_key[key])]
        first, *others = filter(None, rows)
        chosen.append(replace(first, references=sum((other.references for other in others), first.references)))
    return chosen


def _first_samples(samples: Samples) -> Iterator[Sample]:
    """Yields one sample for each row."""
    for number in range(len(samples)):
        (sample,) = samples.pick([number])
        if sample.part == 0:
            yield sample


def _question(samples: Samples, sample: Sample, name: str, wants_calls: bool) -> Question | None:
    """Asks for a row's first call, or for its last answer that is a text."""
    chat = samples.variants[sample.origin][name]
    assert isinstance(chat, ChatField)
    conversation = chat.answered(sample)
    if isinstance(conversation, str):
        return None
    turns = conversation.turns
    answers = [index for index in conversation.answers if index and not turns[index].is_empty]
    fitting = [index for index in answers if bool(turns[index].tool_calls) == wants_calls]
    if not fitting:
        return None
    index = fitting[0 if wants_calls else -1]
    prompt = conversation.before(index)
    said = [(turn.role, turn.text, turn.tool_calls) for turn in prompt.turns]
    key = digest(said, prompt.tools, prompt.arguments, chat.files(sample))
    listed = tuple(Turn("assistant", text) for text in chat.listed_answers(sample))
    return Question(key, sample, chat, prompt, listed or (turns[index],))
