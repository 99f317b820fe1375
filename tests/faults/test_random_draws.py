"""Promise 4: the batches depend on the pipeline, the seed and the epoch alone."""

import random
import time
from random import randint
from random import random as uniform

import numpy as np
import pytest
from numpy.random import rand
from support import fingerprint, one_pass

import feedline as fl

pytestmark = pytest.mark.usefixtures("warm_start", "nothing_left")

MODULE_RNG = np.random.default_rng(0)


class Noisy:
    """Draws in every way that datasets do."""

    shared = random.Random(0)

    def __init__(self):
        self.rng, self.other = np.random.default_rng(1), np.random.default_rng(2)
        self.legacy, self.python = np.random.RandomState(0), random.Random(1)
        self.nested = {"transforms": [np.random.Generator(np.random.Philox(0))]}
        self.method = np.random.default_rng(3).random
        hidden = random.Random(2)
        self.closure = lambda: hidden.random() + 0
        self.imported = lambda: (uniform(), rand(), randint(0, 2**52) / 2**52)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        from_globals = [np.random.rand(), np.random.randn(), random.random(), random.gauss(), *self.imported()]
        own = [self.rng, self.other, self.legacy, self.python, self.nested["transforms"][0], self.shared, MODULE_RNG]
        return np.array([*from_globals, *(rng.random() for rng in own), self.method(), self.closure()])


def two_epochs(pipeline, **options):
    with fl.Loader(pipeline, **options) as loader:
        return [*loader, *loader]


@pytest.mark.parametrize(
    "pipeline",
    [
        fl.source(Noisy()).shuffle().batch(5),
        fl.source(Noisy()).repeat(2),
        fl.source(Noisy()).filter(lambda x: random.random() < 0.8).batch(3).map(lambda x: x + np.random.rand()),
        fl.stream(lambda _, noisy=Noisy(): (noisy[i][:7] for i in range(70)), shards=range(3)).batch(4),  # noqa: B008
    ],
    ids=["batched", "repeated", "filtered", "stream"],
)
def test_draws_differ_for_each_sample_and_epoch_and_not_with_the_workers(pipeline):
    expected = two_epochs(pipeline, seed=7, workers=0)
    draws = np.concatenate(expected, axis=None)
    assert len(np.unique(draws)) == len(draws) > 300
    for workers in (0, 1, 3):
        assert fingerprint(two_epochs(pipeline, seed=7, workers=workers)) == fingerprint(expected)


def test_timing_changes_nothing():
    def dawdle(sample):
        time.sleep(random.SystemRandom().random() * 0.004)
        return sample

    pipeline = fl.source(range(120)).shuffle().map(dawdle).random_map(lambda x, rng: x + rng.random())
    pipeline = pipeline.filter(lambda x: x % 1 < 0.7).shuffle(8).batch(4).random_map(lambda x, rng: rng.permutation(x))
    expected = fingerprint(one_pass(pipeline, seed=2, workers=0))
    for workers in (3, fl.Threads(3)):
        assert fingerprint(one_pass(pipeline, seed=2, workers=workers)) == expected


def test_seeds_epochs_stages_and_positions_never_share_a_draw():
    pipeline = fl.source(range(8)).random_map(lambda _, rng: [rng.random(), np.random.rand(), random.random()])
    pipeline = pipeline.random_map(lambda draws, rng: [*draws, rng.random()])
    draws = np.ravel([two_epochs(pipeline, seed=seed, workers=0) for seed in (0, 1, 2, 2**32, 2**64, 2**64 + 1)])
    assert len(set(draws)) == len(draws) == 6 * 2 * 8 * 4


def test_an_elements_generator_does_not_depend_on_the_batch_size():
    pipeline = fl.source(range(30)).shuffle().random_map(lambda x, rng: x + rng.random())
    expected = one_pass(pipeline, seed=0, workers=0)
    for size in (1, 7):
        assert np.concatenate(one_pass(pipeline.batch(size), seed=0, workers=0)).tolist() == expected


def test_without_a_seed_numpys_global_seed_decides():
    def order(seed):
        np.random.seed(seed)
        return [one_pass(fl.source(range(50)).shuffle(), workers=0) for _ in range(2)]

    first, second = order(5)
    assert first != second
    assert order(5) == [first, second] != order(6)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_callers_own_draws_are_not_disturbed(workers):
    def callers_draws(steps):
        np.random.seed(3)
        random.seed(3)
        dataset.rng = np.random.default_rng(3)
        return [(np.random.randn(), random.gauss(), dataset.rng.random()) for _ in steps]

    dataset = Noisy()
    with fl.Loader(fl.source(dataset).shuffle().batch(4), seed=0, workers=workers) as loader:
        assert callers_draws(loader) == callers_draws(range(6))


def test_the_callers_generators_are_restored_after_an_error():
    np.random.seed(3)
    with pytest.raises(ZeroDivisionError):
        one_pass(fl.source([0]).map(lambda x: float(np.random.rand()) / x), seed=0, workers=0)
    assert np.random.rand() == np.random.RandomState(3).rand()


def test_generators_spawned_from_the_datasets_own_do_not_depend_on_the_workers():
    rng = np.random.default_rng(0)
    pipeline = fl.source(range(200)).map(lambda _: rng.spawn(1)[0].random()).batch(4)
    draws = np.concatenate(two_epochs(pipeline, seed=0, workers=2))
    assert len(set(draws)) == 400
    assert draws.tolist() == np.concatenate(two_epochs(pipeline, seed=0, workers=0)).tolist()


def test_a_script_gives_the_same_batches_in_every_run(run_script):
    source = """
        import sys, numpy as np, feedline as fl
        from random import random, randint
        from numpy.random import rand

        rngs = {name: np.random.default_rng() for name in ("crop", "flip", "blur", "jitter")}
        def draw(_):
            return [random(), randint(0, 2**50), rand(), *(rngs[name].random() for name in sorted(rngs))]

        rows = list(fl.Loader(fl.source(range(12)).shuffle().map(draw), seed=0, workers=int(sys.argv[1])))
        assert len(set(np.ravel(rows))) == 12 * 7
        print(rows)
    """
    runs = [run_script(source, workers, env={"PYTHONHASHSEED": str(workers + 1)}).stdout for workers in (0, 2)]
    assert runs[0] == runs[1] != ""
