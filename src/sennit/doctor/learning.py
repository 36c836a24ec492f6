"""Whether a trained model does better than one that gives every row the most frequent answer."""

from collections.abc import Iterator

from sennit.errors import Finding, Severity, plural
from sennit.tasks.base import Task
from sennit.training.evaluation import Evaluation

_FIX = (
    "see with `sennit show` that the inputs tell the labels apart. Then train for longer, try another optimizer.lr, or "
    "start from pretrained encoders."
)


def learning_findings(task: Task, result: Evaluation, split: str, is_trial: bool = False) -> Iterator[Finding]:
    """Yields a finding for each baseline that is not beaten. After a trial of a few steps they are only notes."""
    severity: Severity = "info" if is_trial else "warning"
    for baseline in task.majority_baselines(result.rows, result.metrics):
        is_quantity = baseline.metric == "mae"
        if baseline.majority_score == 1 and not is_quantity:  # Where one answer is always right, none can show more.
            continue
        rows, fix = plural(len(result.rows), f"{split} row"), baseline.fix or _FIX
        scores = (
            f"Its {baseline.metric} is {baseline.score:.3f}, and always saying {baseline.majority} "
            f"scores {baseline.majority_score:.3f}."
        )
        if baseline.only_prediction is not None:
            message = (
                f'the model predicts one class of "{baseline.target}": it says {baseline.only_prediction} '
                f"for all {rows}, which is no better than the majority. {scores}"
            )
            yield Finding("predicts-one-class", severity, message, fix)
        elif not baseline.is_beaten:
            usual = "median" if is_quantity else "majority"
            message = f'on {rows}, the model does no better than the {usual} of "{baseline.target}". {scores}'
            yield Finding("no-better-than-majority", severity, message, fix)
