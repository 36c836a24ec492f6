"""checkup on pairs from real reviews, with a pretrained next-sentence head and with an untrained one."""

import pytest
import transformers as hf

import sennit
from sennit.data import Loader, SentencePairsField
from tests import tiny

pytestmark = [pytest.mark.hub, pytest.mark.data]
NAME = "google-bert/bert-base-uncased"


@pytest.mark.parametrize(("pretrained", "evidence"), [(True, "own head"), (False, "rare words")])
def test_inverted_labels_are_told_from_right_ones(real, pretrained, evidence):
    tokenizer, kind = hf.AutoTokenizer.from_pretrained(NAME), hf.BertForPreTraining
    model = kind.from_pretrained(NAME) if pretrained else kind(hf.BertConfig(**tiny.SMALL))
    reviews = [{"text": file.read_text()} for file in sorted((real / "aclImdb/train/pos").iterdir())[:300]]
    loader = Loader(reviews, {"text": SentencePairsField(tokenizer=NAME, max_length=96)}, 8, shuffle=True)
    right = [dict(batch) for batch in loader]
    inverted = [batch | {"next_sentence_label": 1 - batch["next_sentence_label"]} for batch in right]
    assert sennit.checkup(model, tokenizer, right).findings == []
    [finding] = sennit.checkup(model, tokenizer, inverted).findings
    assert (finding.code, evidence in finding.message) == ("next-sentence-inverted", True)
