"""Numbers and labels as people write them."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sennit import BadSample
from sennit.data import AnswersField, ArrayField, LabelField, Loader, Sample, read
from sennit.data.cells import parse_list, parse_number
from sennit.errors import listener
from tests.helpers import refused


def column(values, name="x", **options):
    Path("t.tsv").write_text(f"id\t{name}\n" + "".join(f"{n}\t{value}\n" for n, value in enumerate(values)), "utf-8")
    return read("t.tsv", **options)


def loaded(data, field, key="labels", name="label"):
    """The field's values for all rows, and the codes of what was said."""
    said = []
    token = listener.set(lambda finding: said.append(finding.code))
    try:
        return next(iter(Loader(data, {name: field}, 1000, max_bad_rows=1000)))[key].tolist(), said
    finally:
        listener.reset(token)


def labels(values, **field_settings):
    field = LabelField(**field_settings)
    numbers, said = loaded([{"label": value} for value in values], field)
    return field.names, numbers, said


NUMBERS = {
    "12,50": 12.5,
    "1.234,50-": -1234.5,
    "0,125": 0.125,
    "1,234.5": 1234.5,
    "1.234,5": 1234.5,
    "1 234,5": 1234.5,
    "1\u202f234\u202f567": 1234567,
    "1'234.50": 1234.5,
    "1,234,567": 1234567,
    "1.234.567": 1234567,
    "12,34,567": 1234567,
    "\u22123,5": -3.5,
    "1,5E+3": 1500,
    "$1,200.00": 1200,
    "12,50 €": 12.5,
    "(12.50)": -12.5,
    "１２": 12,
    " 7 ": 7,
    "1.234": 1.234,
    ".5": 0.5,
}


@pytest.mark.parametrize("text", NUMBERS)
def test_a_number_is_read_however_it_is_spelled(text):
    assert parse_number(text, "x") == NUMBERS[text]


@pytest.mark.parametrize("text", ["", "n/a", "1,2,3", "1.2.2024", "12 kg", "15%", "1_000", "1,23.4", "-", "9" * 1000])
def test_what_is_no_number_is_refused(text):
    with pytest.raises(BadSample, match="no number"):
        parse_number(text, "x")


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(-(10**12), 10**12), st.sampled_from([",.", ".,", " ,", "'."]))
def test_any_amount_survives_any_notation(cents, marks):
    text = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert parse_number(text, "x") == cents / 100


@pytest.mark.parametrize(
    ("values", "options", "numbers"),
    [
        (["1,234", "2,5"], {}, [1.234, 2.5]),
        (["1,234", "2.5"], {}, [1234, 2.5]),
        (["1.234", "2,5"], {}, [1234, 2.5]),
        (["1 234", "2,5"], {}, [1234, 2.5]),
        (["1 234", "987"], {}, [1234, 987]),
        (["1 234", "12 500.5"], {"decimal": "."}, [1234, 12500.5]),
        (["1.234", "7"], {"decimal": ","}, [1234, 7]),
        (["1,234", "7"], {"decimal": ".", "stream": True}, [1234, 7]),
    ],
)
def test_the_column_or_the_setting_decides_an_ambiguous_number(values, options, numbers):
    assert loaded(column(values, **options), ArrayField(), "x", "x")[0] == pytest.approx(numbers)


def test_an_ambiguous_number_names_the_setting():
    loader = Loader(column(["1,234", "7"]), {"x": ArrayField()}, 2, max_bad_rows=0)
    assert "`decimal`" in refused("number-ambiguous", list, loader).fix


def test_a_column_that_may_hold_numbers_or_lists_is_named():
    assert loaded(column(["640 480", "1 234"]), ArrayField(), "x", "x") == (
        [[640, 480], [1, 234]],
        ["number-ambiguous"],
    )


@pytest.mark.parametrize(("second", "shape"), [("3 4", None), ("3 400", [2])])
def test_numbers_with_spaces_are_a_list_among_lists(second, shape):
    assert loaded(column(["1 234", second]), ArrayField(shape=shape), "x", "x")[0][0] == [1, 234]


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("['red', \"it's\"]", ["red", "it's"]),
        ('["a, b", "\\u00e9"]', ["a, b", "é"]),
        ("['red' 'wool']", ["red", "wool"]),
        ("[np.str_('red'), np.str_('wool')]", ["red", "wool"]),
        ("('red',)", ["red"]),
        ("[red, dark blue]", ["red", "dark blue"]),
        ("[1. 0. 1.]", ["1.", "0.", "1."]),
        ("[]", []),
        ("set()", []),
        ("[removed]", None),
        ("(a)", None),
        ("(0, 10]", None),
        ("[['a'], ['b']]", None),
    ],
)
def test_printed_lists(text, items):
    assert parse_list(text) == items


TAGS = [["red"], ["red", "wool"], ["blue", "wool"], []]
VECTORS = [[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0]]


@pytest.mark.parametrize("printed", [repr, json.dumps, lambda tags: str(np.array(tags))])
def test_a_printed_list_of_labels_is_the_list(printed):
    assert labels(map(printed, TAGS)) == labels(TAGS) == (["blue", "red", "wool"], labels(TAGS)[1], [])


def test_printed_lists_are_also_answers_and_can_be_exploded():
    rows = [{"answers": "['yes', 'yes', 'no']"}]
    field = AnswersField()
    Loader(rows, {"answers": field})
    assert field.names == ["no", "yes"]
    assert [row["answers"] for row in read(rows, explode="answers")] == ["yes", "yes", "no"]


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["[red]", "[red, wool]", "[blue, wool]", "[]"], {}),
        (["{'red'}", "{'red', 'wool'}", "{'blue', 'wool'}", "set()"], {}),
        (["{red}", "{red,wool}", "{blue,wool}", "{}"], {"multi": True}),
        (["[red]", "[red|wool]", "blue|wool", ""], {"separator": "|"}),
    ],
)
def test_a_list_of_one_label_is_a_list_among_lists(cells, options):
    assert labels(cells, **options) == labels(TAGS)


def test_brackets_are_part_of_a_name_in_other_columns():
    assert labels(["[removed]", "kept"]) == (["[removed]", "kept"], [0, 1], [])
    assert labels([["[UNK]"], ["[UNK]", "a"]])[0] == ["[UNK]", "a"]
    assert labels(["{red}", "{red,wool}"])[2] == ["label-combined"]


@pytest.mark.parametrize(
    ("cells", "is_doubted"),
    [
        *((["cat", "dog", cell], True) for cell in ("#N/A", "NaN", "nan", "NULL", "#DIV/0!", "<NA>", "\\N")),
        (["0", "1", "NA"], True),
        (["Casual", "NA", "None"], False),
    ],
)
def test_a_label_that_stands_for_no_value_is_named(cells, is_doubted):
    assert labels(cells)[2] == ["label-placeholder"] * is_doubted
    assert labels(cells, names=cells)[2] == []


def test_the_fix_for_such_labels_drops_their_rows():
    findings, rows = [], [{"label": cell} for cell in ("cat", "#N/A", "dog", "NULL")]
    token = listener.set(findings.append)
    Loader(rows, {"label": LabelField()})
    listener.reset(token)
    where = json.loads(findings[0].fix.split("`")[1].removeprefix("where: "))
    assert list(read(rows, where=where)) == rows[::2]


def test_lists_without_quotes_can_be_exploded():
    rows = [{"tags": cell} for cell in ("[red]", "[red, dark blue]", '{red,"dark blue"}', "(none)")]
    assert [row["tags"] for row in read(rows, explode="tags")] == ["red", *["red", "dark blue"] * 2, "(none)"]


def test_a_class_may_be_named_like_a_list():
    assert labels(["[0, 10]", "(10, 20]"], names=["[0, 10]", "(10, 20]"])[1] == [0, 1]


@pytest.mark.parametrize(
    "written", [list, repr, np.array, lambda row: str(np.array(row, float)), lambda row: list(map(bool, row))]
)
def test_vectors_of_0_and_1_are_the_targets(written):
    assert labels(map(written, VECTORS)) == (["0", "1", "2", "3"], VECTORS, [])


def test_vectors_take_names_and_one_hot_ones_are_single_labels():
    assert labels([[0, 1, 0], [0, 0, 1]], names=["a", "b", "c"]) == (["a", "b", "c"], [1, 2], [])
    assert "4 values" in refused("config-value", labels, VECTORS, names=["a", "b"]).message


def test_a_vector_of_another_length_is_a_bad_row():
    assert labels([*VECTORS * 5, [1, 0]])[1:] == (VECTORS * 5, ["cell-type"])


def test_lists_of_class_numbers_are_no_vectors():
    assert labels([[0], [0, 1], [1], [2, 0]])[1] == [[1, 0, 0], [1, 1, 0], [0, 1, 0], [1, 0, 1]]


def class_label_data(numbers, names=("negative", "positive", "neutral")):
    features = datasets.Features({"label": datasets.ClassLabel(names=list(names))})
    return datasets.Dataset.from_dict({"label": numbers}, features=features)


@pytest.mark.parametrize("form", ["object", "parquet", "stream"])
def test_a_class_label_brings_its_names_and_its_no_label_value(form):
    data = class_label_data([1, 0, -1, 1])
    data.to_parquet("d.parquet")
    field = LabelField()
    numbers, said = loaded({"object": data, "parquet": "d.parquet", "stream": data.to_iterable_dataset()}[form], field)
    assert (field.names, numbers) == (["negative", "positive", "neutral"], [1, 0, 1])
    assert said == ["row-unlabelled"]
    assert form == "stream" or len(Loader(data, {"label": LabelField()}, max_bad_rows=0)) == 3


def test_class_labels_are_matched_by_name_across_splits():
    train = Loader(class_label_data([0, 1], "12"), {"label": LabelField()}, 2)
    assert next(iter(train.like(class_label_data([0, 1], "21"))))["labels"].tolist() == [1, 0]
    assert loaded(class_label_data([0, 1], "12"), LabelField(names=["0", "1"]))[0] == [0, 1]


def test_whole_numbers_with_a_decimal_comma_are_the_same_labels():
    assert labels(["1,0", "0,0", "10,0", "2,0"]) == labels([1, 0, 10, 2])


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        ([n % 26 / 5 for n in range(100)], ["label-scores"]),
        ([f"{n % 9},5" for n in range(100)], ["label-scores"]),
        ([n * 17 for n in range(100)], ["label-scores"]),
        (["red", "red|wool", "blue|wool", "blue", "red|blue"], ["label-combined"]),
        (["1 0 0", "0 1 1", "1 1 0"], ["label-combined"]),
        ([["O", "O", "PER"], ["O", "LOC", "O", "O"]], ["label-repeated"]),
        ([n % 5 + 1 for n in range(100)], []),
        (list(range(200)), []),
        (["Men|Shoes", "Men|Shirts", "Women|Shoes", "Women|Shirts"], []),
        (["Shoes", "Casual Shoes", "Sports Shoes", "Sports Sandals", "Sandals"], []),
    ],
)
def test_labels_that_are_no_classes_get_a_warning(values, codes):
    assert labels(values)[2] == codes


def test_stated_names_settle_the_doubt():
    assert labels([0.5, 1.5, 2.5, 3.5], names=[0.5, 1.5, 2.5, 3.5])[2] == []


@pytest.mark.parametrize(("scored", "count"), [(["a", "A"], 1), (["c", "d"], 0)])
def test_a_scored_split_with_one_label_is_named_as_a_split(scored, count):
    field = LabelField(column="label", names=["a", "b"])
    field.fit([], None)
    source = read([{"label": label} for label in scored])
    survey = field.survey(Sample(row, source, row) for row in range(2))
    messages = [found.message for found in field.review(survey, source, False) if found.code == "label-single"]
    assert ["that this split takes" in message for message in messages] == [True] * count
