"""The account of rows that were left out. Too many of them stop the work."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from sennit.errors import Finding, SennitError, announce, grouped, log, plural

_ANNOUNCED_OF_A_KIND = 3
_STREAM_ALLOWANCE = 1000


class Skipped(NamedTuple):
    id: int
    """The sample's number."""
    finding: Finding


class Ledger:
    """Each bad row once, however many epochs meet it. `budget` is a count, or a share such as "1%"."""

    def __init__(self, budget: int | str, total: int | None, is_quiet: bool = False) -> None:
        self.budget, self.total, self.is_quiet = budget, total, is_quiet
        self.rows: dict[int, Finding] = {}
        self._by_code: dict[str, int] = {}

    def allowed(self, seen: int = 0) -> int:
        if isinstance(self.budget, int):
            return self.budget
        total = max(seen, _STREAM_ALLOWANCE) if self.total is None else self.total
        return math.ceil(float(self.budget[:-1]) * total / 100 - 1e-9)

    def add(self, skipped: Iterable[Skipped], quiet: bool = False) -> None:
        for sample, finding in skipped:
            if sample in self.rows:
                continue
            self.rows[sample] = finding
            count = self._by_code[finding.code] = self._by_code.get(finding.code, 0) + 1
            if quiet or self.is_quiet or count > _ANNOUNCED_OF_A_KIND + 1:
                continue
            if count <= _ANNOUNCED_OF_A_KIND:
                message = f"{finding.message} The row is left out."
                announce(Finding(finding.code, "warning", message, finding.fix, finding.file, finding.line))
            else:
                log.warning("More rows are left out with [%s]. They are counted, but not shown.", finding.code)

    def enforce(self) -> None:
        allowed = self.allowed(max(self.rows, default=0) if self.total is None else 0)
        if len(self.rows) > allowed:
            message = f"{plural(len(self.rows), 'row')} could not be used, and max_bad_rows allows {allowed:,}."
            fix = "mend the rows, or raise data.max_bad_rows to go on without them."
            raise SennitError.of([*grouped(self.rows.values()), Finding("too-many-bad-rows", "error", message, fix)])

    def entries(self) -> list[dict[str, Any]]:
        keys = ("file", "line", "code", "message", "fix")
        return [{key: getattr(found, key) for key in keys} | {"id": sample} for sample, found in self.rows.items()]
