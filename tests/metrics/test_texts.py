import random

import pytest
import sacrebleu

from sennit import EvaluationRow
from sennit.metrics.base import Measurement
from sennit.metrics.texts import Anls, Bleu4, Cider, ExactMatch, RougeL
from sennit.metrics.words import words
from tests.helpers import refused


def rows_of(*pairs):
    return [EvaluationRow(prediction=answer, target=references) for answer, *references in pairs]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Mr. Owl can't, and Jenny\u2019s dog cannot!", "mr. owl ca n't and jenny 's dog can not"),
        ('A "well-lit" clock at 8:25... costs $3.50', "a well-lit clock at 8:25 costs $ 3.50"),
        ("The boys' o'clock skating/skiing", "the boys o'clock skating/skiing"),
        ("两只猫\uff0cOK。", "两 只 猫 ok"),
        ("हिंदी में किताब।", "हिंदी में किताब"),
        ("Cafe\u0301 first. Last", "café first last"),
    ],
)
def test_words(text, expected):
    assert words(text) == expected.split()


def test_exact_match_forgives_only_case_spacing_and_a_full_stop():
    rows = rows_of((" Two  Cats. ", "dog", "two cats"), ("35", "3.5"), ("1", "-1"), ("", "no"))
    assert ExactMatch().compute(rows) == 0.25


def test_anls_takes_the_nearest_reference_and_nothing_from_half():
    rows = rows_of(("Cocacola", "pepsi", "coca cola"), ("ab", "ax"), ("", "x"))
    assert Anls().compute(rows) == pytest.approx(8 / 9 / 3)


def test_bleu_equals_sacrebleu():
    rng = random.Random(0)
    texts = [[" ".join(rng.choices("abc", k=rng.randint(least, 12))) for least in (0, 6, 6)] for _ in range(60)]
    answers, *references = zip(*texts, strict=True)
    expected = sacrebleu.corpus_bleu(answers, references, tokenize="none", smooth_method="none")
    assert expected.bp < 1
    assert Bleu4().compute(rows_of(*texts)) == pytest.approx(expected.score / 100)


def test_rouge_takes_precision_and_recall_from_different_references():
    precision, recall = 3 / 4, 1
    expected = 2.44 * precision * recall / (recall + 1.44 * precision)
    assert RougeL().compute(rows_of(("a b c d", "a x b x c x", "d", ""))) == pytest.approx(expected)


def test_cider_is_10_for_the_only_reference_and_needs_two_rows():
    texts = ("a red bus turns left", "two cats sleep all day")
    assert Cider().compute(rows_of(*zip(texts, texts, strict=True))) == pytest.approx(10)
    assert Cider().compute(rows_of(texts, texts[::-1])) == 0
    assert Cider().compute(rows_of(texts)) is None


@pytest.mark.parametrize("metric", [ExactMatch, Anls, Bleu4, RougeL, Cider])
def test_empty_answers_score_0_and_an_interval_holds_the_value(metric):
    rng = random.Random(0)
    references = [" ".join(rng.choices("abcdefgh", k=8)) for _ in range(30)]
    assert metric().compute(rows_of(*(("", reference) for reference in references))) == 0
    measured = Measurement.of("m", metric(), rows_of(*((text[n % 3 * 4 :], text) for n, text in enumerate(references))))
    low, high = measured.interval()
    assert low < measured.value < high
    refused("metric-unfit", Measurement.of, "m", metric(), [EvaluationRow(prediction=1, target=1)])
