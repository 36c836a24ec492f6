"""Image-text pretraining: whether the model uses the picture, and whether it helps retrieval and a later task."""

import statistics

import sennit
from benchmarks.common import MINILM, data, report

SEEDS = (0, 1, 2)
FROZEN_GRID = {"name": "facebook/dinov2-small", "frozen": True, "grid": 2}
WITHOUT_MATCHING = "data.fields.text.mismatch_rate=0"


def fashion(task: str, output: str, **fields: object) -> dict[str, object]:
    """A tenth of train is val, and val.csv is the test split."""
    inputs = {"image": {"path": "images/{id}.jpg", "fit": "pad"}, "text": {"column": "productDisplayName"}}
    splits = {"root": str(data("fashion")), "train": "train.csv", "val": "10%", "test": "val.csv"}
    return {
        "task": task,
        "output": output,
        "data": splits | {"fields": inputs | fields},
        "model": {"type": "visual_bert", "encoders": {"image": FROZEN_GRID, "text": MINILM}},
        "optimizer": {"lr": 5e-4, "pretrained_lr": 2e-4},
        "trainer": {"epochs": 16, "log_every": 100},
    }


def held_out(title: str, run: sennit.Run, split: str) -> None:
    alone = sennit.evaluate(run.path, WITHOUT_MATCHING, split=split, reliance=True)
    drop = alone["reliance"]["image"]
    found = {"matching": run.metrics[split]["matching_accuracy"], "masked words": alone["metrics"]["mlm_accuracy"]}
    found |= {f"with shuffled pictures, {key}": drop[key] for key in ("drop", "low", "high")}
    report(f"{title}, on held-out rows", "accuracy in %", {name: 100 * value for name, value in found.items()})


def coco() -> None:
    root = f"data.root={data('coco')}"
    matcher = sennit.train("coco-pretrain", root, "output=coco")
    held_out("Pretraining on COCO", matcher, "val")
    image = "{name: facebook/dinov2-small, frozen: true, grid: null}"
    encoders = f"{{image: {image}, text: {{name: {MINILM}, frozen: true}}}}"
    model = ["task=contrastive", "data.fields.text=text", "model=dual_encoder", f"model.encoders={encoders}"]
    dual = sennit.train("coco-pretrain", root, *model, "optimizer={lr: 1e-3, pretrained_lr: null}", "output=dual")
    metrics = sennit.evaluate(dual.path, rerank=matcher.path, candidates=5)["metrics"]
    names = ("text_to_image_r1", "text_to_image_r1_reranked")
    report("Retrieval on COCO", "%", {name: 100 * metrics[name] for name in names})


def products() -> None:
    text = {"type": "masked_text", "column": "productDisplayName", "mask_rate": 0.3}
    pretrained = sennit.train(fashion("pretrain", "pretrained", text=text), "task.matching_weight=3")
    held_out("Pretraining on fashion", pretrained, "test")
    for label in ("articleType", "season"):
        found = {}
        for name, start in (("from MiniLM", []), ("pretrained", [f"model.init_from={pretrained.path}"])):
            scores = []
            for seed in SEEDS:
                config = fashion("classify", f"{label} {name} {seed}", label={"column": label})
                run = sennit.train(config, *start, f"seed={seed}", "trainer.epochs=3")
                scores.append(100 * run.metrics["test"]["accuracy"])
            found |= {
                f"{name}, mean": statistics.mean(scores),
                f"{name}, least": min(scores),
                f"{name}, most": max(scores),
            }
        report(f"Three epochs on {label}, over {len(SEEDS)} seeds", "test accuracy in %", found)


ALL = {"pretrain-coco": coco, "pretrain-fashion": products}
