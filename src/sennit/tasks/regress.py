"""Regression of one or several quantities. They are standardised inside, and reported in the user's units."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic
import torch
import torch.nn.functional as F

from sennit.batch import Batch
from sennit.data.fields.base import Field
from sennit.data.fields.tabular.scaling import Scale
from sennit.data.fields.targets.quantity import TargetField
from sennit.errors import ConfigError, note, quote, warn
from sennit.metrics.base import MeanOverTargets, Measurement, Metric, Rows
from sennit.metrics.quantities import R2, Coverage, IntervalWidth, MeanAbsoluteError, RootMeanSquaredError, Spearman
from sennit.metrics.rows import EvaluationRow
from sennit.models import Network
from sennit.models.heads import Logits
from sennit.tasks.base import Baseline, HeadTargets, Outputs, Task
from sennit.tasks.graph_results import GraphResult, in_units
from sennit.tasks.ranked import warn_of_top_k

_LOSSES: dict[str, Callable[..., torch.Tensor]] = {"huber": F.huber_loss, "mse": F.mse_loss, "mae": F.l1_loss}
_USUAL_COVERAGE = 0.9


class _Quantity(NamedTuple):
    column: str
    field: TargetField
    scale: Scale
    scaled: np.ndarray
    """The prediction for each row of a batch."""


class Regress(Task):
    class Settings(Task.Settings):
        loss: Literal["huber", "mse", "mae"] = "huber"
        """Of the standardised target. `huber` is `mse` up to one standard deviation, and `mae` beyond."""
        coverage: Annotated[float, pydantic.Field(gt=0, lt=1)] | None = _USUAL_COVERAGE
        """The share of rows that a prediction interval should hold. null gives no intervals."""

    settings: Settings
    field_types = {"label": "target"}

    def __init__(self, settings: Settings, fields: Mapping[str, Field]) -> None:
        super().__init__(settings, fields)
        self.targets = self.fields_of(TargetField, "target: {column: price}", most=None)
        self.columns = [column for field in self.targets.values() for column in field.columns()]
        if repeated := [column for column in self.columns if self.columns.count(column) > 1]:
            raise ConfigError("task-fields", f"column {quote(repeated[0])} is a target twice.", "name it once.")
        self.heads = {
            name: Logits(len(field.columns()), tuple(field.columns())) for name, field in self.targets.items()
        }
        self.main_metric = "mae" if len(self.columns) == 1 else "loss"
        self.weights = {name: field.settings.weight for name, field in self.targets.items()}

    def head_targets(self, batch: Batch) -> dict[str, HeadTargets]:
        return {
            name: HeadTargets("value", batch[field.key(f"{name}_values")], batch[field.key(f"{name}_known")] > 0)
            for name, field in self.targets.items()
        }

    def counts(self, batch: Batch) -> dict[str, float]:
        return {name: float(batch.host(field.key(f"{name}_known")).sum()) for name, field in self.targets.items()}

    def losses(self, output: Outputs, batch: Batch) -> dict[str, torch.Tensor]:
        loss = _LOSSES[self.settings.loss]
        return {
            name: (loss(output[name].float(), targets.values, reduction="none") * targets.known).sum()
            for name, targets in self.head_targets(batch).items()
        }

    def _quantities(self, output: Outputs) -> Iterator[_Quantity]:
        for name, field in self.targets.items():
            by_column = output[name].float().cpu().numpy().astype(np.float64).T
            for column, scale, scaled in zip(field.columns(), field.scales, by_column, strict=True):
                yield _Quantity(column, field, scale, scaled)

    @property
    def _half_widths(self) -> list[float | None]:
        """Holds each column's, on its standardised scale, or None where it has no interval."""
        if self.settings.coverage is None or not self.decisions:
            return [None] * len(self.columns)
        return [_conformal(errors, self.settings.coverage) for errors in self.decisions["errors"]]

    def evaluation_rows(self, output: Outputs, batch: Batch) -> list[EvaluationRow]:
        parts: list[dict[str, EvaluationRow]] = [{} for _ in batch.samples]
        for (column, field, scale, scaled), half in zip(self._quantities(output), self._half_widths, strict=True):
            for of_sample, sample, value in zip(parts, batch.samples, scaled.tolist(), strict=True):
                variant = field.variant_for(sample)
                truth = variant.number(sample, variant.columns()[field.columns().index(column)])
                if not math.isnan(truth):
                    of_sample[column] = _row(scale, value, truth, half)
        if len(self.columns) == 1:
            return [of_sample[self.columns[0]] for of_sample in parts]
        return [replace(next(iter(of_sample.values()), EvaluationRow()), parts=of_sample) for of_sample in parts]

    def _rows_of(self, column: str, rows: Rows) -> Rows:
        return [row.part(column) for row in rows if row.parts is None or column in row.parts]

    def measurements(self, rows: Rows, losses: Mapping[str, float]) -> dict[str, Measurement]:
        """With several targets, each is measured under its column's name, and the plain name is the mean over them."""
        usual = {"mae": MeanAbsoluteError(), "rmse": RootMeanSquaredError(), "r2": R2(), "spearman": Spearman()}
        metrics: dict[str, Metric] = usual | self.added_metrics
        measured, known = {}, []
        for column, half in zip(self.columns, self._half_widths, strict=True):
            prefix = f"{column}_" if len(self.columns) > 1 else ""
            of_intervals = {} if half is None else {"coverage": Coverage(), "interval_width": IntervalWidth()}
            of_column = self._rows_of(column, rows)
            known += [column] * bool(of_column)
            for name, metric in (metrics | of_intervals).items():
                unknown = Measurement(metric, rows, None)
                measured[prefix + name] = Measurement.of(name, metric, of_column) if of_column else unknown
        if len(self.columns) == 1:
            return measured
        means = {name: MeanOverTargets(metric, known) for name, metric in metrics.items()}
        for mean in means.values():
            mean.interval = None  # Its targets have units of their own, and intervals of their own.
        return {name: Measurement.of(name, metric, rows) for name, metric in means.items()} | measured

    def majority_baselines(self, rows: Rows, metrics: Mapping[str, float]) -> list[Baseline]:
        baselines = []
        for column in self.columns:
            truths = np.array([row.target for row in self._rows_of(column, rows)])
            if len(truths) and np.ptp(truths):
                said, median = (
                    np.array([row.prediction for row in self._rows_of(column, rows)]),
                    float(np.median(truths)),
                )
                error = float(np.abs(said - truths).mean())
                usual = float(np.abs(truths - median).mean())
                baselines.append(Baseline(column, "mae", error, usual, _shown(median), None, error < usual))
        return baselines

    @property
    def decided_on_val(self) -> list[str]:
        return [] if self.settings.coverage is None else ["coverage"]

    def decide(self, rows: Rows) -> dict[str, Any]:
        """Keeps the errors' sizes, so that `task.coverage` can be changed after training."""
        errors = []
        for column in self.columns:
            sizes = np.sort([row.extra for row in self._rows_of(column, rows)])
            errors.append((sizes if len(sizes) < 2000 else np.quantile(sizes, np.linspace(0, 1, 2000))).tolist())
        self._name_missing_intervals(errors)
        return {"errors": errors}

    def review_decisions(self) -> None:
        if self.decisions and self.settings.coverage:
            self._name_missing_intervals(self.decisions["errors"])

    def _name_missing_intervals(self, errors: list[list[float]]) -> None:
        coverage = self.settings.coverage or 0
        for column, sizes in zip(self.columns, errors, strict=True):
            if _conformal(sizes, coverage) is None:
                message = (
                    f"val has {len(sizes):,} values of {quote(column)}, too few for an interval that holds "
                    f"{100 * coverage:g}% of rows, so predictions have none."
                )
                say = note if coverage == _USUAL_COVERAGE else warn
                say("val-small", message, "give val more rows, or lower task.coverage.")

    def graph_results(self, output: Outputs) -> dict[str, GraphResult]:
        results, half_widths = {}, dict(zip(self.columns, self._half_widths, strict=True))
        for name, field in self.targets.items():
            for column, scale, scaled in zip(field.columns(), field.scales, output[name].unbind(1), strict=True):
                half = half_widths[column]
                shifts = {column: 0.0} | ({} if half is None else {f"{column}_low": -half, f"{column}_high": half})
                for key, shift in shifts.items():
                    results[key] = GraphResult(in_units(scaled, scale, shift), is_quantity=True)
        return results

    def export_limits(self) -> list[str]:
        limits = []
        for field in self.targets.values():
            for column, scale in zip(field.columns(), field.scales, strict=True):
                value = f"y * {scale.std!r} + {scale.mean!r}"
                value = f"{scale.log_unit!r} * sinh({value})" if scale.log_unit else value
                limits.append(f"its output y for {quote(column)} is standardised, and stands for {value}")
        return limits

    @property
    def prediction_keys(self) -> list[str]:
        return [column + suffix for column in self.columns for suffix in ("", "_low", "_high")]

    def predict(self, model: Network, batch: Batch, **options: Any) -> list[dict[str, Any]]:
        warn_of_top_k(options.get("top_k"), self.settings.type, batch)
        results: list[dict[str, Any]] = [{} for _ in batch.samples]
        for (column, _, scale, scaled), half in zip(self._quantities(model(batch)), self._half_widths, strict=True):
            shifts = {column: 0.0} | ({} if half is None else {f"{column}_low": -half, f"{column}_high": half})
            for key, shift in shifts.items():
                for result, value in zip(results, scale.invert(scaled + shift).tolist(), strict=True):
                    result[key] = value
        return results


def _row(scale: Scale, scaled: float, truth: float, half_width: float | None) -> EvaluationRow:
    shifts = np.array([0, -(half_width or 0), half_width or 0])
    prediction, low, high = scale.invert(scaled + shifts).tolist()
    error = abs(scaled - scale.apply(truth))
    return EvaluationRow(
        target=truth,
        prediction=prediction,
        bounds=None if half_width is None else (low, high),
        score=1 / (1 + 2 * error),  # An error of more than half a standard deviation is a mistake in the report.
        expected=_shown(truth),
        predicted=_shown(prediction),
        extra=error,
    )


def _conformal(errors: list[float], coverage: float) -> float | None:
    """Returns the size that a new row's error stays within at that rate, from the sorted errors of held-out rows."""
    rank = math.ceil((len(errors) + 1) * coverage - 1e-9)
    return errors[rank - 1] * (1 + 1e-6) if rank <= len(errors) else None


def _shown(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
