"""A trained model, applied to new rows."""

import heapq
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, NoReturn

import numpy as np
import torch

from sennit import registry
from sennit.api import captions, reranking
from sennit.api.identifying import Identities
from sennit.api.model_changes import require_fit_changes, split_by_set, with_moved_files
from sennit.batch import Batch
from sennit.compat.model import FlatNetwork
from sennit.config.loading import load_tree
from sennit.config.sets import in_set
from sennit.config.tree import dotted, leaves
from sennit.config.validation import validated
from sennit.data.columns import has_column
from sennit.data.fields import queries
from sennit.data.fields.base import Field
from sennit.data.fields.regions.field import RegionsField
from sennit.data.fields.regions.region_files import Regions
from sennit.data.io.media import Media
from sennit.data.loading.prefetcher import Batching, Position, Prefetcher, worker_count
from sennit.data.loading.prefill import fill_features
from sennit.data.loading.samples import Samples
from sennit.data.sources.base import Source
from sennit.data.sources.frames import as_data_frame, is_frame
from sennit.data.sources.opening import read
from sennit.data.sources.streams import Stream
from sennit.errors import ConfigError, Finding, SennitError, listing, log, quote
from sennit.experiment import frozen
from sennit.experiment.saved import SavedModel
from sennit.models import Network
from sennit.models.heads import Embeddings
from sennit.models.pretrained.detector import Detector
from sennit.progress import Progress
from sennit.ranks import ALONE, Ranks
from sennit.training.devices import Compute

Result = dict[str, Any]
"""What is said of one row, as JSON."""


def load(
    path: str | os.PathLike[str],
    *overrides: str,
    task: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    trust_code: bool = False,
) -> "Predictor":
    """Opens a run folder or a model folder. Nothing is downloaded, and no plugin is run unless `trust_code` says so.

    `overrides` may set `task.*` and `data.fields.*`. Of a model with several sets, `task` names the one to predict
    for. Without it each call names one, and overrides begin with `sets.NAME.`.
    """
    saved, changes = SavedModel(os.fspath(path), trust_code), load_tree({}, overrides)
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

    def __init__(self, saved: SavedModel, changes: dict[str, Any], device: str, precision: str) -> None:
        self.tasks, self._set_name = saved.sets, saved.set_name
        trained_in_full = precision == "auto" and saved.about["precision"] == "fp32"
        self._compute = Compute.choose(device, "fp32" if trained_in_full else precision)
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
        self._embeddings_head = next((name for name, spec in heads.items() if isinstance(spec, Embeddings)), None)
        # A model keeps state while it runs, and already uses every core, so it takes one batch at a time.
        self._running = threading.RLock()
        self._detectors: dict[str, Detector] = {}
        for field in self.fields.values():
            if isinstance(field, RegionsField) and field.settings.detector:
                field.detect = partial(self._detect, field)

    def _detect(self, field: RegionsField, pixels: np.ndarray) -> Regions:
        with self._running:
            if field.name not in self._detectors:
                self._detectors[field.name] = Detector(**field.settings.detector or {}, device=self._compute.device)
            return Regions(*self._detectors[field.name](pixels))

    def for_task(self, task: str | None) -> "Predictor":
        """Returns the predictor of one of the model's sets, which also has its `fields`, `search` and `zero_shot`."""
        if task is None or task == self._set_name:
            return self
        if not self.tasks:
            raise ConfigError("config-value", f"the model has one task, and no set {quote(task)}.", "leave it out.")
        message = f"this predictor was loaded for the task {quote(self._set_name)}, and is asked for {quote(task)}."
        raise ConfigError("config-value", message, "load the model without `task`, to name one in each call.")

    def predict(
        self, rows: Any, *, task: str | None = None, batch_size: int = 32, as_frame: bool = False, **options: Any
    ) -> Any:
        """Returns a result for every row, in order. One that fails has an `error`. `options` steer generation.

        `rows` is a list of dicts, or anything that `sennit.data.read` takes. A row may give a field by its own name.
        The results are a list of dicts, or with `as_frame` a DataFrame, which has the index of one that was given.
        A model with several sets needs `task`, the name of one, and each result then has it.
        """
        results = list(self.stream(rows, task=task, batch_size=batch_size, **options))
        return as_data_frame(results, rows) if as_frame else results

    def stream(self, rows: Any, *, task: str | None = None, batch_size: int = 32, **options: Any) -> Iterator[Result]:
        """Yields the results of `predict` one at a time."""
        chosen = self.for_task(task)
        yield from chosen._stream(
            rows, batch_size, lambda batch: chosen._task.predict(chosen.network, batch, **options)
        )

    def _stream(self, rows: Any, batch_size: int, predict: Callable[[Batch], list[Result]]) -> Iterator[Result]:
        if (isinstance(rows, list) or is_frame(rows)) and not len(rows):
            return
        source = read([rows] if isinstance(rows, Mapping) and "path" not in rows else rows)
        source = captions.with_uncaptioned_images(source, self.fields)
        fields = self._fields_for(source)
        if captioner := captions.captioner(fields):
            source = captions.each_image_once(source, captioner)
        samples = Samples([source], fields, training=False)
        identities, ranks = Identities(source, samples.variants[0], self._targets), self.ranks
        if captioner:
            identities = captions.ImageIdentities(source, captioner)
        workers = 0 if not samples.stream and len(samples) <= batch_size else worker_count("auto")
        if getattr(source, "fingerprint", None):  # A file's features are worth keeping. A single request's are not.
            samples = samples.wrapped(self._through_frozen)
            fill_features(samples, workers, ranks.rank, ranks.size)
        batching = Batching(batch_size * ranks.size)
        prefetcher = Prefetcher(samples, batching, workers, None, self._compute.device, ranks.rank, ranks.size)
        with Progress("Predicting", None if samples.stream else len(samples)) as progress:
            for step in prefetcher.steps(Position()):
                results = {number: _failure(samples, identities, number, finding) for number, finding in step.skipped}
                for batch in step.batches:
                    with self._inference():
                        predictions = predict(batch)
                    for sample, prediction in zip(batch.samples, predictions, strict=True):
                        results[sample.id] = identities.of(sample) | captions.named_for_benchmarks(prediction, fields)
                for rank_results in ranks.gather(results, patient=True):
                    results |= rank_results
                of_set = {"task": self._set_name} if self._set_name else {}
                yield from (results[number] | of_set for number in sorted(results))
                progress.advance(step.size)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        with self._running, torch.no_grad(), self._compute.autocast(), self._compute.attention_kernels(training=False):
            yield

    @cached_property
    def _through_frozen(self) -> Callable[[Field], Field]:
        return frozen.through_frozen(self.network, self._compute, lock=self._running)

    def _fields_for(self, source: Source | Stream) -> dict[str, Field]:
        """A field may come under its own name in place of its column. Embeddings do without one of their two."""
        columns, fields = (source.head(20) if isinstance(source, Stream) else source).columns(), {}
        for name, field in self.fields.items():
            has_columns = all(has_column(column, columns) for column in field.columns())
            stand_ins = [name, "image"] if field.modality == "regions" else [name]
            stand_in = next((column for column in stand_ins if has_column(column, columns)), None)
            if stand_in and not has_columns:
                without_prompt = {"prompt": None} if hasattr(field.settings, "prompt") else {}
                fields[name] = field.variant(column=stand_in, **without_prompt)
            elif has_columns or not self._embeddings_head:
                fields[name] = field
        return fields or self.fields

    def _sides(self) -> list[str]:
        """Names the field that is searched, and then the field that it is searched by."""
        if not self._embeddings_head:
            message = "this needs a model that was trained with `contrastive`."
            raise ConfigError("model-unfit", message, "use `predict`.")
        return sorted(self.fields, key=lambda name: self.fields[name].modality == "text")

    def _embed(self, field: str, rows: Any, batch_size: int = 32) -> Iterator[Result]:
        """Yields each row's `embedding` of one field, with the `scale` that makes a similarity a logit."""

        def predict(batch: Batch) -> list[Result]:
            output = Network.forward(self.network, batch)[self._embeddings_head]
            if field not in output["embeddings"]:
                message = f'the rows have no column for the field "{field}".'
                raise SennitError("column-missing", message, f"give each row its `{field}`.")
            scale = float(output["scale"])
            return [{"embedding": vector, "scale": scale} for vector in output["embeddings"][field].cpu()]

        return self._stream(rows, batch_size, predict)

    def search(
        self, folder: Any, text: str, top: int = 10, rerank: "Predictor | None" = None, candidates: int = 20
    ) -> list[Result]:
        """Returns the images of a folder that fit a text best, each as `image` and `similarity`.

        `rerank` is a model that was trained on matching. It gives the first `candidates` a `match`, and a new order.
        """
        image_field, text_field = self._sides()
        (query,) = self._embed(text_field, [{text_field: text}])
        if "error" in query:
            raise ConfigError("config-value", "the text to search for is empty.", "give some words.")
        source = read(folder)

        def similarities() -> Iterator[Result]:
            for row, result in enumerate(self._embed(image_field, source)):
                if "error" in result:
                    log.warning("%s", result["error"])
                    continue
                image = Media.of(source[row].get("image"), source.folder(row))
                yield {"image": str(image), "similarity": float(query["embedding"] @ result["embedding"])}

        found = heapq.nlargest(max(top, candidates) if rerank else top, similarities(), key=itemgetter("similarity"))
        if rerank:
            pairs = [(result["image"], text) for result in found]
            for result, match in zip(found, reranking.matches(rerank, pairs), strict=True):
                result["match"] = match
            found.sort(key=lambda result: -reranking.combined(query["scale"] * result["similarity"], result["match"]))
        return found[:top]

    def zero_shot(self, rows: Any, labels: Sequence[str], template: str = "a photo of {}") -> list[Result]:
        """Returns, for each row's image, the label whose text fits it best."""
        return list(self.stream_zero_shot(rows, labels, template))

    def stream_zero_shot(
        self, rows: Any, labels: Sequence[str], template: str = "a photo of {}", batch_size: int = 32
    ) -> Iterator[Result]:
        """Yields the results of `zero_shot` one at a time."""
        image_field, text_field = self._sides()
        texts = list(self._embed(text_field, [{text_field: template.replace("{}", label)} for label in labels]))
        if not texts or any("error" in text for text in texts):
            raise ConfigError("config-value", "a label is empty.", "give a word for each.")
        table = torch.stack([text["embedding"] for text in texts])
        for result in self._embed(image_field, rows, batch_size):
            if "embedding" in result:
                probabilities = (result.pop("scale") * table @ result.pop("embedding")).softmax(0)
                result["label"] = labels[int(probabilities.argmax())]
                result["probabilities"] = dict(zip(labels, probabilities.tolist(), strict=True))
            yield result


class _SetsPredictor(Predictor):
    """Holds a predictor for each set, all on the same weights. Each call must name its set."""

    def __init__(self, saved: SavedModel, changes: Mapping[str, dict[str, Any]], device: str, precision: str) -> None:
        self.tasks, self.ranks, self._predictors = saved.sets, ALONE, {}
        running = threading.RLock()
        for name in saved.sets:
            with in_set(name):
                self._predictors[name] = Predictor(saved.of_set(name), changes.get(name, {}), device, precision)
            self._predictors[name]._running = running

    def for_task(self, task: str | None) -> Predictor:
        if task not in self._predictors:
            cause = "no task is named" if task is None else f"none is called {quote(task)}"
            fix = f"choose one with --task {self.tasks[0]}, or from Python with task={quote(self.tasks[0])}."
            raise ConfigError("config-required", f"the model has the tasks {listing(self.tasks)}, and {cause}.", fix)
        self._predictors[task].ranks = self.ranks
        return self._predictors[task]

    def _sides(self) -> list[str]:
        return self.for_task(None)._sides()

    def __getattr__(self, name: str) -> NoReturn:
        advice = ": take it from for_task(NAME)" if name in ("network", "model", "fields") else ""
        raise AttributeError(f"a predictor of several tasks has no {name}{advice}")


def _failure(samples: Samples, identities: Identities, number: int, finding: Finding) -> Result:
    ids = identities.of_streamed(number) if samples.stream else identities.of(samples.pick([number])[0])
    return ids | {"error": str(finding).replace("\n", " ")}
