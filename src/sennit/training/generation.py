"""Has a model answer questions. It decodes without sampling, so ranks and batch sizes do not change an answer.

Ranks that each hold the whole model share the questions. Under FSDP every layer is gathered for every token, so all
ranks answer the same batches, and thereby stay in step.
"""

from collections.abc import Sequence

import torch

from sennit.batch import Batch
from sennit.data.fields.base import Item
from sennit.data.loading.prefetcher import Prefetcher
from sennit.errors import BadSample, Finding, announce, grouped
from sennit.memory import is_out_of_memory
from sennit.metrics.rows import EvaluationRow
from sennit.progress import Progress
from sennit.tasks.answer_scoring import Answer
from sennit.tasks.base import Task
from sennit.tasks.questions import Question
from sennit.training.engine import Engine

_USUAL_BATCH_SIZE = 16
_WITHOUT_SAMPLING = {"temperature": 0, "top_p": None, "top_k": None}

Outcome = EvaluationRow | Finding
"""An answer, or why its question was left out."""


def generate_answers(
    engine: Engine, task: Task, prefetcher: Prefetcher, questions: Sequence[Question], micro_batch_size: int | None
) -> list[Answer]:
    """Returns the answers in the order of the questions, and names those that cannot be asked. All ranks call it."""
    ranks = engine.ranks
    if engine.is_sharded:
        # FSDP takes the module that runs first for its root, and generation skips that one.
        with engine.evaluating():
            engine(prefetcher.filler)
    # Prompts of like length share a batch.
    order = sorted(range(len(questions)), key=lambda number: -_characters(questions[number]))
    share = order if engine.is_sharded else order[ranks.rank :: ranks.size]
    size = micro_batch_size or prefetcher.batching.batch_size or _USUAL_BATCH_SIZE

    def answer_share() -> dict[int, Outcome]:
        found = _outcomes(engine, task, [questions[number] for number in share], size)
        return dict(zip(share, found, strict=True))

    outcomes = {number: outcome for part in ranks.together(answer_share) for number, outcome in part.items()}
    answers, left_out = [], []
    for number, question in enumerate(questions):
        if isinstance(outcome := outcomes[number], Finding):
            left_out.append(outcome)
        else:
            answers.append(Answer(question, outcome))
    for finding in grouped(left_out):
        announce(finding)
    return answers


def _characters(question: Question) -> int:
    return sum(len(turn.text) for turn in question.prompt.turns) + len(str(question.prompt.tools))


def _outcomes(engine: Engine, task: Task, questions: Sequence[Question], size: int) -> list[Outcome]:
    """Batches shrink if memory runs out."""
    outcomes: list[Outcome] = []
    with engine.generating(), Progress("Generating", len(questions)) as progress:
        while some := questions[len(outcomes) : len(outcomes) + size]:
            try:
                outcomes += _batch_outcomes(engine, task, some)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or size == 1 or engine.is_sharded:
                    raise
            else:
                progress.advance(len(some))
                continue
            engine.compute.release_memory()
            size //= 2
    return outcomes


def _batch_outcomes(engine: Engine, task: Task, questions: Sequence[Question]) -> list[Outcome]:
    assert task.answer_scoring
    outcomes: dict[int, Outcome] = {}
    items = {}
    for number, question in enumerate(questions):
        try:
            items[number] = _prompt_item(question)
        except BadSample as bad:
            outcomes[number] = _left_out(question, bad)
    asked = [questions[number] for number in items]
    results = []
    if asked:
        batch = _collated(asked, list(items.values()), engine.compute.device)
        results = task.predict(engine.model, batch, **_WITHOUT_SAMPLING)
    for number, question, result in zip(items, asked, results, strict=True):
        try:
            outcomes[number] = task.answer_scoring.row(question, result["response"], result["stopped"])
        except BadSample as bad:
            outcomes[number] = _left_out(question, bad)
    return [outcomes[number] for number in range(len(questions))]


def _prompt_item(question: Question) -> Item:
    chat = question.chat
    item = chat.prompt_item(question.prompt, question.sample)
    if (length := len(item["input_ids"])) > chat.max_length:
        message = f"its prompt has {length:,} tokens, and max_length is {chat.max_length:,}."
        raise BadSample("chat-truncated", message, f"raise data.fields.{chat.name}.max_length.")
    return item


def _collated(questions: Sequence[Question], items: Sequence[Item], device: torch.device) -> Batch:
    chat = questions[0].chat.for_prediction()
    batch = Batch({}, [question.sample for question in questions])
    for key, tensor in chat.collate(items).items():
        batch[chat.key(key)] = tensor
        batch.shapes[chat.key(key)] = [getattr(item.get(key), "shape", None) for item in items]
    return batch.to(device)


def _left_out(question: Question, bad: BadSample) -> Finding:
    cause = bad.findings[0]
    message = f"no generated answer is scored for this row: {cause.message}"
    return Finding("answer-unscored", "warning", message, cause.fix, *question.sample.place)
