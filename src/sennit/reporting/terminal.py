"""Findings, steps and tables for a terminal."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sennit.errors import Finding, printable
from sennit.reporting.descriptions import TokenRun, one_line, token_runs

_COLOURS = {"error": "bold red", "warning": "bold yellow", "info": "bold cyan"}
_MARKS = {"plain": ("{}", ""), "trained": ("⟦{}⟧", "green"), "masked": ("⟨{}⟩", "magenta")}


def output() -> Console:
    """Returns a console that wraps nothing. A pipe counts as wide, so that tables keep their rows whole."""
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 400
    return console


def finding_text(finding: Finding) -> Text:
    first, *rest = str(finding).split("\n")
    return Text.assemble((f"{finding.severity}: ", _COLOURS[finding.severity]), "\n  ".join([first, *rest]))


def coverage_lines(coverage: Mapping[str, Any]) -> Iterable[str]:
    for split, read in coverage.items():
        if "loaded" in read:
            whole = (
                f"all {read['rows']:,} rows parsed"
                if read["rows"]
                else f"the first {read['parsed']:,} rows of a stream"
            )
            before = f", and {read['passed_before']:,} passed before" if read["passed_before"] else ""
            yield (
                f"{split}: {whole}; {read['files_looked_for']:,} looked over; {read['loaded']:,} loaded "
                f"in full{before}."
            )
    trials = coverage.get("experiments", {})
    for outcome in ("passed", "failed", "skipped"):
        if names := [name for name, result in trials.items() if result.startswith(outcome)]:
            yield f"model trials {outcome}: {'; '.join(names)}."


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    made = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        made.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        made.add_row(*map(_cell_text, row))
    return made


def _cell_text(cell: object) -> Text:
    if isinstance(cell, float):
        return Text(f"{cell:.4f}")
    return Text("" if cell is None else printable(str(cell)))


def step_text(shown: Mapping[str, Any]) -> Text:
    text = Text(
        f"Step {shown['step']}: {len(shown['samples'])} samples. ⟦Trained⟧ and ⟨masked → label⟩ tokens are marked.\n"
    )
    longest: dict[str, int] = defaultdict(int)
    for sample in shown["samples"]:
        for name, description in sample["fields"].items():
            if token_runs(description):
                longest[name] = max(longest[name], len(description.get("ids", ())))
    for sample in shown["samples"]:
        place = f"{sample['file']}:{sample['line']}" if sample["line"] else sample["file"]
        of_set = f" of {sample['set']}" if "set" in sample else ""
        text.append(f"\nsample {sample['id']}{of_set}  {printable(place)}\n", "bold")
        for name, description in sample["fields"].items():
            text.append(f"  {name}: ", "cyan")
            if runs := token_runs(description):
                _add_runs(text, runs)
                if notes := _token_notes(description, longest[name]):
                    text.append(f"  ({', '.join(notes)})", "dim")
            else:
                text.append(printable(one_line(description)))
            text.append("\n")
    for row in shown["skipped"]:
        text.append(printable(f"\nleft out: {row['file']}:{row['line']}: {row['message']}\n"), "yellow")
    return text


def _add_runs(text: Text, runs: Iterable[TokenRun]) -> None:
    for run in runs:
        form, style = _MARKS[run["role"]]
        text.append(form.format(printable(run["text"]).replace("\n", "⏎")), style)


def _token_notes(description: Mapping[str, Any], longest: int) -> list[str]:
    notes = []
    if "ids" in description:
        length = len(description["ids"])
        notes.append(f"{length} tokens")
        if length < longest:
            notes.append(f"{longest - length} padded")
    if description.get("cut"):
        notes.append(f"{description['cut']} cut")
    if "is_next" in description:
        notes.append("is next" if description["is_next"] else "is not next")
    if description.get("matches") is False:
        notes.append("another picture's caption")
    return notes
