"""The contenders of `benchmarks.training`. Each runs in a process of its own, so that its peak memory is its own."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers as hf

import sennit
from benchmarks.common import COMPUTE, DEVICE
from sennit.cli.process import tune

Tensors = dict[str, torch.Tensor]

hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()
_step_ends: list[float] = []


class Measured(NamedTuple):
    seconds: float
    """Of the steps after the first."""
    megabytes: float


def alone(side: Callable[..., None], *arguments: object) -> Measured:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=tune) as process:
        return process.submit(_measured, side, *arguments).result()


def _measured(side: Callable[..., None], *arguments: object) -> Measured:
    side(*arguments)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 1024 * int(status["VmHWM"].split()[0])
    return Measured(_step_ends[-1] - _step_ends[0], peak / 1e6)


def _end_step() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    _step_ends.append(time.perf_counter())


@sennit.register("clock")
class Clock(sennit.Callback):
    def on_step(self, step: int) -> None:
        _end_step()


class TheirClock(hf.TrainerCallback):
    def on_step_end(self, *_: object, **__: object) -> None:
        _end_step()


def by_sennit(config: dict[str, Any]) -> None:
    sennit.train(config, overwrite=True)


def _loop(model: torch.nn.Module, batches: list[Tensors]) -> None:
    trained = [weight for weight in model.to(DEVICE).train().parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    for batch in batches:
        with COMPUTE.autocast():
            loss = model(**{key: tensor.to(DEVICE) for key, tensor in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        _end_step()


def bert(file: str, folder: str) -> None:
    _loop(hf.BertForPreTraining.from_pretrained(folder), torch.load(file))


def visual_bert(file: str, sizes: dict[str, int]) -> None:
    names = {"region_features": "visual_embeds", "region_mask": "visual_attention_mask"}
    names |= {key: key for key in ("input_ids", "attention_mask", "token_type_ids", "labels")}
    batches = [{name: batch[key] for key, name in names.items()} for batch in torch.load(file)]
    _loop(hf.VisualBertForQuestionAnswering(hf.VisualBertConfig(**sizes)), batches)


def _with_lora(name: str) -> torch.nn.Module:
    import peft

    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=COMPUTE.dtype, use_cache=False)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora)


def peft_loop(file: str, name: str) -> None:
    _loop(_with_lora(name), torch.load(file))


def trl_trainer(file: str, name: str) -> None:
    import datasets
    import trl

    datasets.disable_progress_bars()
    batches = torch.load(file)
    rows = [
        {"input_ids": ids[mask.bool()].tolist(), "labels": labels[mask.bool()].tolist()}
        for batch in batches
        for ids, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True)
    ]
    arguments = trl.SFTConfig(
        "out",
        per_device_train_batch_size=len(batches[0]["input_ids"]),
        max_steps=len(batches),
        max_length=None,
        train_sampling_strategy="sequential",
        activation_checkpointing=False,
        optim="adamw_torch_fused",
        bf16=COMPUTE.precision == "bf16",
        use_cpu=DEVICE == "cpu",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    dataset = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(_with_lora(name), arguments, train_dataset=dataset, callbacks=[TheirClock])
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
