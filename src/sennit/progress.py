"""Progress of long work: a bar on a terminal, and a plain line now and then anywhere else."""

import logging
import time
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Self

from sennit.errors import log, printable

if TYPE_CHECKING:
    import rich.console
    import rich.progress

_QUIET_SECONDS = 0.5
_SECONDS_BETWEEN_LINES = 15.0


@cache
def console() -> "rich.console.Console":
    """Returns the console on standard error. Log lines go through it too, so that they stay above a bar."""
    from rich.console import Console

    return Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)


class Progress:
    """Shows nothing without a title, for work that ends at once, or unless the `sennit` logger is at INFO."""

    def __init__(self, title: str, total: int | None = None, done: int = 0, lines: bool = True) -> None:
        self.title, self.total, self.done = printable(title), total, done
        self._lines = lines
        self._done_before = done
        self._started = self._last_line = time.monotonic()
        self._bar: rich.progress.Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def time_left(self) -> str:
        gained = self.done - self._done_before
        if not gained or self.total is None:
            return ""
        seconds = (time.monotonic() - self._started) / gained * max(self.total - self.done, 0)
        return f"{timedelta(seconds=round(seconds))} left"

    def advance(self, count: int = 1, note: str = "") -> None:
        self.done += count
        now = time.monotonic()
        if not self.title or now - self._started < _QUIET_SECONDS or not log.isEnabledFor(logging.INFO):
            return
        share = f"{self.done:,}" if self.total is None else f"{self.done:,}/{self.total:,}"
        status = "  ".join(part for part in (share, printable(note), self.time_left()) if part)
        if console().is_terminal:
            self._bar = self._bar or self._start_bar()
            self._bar.update(self._bar.task_ids[0], completed=self.done, status=status)
        elif self._lines and now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = now
            log.info("%s: %s", self.title, status)

    def _start_bar(self) -> "rich.progress.Progress":
        from rich.progress import BarColumn, Progress, TextColumn

        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[status]}", markup=False),
        )
        bar = Progress(*columns, console=console(), transient=True, redirect_stdout=False, refresh_per_second=4)
        bar.add_task(self.title, total=self.total, status="")
        bar.start()
        return bar
