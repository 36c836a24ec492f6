"""Long texts give the tokens of the whole, for work that does not grow with the square or with what is cut."""

import random
from itertools import islice

import numpy as np
import pytest
import tokenizers
import transformers

from sennit.data import ChatField, Loader, SentencePairsField, TextField
from sennit.data.fields.chat import chat_template
from sennit.data.fields.text import documents, excerpts, sentences
from sennit.data.fields.text.tokenizer import Tokenizer, count_words
from tests import tiny
from tests.helpers import picture, refused, write_rows

PROSE = " ".join(random.Random(0).choices([*tiny.WORDS, "1234567", "it's", "好", "\n\n", "far,"], k=3000))
TEXTS = {
    "prose": PROSE,
    "no spaces": "".join(PROSE.split()),
    "one word": "".join(filter(str.isalpha, PROSE)).replace("好", ""),
    "one syllable": "cat" * 3001,
    "blank stretches": f"a{' ' * 9000}{PROSE[:900]}{' ' * 9000}no",
    "unknown words": f"a {'ж' * 9000} {PROSE[:900]} {'ж' * 9000} no",
    "a space among control characters": f"a{chr(0) * 5000} {chr(0) * 5000}cat",
}


def unigram_tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.UnigramTrainer(special_tokens=["<unk>"], unk_token="<unk>", show_progress=False)
    backend.train_from_iterator([PROSE], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", pad_token="<unk>")


def rows_of(rows, field, **options):
    """Each sample's arrays, without padding."""
    found = []
    for batch in Loader(rows, {"text": field}, 8, max_bad_rows=0, workers=0, **options):
        for row, real in enumerate(batch["attention_mask"].bool()):
            found.append({key: (v[row][real] if v.ndim == 2 else v[row]).tolist() for key, v in batch.items()})
    return found


class Counting:
    """A real backend that notes how long the texts are that it is given."""

    def __init__(self, backend, lengths):
        self.backend, self.lengths = backend, lengths

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def encode(self, *texts, **options):
        self.lengths += map(len, texts)
        return self.backend.encode(*texts, **options)

    def encode_batch_fast(self, inputs, **options):
        self.lengths += [len("".join(texts)) for texts in inputs]
        return self.backend.encode_batch_fast(inputs, **options)


@pytest.fixture
def tokenised(monkeypatch):
    lengths, backend = [], Tokenizer.backend
    monkeypatch.setattr(Tokenizer, "backend", lambda *arguments: Counting(backend(*arguments), lengths))
    return lengths


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("make", [tiny.word_tokenizer, tiny.byte_tokenizer, unigram_tokenizer])
def test_the_kept_tokens_are_those_of_the_whole_text(make, side):
    tokenizer = make()
    tokenizer.truncation_side = side
    found = rows_of([{"text": text} for text in TEXTS.values()], TextField(tokenizer=tokenizer, max_length=33))
    expected = tokenizer(list(TEXTS.values()), truncation=True, max_length=33)
    assert [row["input_ids"] for row in found] == expected["input_ids"]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("max_length", [64, 65])
def test_the_kept_tokens_are_those_of_the_whole_pair(max_length, side):
    tokenizer = tiny.word_tokenizer()
    tokenizer.truncation_side = side
    texts = ["a cat", "a " * 70 + "a", "hello " * 305 + "a", "hello " * 306 + "a", "a," * 170, "the cat," * 228]
    pairs = [(first, second) for first in texts for second in texts]
    field = TextField(["a", "b"], tokenizer=tokenizer, max_length=max_length)
    found = rows_of([{"a": first, "b": second} for first, second in pairs], field)
    assert found == [dict(tokenizer(*pair, truncation=True, max_length=max_length)) for pair in pairs]


@pytest.mark.parametrize("text", ["very good ", "verygood", "好", " "])
def test_a_huge_cell_is_not_tokenised_whole(models, tokenised, text):
    huge = f"a {text * (2_000_000 // len(text))} a"
    for field in (
        TextField("text", tokenizer=models.bert),
        TextField(["text", "other"], tokenizer=models.bert),
        ChatField(tokenizer=models.llama, prompt="other", response="text", max_length=512),
        ChatField(tokenizer=models.llama, max_length=512),
    ):
        loader = Loader([{"text": huge, "other": "a cat"}], {"text": field}, batch_tokens=4096, workers=0)
        [sample] = next(iter(loader)).samples
        field.describe(sample, field.load(sample))
    assert sum(tokenised) < len(huge) / 4


def test_what_is_cut_is_counted_and_for_a_huge_text_estimated(models):
    field = TextField(tokenizer=models.bert, max_length=12)
    rows = [{"text": "good cat " * 100}, {"text": "good cat " * 100_000}]
    samples = next(iter(Loader(rows, {"text": field}, 2, workers=0))).samples
    cut = [field.tokens_cut(sample, field.load(sample)) for sample in samples]
    assert cut == [190, pytest.approx(200_000, rel=0.02)]


def test_tokens_and_words_are_counted_across_chunks(models):
    backend, text = Tokenizer.load(models.bert).whole, PROSE * 6
    assert sum(excerpts._chunk_counts(backend, text)) == len(backend.encode(text, add_special_tokens=False))
    assert count_words([" ".join([PROSE] * 6)]) == count_words([PROSE] * 6)


@pytest.mark.parametrize("template", [tiny.CHATML, "{% for m in messages %}{{ m.content }}{% endfor %}"])
def test_a_long_chat_begins_as_it_does_when_tokenised_whole(template):
    def turns(*texts):
        return {"messages": [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(texts)]}

    rows = [turns("why", PROSE), turns(*["what.", "good cat"] * 300), turns("a.", "no", PROSE + " g", "ood")]
    rows.append({"text": PROSE})
    tokenizer = tiny.byte_tokenizer(template)
    whole = rows_of(rows, ChatField(tokenizer=tokenizer, max_length=100_000))
    cut = rows_of(rows, ChatField(tokenizer=tokenizer, max_length=40))
    assert cut == [{key: values[:40] for key, values in row.items()} for row in whole]
    finding = refused("chat-truncated", rows_of, [turns(PROSE * 50, "no")], ChatField(tokenizer=tokenizer))
    assert "about" in finding.message


def test_a_long_chat_keeps_its_images_or_is_refused(models):
    def row(*texts):
        turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        return [{"messages": turns, "image": picture("a.jpg")}]

    def first(rows, max_length):
        field = ChatField(tokenizer=models.llava, processor=models.llava, max_length=max_length)
        return next(iter(Loader(rows, {"text": field}, max_bad_rows=0, workers=0)))

    whole, cut = (first(row("<image> what", PROSE), length) for length in (100_000, 60))
    for key in ("input_ids", "labels"):
        assert np.array_equal(cut[key], whole[key][:, :60])
    assert "image" in refused("chat-truncated", first, row("what", PROSE, "<image>", "no"), 60).message


def test_answers_are_found_between_known_parts():
    assert chat_template._between(["<", "|", "|", ">"], "<a||b|c>") == ["a", "", "b|c"]
    assert chat_template._between(["<", *"|" * 40, "!", ">"], f"<{'a|' * 200}>") is None
    assert chat_template._between(["ab", "bc"], "abc") is None


def books(count=3, length=200):
    rng = random.Random(0)
    return [[f"A {b} {s} {' '.join(rng.choices(tiny.WORDS, k=5))}." for s in range(length)] for b in range(count)]


@pytest.mark.parametrize("options", [{}, {"next_sentence": False, "max_length": 24, "mask": "word"}])
@pytest.mark.parametrize("form", ["file", "objects", "lists"])
def test_long_documents_are_split_once_and_give_the_same_samples(models, monkeypatch, tokenised, form, options):
    texts = books(length=150 + len(options))
    rows = [{"text": book if form == "lists" else " ".join([*book, form])} for book in texts]
    data = write_rows("books.jsonl", rows) if form == "file" else rows
    split, splits = sentences.split, []
    monkeypatch.setattr(sentences, "split", lambda text: splits.append(text) or split(text))
    monkeypatch.setattr(documents, "LONG", 1000)
    kept = rows_of(data, SentencePairsField(tokenizer=models.bert, **options), shuffle=True)
    assert len(splits) <= len(rows)
    assert sum(tokenised) < 2.5 * sum(len(" ".join(book)) for book in texts)
    monkeypatch.setattr(documents, "LONG", 10**9)
    assert kept == rows_of(data, SentencePairsField(tokenizer=models.bert, **options), shuffle=True)


def test_documents_outlast_a_full_database(models, monkeypatch):
    def some():
        field = SentencePairsField(tokenizer=models.bert)
        loader = Loader([{"text": " ".join(book)} for book in books(4)], {"text": field}, 4, shuffle=True, workers=2)
        return [batch["input_ids"].tolist() for batch in islice(loader, 3)]

    expected = some()
    monkeypatch.setattr(documents, "_MOST_BYTES", 1)
    monkeypatch.setattr(documents, "_databases", {})
    assert some() == expected


@pytest.mark.parametrize(
    "text",
    ["a" + "." * 300_000 + "a", "a" + "!" * 300_000, " " * 100_000 + "Mr. A " * 20_000],
    ids=["stops", "cries", "titles"],
)
def test_runs_of_marks_end_no_sentence(text):
    assert sentences.split(text) == (text.strip(),)
