"""A sweep's folder: its runs, each in a folder of its own, and sweep.json, which lists them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from sennit.errors import Place, SennitError
from sennit.files import display, read_versioned, write_json

FORMAT = 1
_RECORD = "sweep.json"


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def exists(self) -> bool:
        """Goes by the record's content, since other tools write a sweep.json too."""
        with suppress(OSError, ValueError, AttributeError):
            return bool(json.loads((self.path / _RECORD).read_bytes()).get("made_by") == "sennit")
        return False

    def require_own(self) -> None:
        if (self.path / _RECORD).exists() and not self.exists():
            message = f"holds a {_RECORD} that is not sennit's, and a sweep would write over it."
            raise SennitError("output-occupied", message, "choose another `output`.", Place(display(self.path)))

    def runs(self) -> dict[str, dict[str, Any]]:
        """Returns by its folder's name each run's `settings`, and its `error` if it failed."""
        return read_versioned(self.path / _RECORD, FORMAT)["runs"] if self.exists() else {}

    def record(self, name: str, settings: dict[str, str], error: str | None) -> None:
        runs = self.runs() | {name: {"settings": settings, "error": error}}
        write_json(self.path / _RECORD, {"format": FORMAT, "made_by": "sennit", "runs": runs})
