"""Chunks, router losses, experts' adapters and weights in 4 bits give on two ranks what they give on one."""

from pathlib import Path

import pytest

import sennit
from tests.helpers import assert_same, curve, language_config, merged, weights, write_chats, write_documents
from tests.models.test_router_loss import BALANCED
from tests.training.test_distributed import SGD, on_ranks

SMALL_CHUNKS = """
from sennit.models.heads import token_scores

token_scores.MOST_LOGITS_AT_ONCE, token_scores.CHUNK = 2000, 1000
"""


@pytest.mark.slow
def test_two_ranks_train_as_one(models):
    chats, lora = write_chats("chats.jsonl", 8), {"model__lora": {"r": 2}}
    shape = {"trainer__steps": 3, "trainer__batch_size": 7, **SGD}  # The second step has one row.
    configs = {
        "tied": language_config("sft", models.llama, chats, **shape),
        "frozen": language_config("sft", models.qwen2, chats, **lora, **shape),
        "mlm": language_config("mlm", models.bert, write_documents("documents.jsonl", 4), **shape),
        "t5": language_config("sft", models.flan, chats, **shape),
        "mixture": language_config("sft", models.mixture, chats, model__config=BALANCED, **shape),
        "experts": language_config(
            "sft",
            models.mixture,
            chats,
            model__config=BALANCED,
            trainer__activation_checkpointing=True,
            **lora,
            **shape,
        ),
        "4bit": language_config("sft", models.qwen2, chats, model__quantize="4bit", **lora, **shape),
    }
    Path("small_chunks.py").write_text(SMALL_CHUNKS)
    cut = {"plugins": [str(Path("small_chunks.py").resolve())], "trainer__micro_batch_size": 2}
    cells = [(name, how) for name in configs for how in ("ddp", "fsdp") if (name, how) != ("4bit", "fsdp")]
    on_ranks(2, [merged(configs[name], output=f"{name}-{how}", trainer__strategy=how, **cut) for name, how in cells])
    for name, config in configs.items():
        sennit.train(config, f"output={name}")
    for name, how in cells:
        run = f"{name}-{how}"
        for key, split in (("loss", "train"), ("grad_norm", "train"), ("loss", "val")):
            assert curve(run, key, split) == pytest.approx(curve(name, key, split), rel=1e-4, abs=1e-5), (run, key)
        assert_same(weights(run), weights(name), 1e-4)
