"""A new run in place of an earlier one, which is lost only once the new one has finished.

The earlier run's files move to `replaced-<id>/`, which is a run folder itself. The summaries say how far a move had
come, so one that was killed is undone by the next command:

    the outer summary has the same id           files were on their way in or out, and go back
    it names that id as `replaces`              the new run has begun, and gives way unless it has results
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sennit.errors import Place, SennitError, note
from sennit.files import display, is_run_folder, move_files, remove, remove_files, write_json, writing
from sennit.training.run_files import CONFIG, MICRO_BATCH, SUMMARY, owned_files
from sennit.training.run_folder import FORMAT, RunFolder


def begin(folder: RunFolder, config: str) -> None:
    """Make `folder` hold a new run, for the text of this config."""
    summary = {"format": FORMAT, "id": uuid.uuid4().hex[:12], "status": "running", "step": 0, "best_step": None}
    with writing(folder.path):
        if not folder.is_retry_of(config):
            remove(folder.path / MICRO_BATCH)
        if folder.exists() and (folder.has_results() or folder.summary().get("step")):
            earlier = folder.summary()
            aside = folder.path / f"replaced-{earlier['id']}"
            write_json(aside / SUMMARY, earlier)
            move_files(folder.path, owned_files(folder.path), aside)
            summary["replaces"] = earlier["id"]
        elif folder.exists():
            remove_files(folder.path, owned_files(folder.path))
        write_json(folder.path / SUMMARY, summary)


def recover(folder: RunFolder) -> None:
    """Bring back the run that was set aside for one that came to nothing."""
    for aside in _set_aside(folder):
        earlier, summary = aside.summary(), folder.summary()
        gives_way = summary.get("replaces") == earlier["id"] and not folder.has_results()
        if not (gives_way or summary["id"] == earlier["id"]):
            continue
        with writing(folder.path):
            if gives_way:
                remove_files(folder.path, owned_files(folder.path))
                write_json(folder.path / SUMMARY, earlier)
            move_files(aside.path, owned_files(aside.path), folder.path)
            remove_files(folder.path, [aside.path / SUMMARY])
        message = "holds its earlier run again, since the run that was to replace it brought no results."
        note("run-restored", message, place=Place(display(folder.path)))
        return


@contextmanager
def keeping_earlier(folder: RunFolder) -> Iterator[None]:
    """Around a run's training, with its folder locked. Only success removes the runs that it replaces."""
    was_finished = folder.exists() and folder.summary()["status"] == "finished"
    before = (folder.summary(), _config(folder), _progress(folder)) if was_finished else None
    try:
        yield
    except BaseException:
        with suppress(SennitError, OSError):  # The disk may be what failed.
            recover(folder)
            if before and before[0]["id"] == folder.summary()["id"] and before[2] == _progress(folder):
                # It was to be made longer, and saved nothing new. So it is the finished run that it was.
                folder.write_config(before[1])
                folder.drop_history_after(before[0]["step"])
                write_json(folder.path / SUMMARY, before[0])
            for aside in _set_aside(folder):
                message = "holds the run that is being replaced, until the new one has finished."
                note("run-set-aside", message, place=Place(display(aside.path)))
        raise
    for aside in _set_aside(folder):
        with writing(aside.path):
            remove_files(folder.path, [*owned_files(aside.path), aside.path / SUMMARY])


def _set_aside(folder: RunFolder) -> list[RunFolder]:
    runs = [RunFolder(path) for path in folder.path.glob("replaced-*") if is_run_folder(path)]
    return [run for run in runs if run.path.name == f"replaced-{run.summary()['id']}"]


def _config(folder: RunFolder) -> str:
    file = folder.path / CONFIG
    return file.read_text("utf-8", "replace") if file.is_file() else ""


def _progress(folder: RunFolder) -> dict[Path, int]:
    """Changes with each new checkpoint or model."""
    files = [*folder.checkpoints.glob("step-*"), *folder.model.glob("*.safetensors")]
    return {file: file.lstat().st_mtime_ns for file in files}
