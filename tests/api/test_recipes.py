"""Each recipe on a few files of its real layout, with tiny models in place of the pretrained ones."""

import json
import math
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import sennit
from sennit.api.results import write_results
from sennit.config.loading import recipes
from sennit.experiment.schema import read_config
from tests.helpers import picture, write_chats, write_clip, write_rows

N = range(8)


def write_json(path, value):
    Path(path).write_text(json.dumps(value))


def hateful_memes():
    rows = [
        {"id": 8290 + n, "img": picture(f"img/0{8290 + n}.png", seed=n), "text": f"a cat {n}", "label": n % 2}
        for n in N
    ]
    for split in ("train", "dev_seen"):
        write_rows(f"{split}.jsonl", rows)
    with h5py.File("regions.h5", "w") as file:
        for row in rows:
            file[f"{row['id']}_features"] = np.random.default_rng(0).random((3, 8))


def vqa_v2():
    for split in ("train2014", "val2014"):
        for n in N:
            picture(f"{split}/COCO_{split}_{n:012d}.jpg", seed=n)
        questions = [{"question_id": n, "image_id": n, "question": "what is it?"} for n in N]
        notes = [{"question_id": n, "answer_type": "other", "answers": [{"answer": "ab"[n % 2]}] * 10} for n in N]
        write_json(f"v2_OpenEnded_mscoco_{split}_questions.json", {"questions": questions})
        write_json(f"v2_mscoco_{split}_annotations.json", {"annotations": notes})


def nlvr2():
    for split, folder in (("train", "images/train/7"), ("dev", "dev")):
        for n in range(16):
            picture(f"{folder}/{split}-{n // 2}-0-img{n % 2}.png", seed=n)
        rows = [
            {"identifier": f"{split}-{n}-0-0", "sentence": "a dog", "label": str(bool(n % 2)), "directory": 7}
            for n in N
        ]
        write_rows(f"{split}.json", rows)


def coco():
    images = [{"id": n, "file_name": Path(picture(f"images/{n}.jpg", seed=n)).name} for n in N]
    for split in ("train", "val"):
        write_json(
            f"captions_{split}.json",
            {"images": images, "annotations": [{"image_id": n // 2, "caption": f"cat {n}"} for n in N]},
        )


def coco_captions():
    coco()
    for path in Path().glob("captions_*.json"):
        captions = json.loads(path.read_text())
        write_json(path, captions | {"images": captions["images"][:4]})  # The others have no caption.


def fashion():
    lines = [f"{n},{'ab'[n % 2]},a red thing {n}\n" for n in range(20) if picture(f"images/{n}.jpg", seed=n)]
    for split in ("train", "val"):
        Path(f"{split}.csv").write_text("id,articleType,productDisplayName\n" + "".join(lines))


def vqa_rad():
    rows = [
        {"image_name": Path(picture(f"images/{n}.jpg", seed=n)).name, "question": "what?", "answer": [2, "No"][n % 2]}
        for n in N
    ]
    for split in ("train", "test"):
        write_json(f"{split}set.json", rows)


def grid():
    clip = write_clip("a.mp4", np.arange(10) / 25, tone=lambda time: 500)
    for split in ("train", "val"):
        write_rows(f"{split}.jsonl", [{"clip": clip, "command": ["bin", "lay"][n % 2]} for n in range(4)])


def texts():
    for n in N:
        Path(f"train/{['pos', 'neg'][n % 2]}").mkdir(parents=True, exist_ok=True)
        Path(f"train/{['pos', 'neg'][n % 2]}/{n}.txt").write_text(f"A cat {n}.<br /><br />A dog {n}. No {n}.")
    for name, header in (("train.tsv", "sentence"), ("dev.tsv", "sentence"), ("train.csv", "text")):
        Path(name).write_text(f"{header}\tlabel\n" + "".join(f"good {n}\t{n % 2}\n" for n in N))
    write_rows("dolly.jsonl", [{"instruction": f"what {n}", "context": "a cat", "response": "no"} for n in N])
    write_chats("train.jsonl")
    talk = [{"from": "human", "value": "<image>\nwhat"}, {"from": "gpt", "value": "a cat"}]
    write_json("train.json", [{"image": picture(f"{n}.jpg", seed=n), "conversations": talk} for n in N])


def tool_calls():
    call = {"from": "function_call", "value": json.dumps({"name": "paint", "arguments": {}})}
    rows = [{"conversations": [{"from": "human", "value": f"a {n}"}, call], "tools": [{"name": "paint"}]} for n in N]
    write_rows("train.jsonl", rows)


LAYOUTS = {
    "tool": tool_calls,
    "hateful": hateful_memes,
    "vqa-v2": vqa_v2,
    "nlvr2": nlvr2,
    "coco-captions": coco_captions,
    "coco": coco,
    "fashion-and-vqa-rad": lambda: (fashion(), vqa_rad()),
    "fashion": fashion,
    "vqa-rad": vqa_rad,
    "grid": grid,
}
WHOLE_MODELS = {
    "coco-retrieval": "siglip",
    "fashion-retrieval": "siglip",
    "imdb": "bert",
    "sst2": "distilbert",
    "dolly": "llama",
    "qwen": "qwen2",
    "vlm": "llava",
    "coco-captions": "llava",
    "tool": "llama",
}


@pytest.mark.parametrize("recipe", recipes())
def test_a_recipe_trains_on_its_layout(recipe, models):
    next((write for start, write in LAYOUTS.items() if recipe.startswith(start)), texts)()
    small = {"text": models.bert, "image": models.vit, "video": models.resnet}
    encoders = read_config(recipe)[0].model.encoders
    overrides = [f"model.encoders.{field}.name={small[field]}" for field, encoder in encoders.items() if encoder.name]
    overrides += [
        f"model.name={getattr(models, name)}" for start, name in WHOLE_MODELS.items() if recipe.startswith(start)
    ]
    model = read_config(recipe, overrides)[0].model
    names = [getattr(part, "name", None) for part in (model, *model.encoders.values())]
    assert [name for name in names if name and not Path(name).is_dir()] == [], "these would be downloaded"
    run = sennit.train(
        recipe, "data.root=.", "trainer.steps=2", "trainer.batch_size=4", "trainer.precision=fp32", *overrides
    )
    assert {count for split, count in run.summary["skipped"].items() if split.endswith("train")} == {0}
    scores = run.metrics["test" if recipe == "vqa-rad" else "val"]
    assert 0 < scores["loss"] < math.inf
    shutil.copytree(run.path / "model", "moved")
    if recipe == "vqa-v2":
        write_results(Path("evalai.json"), sennit.load("moved").stream("v2_OpenEnded_mscoco_val2014_questions.json"))
        submitted = json.loads(Path("evalai.json").read_text())
        assert [(list(row), row["question_id"]) for row in submitted] == [(["question_id", "answer"], n) for n in N]
    else:
        assert sennit.evaluate(run.path)["metrics"] == pytest.approx(scores, abs=1e-4)
