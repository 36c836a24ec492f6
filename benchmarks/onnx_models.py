"""`predict` in torch, in ONNX and in ONNX with int8: rows a second from raw rows, accuracy, and size on disk."""

import csv
import time
from collections.abc import Callable
from pathlib import Path

import sennit
from benchmarks.common import MINILM, data, medians, report
from sennit.training.devices import Compute

TRAINER = {"batch_size": 32, "check": False, "device": "cpu"}
ONE_BY_ONE = 20


def read(file: Path, count: int) -> list[dict[str, str]]:
    dialect = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if file.suffix == ".tsv" else {}
    with file.open(encoding="utf-8", newline="") as lines:
        return list(csv.DictReader(lines, **dialect))[:count]


def write(name: str, rows: list[dict[str, str]]) -> str:
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return name


def compare(title: str, config: dict, rows: list[dict[str, str]]) -> None:
    """The rows are given as a list, so that no frozen encoder's output comes from the cache."""
    name = config["output"]
    sennit.train(config)
    folders = {"ONNX": sennit.export(name, f"{name}-onnx", format="onnx")}
    folders["ONNX, int8"] = sennit.export(name, f"{name}-int8", format="onnx", int8=True)
    precisions = dict.fromkeys(["fp32", Compute.choose("cpu").precision])
    models = {f"torch, {precision}": sennit.load(name, device="cpu", precision=precision) for precision in precisions}
    models |= {kind: sennit.load(folder, device="cpu") for kind, folder in folders.items()}
    results: dict[str, list[dict]] = {}

    def in_batches(kind: str) -> Callable[[], float]:
        def rate() -> float:
            began = time.perf_counter()
            results[kind] = models[kind].predict(rows)
            return len(rows) / (time.perf_counter() - began)

        models[kind].predict(rows[:8])
        return rate

    def one_by_one(kind: str) -> Callable[[], float]:
        def rate() -> float:
            began = time.perf_counter()
            for row in rows[:ONE_BY_ONE]:
                models[kind].predict([row])
            return ONE_BY_ONE / (time.perf_counter() - began)

        return rate

    for how, timed in (("32 rows", in_batches), ("one row", one_by_one)):
        report(f"{title}, {how} at a time", "rows a second", medians({k: timed(k) for k in models}), "torch, fp32")
    print(f"\n{title}, on {len(rows)} rows (accuracy; largest difference from torch in fp32; MB)")
    for kind, found in results.items():
        accuracy = sum(str(result["label"]) == row["label"] for result, row in zip(found, rows, strict=True)) / len(
            rows
        )
        gap = max(
            abs(probability - result["probabilities"][label])
            for result, reference in zip(found, results["torch, fp32"], strict=True)
            for label, probability in reference["probabilities"].items()
        )
        size = sum(file.stat().st_size for file in folders.get(kind, Path(name, "model")).rglob("*")) / 1e6
        print(f"  {kind:48}{accuracy:12.3f}{gap:12.1e}{size:8.0f}", flush=True)


def text() -> None:
    rows = read(data("sst2/dev.tsv"), 400)
    splits = {"train": write("sst2.csv", read(data("sst2/train.tsv"), 2400)), "val": write("dev.csv", rows[:64])}
    config = {
        "task": "classify",
        "output": "sst2",
        "data": splits | {"fields": {"text": {"column": "sentence"}, "label": {}}},
        "model": {"type": "hf", "name": MINILM},
        "optimizer": {"lr": 1e-4},
        "trainer": TRAINER | {"epochs": 1},
    }
    compare("MiniLM on SST-2", config, rows)


def products(split: str, count: int) -> list[dict[str, str]]:
    return [
        {
            "image": str(data(f"fashion/images/{row['id']}.jpg")),
            "text": row["productDisplayName"],
            "label": row["season"],
        }
        for row in read(data(f"fashion/{split}.csv"), count)
        if row["season"]
    ]


def image_and_text() -> None:
    rows, encoders = products("val", 128), {"image": "facebook/dinov2-small", "text": MINILM}
    splits = {"train": write("fashion.csv", products("train", 480)), "val": "10%"}
    config = {
        "task": "classify",
        "output": "fashion",
        "data": splits | {"fields": {"image": {"size": 84, "fit": "pad"}, "text": {}, "label": {}}},
        "model": {
            "type": "concat",
            "encoders": {key: {"name": name, "frozen": True} for key, name in encoders.items()},
        },
        "optimizer": {"lr": 1e-3},
        "trainer": TRAINER | {"epochs": 4},
        "ensemble": True,
    }
    compare("DINOv2-small at 84 pixels and MiniLM on fashion's seasons", config, rows)


def onnx_models() -> None:
    text()
    image_and_text()


ALL = {"onnx_models": onnx_models}
