"""Every architecture that can be built small gives transformers' results on each row alone, or is refused by cause."""

import contextlib
import functools
import gc
import re
import tempfile
from collections import Counter

import pytest
import transformers

from tests.helpers import ROOT
from tests.models.sweep.checkpoints import architectures
from tests.models.sweep.comparison import ALONE, PLAIN, REFUSED, SHORTCUTS, UNBUILT, outcome

CAUSAL, MASKED, CLASSIFIER, WITH_IMAGES = KINDS = (
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModelForSequenceClassification",
    "AutoModelForImageTextToText",
)
EQUAL = (SHORTCUTS, PLAIN, ALONE)
CAUSES = (
    "sees the later tokens|is an encoder-decoder|has no table of token embeddings|outputs for a row of"
    "|has a `generate` of its own|the processor changes its tokens"
)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """Some architectures ask the hub for kernels or for a part's config."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@functools.cache
def swept(auto, model_type):
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            return outcome(auto, model_type)
    finally:
        if swept.cache_info().misses % 20 == 0:  # Hooks tie a model into cycles. Collecting costs as much as a model.
            gc.collect()


@pytest.mark.parametrize(
    ("auto", "model_type", "expected"),
    [
        (CAUSAL, "llama", SHORTCUTS),
        (CAUSAL, "opt", PLAIN),  # Its head calls the decoder, and not the body around it.
        (CAUSAL, "llama4_text", PLAIN),
        (CAUSAL, "mistral", SHORTCUTS),  # Its window rules out packing, and not a narrowed head.
        (CAUSAL, "deepseek_v32", ALONE),
        (CAUSAL, "blenderbot", PLAIN),  # It cannot generate with a cache.
        (CAUSAL, "xlnet", REFUSED),
        (MASKED, "albert", SHORTCUTS),
        (MASKED, "convbert", ALONE),
        (CLASSIFIER, "albert", PLAIN),
        (CLASSIFIER, "xlnet", ALONE),
        (WITH_IMAGES, "molmo2", SHORTCUTS),  # In training it insists on token types, also for text.
        (CLASSIFIER, "doge", ALONE),  # Padding changes some of its rows, and none of those that a trial takes.
    ],
)
def test_an_unusual_architecture_takes_the_fastest_route_that_is_right(auto, model_type, expected):
    assert swept(auto, model_type).result == expected


@pytest.mark.slow
@pytest.mark.parametrize(("auto", "model_type"), architectures())
def test_an_architecture_equals_transformers_or_is_refused_by_cause(auto, model_type):
    found = swept(auto, model_type)
    if found.result == UNBUILT:
        pytest.skip(found.detail)
    assert found.result in EQUAL or re.search(CAUSES, found.detail), found.detail


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama4", "llava", "gemma3", "idefics3", "qwen3_vl_moe", "mistral3", "mllama"])
def test_a_well_known_vision_language_model_is_swept_with_images(model_type):
    found = swept(WITH_IMAGES, model_type)
    assert found.result in EQUAL
    assert found.has_images


@pytest.mark.slow
def test_the_docs_give_the_totals():
    page = (ROOT / "docs/architectures.md").read_text()
    if f"transformers {transformers.__version__}" not in page:
        pytest.skip("the totals are those of another version of transformers")
    outcomes = {key: swept(*key) for key in architectures()}
    counts = Counter((auto, found.result) for (auto, _), found in outcomes.items())
    results = (*EQUAL, REFUSED, UNBUILT)
    rows = [[f"`{auto}`", *(counts[auto, result] for result in results)] for auto in KINDS]
    rows.append(["All", *(sum(counts[auto, result] for auto in KINDS) for result in results)])
    table = "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
    with_images = sum(found.has_images and found.result in EQUAL for found in outcomes.values())
    totals = f"{table}\n\nOf the equal ones, {with_images} were given images."
    assert totals in page, totals
