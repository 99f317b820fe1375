"""Twins stay twins, a stream's own generators are left alone, and no kind of generator repeats without a sign."""

import copy
import logging
import random
import types

import numpy as np
import pytest
from support import one_pass

import feedline as fl

pytestmark = pytest.mark.usefixtures("warm_start")

MODULE_TWINS = np.random.default_rng(7), np.random.default_rng(7)

any_workers = pytest.mark.parametrize("workers", [0, 2])


def two_epochs(pipeline, workers):
    with fl.Loader(pipeline, seed=0, workers=workers) as loader:
        return [*loader, *loader]


def draws_of(function, count=16):
    """Two epochs of them, which must be the same with workers and without."""
    pipeline = fl.source(range(count)).map(lambda _: function())
    draws = two_epochs(pipeline, 0)
    assert two_epochs(pipeline, 2) == draws
    return draws


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_twins_draw_alike_and_others_do_not(make):
    first, second, other = make(7), make(7), make(8)
    first.random(), second.random()
    third = copy.deepcopy(first)
    draws = draws_of(lambda: (first.random(), second.random(), third.random(), other.random()))
    assert all(a == b == c != d for a, b, c, d in draws)
    assert len(set(np.ravel(draws))) == 2 * len(draws)


def test_twins_in_a_module_and_in_what_per_worker_makes():
    held = np.random.default_rng(7)
    image = fl.per_worker(lambda: types.SimpleNamespace(rng=np.random.default_rng(7), own=random.Random(1)))
    mask = fl.per_worker(lambda: types.SimpleNamespace(own=random.Random(1)))
    strangers = [fl.per_worker(lambda seed=seed: random.Random(seed)) for seed in (2, 3)]

    def draw():
        twins = {held.random(), image.rng.random(), MODULE_TWINS[0].random(), MODULE_TWINS[1].random()}
        late_twins = {image.own.random(), mask.own.random()}
        return (*twins, *late_twins, *(stranger.random() for stranger in strangers))

    draws = draws_of(draw)
    assert np.shape(draws) == (32, 4) and len(set(np.ravel(draws))) == 32 * 4


def test_twins_that_an_object_makes_anew_when_it_is_unpickled_are_reseeded():
    class Flip:
        def __init__(self):
            self.rng = random.Random(1)

        def __setstate__(self, state):
            vars(self).update(state, rng=random.Random(1))

    image, mask = Flip(), Flip()
    draws = draws_of(lambda: (image.rng.random(), mask.rng.random()))
    assert all(a == b for a, b in draws) and len(set(draws)) == len(draws)


def test_monai_keeps_an_image_with_its_mask():
    transforms = pytest.importorskip("monai.transforms")
    on_image, on_mask = (
        transforms.Compose([transforms.RandSpatialCrop(4), transforms.RandFlip(0.5)]).set_random_state(seed=1)
        for _ in range(2)
    )
    picture = np.arange(4096.0).reshape(1, 64, 64)
    pipeline = fl.source(range(16)).map(lambda _: tuple(float(each(picture)[0, 0, 0]) for each in (on_image, on_mask)))
    corners = two_epochs(pipeline, 0)
    assert all(image == mask for image, mask in corners) and len(set(corners)) > 24


def test_a_generator_in_a_class_of_an_installed_library_does_not_repeat(run_script, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "augmenter.py").write_text(
        "import numpy\n"
        "class Randomizable:\n"
        "    R = numpy.random.RandomState()\n"
        "class Noise(Randomizable):\n"
        "    def __call__(self, _):\n"
        "        return self.R.rand()\n"
    )
    run_script("""
        import sys
        sys.path.append(sys.path[0] + "/site-packages")
        import augmenter, feedline as fl

        pipeline = fl.source(range(32)).map(augmenter.Noise())
        inline, parallel = (list(fl.Loader(pipeline, seed=0, workers=workers)) for workers in (0, 2))
        assert inline == parallel and len(set(inline)) == 32
    """)


def test_bit_generators_and_seed_sequences_do_not_repeat():
    bits, sequence, twin = np.random.PCG64(0), np.random.SeedSequence(0), np.random.SeedSequence(0)

    def draw():
        spawned, spawned_by_twin = (np.random.default_rng(each.spawn(1)[0]).random() for each in (sequence, twin))
        assert spawned == spawned_by_twin
        assert np.random.default_rng(sequence).random() == np.random.default_rng(0).random()  # a fixed seed stays one
        return np.random.Generator(bits).random(), spawned

    assert len(set(np.ravel(draws_of(draw)))) == 64
    assert (bits.state, sequence.state) == (np.random.PCG64(0).state, np.random.SeedSequence(0).state)


@any_workers
def test_a_seed_for_each_sample_is_data_until_it_spawns(workers):
    seeds = np.random.SeedSequence(0).spawn(400)
    pipeline = fl.source(range(399, 390, -1)).map(lambda index: np.random.default_rng(seeds[index]).random())
    assert two_epochs(pipeline, workers) == [np.random.default_rng(seed).random() for seed in seeds[:390:-1]] * 2
    with pytest.raises(fl.FeedlineError, match=r"SeedSequence.*random_map"):
        one_pass(fl.source([399]).map(lambda index: len(seeds[index].spawn(2))), workers=workers)


def test_opencv_does_not_repeat():
    cv2 = pytest.importorskip("cv2")

    def draw():
        return cv2.randn(np.zeros((1, 1)), 0, 1).item() + cv2.randn(np.zeros((1, 1)), 0, 1000).item()

    assert len(set(draws_of(draw))) == 32
    pipeline = fl.stream(lambda _: (draw() for _ in range(150)), shards=2).map(lambda x: (x, draw()))
    draws = two_epochs(pipeline, 0)
    assert two_epochs(pipeline, 2) == draws and len(set(np.ravel(draws))) == 1200


def test_a_jax_key_that_is_split_and_stored_is_named(run_script):
    pytest.importorskip("jax")
    script = run_script("""
        import jax, feedline as fl

        class Noise:
            def __init__(self, key):
                self.noise_key = key

            def __call__(self, index):
                self.noise_key, key = jax.random.split(self.noise_key)
                return float(jax.random.uniform(key))

        def with_a_global(index):
            global key
            key, _ = jax.random.split(key)

        key = jax.random.PRNGKey(0)
        late = fl.per_worker(lambda: Noise(jax.random.key(0)))
        with fl.Loader(fl.source([0]).map(lambda _: jax.__name__), workers=1) as keeps_jax_imported:
            list(keeps_jax_imported)
            for function, workers in [(Noise(jax.random.key(0)), 1), (with_a_global, 0), (late, 0)]:
                try:
                    list(fl.Loader(fl.source(range(4)).map(function), workers=workers))
                except fl.FeedlineError as error:
                    print(error)
        for _ in fl.Loader(fl.source(range(4)).map(lambda i: jax.random.fold_in(key, i).tolist()), workers=0):
            key, _ = jax.random.split(key)
    """)
    first, second, third = script.stdout.splitlines()
    assert "noise_key`" in first and "`key`" in second and "noise_key`" in third and "random_map" in first


@any_workers
@pytest.mark.parametrize("late", [False, True], ids=["held", "per_worker"])
def test_a_stream_finds_its_own_generator_as_it_was_left(late, workers, caplog):
    def make():
        return np.random.default_rng(3)

    rng = fl.per_worker(make) if late else make()
    pipeline = fl.stream(lambda: (rng.random() for _ in range(150))).map(lambda x: (x, rng.random()))
    with caplog.at_level(logging.WARNING):
        from_stream, from_map = zip(*two_epochs(pipeline, workers))
    assert list(from_stream) == make().random(150).tolist() * 2
    assert len({*from_stream, *from_map}) == 450


def test_a_stream_whose_draws_repeat_is_named(caplog):
    rng = np.random.default_rng(3)

    def shuffled_rows():
        yield from rng.permutation(9)

    def fixed_split():
        yield from copy.deepcopy(rng).permutation(9)

    for function in (shuffled_rows, fixed_split):
        two_epochs(fl.stream(function), 0)
    assert ["shuffled_rows" in message for message in caplog.messages] == [True]


def test_an_order_with_a_generator_of_its_own_is_new_in_each_epoch():
    rng = np.random.default_rng(3)
    keys = two_epochs(fl.source(range(30), order=lambda epoch, _: rng.permutation(30).tolist()), 0)
    assert keys[:30] != keys[30:]


@any_workers
def test_a_hugging_face_stream_keeps_its_split(workers):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"n": range(64)}).to_iterable_dataset(num_shards=4).shuffle(1, buffer_size=32)
    for part in (rows.take(8), rows.skip(8)):
        assert two_epochs(fl.stream(lambda part=part: part), workers) == list(part) * 2


@any_workers
def test_the_draws_that_saved_states_resume_on_stay_as_they_were(workers):
    own = [np.random.default_rng(1), np.random.RandomState(2), random.Random(3)]
    script = {}
    exec("make = lambda: types.SimpleNamespace(rng=np.random.default_rng(4))", globals(), script)  # its line counts
    late = fl.per_worker(script["make"])

    def draw(_):
        return [int(1e6 * each.random()) for each in (random, np.random, *own, late.rng, own[0].spawn(1)[0])]

    drawn_by_0_3_0 = [[248007, 453280, 267702, 624797, 645905, 699077, 340208]]
    assert one_pass(fl.source([0]).map(draw), seed=0, workers=workers) == drawn_by_0_3_0


def test_a_release_of_keras_that_has_moved_a_name_is_named(run_script):
    script = run_script("""
        import sys, types, feedline as fl

        def pretend(name, **attributes):
            sys.modules[name] = types.ModuleType(name)
            vars(sys.modules[name]).update(attributes)

        def run():
            try:
                list(fl.Loader(fl.source([0]).map(lambda x: x), workers=0))
            except fl.FeedlineError as error:
                print(error)

        pretend("keras", __version__="9.1")
        run()
        pretend("keras.src.random.seed_generator", SeedGenerator=type("SeedGenerator", (), {}))
        run()
    """)
    module, method = script.stdout.splitlines()
    assert "seed_generator`, which keras 9.1" in module and "`next`, which keras 9.1" in method


def drawn_from_a_stream():
    yield random.random()


WATCHED = {
    "python": lambda _: random.random(),
    "numpy": lambda _: np.random.rand(),
    "own": lambda _: MODULE_TWINS[0].random(),
    "spawned": lambda _: MODULE_TWINS[0].spawn(1)[0].random(),
    "unseeded numpy": lambda _: np.random.default_rng().random(),
    "unseeded python": lambda _: random.Random().random(),
    "per_worker": lambda _, rng=fl.per_worker(lambda: random.Random(0)): rng.random(),  # noqa: B008
}


@pytest.mark.parametrize("workers", [0, fl.Threads(2), 1], ids=["inline", "threads", "processes"])
@pytest.mark.parametrize("kind", [*WATCHED, "stream", "opencv"])
def test_a_cache_refuses_a_function_that_draws(kind, workers):
    if kind == "stream":
        pipeline = fl.stream(drawn_from_a_stream)
    elif kind == "opencv":
        cv2 = pytest.importorskip("cv2")
        pipeline = fl.source(range(9)).map(lambda _: cv2.randn(np.zeros((1, 1)), 0, 1))
    else:
        pipeline = fl.source(range(9)).map(WATCHED[kind])
    with pytest.raises(ValueError, match="cache"):
        one_pass(pipeline.cache(), workers=workers)
