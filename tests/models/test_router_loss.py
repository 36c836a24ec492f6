"""A mixture of experts gets the loss that transformers gives the whole step as one batch."""

import pytest
import transformers as hf

import sennit
from sennit.models.unpadded.routes import Route
from tests.helpers import assert_same, curve, experiment, first_batch, gradients, language_config, write_chats

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


def balanced(models, **changes):
    return language_config("sft", models.mixture, write_chats("chats.jsonl"), model__config=BALANCED, **changes)


@pytest.mark.parametrize("route", ["auto", "padded", "alone"])
def test_loss_and_gradients_are_those_of_transformers_however_the_step_is_cut(models, route):
    built = experiment(balanced(models, data__layout="auto" if route == "auto" else "padded"))
    reference = hf.AutoModelForCausalLM.from_pretrained(models.mixture, **BALANCED)
    output = reference(**first_batch(built))
    output.loss.backward()
    expected = {f"backbone.model.{name}": weight.grad for name, weight in reference.named_parameters()}
    assert output.aux_loss > 1
    for micro in (6, 4, 1):
        verdicts = built.model.backbone.packed_body.verdicts
        verdicts |= dict.fromkeys(verdicts, Route.ALONE) if route == "alone" else {}
        assert_same(gradients(built, micro, training=True), (output.loss.item(), expected))
    assert built.model.runs_packed == (route == "auto")


def test_a_run_logs_it_and_can_be_used(models):
    changes = {"trainer__steps": 2, "trainer__check": True, "trainer__activation_checkpointing": True}
    sennit.train(balanced(models, **changes))
    parts = zip(curve("run", "token_loss"), curve("run", "router_loss"), strict=True)
    assert curve("run") == pytest.approx(list(map(sum, parts)))
    assert len(sennit.load("run").predict([{"prompt": "a"}, {"prompt": "the cat sat"}], max_new_tokens=3)) == 2
    assert hf.AutoConfig.from_pretrained(sennit.export("run", "exported")).output_router_logits


def test_a_config_without_it_is_named(models, caplog):
    with caplog.at_level("INFO", "sennit"):
        built = experiment(language_config("sft", models.mixture, write_chats("chats.jsonl")))
    assert "output_router_logits: true" in caplog.text
    expected = hf.AutoModelForCausalLM.from_pretrained(models.mixture)(**first_batch(built)).loss.item()
    assert gradients(built)[0] == pytest.approx(expected)
