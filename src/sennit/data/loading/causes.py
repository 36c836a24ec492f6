"""Tells which bad rows have the same cause, so that one can stand for the others.

One code covers several causes: `media-damaged` is an empty file, a web page or a file cut short. Two findings have one
cause if they read the same once their file names, values and numbers are blanked. Columns and fields are not blanked.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from sennit.errors import Finding, plural

MOST_CAUSES_OF_A_CODE = 10
"""A plugin's messages may all differ in ways that cannot be blanked."""

_MOST_CHARACTERS_COMPARED = 600
_BLANK = "*"
_VERB = r"(?:is|are|was|has|holds|does|cannot|could|gives|names)\b"
_EXTENSION = r"\.[A-Za-z]\w{0,4}\b"
_SUBJECT = r'^(?!column |field |")'
# File names are not quoted, and may hold spaces, quotes and these very verbs. The extension marks their end best.
_LEADING_FILE = re.compile(rf"{_SUBJECT}.*?{_EXTENSION}(?= (?:at byte \d+ )?{_VERB})|{_SUBJECT}\S*[/\\].*?(?= {_VERB})")
_LEADING_NAME = re.compile(rf"{_SUBJECT}.*?(?= {_VERB})")
_VALUE = re.compile(
    rf"""
    (?P<kept> (?:column|field|row[ ]has[ ]no)[ ]"[^"]*" | (?:HTTP|status|Errno)[ ]\d+ | \b\w+\.py:\d+ )
    | "(?:[^"\\…]|\\.)*["…]                     # Quoted, and perhaps cut short.
    | (?<!\w)'[^']*'(?!\w)
    | (?<=,[ ]but[ ]).*?(?=[ ]does\b)           # A missing file's near match.
    | (?<!\S)[\[{{](?!Errno).*[\]}}…]           # A list or a mapping.
    | (?<!\S)[^\s"]*[/\\][^:;"]*?{_EXTENSION}\S*   # A path, which may hold spaces.
    | (?<!\S)[^\s"]*(?:[/\\\d]|{_EXTENSION})[^\s"]*
    """,
    re.VERBOSE,
)
_SEVERAL_BLANKS = re.compile(r"\*(?:[,.]? (?:and |or )?\*)*(?: more)?[,.:;]?")
_PLURAL = re.compile(r"(?<=\* )(\w+?)s\b")


class Cause(NamedTuple):
    code: str
    message: str
    fix: str


def cause_of(finding: Finding) -> Cause:
    message, files = _LEADING_FILE.subn(_BLANK, finding.message[:_MOST_CHARACTERS_COMPARED], count=1)
    if not files and finding.code.startswith("media-"):
        message = _LEADING_NAME.sub(_BLANK, message, count=1)
    return Cause(finding.code, _blanked(message), _blanked(finding.fix[:_MOST_CHARACTERS_COMPARED]))


def _blanked(text: str) -> str:
    text = _VALUE.sub(lambda match: match["kept"] or _BLANK, text)
    return _PLURAL.sub(r"\1", _SEVERAL_BLANKS.sub(_BLANK, text))


def grouped_by_cause(findings: Iterable[Finding]) -> list[Finding]:
    """Folds findings with one cause into the first of them. Past a code's limit, one more counts the rest."""
    by_code: dict[str, dict[Cause, Finding]] = {}
    overflow: dict[str, Finding] = {}
    for finding in findings:
        groups, cause = by_code.setdefault(finding.code, {}), cause_of(finding)
        if cause in groups or len(groups) < MOST_CAUSES_OF_A_CODE:
            groups[cause] = _folded(groups.get(cause), finding)
        else:
            overflow[finding.code] = _folded(overflow.get(finding.code), finding)
    grouped: list[Finding] = []
    for code, groups in by_code.items():
        grouped += groups.values()
        if rest := overflow.get(code):
            message = f"from here on, other causes than those shown affect {plural(rest.count, 'more row')}."
            grouped.append(replace(rest, message=message, fix="`sennit check --full --json` lists each.", count=1))
    return grouped


def _folded(first: Finding | None, finding: Finding) -> Finding:
    return replace(first, count=first.count + finding.count) if first else finding
