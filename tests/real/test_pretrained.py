"""Published figures, through pretrained models."""

import pytest
from transformers import AutoTokenizer

import sennit
from sennit.data import Loader, TextField, read
from tests.helpers import write_rows

pytestmark = [pytest.mark.data, pytest.mark.hub]


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_distilbert_gets_the_sst2_score_of_its_model_card(real, layout):
    name = "model.name=distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    found = sennit.evaluate(
        "sst2", f"data.root={real}/sst2", "data.train=null", name, f"data.layout={layout}", "trainer.precision=fp32"
    )
    assert (found["rows"], round(found["metrics"]["accuracy"] * 872)) == (872, 794)


def test_bert_predicts_our_next_sentences(real):
    rows = write_rows("some.jsonl", list(read(real / "aclImdb/test"))[::25])
    found = sennit.evaluate("imdb-bert", "data.train=null", f"data.val={rows}")
    # These 480 pairs have a standard error of 0.02 around the 0.63 of docs/results.md. Inverted labels would give 0.37.
    assert found["metrics"]["nsp_accuracy"] > 0.57
    assert found["metrics"]["mlm_accuracy"] > 0.45


def test_siglips_tokens_are_those_of_its_own_tokenizer(real):
    theirs = AutoTokenizer.from_pretrained("google/siglip-base-patch16-224")
    rows = list(read(real / "coco/captions_val.json"))
    expected = theirs([row["text"] for row in rows], padding="max_length")["input_ids"]
    for given in (theirs, theirs.name_or_path):
        (batch,) = Loader(rows, {"text": TextField(tokenizer=given, padding="max_length")}, len(rows))
        assert batch["input_ids"].tolist() == expected


def test_siglip_matches_transformers_on_coco(real):
    found = sennit.evaluate("coco-retrieval", f"data.root={real}/coco", "data.train=null", "trainer.precision=fp32")[
        "metrics"
    ]
    assert [found["text_to_image_r1"], found["image_to_text_r1"]] == pytest.approx([0.906, 0.96], abs=0.0101)


def test_the_vqa_rad_recipe(real):
    run = sennit.train("vqa-rad", f"data.root={real}/vqa_rad", "trainer.precision=fp32")
    found = sennit.evaluate(run.path)
    assert (found["split"], found["rows"]) == ("test", 451)
    assert found["metrics"]["vqa_accuracy"] == run.metrics["test"]["vqa_accuracy"] >= 0.68
