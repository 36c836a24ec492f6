"""Scores what a language model writes. The trainer has the questions answered, and this turns answers into metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from sennit.data.fields.chat import call_syntax
from sennit.data.fields.chat.call_syntax import CallSyntax
from sennit.data.fields.chat.conversations import END_THINK, Conversation, ToolCall, Turn
from sennit.data.fields.chat.dialect import ANSWER, QUESTION, THOUGHTFUL, TOOL
from sennit.data.fields.chat.field import ChatField
from sennit.data.loading.samples import Samples
from sennit.errors import BadSample, ConfigError, Finding, Place, announce, listing, quote
from sennit.metrics.base import Measurement, Metric
from sennit.metrics.generated import Stopped
from sennit.metrics.rows import EvaluationRow
from sennit.tasks import questions
from sennit.tasks.questions import Question


@dataclass(frozen=True)
class Answer:
    question: Question
    row: EvaluationRow
    """What metrics read. `predicted` is all that the model wrote, and `expected` the first reference."""


class AnswerReader:
    """Takes an answer apart, as one field's template writes it."""

    def __init__(self, chat: ChatField) -> None:
        self._chat = chat

    @cached_property
    def _end_of_reasoning(self) -> str:
        try:
            written = self._chat.written(Conversation((QUESTION,)), THOUGHTFUL)
        except BadSample:
            return END_THINK
        closing = written.partition(THOUGHTFUL.reasoning)[2].partition(ANSWER.content)[0].strip()
        return closing or END_THINK

    @cached_property
    def _syntax(self) -> CallSyntax:
        example = Turn("assistant", tool_calls=(call_syntax.EXAMPLE,))
        written = self._chat.written(Conversation((QUESTION,), (TOOL,)), example)
        if syntax := CallSyntax.of(written):
            return syntax
        message = f"tool calls cannot be scored, since the chat template writes one as {quote(written, 200)}."
        raise ConfigError("metric-unfit", message, f"set data.fields.{self._chat.name}.template=chatml-tools.")

    @property
    def reads_calls(self) -> bool:
        try:
            return bool(self._syntax)
        except (ConfigError, BadSample):
            return False

    def text(self, response: str) -> str:
        """Returns an answer without its reasoning."""
        return response.rpartition(self._end_of_reasoning)[2].strip()

    def calls(self, response: str) -> tuple[ToolCall, ...]:
        return self._syntax.calls(self.text(response))

    def reference_calls(self, prompt: Conversation, reference: Turn) -> tuple[ToolCall, ...]:
        """Returns calls as they read once the template has written them, since some syntaxes keep no types."""
        calls = self.calls(self._chat.written(prompt, reference))
        if list(map(_outline, calls)) != list(map(_outline, reference.tool_calls)):
            message = "its tool call cannot be read back from what the chat template makes of it."
            raise BadSample("chat-template", message, "use plain words as the names of tools and arguments.")
        return calls


def _outline(call: ToolCall) -> tuple[str, set[str]]:
    return call.name, set(call.arguments)


class AnswerScoring:
    """Holds the metrics of a task that need generated answers. `field` is the name of its chat field."""

    def __init__(self, field: str, metrics: Mapping[str, Metric], most_rows: int | None) -> None:
        self._field, self._most_rows = field, most_rows
        self._wants_calls = {name: metric.of_tool_calls for name, metric in metrics.items()}
        self.metrics = dict(metrics) | {"stopped": metrics.get("stopped", Stopped())}
        self._questions: WeakKeyDictionary[Samples, list[Question]] = WeakKeyDictionary()
        self._readers: dict[ChatField, AnswerReader] = {}

    @classmethod
    def of(cls, field: str, metrics: Mapping[str, Metric], most_rows: int | None) -> "AnswerScoring | None":
        """Returns None unless one of the metrics needs generation."""
        generated = {name: metric for name, metric in metrics.items() if metric.needs_generation}
        return cls(field, generated, most_rows) if generated else None

    def questions(self, samples: Samples, is_required: bool = False) -> list[Question]:
        """Returns a split's questions. With `is_required`, a metric for which it has none is an error."""
        if samples not in self._questions:
            chosen = []
            for wants_calls in sorted(set(self._wants_calls.values())):
                found = questions.choose(samples, self._field, wants_calls, self._most_rows)
                if not found:
                    self._report_none(samples, wants_calls, is_required)
                chosen += found
            self._questions[samples] = chosen
        return self._questions[samples]

    def _report_none(self, samples: Samples, wants_calls: bool, is_required: bool) -> None:
        names = listing(name for name, of_calls in self._wants_calls.items() if of_calls == wants_calls)
        message = (
            f"has no row with a prompt and {'a tool call' if wants_calls else 'a text as its answer'}, for {names}."
        )
        fix, place = "give it such rows, or remove that from task.metrics.", Place(samples.sources[0].name)
        if is_required:
            raise ConfigError("metric-unfit", message, fix, place)
        announce(Finding("metric-unfit", "warning", message, fix, *place))

    def row(self, question: Question, response: str, stopped: bool) -> EvaluationRow:
        """Returns what metrics read of one answer. It raises BadSample if the references cannot be compared."""
        reader = self._readers.setdefault(question.chat, AnswerReader(question.chat))
        row = EvaluationRow(id=question.sample.id, predicted=response, stopped=stopped)
        if question.wants_calls:
            row.prediction = reader.calls(response)
            row.target = tuple(reader.reference_calls(question.prompt, turn) for turn in question.references)
            row.expected = reader.text(question.chat.written(question.prompt, question.references[0]))
        else:
            row.prediction, row.target = reader.text(response), tuple(turn.content for turn in question.references)
            row.expected = question.references[0].content
        return row

    def measurements(self, answers: Sequence[Answer]) -> dict[str, Measurement]:
        """Measures each metric on the answers of its kind. It has no value if there are none."""
        measured = {}
        for name, metric in self.metrics.items():
            kinds = (False, True) if isinstance(metric, Stopped) else (metric.of_tool_calls,)
            rows = [answer.row for answer in answers if answer.question.wants_calls in kinds]
            measured[name] = Measurement.of(name, metric, rows) if rows else Measurement(metric, rows, None)
        return measured
