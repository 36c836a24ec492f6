"""Turns an exception that a check met into findings, which name the line of the user's code that raised it."""

import traceback
from dataclasses import replace

from sennit.config.user_code import raised_at
from sennit.errors import Finding, SennitError, first_line

FAILURES = (Exception, SystemExit)
"""What a user's code may raise. Ctrl-C still ends the check."""


def summary(error: BaseException) -> str:
    text, kind = first_line(error), type(error).__name__
    return kind if text == kind else f"{kind}: {text}"


def explained(error: BaseException, activity: str) -> list[Finding]:
    """`activity` is what the doctor was doing, such as "building the model"."""
    place = raised_at(error)
    if isinstance(error, SennitError):
        if error.__cause__ is None or place is None or str(place) in str(error):
            return error.findings
        return [replace(found, message=f"{found.message} It was raised at {place}.") for found in error.findings]
    message = f"{activity} raised {summary(error)}."
    if place:
        return [Finding("plugin-failed", "error", message, "mend the code at this line.", *place)]
    innermost = traceback.extract_tb(error.__traceback__)[-1]
    fix = "`sennit train --debug` with trainer.check=false shows the traceback."
    return [Finding("unexpected", "error", message, fix, innermost.filename, innermost.lineno)]
