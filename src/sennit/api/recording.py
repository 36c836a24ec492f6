"""What training writes into its run folder about the experiment: at the start, and with each better model."""

import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sennit import __version__
from sennit.api.outputs import config_files
from sennit.experiment import ensembling, reference, starting
from sennit.experiment.assembly import Experiment
from sennit.experiment.code import code_of, trained_code
from sennit.experiment.data import fingerprints
from sennit.experiment.saved import save_model
from sennit.training import replacing
from sennit.training.engine import Engine
from sennit.training.run_files import MODEL_ABOUT
from sennit.training.run_folder import RunFolder


def record_start(experiment: Experiment, folder: RunFolder, total_steps: int, launchers: list[str]) -> None:
    config = experiment.settings.as_yaml()
    libraries = {"sennit": __version__} | {name: version(name) for name in ("torch", "transformers", "timm", "peft")}
    if not experiment.config.resumes:
        replacing.begin(folder, config)
        folder.update(has_frozen_copy=bool(experiment.settings.model.init_from))
        starting.record(experiment.model, folder)
        reference.record(experiment, folder)
    folder.tidy()
    folder.write_config(config)
    summary = folder.summary()
    folder.update(
        status="running",
        total_steps=total_steps,
        data=fingerprints(experiment.sources_by_split, experiment.config.run_format),
        code=code_of(experiment.settings),
        model_code=summary.get("model_code", trained_code(folder)),
        launchers=launchers,
        versions=libraries,
    )
    record_configs(folder, experiment.config.tree)


def record_configs(folder: RunFolder, tree: dict[str, Any]) -> None:
    """Records the config files, so that no output replaces them.

    Their names are relative, to follow a moved project.
    """
    run = folder.path.resolve()
    names = {name for name in folder.summary().get("configs", ()) if (run / name).exists()}
    names |= {os.path.relpath(file.resolve(), run) for file in config_files(tree) if file.anchor == run.anchor}
    folder.update(configs=sorted(names))


def record_model(experiment: Experiment, folder: RunFolder, engine: Engine, step: int) -> None:
    """Saves the weights, or the whole folder if there is none yet or its copies of the user's code are out of date."""

    def place_for_whole() -> Path | None:
        summary = folder.summary()
        is_current = (folder.model / MODEL_ABOUT).exists() and summary["model_code"] == summary["code"]
        return None if is_current else folder.new_model_place()

    def adopt(written: Path) -> None:
        folder.adopt_model(written)
        folder.update(model_code=folder.summary()["code"])

    whole = experiment.ranks.on_first(place_for_whole)
    decides = any(part.task.decided_on_val and "val" in part.splits for part in experiment.parts.values())
    is_fitted_later = bool(decides or ensembling.settings_in_effect(experiment))
    save_model(whole or folder.model, engine, experiment.task, experiment.settings.plugins, step, is_fitted_later)
    if whole:
        experiment.ranks.on_first(lambda: adopt(whole))
