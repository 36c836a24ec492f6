"""What sennit tells users when something is wrong: a place, a cause and a fix."""

import difflib
import importlib
import json
import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Literal, NamedTuple, Self

log = logging.getLogger("sennit")

Severity = Literal["error", "warning", "info"]

_HIDDEN = "***"
_CREDENTIALS = re.compile(
    r"""(?: (?<=\w://) | (?<=http:/) | (?<=https:/) )  # A URL that was taken for a path has one slash.
        (?: [^\s/?\#:"\[]{0,256} : (?!\d*[/?\#\s"]) [^\s@]{0,512} @ (?:[^\s/?\#"]{0,512} @)?  # A port is no password.
          | [^\s/?\#"]{1,4096} @ )""",
    re.VERBOSE,
)
# Any parameter may be the signature, so none is shown. Outside HTTP, a `?` without `=` is a wildcard or a question's.
_QUERY = re.compile(
    r"""( (?<=\S) \? (?=[\w.~%&\[\]-]{1,256}=) | https?://[^\s?"<>]{1,2048} \? (?=[\w%]) )
        [^\s"<>]+? (?= (?::\d{1,9})? [.,:;')\]}]{0,4} (?:[\s"<>]|$) )  # A line number and punctuation may follow.""",
    re.VERBOSE,
)
_LONGEST_WORD, _LONGEST_LINE, _MOST_LINES = 300, 2000, 60
"""Of a message. A long path is one word, and a list of twenty quoted columns one line."""
_LONG_WORD = re.compile(rf"(?<!\S)\S{{{_LONGEST_WORD + 1},}}")
_SEARCHED_FOR_SECRETS = 8192
"""How much of a quoted text is redacted before it is cut, since a cut can hide the @ that marks a password."""


def redacted(text: str) -> str:
    """Returns the text with the credentials and the query of each URL in it replaced by ***."""
    if "@" in text:
        text = _CREDENTIALS.sub(f"{_HIDDEN}@", text)
    if "?" in text:
        text = _QUERY.sub(rf"\1{_HIDDEN}", text)
    return text


def redacted_tree(value: Any) -> Any:
    """Returns a copy of nested mappings and lists in which every text is redacted."""
    if isinstance(value, str):
        return redacted(value)
    if isinstance(value, Mapping):
        return {redacted(key) if isinstance(key, str) else key: redacted_tree(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redacted_tree(item) for item in value]
    return value


def _redact_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (safe := redacted(message)) != message:
        record.msg, record.args = safe, ()
    return True


log.addFilter(_redact_record)


def shortened(text: str, limit: int) -> str:
    """Returns the text's start and end, in at most `limit` characters."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}…{text[-((limit - 1) // 2) :]}"


def _fit_to_show(text: str) -> str:
    """Removes secrets and cuts whole cells of a user's file, however the text was put together."""
    text = redacted(text)
    if len(text) <= _LONGEST_WORD:
        return text
    lines = _LONG_WORD.sub(lambda word: shortened(word[0], 120), text).split("\n")
    if len(lines) > _MOST_LINES:
        lines = [*lines[: _MOST_LINES - 2], "…", lines[-1]]
    return "\n".join(line if len(line) <= _LONGEST_LINE else shortened(line, 400) for line in lines)


class Place(NamedTuple):
    """Says where something stands. `line` counts from 1; in a file without lines it is the row."""

    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file or ""


NOWHERE = Place()


@dataclass(frozen=True)
class Finding:
    """Describes one problem, or `count` problems of one kind with the first as their example.

    Its texts are redacted, and cut where they are longer than a message can be.
    """

    code: str
    severity: Severity
    message: str
    fix: str = ""
    file: str | None = None
    line: int | None = None
    count: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", _fit_to_show(self.message))
        object.__setattr__(self, "fix", _fit_to_show(self.fix))
        if isinstance(self.file, str):
            object.__setattr__(self, "file", shortened(redacted(self.file), _LONGEST_LINE))

    def __str__(self) -> str:
        place = f"{Place(self.file, self.line)}: " if self.file else ""
        more = f" {plural(self.count - 1, 'more row')} like this." if self.count > 1 else ""
        fix = f"\nFix: {self.fix}" if self.fix else ""
        return printable(f"{place}{self.message}{more}{fix}   [{self.code}]")


class SennitError(Exception):
    """Reports a problem with the data, model or run that the user can mend. `findings` says how."""

    exit_status = 1
    is_shared = False
    """Whether every rank raises it, so that one of them is enough to say it."""

    def __init__(self, code: str, message: str, fix: str = "", place: Place = NOWHERE) -> None:
        finding = Finding(code, "error", message, fix, *place)
        super().__init__(code, finding.message, finding.fix, Place(finding.file, finding.line))
        self.findings = [finding]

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
    """Tells the user of something that does not stop the work."""
    if listener.get()(finding):
        log.log(logging.INFO if finding.severity == "info" else logging.WARNING, "%s", finding)


@contextmanager
def silenced() -> Iterator[None]:
    """Within this nothing is announced, for work that is done again where it counts."""
    token = listener.set(lambda finding: False)
    try:
        yield
    finally:
        listener.reset(token)


def warn(code: str, message: str, fix: str = "", place: Place = NOWHERE, count: int = 1) -> None:
    announce(Finding(code, "warning", message, fix, *place, count))


def note(code: str, message: str, fix: str = "", place: Place = NOWHERE, count: int = 1) -> None:
    announce(Finding(code, "info", message, fix, *place, count))


def grouped(findings: Iterable[Finding]) -> list[Finding]:
    """Folds findings with the same code into the first of them."""
    groups: dict[str, Finding] = {}
    for finding in findings:
        first = groups.get(finding.code)
        groups[finding.code] = replace(first, count=first.count + finding.count) if first else finding
    return list(groups.values())


def require(module: str, extra: str) -> ModuleType:
    """Imports a package that comes with one of sennit's extras."""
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
    matches = difflib.get_close_matches(unicodedata.normalize("NFKC", word).lower(), by_lower, n=1, cutoff=0.65)
    return by_lower[matches[0]] if matches else None


def quote(value: Any, limit: int = 80) -> str:
    """Shows a user's value as JSON on one line, redacted and cut short. Only its start is read."""
    text = ""
    for part in _json_parts(value):
        text += part
        if len(text) > limit:
            return f"{text[: limit - 1]}…"
    return text


def _json_parts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for number, (key, item) in enumerate(value.items()):
            yield ", " if number else ""
            yield from _json_parts(str(key))
            yield ": "
            yield from _json_parts(item)
        yield "}"
    elif isinstance(value, list | tuple):
        yield "["
        for number, item in enumerate(value):
            yield ", " if number else ""
            yield from _json_parts(item)
        yield "]"
    elif value is None or isinstance(value, int | float):
        yield json.dumps(value)
    else:
        start = value[:_SEARCHED_FOR_SECRETS] if isinstance(value, str | bytes | bytearray) else value
        yield json.dumps(redacted(str(start)), ensure_ascii=False)


def listing(values: Iterable[Any], limit: int = 12) -> str:
    values = list(values)
    rest = f" and {len(values) - limit} more" if len(values) > limit else ""
    return ", ".join(quote(value) for value in values[:limit]) + rest


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return shortened(redacted(lines[0]), 400).rstrip(".") if lines else type(error).__name__


def printable(text: str) -> str:
    """Redacts, and escapes control characters so that text from a user's file cannot steer the terminal."""
    return without_controls(redacted(text))


def without_controls(text: str) -> str:
    """Writes each control character, but for a tab and a line feed, as its escape."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
