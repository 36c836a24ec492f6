"""Ranks rows by how firmly a model that has not seen them disagrees with their label."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sennit.api.outputs import Output
from sennit.api.results import write_results
from sennit.auditing import duplicates, opinions
from sennit.auditing.opinions import Opinions
from sennit.config.loading import ConfigLike
from sennit.data.fields.targets.answers import AnswersField
from sennit.data.fields.targets.label import LabelField
from sennit.data.fields.targets.quantity import TargetField
from sennit.data.loading.samples import Samples
from sennit.data.sample import Sample
from sennit.data.sources.frames import as_data_frame
from sennit.doctor.report import Report, listening
from sennit.errors import ConfigError, log, note, plural, redacted_tree
from sennit.experiment.assembly import Experiment, build_experiment, build_task
from sennit.experiment.config import configure
from sennit.experiment.data import load_data
from sennit.experiment.schema import SPLITS, SetsSettings, is_share
from sennit.experiment.stored_config import read_config_or_run
from sennit.files import display
from sennit.reporting.cards import sample_cards
from sennit.reporting.pages import write_page
from sennit.tasks import Task

_SHOWN = 100
_MARK = '<meta name="generator" content="sennit audit">'


@dataclass
class _Suspect:
    samples: Samples
    sample: Sample
    row: dict[str, Any]
    twin: "_Suspect | None" = None


def audit(
    config: ConfigLike,
    *overrides: str,
    output: str | os.PathLike[str] | None = None,
    folds: int = 5,
    as_frame: bool = False,
) -> Any:
    """Returns a row for each label in the data, the likeliest to be wrong first.

    `output` names a table to write, which gets a page with pictures beside it, or an .html file for the page alone.
    """
    if folds < 2:
        raise ConfigError("config-value", f"an audit needs 2 folds or more, and has {folds}.", "raise the number.")
    stated, tree = read_config_or_run(config, overrides)
    if isinstance(stated, SetsSettings):
        fix = "audit each set from a config of its own, with its `task` and `data` at the top level."
        raise ConfigError("config-value", "an audit takes one task, and this config has `sets`.", fix)
    if output:
        Output(Path(output)).apart_from_config(stated, tree)
    # A share would only take rows from those that each fold learns from.
    whole = stated.data.model_copy(update={split: None for split in SPLITS if is_share(getattr(stated.data, split))})
    with listening(Report(), stated.accept), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(stated.seed)
        data = load_data(configure(stated.model_copy(update={"data": whole}), tree))
        experiment = build_experiment(data, build_task(data))
        _require_auditable(experiment)
        source = opinions.from_features if opinions.has_fixed_features(experiment) else opinions.from_runs
        suspects = [suspect for found in source(experiment, folds) for suspect in _suspects(found)]
    suspects.sort(key=lambda suspect: -suspect.row["score"])
    _find_twins(suspects)
    rows = redacted_tree([{"rank": rank, **suspect.row} for rank, suspect in enumerate(suspects, 1)])
    if output:
        _write(Path(output), rows, suspects)
    return as_data_frame(rows) if as_frame else rows


def _require_auditable(experiment: Experiment) -> None:
    if type(experiment.task).head_targets is Task.head_targets:
        message = f"the task {experiment.settings.task.type} has no labels to audit."
        raise ConfigError("config-value", message, "give a config whose task is classify, vqa or regress.")
    if "train" not in experiment.splits or any(found.count is None for found in experiment.samples_by_split.values()):
        raise ConfigError("config-value", "an audit needs data.train, and no stream.", "name files without `stream`.")


def _suspects(found: Opinions) -> Iterator[_Suspect]:
    field = found.samples.fields[found.head]
    target = found.head if found.column is None else field.columns()[found.column]
    for sample, given, expected in zip(found.picked, found.given.numpy(), found.expected.double().numpy(), strict=True):
        if isinstance(field, TargetField):
            verdict = _of_quantity(field, found.column or 0, sample, float(given[0]), float(expected[0]))
        else:
            assert isinstance(field, LabelField | AnswersField)
            has_several = isinstance(field, LabelField) and field.is_multi_label
            verdict = (_of_labels if has_several else _of_class)(field.names, given, expected)
        place = {"file": sample.place.file, "line": sample.place.line}
        ids = {"id": sample.record["id"]} if "id" in sample.record else {}
        yield _Suspect(found.samples, sample, place | ids | {"target": target} | verdict | {"duplicate_of": None})


def _of_class(names: list[str], given: np.ndarray, expected: np.ndarray) -> dict[str, Any]:
    """The score is the likeliest other class's lead over the given one, from -1 to 1."""
    of_given, others = float(expected[given > 0].sum()), np.where(given > 0, 0, expected)
    score = float(others.max()) - of_given
    likelier = others.argmax() if score > 0 else given.argmax()
    return {
        "given": names[given.argmax()],
        "likelier": names[likelier],
        "score": round(score, 6),
        "given_probability": round(of_given, 6),
    }


def _of_labels(names: list[str], given: np.ndarray, expected: np.ndarray) -> dict[str, Any]:
    """The score is that of the one decision that looks most wrong."""
    doubt = float(np.abs(given - expected).max())
    return {
        "given": [names[at] for at in np.flatnonzero(given > 0)],
        "likelier": [names[at] for at in np.flatnonzero(expected > 0.5)],
        "score": round(2 * doubt - 1, 6),
        "given_probability": round(1 - doubt, 6),
    }


def _of_quantity(field: TargetField, column: int, sample: Sample, given: float, expected: float) -> dict[str, Any]:
    """The score is the error in the target's standard deviations, less one."""
    return {
        "given": field.numbers(sample)[column],
        "likelier": float(f"{float(field.scales[column].invert(np.array(expected))):.6g}"),
        "score": round(abs(given - expected) - 1, 6),
    }


def _find_twins(suspects: list[_Suspect]) -> None:
    keys = [
        (one.row["target"], duplicates.input_key(list(one.samples.variants[one.sample.origin].values()), one.sample))
        for one in suspects
    ]
    for at, twin in duplicates.disagreements(keys, [suspect.row["given"] for suspect in suspects]).items():
        suspects[at].twin, suspects[at].row["duplicate_of"] = suspects[twin], str(suspects[twin].sample.place)


def _write(output: Path, rows: list[dict[str, Any]], suspects: list[_Suspect]) -> None:
    page = output if output.suffix.lower() == ".html" else output.with_suffix(".html")
    if page != output:
        write_results(output, rows)
        log.info("Wrote %s to %s.", plural(len(rows), "row"), display(output))
        if page.exists() and not (page.is_file() and _MARK.encode() in page.read_bytes()[:2000]):
            note(
                "output-occupied", f"{display(page)} is no audit's page, so none was written.", "give -o another name."
            )
            return

    def card(suspect: _Suspect) -> dict[str, Any]:
        (found,) = sample_cards(suspect.samples, [suspect.sample.id], with_targets=False)
        return found | {"row": redacted_tree(suspect.row)}

    doubted = [suspect for suspect in suspects if suspect.row["score"] > 0]
    pairs = {frozenset((id(one), id(one.twin))): (one, one.twin) for one in suspects if one.twin}
    write_page(
        page,
        "audit.html",
        total=len(suspects),
        doubted=len(doubted),
        suspects=list(map(card, doubted[:_SHOWN])),
        pair_count=len(pairs),
        pairs=[list(map(card, pair)) for pair in list(pairs.values())[:_SHOWN]],
    )
    log.info("The page with pictures is %s.", display(page))
