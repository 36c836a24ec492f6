import json
from pathlib import Path

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file

import sennit
from sennit.batch import Batch
from sennit.models.dropout import dropout
from tests.helpers import (
    assert_same,
    classify_config,
    experiment,
    first_batch,
    gradients,
    opened,
    refused,
    weights,
    write_clip,
    write_rows,
)

FUSION = ["mmbt", "visual_bert", "vilbert", "mbt"]


def config(memes, kind, text, visual="image", image=None, **changes):
    made = classify_config(
        memes, model={"type": kind, "encoders": {"text": text, visual: image or {"width": 16}}}, **changes
    )
    if kind == "mbt":
        made["model"] |= {"width": 32, "layers": 3}
    if visual == "regions":
        made["data"]["fields"] = {"regions": {"path": "img/{id}.npy"}, "text": {}, "label": {}}
    return made


@pytest.mark.parametrize("visual", ["image", "regions"])
@pytest.mark.parametrize("kind", ["concat", "late", *FUSION])
def test_alone_equals_padded_equals_packed_and_every_weight_learns(memes, models, kind, visual):
    made = config(memes, kind, models.bert, visual)
    packed, padded = experiment(made), experiment(made, "data.layout=padded")
    assert packed.model.runs_packed
    assert not padded.model.runs_packed
    whole = gradients(packed)
    assert_same(whole, gradients(packed, micro=1))
    assert_same(whole, gradients(padded))
    trainable = [name for name, each in packed.model.named_parameters() if each.requires_grad]
    assert [name for name in trainable if not whole[1][name].any() and not name.endswith("key.bias")] == []


@pytest.mark.parametrize("kind", ["concat", *FUSION])
@pytest.mark.slow
def test_it_learns_what_neither_modality_tells_alone(memes, models, kind):
    made = config(
        memes,
        kind,
        models.bert,
        "regions",
        trainer__steps=400 if kind == "mbt" else 130,
        trainer__batch_size=16,
        trainer__eval_every=400,
        model__dropout=0,
    )
    assert sennit.train(made, "optimizer={lr: 2e-3, pretrained_lr: 2e-3}").metrics["val"]["accuracy"] > 0.9


@pytest.mark.parametrize("kind", ["concat", *FUSION])
def test_video_goes_through_an_image_encoder(memes, models, kind):
    rows = [
        {"video": write_clip(f"{n}.mp4", [0, 0.04, 0.08][: 2 + n]), "text": "a cat" * (n + 1), "label": n}
        for n in (0, 1)
    ]
    made = config(memes, kind, models.bert, "video", {"name": models.vit, "grid": 2})
    made["data"] = {"train": write_rows("v.jsonl", rows), "fields": {"video": {"frames": 3}, "text": {}, "label": {}}}
    built = experiment(made)
    assert_same(gradients(built, count=2), gradients(built, micro=1, count=2))


@pytest.mark.parametrize("bert", ["roberta", "distilbert"])
@pytest.mark.parametrize("kind", FUSION[:3])
def test_any_bert_will_do(memes, models, kind, bert):
    built = experiment(config(memes, kind, getattr(models, bert)))
    assert_same(gradients(built), gradients(built, micro=1))
    refused("model-unfit", lambda: experiment(config(memes, kind, models.mpnet)).model)


def test_visual_bert_matches_transformers(memes, models):
    built = experiment(config(memes, "visual_bert", models.visual_bert, "regions"))
    batch, oracle = first_batch(built), transformers.VisualBertModel.from_pretrained(models.visual_bert).eval()
    text = {key: batch[key] for key in ("input_ids", "attention_mask", "token_type_ids")}
    expected = oracle(
        **text, visual_embeds=batch["region_features"], visual_attention_mask=batch["region_mask"]
    ).last_hidden_state
    built.model.backbone.blueprint.heads["tokens"] = sennit.TokenLogits("text")
    tokens = built.model.backbone.eval()(batch).tokens
    values, is_real = (torch.cat([tokens[name][part] for name in ("text", "regions")], 1) for part in (0, 1))
    assert not is_real.all()
    assert (values[is_real] - expected[is_real]).abs().max() < 1e-5


def test_in_mbt_modalities_meet_only_through_the_bottleneck(memes, models):
    built = experiment(config(memes, "mbt", models.bert))
    model, batch = built.model.backbone.eval(), first_batch(built)
    other = Batch(batch | {"pixel_values": batch["pixel_values"].flip(0)}, batch.samples)
    assert not torch.allclose(model(batch).vectors["text"], model(other).vectors["text"])

    def silence_the_bottleneck(layer, arguments, output):
        padded = arguments[1].unpack(output).clone()
        padded[:, : model.settings.bottlenecks] = 0
        return arguments[1].pack(padded)

    for layer in model.streams["image"].layers[model.fusion_layer :]:
        layer.register_forward_hook(silence_the_bottleneck)
    assert torch.equal(model(batch).vectors["text"], model(other).vectors["text"])


@pytest.fixture(scope="module")
def timm_folder(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("timm"), timm.create_model("test_resnet")
    save_file(model.state_dict(), folder / "model.safetensors")
    stated = {"input_size": [3, 64, 64], "mean": [0.5] * 3, "std": [0.25] * 3, "classifier": "fc", "num_classes": 1000}
    (folder / "config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": stated}))
    return str(folder)


@pytest.mark.parametrize("kind", ["concat", "mmbt"])
@pytest.mark.parametrize("encoder", ["vit", "resnet", "clip", "siglip", "timm"])
def test_image_encoders_train_and_reload(memes, models, timm_folder, encoder, kind):
    name = timm_folder if encoder == "timm" else getattr(models, encoder)
    made = config(memes, kind, models.bert, image=name, trainer__steps=2, trainer__check=True, model__dropout=0)
    built = experiment(made)
    assert_same(gradients(built, training=True), gradients(built, micro=2, training=True), 1e-4)
    run = sennit.train(made)
    assert [found["code"] for found in run.summary["findings"] if found["severity"] != "info"] == []
    assert sennit.evaluate(run.path)["metrics"] == pytest.approx(run.metrics["val"], abs=1e-5)


def test_preprocessing_comes_from_the_encoders(memes, models, timm_folder):
    made = config(memes, "concat", models.siglip, image=timm_folder, data__fields__image={"column": "img", "mean": 0})
    fields = opened(made).settings.data.fields
    assert (fields["image"].size, fields["image"].mean, fields["image"].std) == ((64, 64), (0, 0, 0), (0.25,) * 3)
    assert (fields["text"].padding, fields["text"].max_length) == ("max_length", 16)


def test_hf_takes_image_and_text_models(memes, models):
    run = sennit.train(
        classify_config(memes, model={"type": "hf", "name": models.vilt}, trainer__steps=2, trainer__check=True)
    )
    assert sennit.evaluate(run.path)["metrics"] == pytest.approx(run.metrics["val"], abs=1e-4)


def test_wrapper_prefixes_are_stripped_and_missing_weights_refused(memes, models):
    def renamed(prefix):
        transformers.AutoTokenizer.from_pretrained(models.bert).save_pretrained("copy")
        Path("copy/config.json").write_text(Path(models.bert, "config.json").read_text())
        stored = load_file(Path(models.bert, "model.safetensors"))
        save_file({prefix + key: value for key, value in stored.items()}, "copy/model.safetensors")
        return (
            experiment(config(memes, "concat", "./copy"))
            .model.backbone.encoders["text"]
            .body.embeddings.word_embeddings.weight
        )

    assert torch.equal(
        renamed("module."), load_file(Path(models.bert, "model.safetensors"))["bert.embeddings.word_embeddings.weight"]
    )
    refused("weights-missing", renamed, "student.")


def test_init_from_carries_weights_across_architectures(memes, models, caplog):
    caplog.set_level("INFO", "sennit")
    run = sennit.train(config(memes, "concat", models.bert, trainer__steps=2))
    model = experiment(config(memes, "mmbt", models.bert, model__init_from="run")).model
    assert torch.equal(
        model.backbone.layers[1].output.dense.weight,
        weights(run)["backbone.encoders.text.body.encoder.layer.1.output.dense.weight"],
    )
    assert "new: " in caplog.text


def test_dropout_keeps_its_share_and_replays():
    ones = torch.ones(200_000, requires_grad=True)
    torch.manual_seed(0)
    first = dropout(ones, 0.1)
    first.sum().backward()
    assert [(first == 0).float().mean().item(), first.mean().item()] == pytest.approx([0.1, 1], abs=0.004)
    assert torch.equal(ones.grad, first)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones, 0.1), first)
    assert not torch.equal(dropout(ones, 0.1), first)
