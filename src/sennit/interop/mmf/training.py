"""Turns MMF's optimizer, scheduler and training sections into sennit's."""

from typing import Any

import torch

from sennit.config.settings import as_list
from sennit.errors import quote
from sennit.interop.mmf.config import MmfConfig
from sennit.interop.mmf.defaults import Node

_METRICS = {
    "total_loss": "loss",
    "accuracy": "accuracy",
    "binary_f1": "f1",
    "macro_f1": "macro_f1",
    "roc_auc": "auroc",
    "vqa_accuracy": "vqa_accuracy",
    "multilabel_micro_f1": "f1",
    "multilabel_macro_f1": "macro_f1",
}
"""Each task reports these by itself."""
_LIGHTNING = {
    "max_steps": "max_updates",
    "max_epochs": "max_epochs",
    "gradient_clip_val": "max_grad_l2_norm",
    "accumulate_grad_batches": "update_frequency",
    "val_check_interval": "evaluation_interval",
    "log_every_n_steps": "log_interval",
}
"""Under MMF's Lightning trainer, these take the place of keys of `training`."""
_SCHEDULES = {"warmup_linear": "linear", "warmup_cosine": "cosine"}


def plan_training(config: MmfConfig) -> Node:
    """Returns the top-level keys `seed`, `optimizer`, `schedule` and `trainer`."""
    if config.get("training.trainer") == "lightning":
        _take_from_lightning(config)
    trainer, seed = _trainer(config), config.get("training.seed")
    metrics = as_list(config.peek("evaluation.metrics"))
    if all(isinstance(name := _type_of(metric), str) and name in _METRICS for metric in metrics):
        config.get("evaluation.metrics")
    sections = {
        "optimizer": _optimizer(config),
        "schedule": _schedule(config, trainer.get("steps")),
        "trainer": trainer,
    }
    return ({"seed": seed} if isinstance(seed, int) and seed >= 0 else {}) | sections


def _take_from_lightning(config: MmfConfig) -> None:
    for theirs, key in _LIGHTNING.items():
        if (value := config.get(f"trainer.params.{theirs}")) is not None:
            config.replace(f"training.{key}", value)
    config.replace("training.clip_gradients", bool(config.get("trainer.params.gradient_clip_val")))
    config.replace("training.fp16", config.get("trainer.params.precision") == 16)


def _type_of(node: Any) -> Any:
    return node.get("type") if isinstance(node, dict) and not node.get("params") else node


def _trainer(config: MmfConfig) -> Node:
    steps, epochs = config.get("training.max_updates"), config.get("training.max_epochs")
    size, parts = config.number("training.batch_size"), config.number("training.update_frequency")
    ranks = config.number("distributed.world_size", 1)
    if per_device := config.get("training.batch_size_per_device"):
        size = per_device * ranks
    trainer: Node = ({"epochs": epochs} if epochs else {"steps": steps}) | {"batch_size": size * parts}
    if parts > 1:
        trainer["micro_batch_size"] = max(1, size // ranks)
    limit, clips = config.get("training.max_grad_l2_norm"), config.get("training.clip_gradients")
    trainer["max_grad_norm"] = limit if clips else None
    if config.get("training.fp16"):
        trainer["precision"] = "fp16"
    for ours, theirs in (("log_every", "log"), ("eval_every", "evaluation"), ("save_every", "checkpoint")):
        trainer[ours] = config.number(f"training.{theirs}_interval")
    if (keep := config.number("checkpoint.max_to_keep", -1)) > 0:
        trainer["keep"] = keep
    patience = config.number("training.early_stop.patience")
    if config.get("training.early_stop.enabled"):  # MMF counts updates, and stops once they are exceeded.
        trainer["patience"] = patience // trainer["eval_every"] + 1
    dataset, _, criterion = str(config.peek("training.early_stop.criteria")).rpartition("/")
    if monitor := _METRICS.get(criterion):
        config.get("training.early_stop.criteria")
        config.settle("training.early_stop.minimize", monitor == "loss")
        trainer["monitor"] = f"{dataset}/{monitor}" if dataset and len(config.datasets) > 1 else monitor
    return trainer


def _optimizer(config: MmfConfig) -> Node:
    """These three models decay their weights by 0.01 whatever the config says, as sennit does unless told."""
    stated = str(config.get("optimizer.type", "adam_w"))
    kind = "adamw" if stated == "adam_w" else stated.lower()
    if kind not in (name.lower() for name in vars(torch.optim)):
        raise config.unsupported("optimizer.type", f"is {quote(stated)}", "add optimizer.type=adam_w to the command.")
    rate = config.number("optimizer.params.lr")
    multiplier = config.number(f"model_config.{config.model}.finetune_lr_multiplier", 1)
    config.settle("optimizer.params.weight_decay", 0.01)
    optimizer: Node = ({} if kind == "adamw" else {"type": kind}) | {"lr": rate, "pretrained_lr": rate * multiplier}
    for key in ("eps", "betas", "momentum", "nesterov", "amsgrad"):
        if (value := config.get(f"optimizer.params.{key}")) is not None:
            optimizer[key] = value
    return optimizer


def _schedule(config: MmfConfig, steps: int | None) -> Node:
    kind = _SCHEDULES.get(config.peek("scheduler.type"))
    is_scheduled = config.get("training.lr_scheduler")
    if not is_scheduled or kind:
        for key in ("lr_steps", "lr_ratio", "use_warmup", "warmup_factor", "warmup_iterations"):  # Pythia's own.
            config.get(f"training.{key}")
    if not is_scheduled:
        config.get("scheduler")
    if not is_scheduled or not kind:
        return {"type": "constant", "warmup": 0}
    config.get("scheduler.type")
    length = config.number("scheduler.params.num_training_steps")
    schedule = {"type": kind, "warmup": config.number("scheduler.params.num_warmup_steps")}
    return schedule | ({} if length == steps else {"steps": length})
