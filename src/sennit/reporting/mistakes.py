"""Single rows of a scored split: its mistakes, what a retrieval found, and what a language model wrote."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from sennit.data.loading.samples import Samples
from sennit.data.sample import Sample
from sennit.errors import redacted
from sennit.metrics.base import Rows
from sennit.metrics.rows import EvaluationRow
from sennit.reporting.cards import Card, sample_cards
from sennit.reporting.cells import cells_of
from sennit.tasks import Task
from sennit.tasks.answer_scoring import Answer

_CARDS, _QUERIES, _NEIGHBOURS, _MOST_ROWS, _MOST_CHOICES = 12, 6, 5, 1000, 50
_MOST_CHARACTERS = 2_000_000


@runtime_checkable
class FindsNeighbours(Protocol):
    def neighbours(self, rows: Rows, queries: Rows, count: int) -> list[list[tuple[int, bool]]]: ...


class Table(NamedTuple):
    """Holds rows that the page lets its reader filter and save."""

    columns: list[str]
    rows: list[list[str]]
    total: int
    choices: dict[int, list[str]]
    """The values of each column that has few, by its number."""


def worst_first(rows: Rows) -> Rows:
    """Of a row with several targets, gives the part of the first one that is wrong."""
    wrong = []
    for row in rows:
        parts = [part for part in (row.parts or {}).values() if part.expected is not None] or [row]
        if part := next((part for part in parts if part.score is not None and part.score < 0.5), None):
            wrong.append(row if part is row else _without_arrays(part, row.id))
    return sorted(wrong, key=lambda row: (-(row.rank or row.confidence or 0), row.score))


def _without_arrays(part: EvaluationRow, number: int) -> EvaluationRow:
    return replace(part, id=number, output=None, target=None, prediction=None)


def mistake_cards(samples: Samples, wrong: Rows) -> list[Card]:
    """Shows the worst row of each group, since one hard picture could otherwise fill every card."""
    by_group: dict[int, EvaluationRow] = {}
    for row in wrong:
        by_group.setdefault(row.id if row.cluster is None else row.cluster, row)
    worst = {row.id: row for row in list(by_group.values())[:_CARDS]}
    cards = [card | {"verdict": worst[card["id"]]} for card in _cards(samples, list(worst))]
    for card in cards:
        if (retrieved := card["verdict"].retrieved) is not None:
            card["instead"] = _cards(samples, [retrieved])
    return cards


def mistake_table(samples: Samples, wrong: Rows) -> Table:
    records = []
    for row, (sample, cells) in zip(wrong, cells_of(samples, wrong[:_MOST_ROWS]), strict=False):
        confidence = None if row.confidence is None else f"{row.confidence:.3f}"
        facts = {"expected": row.expected, "predicted": row.predicted, "confidence": confidence, "rank": row.rank}
        record = {"row": _place(sample)} | {key: redacted(str(fact)) for key, fact in facts.items() if fact is not None}
        taken = {"row", *facts}
        records.append(record | {f"input_{column}" if column in taken else column: cells[column] for column in cells})
    return _table(records, len(wrong), ("expected", "predicted"))


def answer_table(answers: Sequence[Answer]) -> Table:
    records = []
    for answer in answers[:_MOST_ROWS]:
        question, row = answer.question, answer.row
        texts = {"prompt": question.prompt.turns[-1].text, "reference": row.expected, "answer": row.predicted}
        record = {"row": _place(question.sample)} | {key: redacted(text or "") for key, text in texts.items()}
        records.append(record | {"stopped": "yes" if row.stopped else "no"})
    return _table(records, len(answers), ("stopped",))


def retrievals(task: Task, samples: Samples, rows: Rows) -> list[Card]:
    """Returns queries from all over the split, each with what it `found`."""
    if not isinstance(task, FindsNeighbours):
        return []
    queries, shown = rows[:: -(-len(rows) // _QUERIES)], []
    for query, nearest in zip(queries, task.neighbours(rows, queries, _NEIGHBOURS), strict=True):
        is_right = dict(nearest)
        found = [card | {"is_right": is_right[card["id"]]} for card in _cards(samples, list(is_right))]
        shown += [card | {"rank": query.rank, "found": found} for card in _cards(samples, [query.id])]
    return shown


def _cards(samples: Samples, ids: list[int]) -> list[Card]:
    return sample_cards(samples, ids, with_targets=False) if ids else []


def _place(sample: Sample) -> str:
    file, line = Path(redacted(sample.place.file or "")).name, sample.place.line
    return f"{file}:{line}" if line else file


def _table(records: list[dict[str, str]], total: int, filtered: Sequence[str]) -> Table:
    columns, rows, room = list(dict.fromkeys(key for record in records for key in record)), [], _MOST_CHARACTERS
    for record in records:
        rows.append([record.get(column, "") for column in columns])
        if (room := room - sum(map(len, rows[-1]))) < 0:
            break
    values = {at: sorted({row[at] for row in rows}) for at, column in enumerate(columns) if column in filtered}
    return Table(columns, rows, total, {at: seen for at, seen in values.items() if 1 < len(seen) <= _MOST_CHOICES})
