"""`sennit.train` with default settings, beside transformers and TRL on samples of the same data.

Speed is in real tokens a second, over the steps after the first. A tuned peer's batches are sorted by length within
50 steps' worth of samples, and evenly spaced ones are timed. All sides use the machine's best precision.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers as hf

import sennit
from benchmarks.common import DEVICE, MINILM, data, medians, report
from benchmarks.loading import by_torchvision
from sennit.data import read
from sennit.training.devices import Compute
from tests.helpers import experiment, gradients, write_rows

COMPUTE = Compute.choose()
PRECISION = COMPUTE.precision
STEPS = int(os.environ.get("STEPS", 40 if DEVICE == "cuda" else 4))
TIMES: list[float] = []
hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()


def tick():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    TIMES.append(time.perf_counter())


@sennit.register("clock")
class Clock(sennit.Callback):
    def on_step(self, step):
        tick()


class TheirClock(hf.TrainerCallback):
    def on_step_end(self, *_, **__):
        tick()


def tokens(batch):
    return sum(int(batch[key].sum()) for key in ("attention_mask", "region_mask") if key in batch)


def speed(batches, run):
    def timed():
        TIMES.clear()
        run()
        assert len(TIMES) == len(batches)
        return sum(map(tokens, batches[1:])) / (TIMES[-1] - TIMES[0])

    return timed


class Work:
    """A config, and batches of its samples for the peers: as they come, and in length buckets."""

    def __init__(self, config, size, steps=STEPS):
        self.config = config | {
            "trainer": {"steps": steps + 1, "batch_size": size, "check": False, "callbacks": "clock"}
        }
        self.built = experiment(self.config)
        prefetcher, samples = self.built.prefetcher("train"), self.built.samples("train")
        planned = [ids for ids, _ in zip(prefetcher.planned(0), range(max(50, steps + 1)), strict=False)]
        self.plain = [prefetcher.batch(samples.pick(ids)) for ids in planned[: steps + 1]]
        window = samples.load(samples.pick(np.concatenate(planned)))
        lengths = [sum(tokens(item) for item in items.values()) for items in window.items]
        buckets = np.array_split(np.argsort(lengths), len(lengths) // size)
        chosen = [buckets[int((at + 0.5) / steps * len(buckets))] for at in range(steps)]
        self.bucketed = [prefetcher.batch([window.samples[at] for at in bucket]) for bucket in (chosen[0], *chosen)]

    def ours(self):
        return speed(self.plain, lambda: sennit.train(self.config, overwrite=True))

    def limit(self, flops_per_token):
        matrix = torch.randn(2048, 2048, device=DEVICE, dtype=COMPUTE.dtype)

        def peak():
            TIMES.clear()
            for _ in range(4):
                matrix @ matrix
                tick()
            return 2 * 2048**3 / min(np.diff(TIMES)) / flops_per_token

        return peak

    def same_loss(self, model):
        batch = self.built.prefetcher("train").batch(self.built.samples("train").pick(range(3)))
        self.built.model.to(DEVICE)
        with torch.no_grad():
            theirs = model.to(DEVICE).eval()(**batch).loss.item()
        print(f"  loss on the same samples and weights: {gradients(self.built, count=3)[0]:.4f} and {theirs:.4f}")


def loop(build, batches, loss_of, tuned):
    def run():
        model = build().to(DEVICE).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        for batch in batches:
            with (COMPUTE if tuned else Compute(COMPUTE.device, "fp32")).autocast():
                loss = loss_of(model, batch)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            tick()

    return speed(batches, run)


def mlm():
    fields = {"text": {"type": "sentence_pairs", "max_length": 128}}
    work = Work(
        {
            "task": "mlm",
            "data": {"train": str(data("aclImdb/train")), "fields": fields},
            "model": {"type": "hf", "name": MINILM},
        },
        32,
    )
    work.built.model.backbone.model.save_pretrained("start")

    def theirs(batches, tuned):
        return loop(
            lambda: hf.BertForPreTraining.from_pretrained("start"),
            batches,
            lambda model, batch: model(**batch).loss,
            tuned,
        )

    contenders = {
        "transformers, padded": theirs(work.plain, False),
        "transformers, tuned": theirs(work.bucketed, True),
        "sennit": work.ours(),
    }
    found = medians(contenders | {"limit: peak matmul speed": work.limit(6 * (10.6e6 + 0.145 * 11.9e6))})
    report("MLM + NSP, MiniLM-L6 on IMDB", "tokens/s", found, "transformers, tuned")
    work.same_loss(hf.BertForPreTraining.from_pretrained("start"))


def sft():
    import datasets
    import peft
    import trl

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config = {"task": "sft", "data": {"train": str(data("chat/dolly.jsonl")), "fields": {"chat": {"max_length": 512}}}}
    work = Work(config | {"model": {"type": "hf", "name": name, "lora": {"r": 16}}}, 8, max(2, STEPS * 3 // 4))
    datasets.disable_progress_bars()

    def theirs(batches, tuned):
        rows = [
            {"input_ids": ids[mask.bool()].tolist(), "labels": labels[mask.bool()].tolist()}
            for batch in batches
            for ids, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True)
        ]
        options = (
            {"activation_checkpointing": False, "optim": "adamw_torch_fused", "bf16": DEVICE == "cuda"}
            if tuned
            else {"bf16": PRECISION == "bf16"}
        )
        usual = {
            "per_device_train_batch_size": 8,
            "max_steps": len(batches),
            "train_sampling_strategy": "sequential",
            "use_cpu": DEVICE == "cpu",
        }
        arguments = trl.SFTConfig(
            "out", save_strategy="no", logging_strategy="no", disable_tqdm=True, report_to=[], **usual, **options
        )

        def run():
            model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=COMPUTE.dtype if tuned else torch.float32)
            lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
            trainer = trl.SFTTrainer(
                model,
                arguments,
                train_dataset=datasets.Dataset.from_list(rows),
                peft_config=lora,
                callbacks=[TheirClock],
            )
            trainer.remove_callback(hf.PrinterCallback)
            trainer.train()

        return speed(batches, run)

    answers = sum(int((batch["labels"] >= 0).sum()) for batch in work.plain[1:]) / sum(map(tokens, work.plain[1:]))
    contenders = {
        "TRL as it comes": theirs(work.plain, False),
        "TRL, tuned": theirs(work.bucketed, True),
        "sennit": work.ours(),
    }
    found = medians(contenders | {"limit: peak matmul speed": work.limit(4 * (106e6 + answers * 28e6) + 6 * 4.9e6)})
    report("LoRA SFT, SmolLM2-135M on Dolly", "tokens/s", found, "TRL, tuned")
    work.same_loss(hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))


def visual_bert():
    rng, rows = np.random.default_rng(0), list(read(data("vqa_rad/trainset.json")))
    for name in {row["image_name"]: None for row in rows}:  # 10 to 100 regions, as in the usual adaptive features.
        np.save(f"{name}.npy", rng.random((rng.integers(10, 101), 2048), np.float32))
    fields = {"regions": {"path": "{image_name}.npy"}, "text": {"column": "question"}, "answers": {"column": "answer"}}
    work = Work(
        {
            "task": "vqa",
            "data": {"train": write_rows("t.jsonl", rows), "fields": fields},
            "model": {"type": "visual_bert", "encoders": {"text": MINILM}},
        },
        32,
    )
    sizes = {
        key: getattr(work.built.model.backbone.config, key)
        for key in ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
    }
    config = hf.VisualBertConfig(**sizes, visual_embedding_dim=2048, num_labels=len(work.built.task.answers.names))

    def loss_of(model, batch):
        text = {key: batch[key] for key in ("input_ids", "attention_mask", "token_type_ids")}
        return model(
            **text,
            visual_embeds=batch["region_features"],
            visual_attention_mask=batch["region_mask"],
            labels=batch["labels"],
        ).loss

    theirs = loop(lambda: hf.VisualBertForQuestionAnswering(config), work.plain, loss_of, True)
    found = medians(
        {
            "transformers, padded to the longest": theirs,
            "sennit": work.ours(),
            "limit: peak matmul speed": work.limit(6 * 11.1e6),
        }
    )
    report("VisualBERT on ragged regions", "tokens/s", found, "transformers, padded to the longest")


class FrozenPair(torch.nn.Module):
    def __init__(self, answers):
        super().__init__()
        self.image, self.text = (
            hf.AutoModel.from_pretrained(name).requires_grad_(False) for name in ("facebook/dinov2-small", MINILM)
        )
        self.projections = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.LayerNorm(384), torch.nn.Linear(384, 512)) for _ in range(2)
        )
        self.head = torch.nn.Sequential(torch.nn.Linear(1536, 512), torch.nn.GELU(), torch.nn.Linear(512, answers))

    def forward(self, pixel_values, input_ids, attention_mask, labels):
        words = self.text(input_ids, attention_mask).last_hidden_state * attention_mask[..., None]
        image = self.projections[0](self.image(pixel_values).pooler_output)
        text = self.projections[1](words.sum(1) / attention_mask.sum(1, keepdim=True))
        return {"loss": torch.nn.functional.cross_entropy(self.head(torch.cat([image, text, image * text], 1)), labels)}


def frozen():
    """The peer's steps all cost the same, so a few are timed and scaled up. Its start and evaluations go uncounted."""
    folder, tokenizer = data("vqa_rad"), hf.AutoTokenizer.from_pretrained(MINILM)
    rows = list(read(folder / "trainset.json"))
    answers = sorted({str(row["answer"]).lower() for row in rows})

    def collate(some):
        texts = tokenizer(
            [row["question"] for row in some], padding=True, return_tensors="pt", return_token_type_ids=False
        )
        pixels = torch.stack([by_torchvision(str(folder / "images" / row["image_name"])) for row in some])
        return {
            "pixel_values": pixels,
            **texts,
            "labels": torch.tensor([answers.index(str(row["answer"]).lower()) for row in some]),
        }

    def theirs():
        TIMES.clear()
        options = {
            "bf16": PRECISION == "bf16",
            "use_cpu": DEVICE == "cpu",
            "dataloader_num_workers": 2 * (DEVICE == "cuda"),
        }
        arguments = hf.TrainingArguments(
            "out",
            per_device_train_batch_size=64,
            max_steps=3,
            save_strategy="no",
            remove_unused_columns=False,
            disable_tqdm=True,
            **options,
        )
        trainer = hf.Trainer(FrozenPair(len(answers)), arguments, collate, rows, callbacks=[TheirClock])
        trainer.remove_callback(hf.PrinterCallback)
        trainer.train()
        return (TIMES[-1] - TIMES[0]) / 2 * 5 * 0.9 * len(rows) / 64

    def ours():
        command = [
            sys.executable,
            "-m",
            "sennit",
            "train",
            "vqa-rad",
            f"data.root={folder}",
            "data.val=10%",
            "data.test=null",
            "trainer.epochs=5",
            "--overwrite",
        ]
        began = time.perf_counter()
        subprocess.run(
            command,
            check=True,
            capture_output=True,
            env=os.environ | {"SENNIT_CACHE": str(Path(f"cold-{began}").absolute())},
        )
        return time.perf_counter() - began

    report(
        "VQA-RAD with frozen encoders, 5 epochs",
        "seconds",
        medians({"Trainer, training steps alone": theirs, "sennit, the whole command": ours}),
        "sennit, the whole command",
    )


def overhead():
    """What a step takes beyond forward, backward, clipping and the update."""
    from sennit.training.trainer import Trainer

    inside, update = [], Trainer._update

    def timed(self, step):
        began = time.perf_counter()
        row = update(self, step)
        inside.append(time.perf_counter() - began)
        return row

    fields = {"text": {"column": "sentence"}, "label": {}}
    Trainer._update = timed
    TIMES.clear()
    trainer = {"steps": 21, "check": False, "callbacks": "clock"}
    sennit.train(
        {
            "task": "classify",
            "data": {"train": str(data("sst2/dev.tsv")), "fields": fields},
            "model": {"type": "hf", "name": MINILM},
            "trainer": trainer,
        }
    )
    Trainer._update = update
    report(
        "A MiniLM step",
        "ms",
        {
            "whole": 50 * (TIMES[-1] - TIMES[0]),
            "waiting, logging and the rest": 50 * (TIMES[-1] - TIMES[0] - sum(inside[1:])),
        },
        "whole",
    )


ALL = {"mlm": mlm, "sft": sft, "visual_bert": visual_bert, "frozen": frozen, "overhead": overhead}
