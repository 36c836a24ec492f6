"""fitted.safetensors: what a model learned after its last step, which is its ensemble and its task's decisions.

The file names the step of the weights that it belongs to, since a run that goes on replaces those first.
"""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from sennit.ensemble.model import Ensemble
from sennit.errors import Place, SennitError, first_line, warn
from sennit.experiment.weight_files import WEIGHTS
from sennit.files import atomically, display, require_format
from sennit.models import Network
from sennit.tasks import Task
from sennit.training.run_files import FITTED

FORMAT = 1


def _step_of_weights(folder: Path) -> str:
    with safe_open(folder / WEIGHTS, "pt") as file:
        return str((file.metadata() or {}).get("step"))


def write_fitted(folder: Path, ensemble: Ensemble | None, task: Task) -> None:
    about = {"ensemble": ensemble and ensemble.description(), "decisions": dict(task.decisions)}
    metadata = {"sennit_format": str(FORMAT), "step": _step_of_weights(folder), "about": json.dumps(about)}
    with atomically(folder / FITTED) as scratch:
        try:
            save_file(ensemble.tensors() if ensemble else {}, scratch, metadata)
        except SafetensorError as error:
            raise OSError(first_line(error)) from error


def restore_fitted(folder: Path, model: Network, task: Task, is_expected: bool, set_name: str = "") -> None:
    """Gives the model its ensemble and the task its decisions. `is_expected` says that the run asked for either."""
    path = folder / FITTED
    if path.exists():
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata()
                require_format(int(metadata["sennit_format"]), FORMAT, path)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is no mapping
        except (OSError, SafetensorError, KeyError, TypeError) as error:
            message = f"cannot be read: {first_line(error)}."
            raise SennitError("file-damaged", message, "restore it from a copy.", Place(display(path))) from error
        if metadata["step"] == _step_of_weights(folder):
            about = json.loads(metadata["about"])
            model.ensemble = about["ensemble"] and Ensemble.restored(about["ensemble"], tensors)
            task.decisions = about["decisions"].get(set_name, {}) if set_name else about["decisions"]
            task.review_decisions()
            return
    if is_expected and (task.decided_on_val or not set_name):
        message = f"has no {FITTED} for its weights, so it runs with no ensemble, calibration, threshold or interval."
        warn("model-unfinished", message, "let its training finish, and copy the whole folder.", Place(display(folder)))
    else:
        task.review_decisions()
