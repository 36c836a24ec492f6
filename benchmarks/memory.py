"""The memory that a step adds to a process's peak. Each contender has a process of its own, on Linux and the CPU."""

import json
import random
import shutil
from pathlib import Path

import torch

from benchmarks.common import data, in_a_new_process, report

ROWS, ANSWER_TOKENS = 4, 1024
_CALL = "import sys; from benchmarks import memory; memory.measure(*sys.argv[1:])"


def _status(key: str) -> int:
    lines = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(lines[key].split()[0])


def measure(side: str, config: str) -> None:
    """Prints the bytes that a forward and backward pass add, its loss, and the bytes that `check` expects of it.

    Both sides get the same batch and weights. The gradients are left in SIDE.pt.
    """
    import transformers

    from sennit.doctor.memory import estimate
    from sennit.experiment.assembly import build_experiment, build_task
    from sennit.experiment.config import configure
    from sennit.experiment.data import load_data
    from sennit.experiment.schema import read_config
    from sennit.ranks import ALONE
    from sennit.training.engine import Engine

    opened = load_data(configure(*read_config(json.loads(config), ())))
    experiment = build_experiment(opened, build_task(opened))
    samples, trainer = experiment.samples("train"), experiment.settings.trainer
    batch = experiment.prefetcher("train").batch(samples.pick(range(trainer.batch_size)))
    need = estimate(opened, experiment.task, samples.example.items[0], ALONE)
    engine = Engine(experiment.model.train(), experiment.compute)
    engine.prepare("ddp", trainer.activation_checkpointing, compile_blocks=False)
    model = experiment.model.backbone.model
    if side == "transformers":
        model = transformers.AutoModelForCausalLM.from_pretrained(experiment.settings.model.name).train()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from the present size.
    before = _status("VmRSS")
    if side == "transformers":
        loss = model(**batch, use_cache=False).loss
        loss.backward()
    else:
        loss = experiment.task.total(experiment.task.step(engine.step([batch])))
    added = _status("VmHWM") - before
    torch.save(torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None]), f"{side}.pt")
    print(added, loss.item(), need.gradients + need.activations)


def _config(folder: str, answer_tokens: int, rows: int, **sizes: int) -> dict:
    """Saves a Qwen2.5 of these sizes with its whole vocabulary, and rows whose answers have that many tokens."""
    import transformers

    stated = json.loads((data("qwen2.5") / "config.json").read_text())
    config = transformers.Qwen2Config(vocab_size=stated["vocab_size"], tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    transformers.Qwen2ForCausalLM(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(data("qwen2.5") / name, Path(folder, name))
    rng, words = random.Random(0), ["the", "cat", "sat", "on", "a", "red", "mat", "far", "from", "home"]
    answers = [" ".join(rng.choices(words, k=answer_tokens - 1)) for _ in range(rows)]  # The stop token is one more.
    lines = [json.dumps({"prompt": f"Say {at}.", "completion": answer}) for at, answer in enumerate(answers)]
    Path("rows.jsonl").write_text("\n".join(lines))
    return {
        "task": "sft",
        "data": {"train": "rows.jsonl", "workers": 0},
        "model": {"type": "hf", "name": str(Path(folder).resolve())},
        "trainer": {"batch_size": rows, "device": "cpu", "precision": "fp32"},
    }


def vocabulary_loss() -> None:
    """The body is narrow, so that nearly all of what is measured is the loss."""
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = json.dumps(_config("narrow", ANSWER_TOKENS, ROWS, num_hidden_layers=2, **sizes))
    found = {side: in_a_new_process(_CALL, side, config) for side in ("transformers", "sennit")}
    added = {side: numbers[0] / 1e6 for side, numbers in found.items()}
    report(f"A step of {ROWS} x {ANSWER_TOKENS:,} answer tokens, Qwen2.5's vocabulary", "MB", added, "transformers")
    theirs, ours = (torch.load(f"{side}.pt") for side in found)
    losses = " and ".join(f"{numbers[1]:.5f}" for numbers in found.values())
    print(f"  The losses are {losses}, and the gradients differ by {(ours - theirs).norm() / theirs.norm():.1e}.")


def memory_estimate() -> None:
    """Compares what `check` expects gradients and activations to take with what they take."""
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = _config("small", 480, ROWS, num_hidden_layers=8, **sizes)
    lora = config["model"] | {"lora": {"r": 16}}
    recomputing = config["trainer"] | {"activation_checkpointing": True}
    variants = {
        "all weights": config,
        "LoRA": config | {"model": lora},
        "LoRA in 4 bits, recomputing": config | {"model": lora | {"quantize": "4bit"}, "trainer": recomputing},
    }
    for title, variant in variants.items():
        measured, _, expected = in_a_new_process(_CALL, "sennit", json.dumps(variant))
        found = {"measured": measured / 1e6, "expected": expected / 1e6}
        report(f"Gradients and activations: {title}", "MB", found, "measured")


ALL = {"vocabulary_loss": vocabulary_loss, "memory_estimate": memory_estimate}
