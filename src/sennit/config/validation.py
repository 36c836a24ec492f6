"""Turns pydantic's errors into findings, all at once and each with its file and line."""

from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from sennit.config.tree import Key, dotted, leaves, origin_of, typed
from sennit.errors import ConfigError, Finding, Place, closest, quote

T = TypeVar("T")

_MMF_KEYS = {
    "includes": "include",
    "model_config": "model",
    "dataset_config": "data",
    "dataset": "data.train",
    "datasets": "data.train",
    "scheduler": "schedule",
    "training": "trainer",
    "evaluation": "trainer.monitor",
    "env": "output",
    "env.save_dir": "output",
    "env.data_dir": "data.root",
    "env.user_dir": "plugins",
    "checkpoint": "model.init_from (a run resumes by itself)",
    "checkpoint.max_to_keep": "trainer.keep",
    "training.fp16": "trainer.precision: fp16",
    "training.seed": "seed",
    "training.batch_size": "trainer.batch_size",
    "training.max_updates": "trainer.steps",
    "training.max_epochs": "trainer.epochs",
    "training.num_workers": "data.workers",
    "training.update_frequency": "trainer.micro_batch_size",
    "training.evaluation_interval": "trainer.eval_every",
    "training.checkpoint_interval": "trainer.save_every",
    "training.log_interval": "trainer.log_every",
    "training.clip_gradients": "trainer.max_grad_norm",
    "training.max_grad_l2_norm": "trainer.max_grad_norm",
    "training.early_stop": "trainer.patience and trainer.monitor",
    "training.lr_scheduler": "schedule",
    "training.warmup_iterations": "schedule.warmup",
}
# Right names in the wrong section, and names from other trainers, which no spelling match would find.
_ELSEWHERE = {
    "lr": "optimizer.lr",
    "learning_rate": "optimizer.lr",
    "weight_decay": "optimizer.weight_decay",
    "warmup": "schedule.warmup",
    "warmup_steps": "schedule.warmup",
    "batch_size": "trainer.batch_size",
    "epochs": "trainer.epochs",
    "bf16": "trainer.precision: bf16",
    "gradient_accumulation_steps": "trainer.micro_batch_size",
    "workers": "data.workers",
    "fields": "data.fields",
    "encoders": "model.encoders",
    "output_dir": "output",
    "validation": "data.val",
}


def validated(build: Callable[[Any], T], tree: object, prefix: Key = ()) -> T:
    """Calls `build(tree)`, and raises a ConfigError for pydantic's. `prefix` is where `tree` stands in a config."""
    try:
        return build(tree)
    except ValidationError as error:
        findings = [_finding(detail, tree, prefix) for detail in error.errors()]
        raise ConfigError.of(sorted(findings, key=lambda found: (found.file or "", found.line or 0))) from None


def problem_at(tree: object, key: Key, code: str, message: str, fix: str) -> Finding:
    origin, _ = origin_of(tree, key)
    return Finding(code, "error", message, fix, *(origin.place if origin else Place()))


def _finding(detail: ErrorDetails, tree: object, prefix: Key) -> Finding:
    key, context = detail["loc"], detail.get("ctx", {})
    name = dotted((*prefix, *key)) or "the config"
    code, fix = context.get("code", "config-value"), context.get("fix", "correct it.")
    if detail["type"] == "sennit":
        message = f"{name} {context['message']}"
        if code == "config-unknown-key":
            fix = _other_name(tree, key) or fix
    elif detail["type"] == "missing":
        code, message, fix = "config-required", f"{name} is missing.", f"add it to the file, or give {name}=... ."
    else:
        rule = detail["msg"].removeprefix("Value error, ").replace("Input should", "it should").split(", unable")[0]
        rule = "it should be a mapping of keys to values" if detail["type"] in ("model_type", "dict_type") else rule
        message = f"{name} is {quote(typed(detail['input']))}, but {rule[0].lower()}{rule[1:]}."
        near = closest(str(detail["input"]), context.get("expected", "").split("'")[1::2])
        fix = f'did you mean "{near}"?' if near else fix
    return problem_at(tree, key, code, message, fix)


def _other_name(tree: object, key: Key) -> str | None:
    """Returns the fix for an unknown key that MMF or another section has."""
    name = dotted(key)
    stated = [dotted(leaf) for leaf, _ in leaves(tree) if leaf[: len(key)] == key]
    moved = []
    for old, replacement in _MMF_KEYS.items():
        if "." in old and any(f"{leaf}.".startswith(f"{old}.") for leaf in stated):
            moved.append(f"{replacement} for {old}")
    if moved:
        return f"these are MMF's keys. Use {'; '.join(moved)}."
    if new := _MMF_KEYS.get(name) or _MMF_KEYS.get(name.replace("trainer.", "training.", 1)):
        return f"that is MMF's key. Use {new}."
    return f"use {_ELSEWHERE[str(key[-1])]}." if len(key) <= 2 and key[-1] in _ELSEWHERE else None
