from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import sennit
from sennit.data.sampling.sets import SetMix
from tests.sets.configs import two_sets

SIZES = st.dictionaries(st.sampled_from("abcd"), st.integers(1, 60), min_size=1)


@given(SIZES, st.integers(1, 17), st.lists(st.floats(0.01, 100), min_size=4, max_size=4), st.booleans())
def test_steps_follow_one_another_and_keep_to_the_shares(sizes, batch_size, weights, by_size):
    mix = SetMix(sizes, batch_size, None if by_size else dict(zip(sizes, weights, strict=False)))
    drawn = dict.fromkeys(sizes, 0)
    for epoch in range(2):
        for step in range(mix.steps_per_epoch):
            draws = mix.draws(epoch, step)
            assert {name: part.start for name, part in draws.items()} == drawn
            assert sum(map(len, draws.values())) == min(batch_size, mix.total - step * batch_size)
            drawn = {name: part.stop for name, part in draws.items()}
            assert all(abs(drawn[name] - share * sum(drawn.values())) < 1.5 for name, share in mix.shares.items())
        assert not by_size or drawn == {name: (epoch + 1) * size for name, size in sizes.items()}


def test_a_late_step_is_reached_without_the_earlier_ones():
    draws = SetMix({"a": 3 * 10**9, "b": 10**9}, 8).draws(5, 10**8)
    assert draws == {"a": range(156 * 10**8, 156 * 10**8 + 6), "b": range(52 * 10**8, 52 * 10**8 + 2)}


@pytest.mark.parametrize(
    ("overrides", "share"),
    [
        ([], 20 / 31),
        (["mix=ratio", "sets.colour.ratio=3"], 1 / 4),
        (["mix=temperature", "mix.temperature=3"], 20 ** (1 / 3) / (20 ** (1 / 3) + 11 ** (1 / 3))),
    ],
)
def test_each_set_gets_its_share_and_goes_through_its_rows_before_it_repeats_one(memes, overrides, share):
    config = two_sets(memes, trainer__batch_size=31)
    rows = [row for step in (1, 2, 3) for row in sennit.show(config, *overrides, step=step)["samples"]]
    assert Counter(row["set"] for row in rows)["match"] == pytest.approx(93 * share, abs=1)
    ids = [row["id"] for row in rows if row["set"] == "colour"]
    assert sorted(ids[:11]) == sorted(ids[11:22]) == list(range(11))
    assert ids[:11] != ids[11:22]
