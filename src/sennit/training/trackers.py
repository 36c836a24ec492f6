"""TensorBoard and Weights & Biases. After a resume, each goes on with the run that it had."""

import json
import sys
from pathlib import Path
from typing import Any, Literal

from torch import nn

from sennit.config.settings import ComponentSettings
from sennit.errors import SennitError, first_line, redacted_tree, require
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
