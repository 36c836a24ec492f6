"""TensorBoard, Weights & Biases and MLflow. After a resume, each goes on with the run that it had."""

import json
import math
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from torch import nn

from sennit.config.settings import ComponentSettings
from sennit.config.tree import dotted, leaves
from sennit.errors import SennitError, first_line, redacted_tree, require, warn
from sennit.training.callbacks import Callback


def _scalars(row: dict[str, Any]) -> dict[str, float]:
    return {f"{row['split']}/{key}": value for key, value in row.items() if key not in ("step", "split")}


class TensorBoard(Callback):
    """Writes to `tensorboard/` in the run folder."""

    def on_start(self, folder: Path, config: dict[str, Any], model: nn.Module, step: int) -> None:
        require("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        # What was logged after the last checkpoint is about to be logged again.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)

    def on_metrics(self, row: dict[str, Any]) -> None:
        for name, value in _scalars(row).items():
            self._writer.add_scalar(name, value, row["step"])

    def on_checkpoint(self, step: int, path: Path) -> None:
        self._writer.flush()

    def on_end(self, status: str) -> None:
        self._writer.close()


class WeightsAndBiases(Callback):
    class Settings(ComponentSettings):
        project: str = "sennit"
        """The W&B project."""
        entity: str | None = None
        """The W&B team or user."""
        mode: Literal["online", "offline"] | None = None
        """As WANDB_MODE says, unless stated."""

    def on_start(self, folder: Path, config: dict[str, Any], model: nn.Module, step: int) -> None:
        wandb = require("wandb", "wandb")
        name = json.loads((folder / "summary.json").read_text())["id"]
        options = self.settings.model_dump(exclude={"type"})
        config = redacted_tree(config)
        # W&B records the command line, and has no setting that leaves out only that.
        arguments, sys.argv = sys.argv, redacted_tree(sys.argv)
        try:
            self._run = wandb.init(id=name, name=folder.name, dir=folder, config=config, resume="allow", **options)
        except wandb.Error as error:
            fix = "run `wandb login`, or set the tracker's `mode: offline`."
            raise SennitError("tracker-failed", f"Weights & Biases did not start: {first_line(error)}.", fix) from error
        finally:
            sys.argv = arguments
        self._run.define_metric("*", step_metric="step")

    def on_metrics(self, row: dict[str, Any]) -> None:
        self._run.log({"step": row["step"], **_scalars(row)})

    def on_end(self, status: str) -> None:
        self._run.finish(exit_code=int(status == "failed"))


class Mlflow(Callback):
    class Settings(ComponentSettings):
        experiment: str = "sennit"
        """The MLflow experiment."""
        uri: str | None = None
        """The tracking server or database. As MLFLOW_TRACKING_URI says, unless stated."""

    def on_start(self, folder: Path, config: dict[str, Any], model: nn.Module, step: int) -> None:
        self._mlflow = require("mlflow", "mlflow")
        try:
            self._client = self._mlflow.MlflowClient(self.settings.uri)
            self._run = self._open_run(folder, config)
        except self._mlflow.MlflowException as error:
            fix = "check the tracker's `uri` and `experiment`, or MLFLOW_TRACKING_URI."
            raise SennitError("tracker-failed", f"MLflow did not start: {first_line(error)}.", fix) from error

    def _open_run(self, folder: Path, config: dict[str, Any]) -> str:
        """A parameter cannot be changed in MLflow, so a resumed run keeps those of its first start."""
        client, own_id = self._client, json.loads((folder / "summary.json").read_text())["id"]
        known = client.get_experiment_by_name(self.settings.experiment)
        experiment = known.experiment_id if known else client.create_experiment(self.settings.experiment)
        for run in client.search_runs([experiment], f"tags.sennit_id = '{own_id}'", max_results=1):
            client.update_run(run.info.run_id, status="RUNNING")
            return str(run.info.run_id)
        run_id: str = client.create_run(experiment, tags={"sennit_id": own_id}, run_name=folder.name).info.run_id
        settings = {_mlflow_name(dotted(key)): str(value)[:500] for key, value in leaves(redacted_tree(config))}
        client.log_batch(run_id, params=[self._mlflow.entities.Param(*pair) for pair in settings.items()])
        return run_id

    def on_metrics(self, row: dict[str, Any]) -> None:
        now, as_metric = int(1000 * time.time()), self._mlflow.entities.Metric
        values = {_mlflow_name(name): value for name, value in _scalars(row).items() if math.isfinite(value)}
        with self._not_fatal():
            self._client.log_batch(self._run, [as_metric(*pair, now, row["step"]) for pair in values.items()])

    def on_end(self, status: str) -> None:
        with self._not_fatal():
            self._client.set_terminated(self._run, {"finished": "FINISHED", "failed": "FAILED"}.get(status, "KILLED"))

    @contextmanager
    def _not_fatal(self) -> Iterator[None]:
        try:
            yield
        except self._mlflow.MlflowException as error:
            message = f"MLflow did not take a value: {first_line(error)}."
            warn("tracker-failed", message, "check its server. metrics.jsonl has every value.")


def _mlflow_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name)[:250]
