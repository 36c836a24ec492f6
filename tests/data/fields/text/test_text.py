from collections import Counter

import pytest
import torch
import transformers

from sennit.data import AnswersField, ChatField, LabelField, Loader, SentencePairsField, TextField, read
from sennit.data.fields.targets import vqa_scoring
from sennit.data.fields.text import sentences
from tests import tiny
from tests.helpers import picture, refused, write_documents


def first(rows, **fields):
    return next(iter(Loader(rows, fields, 64, max_bad_rows=0, workers=0)))


def test_text_matches_the_library(models):
    rows = [{"a": "the cat sat on the mat", "b": "very good"}, {"a": "None", "b": 12}]
    own = transformers.AutoTokenizer.from_pretrained(models.bert)
    expected = own(
        [row["a"] for row in rows],
        [str(row["b"]) for row in rows],
        truncation=True,
        max_length=9,
        padding=True,
        return_tensors="pt",
    )
    for tokenizer in (models.bert, own):
        torch.testing.assert_close(
            dict(first(rows, text=TextField(["a", "b"], tokenizer=tokenizer, max_length=9))), dict(expected)
        )


@pytest.mark.parametrize("empty", ["", " ", None, float("nan")])
def test_an_empty_cell_is_reported_and_never_becomes_nan(models, empty):
    rows = [{"text": "a"}, {"text": empty}]
    assert refused("cell-empty", first, rows, text=TextField(tokenizer=models.bert)).line == 2
    assert first(rows, text=TextField(tokenizer=models.bert, allow_empty=True))["attention_mask"][1].sum() == 2


def test_labels():
    train = Loader([{"label": each} for each in "bab"], {"label": LabelField()}, 3)
    assert next(iter(train.like([{"label": each} for each in "bca"])))["labels"].tolist() == [1, -100, 0]
    finding = refused(
        "label-unknown",
        first,
        [{"label": each} for each in ("no", "maybe", "maybe")],
        label=LabelField(names=["no", "yes"]),
    )
    assert (finding.line, finding.count) == (2, 2)
    assert first([{"label": 1}, {"label": "NO"}], label=LabelField(names=["no", "yes"]))["labels"].tolist() == [1, 0]
    for rows, field in (
        ([{"label": ["a", "b"]}, {"label": []}], LabelField()),
        ([{"label": "a| b"}, {"label": ""}], LabelField(separator="|")),
        ([{"a": "1", "b": True}, {"a": 0, "b": "no"}], LabelField(["a", "b"])),
    ):
        assert first(rows, label=field)["labels"].tolist() == [[1, 1], [0, 0]]


def test_vqa_accuracy_is_the_official_one():
    scores = [vqa_scoring.accuracy("two", ["2"] * n + ["three"] * (10 - n)) for n in range(6)]
    assert scores == pytest.approx([0, 0.3, 0.6, 0.9, 1, 1])
    assert vqa_scoring.accuracy("two", ["2"] * 10) == 0
    assert vqa_scoring.accuracy(" YES", ["Yes"]) == 1
    assert vqa_scoring.normalised("The dog's t-shirt, isnt 1.5m.") == "dog's t shirt isn't 1.5m"
    field = AnswersField()
    assert first([{"answers": ["A cat"] * 8 + ["dog"] * 2}, {"answers": 2}], answers=field)["labels"].tolist() == [
        pytest.approx([0, 1, 0.6]),
        [1, 0, 0],
    ]
    assert field.names == ["2", "cat", "dog"]


def test_sentences():
    text = (
        'Mr. Smith gave it 7.5 stars.<br /><br />"Why?" he asked. J. K. Rowling, e.g. Potter... No!很好。真的吗？是的'
    )
    assert sentences.split(text) == (
        "Mr. Smith gave it 7.5 stars.",
        '"Why?" he asked.',
        "J. K. Rowling, e.g. Potter...",
        "No!",
        "很好。",
        "真的吗？",
        "是的",
    )
    assert sentences.split("1. The plot. 2. I give it 3. Sad.") == ("1. The plot.", "2. I give it 3.", "Sad.")


def pairs(models, data, **options):
    field = SentencePairsField(tokenizer=models.bert, **options)
    return field, Loader(data, {"text": field}, 16, shuffle=True)


@pytest.mark.parametrize("stream", [False, True])
def test_pairs_are_half_successors_and_half_from_other_documents(models, stream):
    field, loader = pairs(models, read(write_documents("d.jsonl", 300), stream=stream))
    batches, kinds = list(loader), Counter()
    assert {len(batch.ids) for batch in batches[:-1]} == {16}
    assert len({sample.place for sample in batches[0].samples}) > 12
    for batch in batches:
        for sample, label in zip(batch.samples, batch["next_sentence_label"].tolist(), strict=True):
            a, b = (list(map(int, side.split()[1:3])) for side in field.pair(sample)[:2])
            assert b == [a[0], a[1] + 1] if label == 0 else b[0] != a[0]
            kinds[label] += 1
    assert kinds.total() == sum(row["text"].count(".") - 1 for row in read("d.jsonl"))
    assert abs(kinds[0] / kinds.total() - 0.5) < 0.05


@pytest.mark.parametrize("mask", ["token", "word"])
def test_masks_are_80_10_10(models, mask):
    field, loader = pairs(models, write_documents("d.jsonl", 400), mask=mask)
    ids, labels, real = (
        torch.cat([batch[key].flatten() for batch in batches])
        for batches in [list(loader)]
        for key in ("input_ids", "labels", "attention_mask")
    )
    chosen = labels != -100
    assert labels[chosen].min() > 4
    assert chosen.sum() / (real.sum() - 3 * (ids == 2).sum()) == pytest.approx(0.15, abs=0.015)
    assert [(ids[chosen] == 4).float().mean(), (ids == labels)[chosen].float().mean()] == pytest.approx(
        [0.8, 0.11], abs=0.03
    )
    continues = torch.tensor(
        [field.tokenizer.whole.id_to_token(n).startswith("##") for n in torch.where(chosen, labels, ids).tolist()]
    )
    assert (chosen[1:] == chosen[:-1])[continues[1:]].all() == (mask == "word")


def test_fixed_pairs_and_plain_pieces(models):
    def epoch(loader):
        return {
            at: row[mask.bool()].tolist()
            for batch in loader
            for at, row, mask in zip(batch.ids, batch["input_ids"], batch["attention_mask"], strict=True)
        }

    fixed, fresh = (pairs(models, write_documents("d.jsonl"), resample=resample)[1] for resample in (False, True))
    assert epoch(fixed) == epoch(fixed)
    assert epoch(fresh) != epoch(fresh)
    field, pieces = pairs(models, [{"text": " ".join(tiny.WORDS)}], next_sentence=False, mask="none", max_length=8)
    assert (
        field.tokenizer.whole.decode([n for _, ids in sorted(epoch(pieces).items()) for n in ids]).split() == tiny.WORDS
    )
    refused("documents-too-few", list, pairs(models, [{"text": "A cat. A dog. " * 9}])[1])


TALK = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["what", "good cat", "why", "no"], strict=True)
]
TEMPLATES = {
    "chatml": tiny.CHATML,
    "none": None,
    "no markers and no end token": "{% for m in messages %}{{ m.content }}\n{% endfor %}",
    "a space before the answer": "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}<|im_end|>{% endfor %}",
    "tokens merge across the prompt's end": "{% for m in messages %}{{ m.content }}"
    "{{ ' ' if m.role == 'assistant' else 'g' }}{% endfor %}",
    "the last turn is written otherwise": "{% for m in messages %}{{ '<|im_start|>' if loop.last }}"
    "{{ m.content }}<|im_end|>{% endfor %}",
}


def trained(field, batch, row=0):
    labels = batch["labels"][row]
    assert torch.equal(labels[labels >= 0], batch["input_ids"][row][labels >= 0])
    return field.tokenizer.whole.decode(labels[labels >= 0].tolist(), False)


@pytest.mark.parametrize("template", TEMPLATES)
def test_only_answers_and_one_stop_token_each_are_trained(template):
    field = ChatField(tokenizer=tiny.byte_tokenizer(TEMPLATES[template]))
    batch = first([{"messages": TALK[2:]}, {"messages": TALK}], chat=field)
    assert field.tokenizer.pad_id == field.tokenizer.ids["eos"]
    assert [part.strip() for part in trained(field, batch, 1).split("<|im_end|>")] == ["good cat", "no", ""]
    assert trained(field, batch).strip() == "no<|im_end|>"


def test_the_layouts_of_chat_rows_agree(models):
    rows = [
        {"messages": TALK},
        {"conversations": [{"from": {"user": "human"}.get(m["role"], "gpt"), "value": m["content"]} for m in TALK]},
        {"instruction": "why", "input": "", "output": "no", "history": [["what", "good cat"]]},
    ]
    ids = first(rows, chat=ChatField(tokenizer=models.llama))["input_ids"].tolist()
    assert ids == [transformers.AutoTokenizer.from_pretrained(models.llama).apply_chat_template(TALK)["input_ids"]] * 3
    field = ChatField(tokenizer=models.llama, prompt="q", response="a")
    assert trained(field, first([{"q": "why", "a": "no"}], chat=field)) == "no<|im_end|>"
    field = ChatField(tokenizer=models.llama)
    assert trained(field, first([{"text": "a red cat"}], chat=field)) == " red cat<|im_end|>"


def test_the_template_alone_adds_a_start_token():
    tokenizer = tiny.byte_tokenizer("{{ bos_token }}" + tiny.CHATML, bos_token="<s>", add_bos_token=True)
    assert tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    assert (
        first([{"messages": TALK}], chat=ChatField(tokenizer=tokenizer))["input_ids"][0]
        .tolist()
        .count(tokenizer.bos_token_id)
        == 1
    )


def test_bad_conversations_are_reported(models):
    def bad(code, row, **options):
        return refused(code, first, [row], chat=ChatField(tokenizer=models.llama, **options))

    bad("chat-role", {"messages": [{"role": "narrator", "content": "a"}]})
    bad("chat-no-answer", {"messages": TALK[:1]})
    bad("chat-truncated", {"messages": TALK}, max_length=6)
    bad("chat-template", {"messages": TALK}, template="{{ messages[-1].content }}")
    bad("chat-images", {"messages": TALK, "image": "a.jpg"})
    field = ChatField(tokenizer=models.llama, max_length=24)
    assert "<|im_end|>" not in trained(field, first([{"instruction": "a", "output": "cat " * 50}], chat=field))


def test_images_in_conversations(models):
    def field(**options):
        return ChatField(tokenizer=models.llava, processor=models.llava, **options)

    asked = [{"role": "user", "content": "<image>\nwhat <image>"}, *TALK[1:]]
    rows = [
        {"messages": asked, "images": [picture("a.jpg")] * 2},
        {"messages": TALK},
        {"messages": TALK, "image": "a.jpg"},
    ]
    batch = first(rows, chat=(own := field()))
    assert (batch["input_ids"] == own.tokenizer.whole.token_to_id("<image>")).sum(1).tolist() == [32, 0, 16]
    assert len(batch["pixel_values"]) == 3
    assert {trained(own, batch, row) for row in range(3)} == {"good cat<|im_end|>no<|im_end|>"}
    refused("chat-images", first, [{"messages": asked, "image": "a.jpg"}], chat=field())
    assert "image" in refused("chat-truncated", first, rows[:1], chat=field(max_length=20)).message
