from pathlib import Path

import pytest

import sennit
from sennit.doctor.learning import learning_findings
from tests.helpers import read_rows, write_rows
from tests.tasks.text_runs import evaluated, text_config

FIRST, SECOND = [1, -1], [-1, 1]


def told(config, logits):
    return list(learning_findings(*evaluated(config, logits), "val"))


def codes(config, logits):
    return [found.code for found in told(config, logits)]


@pytest.mark.parametrize("target", ["label", "answers"])
def test_one_class_the_majority_and_a_good_model(target):
    config = text_config(["a"] * 6 + ["b"] * 2, target)
    (constant,) = told(config, [SECOND] * 8)
    assert constant.code == "predicts-one-class"
    assert 'says "b" for all 8 val rows' in constant.message
    assert '0.250, and always saying "a" scores 0.750' in constant.message
    assert codes(config, [FIRST] * 5 + [SECOND, SECOND, FIRST]) == ["no-better-than-majority"]
    assert codes(config, [FIRST] * 7 + [SECOND]) == []


def test_the_majority_of_vqa_counts_every_vote():
    config = text_config([["a"] * 6 + ["c"] * 4, ["b"] * 6 + ["c"] * 4, ["a"] * 10, ["c"] * 10], "answers")
    (found,) = told(config, [[1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 1]])
    assert 'is 0.750, and always saying "c" scores 0.750' in found.message


def test_multi_label():
    config = text_config([["a", "b"], ["a", "b"], ["c", "d"], ["c", "e"]])
    assert "says no label" in told(config, [[-1] * 5] * 4)[0].message
    assert codes(config, [[-1, -1, 1, -1, -1]] * 2 + [[1, -1, -1, -1, -1]] * 2) == ["no-better-than-majority"]
    no_row_wholly_right = [[1, 1, -1, -1, 1]] * 2 + [[-1, -1, 1, 1, 1]] * 2
    assert codes(config, no_row_wholly_right) == []


def test_the_head_that_learned_nothing_is_named():
    config = text_config(["a", "b"] * 2, data__fields__size={"type": "label", "prefix": "size_"})
    write_rows("t.jsonl", [row | {"size": n // 2} for n, row in enumerate(read_rows("t.jsonl"))])
    (found,) = told(config, [FIRST + FIRST, SECOND + FIRST] * 2)
    assert '"size"' in found.message


def test_a_threshold_is_offered_to_a_model_that_ranks_well_and_not_held_against_it():
    labels, logits = ["a"] * 6 + ["b"] * 2, [[3, 0]] * 3 + [[1, 0]] * 3
    assert "task.threshold" in told(text_config(labels), logits + [[0.5, 0]] * 2)[0].fix
    assert codes(text_config(labels, task={"type": "classify", "threshold": 0.2}), logits + [SECOND] * 2) == []


def test_a_split_of_one_class_proves_nothing():
    config = text_config(["a", "b"], data__val=write_rows("v.jsonl", [{"text": "x", "label": "a"}] * 2))
    assert codes(config, [FIRST] * 2) == []


def test_the_end_of_a_run_says_so(caplog):
    config = text_config(["a", "a", "a", "b"] * 4, trainer__steps=20, trainer__eval_every=20)
    assert sennit.train(config, "output=good").summary["findings"] == []
    write_rows("t.jsonl", [row | {"text": "the same"} for row in read_rows("t.jsonl")])
    assert [found["code"] for found in sennit.train(config).summary["findings"]] == ["predicts-one-class"]
    assert "predicts-one-class" in caplog.text
    assert "predicts-one-class" in Path("run/report.html").read_text(encoding="utf-8")
