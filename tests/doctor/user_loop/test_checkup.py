import copy
import random

import numpy as np
import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import sennit
from tests import tiny

TEXTS = ["a red cat", "the dog sat on the mat", "no", "very very good film"] * 4


@pytest.fixture
def tokenizer():
    own = tiny.byte_tokenizer(bos_token="<|im_start|>")
    own.pad_token = own.eos_token
    return own


@pytest.fixture
def model(models, tokenizer):
    own = hf.AutoModelForCausalLM.from_pretrained(models.gpt2).train()
    sennit.align_padding(own, tokenizer)
    return own


def loader(tokenizer, change=lambda batch: batch, end="<|im_end|>", start="", side="right"):
    def collate(texts):
        batch = dict(
            tokenizer([start + text + end for text in texts], padding=True, padding_side=side, return_tensors="pt")
        )
        return change(batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)})

    return DataLoader(TEXTS, 4, shuffle=True, collate_fn=collate, generator=torch.Generator().manual_seed(0))


def codes(*arguments):
    return {found.code for found in sennit.checkup(*arguments).findings if found.severity != "info"}


def test_a_good_setup_is_quiet_and_left_as_it_was(model, tokenizer):
    own, before = loader(tokenizer), copy.deepcopy(model.state_dict())
    states = torch.get_rng_state(), own.generator.get_state(), random.getstate()
    report = sennit.checkup(model, tokenizer, own)
    assert (report.findings, report.ok, report.coverage["forward"]) == ([], True, True)
    assert (
        torch.equal(states[0], torch.get_rng_state()),
        torch.equal(states[1], own.generator.get_state()),
        states[2],
    ) == (True, True, random.getstate())
    assert model.training
    assert all(each.grad is None for each in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


CHANGES = {
    "stop-untrained": lambda b: (
        b | {"labels": b["input_ids"].masked_fill(b["input_ids"] == b["input_ids"].max(), -100)}
    ),
    "padding-trained": lambda b: b | {"labels": b["input_ids"]},
    "labels-shifted": lambda b: b | {"labels": torch.nn.functional.pad(b["labels"][:, 1:], (0, 1), value=-100)},
    "batch-extra-dimension": lambda b: {key: value[:, None] for key, value in b.items()},
    "batch-size-mismatch": lambda b: b | {"attention_mask": b["attention_mask"][1:]},
    "batch-ragged": lambda b: b | {"input_ids": [[1], [1, 2]]},
    "ids-beyond-table": lambda b: b | {"input_ids": b["input_ids"] + 1000},
    "loss-missing": lambda b: {key.replace("labels", "targets"): value for key, value in b.items()},
    "pixels-scale": lambda b: b | {"pixel_values": torch.rand(4, 3, 8, 8) / 255},
    "chat-no-answer": lambda b: b | {"labels": b["labels"].index_fill(0, torch.tensor(0), -100)},
}


@pytest.mark.parametrize("code", CHANGES)
def test_faults_in_a_batch(model, tokenizer, code):
    assert code in codes(model, tokenizer, loader(tokenizer, CHANGES[code]))


def test_faults_in_tokenising(model, tokenizer):
    assert codes(model, tokenizer, loader(tokenizer, end="")) == {"stop-untrained"}
    assert codes(model, tokenizer, loader(tokenizer, start="<|im_start|>" * 2)) == {"start-doubled"}
    assert codes(model, tokenizer, loader(tokenizer, side="left")) == {"batch-dependent"}


def test_faults_between_model_and_tokenizer(models):
    model, tokenizer = hf.AutoModelForSequenceClassification.from_pretrained(models.llama), tiny.byte_tokenizer()
    assert codes(model, tokenizer) == {"pad-missing"}
    tokenizer.add_special_tokens({"pad_token": "<pad>", "unk_token": "<unk>"})
    model.config.pad_token_id = 0
    assert codes(model, tokenizer) == {"pad-mismatch", "ids-beyond-table"}
    sennit.align_padding(model, tokenizer)
    assert codes(model, tokenizer) == set()
    assert codes(model.bfloat16(), tokenizer) == {"weights-half"}
    siglip = hf.AutoModel.from_pretrained(models.siglip)
    assert "padding-length" in codes(siglip, None, [{"input_ids": torch.ones(2, 5, dtype=torch.long)}])


class Augmenting:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 16

    def __getitem__(self, at):
        return torch.tensor([self.rng.random()])


class Unsharded(IterableDataset):
    def __iter__(self):
        return (torch.tensor([float(n)]) for n in range(16))


def test_faults_in_a_loader():
    model = torch.nn.Linear(1, 1)
    ragged = sennit.checkup(
        model, None, DataLoader([{"ids": torch.ones(n + 1), "y": 0} for n in range(4)], 2)
    ).findings[0]
    assert (ragged.code, '"ids"' in ragged.message) == ("batch-ragged", True)
    assert "batch-transposed" in codes(model, None, DataLoader([{"input_ids": [1, 2, 3]}] * 4, 2))
    assert "workers-repeat" in codes(model, None, DataLoader(Unsharded(), 2, num_workers=2))
    assert "workers-same-random" in codes(
        model, None, DataLoader(dataset := Augmenting(), 2, shuffle=True, num_workers=2)
    )
    assert dataset[0] == Augmenting()[0]
    assert "epochs-repeat" in codes(model, None, DataLoader(dataset, 2, sampler=DistributedSampler(dataset, 2, 0)))
    once = iter([{"x": torch.ones(1)}])
    sennit.checkup(model, None, once)
    assert len(list(once)) == 1
