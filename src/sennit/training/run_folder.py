"""The files of a run, apart from its checkpoints and its model."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sennit.data.ledger import Ledger
from sennit.errors import Place, SennitError
from sennit.files import PARTIAL, display, read_versioned, remove, write_json, write_text, writing

FORMAT = 1
RUN_FILES = ("checkpoints", "model", "metrics.jsonl", "skipped.jsonl", "report.html", "tensorboard", "config.yaml")
_MICRO_BATCH = "micro_batch_size"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.model, self.checkpoints = self.path / "model", self.path / "checkpoints"

    def exists(self) -> bool:
        return (self.path / "summary.json").is_file()

    def require(self) -> "RunFolder":
        if not self.exists():
            fix = "give the folder that `sennit train` wrote, which the config names as `output`."
            raise SennitError("run-missing", "holds no run.", fix, Place(display(self.path)))
        return self

    def has_results(self) -> bool:
        return self.model.exists() or any(self.checkpoints.glob("step-*"))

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

    def clear(self, config: str) -> None:
        """Remove the run's own files, and nothing else that is here, to make way for a run of `config`."""
        before = self.path / "config.yaml"
        # Memory may have run out before the first checkpoint, and would again with the same micro-batches.
        is_retry = not self.has_results() and before.is_file() and before.read_text("utf-8", "replace") == config
        for name in RUN_FILES if is_retry else (*RUN_FILES, f".{_MICRO_BATCH}"):
            path = self.path / name
            if path.exists():
                remove(path.rename(self.path / f".{name}{PARTIAL}"))
        remove(self.path / "summary.json")

    def tidy(self) -> None:
        for folder in (self.path, self.model):
            for leftover in folder.glob(f".*{PARTIAL}"):
                remove(leftover)

    def summary(self) -> dict[str, Any]:
        return read_versioned(self.path / "summary.json", FORMAT)

    def update(self, **changes: Any) -> None:
        write_json(self.path / "summary.json", (self.summary() if self.exists() else {"format": FORMAT}) | changes)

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
        self._rewrite("metrics.jsonl", [row for row in self.history() if row["step"] <= step])
        self.save_ledgers(ledgers)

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
        with suppress(OSError, ValueError):
            return int((self.path / f".{_MICRO_BATCH}").read_text())
        return None

    @micro_batch_limit.setter
    def micro_batch_limit(self, size: int) -> None:
        write_text(self.path / f".{_MICRO_BATCH}", str(size))
