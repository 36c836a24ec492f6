"""Whether a run folder holds this experiment, so that training may go on in it."""

import os
import re
from collections.abc import Mapping

import yaml

from sennit.config.sets import without_set
from sennit.config.tree import differences
from sennit.errors import Finding, Place, SennitError, listing, note, quote
from sennit.experiment.code import code_of, edited, trained_code
from sennit.experiment.config import Config, fill_in
from sennit.experiment.data import Sources, fingerprints, sources_of_split
from sennit.experiment.moves import Move
from sennit.experiment.schema import ExperimentSettings
from sennit.files import display
from sennit.training.run_files import CONFIG, RUN_FILES, SUMMARY
from sennit.training.run_folder import RunFolder
from sennit.training.settings import TrainerSettings

EXECUTION_KEYS = re.compile(
    r"""output | accept | plugins | model\.use_kernels
    | data\.(root|workers|layout|max_bad_rows|fields\.[^.]+\.cache)
    | trainer\.(micro_batch_size|device|precision|log_every|eval_every|save_every|keep|patience|nproc|strategy|timeout
                |stop_at|time_limit|activation_checkpointing|compile|callbacks|trackers|check)(\..*)?
    | task\.(max_new_tokens|temperature|top_p|top_k|repetition_penalty|num_beams)""",
    re.VERBOSE,
)
"""They change how a run is carried out, and not what it learns."""
_COMPARED_OTHERWISE = re.compile(r"trainer\.(epochs|steps)|data\.(train|val)(\..*)?\.path|data\.(test|split_by)(\..*)?")
_HOW_TO_READ = re.compile(
    r"data\.(?P<split>train|val)(\.\d+)?(\.join\.\d+\.source)*\.(type|encoding|delimiter|header|sheet|decimal"
    r"|document|image_extensions|keep_text)"
)
"""What they change shows in the fingerprint of the rows."""
_FIX = "undo the change to resume, choose another `output`, or pass --overwrite to replace that run."


def require_own(folder: RunFolder) -> None:
    """Refuses to write over files that sennit did not make."""
    if folder.exists():
        return
    present = [name for name in (SUMMARY, *RUN_FILES) if os.path.lexists(folder.path / name)]
    lock = folder.path / ".lock"
    if lock.exists() and lock.stat().st_size:
        present.append(lock.name)
    if present:
        message = f"holds {listing(present)} but no run of sennit's, and training would write over that."
        raise SennitError("output-occupied", message, "choose another `output`.", Place(display(folder.path)))


def is_trained(folder: RunFolder, sources: Mapping[str, Sources], total_steps: int, trainer: TrainerSettings) -> bool:
    """Tells whether the run has finished, and these sources and steps ask nothing more of it."""
    summary = folder.summary()
    if summary["status"] != "finished":
        return False
    if fingerprints(sources, summary["format"]).get("test") != summary["data"].get("test"):
        return False
    if not folder.has_checkpoints():
        return bool(summary["total_steps"] == total_steps)
    stored = yaml.safe_load((folder.path / CONFIG).read_text(encoding="utf-8"))["trainer"]
    stops_alike = (stored.get("patience"), stored.get("stop_at")) == (trainer.patience, trainer.stop_at)
    has_stopped = summary.get("stopped_early") and summary["total_steps"] == total_steps and stops_alike
    return (summary["step"] >= total_steps or bool(has_stopped)) and (folder.path / "report.html").exists()


def require_checkpoint(folder: RunFolder) -> None:
    """A run that was killed before its first checkpoint repeats its steps. One that has lost them must not."""
    if (step := folder.summary().get("step")) and not folder.has_checkpoints():
        message = f"has a model from {step:,} steps of training, but no checkpoint to go on from."
        fix = (
            f"restore checkpoints/, or start from its weights with model.init_from={display(folder.path)} and "
            "another `output`, or pass --overwrite to replace it."
        )
        raise SennitError("checkpoint-missing", message, fix, Place(display(folder.path)))


def require_same(folder: RunFolder, config: Config, sources: Mapping[str, Sources]) -> None:
    """Refuses a run that was trained with other settings, rows or code."""
    summary, settings = folder.summary(), fill_in(config)
    problems = _changed_settings(folder, config, settings, sources)
    for split, prints in fingerprints(sources, config.run_format).items():
        if split != "test" and summary.get("data", {}).get(split, prints) != prints:
            pairs = zip(sources_of_split(sources, split), prints, summary["data"][split], strict=False)
            names = [source.name for source, now, before in pairs if now != before] or ["another number of sources"]
            problems.append(f"the rows of data.{split} ({names[0]}) have changed")
    fix = _FIX
    if names := edited(trained_code(folder), code_of(settings)):
        change = f"the code in {listing(names)} has changed"
        if "code-changed" in settings.accept:
            note("code-changed", f"{change}, and the run goes on with it.", place=Place(display(folder.path)))
        else:
            problems.append(change)
            fix += " To go on with the new code, add accept=code-changed."
    if problems:
        raise _another_experiment(folder, problems, fix)


def require_no_fewer_steps(folder: RunFolder, total_steps: int) -> None:
    planned = folder.summary()["total_steps"]
    if total_steps < planned:
        raise _another_experiment(folder, [f"it was planned for {planned} steps, and now has only {total_steps}"], _FIX)


def _another_experiment(folder: RunFolder, problems: list[str], fix: str) -> SennitError:
    message = "holds another experiment:" + "".join(f"\n  {problem}" for problem in problems[:20])
    return SennitError.of([Finding("resume-differs", "error", message, fix, display(folder.path))])


def _changed_settings(
    folder: RunFolder, config: Config, settings: ExperimentSettings, sources: Mapping[str, Sources]
) -> list[str]:
    move = Move.of(folder.path)
    before = yaml.safe_load((folder.path / CONFIG).read_text(encoding="utf-8"))
    now = _as_known_to(before, yaml.safe_load(settings.as_yaml()), config.stated.as_tree(only_stated=True))
    prints, problems = fingerprints(sources, config.run_format), []
    for key, (old, new) in differences(before, now).items():
        plain = without_set(key)
        if EXECUTION_KEYS.fullmatch(plain) or _COMPARED_OTHERWISE.fullmatch(plain) or _has_moved(old, new, move):
            continue
        how_to_read = _HOW_TO_READ.fullmatch(plain)
        if not how_to_read or "stream" in prints.get(how_to_read["split"], ()):
            problems.append(f"{key} was {quote(old)}, and is {quote(new)}")
    return problems


def _has_moved(old: object, new: object, move: Move) -> bool:
    """Says whether they are the same path in a project folder that was moved or copied."""
    return isinstance(old, str) and new in move.counterparts(old)


def _as_known_to(before: object, now: object, stated: object) -> object:
    """Leaves out the keys that a later release added, unless the config states them."""
    if not (isinstance(before, dict) and isinstance(now, dict)):
        return now
    stated_keys = stated if isinstance(stated, dict) else {}
    known = {}
    for key, value in now.items():
        if key in before or key in stated_keys:
            known[key] = _as_known_to(before.get(key), value, stated_keys.get(key))
    return known
