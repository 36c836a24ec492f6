"""Public files with known right answers."""

import gzip
import json
import tarfile
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import sennit
from sennit.data import AnswersField, AudioField, ChatField, ImageField, Loader, RegionsField, VideoField, read
from sennit.data.fields.image.decode import decode
from tests import tiny
from tests.helpers import language_config

pytestmark = pytest.mark.data


def first(data, count=8, **fields):
    return next(iter(Loader(data, fields, count, max_bad_rows=0)))


def test_csv_spectrum(real):
    files = sorted((real / "conformance/csv").glob("*.csv"))
    assert files
    for file in files:
        content = file.read_bytes().replace(b"\r\n", b"\n")  # A checkout may have changed the line ends.
        Path(file.name).write_bytes(content.replace(b"\n", b"\r\n") if "crlf" in file.name else content)
        assert list(read(file.name)) == json.loads(file.with_suffix(".json").read_text(encoding="utf-8")), file.name


def test_pngsuite(real):
    files = sorted((real / "conformance/png").glob("*.png"))
    assert files
    for file in files:
        if file.name.startswith("x"):
            with pytest.raises(sennit.BadSample):
                decode(file, "")
            continue
        answer = next(
            each for each in (file.with_name(f"{file.stem}_to8.json"), file.with_suffix(".json")) if each.exists()
        )
        pixels, rgba = decode(file, ""), np.array(json.loads(answer.read_text())).reshape(-1, 4)
        rgba = rgba / 257 if rgba.max() > 255 else rgba
        on_white = rgba[:, :3] * rgba[:, 3:] / 255 + 255 - rgba[:, 3:]
        assert np.abs(pixels.reshape(-1, 3) - on_white).max() <= 1.5, file.name


def test_jpeg_colour_spaces_and_orientations(real):
    files = sorted((real / "conformance/jpeg").glob("*.jpg"))
    assert files
    for file in files:
        assert (
            np.abs(decode(file, "").astype(int) - np.array(Image.open(file.with_suffix(".png")).convert("RGB"))).mean()
            < 1
        ), file.name
    turned = [decode(file, "").astype(int) for file in sorted((real / "conformance/exif").glob("*.jpg"))]
    assert len(turned) >= 8
    assert all(np.abs(each - turned[0]).mean() < 5 for each in turned if each.shape == turned[0].shape)
    assert len({each.shape for each in turned[:8]}) == 1


def test_vqa_v2(real):
    folder = real / "formats/vqa_v2"
    notes = json.loads(gzip.decompress((folder / "annotations_9k.json.gz").read_bytes()))["annotations"]
    expected = {note["question_id"]: [each["answer"] for each in note["answers"]] for note in notes}
    assert {row["question_id"]: row["answers"] for row in read(folder / "questions_9k.json.gz")} == expected
    batch = first(
        read(folder / "questions.json", images=real / "coco/images"),
        39,
        image=ImageField(size=32),
        answers=AnswersField(),
    )
    assert len(batch.ids) == 39
    assert batch["labels"].amax(1).min() >= 0.6


def test_nlvr2_mmf_and_webdataset(real):
    row = read(real / "formats/nlvr2/dev.json")[0]
    assert (row["image"], row["text"]) == ([f"images/dev-850-0-img{n}.png" for n in (0, 1)], row["sentence"])
    batch = first(real / "formats/regions/imdb_demo.npy", regions=RegionsField())
    assert np.array_equal(batch["region_features"][0], np.load(next((real / "formats/regions").glob("COCO*.npy"))))
    with tarfile.open(shard := next((real / "formats/webdataset").glob("*.tar"))) as archive:
        for row in read(shard):
            assert row["text"] == archive.extractfile(f"{row['__key__']}.txt").read().decode().strip()
            assert row["image"].read() == archive.extractfile(f"{row['__key__']}.jpg").read()


def test_clips_give_the_frames_of_a_full_decode(real):
    for file in [*(real / "formats/video").iterdir(), real / "grid/clips/pgiq5a.mp4"]:
        with av.open(str(file), metadata_errors="ignore") as clip:
            whole = torch.from_numpy(
                np.stack([frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)])
            ).permute(0, 3, 1, 2)
        frames = (
            first([{"video": file}], video=VideoField(size=None, mean=0, std=1 / 255))["pixel_values_videos"][0]
            .round()
            .byte()
        )
        found = [next(at for at, each in enumerate(whole) if torch.equal(each, frame)) for frame in frames]
        assert found == pytest.approx(((np.arange(8) + 0.5) / 8 * len(whole) - 0.5).tolist(), abs=2), file.name
    assert len(
        first([{"audio": real / "formats/video/bbbs7a.mpg"}], audio=AudioField())["input_features"][0]
    ) == pytest.approx(298, abs=4)


def test_llava_rows(real, models):
    for name in ("mllm_demo.json", "single_images.json"):
        rows = read(real / "formats/llava" / name)
        batch = first(rows, chat=ChatField(tokenizer=models.llava, processor=models.llava))
        assert len(batch["pixel_values"]) == sum(len(row.get("images", [1])) for row in rows)


def test_chinese_turns_under_qwens_template(real):
    field, own = (
        ChatField(tokenizer=real / "qwen2.5", max_length=8192),
        transformers.AutoTokenizer.from_pretrained(real / "qwen2.5"),
    )
    rows = [row for row in read(real / "chat/oasst_zh.json") if row.get("history")]
    assert len(rows) > 100
    for row, batch in zip(rows, Loader(rows, {"chat": field}, 1, max_bad_rows=0), strict=True):
        answers = [*(turn[1] for turn in row["history"]), row["output"]]
        assert own.decode(batch["labels"][batch["labels"] >= 0]) == own.decode(
            own("".join(f"{answer}<|im_end|>" for answer in answers)).input_ids
        )
        assert own.decode(batch["input_ids"][0]) == own.decode(
            own.apply_chat_template(field.messages(batch.samples[0]))["input_ids"]
        )


def test_a_qwen_classifier_with_no_pad_id(real):
    config = transformers.AutoConfig.from_pretrained(
        real / "qwen2.5", **tiny.SMALL, num_key_value_heads=2, layer_types=["full_attention"] * 2
    )
    assert config.pad_token_id is None
    transformers.Qwen2ForCausalLM(config).save_pretrained("qwen")
    transformers.AutoTokenizer.from_pretrained(real / "qwen2.5").save_pretrained("qwen")
    fields = {"text": {"column": "sentence"}, "label": {}}
    run = sennit.train(
        language_config("classify", "./qwen", real / "sst2/dev.tsv", data__fields=fields, trainer__batch_size=8)
    )
    rows, predictor = list(read(real / "sst2/dev.tsv"))[:8], sennit.load(run)
    assert [each["proba"] for each in predictor.predict(rows)] == pytest.approx(
        [each["proba"] for each in predictor.predict(rows, batch_size=1)], abs=1e-5
    )


@pytest.mark.parametrize(
    ("data", "flags", "task", "fields"),
    [
        ("fashion", ["--label", "articleType"], "classify", ["image", "text", "number", "category", "label"]),
        ("vqa_rad", [], "vqa", ["image", "text", "answers"]),
        ("coco", [], "contrastive", ["image", "text"]),
        ("aclImdb", [], "classify", ["text", "label"]),
        ("sst2", [], "classify", ["text", "label"]),
        ("grid", ["--label", "command"], "classify", ["video", "audio", "category", "label"]),
        ("formats/webdataset/cc12m-train-0000.tar", [], "contrastive", ["image", "text"]),
        *((f"chat/{name}", [], "sft", ["chat"]) for name in ("dolly.jsonl", "oasst_zh.json", "self_instruct.jsonl")),
    ],
)
@pytest.mark.hub
def test_init_writes_a_config_that_loads(real, cli, data, flags, task, fields):
    status, out, err = cli("init", real / data, *flags)
    assert (status, f"task: {task}" in out) == (0, True), err
    assert list(sennit.show("config.yaml")["samples"][0]["fields"]) == fields
