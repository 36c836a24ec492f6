import numpy as np
import pytest
import torch

import sennit
from sennit.data import CategoryField, DateField, Loader, NumberField
from sennit.data.fields.tabular.scaling import Scale
from tests.helpers import (
    assert_same,
    classify_config,
    experiment,
    gradients,
    merged,
    opened,
    read_rows,
    refused,
    write_rows,
)
from tests.tables.listings import listings, table_config


def column_of(cells, field, key="x"):
    (batch,) = Loader([{"x": cell} for cell in cells], {"x": field}, batch_size=100, shuffle=False)
    return batch[key]


def test_numbers_are_read_as_people_write_them_and_blanks_are_marked():
    cells = ["1.200,50 €", "1.100", "", "NA", None, "950,5"]
    known = np.array([1200.5, 1100, 950.5])
    expected = (known - known.mean()) / known.std()
    assert column_of(cells, NumberField())[:, 0].tolist() == pytest.approx([*expected[:2], 0, 0, 0, expected[2]])
    assert column_of(cells, NumberField(), "x_blank")[:, 0].tolist() == [0, 0, 1, 1, 1, 0]


@pytest.mark.parametrize("shift", [0, -3])
def test_a_long_tail_gets_a_log_scale_that_can_be_undone(shift):
    values = np.random.default_rng(0).lognormal(5, 2, 500) + shift
    scale = Scale.of(values, "auto")
    scaled = np.array([scale.apply(value) for value in values])
    assert scale.log_unit and np.abs(scaled).max() < 6
    assert scale.invert(scaled) == pytest.approx(values)
    assert Scale.of(np.arange(100), "auto").log_unit is None


def test_spellings_of_a_category_are_one_and_a_blank_is_its_own():
    numbers = column_of(["02134", 2134, 2134.0, " Red", "RED", "", None], CategoryField())[:, 0].tolist()
    assert numbers == [2, 2, 2, 3, 3, 1, 1]


def test_dates_give_one_result_in_any_format():
    iso = column_of(["2024-01-31", "2024-02-07T00:00:00+01:00", "2023-12-25", ""], DateField())
    assert_same(column_of(["31.01.2024", "07.02.2024", "25.12.2023", "-"], DateField(format="%d.%m.%Y")), iso)
    assert_same(iso[0, [2, 5]], iso[1, [2, 5]])  # Both are Wednesdays.
    assert "format" in refused("cell-type", column_of, ["31.01.2024"], DateField()).fix


def test_scales_and_vocabularies_are_those_of_train_alone():
    val = write_rows("val.jsonl", [{"area": 1e9, "zip": "99999", "price": 1}, {"area": 90, "zip": 2134, "price": 2}])
    data = opened(table_config(listings(50), val=val))
    assert data.fields["category"].vocabularies == [["10115", "2134", "75001"]]
    first, second = data.samples("val").load(data.samples("val").pick([0, 1])).items
    assert (first["number"]["number"].item(), first["category"]["category"].item()) == (8, 0)
    assert second["category"]["category"].item() == 2


def test_a_column_with_no_number_is_refused():
    config = table_config(listings(20), data__fields__number={"column": "grand"})
    assert '"grand"' in refused("column-empty", opened, config).message


def test_a_share_of_a_plain_table_is_not_cut_by_its_first_column():
    config = table_config(listings(200))
    config["data"]["fields"] = dict(reversed(config["data"]["fields"].items()))
    val = opened(config).sources("val")[0]
    assert len(val) == 50 and len({row["zip"] for row in val}) == 3


@pytest.mark.parametrize("kind", ["array", "number"])
@pytest.mark.parametrize(("light", "heavy"), [(50, 2000), (0.00005, 0.002)])
def test_a_lone_column_is_learned_from_at_any_size(kind, light, heavy):
    rows = [{"w": w, "label": int(w > (light + heavy) / 2)} for w in np.linspace(light, heavy, 64).tolist()]
    config = table_config(rows, "classify", val=None, trainer__steps=25)
    config["data"]["fields"] = {"w": {"type": kind}, "label": {}}
    first, last = sennit.load(sennit.train(config)).predict([{"w": light}, {"w": heavy}])
    assert first["proba"] < 0.05 and last["proba"] > 0.95


def test_an_array_of_usual_size_is_left_as_it_is():
    config = table_config([{"w": f"[{at / 10}, 1]", "label": at % 2} for at in range(20)], "classify", val=None)
    config["data"]["fields"] = {"w": {"type": "array"}, "label": {}}
    assert experiment(config).model.inputs["w"].std == ()
    assert experiment(config, "data.fields.w.standardize=true").model.inputs["w"].std != ()


@pytest.mark.parametrize("model", ["concat", "late", "mbt", "mmbt", "visual_bert", "vilbert"])
def test_every_fusion_model_learns_from_numbers_and_categories_however_a_step_is_cut(memes, model):
    fields = {"number": {"column": "id"}, "category": {"column": "colour"}}
    config = classify_config(memes)
    config["data"]["fields"] |= fields
    config["model"] = {"type": model, "dropout": 0, "encoders": config["model"]["encoders"]}
    built = experiment(config)
    loss, whole = gradients(built)
    for field in fields:
        assert any(f"encoders.{field}." in name and gradient.any() for name, gradient in whole.items())
    assert_same(gradients(built, micro=2), (loss, whole))


def test_rows_without_a_picture_or_a_text_load_where_that_is_allowed(memes):
    rows = [row | {"img": str(memes / row["img"])} for row in read_rows(memes / "train.jsonl")[:40]]
    for row in rows[:20]:
        row["img"] = ["", None, "gone.jpg", "N/A"][row["id"] % 4]
    rows[-1]["text"] = None
    config = classify_config(memes, data__train=write_rows("rows.jsonl", rows), data__val="25%")
    config = merged(config, data__fields__image__allow_empty=True, data__fields__text__allow_empty=True)
    data = opened(config)
    assert len(data.samples("val")) == 10, "the rows without a picture are no group"
    report = sennit.check(config)
    assert report.ok and not report.bad_rows and "image-absent" in {finding.code for finding in report.findings}
    loaded = data.samples("train").load(data.samples("train").pick([0]))
    assert len(torch.as_tensor(loaded.items[0]["image"]["pixel_values"]).unique()) == 1
    wrong_folder = merged(config, data__fields__image__path="nowhere/{id}.jpg")
    assert [finding.code for finding in sennit.check(wrong_folder).of("error")] == ["image-absent"]


@pytest.mark.parametrize("column", ["category", "target", "date", "number"])
def test_a_column_may_be_named_as_a_type_is(column):
    config = table_config([{"x": at, column: "ab"[at % 2]} for at in range(8)], "classify", val=None)
    config["data"]["fields"] = {"x": "number", "label": column}
    assert opened(config).fields["label"].names == ["a", "b"]


@pytest.mark.parametrize(
    ("cells", "beside", "expected"),
    [
        (["828", "1.240", "2.708"], "a", [828, 1240, 2708]),
        (["1.246 €", "2.708 €"], "a", [1246, 2708]),
        (["$19,079", "$1,791"], "a", [19079, 1791]),
        (["2.085", "1.100"], "920,21 €", [2085, 1100]),
        (["1,799 €", "1,650 €"], "920,21", [1.799, 1.65]),
        (["2.085", "1.100"], "920.21", [2.085, 1.1]),
        (["2.085", "1.100"], "a", [2.085, 1.1]),
    ],
)
def test_three_digits_after_a_mark_are_read_as_the_table_shows(cells, beside, expected):
    rows = [{"area": cell, "zip": beside, "price": at} for at, cell in enumerate(cells)]
    data = opened(table_config(rows, val=write_rows("one.jsonl", [rows[-1] | {"zip": "a"}])))
    for split, numbers in (("train", expected), ("val", expected[-1:])):
        samples = data.samples(split).pick(range(len(numbers)))
        assert [data.fields["number"].number(sample, "area") for sample in samples] == numbers


def test_a_comma_that_nothing_explains_asks_for_the_decimal_mark():
    rows = [{"area": "19,079", "zip": "a", "price": 1}, {"area": "1,791", "zip": "a", "price": 2}]
    assert "decimal" in refused("number-ambiguous", opened, table_config(rows, val=None)).fix
