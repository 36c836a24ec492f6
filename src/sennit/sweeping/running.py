"""Trains a sweep's runs one after another in this process, so that they share its imports as well as the caches."""

import filecmp
import gc
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch

from sennit.api.comparing import compare
from sennit.api.training import Run, train
from sennit.config.loading import ConfigLike
from sennit.errors import (
    ConfigError,
    Finding,
    Interrupted,
    SennitError,
    first_line,
    log,
    note,
    plural,
    redacted,
    redacted_tree,
    require,
    warn,
)
from sennit.experiment.schema import ExperimentSettings, SetsSettings, is_share
from sennit.experiment.stored_config import read_config_or_run
from sennit.experiment.weight_files import FROZEN
from sennit.files import is_run_folder, move, scratch_for
from sennit.hashing import digest
from sennit.reporting.comparison import main_metric
from sennit.sweeping.space import MOST_RUNS, Combination, Space
from sennit.training import distributed
from sennit.training.sweep_folder import SweepFolder

_BYTES_LEFT_UNCOLLECTED = 200 << 20
_CHECKED_ALIKE = re.compile(r"seed|data\.val|(optimizer|schedule)\..*")
"""Runs that differ only in these have the same data and model, which the doctor then examines once."""


@dataclass(frozen=True)
class Sweep:
    """Reads a sweep's folder, which `sennit.compare` takes."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def runs(self) -> list[Run]:
        """Lists those that finished."""
        return [Run(self.path / name) for name, run in SweepFolder(self.path).runs().items() if not run["error"]]

    @property
    def failures(self) -> dict[str, str]:
        """Gives the error of each run that failed, by the name of its folder."""
        return {name: run["error"] for name, run in SweepFolder(self.path).runs().items() if run["error"]}

    def compare(self, sort: str | None = None, as_frame: bool = False) -> Any:
        """Returns `sennit.compare` of its runs."""
        return compare(self.path, sort=sort, as_frame=as_frame)


def sweep(
    config: ConfigLike, *overrides: str, folds: int | None = None, trials: int | None = None, overwrite: bool = False
) -> Sweep:
    """Trains a run for each combination of the values in `key=a,b,c`, and for each of `folds` folds of train.

    With `trials`, Optuna chooses that many combinations, and `key=low..high` is a range. The runs go into the config's
    `output`. Those that are finished are kept, and one that fails does not stop the others.
    """
    if (folds is not None and not 2 <= folds <= 1000) or (trials is not None and trials < 1):
        raise ConfigError("config-value", "a sweep takes 2 to 1,000 folds, and 1 trial or more.", "correct the number.")
    if distributed.is_launched():
        raise ConfigError("config-value", "a sweep cannot run under torchrun.", "give it trainer.nproc=N instead.")
    space = Space.of(overrides, trials is not None)
    if folds and any(key.startswith("data.val") for key in space.choices):
        raise ConfigError("config-override", "--folds sets data.val, which is given too.", "leave one of them out.")
    repeats = [
        ({"data.val": f"fold {fold}/{folds}"} if folds else {}) | ({"seed": seed} if seed else {})
        for fold, seed in product(range(1, (folds or 1) + 1), space.seeds or [""])
    ]
    total = len(repeats) * (trials or space.grid_size)
    if total > MOST_RUNS:
        message = f"these values make {total:,} runs, and a sweep has at most {MOST_RUNS:,}."
        raise ConfigError("config-value", message, "list fewer, or search among them with --trials N.")
    settings = _first_valid(config, space)
    if folds and isinstance(settings, SetsSettings):
        fix = "list the folds of one set as values, such as 'sets.NAME.data.val=fold 1/3,fold 2/3,fold 3/3'."
        raise ConfigError("config-value", "--folds cuts one training split, and this config has `sets`.", fix)
    if folds and settings.data.val and not is_share(settings.data.val):
        note("val-unread", "with --folds each run is scored on a fold of train, so the file of data.val is not read.")
    runner = _Runner(config, space, _folder_for(Path(settings.output)), total, overwrite)
    if trials:
        if not folds and not any(part.data.val for part in settings.parts.values()):
            raise ConfigError("config-required", "a search needs data.val to go by.", "set it, or give --folds 5.")
        _search(runner, space, repeats, trials, settings.seed)
    else:
        for combination, repeat in product(space.grid(), repeats):
            runner.run(combination | repeat)
    if len(runner.errors) == runner.started:
        raise runner.errors[0]
    if runner.errors:
        message = f"{len(runner.errors)} of {plural(runner.started, 'run')} failed."
        warn("runs-failed", message, "mend the cause. The same command then trains only those.")
    return Sweep(runner.folder.path)


def _first_valid(config: ConfigLike, space: Space) -> ExperimentSettings:
    """A mistake that every run would make, such as a misspelt key, is refused before any."""
    errors = []
    lows = {key: low for key, (low, _) in space.ranges.items()}
    for combination in space.grid():
        try:
            return read_config_or_run(config, space.overrides(combination | lows))[0]
        except ConfigError as error:
            errors.append(error)
            if len(errors) == 50:
                break
    raise errors[0]


def _folder_for(output: Path) -> SweepFolder:
    """Where `output` holds a run of its own already, the sweep goes beside it."""
    beside = SweepFolder(output.with_name(f"{output.name}-sweep"))
    folder = beside if is_run_folder(output) and not SweepFolder(output).exists() else SweepFolder(output)
    folder.require_own()
    return folder


def _search(runner: "_Runner", space: Space, repeats: list[Combination], trials: int, seed: int) -> None:
    """The sampler is seeded, so a search that resumes asks for the finished runs again, and then goes on."""
    optuna = require("optuna", "search")
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(
            direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=6)
        )
        for _ in range(trials):
            trial = study.ask()
            combination = space.suggested(trial)
            merits = [runner.run(combination | repeat) for repeat in repeats]
            if None in merits:
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
            else:
                study.tell(trial, fmean(merit for merit in merits if merit is not None))
    finally:
        optuna.logging.set_verbosity(verbosity)


class _Runner:
    def __init__(self, config: ConfigLike, space: Space, folder: SweepFolder, total: int, overwrite: bool) -> None:
        self.config, self.space, self.folder, self.total, self.overwrite = config, space, folder, total, overwrite
        self.started = 0
        self.errors: list[SennitError] = []
        self._memory = psutil.Process().memory_info().rss
        self._checked: set[str] = set()
        self._shown: set[tuple[str, str | None]] = set()
        self._frozen_files: list[Path] = []

    def run(self, combination: Combination) -> float | None:
        """Trains or resumes one run. Returns its main metric on val, negated if lower is better, or None."""
        name, self.started = _name_of(combination), self.started + 1
        kind = digest({key: value for key, value in combination.items() if not _CHECKED_ALIKE.fullmatch(key)})
        overrides = [*self.space.overrides(combination), *["trainer.check=false"] * (kind in self._checked)]
        path = str((self.folder.path / name).absolute()).replace("${", r"\${")
        log.info("Run %d of %d: %s", self.started, self.total, name)
        try:
            with self._quietly():
                run = train(self.config, *overrides, f"output={path}", overwrite=self.overwrite)
        except Interrupted:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}."
            self.errors.append(error if isinstance(error, SennitError) else SennitError("unexpected", cause))
            self.folder.record(name, redacted_tree(combination), redacted(str(self.errors[-1])))
            log.warning("It failed: %s", self.errors[-1])
            return None
        finally:
            if psutil.Process().memory_info().rss > self._memory + _BYTES_LEFT_UNCOLLECTED or torch.cuda.is_available():
                gc.collect()  # A model is in cycles with its hooks. Looking for them takes longer than a small run.
        self._checked.add(kind)
        self._share_frozen_weights(run.path / "model" / FROZEN)
        self.folder.record(name, redacted_tree(combination), None)
        metric, is_higher_better = main_metric(run.summary)
        value = run.metrics.get("val", {}).get(metric)
        if value is None:
            return None
        log.info("  val %s %.4f", metric, value)
        return value if is_higher_better else -value

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """The first run speaks as any does. Later ones give only the warnings that are new."""

        def is_new(record: logging.LogRecord) -> bool:
            finding = record.args[0] if isinstance(record.args, tuple) and record.args else None
            key = (finding.code, finding.file) if isinstance(finding, Finding) else (str(record.msg), None)
            is_shown = self.started == 1 or key not in self._shown
            self._shown.add(key)
            return is_shown

        level = log.level
        log.setLevel(level if self.started == 1 else max(log.getEffectiveLevel(), logging.WARNING))
        log.addFilter(is_new)
        try:
            yield
        finally:
            log.removeFilter(is_new)
            log.setLevel(level)

    def _share_frozen_weights(self, file: Path) -> None:
        """Equal files become links to one. sennit replaces such a file whole, and never writes into it."""
        with suppress(OSError):
            twin = next((other for other in self._frozen_files if filecmp.cmp(file, other, shallow=False)), None)
            if twin is None:
                self._frozen_files += [file] * file.is_file()
            elif not twin.samefile(file):
                link = scratch_for(file)
                link.hardlink_to(twin)
                move(link, file)


def _name_of(combination: Combination) -> str:
    """Returns a name that any file system takes, and that differs for any two combinations."""
    parts = []
    for key, value in combination.items():
        last = key.rpartition(".")[2]
        is_clear = sum(other.rpartition(".")[2] == last for other in combination) == 1
        is_fold = key == "data.val" and value.startswith("fold ")
        parts.append(
            value.replace(" ", "-").replace("/", "-of-") if is_fold else f"{last if is_clear else key}-{value}"
        )
    name = "_".join(parts) or "run"
    safe = re.sub(r"[^a-z0-9_.+-]+", "-", redacted(name).lower())[:100].rstrip(".")
    return name if safe == name else f"{safe}-{digest(combination)[:6]}"
