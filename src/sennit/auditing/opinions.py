"""What a model that has not seen a row makes of it."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from sennit.api.preparing import fill_caches
from sennit.api.training import train
from sennit.config.interpolation import escaped
from sennit.data.loading.samples import Samples
from sennit.data.sample import Sample
from sennit.ensemble.inputs import Standardiser
from sennit.ensemble.problem import TargetKind, as_means
from sennit.ensemble.settings import EnsembleSettings
from sennit.ensemble.stack import fit_stack
from sennit.errors import log, plural
from sennit.experiment import ensembling
from sennit.experiment.assembly import Experiment, build_experiment, build_task
from sennit.experiment.data import load_data
from sennit.experiment.trained import open_run
from sennit.models.encoders.tabular import TABULAR
from sennit.training.deadline import Deadline
from sennit.training.engine import Engine


@dataclass(frozen=True)
class Opinions:
    """Holds the opinions on one target for some samples."""

    samples: Samples
    picked: list[Sample]
    head: str
    column: int | None
    kind: TargetKind
    given: torch.Tensor
    """[rows, outputs]"""
    expected: torch.Tensor
    """[rows, outputs]: probabilities, or standardised values."""


def has_fixed_features(experiment: Experiment) -> bool:
    """Tells whether nothing needs to be trained for the ensemble's members to have their input."""
    encoders = experiment.model.backbone.pooling_encoders()
    plain = (*TABULAR, "array")
    return bool(encoders) and all(found.is_cacheable or found.input.modality in plain for found in encoders.values())


def _engine(experiment: Experiment) -> Engine:
    return Engine(experiment.model.to(experiment.compute.device), experiment.compute)


def _opinions(
    samples: Samples, rows: ensembling.Collected, head: str, column: int | None, scores: torch.Tensor
) -> Opinions:
    """`scores` has a row for each row whose target is known."""
    targets = rows.targets[head]
    known = targets.known[:, column or 0]
    given = targets.values[known] if column is None else targets.values[known, column, None]
    picked = samples.pick(rows.ids[known].numpy())
    return Opinions(samples, picked, head, column, targets.kind, given, as_means(targets.kind, scores))


def from_features(experiment: Experiment, folds: int) -> Iterator[Opinions]:
    """Cross-validates an ensemble on train. Other splits are judged by the members that all of train gives."""
    engine, splits = _engine(experiment), list(experiment.samples_by_split)
    fill_caches(experiment, splits)
    collected = {split: ensembling.collect(experiment, engine, split, None, Deadline()) for split in splits}
    training = collected.pop("train")
    standardiser = Standardiser.of(training.inputs, training.blocks)
    log.info("Predicting each of %s from the others.", plural(len(training.ids), "row"))
    for head, column, problem in ensembling.problems(training, standardiser(training.inputs), folds):
        members = ensembling.members_for(experiment.settings.ensemble or EnsembleSettings(), problem)
        stack, scores = fit_stack(problem, members)
        yield _opinions(experiment.samples("train"), training, head, column, scores)
        for split, rows in collected.items():
            inputs = standardiser(rows.inputs[rows.targets[head].known[:, column or 0]])
            scores = torch.cat([stack(part) for part in inputs.split(2048)])
            yield _opinions(experiment.samples(split), rows, head, column, scores)


def from_runs(experiment: Experiment, folds: int) -> Iterator[Opinions]:
    """Trains the model once for each fold of train. Other splits are judged by the first of those models."""
    tree = escaped(experiment.config.stated.as_tree(only_stated=True))
    tree.pop("ensemble", None)
    for fold in range(1, folds + 1):
        log.info("Training without fold %d of %d.", fold, folds)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            data = tree["data"] | {"val": f"fold {fold}/{folds}", "test": None}
            trainer = tree.get("trainer", {}) | {"check": fold == 1, "callbacks": [], "trackers": []}
            run = train(tree | {"output": str(Path(scratch) / "run"), "data": data, "trainer": trainer})
            trained = load_data(open_run(run.path, trust_code=True), ["val"])
            yield from _of_network(build_experiment(trained, build_task(trained)), "val")
            for split in experiment.samples_by_split if fold == 1 else ():
                if split == "train":
                    continue
                other = load_data(replace(trained.config, stated=experiment.config.stated), [split])
                yield from _of_network(build_experiment(other, build_task(other)), split)


def _of_network(experiment: Experiment, split: str) -> Iterator[Opinions]:
    rows = ensembling.collect(experiment, _engine(experiment), split, None, Deadline())
    for head, targets in rows.targets.items():
        for column in range(targets.values.shape[1]) if targets.kind == "value" else [None]:
            scores = rows.outputs[head][targets.known[:, column or 0]]
            scores = scores if column is None else scores[:, column, None]
            yield _opinions(experiment.samples(split), rows, head, column, scores)
