"""The few prompts whose answers are shown before and after tuning. The summary keeps them, so a resume does too."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import Any

from sennit.errors import Place, log, printable, quote, redacted
from sennit.tasks.answer_scoring import Answer
from sennit.tasks.questions import Question
from sennit.training.generation import generate_answers
from sennit.training.trainer import Trainer

Example = dict[str, Any]

_SHOWN_OF_A_KIND = 3
_LOGGED_CHARACTERS = 200


def _shown(questions: Sequence[Question]) -> list[Question]:
    kinds = groupby(questions, lambda question: question.wants_calls)
    return [question for _, of_kind in kinds for question in islice(of_kind, _SHOWN_OF_A_KIND)]


def _example(answer: Answer, when: str) -> Example:
    question, sample = answer.question, answer.question.sample
    return {
        "key": question.key,
        "sample": sample.id,
        "file": redacted(sample.place.file or ""),
        "line": sample.place.line,
        "prompt": question.prompt.turns[-1].text,
        "reference": answer.row.expected,
        when: answer.row.predicted,
    }


def record_untuned_answers(trainer: Trainer) -> None:
    """Before the first step, answers the prompts to show, and tries the metrics on them. All ranks must call it."""
    scoring, prefetcher = trainer.task.answer_scoring, trainer.prefetchers.get("val", trainer.prefetchers.get("test"))
    if scoring is None or prefetcher is None or trainer.state.step:
        return
    questions = _shown(scoring.questions(prefetcher.samples, is_required=True))
    answers = generate_answers(trainer.engine, trainer.task, prefetcher, questions, trainer.micro_batch_size)
    with suppress(ValueError):  # Libraries raise it for too few rows.
        scoring.measurements(answers)
    examples = [_example(answer, "before") for answer in answers]
    trainer.ranks.on_first(lambda: trainer.folder.update(examples=examples))
    log_examples(examples)


def examples_of(answers: Sequence[Answer], when: str = "after", earlier: Sequence[Example] = ()) -> list[Example]:
    """Returns the prompts to show with their answers, and with what `earlier` has of the same prompts."""
    stored = {example["key"]: example for example in earlier}
    keys = stored.keys() & {answer.question.key for answer in answers}
    keys = keys or {question.key for question in _shown([answer.question for answer in answers])}
    shown = [answer for answer in answers if answer.question.key in keys]
    return [stored.get(answer.question.key, {}) | _example(answer, when) for answer in shown]


def log_examples(examples: Sequence[Example]) -> None:
    for example in examples:
        lines = [f"{Place(example['file'], example['line'])}"]
        for label in ("prompt", "reference", "before", "after", "answer"):
            if label in example:
                lines.append(f"  {label + ':':<11}{quote(example[label], _LOGGED_CHARACTERS)}")
        log.info("%s", printable("\n".join(lines)))
