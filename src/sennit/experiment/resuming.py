"""Whether a run folder holds this experiment, so that training may go on in it."""

import re
from typing import Any

import yaml

from sennit.config.tree import differences
from sennit.errors import Finding, Place, SennitError, listing, quote
from sennit.experiment.assembly import Experiment
from sennit.files import display
from sennit.training.run_folder import RUN_FILES, RunFolder

EXECUTION_KEYS = re.compile(
    r"""output | accept | plugins
    | data\.(root|workers|layout|max_bad_rows|fields\.[^.]+\.cache)
    | trainer\.(micro_batch_size|device|precision|log_every|eval_every|save_every|keep|patience|nproc|strategy|timeout
                |activation_checkpointing|compile|callbacks|trackers|check)(\..*)?
    | task\.(max_new_tokens|temperature|top_p|top_k|repetition_penalty|num_beams)""",
    re.VERBOSE,
)
"""They change how a run is carried out, and not what it learns."""
_COMPARED_OTHERWISE = re.compile(r"trainer\.(epochs|steps)|data\.(train|val)(\..*)?\.path|data\.test(\..*)?")
_FIX = "undo the change to resume, choose another `output`, or pass --overwrite to replace that run."


def require_own(folder: RunFolder) -> None:
    """Never write over files that sennit did not make."""
    if not folder.exists() and (present := [name for name in RUN_FILES if (folder.path / name).exists()]):
        message = f"holds {listing(present)} but no run, and training would write over that."
        raise SennitError("output-occupied", message, "choose another `output`.", Place(display(folder.path)))


def require_same(folder: RunFolder, experiment: Experiment) -> None:
    summary, place = folder.summary(), display(folder.path)
    before = yaml.safe_load((folder.path / "config.yaml").read_text(encoding="utf-8"))
    now = experiment.settings.as_tree()
    problems = [
        f"{key} was {quote(old)}, and is {quote(new)}"
        for key, (old, new) in differences(before, _as_known_to(before, now, experiment)).items()
        if not EXECUTION_KEYS.fullmatch(key) and not _COMPARED_OTHERWISE.fullmatch(key)
    ]
    for split, prints in experiment.fingerprints().items():
        if split != "test" and summary["data"].get(split, prints) != prints:
            problems.append(f"the rows of data.{split} ({experiment.sources(split)[0].name}) have changed")
    if not problems and experiment.total_steps < summary["total_steps"]:
        problems.append(f"it was planned for {summary['total_steps']} steps, and now has only {experiment.total_steps}")
    if problems:
        message = "holds another experiment:\n" + "".join(f"  {problem}\n" for problem in problems[:20])
        raise SennitError.of([Finding("resume-differs", "error", message.rstrip("\n"), _FIX, place)])


def _as_known_to(before: Any, now: Any, experiment: Experiment) -> Any:
    """Leave out the keys that a later release added, unless the config states them."""

    def pruned(old: Any, new: Any, stated: Any) -> Any:
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return new
        stated = stated if isinstance(stated, dict) else {}
        return {
            key: pruned(old.get(key), value, stated.get(key))
            for key, value in new.items()
            if key in old or key in stated
        }

    return pruned(before, now, experiment.stated.as_tree(only_stated=True))
