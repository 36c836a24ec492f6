"""A plugin field that meets a protocol is treated as a built-in one is, and the first release's methods stay."""

import inspect
import shutil
from pathlib import Path

import numpy as np
import pytest

import sennit
from sennit import data, registry
from sennit.data import Loader, Media
from sennit.data.fields import base
from sennit.reporting.terminal import step_text
from tests.helpers import EXACT, refused, write_rows

RELEASED = [
    "load",
    "load_many",
    "collate",
    "finish",
    "columns",
    "key",
    "identity",
    "version",
    "link",
    "needs_survey",
    "survey",
    "fit",
    "fit_as",
    "review",
    "measure",
    "input",
    "describe",
    "pictures",
    "save",
    "for_prediction",
    "variant_for",
    "group",
    "variant",
]


class Trace(base.Field):
    """Reads a file of numbers. It has the core Field alone, so no default stands in for a protocol."""

    threadsafe = True
    max_length = 4

    def file_names(self, sample):
        return [sample["file"]]

    def columns(self):
        return ["file"]

    def numbers(self, sample):
        return [float(word) for word in Media.of(sample["file"], sample.folder).read().split()]

    def load(self, sample):
        kept = np.array(self.numbers(sample)[: self.max_length])[:, None]
        return {"trace": kept, "trace_mask": np.ones(len(kept), np.int64)}

    def tokens_cut(self, sample, item):
        return len(self.numbers(sample)) - len(item["trace"])

    def identity(self, sample):
        return str(self.numbers(sample))

    def version(self, sample):
        return Media.of(sample["file"], sample.folder).version()

    def describe(self, sample, item):
        return {"peak": float(item["trace"].max()), "runs": 2}

    def tally(self, sample, item, tallies):
        tallies["negative"].add(int((item["trace"] < 0).any()), sample)

    def review_tallies(self, tallies, split):
        if (negative := tallies["negative"]).affected:
            yield sennit.Finding("trace-negative", "warning", f"{negative.share:.0%} of {split}.", "", *negative.first)


class DrawnTrace(Trace):
    def pictures(self, sample, item):
        return [np.full((8, 8, 3), 200, np.uint8)]


def trace_config(field=Trace, train=20):
    sennit.register("trace")(field)
    for split, numbers in (("train", range(train)), ("val", range(1000, 1006))):
        for number in numbers:
            Path(f"{number}.txt").write_text(f"{number} {number % 2}")
        write_rows(f"{split}.jsonl", [{"file": f"{number}.txt", "label": "ab"[number % 2]} for number in numbers])
    return {
        "task": "classify",
        "output": "run",
        "data": {"train": "train.jsonl", "val": "val.jsonl", "workers": 0, "fields": {"trace": {}, "label": {}}},
        "model": {"type": "concat", "hidden": 8},
        "trainer": {"steps": 2, "batch_size": 4, **EXACT},
    }


def findings(config):
    return {finding.code: finding for finding in sennit.check(config).findings}


def test_the_doctor_checks_a_plugin_field():
    config = trace_config()
    codes = {"text-truncated", "split-overlap", "trace-negative"}
    assert not codes & findings(config).keys()
    Path("3.txt").write_text("1 2 3 4 5 6 7")
    Path("5.txt").write_text("-1 2")
    shutil.copy("7.txt", "1001.txt")
    found = findings(config)
    places = {code: (Path(found[code].file).name, found[code].line) for code in codes}
    assert places == {
        "text-truncated": ("train.jsonl", 4),
        "trace-negative": ("train.jsonl", 6),
        "split-overlap": ("val.jsonl", 2),
    }
    assert "max_length 4, by 3 tokens" in found["text-truncated"].message
    assert found["trace-negative"].message == "5% of train."


def test_missing_files_are_found_among_rows_that_are_not_loaded():
    config = trace_config(train=400)
    for number in range(100, 140):
        Path(f"{number}.txt").unlink()
    report = sennit.check(config)
    assert report.coverage["train"]["loaded"] < 200
    assert sum(finding.count for finding in report.findings if finding.code == "media-missing") == 40


def test_a_plugin_field_is_shown_reported_and_names_its_predictions():
    config = trace_config()
    shown = sennit.show(config, split="val")
    assert shown["samples"][0]["fields"]["trace"] == {"peak": 1000.0, "runs": 2}
    assert "trace: peak 1000.0  runs 2" in step_text(shown).plain
    run = sennit.train(config)
    report = (run.path / "report.html").read_text(encoding="utf-8")
    assert report.count("<p>trace: peak ") >= 4
    assert "<p>label: <b>a</b></p>" in report
    assert sennit.load(run.path, trust_code=True).predict("val.jsonl")[0]["file"] == "1000.txt"


def test_a_plugin_fields_pictures_reach_the_sheet_and_the_report():
    config = trace_config(DrawnTrace)
    assert Path(sennit.show(config, sheet="sheet.png")["sheet"]).is_file()
    assert (sennit.train(config).path / "report.html").read_text(encoding="utf-8").count("data:image/jpeg") >= 4


def test_a_plugin_field_learns_from_a_survey_and_batches_by_length():
    class Words(sennit.Field):
        class Settings(sennit.Field.Settings):
            tokenizer: str = "spaces"
            longest: int = 0

        def needs_survey(self):
            return True

        def survey(self, samples):
            return max(len(sample["words"].split()) for sample in samples)

        def fit(self, surveys, example):
            super().fit(surveys, example)
            self.settings = self.settings.changed(longest=max(surveys))

        def measure(self, samples):
            return [[len(sample["words"].split())] for sample in samples]

        def load(self, sample):
            return np.ones(len(sample["words"].split()))

    rows, field = [{"words": "a " * count} for count in (1, 2, 3, 6)], Words()
    assert [batch.ids for batch in Loader(rows, {"words": field}, batch_tokens=6, workers=0)] == [[0, 1, 2], [3]]
    assert field.settings.longest == 6

    class Unmeasured(Words):
        measure = sennit.Field.measure

    refused("config-value", lambda: len(Loader(rows, {"words": Unmeasured()}, batch_tokens=6, workers=0)))


@pytest.mark.parametrize("name", registry.built_in("field"))
def test_a_built_in_field_keeps_the_released_methods(name):
    field_class = registry.lookup("field", name)
    assert field_class is getattr(data, field_class.__name__)
    assert issubclass(field_class, sennit.Field)
    for method in RELEASED:
        parameters = [list(inspect.signature(getattr(owner, method)).parameters) for owner in (field_class, data.Field)]
        assert parameters[0] == parameters[1]
