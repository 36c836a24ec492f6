"""Every model setting acts, is refused, or is named as unused. Defaults are quiet."""

import math

import pytest

import sennit
from sennit.doctor.report import Report, listening
from sennit.experiment.config import fill_in
from tests.helpers import classify_config, configured, experiment, language_config, merged, refused, write_chats


def warned(config):
    report = Report()
    with listening(report, show=False):
        assert experiment(config).model
    return [(finding.code, finding.message.split()[0]) for finding in report.of("warning")]


@pytest.fixture
def configs(memes, models):
    pretrained = {"text": {"name": models.bert}, "image": {"name": models.vit}}
    text_only = classify_config(memes, model={"type": "hf", "name": models.bert})
    del text_only["data"]["fields"]["image"]
    return {
        "built-in": classify_config(memes),
        "concat": classify_config(memes, model__encoders=pretrained),
        "mmbt": classify_config(memes, model={"type": "mmbt", "encoders": pretrained}),
        "mbt": classify_config(memes, model={"type": "mbt", "encoders": pretrained}),
        "dual": classify_config(memes, task="contrastive", model={"type": "dual_encoder", "encoders": pretrained}),
        "clip": classify_config(memes, task="contrastive", model={"type": "dual_encoder", "name": models.clip}),
        "hf": text_only,
        "mpnet": merged(text_only, model__name=models.mpnet),
        "sft": language_config("sft", models.llama, write_chats("chats.jsonl")),
    }


def test_stated_defaults_are_quiet(configs):
    for config in configs.values():
        assert warned(fill_in(configured(config)).as_tree()) == []


@pytest.mark.parametrize(
    ("base", "key", "value"),
    [
        ("concat", "model.encoders.text.layers", 1),
        ("concat", "model.encoders.image.width", 16),
        ("concat", "model.encoders.image.grid", 3),
        ("concat", "model.train_batch_norm", True),
        ("built-in", "model.encoders.image.layers", 4),
        ("built-in", "model.encoders.text.pretrained", False),
        ("mmbt", "model.encoders.text.pooling", "mean"),
        ("mmbt", "model.encoders.image.pooling", "cls"),
        ("mbt", "model.encoders.text.grid", 3),
        ("clip", "model.width", 64),
        ("hf", "model.encoders.text.width", 16),
        ("hf", "model.config.num_labels", 7),
        ("sft", "task.top_p", 0.5),
    ],
)
def test_a_harmless_setting_without_effect_is_named(configs, base, key, value):
    config = merged(configs[base], task={"type": configs[base]["task"]}, **{key.replace(".", "__"): value})
    assert warned(config) == [("setting-unused", key)]


@pytest.mark.parametrize(
    ("base", "key", "value", "cause"),
    [
        ("concat", "model.encoders.image.pooling", "last", "no such token"),
        ("built-in", "model.encoders.image.pooling", "cls", "no such token"),
        ("mmbt", "model.encoders.text.lora", {"targets": ["query", "valu"]}, '"valu"'),
        ("dual", "model.lora", {"r": 2}, "model.name"),
        ("dual", "model.temperature", 0.001, "0.01"),
        ("clip", "model.encoders.text.name", "other/model", "another model"),
        ("clip", "model.encoders.image.pooling", "mean", "different widths"),
        ("clip", "model.lora", {"targets": ["q_proj", "query"]}, "model.lora.targets"),
        ("clip", "data.layout", "packed", "tower"),
        ("hf", "model.encoders.text.frozen", True, "one checkpoint"),
        ("hf", "model.lora", {"targets": ["query", "q_proj"]}, '"q_proj"'),
        ("mpnet", "data.layout", "packed", "runs padded, since"),
    ],
)
def test_a_setting_that_would_give_another_model_is_refused(configs, base, key, value, cause):
    config = merged(configs[base], **{key.replace(".", "__"): value})
    assert cause in refused("config-value", experiment, config).message


def test_settings_that_act_are_quiet(configs, models):
    assert warned(merged(configs["concat"], model__encoders__image__pooling="both", data__layout="packed")) == []
    assert warned(merged(configs["concat"], model__encoders__image=models.resnet, model__train_batch_norm=True)) == []
    assert warned(merged(configs["hf"], model__config={"num_hidden_layers": 1}, model__dropout=0.2)) == []
    assert warned(merged(configs["clip"], model__encoders__image__pretrained=False)) == []
    clip = experiment(merged(configs["clip"], model__temperature=0.5, model__encoders__image__pretrained=False)).model
    assert clip.backbone.logit_scale.item() == pytest.approx(math.log(2))
    assert {name.split(".")[2] for name in clip.pretrained_names if ".encoders." in name} == {"text"}


def test_a_part_of_a_config_can_be_changed(configs, models):
    config = merged(configs["sft"], model__name=models.llava, model__config={"text_config": {"num_hidden_layers": 1}})
    assert len(experiment(config).model.backbone.packed_body.body.layers) == 1


def test_freezing_random_weights_and_overriding_a_dropout_are_named(configs):
    frozen = merged(configs["built-in"], model__encoders__text__frozen=True)
    assert warned(frozen) == [("weights-random", "model.encoders.text.frozen")]
    adapted = merged(configs["hf"], model__pretrained=False, model__lora={"dropout": 0.1}, model__dropout=0)
    assert set(warned(adapted)) == {("weights-random", "model.lora"), ("setting-unused", "model.lora.dropout")}


def test_a_sampling_option_is_named_once_without_a_temperature(configs, caplog):
    predictor = sennit.load(sennit.train(configs["sft"], "trainer.steps=1", "data.val=null"))
    predictor.predict("chats.jsonl", batch_size=8, max_new_tokens=1, top_k=3)
    assert caplog.text.count("task.top_k has no effect") == 1
