"""checkup on pairs from real reviews, with a pretrained next-sentence head and with an untrained one."""

import pytest
import transformers as hf

import sennit
from sennit.data import Loader, SentencePairsField

pytestmark = [pytest.mark.hub, pytest.mark.data]
NAME = "google/bert_uncased_L-2_H-128_A-2"


@pytest.mark.parametrize(("pretrained", "evidence"), [(True, "own head"), (False, "rare words")])
def test_inverted_labels_are_told_from_right_ones(real, pretrained, evidence):
    tokenizer, model = hf.AutoTokenizer.from_pretrained(NAME), hf.BertForPreTraining.from_pretrained(NAME)
    model = model if pretrained else hf.BertForPreTraining(model.config)
    reviews = [{"text": file.read_text()} for file in sorted((real / "aclImdb/train/pos").iterdir())[:300]]
    loader = Loader(reviews, {"text": SentencePairsField(tokenizer=NAME, max_length=96)}, 32, shuffle=True)
    right = [dict(batch) for batch in loader]
    inverted = [batch | {"next_sentence_label": 1 - batch["next_sentence_label"]} for batch in right]
    assert sennit.checkup(model, tokenizer, right).findings == []
    [finding] = sennit.checkup(model, tokenizer, inverted).findings
    assert (finding.code, evidence in finding.message) == ("next-sentence-inverted", True)
