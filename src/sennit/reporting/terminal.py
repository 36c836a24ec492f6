"""Findings, steps and tables for a terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sennit.errors import Finding, printable, quote

_COLOURS = {"error": "bold red", "warning": "bold yellow", "info": "bold cyan"}


def output() -> Console:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    return (
        console
        if console.is_terminal
        else Console(highlight=False, markup=False, emoji=False, soft_wrap=True, width=400)
    )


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
        if names := [name for name, own in trials.items() if own.startswith(outcome)]:
            yield f"model trials {outcome}: {'; '.join(names)}."


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    made = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        made.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        made.add_row(
            *(
                Text(printable(f"{cell:.4f}" if isinstance(cell, float) else "" if cell is None else str(cell)))
                for cell in row
            )
        )
    return made


def step_text(shown: Mapping[str, Any]) -> Text:
    text = Text(
        f"Step {shown['step']}: {len(shown['samples'])} samples. ⟦Trained⟧ and ⟨masked → label⟩ tokens are marked.\n"
    )
    fields = [(name, field) for sample in shown["samples"] for name, field in sample["fields"].items()]
    for sample in shown["samples"]:
        place = f"{sample['file']}:{sample['line']}" if sample["line"] else sample["file"]
        text.append(f"\nsample {sample['id']}  {printable(place)}\n", "bold")
        for name, field in sample["fields"].items():
            text.append(f"  {name}: ", "cyan")
            if isinstance(field, Mapping) and "runs" in field:
                _add_tokens(text, field, max(len(other["ids"]) for key, other in fields if key == name))
            else:
                values = field.items() if isinstance(field, Mapping) else [("", field)]
                text.append(printable("  ".join(f"{key} {quote(value, 100)}" for key, value in values)))
            text.append("\n")
    for row in shown["skipped"]:
        text.append(printable(f"\nleft out: {row['file']}:{row['line']}: {row['message']}\n"), "yellow")
    return text


def _add_tokens(text: Text, field: Mapping[str, Any], longest: int) -> None:
    marks = {"plain": ("{}", ""), "trained": ("⟦{}⟧", "green"), "masked": ("⟨{}⟩", "magenta")}
    for run in field["runs"]:
        form, style = marks[run["role"]]
        text.append(form.format(printable(run["text"]).replace("\n", "⏎")), style)
    notes = [f"{len(field['ids'])} tokens"] + [
        f"{n} {word}" for n, word in ((longest - len(field["ids"]), "padded"), (field["cut"], "cut")) if n
    ]
    notes += [] if "is_next" not in field else ["is next" if field["is_next"] else "is not next"]
    text.append(f"  ({', '.join(notes)})", "dim")
