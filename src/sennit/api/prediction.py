"""A trained model, applied to new rows."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch

from sennit import registry
from sennit.api import jobs
from sennit.api.answering import Result, answers
from sennit.api.catalogue import Catalogue
from sennit.api.detecting import LazyDetector
from sennit.api.embedding import Embedder
from sennit.api.explaining import Explain
from sennit.api.model_changes import require_fit_changes, split_by_set, with_moved_files
from sennit.api.precision import compute_for
from sennit.api.pretrained import PretrainedModel, pretrained_name
from sennit.api.reading import FieldChooser
from sennit.api.requests import TEMPLATE, Columns, Request
from sennit.compat.model import FlatNetwork
from sennit.config.loading import load_tree
from sennit.config.sets import in_set
from sennit.config.tree import dotted, leaves
from sennit.config.validation import validated
from sennit.data.fields import queries
from sennit.data.fields.base import Field
from sennit.data.fields.image.field import ImageField
from sennit.data.fields.regions.field import RegionsField
from sennit.data.sources.frames import as_data_frame
from sennit.errors import ConfigError, listing, quote
from sennit.experiment import frozen
from sennit.experiment.saved import SavedModel
from sennit.models import Network
from sennit.models.heads import Embeddings
from sennit.ranks import ALONE, Ranks

__all__ = ["Predictor", "Result", "load"]


def load(
    path: str | os.PathLike[str],
    *overrides: str,
    task: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    trust_code: bool = False,
) -> "Predictor":
    """Opens a run folder, a model folder, or a pretrained model by its hub name or folder.

    For a trained model nothing is downloaded, and no plugin is run unless `trust_code` says so.
    `overrides` may set `task.*` and `data.fields.*`. Of a model with several sets, `task` names the one to predict
    for. Without it each call names one, and overrides begin with `sets.NAME.`.
    """
    changes, name = load_tree({}, overrides), pretrained_name(path)
    saved = PretrainedModel(name) if name else SavedModel(os.fspath(path), trust_code)
    if not saved.sets and task is None:
        return Predictor(saved, changes, device, precision)
    if task is None and len(saved.sets) == 1:
        task = saved.sets[0]
    changes_by_set = split_by_set(saved, changes, task)
    if task is not None:
        return Predictor(saved.of_set(task), changes_by_set[task], device, precision)
    return _SetsPredictor(saved, changes_by_set, device, precision)


class Predictor:
    """Applies a trained model to rows. It is made by `sennit.load`, and several threads may call it at once."""

    network: Network
    """The torch module, which gives each head's output by its name."""
    model: Network
    """The same module with one output, such as the logits of all labels."""
    fields: dict[str, Field]
    """What prepares the model's input."""
    tasks: list[str]
    """The names of the model's sets, if it was trained with `sets`."""

    def __init__(
        self,
        saved: SavedModel,
        changes: dict[str, Any],
        device: str,
        precision: str,
        running: AbstractContextManager[object] | None = None,
    ) -> None:
        self.tasks, self._set_name, self._saved = saved.sets, saved.set_name, saved
        self._compute = compute_for(saved, device, precision)
        changed_task, changed_fields = changes.pop("task", {}), changes.get("data", {}).pop("fields", {})
        if changes not in ({}, {"data": {}}):
            message = f"a trained model has no setting {dotted(next(leaves(changes))[0])}."
            raise ConfigError("config-unknown-key", message, "only task.* and data.fields.* can be changed.")
        require_fit_changes(saved, changed_task, changed_fields)
        fields = saved.fields(with_moved_files(saved, changed_fields))
        self._targets = [column for field in fields.values() if field.is_target for column in field.columns()]
        stored = registry.lookup("task", saved.task_settings.type).stored_settings(saved.task_settings, fields)
        settings = validated(lambda keys: stored.changed(**keys), changed_task, ("task",))
        self._task = registry.lookup("task", settings.type)(settings, fields)
        self.fields = {name: kept for name, field in fields.items() if (kept := queries.for_prediction(field))}
        self.network = saved.model(self._task, True, self._compute).to(self._compute.device)
        self.model = FlatNetwork.of(self.network)
        self.ranks: Ranks = ALONE
        heads = self.network.blueprint.heads
        embedders = (Embedder(self, name, spec) for name, spec in heads.items() if isinstance(spec, Embeddings))
        self._own_embedder = next(embedders, None)
        self._chooser = FieldChooser(self.fields, any_of=self._own_embedder is not None)
        # A model keeps state while it runs, and already uses every core, so it takes one batch at a time.
        self._running = running or threading.RLock()
        for name, field in self.fields.items():
            if isinstance(field, ImageField) and name in self.network.inputs:
                field.expect(self.network.inputs[name].count)
            if isinstance(field, RegionsField) and field.settings.detector:
                field.detect = LazyDetector(field, self._compute.device, self._running)

    def for_task(self, task: str | None) -> "Predictor":
        """Returns the predictor of one of the model's sets, which also has its `fields`, `search` and `zero_shot`."""
        if task is None or task == self._set_name:
            return self
        if not self.tasks:
            raise ConfigError("config-value", f"the model has one task, and no set {quote(task)}.", "leave it out.")
        message = f"this predictor was loaded for the task {quote(self._set_name)}, and is asked for {quote(task)}."
        raise ConfigError("config-value", message, "load the model without `task`, to name one in each call.")

    def predict(
        self,
        rows: Any,
        *,
        task: str | None = None,
        batch_size: int = 32,
        as_frame: bool = False,
        keep: Columns = None,
        top_k: int | None = None,
        explain: bool | Explain = False,
        **options: Any,
    ) -> Any:
        """Returns a result for every row, in order. One that fails has an `error`. `options` steer generation.

        `rows` is a list of dicts, or anything that `sennit.data.read` takes. A row may give a field by its own name.
        The results are a list of dicts, or with `as_frame` a DataFrame, which has the index of one that was given.
        `keep` names columns to repeat in them. `top_k` ranks that many classes, or limits a language model's sampling.
        `explain` adds an `explanation` to each.
        A model with several sets needs `task`, the name of one, and each result then has it.
        """
        options |= {"keep": keep, "top_k": top_k, "explain": explain}
        results = list(self.stream(rows, task=task, batch_size=batch_size, **options))
        return as_data_frame(results, rows) if as_frame else results

    def stream(
        self,
        rows: Any,
        *,
        task: str | None = None,
        batch_size: int = 32,
        keep: Columns = None,
        top_k: int | None = None,
        explain: bool | Explain = False,
        **options: Any,
    ) -> Iterator[Result]:
        """Yields the results of `predict` one at a time."""
        chosen = self.for_task(task)
        yield from answers(chosen, rows, Request(keep, top_k, explain, options).question(chosen, batch_size))

    def write(
        self,
        rows: Any,
        output: str | os.PathLike[str],
        *,
        task: str | None = None,
        batch_size: int = 32,
        keep: Columns = None,
        top_k: int | None = None,
        explain: bool | Explain = False,
        labels: Sequence[str] | None = None,
        template: str = TEMPLATE,
        all_columns: bool = False,
        restart: bool = False,
        **options: Any,
    ) -> jobs.Tally:
        """Writes the results of `predict` to a file, or with `labels` those of `zero_shot`, and returns their counts.

        No results are held in memory. Where the rows are in files, the same call resumes a job that was stopped.
        """
        request = Request(keep, top_k, explain, options, labels, template)
        return jobs.write(self.for_task(task), rows, Path(output), request, batch_size, all_columns, restart)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        with self._running, torch.no_grad(), self._compute.autocast(), self._compute.attention_kernels(training=False):
            yield

    @cached_property
    def _through_frozen(self) -> Callable[[Field], Field]:
        return frozen.through_frozen(self.network, self._compute, lock=self._running)

    @property
    def _embedder(self) -> Embedder:
        if self._own_embedder is None:
            message = "this needs a model that was trained with `contrastive`, a CLIP or a SigLIP."
            raise ConfigError("model-unfit", message, "use `predict`.")
        return self._own_embedder

    @property
    def can_embed(self) -> bool:
        """Tells whether `embed` works. Of several sets, ask the predictor that `for_task` gives."""
        embedder = self._own_embedder
        return embedder is not None and self.fields[embedder.sides[-1]].modality == "text"

    def embed(self, texts: list[str]) -> list[list[float]]:
        """Returns a vector of length 1 for each text. An empty text is refused."""
        chosen = self.for_task(None)
        if isinstance(texts, str):
            raise ConfigError("config-value", "`embed` takes a list of texts.", "put the text in a list.")
        if chosen._own_embedder and not chosen.can_embed:
            raise ConfigError("model-unfit", "this model has no field of text.", "use `predict`.")
        return chosen._embedder.of_texts(texts).tolist()

    def search(
        self,
        folder: Any,
        text: str | None,
        top: int = 10,
        rerank: "Predictor | None" = None,
        candidates: int = 20,
        *,
        image: object = None,
    ) -> list[Result]:
        """Returns the rows of a folder or another source that fit a text best, or with None in its place an `image`.

        For more than one query, make a `Catalogue`, whose `search` this calls.
        """
        return Catalogue(self, folder).search(text, image, top, rerank, candidates)

    def zero_shot(
        self,
        rows: Any,
        labels: Sequence[str],
        template: str = TEMPLATE,
        *,
        keep: Columns = None,
        top_k: int | None = None,
        explain: bool | Explain = False,
    ) -> list[Result]:
        """Returns, for each row's image, the label whose text fits it best."""
        return list(self.stream_zero_shot(rows, labels, template, keep=keep, top_k=top_k, explain=explain))

    def stream_zero_shot(
        self,
        rows: Any,
        labels: Sequence[str],
        template: str = TEMPLATE,
        batch_size: int = 32,
        *,
        keep: Columns = None,
        top_k: int | None = None,
        explain: bool | Explain = False,
    ) -> Iterator[Result]:
        """Yields the results of `zero_shot` one at a time."""
        chosen = self.for_task(None)
        chosen._embedder.require_searched_side(rows)
        request = Request(keep, top_k, explain, labels=labels, template=template)
        yield from answers(chosen, rows, request.question(chosen, batch_size))


class _SetsPredictor(Predictor):
    """Holds a predictor for each set, all on the same weights. Each call must name its set."""

    def __init__(self, saved: SavedModel, changes: Mapping[str, dict[str, Any]], device: str, precision: str) -> None:
        self.tasks, self.ranks, self._predictors = saved.sets, ALONE, {}
        self._own_embedder, running = None, threading.RLock()
        for name in saved.sets:
            with in_set(name):
                self._predictors[name] = Predictor(
                    saved.of_set(name), changes.get(name, {}), device, precision, running
                )

    def for_task(self, task: str | None) -> Predictor:
        if task not in self._predictors:
            cause = "no task is named" if task is None else f"none is called {quote(task)}"
            fix = f"choose one with --task {self.tasks[0]}, or from Python with task={quote(self.tasks[0])}."
            raise ConfigError("config-required", f"the model has the tasks {listing(self.tasks)}, and {cause}.", fix)
        self._predictors[task].ranks = self.ranks
        return self._predictors[task]

    def __getattr__(self, name: str) -> NoReturn:
        advice = ": take it from for_task(NAME)" if name in ("network", "model", "fields") else ""
        raise AttributeError(f"a predictor of several tasks has no {name}{advice}")
