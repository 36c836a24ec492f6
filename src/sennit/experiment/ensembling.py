"""Runs a split through the model's encoders, and fits an ensemble to what they give."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors.torch import load_file, save_file

from sennit.batch import Batch
from sennit.data import cache
from sennit.data.fields.targets.label import LabelField
from sennit.data.loading.prefetcher import Batching, Position, Prefetcher
from sennit.data.sampling.strata import folds_of, quantile_strata
from sennit.ensemble.inputs import Standardiser, blocks_of, input_parts, joined
from sennit.ensemble.model import Answer, Ensemble, network_share
from sennit.ensemble.problem import Block, Problem
from sennit.ensemble.settings import EnsembleSettings, MemberName
from sennit.ensemble.stack import fit_stack
from sennit.errors import Finding, note, plural
from sennit.experiment.assembly import Experiment
from sennit.experiment.splits import groups_of
from sennit.hashing import digest
from sennit.models import Backbone
from sennit.models.states import States
from sennit.progress import Progress
from sennit.tasks.base import HeadTargets, Task
from sennit.tasks.class_weights import balanced_weights
from sennit.training.deadline import Deadline
from sennit.training.engine import Engine

_FEWEST_ROWS, _MOST_VALUES = 10, 200_000_000
_MOST_OUTPUTS: dict[MemberName, int] = {"forest": 50, "boosting": 20}
_SHARE_OF_TIME_TO_COLLECT = 0.4


@dataclass(frozen=True)
class Collected:
    """Holds the rows of a split, in its order."""

    ids: torch.Tensor
    groups: np.ndarray
    inputs: torch.Tensor
    blocks: list[Block]
    targets: Mapping[str, HeadTargets]
    outputs: Mapping[str, torch.Tensor]
    """The network's own."""

    @classmethod
    def joined(cls, parts: Sequence["Collected"]) -> "Collected":
        targets = {}
        for head, first in parts[0].targets.items():
            values, known = zip(*((part.targets[head].values, part.targets[head].known) for part in parts), strict=True)
            targets[head] = first._replace(values=torch.cat(values), known=torch.cat(known))
        return cls(
            torch.cat([part.ids for part in parts]),
            np.concatenate([part.groups for part in parts]),
            torch.cat([part.inputs for part in parts]),
            parts[0].blocks,
            targets,
            {head: torch.cat([part.outputs[head] for part in parts]) for head in targets},
        )

    def in_order(self) -> "Collected":
        ids, order = self.ids.sort()
        targets = {
            head: found._replace(values=found.values[order], known=found.known[order])
            for head, found in self.targets.items()
        }
        outputs = {head: output[order] for head, output in self.outputs.items()}
        return Collected(ids, self.groups[order.numpy()], self.inputs[order], self.blocks, targets, outputs)


def obstacle(experiment: Experiment) -> tuple[str, str] | None:
    """Says why this experiment can have no ensemble, and what to do about it."""
    if type(experiment.task).head_targets is Task.head_targets:
        return f"the task {experiment.settings.task.type} has no classes or quantities", "remove `ensemble`."
    if not experiment.model.backbone.pooling_encoders():
        return (
            f"the model {experiment.settings.model.type} fuses its fields before it pools them",
            "remove it, or use `concat`.",
        )
    if experiment.samples("train").count is None:
        return "a stream cannot be cut into folds", "read the source without `stream`."
    if experiment.settings.trainer.strategy == "fsdp":
        return "it needs the whole model on each rank", "set trainer.strategy=ddp."
    return None


def settings_in_effect(experiment: Experiment) -> EnsembleSettings | None:
    settings = experiment.settings.ensemble
    return settings if settings and not obstacle(experiment) else None


def unused_ensemble(experiment: Experiment) -> Iterator[Finding]:
    if experiment.settings.ensemble and (found := obstacle(experiment)):
        finding = Finding("setting-unused", "warning", f"ensemble has no effect: {found[0]}.", found[1])
        yield experiment.config.placed(finding, ("ensemble",))


def collect(experiment: Experiment, engine: Engine, split: str, most: int | None, deadline: Deadline) -> Collected:
    """Runs a split, or as many rows as `most`, memory and time allow, without augmentation. All ranks must call it."""
    samples, ranks, trainer = experiment.samples(split), experiment.ranks, experiment.settings.trainer
    plain = copy.copy(samples).wrapped(experiment.through_frozen)
    plain.training = False
    groups = [groups_of(source, experiment.settings.data) for source in samples.sources]
    parts: list[Collected] = []

    def keep(outputs: dict[str, Any], backbone: Backbone, states: States, batch: Batch) -> dict[str, Any]:
        inputs = input_parts(backbone.pooling_encoders(), states.pooled, batch)
        inputs = inputs or [("number", torch.zeros(len(batch.ids), 0))]  # A model that pools nothing has its outputs.
        targets = {
            head: found._replace(values=found.values.cpu(), known=found.known.cpu())
            for head, found in experiment.task.head_targets(batch).items()
        }
        of_rows = np.array([groups[sample.origin][sample.row] for sample in batch.samples])
        on_host = {head: outputs[head].float().cpu() for head in targets}
        parts.append(Collected(torch.tensor(batch.ids), of_rows, joined(inputs), blocks_of(inputs), targets, on_host))
        return outputs

    # The order is that of the first epoch, whose rows a run that was short of time has encoded already.
    batching, device = Batching(trainer.batch_size, shuffle=True), experiment.compute.device
    prefetcher = Prefetcher(plain, batching, experiment.settings.data.workers, None, device, ranks.rank, ranks.size)
    micro_batch_size = trainer.micro_batch_size if isinstance(trainer.micro_batch_size, int) else None
    earlier, engine.model.ensemble, taken = engine.model.ensemble, keep, 0
    try:
        with (
            engine.evaluating(),
            Progress(f"Encoding {split}", min(len(samples), most or len(samples))) as progress,
            closing(prefetcher.steps(Position(), 1, micro_batch_size)) as steps,
        ):
            for step in steps:
                for batch in step.batches:
                    engine(batch)
                progress.advance(step.size)
                taken += step.size
                is_full = most is not None and (taken >= most or taken * _values_in_a_row(parts) > _MOST_VALUES)
                if ranks.add([is_full or deadline.left() < 0])[0]:
                    break
    finally:
        engine.model.ensemble = earlier
    return Collected.joined([part for of_rank in ranks.gather(parts, patient=True) for part in of_rank]).in_order()


def _values_in_a_row(parts: Sequence[Collected]) -> int:
    """A fit holds several copies of each output, for the members' scores."""
    return parts[0].inputs.shape[1] + 4 * sum(output.shape[1] for output in parts[0].outputs.values()) if parts else 0


def collect_training_rows(experiment: Experiment, engine: Engine, deadline: Deadline) -> Collected:
    assert experiment.settings.ensemble
    most, total = experiment.settings.ensemble.max_rows, len(experiment.samples("train"))
    rows = collect(
        experiment, engine, "train", most, deadline.earlier((1 - _SHARE_OF_TIME_TO_COLLECT) * deadline.left())
    )
    if len(rows.ids) < 0.9 * total:
        message = f"the ensemble learns from {len(rows.ids):,} of {total:,} rows, and the network from all it met."
        note(
            "ensemble-partial", message, "ensemble.max_rows, trainer.time_limit and the rows' width bound that number."
        )
    return rows


def problems(rows: Collected, inputs: torch.Tensor, folds: int) -> Iterator[tuple[str, int | None, Problem]]:
    """Yields what there is to learn for each head, and for each column of a head of quantities."""
    for head, targets in rows.targets.items():
        for column in range(targets.values.shape[1]) if targets.kind == "value" else [None]:
            known = targets.known[:, column or 0]
            values = targets.values[known] if column is None else targets.values[known, column, None]
            if len(values) < _FEWEST_ROWS:
                message = f'"{head}" has {plural(len(values), "training row")}, too few for an ensemble.'
                note("ensemble-partial", f"{message} The network answers alone.")
                continue
            strata = values.argmax(1).numpy() if column is None else quantile_strata(values[:, 0].numpy())
            groups = rows.groups[known.numpy()]
            if np.unique(groups, return_counts=True)[1].max() > len(groups) / 2:
                groups = np.arange(len(groups))
            fold_of = torch.from_numpy(folds_of(groups, strata, folds))
            yield head, column, Problem(inputs[known], rows.blocks, values, targets.kind, fold_of)


def members_for(settings: EnsembleSettings, problem: Problem) -> list[MemberName]:
    """Trees are for a table's columns. On embeddings alone they add nothing, and on many classes they are slow."""
    has_columns = any(block.kind == "category" for block in problem.blocks)
    has_columns |= sum(block.kind == "number" for block in problem.blocks) > 1
    trees = [name for name, most in _MOST_OUTPUTS.items() if has_columns and problem.targets.shape[1] <= most]
    return settings.members or ["kernel", "linear", *trees]


def fit_ensemble(experiment: Experiment, rows: Collected, deadline: Deadline) -> Ensemble:
    """Fits the members, with no share for the network yet. Runs that differ only in their network share one fit."""
    settings = experiment.settings.ensemble
    assert settings

    def fit() -> Ensemble:
        standardiser, answers = Standardiser.of(rows.inputs, rows.blocks), []
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            for head, column, problem in problems(rows, standardiser(rows.inputs), settings.folds):
                stack, _ = fit_stack(problem, members_for(settings, problem), lambda need: need < deadline.left())
                answers.append(Answer(head, column, stack, torch.zeros(1)))
        return Ensemble(standardiser, answers)

    def write(folder: Path) -> None:
        fitted = fit()
        save_file(fitted.tensors(), folder / "tensors")
        (folder / "about").write_text(json.dumps(fitted.description()), encoding="utf-8")

    def read(folder: Path) -> Ensemble:
        about = json.loads((folder / "about").read_text(encoding="utf-8"))
        return Ensemble.restored(about, load_file(folder / "tensors"))

    fitted = fit() if deadline.is_set else cache.opened("ensemble", _key(rows, settings), write, read)
    answers = [replace(answer, offsets=_offsets(experiment, rows, answer.head)) for answer in fitted.answers]
    return replace(fitted, answers=answers)


def _key(rows: Collected, settings: EnsembleSettings) -> str:
    content = xxhash.xxh3_128(rows.groups.tobytes())
    for tensor in (rows.inputs, *(part for found in rows.targets.values() for part in (found.values, found.known))):
        content.update(tensor.contiguous().numpy().data)
    kinds = {head: found.kind for head, found in rows.targets.items()}
    libraries = [version(name) for name in ("torch", "scikit-learn")]
    return digest(content.hexdigest(), rows.blocks, kinds, settings.members, settings.folds, libraries)


def _offsets(experiment: Experiment, rows: Collected, head: str) -> torch.Tensor:
    """To weigh a class's rows by w is to add log w to its logit."""
    weights, field = rows.targets[head].class_weights, experiment.fields.get(head)
    offsets = torch.zeros(1) if weights is None else weights.log()
    balance = experiment.settings.data.balance
    is_first_target = head == next(iter(rows.targets))
    if isinstance(field, LabelField) and (balance in (head, *field.columns()) or (balance is True and is_first_target)):
        offsets = offsets + balanced_weights(field).log()
    return offsets


def network_shares(ensemble: Ensemble, val: Collected) -> list[float]:
    inputs, shares = ensemble.standardiser(val.inputs), []
    for answer in ensemble.answers:
        targets, columns = val.targets[answer.head], answer.columns
        known = targets.known[:, answer.column or 0]
        of_stack = torch.cat([answer.stack(part) for part in inputs[known].split(2048)])
        of_network = val.outputs[answer.head][known, columns] - answer.offsets
        shares.append(network_share(targets.kind, of_stack, of_network, targets.values[known, columns]))
    return shares
