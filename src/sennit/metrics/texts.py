"""Metrics of a generated text, a row's `prediction`, against the references in its `target`.

BLEU, ROUGE-L and CIDEr are those of the COCO caption benchmark, and lie on its scale: 0.3, and not 30.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np
from rapidfuzz.distance import LCSseq, Levenshtein

from sennit.metrics import intervals
from sennit.metrics.base import IntervalKind, Metric, Rows
from sennit.metrics.rows import EvaluationRow
from sennit.metrics.words import words

Words = Sequence[str]
Ngrams = Counter[tuple[str, ...]]

_ORDERS = (1, 2, 3, 4)
_RECALL_WEIGHT = 1.2
_LENGTH_SPREAD = 6.0


class TextMetric(Metric):
    """Gives each row a few numbers, and combines them. A bootstrap then need not read the texts again."""

    bounds = (0, 1)
    interval: IntervalKind = "bootstrap"
    needs = ("prediction", "target")
    of_generated_text = True

    def statistics(self, rows: Rows) -> np.ndarray:
        """Returns [rows], or [rows, numbers] for a metric that replaces `combined`."""
        raise NotImplementedError

    def combined(self, statistics: np.ndarray) -> float:
        return float(statistics.mean())

    def misfit(self, row: EvaluationRow) -> str | None:
        is_text = isinstance(row.prediction, str) and isinstance(row.target, tuple | list) and len(row.target) > 0
        return None if is_text else "a text as `prediction`, and a list of texts as `target`"

    def compute(self, rows: Rows) -> float | None:
        return self.combined(self.statistics(rows))

    def interval_of(self, value: float, rows: Rows) -> intervals.Interval | None:
        if self.interval != "bootstrap":
            return super().interval_of(value, rows)
        statistics = self.statistics(rows)
        return intervals.bootstrap(lambda drawn: self.combined(statistics[list(drawn)]), range(len(rows)))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")


class ExactMatch(TextMetric):
    """Measures the share of answers that equal a reference, apart from case, spacing and a final full stop."""

    interval = "wilson"

    def statistics(self, rows: Rows) -> np.ndarray:
        return np.array([_plain(row.prediction) in map(_plain, row.target) for row in rows])


class Anls(TextMetric):
    """Measures DocVQA's average normalised Levenshtein similarity. An answer that is half wrong or more scores 0."""

    def statistics(self, rows: Rows) -> np.ndarray:
        best = []
        for row in rows:
            answer, *references = (" ".join(text.lower().split()) for text in (row.prediction, *row.target))
            best.append(max(Levenshtein.normalized_similarity(answer, reference) for reference in references))
        return np.where(np.array(best) > 0.5, best, 0)


class _WordMetric(TextMetric):
    class Settings(Metric.Settings):
        tokenize: Literal["coco", "spaces"] = "coco"
        """How texts become words: as in the COCO caption benchmark, or at spaces alone."""

    settings: Settings

    def split(self, rows: Rows) -> list[tuple[Words, list[Words]]]:
        """Returns each row's words, and those of its references."""
        split = words if self.settings.tokenize == "coco" else str.split
        return [(split(row.prediction), [split(reference) for reference in row.target]) for row in rows]


def _ngrams(text: Words, order: int) -> Ngrams:
    return Counter(tuple(text[start : start + order]) for start in range(len(text) - order + 1))


class Bleu4(_WordMetric):
    """Measures BLEU over the whole split, with the length of each row's closest reference."""

    def statistics(self, rows: Rows) -> np.ndarray:
        statistics = []
        for answer, references in self.split(rows):
            lengths = sorted(map(len, references))
            numbers = [len(answer), min(lengths, key=lambda length: abs(length - len(answer)))]
            for order in _ORDERS:
                allowed: Ngrams = Counter()
                for reference in references:
                    allowed |= _ngrams(reference, order)
                given = _ngrams(answer, order)
                numbers += [(given & allowed).total(), given.total()]
            statistics.append(numbers)
        return np.array(statistics)

    def combined(self, statistics: np.ndarray) -> float:
        sums = statistics.sum(0)
        (length, reference_length), matched, given = sums[:2], sums[2::2], sums[3::2]
        if not matched.any():
            return 0.0
        precisions = (matched + 1e-15) / (given + 1e-9)  # The benchmark's own guards against zero.
        return math.exp(np.log(precisions).mean() + min(0, 1 - reference_length / length))


class RougeL(_WordMetric):
    """Measures the F-score of the longest common subsequence, from the best precision and the best recall."""

    def statistics(self, rows: Rows) -> np.ndarray:
        scores = []
        for answer, references in self.split(rows):
            shared = [LCSseq.similarity(answer, reference) for reference in references]
            if not any(shared):
                scores.append(0.0)
                continue
            precision = max(shared) / len(answer)
            recall = max(count / len(reference) for count, reference in zip(shared, references, strict=True) if count)
            scores.append((1 + _RECALL_WEIGHT**2) * precision * recall / (recall + _RECALL_WEIGHT**2 * precision))
        return np.array(scores)


class Cider(_WordMetric):
    """Measures CIDEr-D. Words are weighted by how rare they are among these rows, so one row alone has no score."""

    bounds = (0, 10)

    def compute(self, rows: Rows) -> float | None:
        return super().compute(rows) if len(rows) > 1 else None

    def statistics(self, rows: Rows) -> np.ndarray:
        texts, scores = self.split(rows), np.zeros(len(rows))
        for order in _ORDERS:
            rows_with: Ngrams = Counter()
            for _, references in texts:
                rows_with.update({ngram for reference in references for ngram in _ngrams(reference, order)})
            for number, (answer, references) in enumerate(texts):
                given = _tf_idf(_ngrams(answer, order), rows_with, len(rows))
                for reference in references:
                    wanted = _tf_idf(_ngrams(reference, order), rows_with, len(rows))
                    penalty = math.exp(-((len(answer) - len(reference)) ** 2) / (2 * _LENGTH_SPREAD**2))
                    scores[number] += _clipped_cosine(given, wanted) * penalty / len(references)
        return scores * 10 / len(_ORDERS)


def _tf_idf(counts: Ngrams, rows_with: Ngrams, rows: int) -> dict[tuple[str, ...], float]:
    return {ngram: count * math.log(rows / max(1, rows_with[ngram])) for ngram, count in counts.items()}


def _clipped_cosine(given: dict[tuple[str, ...], float], wanted: dict[tuple[str, ...], float]) -> float:
    """Saying a word more often than the reference does earns nothing."""
    shared = sum(min(weight, wanted[ngram]) * wanted[ngram] for ngram, weight in given.items() if ngram in wanted)
    return shared and shared / (math.hypot(*given.values()) * math.hypot(*wanted.values()))
