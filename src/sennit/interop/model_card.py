"""README.md of an export: what the model is, how to run it, its metrics, and the data that it learned from.

Labels, columns and names are the user's text. Each goes into a code span, where Markdown and HTML mean nothing.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sennit import __version__
from sennit.config.settings import as_list
from sennit.errors import printable
from sennit.experiment.weight_files import ABOUT
from sennit.files import is_run_folder, write_text
from sennit.training.run_files import SUMMARY

_MOST_LABELS = 30


def code(value: object) -> str:
    text = " ".join(printable(str(value)).split()) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def code_block(language: str, text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def write_card(folder: Path, model: Path, name: str, usage: str, measured: Sequence[str]) -> None:
    """`model` is the trained model's folder, `usage` is Markdown, and `measured` is plain text."""
    about = json.loads((model / ABOUT).read_bytes())
    has_run = model.name == "model" and is_run_folder(model.parent)
    summary = json.loads((model.parent / SUMMARY).read_bytes()) if has_run else {}
    comparison = code_block("text", printable("\n".join(measured))) if measured else "It could not be compared."
    sections = {
        f"# {code(name)}": _description(about),
        "## Use": usage,
        "## Metrics": _metrics(summary),
        "## Data": _data(summary),
        "## Compared with the trained model": comparison,
    }
    write_text(folder / "README.md", "\n\n".join(f"{title}\n\n{text}" for title, text in sections.items()) + "\n")


def _description(about: Mapping[str, Any]) -> str:
    model = about["model"]
    names = [part["name"] for part in [model, *(model.get("encoders") or {}).values()] if part and part.get("name")]
    bases = dict.fromkeys(Path(name).name if Path(name).is_absolute() else name for name in names)
    text = (
        f"A {code(model['type'])} model for the task {code(about['task']['type'])}, exported by sennit {__version__}."
    )
    if bases:
        text += f" It is built on {' and '.join(map(code, bases))}, whose terms apply to it too."
    rows = []
    for name, field in about["fields"].items():
        read = as_list(field.get("path") or field.get("column") or name)
        labels = list(map(code, (field.get("names") or [])[:_MOST_LABELS]))
        if (rest := len(field.get("names") or []) - _MOST_LABELS) > 0:
            labels.append(f"and {rest:,} more")
        rows.append([code(name), code(field["type"]), ", ".join(map(code, read)), ", ".join(labels)])
    return f"{text}\n\n{table(['Field', 'Type', 'Read from', 'Labels'], rows)}"


def _metrics(summary: Mapping[str, Any]) -> str:
    by_split = {split: metrics for split, metrics in summary.get("metrics", {}).items() if metrics}
    if not by_split:
        return "None were recorded with this model."
    rows = []
    for name in dict.fromkeys(name for metrics in by_split.values() for name in metrics):
        rows.append([code(name), *(_number(metrics.get(name)) for metrics in by_split.values())])
    return (
        f"These are the trained model's, as its run recorded them.\n\n{table(['Metric', *map(code, by_split)], rows)}"
    )


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _data(summary: Mapping[str, Any]) -> str:
    if not summary.get("data"):
        return "The model was exported without its run, which records the data."
    rows = [[code(split), ", ".join(map(code, marks))] for split, marks in summary["data"].items()]
    text = (
        "Each source of a split has a fingerprint, which changes when its rows do. A run's summary.json has the same."
    )
    return f"{text}\n\n{table(['Split', 'Fingerprints'], rows)}"
