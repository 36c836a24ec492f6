"""`sennit.train` with default settings, beside transformers, peft and TRL as an expert would set them up.

Speed is in real tokens a second, over the steps after the first. A peer's batches are sorted by length within 50 steps'
worth of samples, and evenly spaced ones are timed. They are made beforehand, while sennit loads its own as it goes.
All sides use the machine's best precision.
"""

import os
import statistics
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
import transformers as hf

from benchmarks import training_sides as sides
from benchmarks.common import COMPUTE, DEVICE, MINILM, ROUNDS, data, report
from sennit.data import read
from sennit.training.flops import peak_flops
from tests.helpers import experiment, gradients, write_rows

STEPS = int(os.environ.get("STEPS", 40 if DEVICE == "cuda" else 10))
BERT, SMOLLM = "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
WITHOUT_SYSTEM_PROMPT = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BUCKETED = "bucketed.pt"

Peer = tuple[Callable[..., None], object]
"""A function of `training_sides`, and its argument after the file of batches."""


def tokens(batch: Mapping[str, Any]) -> int:
    return sum(int(batch[key].sum()) for key in ("attention_mask", "region_mask") if key in batch)


class Work:
    """A config, its first steps, and batches of its samples in length buckets for the peers."""

    def __init__(self, config: dict[str, Any], size: int) -> None:
        trainer = {"steps": STEPS + 1, "batch_size": size, "check": False, "callbacks": "clock"}
        self.config = config | {"trainer": trainer}
        self.built = experiment(self.config)
        prefetcher, samples = self.built.prefetcher("train"), self.built.samples("train")
        planned = list(islice(prefetcher.planned(0), max(50, STEPS + 1)))
        self.timed = [prefetcher.batch(samples.pick(ids)) for ids in planned[1 : STEPS + 1]]
        window = samples.load(samples.pick(np.concatenate(planned)))
        lengths = [sum(map(tokens, items.values())) for items in window.items]
        buckets = np.array_split(np.argsort(lengths), len(lengths) // size)
        chosen = [buckets[int((at + 0.5) / STEPS * len(buckets))] for at in range(STEPS)]
        self.bucketed = [prefetcher.batch([window.samples[at] for at in bucket]) for bucket in (chosen[-1], *chosen)]
        torch.save([dict(batch.to("cpu")) for batch in self.bucketed], BUCKETED)

    def compare(self, title: str, peers: Mapping[str, Peer], flops_per_token: float) -> None:
        contenders = {name: (side, BUCKETED, argument) for name, (side, argument) in peers.items()}
        contenders["sennit"] = (sides.by_sennit, self.config)
        rounds = [{name: sides.alone(*call) for name, call in contenders.items()} for _ in range(ROUNDS)]
        counts = dict.fromkeys(peers, sum(map(tokens, self.bucketed[1:]))) | {"sennit": sum(map(tokens, self.timed))}
        speeds = {name: counts[name] / statistics.median(turn[name].seconds for turn in rounds) for name in contenders}
        fastest = max(peers, key=speeds.__getitem__)
        report(title, "tokens/s", speeds | {"limit: peak matmul speed": peak_flops(COMPUTE) / flops_per_token}, fastest)
        report(title, "peak MB", {name: max(turn[name].megabytes for turn in rounds) for name in contenders}, fastest)

    def same_loss(self, model: torch.nn.Module) -> None:
        batch = self.built.prefetcher("train").batch(self.built.samples("train").pick(range(3)))
        self.built.model.to(DEVICE)
        with torch.no_grad():
            theirs = model.to(DEVICE).eval()(**batch).loss.item()
        print(f"  loss on the same samples and weights: {gradients(self.built, count=3)[0]:.4f} and {theirs:.4f}")


def mlm_work(name: str) -> Work:
    fields = {"text": {"type": "sentence_pairs", "max_length": 128}}
    train = str(data("aclImdb/train"))
    return Work({"task": "mlm", "data": {"train": train, "fields": fields}, "model": {"type": "hf", "name": name}}, 32)


def _mlm(title: str, name: str, layer_weights: float, vocabulary_weights: float) -> None:
    work = mlm_work(name)
    work.built.model.backbone.model.save_pretrained("start")
    flops = 6 * (layer_weights + 0.145 * vocabulary_weights)
    work.compare(f"MLM + NSP, {title} on IMDB", {"transformers": (sides.bert, "start")}, flops)
    work.same_loss(hf.BertForPreTraining.from_pretrained("start"))


def long_chats(characters: int = 3900) -> str:
    """Joins Dolly's exchanges into chats of about 1,000 tokens."""
    chats: list[list[dict[str, str]]] = [[]]
    for row in islice(read(data("chat/dolly.jsonl")), 3000):
        if len(row["instruction"]) + len(row["response"]) < 600:
            if sum(len(turn["content"]) + 20 for turn in chats[-1]) > characters:
                chats.append([])
            chats[-1] += [{"role": "user", "content": row["instruction"]}]
            chats[-1] += [{"role": "assistant", "content": row["response"]}]
    return write_rows("long.jsonl", [{"messages": chat} for chat in chats[:-1]])


def sft_work(is_long: bool, has_prompt: bool) -> Work:
    chat = {"max_length": 1280 if is_long else 512} | ({} if has_prompt else {"template": WITHOUT_SYSTEM_PROMPT})
    rows = {"train": long_chats() if is_long else str(data("chat/dolly.jsonl")), "fields": {"chat": chat}}
    model = {"type": "hf", "name": SMOLLM, "lora": {"r": 16}}
    return Work({"task": "sft", "data": rows, "model": model}, 2 if is_long else 8)


def _sft(is_long: bool, has_prompt: bool) -> None:
    work = sft_work(is_long, has_prompt)
    count, rows = sum(map(tokens, work.timed)), sum(len(batch["labels"]) for batch in work.timed)
    answers = sum(int((batch["labels"] >= 0).sum()) for batch in work.timed) / count
    title = f"LoRA SFT, SmolLM2-135M, rows of {count / rows:,.0f} tokens {'with' if has_prompt else 'without'} a prompt"
    peers = {"TRL": (sides.trl_trainer, SMOLLM), "transformers + peft": (sides.peft_loop, SMOLLM)}
    work.compare(title, peers, 4 * (106e6 + answers * 28e6) + 6 * 4.9e6)
    work.same_loss(hf.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32))


def visual_bert() -> None:
    rng, rows = np.random.default_rng(0), list(read(data("vqa_rad/trainset.json")))
    for name in {row["image_name"]: None for row in rows}:  # 10 to 100 regions, as in the usual adaptive features.
        np.save(f"{name}.npy", rng.random((rng.integers(10, 101), 2048), np.float32))
    fields = {"regions": {"path": "{image_name}.npy"}, "text": {"column": "question"}, "answers": {"column": "answer"}}
    model = {"type": "visual_bert", "encoders": {"text": MINILM}}
    work = Work({"task": "vqa", "data": {"train": write_rows("t.jsonl", rows), "fields": fields}, "model": model}, 32)
    keys = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    sizes = {key: getattr(work.built.model.backbone.config, key) for key in keys}
    sizes |= {"visual_embedding_dim": 2048, "num_labels": len(work.built.task.answers.names)}
    work.compare("VisualBERT on 10 to 100 regions", {"transformers": (sides.visual_bert, sizes)}, 6 * 11.1e6)


def compiled() -> None:
    """Sets `trainer.compile` beside the default. Its first step, which does most of the compiling, is not counted."""
    work = mlm_work(MINILM)
    configs = {"default": work.config, "compile": work.config | {"trainer": work.config["trainer"] | {"compile": True}}}
    count = sum(map(tokens, work.timed))
    speeds = {name: count / sides.alone(sides.by_sennit, config).seconds for name, config in configs.items()}
    report("MLM + NSP, MiniLM-L6, with trainer.compile", "tokens/s", speeds, "default")


ALL = {
    "mlm": lambda: _mlm("BERT-base", BERT, 85e6, 24e6),
    "mlm-small": lambda: _mlm("MiniLM-L6", MINILM, 10.6e6, 11.9e6),
    "sft": lambda: _sft(is_long=False, has_prompt=False),
    "sft-prompt": lambda: _sft(is_long=False, has_prompt=True),
    "sft-long": lambda: _sft(is_long=True, has_prompt=False),
    "sft-long-prompt": lambda: _sft(is_long=True, has_prompt=True),
    "visual_bert": visual_bert,
    "compile": compiled,
}
