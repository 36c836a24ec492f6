"""The files of a run, apart from its checkpoints and its model."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sennit.data.loading.ledger import Ledger
from sennit.errors import Place, SennitError, redacted
from sennit.files import (
    display,
    is_run_folder,
    move_files,
    read_versioned,
    remove,
    remove_files,
    scratch_for,
    write_json,
    write_text,
    writing,
)
from sennit.hashing import digest
from sennit.training import run_files
from sennit.training.run_files import CONFIG, MICRO_BATCH, MODEL_ABOUT, SUMMARY

FORMAT = 2
"""Of new runs. A run keeps the format that it began with, and with it the rules by which its data was split."""


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.model, self.checkpoints = self.path / "model", self.path / "checkpoints"

    def exists(self) -> bool:
        return is_run_folder(self.path)

    def require(self) -> "RunFolder":
        if not self.exists():
            if (self.path / SUMMARY).is_file() and (self.model / MODEL_ABOUT).is_file():
                self.summary()  # It says so if it is damaged.
            fix = "give the folder that `sennit train` wrote, which the config names as `output`."
            raise SennitError("run-missing", "holds no run.", fix, Place(display(self.path)))
        return self

    def has_results(self) -> bool:
        return self.has_model() or self.has_checkpoints()

    def has_model(self) -> bool:
        return (self.model / MODEL_ABOUT).exists() or (self.model / "model.safetensors").exists()

    def has_checkpoints(self) -> bool:
        return bool(run_files.checkpoints(self.checkpoints))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock ends with its process, however that ends."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path / ".lock")
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=2)
            except Timeout:
                fix = "wait for it or stop it, or choose another `output`."
                raise SennitError(
                    "run-locked", "another process is training here.", fix, Place(display(self.path))
                ) from None
        try:
            yield
        finally:
            lock.release()

    def tidy(self) -> None:
        for leftover in run_files.leftovers(self.path):
            remove(leftover)

    def summary(self) -> dict[str, Any]:
        return read_versioned(self.path / SUMMARY, FORMAT)

    def update(self, **changes: Any) -> None:
        write_json(self.path / SUMMARY, self.summary() | changes)

    def write_config(self, text: str) -> None:
        """A URL's password or signature must be there to resume with, so then the file is its owner's alone."""
        write_text(self.path / CONFIG, text, private=redacted(text) != text)

    def new_model_place(self) -> Path:
        """Where to write a whole model folder, for `adopt_model`. What is in model/ already may be the user's."""
        return scratch_for(self.model / "model") if self.model.exists() else self.model

    def adopt_model(self, written: Path) -> None:
        """Make the files in `written` the run's model, and record that sennit made them."""
        files = run_files.described_last([path for path in written.rglob("*") if path.is_file()])
        names = [file.relative_to(written).as_posix() for file in files]
        if written != self.model:
            earlier = [file.relative_to(self.model).as_posix() for file in run_files.model_files(self.model)]
            with writing(self.model):
                for name in names:
                    if name not in earlier and (self.model / name).exists():
                        (self.model / name).rename(self.model / f"{name}.{written.name.split('.')[2]}.kept")
                self.update(model_files=sorted({*earlier, *names}))
                move_files(written, files, self.model)
                remove_files(self.model, [self.model / name for name in earlier if name not in names])
            remove(written)
        self.update(model_files=names)

    def _lines(self, name: str) -> list[dict[str, Any]]:
        rows = []
        with suppress(FileNotFoundError):
            for line in (self.path / name).read_text(encoding="utf-8").splitlines():
                with suppress(ValueError):  # A kill can leave half a line.
                    rows.append(json.loads(line))
        return rows

    def _rewrite(self, name: str, rows: list[dict[str, Any]]) -> None:
        write_text(self.path / name, "".join(f"{json.dumps(row)}\n" for row in rows))

    def history(self) -> list[dict[str, Any]]:
        return self._lines("metrics.jsonl")

    def rewind(self, step: int, ledgers: Mapping[str, Ledger]) -> None:
        """Drop the rows that came after a checkpoint, since they are about to come again."""
        self.drop_history_after(step)
        self.save_ledgers(ledgers)

    def drop_history_after(self, step: int) -> None:
        self._rewrite("metrics.jsonl", [row for row in self.history() if row["step"] <= step])

    def log(self, row: Mapping[str, Any]) -> None:
        finite = {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in row.items()}
        self._append("metrics.jsonl", [finite])

    def _append(self, name: str, rows: list[dict[str, Any]]) -> None:
        with writing(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(f"{json.dumps(row)}\n" for row in rows)

    def skipped(self) -> list[dict[str, Any]]:
        return self._lines("skipped.jsonl")

    def add_skipped(self, split: str, entries: list[dict[str, Any]]) -> None:
        self._append("skipped.jsonl", [{"split": split, **entry} for entry in entries])

    def save_ledgers(self, ledgers: Mapping[str, Ledger]) -> None:
        self._rewrite(
            "skipped.jsonl", [{"split": k, **row} for k, ledger in ledgers.items() for row in ledger.entries()]
        )

    @property
    def micro_batch_limit(self) -> int | None:
        """The largest that may still fit, if memory has run out in this run before."""
        with suppress(OSError, ValueError, IndexError):
            return int((self.path / MICRO_BATCH).read_text().split()[0])
        return None

    @micro_batch_limit.setter
    def micro_batch_limit(self, size: int) -> None:
        config = (self.path / CONFIG).read_text("utf-8")
        write_text(self.path / MICRO_BATCH, f"{size} {self.summary()['id']} {digest(config)}")

    def is_retry_of(self, config: str) -> bool:
        """Whether memory ran out for this config before its first results, as it would again without the limit."""
        with suppress(OSError, ValueError):
            _, run, tried = (self.path / MICRO_BATCH).read_text().split()
            return tried == digest(config) and not (self.has_results() and run == self.summary()["id"])
        return False
