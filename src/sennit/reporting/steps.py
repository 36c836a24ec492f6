"""One step as the model sees it."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from PIL import Image, ImageDraw

from sennit.data.fields import queries
from sennit.data.loading.prefetcher import Prefetcher
from sennit.data.loading.samples import Loaded, Samples
from sennit.data.loading.sets import SetPlan
from sennit.errors import ConfigError, redacted_tree
from sennit.experiment.data import ExperimentData
from sennit.files import atomically
from sennit.hashing import digest

_CELL, _CAPTION, _ACROSS, _MOST_PICTURES = 160, 14, 8, 256

Cell = tuple[str, np.ndarray]
"""A caption and its picture."""


@dataclass
class SeenStep:
    step: int
    samples: Samples
    loaded: Loaded

    def as_json(self) -> dict[str, Any]:
        state, shown = xxhash.xxh3_128(), []
        for sample, items in zip(self.loaded.samples, self.loaded.items, strict=True):
            for name, item in items.items():
                for key, array in item.items():
                    state.update(f"{name}.{key}{array.shape}{array.dtype}".encode() + array.tobytes())
            fields = {name: queries.describe(sample.fields[name], sample, item) for name, item in items.items()}
            shown.append({"id": sample.id, "file": sample.place.file, "line": sample.place.line, "fields": fields})
        skipped = [
            {"id": at, "file": finding.file, "line": finding.line, "code": finding.code, "message": finding.message}
            for at, finding in self.loaded.skipped
        ]
        return {"step": self.step, "samples": redacted_tree(shown), "digest": state.hexdigest(), "skipped": skipped}

    def pictures(self) -> list[dict[str, list[np.ndarray]]]:
        """Returns each sample's pictures by field."""
        return [
            {name: queries.pictures(sample.fields[name], sample, item) for name, item in items.items()}
            for sample, items in zip(self.loaded.samples, self.loaded.items, strict=True)
        ]

    def cells(self, title: str = "sample") -> list[Cell]:
        cells = []
        for sample, by_field in zip(self.loaded.samples, self.pictures(), strict=True):
            cells += [(f"{title} {sample.id}", picture) for pictures in by_field.values() for picture in pictures]
        return cells

    def write_sheet(self, path: Path) -> bool:
        return _write_sheet(self.cells(), path)


@dataclass
class SeenSets:
    """One step of several data sets."""

    step: int
    sets: dict[str, SeenStep]

    def as_json(self) -> dict[str, Any]:
        shown = {name: seen.as_json() for name, seen in self.sets.items()}
        joined = {"step": self.step, "digest": digest([part["digest"] for part in shown.values()])}
        for key in ("samples", "skipped"):
            joined[key] = [{"set": name} | row for name, part in shown.items() for row in part[key]]
        return joined

    def write_sheet(self, path: Path) -> bool:
        return _write_sheet([cell for name, seen in self.sets.items() for cell in seen.cells(name)], path)


def _write_sheet(cells: list[Cell], path: Path) -> bool:
    """Writes a contact sheet, and returns False if there are no pictures for one."""
    del cells[_MOST_PICTURES:]
    if not cells:
        return False
    across = min(_ACROSS, len(cells))
    sheet = Image.new("RGB", (across * _CELL, -(-len(cells) // across) * (_CELL + _CAPTION)), "white")
    for at, (caption, pixels) in enumerate(cells):
        left, top, picture = at % across * _CELL, at // across * (_CELL + _CAPTION), Image.fromarray(pixels)
        scale = (_CELL - 4) / max(picture.size)
        sheet.paste(
            picture.resize((max(1, int(picture.width * scale)), max(1, int(picture.height * scale)))),
            (left + 2, top + _CAPTION),
        )
        ImageDraw.Draw(sheet).text((left + 2, top + 1), caption, fill="black")
    with atomically(path, durable=False) as scratch:
        sheet.save(scratch, "PNG")
    return True


def see_step(experiment: ExperimentData, split: str, step: int, most: int | None = None) -> SeenStep:
    samples = experiment.samples(split)
    prefetcher, left = Prefetcher(samples, experiment.batching(split), workers=0), step - 1
    for epoch in islice(count(), None if split == "train" else 1) if step > 0 else ():
        steps = prefetcher.plan.count(epoch)
        if steps is None:
            steps = sum(1 for _ in islice(prefetcher.planned(epoch), left + 1))
        if left < steps:
            chosen = prefetcher.plan.share(next(prefetcher.planned(epoch, left)), epoch)
            return SeenStep(step, samples, samples.load(chosen[:most]))
        left -= steps
    raise _no_step(split, step)


def see_sets(data: ExperimentData, split: str, step: int, most: int | None = None) -> SeenSets:
    """A step of training mixes the sets. They are scored one after another, so of val it shows each set's own."""
    seen = {}
    for name, part in data.sets.items():
        if split == "train" and step > 0:
            samples, plan = part.samples(split), SetPlan(part.samples(split), data.mix(), name)
            epoch, index = divmod(step - 1, plan.count(0))
            seen[name] = SeenStep(step, samples, samples.load(plan.share(next(plan.steps(epoch, index)), epoch)[:most]))
        elif split in part.splits:
            with suppress(ConfigError):  # A smaller set has fewer steps.
                seen[name] = see_step(part, split, step, most)
    if not seen:
        raise _no_step(split, step)
    return SeenSets(step, seen)


def _no_step(split: str, step: int) -> ConfigError:
    return ConfigError("config-value", f"the {split} split has no step {step}.", "give a --step from 1 to its last.")
