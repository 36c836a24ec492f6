"""What an examination found, and how much it looked at."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sennit.errors import Finding, SennitError, listener, plural

_ORDER = ("error", "warning", "info")


@dataclass(frozen=True)
class BadRow:
    """A row that cannot be used, with its own cause."""

    split: str
    file: str | None
    line: int | None
    code: str
    message: str
    fix: str


@dataclass
class Report:
    """Holds what a check found, and how much it looked at."""

    findings: list[Finding] = field(default_factory=list)
    coverage: dict[str, Any] = field(default_factory=dict)
    """What was read in full, what was sampled, and which experiments ran."""
    bad_rows: list[BadRow] = field(default_factory=list, init=False)
    """Each one that the check met. `findings` folds those with the same cause."""

    @property
    def ok(self) -> bool:
        """Whether nothing is an error. Warnings are still worth reading."""
        return not self.of("error")

    def of(self, severity: str) -> list[Finding]:
        """Returns the findings of one severity."""
        return [finding for finding in self.findings if finding.severity == severity]

    def add(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if finding not in self.findings:
                self.findings.append(finding)
        self.findings.sort(key=lambda finding: _ORDER.index(finding.severity))

    def add_bad_rows(self, split: str, findings: Iterable[Finding]) -> None:
        rows = (BadRow(split, found.file, found.line, found.code, found.message, found.fix) for found in findings)
        self.bad_rows += dict.fromkeys(rows)  # A row that gives several samples fails once for each.

    @contextmanager
    def catching(self) -> Iterator[None]:
        """An error ends one line of inquiry, and not the others."""
        try:
            yield
        except SennitError as error:
            self.add(error.findings)

    def as_json(self) -> dict[str, Any]:
        """Returns the findings, bad rows and coverage as JSON values."""
        return {
            "findings": list(map(asdict, self.findings)),
            "bad_rows": list(map(asdict, self.bad_rows)),
            "coverage": self.coverage,
        }

    def verdict(self) -> str:
        """Returns a sentence that counts the errors and warnings."""
        counts = [plural(len(self.of(kind)), kind) for kind in ("error", "warning") if self.of(kind)]
        return f"Found {' and '.join(counts)}." if counts else "Found no problems."

    def __str__(self) -> str:
        return "\n\n".join([*(f"{finding.severity}: {finding}" for finding in self.findings), self.verdict()])


def accepted(finding: Finding, codes: Iterable[str]) -> Finding:
    return replace(finding, severity="info", fix="none: the config accepts it.") if finding.code in codes else finding


@contextmanager
def listening(report: Report, accept: Iterable[str] = (), show: bool = True) -> Iterator[None]:
    """Collects the findings that are announced on the way. Each is shown once, unless it is accepted."""

    def hear(finding: Finding) -> bool:
        is_shown = show and finding.code not in accept and finding not in report.findings
        report.add([accepted(finding, accept)])
        return is_shown

    token = listener.set(hear)
    try:
        yield
    finally:
        listener.reset(token)
