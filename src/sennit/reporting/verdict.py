"""The sentences that a report opens with: the score, a trivial baseline, overfitting, and why the run ended."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from sennit.errors import plural
from sennit.experiment.assembly import Experiment
from sennit.reporting.charts import history_points
from sennit.reporting.comparison import main_metric
from sennit.reporting.pages import number_text
from sennit.training.evaluation import Evaluation

Summary = Mapping[str, Any]

_FEW_GROUPS = 30
_MOST_BASELINES = 6
_A_RISE, _A_FALL, _NOISE = 1.1, 0.98, 0.01
"""A val loss has risen if it is a tenth and 0.01 above its lowest, and still falls if it has just lost 2%."""


class Sentence(NamedTuple):
    topic: str
    text: str
    is_warning: bool = False


def baselines_of(experiment: Experiment, result: Evaluation) -> list[dict[str, Any]]:
    """Returns what a model that ignores its input would score, for the summary: the majority, or else guessing."""
    baselines = []
    for name, part in result.parts.items():
        task, of_set = experiment.parts[name].task, f"{name}/" * bool(name)
        majorities = task.majority_baselines(part.rows, part.metrics)
        for found in majorities:
            target = f"{found.target} " * (len(majorities) > 1)
            about = {"way": f"always saying {found.majority}", "metric": of_set + target + found.metric}
            scores = {"baseline": found.majority_score, "model": found.score, "is_beaten": bool(found.is_beaten)}
            baselines.append(about | scores)
        for metric, chance in ({} if majorities else task.chance_scores(part.rows)).items():
            if (score := part.metrics.get(metric)) is not None:
                is_beaten = score > chance if part.measurements[metric].metric.higher_is_better else score < chance
                scores = {"baseline": chance, "model": score, "is_beaten": bool(is_beaten)}
                baselines.append({"way": "guessing", "metric": of_set + metric} | scores)
    return baselines


def verdict(summary: Summary, history: Sequence[Summary]) -> list[Sentence]:
    splits = [split for split in ("test", "val") if split in summary.get("metrics", {})]
    sentences = [_score(summary, split) for split in splits]
    if not splits:
        sentences.append(Sentence("Score", "There is none, since no rows were held out. Set data.val=10%.", True))
    baselines = (sentence for split in splits[:1] for sentence in _baselines(summary, split))
    return [*sentences, *baselines, _overfitting(summary, history), _ending(summary)]


def _score(summary: Summary, split: str) -> Sentence:
    name, scores = main_metric(summary)[0], summary["metrics"][split]
    name = name if name in scores else "loss"
    rows, groups = (summary.get(key, {}).get(split) for key in ("rows", "groups"))
    is_grouped = bool(rows and groups < rows)
    text = f"{name} is {number_text(scores.get(name))}"
    text += f" on {plural(rows, 'row')}" * bool(rows) + (f" in {plural(groups, 'group')}." if is_grouped else ".")
    if (interval := summary["intervals"][split].get(name)) and interval[0] < interval[1]:
        text += f" On more data like this it would likely be {number_text(interval[0])} to {number_text(interval[1])}."
    for added in summary.get("monitor", {}).get("added", ()):
        text += f" {added} is {number_text(scores[added])}." if added != name and added in scores else ""
    if is_small := bool(groups and groups < _FEW_GROUPS):
        text += f" So few {'groups' if is_grouped else 'rows'} say little. Hold out more before you rely on it."
    return Sentence(f"Score on {split}", text, is_small)


def _baselines(summary: Summary, split: str) -> Iterator[Sentence]:
    for found in summary.get("baselines", {}).get(split, ())[:_MOST_BASELINES]:
        text = (
            f"On {split}, {found['way']} gets {found['metric']} {number_text(found['baseline'])}. "
            f"The model gets {number_text(found['model'])}{'.' if found['is_beaten'] else ', which is no better.'}"
        )
        yield Sentence("Baseline", text, not found["is_beaten"])


def _overfitting(summary: Summary, history: Sequence[Summary]) -> Sentence:
    val, train = (history_points(history, split, "loss") for split in ("val", "train"))
    if len(val) < 2:
        cause = "val was scored only once. Lower trainer.eval_every" if val else "there are no scores on val"
        return Sentence("Overfitting", f"It cannot be told, since {cause}.")
    (lowest_step, lowest), (last_step, last) = min(val, key=lambda point: point[1]), val[-1]
    if last <= max(_A_RISE * lowest, lowest + _NOISE):
        if last < _A_FALL * val[-2][1] and last == lowest:
            return Sentence("Overfitting", "No sign of it. The loss on val was still falling at the end.")
        return Sentence("Overfitting", f"No sign of it. The loss on val has levelled off near {number_text(lowest)}.")
    rise = f"The loss on val rose from {number_text(lowest)} at step {lowest_step:,} to {number_text(last)}"
    kept = f"The model of step {summary['best_step']:,} was kept." if summary.get("best_step") else ""
    # Over as many steps as lie between two evaluations, since one step's loss is noisy.
    width = val[1][0] - val[0][0]
    then, now = ([loss for step, loss in train if end - width < step <= end] for end in (lowest_step, last_step))
    if then and now and fmean(now) >= fmean(then):
        text = f"{rise}, and so did the training loss. That is not overfitting: try a lower optimizer.lr. {kept}"
        return Sentence("Overfitting", text, True)
    return Sentence("Overfitting", f"Yes. {rise} as training went on. {kept}", True)


def _ending(summary: Summary) -> Sentence:
    step, total = summary.get("step") or 0, summary["total_steps"]
    when = f"after step {step:,} of {total:,}"
    if summary["status"] != "finished":
        states = {"running": "It has not ended, or it was killed", "interrupted": "It was stopped by a signal"}
        text = f"{states.get(summary['status'], 'It failed')}. The same command resumes it {when}."
        return Sentence("End", text, True)
    if step >= total:
        return Sentence("End", f"It made all of its {plural(total, 'step')}.")
    if reached := summary.get("reached"):
        goal = " and ".join(f"{name} {value:g}" for name, value in reached.items())
        return Sentence("End", f"It stopped {when}, having reached {goal} on val (trainer.stop_at).")
    if summary.get("stopped_early"):
        return Sentence("End", f"It stopped {when}, since val was no longer getting better (trainer.patience).")
    return Sentence("End", f"trainer.time_limit ended it {when}. The same command goes on from there.", True)
