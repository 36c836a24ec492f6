"""Under fp16, a step whose gradient overflows is repeated at a lower loss scale."""

import pytest

import sennit
from sennit.training.engine import Engine
from tests.helpers import curve, refused
from tests.tasks.text_runs import text_config


@pytest.fixture
def overflow_above(monkeypatch):
    """Makes gradients infinite above a loss scale, and lists the scale of each backward pass."""
    scales, backward = [], Engine._backward

    def set_limit(limit):
        def limited(engine, loss):
            scales.append(engine.loss_scale)
            backward(engine, loss * float("inf") if engine.loss_scale > limit else loss)

        monkeypatch.setattr(Engine, "_backward", limited)
        return scales

    return set_limit


def config(precision):
    changes = {"trainer__precision": precision, "trainer__log_every": 1, "trainer__steps": 3, "optimizer__lr": 1e-3}
    return text_config(list("abc"), output=precision, model__dropout=0, **changes)


def test_an_overflowing_step_is_repeated_and_not_skipped(overflow_above):
    exact = sennit.train(config("fp32"))
    scales = overflow_above(2**12)
    run = sennit.train(config("fp16"))
    assert scales == [2**16, 2**14, 2**12, 2**12, 2**12]
    assert curve(run) == pytest.approx(curve(exact), rel=5e-3)
    assert curve(run, "grad_norm") == pytest.approx(curve(exact, "grad_norm"), rel=2e-2)


def test_a_gradient_that_overflows_at_every_scale_stops_the_run(overflow_above):
    scales = overflow_above(0)
    assert "bf16" in refused("loss-nonfinite", sennit.train, config("fp16")).fix
    assert scales == [4.0**power for power in range(8, -1, -1)]
