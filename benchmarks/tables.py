"""Tables with photos: the presets against scikit-learn, the audit, and the time of a sweep."""

import csv
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn import ensemble, linear_model
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

import sennit
from benchmarks.common import data, report
from sennit.ensemble.inputs import Standardiser
from sennit.experiment.assembly import build_experiment, build_task
from sennit.experiment.config import configure
from sennit.experiment.data import load_data
from sennit.experiment.ensembling import collect
from sennit.experiment.schema import is_share, read_config
from sennit.training.deadline import Deadline
from sennit.training.engine import Engine

JOBS = {
    "houses": ("houses", "price", "mae"),
    "season": ("fashion", "season", "accuracy"),
    "articleType": ("fashion", "articleType", "accuracy"),
    "vqa-rad": ("vqa_rad", None, "vqa_accuracy"),
    "imdb": ("aclImdb", None, "accuracy"),
}
VERDICTS = {
    "most voted for the opposite": lambda votes: int(votes["votes_guessed"]) >= 3,
    "most did not uphold it": lambda votes: int(votes["votes_given"]) < 3,
    "upheld": lambda votes: int(votes["votes_given"]) >= 3,
}


def initialised(job: str, preset: str = "fast") -> tuple[Path, list[str]]:
    """The config that `init` writes. Fashion's val file is made its test split, so that nothing is chosen on it."""
    folder, label, _ = JOBS[job]
    config = Path(f"{job}-{preset}.yaml")
    if not config.exists():
        sennit.init(data(folder), label=label, preset=preset, output=config)
    if folder != "fashion":
        return config, []
    held_out = [f"data.test={data(folder) / 'val.csv'}", "data.val=10%", "data.stratify=true"]
    return config, held_out + ["ensemble={refit: true}"] * (preset == "best")


def peers(config: Path, overrides: list[str]) -> Iterator[tuple[str, float]]:
    """scikit-learn's test scores on the same columns and features, trained on all of train."""
    settings, _ = read_config(config, overrides)
    whole = ["data.val=null", "data.stratify=false"] * is_share(settings.data.val)
    opened = load_data(configure(*read_config(config, [*overrides, *whole])))
    experiment = build_experiment(opened, build_task(opened))
    engine = Engine(experiment.model.to(experiment.compute.device), experiment.compute)
    train, test = (collect(experiment, engine, split, None, Deadline()) for split in ("train", "test"))
    ((head, targets),) = train.targets.items()
    truths = test.targets[head].values.numpy()
    by_block, by_column = Standardiser.of(train.inputs, train.blocks), StandardScaler().fit(train.inputs)
    views = {
        "by block": [by_block(rows.inputs).numpy() for rows in (train, test)],
        "by column": [by_column.transform(rows.inputs) / rows.inputs.shape[1] ** 0.5 for rows in (train, test)],
    }
    plain = [at for block in train.blocks if block.kind != "embedding" for at in range(10**6)[block.columns]]
    reduced = PCA(64, random_state=0).fit(views["by block"][0])
    with_components = [np.hstack([rows[:, plain], reduced.transform(rows)]) for rows in views["by block"]]
    for_trees = {"all features": views["by block"], "64 components": with_components}
    if len(plain) > 1:
        views["columns alone"] = for_trees["columns alone"] = [rows.inputs.numpy()[:, plain] for rows in (train, test)]

    is_quantity = targets.kind == "value"
    labels = targets.values[:, 0].numpy() if is_quantity else targets.values.argmax(1).numpy()
    suffix = "Regressor" if is_quantity else "Classifier"

    def score(model: object, inputs: list[np.ndarray]) -> float:
        with warnings.catch_warnings(action="ignore"):
            said = model.fit(inputs[0], labels).predict(inputs[1])
        if not is_quantity:
            return float(truths[np.arange(len(said)), said].mean())
        (scale,) = experiment.fields[head].scales
        return float(np.abs(scale.invert(said) - scale.invert(truths[:, 0])).mean())

    for view, inputs in views.items():
        for penalty in (0.01, 0.1, 1, 10) if is_quantity else (0.01, 0.1, 1):
            model = linear_model.Ridge(penalty) if is_quantity else linear_model.LogisticRegression(C=1 / penalty)
            yield f"linear {penalty:g}, {view}", score(model, inputs)
    for view, inputs in for_trees.items():
        for name in ("RandomForest", "ExtraTrees"):
            model = getattr(ensemble, name + suffix)(200, n_jobs=-1, random_state=0)
            if not (is_quantity and view == "all features"):  # Without a draw of features that takes many minutes.
                yield f"{name}, {view}", score(model, inputs)
        if view != "all features" and targets.values.shape[1] <= 10:
            yield f"boosting, {view}", score(getattr(ensemble, f"HistGradientBoosting{suffix}")(random_state=0), inputs)


def presets(jobs: tuple[str, ...] = tuple(JOBS)) -> None:
    """The peer is the best of its models on the test split itself, which flatters it."""
    for job in jobs:
        metric, scores = JOBS[job][2], {}
        for preset in ("fast", "best"):
            config, overrides = initialised(job, preset)
            measured = sennit.train(config, *overrides).metrics["test"]
            scores[f"sennit, {preset}"] = measured[metric]
            scores |= {f"  its {name}": measured[name] for name in ("coverage",) if name in measured}
            name, score = (min if metric == "mae" else max)(peers(config, overrides), key=lambda found: found[1])
            scores[f"  scikit-learn beside {preset}: {name}"] = score
        report(f"{job}, test", metric, {name: value * (1 if value > 1 else 100) for name, value in scores.items()})


def audit() -> None:
    for label in ("articleType", "season"):
        with (data("fashion") / "train.csv").open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        generator, labels = random.Random(0), [row[label] for row in rows]
        flipped = generator.sample(range(len(rows)), len(rows) // 20)
        for at in flipped:  # To the label of another row, so that a wrong label is no rarer than a right one.
            rows[at][label] = generator.choice([other for other in labels if other != labels[at]])
        with Path("flipped.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        pictures = f"data.fields.image.path={data('fashion')}/images/{{id}}.jpg"
        ranked = sennit.audit(initialised(label)[0], "data.train=flipped.csv", "data.val=null", pictures)
        found = {row["line"] - 2 for row in ranked[: len(rows) // 10]}.intersection(flipped)
        print(
            f"\n{label}: {len(found)} of {len(flipped)} flipped labels are in the first tenth of the rows", flush=True
        )

    with (data("imdb_label_errors") / "votes.csv").open(encoding="utf-8", newline="") as file:
        votes = [row for row in csv.DictReader(file) if row["in_our_cut"] == "1"]
    for preset in ("fast", "best"):
        files = [Path(row["file"]) for row in sennit.audit(initialised("imdb", preset)[0])]
        of_test = [f"test/{file.parent.name}/{file.stem}" for file in files if file.parent.parent.name == "test"]
        for verdict, applies in VERDICTS.items():
            ranks = sorted(of_test.index(row["id"]) + 1 for row in votes if applies(row))
            print(f"IMDB, {preset}, {verdict}: ranks {ranks} of {len(of_test)}, median {np.median(ranks):g}")


def seconds_from_cold(*arguments: object) -> float:
    cache = tempfile.mkdtemp(dir=Path.cwd())
    began = time.perf_counter()
    command = [sys.executable, "-m", "sennit", *map(str, arguments)]
    subprocess.run(command, env=os.environ | {"SENNIT_CACHE": cache}, check=True, capture_output=True)
    return time.perf_counter() - began


def sweep() -> None:
    """Each command starts with an empty cache of its own, and is timed once."""
    config, _ = initialised("articleType")
    rates = "optimizer.lr=1e-4,3e-4,1e-3,3e-3"
    seconds = {
        "one run": seconds_from_cold("train", config, "output=one"),
        "five folds of four rates": seconds_from_cold("sweep", config, rates, "--folds", 5, "output=many"),
    }
    report("Fashion, from a cold cache", "seconds", seconds, "one run")


ALL = {"presets": presets, "audit": audit, "sweep": sweep}
