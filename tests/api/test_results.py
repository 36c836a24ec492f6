"""What a prediction holds, the files that it goes to, and jobs that are stopped."""

import csv
import json
import random
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

import sennit
from sennit.api.results import write_results
from tests.helpers import classify_config, picture, read_rows, refused, words, write_rows

KINDS = ["=cat", "dog", "film"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, memes):
    """A model of three classes that reads `review` and `price`, and one of two that reads a meme."""
    folder, rng = tmp_path_factory.mktemp("results"), random.Random(0)
    rows = [{"review": words(rng), "price": n, "label": KINDS[n % 3]} for n in range(24)]
    fields = {"text": {"column": "review"}, "price": {"type": "number"}, "label": {}}
    data = {"train": write_rows(folder / "train.jsonl", rows), "fields": fields}
    changes = {"data": data, "model__encoders": {"text": {"width": 16, "layers": 1}}}
    for name, more in (("three", changes), ("two", {})):
        sennit.train(classify_config(memes, trainer__steps=1, output=str(folder / name), **more))
    return folder


@pytest.fixture
def predictor(runs):
    return sennit.load(runs / "three")


def reviews(count=22):
    rng = random.Random(1)
    rows = [{"id": f"{n:03}", "review": words(rng), "price": n, "label": "dog", "note": "@me"} for n in range(count)]
    rows[2]["review"] = ""
    return write_rows("reviews.jsonl", rows)


def table(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def test_each_row_of_a_list_gets_what_it_would_get_alone(predictor):
    good = {"review": "a good film", "price": 3}
    bad = [{"price": 3}, {"review": "a"}, good | {"review": {"a": 1}}, good | {"price": "much"}, good | {"price": [1]}]
    bad += [None, {}, *[{"other": 1}] * 20]
    rows = [*bad, good, {"text": "a bad cat", "price": None}, good]
    together = predictor.predict(rows)
    assert ["error" in result for result in together] == [True] * len(bad) + [False] * 3
    for number, (row, result) in enumerate(zip(rows, together, strict=True), 1):
        (alone,) = predictor.predict([row])
        assert result.get("error") == (alone["error"].replace("rows:1", f"rows:{number}") if "error" in alone else None)
        assert result.get("probabilities", {}) == pytest.approx(alone.get("probabilities", {}), abs=1e-6)
    refusal = refused("column-missing", predictor.predict, write_rows("rows.jsonl", [{"body": "a", "price": 1}]))
    assert "data.fields.text.column=" in refusal.fix


def test_one_row_of_a_list_does_not_decide_how_the_numbers_of_another_are_read(predictor):
    rows = [{"review": "a", "price": price} for price in ("1,234", "1,5")]
    together, alone = predictor.predict(rows)[0], predictor.predict(rows[:1])[0]
    assert together.get("error") == alone.get("error")
    assert together.get("confidence") == pytest.approx(alone.get("confidence"), abs=1e-6)


def test_a_row_that_a_field_or_the_model_chokes_on_fails_alone(models):
    long = sennit.load(models.gpt2).predict([{"text": "a"}, {"text": "why " * 400}, {"text": "b"}], max_new_tokens=1)
    assert ["model-failed" in result.get("error", "") for result in long] == [False, True, False]
    rows = [{"image": picture("a.png")}, {"image": torch.zeros(3, 8, 8, requires_grad=True)}, {"text": "a"}]
    assert ["error" in result for result in sennit.load(models.clip).predict(rows)] == [False, True, False]


def test_top_k_ranks_the_probabilities_and_confidence_is_that_of_the_label(predictor, runs, memes):
    whole, ranked = (predictor.predict(reviews(), top_k=top_k)[0] for top_k in (None, 2))
    best = sorted(whole["probabilities"].items(), key=lambda pair: -pair[1])[:2]
    assert ranked["top"] == [{"label": label, "probability": probability} for label, probability in best]
    assert (whole["label"], whole["confidence"]) == best[0]
    refused("config-value", predictor.predict, reviews(), top_k=0)
    eager = sennit.load(runs / "two", "task.threshold=0.001").predict(memes / "val.jsonl")
    shy = sennit.load(runs / "two", "task.threshold=0.999").predict(memes / "val.jsonl")
    assert [row["confidence"] for row in eager] == pytest.approx([1 - row["confidence"] for row in shy])


@pytest.mark.parametrize("stream", [False, True])
def test_kept_columns_never_hide_a_prediction(predictor, stream):
    source = {"path": reviews(), "stream": stream}
    results, plain = predictor.predict(source, keep=["label", "price"]), predictor.predict(source)
    assert results == [result | {"input_label": "dog", "price": n} for n, result in enumerate(plain)]
    assert "error" in results[2]
    assert list(predictor.predict(source, keep="*")[0])[:5] == ["id", "review", "price", "input_label", "note"]
    assert '"note"' in refused("column-missing", predictor.predict, source, keep="nots").fix


def test_tables_have_a_column_for_each_probability(runs, predictor, cli):
    expected = predictor.predict(reviews())
    for output in ("out.csv", "out.parquet"):
        assert cli("predict", runs / "three", "reviews.jsonl", "-o", output, "--keep", "note,price")[0] == 0
    typed, written = pq.read_table("out.parquet").to_pylist(), table("out.csv")
    for result, row, cells in zip(expected, typed, written, strict=True):
        for label, probability in result.get("probabilities", {}).items():
            assert row[f"probability_{label}"] == float(cells[f"probability_{label}"]) == probability
        assert (row["id"], row["note"], row["error"]) == (result["id"], "@me", result.get("error"))
        assert (cells["id"], cells["note"], cells["label"][:1] == "=") == (result["id"], "'@me", False)
    assert json.loads(written[0]["probabilities"]) == expected[0]["probabilities"]
    cli("predict", runs / "three", "reviews.jsonl", "-o", "top.csv", "--top-k", 2)
    assert list(table("top.csv")[0])[4:] == [
        "top1_label",
        "top1_probability",
        "top2_label",
        "top2_probability",
        "error",
    ]


def test_challenges_get_their_own_columns_unless_more_are_asked_for(runs, memes, cli):
    def columns(*options):
        assert cli("predict", runs / "two", memes / "val.jsonl", "-o", "out.csv", *options)[0] == 0
        return list(table("out.csv")[0])

    assert columns() == ["id", "proba", "label"]
    assert columns("--all-columns") == ["id", "proba", "label", "confidence", "probability_0", "probability_1"]
    answer = {"question_id": "7", "answer": "yes", "confidence": 0.5}
    for all_columns, expected in ((False, {"question_id": 7, "answer": "yes"}), (True, answer)):
        write_results(Path("out.json"), iter([answer] * 2), all_columns)
        assert Path("out.json").read_text() == json.dumps([expected] * 2, indent=2) + "\n"


def test_parquet_types_follow_from_all_rows():
    first = {"a": 1, "b": 1, "c": [], "d": None, "e": 2**62, "f": {"x": 1}}
    write_results(Path("out.parquet"), [first, {"a": 0.5, "b": "one", "c": [0.5], "e": 1, "g": "\ud83d"}])
    expected = {"a": [1, 0.5], "b": ["1", "one"], "c": [[], [0.5]], "d": [None] * 2, "e": [2**62, 1]}
    assert pq.read_table("out.parquet").to_pydict() == expected | {"f": ['{"x": 1}', None], "g": [None, "?"]}


def watch(predictor, stop_at=None):
    """Returns the list of the batches' sizes. The batch with the number `stop_at` gets a Ctrl-C."""
    sizes, predict = [], type(predictor._task).predict

    def watched(model, batch, **options):
        if len(sizes) == stop_at:
            raise KeyboardInterrupt
        sizes.append(len(batch.samples))
        return predict(predictor._task, model, batch, **options)

    predictor._task.predict = watched
    return sizes


def stopped(predictor, *arguments, **options):
    watch(predictor, 3)
    with pytest.raises(KeyboardInterrupt):
        predictor.write(*arguments, batch_size=4, **options)
    return watch(predictor)


@pytest.mark.parametrize(("suffix", "stream"), [("csv", False), ("parquet", False), ("json", False), ("jsonl", True)])
def test_a_resumed_job_gives_the_same_file(predictor, suffix, stream):
    source, output = {"path": reviews(), "stream": stream}, Path(f"out.{suffix}")
    predictor.write(source, f"whole.{suffix}", batch_size=4, keep="note")
    sizes = stopped(predictor, source, output, keep="note")
    (journal,) = Path().glob(".out*")
    journal.write_bytes(journal.read_bytes()[:-9])  # As a kill leaves it.
    assert not output.exists()
    tally = predictor.write(source, output, batch_size=4, keep="note")
    assert (sizes, tally.good, tally.failed) == ([4, 4, 4, 2], 21, 1)
    assert output.read_bytes() == Path(f"whole.{suffix}").read_bytes()
    assert not journal.exists()


def test_a_job_does_not_resume_on_anything_else(predictor, runs):
    def cause(model, **options):
        return refused("resume-differs", model.write, "reviews.jsonl", "out.csv", **options).message

    stopped(predictor, reviews(), "out.csv")
    assert "other options" in cause(predictor, top_k=2)
    other = sennit.load(runs / "three")
    with torch.no_grad():
        next(other.network.parameters()).add_(0.01)
    assert "another model" in cause(other)
    reviews(23)
    assert "other rows" in cause(predictor)
    reviews()
    moved = sennit.load(shutil.copytree(runs / "three/model", "moved"))
    sizes = watch(moved)
    moved.write("reviews.jsonl", "out.csv", batch_size=5)
    assert sizes == [5, 5, 2]
    stopped(predictor, "reviews.jsonl", "out.csv")
    assert other.write("reviews.jsonl", "out.csv", restart=True).good == 21


def test_a_job_notices_a_changed_picture(runs):
    rows = write_rows("rows.jsonl", [{"img": picture(f"{n}.png", seed=n), "text": "red"} for n in range(16)])
    predictor = sennit.load(runs / "two")
    stopped(predictor, rows, "out.jsonl")
    picture("1.png", seed=99)
    refused("resume-differs", predictor.write, rows, "out.jsonl")


def test_a_job_leaves_alone_what_it_did_not_make(predictor):
    Path(".out.csv.unfinished").write_text('{"format": 1}\n')
    refused("output-occupied", predictor.write, reviews(), "out.csv", restart=True)
    assert read_rows(".out.csv.unfinished") == [{"format": 1}]
    refused("output-occupied", predictor.write, "reviews.jsonl", "reviews.jsonl")
    Path(".out.csv.unfinished").write_text('{"sennit_predictions": true, "format": 1000}\n')
    refused("format-newer", predictor.write, "reviews.jsonl", "out.csv")

    def rows():
        refused("run-locked", predictor.write, "reviews.jsonl", "busy.csv")
        yield {"review": "a", "price": 1}

    assert predictor.write(rows(), "busy.csv").good == 1
