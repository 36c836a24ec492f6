"""Generated tables whose targets follow from their columns by a known rule."""

import csv
from pathlib import Path

import numpy as np

from tests.helpers import EXACT, merged

TOWNS = {"02134": 1.0, "10115": 2.0, "75001": 4.0}


def listings(count, seed=0, noise=0.05):
    """The price is the area times the town's rate. A tenth of the homes, the largest, are `grand`."""
    rng, rows = np.random.default_rng(seed), []
    for at in range(count):
        area, town = round(float(rng.lognormal(4.5, 0.5)), 1), list(TOWNS)[rng.integers(3)]
        price = round(1000 * area * TOWNS[town] * float(rng.lognormal(0, noise)))
        grand = "yes" if area * rng.lognormal(0, 0.3) > 190 else "no"
        rows.append({"id": at + 1, "area": area, "zip": town, "price": price, "days": round(area / 2), "grand": grand})
    return rows


def write_csv(path, rows, **options):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def table_config(rows, task="regress", target=None, val="25%", **changes):
    target = target or ({"target": {"column": "price"}} if task == "regress" else {"label": {"column": "grand"}})
    base = {
        "task": {"type": task},
        "output": "run",
        "data": {
            "train": write_csv("train.csv", rows),
            "val": val,
            "workers": 0,
            "fields": {"number": {"column": "area"}, "category": {"column": "zip"}, **target},
        },
        "model": {"type": "concat", "hidden": 32, "dropout": 0},
        "optimizer": {"lr": 1e-2},
        "trainer": {"steps": 40, "batch_size": 64, "eval_every": 40, "check": False, **EXACT},
    }
    base["trainer"] |= changes.pop("trainer", {})
    return merged(base, **changes)
