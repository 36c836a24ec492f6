"""What sennit tells users when something is wrong: a place, a cause and a fix."""

import difflib
import importlib
import json
import logging
import re
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Literal, NamedTuple, Self

log = logging.getLogger("sennit")

Severity = Literal["error", "warning", "info"]


class Place(NamedTuple):
    """Where something stands. `line` counts from 1; in a file without lines it is the row."""

    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file or ""


NOWHERE = Place()


@dataclass(frozen=True)
class Finding:
    """One problem, or `count` problems of one kind with the first as their example."""

    code: str
    severity: Severity
    message: str
    fix: str = ""
    file: str | None = None
    line: int | None = None
    count: int = 1

    def __str__(self) -> str:
        place = f"{Place(self.file, self.line)}: " if self.file else ""
        more = f" {plural(self.count - 1, 'more row')} like this." if self.count > 1 else ""
        fix = f"\nFix: {self.fix}" if self.fix else ""
        return printable(f"{place}{self.message}{more}{fix}   [{self.code}]")


class SennitError(Exception):
    """A problem with the data, model or run that the user can mend. `findings` says how."""

    exit_status = 1
    is_shared = False
    """Whether every rank raises it, so that one of them is enough to say it."""

    def __init__(self, code: str, message: str, fix: str = "", place: Place = NOWHERE) -> None:
        super().__init__(code, message, fix, place)
        self.findings = [Finding(code, "error", message, fix, *place)]

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> Self:
        error = cls("", "")
        error.findings = [replace(finding, severity="error") for finding in findings]
        return error

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.findings))


class ConfigError(SennitError):
    """The config, an argument or the command line is wrong."""

    exit_status = 2


class BadSample(SennitError):
    """One row cannot be used. The loader adds the place, leaves the row out and counts it."""

    def at(self, place: Place) -> Finding:
        finding = self.findings[0]
        return finding if finding.file else replace(finding, file=place.file, line=place.line)


class Interrupted(SennitError):
    """A signal stopped the run after a whole step, which was saved."""

    exit_status = 130


listener: ContextVar[Callable[[Finding], bool]] = ContextVar("listener", default=lambda finding: True)
"""Hears each finding that is announced, and says whether to show it."""


def announce(finding: Finding) -> None:
    """Tell the user of something that does not stop the work."""
    if listener.get()(finding):
        log.log(logging.INFO if finding.severity == "info" else logging.WARNING, "%s", finding)


def warn(code: str, message: str, fix: str = "", place: Place = NOWHERE, count: int = 1) -> None:
    announce(Finding(code, "warning", message, fix, *place, count))


def note(code: str, message: str, fix: str = "", place: Place = NOWHERE, count: int = 1) -> None:
    announce(Finding(code, "info", message, fix, *place, count))


def grouped(findings: Iterable[Finding]) -> list[Finding]:
    """Fold findings with the same code into the first of them."""
    groups: dict[str, Finding] = {}
    for finding in findings:
        first = groups.get(finding.code)
        groups[finding.code] = replace(first, count=first.count + finding.count) if first else finding
    return list(groups.values())


def require(module: str, extra: str) -> ModuleType:
    """Import a package that comes with one of sennit's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SennitError(
            "extra-missing",
            f"this needs the {module} package, which cannot be imported ({error}).",
            f'run `pip install {module}`, or `pip install ".[{extra}]"` in sennit\'s folder.',
        ) from error


def closest(word: str, options: Iterable[str]) -> str | None:
    by_lower = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.65)
    return by_lower[matches[0]] if matches else None


def quote(value: Any, limit: int = 80) -> str:
    """A user's value as a message shows it: on one line, and cut short."""
    text = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def listing(values: Iterable[Any], limit: int = 12) -> str:
    values = list(values)
    rest = f" and {len(values) - limit} more" if len(values) > limit else ""
    return ", ".join(quote(value) for value in values[:limit]) + rest


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def printable(text: str) -> str:
    """Escape control characters, so that text from a user's file cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
