"""The caption metrics against the scores of pycocoevalcap."""

import json

import pytest

from sennit import EvaluationRow
from sennit.metrics.texts import Bleu4, Cider, RougeL
from tests.helpers import read_rows

pytestmark = pytest.mark.data


@pytest.mark.parametrize("name", ["coco_model", "coco_human", "abstract", "clipscore_good", "clipscore_bad"])
@pytest.mark.parametrize(("key", "metric"), [("bleu_4", Bleu4), ("rouge_l", RougeL), ("cider", Cider)])
def test_it_equals_the_coco_benchmark(real, name, key, metric):
    expected = json.loads((real / "captions/scores.json").read_text())[name][key]
    captions = read_rows(real / f"captions/{name}.jsonl")
    tokenised = [EvaluationRow(prediction=row["candidate_ptb"], target=row["references_ptb"]) for row in captions]
    raw = [EvaluationRow(prediction=row["candidate"], target=row["references"]) for row in captions]
    assert metric(metric.Settings(tokenize="spaces")).compute(tokenised) == pytest.approx(expected, abs=1e-4)
    assert metric().compute(raw) == pytest.approx(expected, rel=0.01)
