"""A run of every task, and what a pretend GPU sees of it. Under torchrun, this file does the jobs in jobs.json."""

import json
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

import sennit
from sennit.training import distributed
from tests.devices.pretend_cuda import pretend_cuda
from tests.helpers import (
    classify_config,
    language_config,
    merged,
    picture,
    read_rows,
    write_chats,
    write_documents,
    write_pairs,
    write_rows,
)

STEPS = 4
_SHAPE = {
    "trainer__steps": STEPS,
    "trainer__eval_every": STEPS,
    "trainer__batch_size": 7,
    "trainer__micro_batch_size": 2,
    "data__workers": 1,
    "optimizer": {"type": "sgd", "lr": 0.01, "momentum": 0.9},
    "model__dropout": 0,
}


def configs(memes, models):
    """Returns a config for the CPU by name. Each task has at least one, and so has each way to run a model."""
    rows = [row | {"img": str(memes / row["img"])} for row in read_rows(memes / "train.jsonl")]
    rows = [row | {"answers": row["colour"], "size": row["id"] / 10} for row in rows]
    splits = {"data__train": write_rows("train.jsonl", rows[:30]), "data__val": write_rows("val.jsonl", rows[30:35])}
    encoders = {"image": {"width": 16}, "text": {"width": 16, "layers": 1}}
    frozen = {"image": {"name": models.vit, "frozen": True}, "text": models.bert}
    inputs = {"image": {"column": "img", "size": 32}, "text": {}}
    table = {"number": "id", "category": "colour", "id": "array", "target": {"column": "size"}}
    chats = write_chats("chats.jsonl", 9)

    def of_pictures(task, model, **targets):
        return classify_config(memes, task=task, model=model, data__fields=inputs | targets, **splits)

    made = {
        "classify": of_pictures("classify", {"type": "mmbt", "encoders": frozen}, label={}),
        "regress": merged(
            of_pictures("regress", {"type": "concat", "hidden": 16, "encoders": frozen}, **table),
            ensemble={"members": "kernel"},
        ),
        "vqa": of_pictures("vqa", {"type": "vilbert", "encoders": encoders | {"text": models.bert}}, answers={}),
        "contrastive": of_pictures("contrastive", {"type": "dual_encoder", "encoders": encoders}),
        "pretrain": of_pictures("pretrain", {"type": "visual_bert", "encoders": frozen}),
        "mlm": language_config("mlm", models.bert, write_documents("documents.jsonl", 6)),
        "sft": language_config("sft", models.llama, chats),
        "lora": language_config(
            "sft", models.qwen2, chats, model__lora={"r": 2}, trainer__activation_checkpointing=True
        ),
        "vlm": language_config(
            {"type": "sft", "metrics": ["anls"], "max_new_tokens": 2}, models.llava, _write_chats_with_one_picture()
        ),
        "dpo": language_config("dpo", models.llama, write_pairs("pairs.jsonl", 9), model__lora={"r": 2}),
    }
    return {name: merged(config, output=name, **_SHAPE) for name, config in made.items()}


def _write_chats_with_one_picture():
    """With 14 rows, an epoch has a step where one rank has the picture, and a step where none has."""
    rows = [{"prompt": f"what is {number}", "response": "a cat"} for number in range(14)]
    return write_rows("pictured.jsonl", [rows[0] | {"image": picture("0.jpg")}, *rows[1:]])


def on_gpu(config, **changes):
    return merged(config, trainer__device="auto", trainer__precision="auto", **changes)


def observed(config, capability):
    """Trains on a pretend GPU, and returns what the GPU saw."""
    with pretend_cuda(capability) as gpu:
        waits, dtypes = [], set()

        @sennit.register("observer")
        class Observer(sennit.Callback):
            def on_start(self, folder, config, model, step):
                for block in model.blocks():
                    block.register_forward_pre_hook(lambda block, _: dtypes.update(w.dtype for w in block.parameters()))

            def on_step(self, step):
                waits.append(gpu.waits)
                gpu.waits = []

        sennit.train(merged(config, trainer__callbacks=["observer"]))
    return {
        "waits": waits[1:],  # The first step follows the start, which moves the model.
        "contexts": sorted(gpu.contexts),
        "kernels": dict(gpu.kernels),
        "block_dtypes": sorted(map(str, dtypes)),
    }


if __name__ == "__main__":
    with distributed.joined(torch.device("cpu"), 300) as ranks:
        distributed.joined = lambda *_: nullcontext(ranks)  # Starting the processes is the slow part.
        for config, capability in json.loads(Path("jobs.json").read_text()):
            seen = observed(config, tuple(capability))
            Path(f"{config['output']}.{dist.get_rank()}.json").write_text(json.dumps(seen))
