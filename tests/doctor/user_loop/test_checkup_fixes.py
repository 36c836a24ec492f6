"""Each fault is named, and what its fix says to do, done as it is worded, leaves a quiet report."""

import random
from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest
import torch
import transformers as hf
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler, TensorDataset

import sennit
from sennit.data import Loader, SentencePairsField
from tests import tiny
from tests.doctor.user_loop.test_checkup import TEXTS, Augmenting, Unsharded, codes, loader
from tests.helpers import write_documents

PLAIN = torch.nn.Linear(1, 1)


def fix_of(code, *arguments):
    report = sennit.checkup(*arguments)
    found = [finding for finding in report.findings if finding.code == code and finding.severity != "info"]
    assert found, str(report)
    return found[0].fix


@pytest.fixture
def decoder(models):
    model, tokenizer = (
        hf.AutoModelForCausalLM.from_pretrained(models.gpt2),
        tiny.byte_tokenizer(bos_token="<|im_start|>"),
    )
    sennit.align_padding(model, tokenizer)
    return model, tokenizer


def masked_by_position(batch):
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def renamed(old, new):
    return lambda batch: {new if key == old else key: value for key, value in batch.items()}


def without(name):
    return lambda batch: {key: value for key, value in batch.items() if key != name}


BATCH_FAULTS = [
    ("padding-trained", lambda b: b | {"labels": b["input_ids"]}, "attention_mask == 0", masked_by_position),
    ("labels-shifted", lambda b: b | {"labels": b["labels"].roll(-1, 1)}, "copy of input_ids", masked_by_position),
    (
        "stop-untrained",
        lambda b: b | {"labels": b["input_ids"].masked_fill(b["input_ids"] == b["input_ids"].max(), -100)},
        "by attention_mask",
        masked_by_position,
    ),
    ("loss-missing", renamed("labels", "targets"), 'the key "labels"', renamed("targets", "labels")),
    ("loss-missing", without("labels"), 'add the targets, with the key "labels"', masked_by_position),
    (
        "batch-extra-dimension",
        lambda b: {key: value[:, None] for key, value in b.items()},
        "take [0]",
        lambda b: {key: torch.stack([row[0] for row in value]) for key, value in b.items()},
    ),
]


@pytest.mark.parametrize(("code", "fault", "words", "mend"), BATCH_FAULTS)
def test_fixes_of_a_batch(decoder, code, fault, words, mend):
    model, tokenizer = decoder
    assert words in fix_of(code, model, tokenizer, loader(tokenizer, fault))
    assert codes(model, tokenizer, loader(tokenizer, lambda batch: mend(fault(batch)))) == set()


def test_fixes_of_tokenising_and_of_the_model(decoder):
    model, tokenizer = decoder
    assert "append the end token" in fix_of("stop-untrained", model, tokenizer, loader(tokenizer, end=""))
    assert '"right"' in fix_of("batch-dependent", model, tokenizer, loader(tokenizer, side="left"))
    foreign = loader(tokenizer, lambda batch: batch | {"input_ids": batch["input_ids"] + 1000})
    assert "the model's own tokenizer" in fix_of("ids-beyond-table", model, tokenizer, foreign)
    assert "model.float()" in fix_of("weights-half", model.bfloat16(), tokenizer)
    assert "unfreeze" in fix_of("no-gradient", model.float().requires_grad_(False), tokenizer, loader(tokenizer))
    model.requires_grad_(True).spare = torch.nn.Linear(1, 1)
    assert "freeze them" in fix_of("no-gradient", model, tokenizer, loader(tokenizer))
    model.spare.requires_grad_(False)
    tokenizer.add_tokens([f"<{number}>" for number in range(4)])
    assert "align_padding" in fix_of("ids-beyond-table", model, tokenizer, loader(tokenizer, start="<3>"))
    sennit.align_padding(model, tokenizer)
    with torch.no_grad():
        assert codes(model, tokenizer, loader(tokenizer, start="<3>", end="<|im_end|>", side="right")) == set()


def test_fixes_of_pictures_and_their_texts(models):
    model, tokenizer = hf.AutoModel.from_pretrained(models.siglip), tiny.word_tokenizer()
    pixels = torch.rand(4, 3, 32, 32) * 255

    def batches(pixels, **padding):
        return [{"input_ids": tokenizer(TEXTS[:4], return_tensors="pt", **padding).input_ids, "pixel_values": pixels}]

    fix = fix_of("padding-length", model, None, batches(pixels / 255, padding=True))
    assert 'padding="max_length", max_length=16, truncation=True' in fix
    fixed = {"padding": "max_length", "max_length": 16, "truncation": True}
    assert "divide by 255" in fix_of("pixels-scale", model, None, batches(pixels, **fixed))
    assert codes(model, None, batches((pixels / 255 - 0.5) / 0.5, **fixed)) == set()


def test_fixes_of_a_model_that_gets_no_loss(models):
    tokenizer = tiny.word_tokenizer()
    texts, targets = dict(tokenizer(TEXTS[:4], padding=True, return_tensors="pt")), torch.tensor([0, 1, 1, 0])
    labelled = [texts | {"labels": targets}]
    body, classifier = (kind.from_pretrained(models.bert) for kind in (hf.AutoModel, hf.BertForSequenceClassification))
    assert "AutoModelForSequenceClassification" in fix_of("loss-missing", body, tokenizer, labelled)
    assert "make a tensor" in fix_of("model-failed", classifier, tokenizer, [texts | {"labels": targets.tolist()}])
    assert "tokenizer's" in fix_of("mask-missing", classifier, tokenizer, [without("attention_mask")(labelled[0])])
    assert codes(classifier, tokenizer, labelled) == codes(body, tokenizer, [texts]) == set()
    reader = hf.BertForQuestionAnswering.from_pretrained(models.bert)
    assert '"start_positions", "end_positions"' in fix_of("loss-missing", reader, tokenizer, labelled)
    assert codes(reader, tokenizer, [texts | {"start_positions": targets, "end_positions": targets}]) == set()


def test_an_encoder_with_a_decoder_is_quiet():
    tokenizer = tiny.word_tokenizer()
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    model = hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=len(tokenizer), **sizes))
    texts = tokenizer(TEXTS[:4], padding=True, return_tensors="pt", return_token_type_ids=False)
    for length in (3, texts["input_ids"].shape[1]):
        assert codes(model, tokenizer, [{**texts, "labels": torch.full((4, length), 7)}]) == set()


class Shuffled:
    """A sampler that yields `make` of each index, or lists of them."""

    def __init__(self, make=int, size=None):
        self.make, self.size = make, size

    def __iter__(self):
        keys = list(map(self.make, random.sample(range(32), 32)))
        return iter([keys[at : at + self.size] for at in range(0, 32, self.size)] if self.size else keys)


@pytest.mark.parametrize(
    "rows", [[(f"a {n}", n) for n in range(32)], [{"input": torch.tensor([n / 1])} for n in range(32)]]
)
def test_fixes_of_a_sampler(rows):
    def fix(code, **options):
        return fix_of(code, PLAIN, None, DataLoader(rows, **options))

    assert "lists of indices" in fix("sampler-yields-samples", batch_sampler=Shuffled(rows.__getitem__, 8))
    assert "yield indices" in fix("sampler-yields-samples", sampler=Shuffled(rows.__getitem__), batch_size=8)
    assert "yield indices" in fix("sampler-yields-samples", batch_sampler=BatchSampler(rows, 8, False))
    assert "as sampler=" in fix("sampler-misplaced", batch_sampler=Shuffled())
    assert "as batch_sampler=" in fix("sampler-misplaced", sampler=Shuffled(size=8))
    assert "own data set" in fix("sampler-misplaced", sampler=Shuffled(lambda index: index + 32))
    assert codes(PLAIN, None, DataLoader(rows, batch_sampler=Shuffled(size=8))) == set()
    assert codes(PLAIN, None, DataLoader(rows, sampler=Shuffled(), batch_size=8)) == set()


def test_a_data_set_that_takes_lists_is_batched_once():
    rows = TensorDataset(torch.arange(32.0))
    assert codes(PLAIN, None, DataLoader(rows, sampler=Shuffled(size=8))) == {"sampler-misplaced"}
    assert codes(PLAIN, None, DataLoader(rows, sampler=Shuffled(size=8), batch_size=None)) == set()


class Sharded(Unsharded):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        rows = list(super().__iter__())[worker.id :: worker.num_workers]
        return iter(random.sample(rows, len(rows)))


def reseed(_):
    worker = torch.utils.data.get_worker_info()
    worker.dataset.rng = np.random.default_rng(worker.seed)


def test_fixes_of_workers_and_epochs():
    assert "get_worker_info" in fix_of("workers-repeat", PLAIN, None, DataLoader(Unsharded(), 2, num_workers=2))
    assert codes(PLAIN, None, DataLoader(Sharded(), 2, num_workers=2)) == set()
    options = {"batch_size": 2, "shuffle": True, "num_workers": 1}
    assert "worker_init_fn" in fix_of("workers-same-random", PLAIN, None, DataLoader(Augmenting(), **options))
    assert codes(PLAIN, None, DataLoader(Augmenting(), worker_init_fn=reseed, **options)) == set()
    rows = torch.arange(32.0)
    shared = DataLoader(rows, 2, sampler=DistributedSampler(rows, 2, 0))
    assert "set_epoch" in fix_of("epochs-repeat", PLAIN, None, shared)
    shared.sampler.set_epoch(1)
    assert sennit.checkup(PLAIN, None, shared).findings == []
    assert "drop_last=False" in fix_of("source-empty", PLAIN, None, DataLoader(rows, 64, drop_last=True))
    assert codes(PLAIN, None, DataLoader(rows, 64, drop_last=False)) == set()


def test_a_loaders_error_has_its_place():
    def collate(rows):
        return rows["text"]

    [finding] = sennit.checkup(PLAIN, None, DataLoader(TEXTS, 2, collate_fn=collate)).findings
    assert (finding.file, finding.line) == (__file__, collate.__code__.co_firstlineno + 1)
    assert "num_workers" not in finding.fix


@dataclass
class Held:
    values: torch.Tensor


class Endless(IterableDataset):
    def __init__(self):
        self.rng = random.SystemRandom()

    def __iter__(self):
        return (self.rng.random() for _ in count())


def test_odd_loaders_are_read():
    def collated(collate):
        return DataLoader(range(64), 4, shuffle=True, collate_fn=collate)

    quiet = [
        collated(lambda rows: list(map(str, rows))),
        collated(lambda rows: (torch.tensor(rows), [["a", "b"]] * 4)),
        collated(lambda rows: Held(torch.tensor(rows))),
        collated(lambda rows: torch.sparse_coo_tensor([rows], [1.0] * 4, (64,), check_invariants=True)),
        collated(np.array),
        collated(sum),
        DataLoader(Endless(), 2),
        DataLoader(range(64), batch_sampler=BatchSampler(RandomSampler(range(64)), 4, False)),
        [torch.tensor(1.0)],
    ]
    assert [codes(PLAIN, None, odd) for odd in quiet] == [set()] * len(quiet)
    wrong = {
        "batch-empty": [collated(lambda rows: None)],
        "load-failed": [7, TensorDataset(torch.ones(4)), {"input_ids": torch.ones(1, 1)}],
        "batch-ragged": [DataLoader([torch.ones(n + 1) for n in range(4)], 2), [{"x": [torch.ones(1), [1, 2]]}]],
        "model-failed": [[{0: torch.ones(0, 3, 0, 0)}], [{}], [{"input_ids": torch.ones(0, 0)}]],
        "source-empty": [[]],
    }
    for code, loaders in wrong.items():
        assert [codes(PLAIN, None, odd) for odd in loaders] == [{code}] * len(loaders)
    indices = ([n] for n in range(4))
    sennit.checkup(PLAIN, None, DataLoader(TEXTS, batch_sampler=indices))
    assert len(list(indices)) == 4


def stories(number, topics):
    """Documents of four different sentences. With `topics`, each document has a name of its own in all of them."""
    rng, letters = random.Random(0), "bcdfghjklmnpqrstvwxz"
    names = [f"{a}{b}" for a in letters for b in letters][:number]
    return [[" ".join([*rng.choices(tiny.WORDS, k=6), name * topics]) for _ in range(4)] for name in names], names


def pair_loader(tokenizer, documents, true=0, within=False, key="labels", masks=False, both=False):
    rng, pairs = random.Random(0), []
    for document in documents:
        for at in range(3) if both else [0]:
            others = [other for other in documents if other is not document]
            false = rng.choice([s for s in document if s != document[at + 1]] if within else rng.choice(others))
            kinds = [(document[at], document[at + 1], true), (document[at], false, 1 - true)]
            pairs += kinds if both else [rng.choice(kinds)]
    masking = hf.DataCollatorForLanguageModeling(tokenizer) if masks else hf.DataCollatorWithPadding(tokenizer)
    rows = [{**tokenizer(first, second), key: label} for first, second, label in pairs]
    return DataLoader(rows, 32, shuffle=True, collate_fn=masking, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("evidence", ["itself", "several partners", "rare words"])
def test_fixes_of_sentence_pairs(evidence):
    documents, names = stories(*{"itself": (20, 0), "several partners": (30, 0), "rare words": (120, 1)}[evidence])
    tokenizer = tiny.word_tokenizer()
    tokenizer.add_tokens(names * (evidence == "rare words"))
    config = hf.BertConfig(vocab_size=len(tokenizer), **tiny.SMALL | {"num_hidden_layers": 1})
    model, both = hf.BertForNextSentencePrediction(config), evidence != "rare words"
    report = sennit.checkup(model, tokenizer, pair_loader(tokenizer, documents, 1, evidence == "itself", both=both))
    found = {finding.code: finding for finding in report.findings}
    assert evidence in found["next-sentence-inverted"].message
    assert "true successors 0" in found["next-sentence-inverted"].fix
    assert ("pair-repeats-sentence" in found) == (evidence == "itself")
    assert codes(model, tokenizer, pair_loader(tokenizer, documents, 0, both=both)) == set()


def test_pretraining_needs_both_of_its_targets(models):
    model, tokenizer = hf.BertForPreTraining.from_pretrained(models.bert), tiny.word_tokenizer()
    documents, key = stories(24, 0)[0], "next_sentence_label"
    for wrong in ({"key": "labels"}, {"key": key}, {"key": "is_next", "masks": True}):
        fix = fix_of("loss-missing", model, tokenizer, pair_loader(tokenizer, documents, **wrong))
        assert key in fix
        assert "DataCollatorForLanguageModeling" in fix
    assert codes(model, tokenizer, pair_loader(tokenizer, documents, key=key, masks=True)) == set()
    repeated = pair_loader(tokenizer, documents, within=True, key=key, masks=True, both=True)
    assert codes(model, tokenizer, repeated) == {"pair-repeats-sentence"}
    one_kind = [
        batch | {key: 0 * batch[key]} for batch in pair_loader(tokenizer, stories(40, 0)[0], 0, False, key, True)
    ]
    assert codes(model, tokenizer, one_kind) == {"next-sentence-constant"}


def test_sennits_own_pairs_are_quiet_and_stay_in_their_epoch(models):
    model, tokenizer = hf.BertForPreTraining.from_pretrained(models.bert), tiny.word_tokenizer()
    ours = Loader(write_documents("d.jsonl", 30), {"text": SentencePairsField(tokenizer=tokenizer)}, 16, shuffle=True)
    stock = DataLoader(**ours.for_dataloader())
    assert codes(model, tokenizer, ours) == codes(model, tokenizer, stock) == set()
    assert (ours.epoch, stock.batch_sampler.epoch) == (0, 0)
