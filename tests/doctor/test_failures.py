"""Whatever a user's code raises, the doctor names it, and goes on with the checks that do not need it."""

import textwrap
from pathlib import Path

import pytest

import sennit
from tests.helpers import classify_config, read_rows, refused, write_rows

HEADER = """
import sys
import sennit
from sennit.data.fields.text.field import TextField
from sennit.data.sources.formats.json_files import JsonLinesSource
from sennit.models.backbones.concat import Concat
from sennit.tasks.classify import Classify
"""
BASES = {"field": "TextField", "source": "JsonLinesSource", "model": "Concat", "task": "Classify"}


def broken(memes, kind, method, statement="{}['typo']"):
    """A config with a plugin whose method raises, and the line that does."""
    name = f"faulty_{method}_{len(statement)}"
    code = HEADER + textwrap.dedent(f"""
        @sennit.register("{name}")
        class Faulty(~):
            def {method}(*arguments, **options):
                {statement}
        """).replace("~", BASES[kind])
    Path("mine.py").write_text(code)
    changes = {
        "field": {"data__fields__text": {"type": name}},
        "source": {"data__train": {"path": str(memes / "train.jsonl"), "type": name}},
        "model": {"model__type": name},
        "task": {"task": name},
    }
    return classify_config(memes, plugins=["mine.py"], **changes[kind]), len(code.splitlines())


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *(("field", name) for name in ("__init__", "link", "fit", "load_many", "collate", "finish", "identity")),
        *(("field", name) for name in ("columns", "input", "save", "tokens_cut")),
        *(("source", name) for name in ("__init__", "parse")),
        *(("model", name) for name in ("__init__", "field_defaults", "forward")),
        *(("task", name) for name in ("__init__", "counts", "losses", "evaluation_rows", "measurements")),
    ],
)
def test_an_exception_is_named_once_with_its_line_and_hides_no_other_fault(memes, kind, method):
    config, line = broken(memes, kind, method)
    report = sennit.check(config, "data.test=nowhere.csv")
    missing = [found for found in report.of("error") if found.code == "source-missing"]
    (failure,) = [
        found for found in report.of("error") if found not in missing and found.file != str(memes / "val.jsonl")
    ]
    assert len(missing) == 1
    assert "KeyError: 'typo'" in failure.message
    assert f"mine.py:{line}" in str(failure)


def test_a_plugin_that_exits_does_not_end_the_check(memes):
    config, line = broken(memes, "model", "__init__", "sys.exit(3)")
    (failure,) = sennit.check(config).of("error")
    assert (failure.code, failure.line, "SystemExit" in failure.message) == ("plugin-failed", line, True)


def test_a_task_that_judges_too_few_rows_is_named(memes):
    (failure,) = sennit.check(broken(memes, "task", "evaluation_rows", "return [sennit.EvaluationRow()]")[0]).of(
        "error"
    )
    assert "1 row for 4 samples" in failure.message


def test_the_other_trials_run_when_one_raises(memes):
    trials = sennit.check(broken(memes, "task", "losses")[0]).coverage["experiments"]
    assert trials["loss, gradients, accumulated == whole"] == trials["an evaluation"] == "failed"
    assert trials["reloaded == saved"] == trials["alone == batched"] == "passed"


def test_a_method_that_a_built_in_task_would_not_call_is_named(memes):
    (found,) = sennit.check(broken(memes, "task", "judge", "return []")[0]).of("warning")
    assert (found.code, "`evaluation_rows`" in found.fix) == ("plugin-member", True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_typo_in_a_transform_is_shown_where_it_is(memes, stream):
    Path("mine.py").write_text("def prepare(image):\n    return image.rotat(3)\n")
    train = {"path": str(memes / "train.jsonl"), "stream": stream}
    config = classify_config(memes, data__train=train, data__fields__image__transform="mine.py:prepare")
    failure = refused("load-failed", sennit.train, config, "trainer.check=true", "accept=[load-failed]")
    assert (failure.line, failure.count) == (1, 96)
    assert all(part in failure.message for part in ("AttributeError", "rotat", "mine.py:2"))


def test_a_row_that_raises_hides_neither_other_rows_nor_the_model(memes):
    Path("mine.py").write_text("def prepare(image):\n    assert image.getpixel((0, 0))[0] > 128\n    return image\n")
    rows = [row | {"img": str(memes / row["img"])} for row in read_rows(memes / "train.jsonl")[:6]]
    rows[4]["text"] = ""
    config = classify_config(memes, data__train=write_rows("t.jsonl", rows), data__val=None)
    report = sennit.check(config, "data.fields.image.transform=mine.py:prepare", "data.max_bad_rows=100%")
    found = [(row.line, row.code) for row in report.bad_rows]
    assert found == [(2, "load-failed"), (4, "load-failed"), (5, "cell-empty"), (6, "load-failed")]
    assert not report.ok
    assert report.coverage["experiments"]["alone == batched"] == "passed"


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("content", ["", "{broken\n", '{"other": 1}\n', '{"img": "no.jpg", "text": "a", "label": 1}\n'])
def test_a_split_with_nothing_usable_fails_and_its_file_is_named(memes, split, stream, content):
    Path("t.jsonl").write_text(content)
    report = sennit.check(classify_config(memes, **{f"data__{split}": {"path": "t.jsonl", "stream": stream}}))
    assert not report.ok
    assert "t.jsonl" in [found.file for found in report.findings]
    assert "unexpected" not in [found.code for found in report.findings]
