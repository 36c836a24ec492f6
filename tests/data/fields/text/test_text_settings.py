"""Each setting of the fields that tokenise acts or is refused, and no row's content ends a run."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import sennit
from sennit.data import ChatField, Loader, SentencePairsField, TextField, read
from sennit.data.fields.text.tokenizer import Tokenizer
from sennit.data.sample import Sample
from tests import tiny
from tests.helpers import classify_config, picture, refused, write_rows


def talk(question="what", answer="good cat", **more):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}], **more}


def first(rows, field):
    return next(iter(Loader(rows, {"text": field}, 64, max_bad_rows=0, workers=0)))


def seeing(models, **options):
    return ChatField(tokenizer=models.llava, processor=models.llava, **options)


def test_a_tokenizer_outlives_its_cache_entry(models, cold_cache, tmp_path):
    tokenizer = Tokenizer.load(models.llama)
    pieces = SentencePairsField(tokenizer=None)
    first([{"text": "A cat. A dog."}, {"text": "No. Yes."}], pieces)
    shutil.rmtree(cold_cache)
    sent = pickle.loads(pickle.dumps(tokenizer))
    sent.save(tmp_path / "saved")
    expected = tiny.byte_tokenizer()("a red cat").input_ids
    assert sent.whole.encode("a red cat").ids == sent.full("a red cat").input_ids == expected
    assert Tokenizer.load(str(tmp_path / "saved")).fingerprint == tokenizer.fingerprint
    assert first([{"text": "a dog"}], pieces.for_prediction())["input_ids"].shape == (1, 4)


@sennit.register("clear_tokenizers")
class ClearTokenizers(sennit.Callback):
    def on_step(self, step):
        shutil.rmtree("cache/tokenizer", ignore_errors=True)


def test_a_run_is_saved_after_its_tokenizer_has_left_the_cache(memes, cold_cache):
    sennit.train(classify_config(memes, trainer__steps=2), "trainer.callbacks=[{type: clear_tokenizers}]")
    assert sennit.evaluate("run")


def test_a_sources_max_length_holds_for_that_source_alone(models):
    path = write_rows("rows.jsonl", [{"text": "a cat " * 9}])
    field = TextField(tokenizer=models.bert, max_length=12)
    batch = first([read(path, fields={"text": {"max_length": 6}}), read(path)], field)
    assert batch["attention_mask"].sum(1).tolist() == [6, 12]


def test_a_source_cannot_have_its_own_vocabulary(models):
    path = write_rows("rows.jsonl", [{"text": "a cat"}])
    for changes in ({"tokenizer": models.llama}, {"add_tokens": ["<new>"]}):
        sources = [read(path), read(path, fields={"text": changes})]
        refused("config-value", first, sources, TextField(tokenizer=models.bert))
    first([read(path), read(path, fields={"text": {"tokenizer": models.roberta}})], TextField(tokenizer=models.bert))


def test_settings_with_nothing_to_act_on_are_refused(models, caplog):
    rows = [talk(q="why", a="no", text="A cat. A dog.")]
    for field in (
        ChatField("messages", tokenizer=models.llama, prompt="q", response="a"),
        ChatField(["messages", "q"], tokenizer=models.llama),
        ChatField(tokenizer=models.llama, response="a"),
        ChatField(tokenizer=models.llama, processor_options={"do_resize": False}),
        SentencePairsField(tokenizer=models.bert, mask="none", mask_rate=0.5),
        SentencePairsField(["text", "q"], tokenizer=models.bert),
    ):
        refused("config-value", first, rows, field)
    first(rows, seeing(models, processor_options={"do_normalise": False}))
    assert "do_normalize" in caplog.text


def test_chat_settings_act(models, caplog):
    named = first(
        [{"question": "why", "answer": "no", "best": "yes"}], ChatField(tokenizer=models.llama, response="best")
    )
    assert torch.equal(named["labels"], first([talk("why", "yes")], ChatField(tokenizer=models.llama))["labels"])
    field = seeing(models, add_tokens=["<new>"], processor_options={"do_normalize": False})
    batch = first([talk("a <new>", "no <new>", image=picture("a.jpg"))], field)
    assert (batch["input_ids"] == field.tokenizer.whole.token_to_id("<new>")).sum() == 2
    assert batch["pixel_values"].min() >= 0
    assert not caplog.records
    first([talk(photo="a.jpg")], seeing(models, images="photos"))
    assert 'did you mean "photo"?' in caplog.text


def test_written_pairs_are_read_as_people_write_them(models):
    rows = [{"first": "a cat", "second": 7, "next_sentence_label": label} for label in ("1.0", 0)]
    assert first(rows, SentencePairsField(tokenizer=models.bert))["next_sentence_label"].tolist() == [1, 0]
    rows[1]["next_sentence_label"] = "next"
    assert refused("cell-type", first, rows, SentencePairsField(tokenizer=models.bert)).line == 2


def test_a_placeholder_in_the_text_makes_a_bad_row(models, tmp_path):
    from transformers import AutoProcessor, LlavaProcessor

    llava = AutoProcessor.from_pretrained(models.llava)
    tokenizer = tiny.byte_tokenizer(None, special=("<|im_start|>", "<|im_end|>", "<|image_pad|>"))
    template = llava.chat_template.replace("<image>", "<|image_pad|>")
    options = {"patch_size": 8, "chat_template": template, "image_token": "<|image_pad|>"}
    LlavaProcessor(llava.image_processor, tokenizer, **options).save_pretrained(tmp_path / "other")
    image = picture("a.jpg")
    rows = [
        talk(image=image),
        talk("what is <|image_pad|>", image=image),
        talk(answer="a <|image_pad|>"),
        {"text": "a <|image_pad|>"},
    ]
    field = ChatField(tokenizer="other", processor="other")
    loader = Loader(rows, {"chat": field}, 8, max_bad_rows=3, workers=0)
    assert [batch.ids for batch in loader] == [[0]]
    assert [(found.code, "<|image_pad|>" in found.message) for found in loader.skipped] == [("chat-images", True)] * 3


def test_what_a_processor_or_a_layout_cannot_take_makes_a_bad_row(models):
    image = picture("a.jpg")
    field = seeing(models, processor_options={"image_mean": [0.5, 0.5]})
    assert "processor refuses" in refused("chat-images", first, [talk(image=image)], field).message
    assert "plain text" in refused("chat-images", first, [{"text": "a cat", "image": image}], seeing(models)).message
    for row in ({"instruction": "a", "instances": ["b"]}, {"instruction": "a", "output": "b", "history": 5}):
        refused("cell-type", first, [row], ChatField(tokenizer=models.llama))
    row = talk()
    row["messages"][0]["name"] = "half an emoji \ud83d"
    first([row], ChatField(tokenizer=models.llama, template=tiny.CHATML.replace("m.role", "m.name")))


@pytest.mark.parametrize("images", [None, "images/{images}.jpg"])
def test_the_names_of_a_chats_images_need_no_file(images):
    source = read(write_rows("data/rows.jsonl", [talk(images=["a", "b"]), talk(images="b"), talk(), talk(images=[])]))
    field = ChatField(images=images)
    (a, b), *others = (field.files(Sample(0, source, row)) for row in range(4))
    assert (a != b, others, source.folder(0) in a) == (True, [[b], [], []], False)


def test_images_held_as_objects_are_named_by_their_pixels():
    black, white = np.zeros((4, 4, 3), np.uint8), Image.new("RGB", (4, 4), "white")
    source = read([talk(image=image) for image in (black, [black.copy(), white], float("nan"))])
    one, two, none = (ChatField().files(Sample(0, source, row)) for row in range(3))
    assert (one[0] == two[0], two[0] == two[1], none) == (True, False, [])
