"""report.html: one file that needs no network and runs no script."""

import base64
import io
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from sennit.data.loading.samples import Samples
from sennit.errors import redacted, redacted_tree
from sennit.experiment.assembly import Experiment
from sennit.files import write_text
from sennit.metrics.base import Rows
from sennit.reporting.descriptions import TokenRun, headline, one_line, token_runs
from sennit.reporting.steps import SeenStep, see_sets, see_step
from sennit.training.evaluation import Evaluation
from sennit.training.run_folder import RunFolder

_MISTAKES, _SAMPLES, _CLASSES, _SKIPPED, _PICTURES, _POINTS = 12, 6, 14, 200, 4, 400
_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 420, 190, 60, 22


class _Caption(NamedTuple):
    """What a card says of one field."""

    name: str
    is_target: bool
    text: str
    runs: list[TokenRun] | None


def environment() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def write_report(
    folder: RunFolder,
    experiment: Experiment,
    val: Evaluation | None,
    path: Path | None = None,
    examples: Sequence[dict[str, Any]] = (),
) -> Path:
    """Writes the report, and returns its path. `val` is the best model's.

    `examples` are prompts with their generated answers, in place of those that the summary has.
    """
    summary, history = folder.summary(), folder.history()
    page = (
        environment()
        .get_template("report.html")
        .render(
            name=folder.path.absolute().name,
            summary=redacted_tree(summary),
            task=" + ".join(part.settings.task.type for part in experiment.parts.values()),
            model=experiment.settings.model.type,
            curves=_curves(history, _monitored(experiment)),
            parts=_parts(experiment, val),
            examples=_with_pictures(experiment, examples or summary.get("examples", ())),
            skipped=redacted_tree(folder.skipped()),
            most_skipped=_SKIPPED,
            config=redacted((folder.path / "config.yaml").read_text(encoding="utf-8")),
        )
    )
    path = path or folder.path / "report.html"
    write_text(path, page.encode(errors="replace").decode())
    return path


def _monitored(experiment: Experiment) -> list[str]:
    names = [experiment.settings.trainer.monitor or experiment.task.monitor]
    for name, part in experiment.sets.items():
        names += [f"{name}/loss", f"{name}/{part.task.monitor}"]
    return names


def _parts(experiment: Experiment, val: Evaluation | None) -> list[dict[str, Any]]:
    """Returns what is shown of each set's rows, with the words that name the set in a heading."""
    if experiment.sets:
        first_step = see_sets(experiment, "train", 1, _SAMPLES).sets
    else:
        first_step = {"": see_step(experiment, "train", 1, _SAMPLES)}
    parts = []
    for name, part in experiment.parts.items():
        rows = val.parts[name].rows if val and name in val.parts else []
        shown = {"confusion": _confusion(rows), "mistakes": _mistakes(part, rows), "samples": _cards(first_step[name])}
        parts.append(shown | {"of": f" of {name}" if name else ""})
    return parts


def _curves(history: list[dict[str, Any]], monitored: list[str]) -> list[dict[str, Any]]:
    charts = []
    for metric in dict.fromkeys(["loss", *monitored, "lr", "grad_norm"]):
        lines = {}
        for split in ("train", "val"):
            rows = [row for row in history if row["split"] == split and row.get(metric) is not None]
            if rows:
                lines[split] = [(row["step"], row[metric]) for row in rows[:: max(1, len(rows) // _POINTS)]]
        if not lines:
            continue
        values = [value for points in lines.values() for _, value in points]
        low, high, last = min(values), max(values), max(row["step"] for row in history)
        low, high = (low, high) if high > low else (low - abs(low or 1) / 10, high + abs(high or 1) / 10)

        def placed(
            step: float, value: float, low: float = low, high: float = high, last: int = last
        ) -> tuple[float, float]:
            x = _LEFT + step / last * (_WIDTH - _LEFT - 10)
            return round(x, 1), round(8 + (high - value) / (high - low) * (_HEIGHT - _BOTTOM - 8), 1)

        ticks = [(placed(0, value)[1], f"{value:.3g}") for value in (low, (low + high) / 2, high)]
        drawn = {split: [placed(*point) for point in points] for split, points in lines.items()}
        charts.append({"title": metric, "lines": drawn, "ticks": ticks, "last": last})
    return charts


def _confusion(rows: Rows) -> dict[str, Any] | None:
    of_classes = (row for row in rows if not isinstance(row.prediction, float))
    decisions = [
        (row.expected, row.predicted) for row in of_classes if row.expected is not None and row.predicted is not None
    ]
    if not decisions:
        return None
    frequent = [name for name, _ in Counter(expected for expected, _ in decisions).most_common(_CLASSES)]
    pairs: Counter[tuple[str | None, ...]] = Counter()
    for decision in decisions:
        pairs[tuple(name if name in frequent else None for name in decision)] += 1
    names = [*sorted(frequent), *([None] if any(None in pair for pair in pairs) else [])]
    counts = [[pairs[expected, predicted] for predicted in names] for expected in names]
    return {"names": ["(others)" if name is None else name for name in names], "counts": counts}


def _mistakes(experiment: Experiment, rows: Rows) -> list[dict[str, Any]]:
    wrong = [row for row in rows if row.score is not None and row.score < 0.5]
    if not wrong or experiment.samples("val").count is None:
        return []
    wrong.sort(key=lambda row: (-(row.rank or row.confidence or 0), row.score))
    worst = {row.id: row for row in wrong[:_MISTAKES]}
    samples = experiment.samples("val")

    def cards(ids: list[int]) -> list[dict[str, Any]]:
        return sample_cards(samples, ids, with_targets=False)

    found = [card | {"verdict": worst[card["id"]]} for card in cards(list(worst))]
    for card in found:
        retrieved = card["verdict"].retrieved
        if retrieved is not None:
            card["instead"] = [picture for other in cards([retrieved]) for picture in other["pictures"]]
    return found


def _with_pictures(experiment: Experiment, examples: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    pictures = {}
    samples = experiment.samples_by_split.get("val", experiment.samples_by_split.get("test"))
    if samples is not None:
        ids = [example["sample"] for example in examples if example["sample"] < len(samples)]
        cards = sample_cards(samples, ids) if ids else []
        pictures = {card["id"]: card["pictures"] for card in cards}
    shown = []
    for example in redacted_tree(list(examples)):
        file = Path(example["file"]).name
        shown.append(example | {"file": file, "pictures": pictures.get(example["sample"], [])})
    return shown


def sample_cards(samples: Samples, ids: list[int], with_targets: bool = True) -> list[dict[str, Any]]:
    return _cards(SeenStep(0, samples, samples.load(samples.pick(ids))), with_targets)


def _cards(step: SeenStep, with_targets: bool = True) -> list[dict[str, Any]]:
    """Shows an input field by its pictures if it has any, and otherwise by its description."""
    cards, first_readers = [], dict[str, str]()
    for name, field in step.samples.fields.items():  # Several encoders may read one column, which is shown once.
        first_readers.setdefault(str((type(field), field.columns(), getattr(field.settings, "path", None))), name)
    for sample, by_field in zip(step.as_json()["samples"], step.pictures(), strict=True):
        captions, by_field = [], {name: by_field[name] for name in first_readers.values()}
        for name in by_field:
            description = sample["fields"][name]
            is_target, runs = step.samples.fields[name].is_target, token_runs(description)
            is_captioned = with_targets if is_target else runs or not by_field[name]
            if is_captioned:
                text = headline(description) if is_target else one_line(description)
                captions.append(_Caption(name, is_target, text, runs))
        pictures = [picture for field_pictures in by_field.values() for picture in field_pictures]
        chosen = pictures[:: math.ceil(len(pictures) / _PICTURES) or 1]
        file = Path(sample["file"] or "").name
        cards.append(sample | {"file": file, "captions": captions, "pictures": list(map(_embedded, chosen))})
    return cards


def _embedded(pixels: np.ndarray) -> str:
    picture, data = Image.fromarray(pixels), io.BytesIO()
    picture.thumbnail((224, 224))
    picture.save(data, "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
