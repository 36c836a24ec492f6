"""Shares, oversampling, and the field settings of one source among several."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import sennit
from sennit.data import ImageField, LabelField, Loader, VideoField, read
from sennit.experiment.data import open_all_sources
from tests.helpers import classify_config, configured, experiment, opened, picture, refused, write_clip, write_rows


def pictures(name, count, **settings):
    rows = [{"image": picture(f"{name}{n}.png", seed=n)} for n in range(count)]
    return read(write_rows(f"{name}.jsonl", rows), **settings)


def oversampled(**options):
    sources = [pictures("many", 30, weight=1), pictures("few", 1, weight=1)]
    return Loader(sources, {"image": ImageField(size=8, augment=["crop"])}, 31, shuffle=True, **options)


def crops_of_the_single_row(batch):
    return [
        row.sum().item() for row, sample in zip(batch["pixel_values"], batch.samples, strict=True) if sample.id == 30
    ]


def test_an_oversampled_row_is_augmented_afresh_each_time():
    crops = crops_of_the_single_row(next(iter(oversampled(workers=0))))
    assert len(set(crops)) == len(crops) >= 15
    assert crops_of_the_single_row(next(iter(oversampled(workers=2)))) == crops
    assert crops_of_the_single_row(next(iter(DataLoader(**oversampled().for_dataloader())))) == crops


def test_a_state_of_format_1_goes_on_with_its_own_augmentation():
    loader = oversampled()
    loader.load_state_dict(loader.state_dict() | {"format": 1})
    assert len(set(crops_of_the_single_row(next(iter(loader))))) == 1
    assert loader.state_dict()["format"] == 1


def test_each_source_is_normalised_by_its_own_mean_and_std():
    other = {"mean": [0, 0, 0], "std": [1, 1, 1]}

    def pixels(data, **settings):
        return next(iter(Loader(data, {"image": ImageField(size=8, **settings)}, 9)))["pixel_values"]

    mixed = pixels([pictures("a", 2), pictures("b", 3, fields={"image": other})])
    torch.testing.assert_close(mixed, torch.cat([pixels(pictures("a", 2)), pixels(pictures("b", 3), **other)]))


@pytest.mark.parametrize("setting", [{"size": 16}, {"prefix": "b_"}])
def test_a_setting_that_one_source_cannot_have_alone_is_refused(setting):
    sources = [pictures("a", 2), pictures("b", 2, fields={"image": setting})]
    assert "state it once" in refused("config-value", Loader, sources, {"image": ImageField(size=8)}).fix


def test_a_source_cannot_have_label_names_of_its_own():
    rows = read([{"label": "a"}, {"label": "b"}], fields={"label": {"names": ["b", "a"]}})
    refused("config-value", Loader, rows, {"label": LabelField(names=["a", "b"])})


def sides(config, column, *overrides):
    sources = open_all_sources(configured(config, *overrides))
    return [[row[column] for row in sources[split][0]] for split in ("train", "val")]


def config_of(rows, fields):
    data = {"train": write_rows("rows.jsonl", rows), "val": "25%", "fields": fields}
    return {"task": "classify", "data": data}


def test_segments_of_a_clip_are_distinct_and_stay_on_one_side():
    rows = [{"video": f"{clip}.mp4", "from": at, "to": at + 0.2} for clip in range(12) for at in (0, 0.2, 0.4)]
    train, val = sides(config_of(rows, {"video": {"start": "from", "end": "to"}}), "video")
    assert (len(val), set(train) & set(val)) == (9, set())
    write_clip("0.mp4", np.arange(20) / 25)
    field = VideoField(start="from", end="to", size=8, frames=1)
    batch = next(iter(Loader(rows[:3], {"video": field}, 3)))
    assert len({field.identity(sample) for sample in batch.samples}) == 3


def test_a_single_clip_is_still_split_and_that_is_said(caplog):
    rows = [{"video": "a.mp4", "from": at} for at in range(20)]
    assert len(sides(config_of(rows, {"video": {"start": "from"}}), "from")[1]) == 5
    assert "split-shares-files" in caplog.text


def test_rows_that_share_one_of_their_images_stay_on_one_side():
    rows = [{"a": f"{n}-{at}.png", "b": f"{n}-{at + 1}.png"} for n in range(12) for at in range(3)]
    train, val = sides(config_of(rows, {"image": {"column": ["a", "b"]}}), "a")
    assert len(val) == 9 and not {name.split("-")[0] for name in train} & {name.split("-")[0] for name in val}


def test_chats_that_share_an_image_stay_on_one_side_wherever_the_data_is():
    def chat(text, images):
        return {"images": images, "messages": [{"role": role, "content": text} for role in ("user", "assistant")]}

    rows = [chat(f"{n} {at}", [f"{n}-{at}.png", f"{n}-{at + 1}.png"]) for n in range(12) for at in range(3)]
    config = config_of(rows, {"chat": {"column": "messages"}})
    train, val = sides(config, "images")
    assert len(val) == 9 and not {name for pair in train for name in pair} & {name for pair in val for name in pair}
    assert sides(config, "images", f"data.train={write_rows('moved/rows.jsonl', rows[::-1])}")[1] == val[::-1]


def test_dropping_a_field_keeps_the_validation_rows(memes):
    config = classify_config(memes, data__val="25%")
    assert sides(config, "id", "data.fields.image=false") == sides(config, "id")
    assert list(experiment(config, "data.fields.image=false").model.inputs) == ["text"]


@pytest.mark.parametrize(("label", "scored"), [("", False), (None, False), ("yes", True)])
def test_a_test_split_with_an_empty_label_column_is_not_scored(memes, label, scored):
    test = write_rows("test.jsonl", [{"img": "a.png", "text": "a", "label": label}])
    assert ("test" in opened(classify_config(memes, data__test=test)).samples_by_split) == scored


@pytest.mark.parametrize(
    "override",
    [
        "data.train.weight=2",
        "data.val.weight=2",
        "data.train.shuffle_buffer=5",
        "data.group_by=colour",
        "data.fields.image.path=img/{id}.jpg",
        "optimizer.pretrained_lr=0.1",
    ],
)
def test_a_data_setting_that_has_no_effect_is_named(memes, override):
    run = sennit.train(classify_config(memes, trainer__steps=1), override)
    assert "setting-unused" in [finding["code"] for finding in run.summary["findings"]]
