"""The record that evaluation keeps of each sample."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from sennit.metrics.spool import Spool, Spooled


class _Spoolable:
    """Describes a field whose array may be in a spool, and is then read back each time that it is asked for."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = f"_{name}"

    def __get__(self, row: object, owner: type | None = None) -> Any:
        value = getattr(row, self._attribute, None)
        return value.read() if isinstance(value, Spooled) else value

    def __set__(self, row: object, value: Any) -> None:
        setattr(row, self._attribute, value)


@dataclass(eq=False, kw_only=True)
class EvaluationRow:
    """Holds what a model made of one sample.

    A task fills the fields that it can, and metrics and the report read them.

    Values are plain Python or NumPy. A large array in `output`, `target` or `prediction` is kept on disk.
    """

    id: int = -1
    """The sample's number in its split, which evaluation sets."""
    cluster: int | None = None
    """The same for the rows of one picture, document or `data.group_by`. It is set before intervals are made."""
    output: _Spoolable = _Spoolable()
    """What the model gave, before any decision. From `classify` it is the probability of each class."""
    target: _Spoolable = _Spoolable()
    """The truth: a class's number, a 0 or 1 for each label, a quantity, or the answers that people gave."""
    prediction: _Spoolable = _Spoolable()
    """The model's decision: a class's number, a boolean for each label, a quantity, or an answer."""
    bounds: tuple[float, float] | None = None
    """The ends of a quantity's prediction interval."""
    has_unknown_label: bool = False
    """Whether the truth holds a label that the model cannot give."""
    score: float | None = None
    """How right the model was, from 0 to 1. The report counts less than 0.5 as a mistake."""
    expected: str | None = None
    """The truth in words, for the report."""
    predicted: str | None = None
    """The decision in words, for the report."""
    confidence: float | None = None
    """The probability that the model gave its decision."""
    group: str = ""
    """The kind of sample, where a metric is also given for each kind."""
    tokens: int | None = None
    """How many tokens the model had to predict."""
    hits: int | None = None
    """How many of those it got right."""
    token_loss: float | None = None
    """The sum of their cross-entropies."""
    stopped: bool | None = None
    """Whether a generated answer ended by itself."""
    rank: int | None = None
    """The place of the first right candidate in a retrieval, from 1."""
    retrieved: int | None = None
    """The `id` of the sample whose candidate came first."""
    rewards: tuple[float, float] | None = None
    """Those of a pair's chosen and rejected answer."""
    parts: Mapping[str, "EvaluationRow"] | None = None
    """A row for each target, by name, where a task has several."""
    extra: Any = None
    """Anything else that the task's own metrics need."""

    def part(self, name: str) -> "EvaluationRow":
        """Returns the row of one target, which is this row where the task has no other."""
        return self.parts[name] if self.parts else self

    def filled(self) -> list[str]:
        """Returns the names of the fields that hold a value."""
        return [field.name for field in fields(self) if getattr(self, field.name) is not field.default]

    def move_to(self, spool: Spool) -> None:
        """Moves the large arrays to the spool, so that a split's rows fit in memory."""
        self.output = spool.kept(self.output)
        self.target = spool.kept(self.target)
        self.prediction = spool.kept(self.prediction)
        for part in (self.parts or {}).values():
            part.move_to(spool)
