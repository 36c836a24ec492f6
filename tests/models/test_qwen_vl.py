"""Qwen's vision-language models count positions along three axes, and take images of any size."""

import pytest
import torch
import transformers
from PIL import Image

import sennit
from sennit.batch import IGNORE
from tests.helpers import curve, experiment, gradients, language_config, picture, write_rows
from tests.models.sweep.checkpoints import save_small

ROWS = [
    {"prompt": "what is it", "response": "a red cat on a mat", "sizes": []},
    {"prompt": "why", "response": "a dog", "sizes": [(84, 56)]},
    {"prompt": "hello", "response": "hello cat", "sizes": []},
    {"prompt": "what is the thing", "response": "the good film", "sizes": [(64, 140), (96, 64)]},
]


@pytest.fixture(scope="module", params=["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    assert save_small("AutoModelForImageTextToText", request.param, folder).takes_images
    return str(folder)


@pytest.fixture
def rows():
    return [
        {
            "prompt": row["prompt"],
            "response": row["response"],
            "images": [picture(f"{n}-{at}.png", size=size, seed=n + at) for at, size in enumerate(row["sizes"])],
        }
        for n, row in enumerate(ROWS)
    ]


def inputs_of(processor, row, with_answer):
    """Makes one row's inputs with transformers alone."""
    content = [{"type": "image"}] * len(row["images"]) + [{"type": "text", "text": row["prompt"]}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    text += f"{row['response']}<|im_end|>" if with_answer else ""
    return processor(text=[text], images=[Image.open(path) for path in row["images"]] or None, return_tensors="pt")


@pytest.mark.slow
def test_mixed_rows_train_with_the_loss_and_gradients_of_transformers(folder, rows):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    total = count = 0
    for row in rows:
        inputs = inputs_of(processor, row, with_answer=True)
        labels = inputs["input_ids"].clone()
        labels[:, : inputs_of(processor, row, with_answer=False)["input_ids"].shape[1]] = IGNORE
        trained = (labels != IGNORE).sum()
        total, count = total + trained * oracle(**inputs, labels=labels).loss, count + trained
    (expected := total / count).backward()
    wanted = {f"backbone.model.{name}": weight.grad for name, weight in oracle.named_parameters()}

    config = language_config("sft", folder, write_rows("rows.jsonl", rows), trainer__batch_size=4, trainer__steps=10)
    built = experiment(config)
    for micro in (4, 1):
        loss, found = gradients(built, micro, count=4, training=True)
        assert loss == pytest.approx(expected.item(), abs=1e-5)
        torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-5)
    assert (
        min(route for kind, route in built.model.backbone.packed_body.verdicts.items() if any(kind.media)).name
        == "PACKED"
    )

    run = sennit.train(config, "trainer.check=true")
    losses = curve(run.path)
    assert losses[0] == pytest.approx(expected.item(), abs=1e-4)
    assert losses[-1] < losses[0]

    sennit.export(run.path, "tuned")
    tuned = transformers.AutoModelForImageTextToText.from_pretrained("tuned")
    answers = []
    for row in rows:
        inputs = inputs_of(processor, row, with_answer=False)
        ids = tuned.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.decode(ids, skip_special_tokens=True).strip())
    prompts = write_rows("prompts.jsonl", [{"prompt": row["prompt"], "images": row["images"]} for row in rows])
    assert any(answers)
    assert [result["response"].strip() for result in sennit.load(run).predict(prompts, max_new_tokens=4)] == answers
