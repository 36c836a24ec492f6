"""The time that is left of `trainer.time_limit`."""

import math
import re
import time
from contextvars import ContextVar
from typing import Annotated

from pydantic import PlainValidator

from sennit.config.settings import invalid
from sennit.errors import quote

_NUMBER = r"(\d*\.?\d+)"
_DURATION = re.compile(rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m(?:in)?)?(?:{_NUMBER}s)?|{_NUMBER}")
_SECONDS_IN = (86_400, 3600, 60, 1, 1)

command_began: ContextVar[float | None] = ContextVar("command_began", default=None)
"""The command sets it, so that the seconds in which it imports torch count too."""


def _seconds(value: object) -> float:
    parts = _DURATION.fullmatch(str(value).lower().replace(" ", ""))
    seconds = sum(float(part) * unit for part, unit in zip(parts.groups("0"), _SECONDS_IN, strict=True)) if parts else 0
    if not seconds:
        raise invalid(f"is {quote(value)}.", "write seconds, or a time such as 10m or 1h30m.")
    return seconds


Duration = Annotated[float, PlainValidator(_seconds)]


class Deadline:
    def __init__(self, seconds: float | None = None) -> None:
        self.is_set = seconds is not None
        self._end = (command_began.get() or time.monotonic()) + (seconds or math.inf)

    def left(self) -> float:
        """Returns seconds, which are infinite without a limit."""
        return self._end - time.monotonic()

    def earlier(self, seconds: float) -> "Deadline":
        """Returns the deadline of work that so many seconds of other work will follow."""
        other = Deadline()
        if self.is_set:
            other.is_set, other._end = True, self._end - seconds
        return other
