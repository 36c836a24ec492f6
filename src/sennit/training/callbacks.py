"""Observers of a run."""

import inspect
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from sennit import registry
from sennit.config.settings import ComponentSettings
from sennit.errors import ConfigError


class Callback:
    """Observes a run.

    Called on the first rank only. Random numbers that it draws change nothing, since each step is seeded anew.
    """

    kind: ClassVar[str] = "callback"
    Settings: ClassVar[Any] = ComponentSettings

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def on_start(self, folder: Path, config: dict[str, Any], model: nn.Module, step: int) -> None:
        """Is called before the first step.

        `step` is the number of steps already done, which is above 0 after a resume.
        """

    def on_step(self, step: int) -> None:
        """After each update."""

    def on_metrics(self, row: dict[str, Any]) -> None:
        """With each row of metrics.jsonl."""

    def on_checkpoint(self, step: int, path: Path) -> None:
        """Is called after a checkpoint is written."""

    def on_end(self, status: str) -> None:
        """Is called at the end. `status` is finished, interrupted or failed."""


def build_callback(settings: ComponentSettings) -> Callback:
    """Refuses a method that could not be called, which would otherwise fail only when its event comes."""
    callback: Callback = registry.lookup("callback", str(settings.type))(settings)
    for event in (name for name in vars(Callback) if name.startswith("on_")):
        arguments = list(inspect.signature(getattr(Callback, event)).parameters)
        try:
            inspect.signature(getattr(callback, event)).bind(*arguments[1:])
        except TypeError:
            message = f"{type(callback).__name__}.{event} does not take the arguments that it is called with."
            raise ConfigError("plugin-member", message, f"define it as {event}({', '.join(arguments)}).") from None
    return callback
