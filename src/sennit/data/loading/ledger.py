"""The account of rows that were left out. Too many of them stop the work."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from sennit.data.loading.causes import MOST_CAUSES_OF_A_CODE, Cause, cause_of, grouped_by_cause
from sennit.errors import Finding, Place, SennitError, announce, log, plural

_ANNOUNCED_OF_A_CAUSE = 3
_STREAM_ALLOWANCE = 1000
_KEYS = ("file", "line", "code", "message", "fix")


class Skipped(NamedTuple):
    id: int
    """The sample's number."""
    finding: Finding


class Ledger:
    """Counts each bad row once, however many epochs meet it. `budget` is a count, or a share such as "1%"."""

    def __init__(self, budget: int | str, total: int | None, is_quiet: bool = False) -> None:
        self.budget, self.total, self.is_quiet = budget, total, is_quiet
        self.rows: dict[int, Finding] = {}
        self._counted: set[int] = set()
        self._announced: dict[str, Counter[Cause | None]] = defaultdict(Counter)
        """By code, the rows of each cause. None stands for all causes past the limit."""

    def allowed(self, seen: int = 0) -> int:
        if isinstance(self.budget, int):
            return self.budget
        total = max(seen, _STREAM_ALLOWANCE) if self.total is None else self.total
        return math.ceil(float(self.budget[:-1]) * total / 100 - 1e-9)

    def add(self, skipped: Iterable[Skipped]) -> list[int]:
        """Records bad rows, and returns the samples that are new to it."""
        new = []
        for sample, finding in skipped:
            self._counted.add(sample)
            if sample not in self.rows:
                self.rows[sample] = finding
                new.append(sample)
                self._announce(finding)
        return new

    def _announce(self, finding: Finding) -> None:
        if self.is_quiet:
            return
        counts, cause = self._announced[finding.code], cause_of(finding)
        if cause not in counts and len(counts) >= MOST_CAUSES_OF_A_CODE:
            counts[None] += 1
            if counts[None] == 1:
                log.warning("Rows with yet other causes are left out with [%s], and not shown.", finding.code)
            return
        counts[cause] += 1
        if counts[cause] <= _ANNOUNCED_OF_A_CAUSE:
            announce(replace(finding, severity="warning", message=f"{finding.message} The row is left out."))
        elif counts[cause] == _ANNOUNCED_OF_A_CAUSE + 1:
            place = Place(finding.file, finding.line)
            log.warning(
                "More rows are left out with [%s], as %s is. They are counted, but not shown.", finding.code, place
            )

    def restore(self, entries: Iterable[dict[str, Any]], is_still_bad: Callable[[int], bool]) -> None:
        """Takes over the rows of an earlier start. One that has been mended stays on record, but no longer counts."""
        for entry in entries:
            self.rows[entry["id"]] = Finding(severity="error", **{key: entry[key] for key in _KEYS})
            if is_still_bad(entry["id"]):
                self._counted.add(entry["id"])

    def enforce(self) -> None:
        allowed = self.allowed(max(self.rows, default=0) if self.total is None else 0)
        if len(self._counted) > allowed:
            message = f"{plural(len(self._counted), 'row')} could not be used, and max_bad_rows allows {allowed:,}."
            fix = "mend the rows, or raise data.max_bad_rows to go on without them."
            examples = grouped_by_cause(self.rows[sample] for sample in sorted(self._counted))
            raise SennitError.of([*examples, Finding("too-many-bad-rows", "error", message, fix)])

    def entries(self, samples: Iterable[int] | None = None) -> list[dict[str, Any]]:
        chosen = self.rows if samples is None else samples
        return [{key: getattr(self.rows[sample], key) for key in _KEYS} | {"id": sample} for sample in chosen]
