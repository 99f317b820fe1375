"""Generators that the user's code makes during a pass."""

import copy
import functools
import os
import random

import numpy as np
import pytest
from support import one_pass

import feedline as fl


def lazy(make):
    class Augment:
        rng, seed = None, 42

        def __call__(self, _):
            if self.rng is None:
                self.rng = make(self.seed)
            return self.rng.random()

    return Augment()


def with_cached_property():
    class Augment:
        @functools.cached_property
        def rng(self):
            return np.random.default_rng(0)

        def __call__(self, _):
            return self.rng.random()

    return Augment()


def with_cache():
    rng = functools.cache(lambda: np.random.default_rng(7))
    return lambda _: rng().random()


def with_many_draws():
    rng = functools.cache(lambda: np.random.RandomState(7))
    return lambda _: rng().rand(100_000).mean()


FIXED = [functools.partial(lazy, make) for make in (np.random.default_rng, np.random.RandomState, random.Random)]
COMPUTED = [
    functools.partial(lazy, lambda _: random.Random(os.getpid())),  # which a worker keeps from epoch to epoch
    functools.partial(lazy, lambda seed: np.random.default_rng(seed << 100)),
    functools.partial(lazy, lambda seed: copy.deepcopy(random.Random(seed + 1))),
]


@pytest.mark.parametrize("make", [*FIXED, *COMPUTED, with_cached_property, with_cache, with_many_draws])
def test_one_with_a_seed_is_named(make):
    with pytest.raises(fl.FeedlineError, match=r"made on first use with a seed.*__init__"):
        one_pass(fl.source(range(16)).map(make()).batch(2), workers=1)
    assert len(set(one_pass(fl.source(range(16)).map(make()), workers=0))) == 16


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_it_is_named_in_forked_workers():
    with pytest.raises(fl.FeedlineError, match=r"`Augment\.rng`"):
        one_pass(fl.source(range(16)).map(FIXED[0]()).batch(2), workers=fl.Forked(1))


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_one_without_a_seed_is_reseeded(make):
    with fl.Loader(fl.source(range(9)).map(lazy(lambda _: make())).batch(1), workers=1) as loader:
        draws = [batch.item() for _ in range(2) for batch in list(loader)[1:]]
    assert len(set(draws)) == 16


def test_one_that_each_sample_seeds_is_left_alone():
    class Noise:
        kept = None

        def __call__(self, index):
            self.kept = self.kept or random.Random(0)
            self.kept.seed(index)
            self.fresh = np.random.default_rng(index)
            return self.kept.random() + self.fresh.random()

    batches = one_pass(fl.source(range(20)).map(Noise()).batch(2), workers=1)
    assert np.concatenate(batches).tolist() == list(map(Noise(), range(20)))


def test_one_that_a_stream_keeps_is_left_alone():
    class Rows:
        def read(self):
            self.rng = np.random.default_rng(0)
            return (self.rng.random() for _ in range(300))

        def convert(self, value):
            return float(value)

    rows = Rows()
    assert one_pass(fl.stream(rows.read).map(rows.convert), workers=1) == list(Rows().read())
