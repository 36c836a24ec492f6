"""A trained model, applied to new rows."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from sennit import registry
from sennit.api.identifying import Identities
from sennit.batch import Batch
from sennit.config.loading import load_tree
from sennit.config.tree import dotted, leaves
from sennit.config.validation import validated
from sennit.data.columns import has_column
from sennit.data.fields.base import Field
from sennit.data.fields.regions.field import RegionsField
from sennit.data.fields.regions.region_files import Regions
from sennit.data.io.media import Media
from sennit.data.loading.prefetcher import Batching, Position, Prefetcher, worker_count
from sennit.data.loading.prefill import fill_features
from sennit.data.loading.samples import Samples
from sennit.data.sources.opening import read
from sennit.data.sources.streams import Stream
from sennit.errors import ConfigError, Finding, log
from sennit.experiment import frozen
from sennit.experiment.saved import SavedModel
from sennit.experiment.stored_config import Move
from sennit.experiment.trained import require_field
from sennit.files import is_run_folder
from sennit.models.pretrained.detector import Detector
from sennit.progress import Progress
from sennit.ranks import ALONE, Ranks
from sennit.training.devices import Compute

_SCORED_AT_ONCE = 4096


def load(
    path: str | os.PathLike[str],
    *overrides: str,
    device: str = "auto",
    precision: str = "auto",
    trust_code: bool = False,
) -> "Predictor":
    """From a run folder or a model folder. Nothing is downloaded, and no plugin is run unless `trust_code` says so.

    `overrides` may set `task.*` and `data.fields.*`.
    """
    return Predictor(SavedModel(os.fspath(path), trust_code), load_tree({}, overrides), device, precision)


class Predictor:
    """Made by `sennit.load`. `model` is the torch module, and `fields` are what prepares its input."""

    def __init__(self, saved: SavedModel, changes: dict[str, Any], device: str, precision: str) -> None:
        trained_in_full = precision == "auto" and saved.about["precision"] == "fp32"
        self._compute = Compute.choose(device, "fp32" if trained_in_full else precision)
        changed_task, changed_fields = changes.pop("task", {}), changes.get("data", {}).pop("fields", {})
        if changes not in ({}, {"data": {}}):
            message = f"a trained model has no setting {dotted(next(leaves(changes))[0])}."
            raise ConfigError("config-unknown-key", message, "only task.* and data.fields.* can be changed.")
        _require_fit_changes(saved, changed_task, changed_fields)
        fields = saved.fields(_with_moved_files(saved, changed_fields))
        self._targets = [column for field in fields.values() if field.is_target for column in field.columns()]
        stored = registry.lookup("task", saved.task_settings.type).stored_settings(saved.task_settings, fields)
        settings = validated(lambda keys: stored.changed(**keys), changed_task, ("task",))
        self._task = registry.lookup("task", settings.type)(settings, fields)
        self.fields = {name: own for name, field in fields.items() if (own := field.for_prediction())}
        self.model = saved.model(self._task, True, self._compute).to(self._compute.device)
        self.ranks: Ranks = ALONE
        for field in self.fields.values():
            if isinstance(field, RegionsField) and field.settings.detector:
                field.detect = lambda pixels, field=field: self._detect(field, pixels)
        self._detectors: dict[str, Detector] = {}

    def _detect(self, field: RegionsField, pixels: Any) -> Regions:
        if field.name not in self._detectors:
            self._detectors[field.name] = Detector(**field.settings.detector, device=self._compute.device)
        return Regions(*self._detectors[field.name](pixels))

    def predict(self, rows: Any, *, batch_size: int = 32, **options: Any) -> list[dict[str, Any]]:
        """A result for every row, in order. One that fails has an `error`. `options` steer generation.

        `rows` is a list of dicts, or anything that `sennit.data.read` takes. A row may give a field by its own name.
        """
        return list(self.stream(rows, batch_size=batch_size, **options))

    def stream(self, rows: Any, *, batch_size: int = 32, **options: Any) -> Iterator[dict[str, Any]]:
        """As `predict`, a result at a time."""
        if isinstance(rows, list) and not rows:
            return
        source = read([rows] if isinstance(rows, Mapping) and "path" not in rows else rows)
        samples = Samples([source], self._fields_for(source), training=False)
        identities = Identities(source, samples.variants[0], self._targets)
        workers = 0 if not samples.stream and len(samples) <= batch_size else worker_count("auto")
        if getattr(source, "fingerprint", None):  # A file's features are worth keeping. A single request's are not.
            samples = samples.wrapped(self._through_frozen)
            fill_features(samples, workers, self.ranks.rank, self.ranks.size)
        ranks = self.ranks
        feed = Prefetcher(
            samples, Batching(batch_size * ranks.size), workers, None, self._compute.device, ranks.rank, ranks.size
        )
        with Progress("Predicting", None if samples.stream else len(samples)) as progress:
            for step in feed.steps(Position()):
                own = [(at, self._failure(samples, identities, at, finding)) for at, finding in step.skipped]
                own += [each for batch in step.batches for each in self._results(batch, identities, options)]
                yield from (
                    result
                    for _, result in sorted(
                        (each for part in ranks.gather(own, patient=True) for each in part), key=lambda each: each[0]
                    )
                )
                progress.advance(step.size)

    @cached_property
    def _through_frozen(self) -> Any:
        return frozen.through_frozen(self.model, self._compute)

    def _fields_for(self, source: Any) -> dict[str, Field]:
        columns, fields = (source.head(20) if isinstance(source, Stream) else source).columns(), {}
        for name, field in self.fields.items():
            has_own = all(has_column(column, columns) for column in field.columns())
            stand_ins = [name, "image"] if field.modality == "regions" else [name]
            if not has_own and (found := next((each for each in stand_ins if has_column(each, columns)), None)):
                fields[name] = field.variant(
                    column=found, **({"prompt": None} if hasattr(field.settings, "prompt") else {})
                )
            elif has_own or self._task.head.kind != "embeddings":
                fields[name] = field
        return fields or self.fields

    def _results(
        self, batch: Batch, identities: Identities, options: Mapping[str, Any]
    ) -> list[tuple[int, dict[str, Any]]]:
        with torch.no_grad(), self._compute.autocast():
            results = self._task.predict(self.model, batch, **options)
        pairs = zip(batch.samples, results, strict=True)
        return [(sample.id, identities.of(sample) | result) for sample, result in pairs]

    def _failure(self, samples: Samples, identities: Identities, at: int, finding: Finding) -> dict[str, Any]:
        ids = identities.of_streamed(at) if samples.stream else identities.of(samples.pick([at])[0])
        return ids | {"error": str(finding).replace("\n", " ")}

    def _embeddings(self, side: int, rows: Any) -> Iterator[torch.Tensor | None]:
        if self._task.head.kind != "embeddings":
            raise ConfigError(
                "model-unfit", "this needs a model that was trained with `contrastive`.", "use `predict`."
            )
        name = self._task.sides[side].name
        for result in self.stream([{name: value} for value in rows]):
            yield None if "error" in result else torch.tensor(result[f"{name}_embedding"])

    def search(self, folder: Any, text: str, top: int = 10) -> list[dict[str, Any]]:
        """The images of a folder that fit a text best, each as `image` and `similarity`."""
        (query,) = self._embeddings(1, [text])
        if query is None:
            raise ConfigError("config-value", "the text to search for is empty.", "give some words.")
        source, name = read(folder), self._task.sides[0].name
        best: list[dict[str, Any]] = []
        for row, result in enumerate(self.stream(source)):
            if "error" in result:
                log.warning("%s", result["error"])
                continue
            similarity = float(query @ torch.tensor(result[f"{name}_embedding"]))
            best.append(
                {"image": str(Media.of(source[row].get("image"), source.folder(row))), "similarity": similarity}
            )
            best = sorted(best, key=lambda each: -each["similarity"])[:top] if len(best) > _SCORED_AT_ONCE else best
        return sorted(best, key=lambda each: -each["similarity"])[:top]

    def zero_shot(self, rows: Any, labels: Sequence[str], template: str = "a photo of {}") -> list[dict[str, Any]]:
        """For each row's image, the label whose text fits it best."""
        return list(self.stream_zero_shot(rows, labels, template))

    def stream_zero_shot(
        self, rows: Any, labels: Sequence[str], template: str = "a photo of {}", batch_size: int = 32
    ) -> Iterator[dict[str, Any]]:
        """As `zero_shot`, a result at a time."""
        texts = list(self._embeddings(1, [template.replace("{}", label) for label in labels]))
        if not texts or any(text is None for text in texts):
            raise ConfigError("config-value", "a label is empty.", "give a word for each.")
        table, name = torch.stack(texts), self._task.sides[0].name  # type: ignore[arg-type]
        scale = float(self.model.logit_scale.detach().exp())  # type: ignore[operator]
        outputs = {"similarity", *(f"{side.name}_embedding" for side in self._task.sides)}
        for result in self.stream(rows, batch_size=batch_size):
            if embedding := result.get(f"{name}_embedding"):
                chances = (scale * table @ torch.tensor(embedding)).softmax(0)
                result = {key: value for key, value in result.items() if key not in outputs}
                result |= {
                    "label": labels[int(chances.argmax())],
                    "probabilities": dict(zip(labels, chances.tolist(), strict=True)),
                }
            yield result


def _with_moved_files(saved: SavedModel, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A field's feature file, where it has moved with the project that the run is in."""
    run, merged = saved.folder.parent, dict(changes)
    for name, stored in saved.about["fields"].items():
        for key in ("file", "ids"):
            if isinstance(stored.get(key), str) and is_run_folder(run) and (run / "config.yaml").is_file():
                path = Move.of(run).followed(stored[key]) or stored[key]
                merged[name] = {key: path} | merged.get(name, {})
    return merged


def _require_fit_changes(saved: SavedModel, task: Any, fields: Any) -> None:
    if not isinstance(task, Mapping) or task.get("type", saved.task_settings.type) != saved.task_settings.type:
        raise ConfigError("config-value", "a trained model keeps its task.", "change its settings, as task.KEY=VALUE.")
    for name, changes in fields.items() if isinstance(fields, Mapping) else [("", None)]:
        if not isinstance(changes, Mapping):
            fix = f"change a setting of one, as in data.fields.{name or 'text'}.column=NAME."
            raise ConfigError("config-value", "a trained model keeps its fields.", fix)
        require_field(name, list(saved.about["fields"]))
