"""The loader's own behaviour: kinds of worker, epochs, lengths, `frozen`, `prefetch_bytes` and bad options."""

import os
import threading
import time

import numpy as np
import pytest
from support import fingerprint, one_pass, wait_until

import feedline as fl

pytestmark = pytest.mark.usefixtures("warm_start", "nothing_left")

EVERY_KIND = pytest.mark.parametrize("workers", [0, fl.Threads(2), 2], ids=["inline", "threads", "processes"])
SHUFFLED = fl.source(range(40)).shuffle().map(lambda x: x + 100)


def epochs(count, pipeline=SHUFFLED, **options):
    with fl.Loader(pipeline, **{"seed": 1, "workers": 0, **options}) as loader:
        return [list(loader) for _ in range(count)]


def noting(folder):
    """A function that leaves a new file for each call."""

    def note(sample):
        (folder / f"{sample}-{os.urandom(8).hex()}").touch()
        return sample

    return note


def calls(folder):
    return len(os.listdir(folder))


def test_each_kind_of_worker_runs_the_code_where_it_says():
    pipeline = fl.source(range(8)).map(lambda _: (os.getpid(), threading.get_ident()))
    assert set(one_pass(pipeline, workers=0)) == {(os.getpid(), threading.get_ident())}
    for process, thread in one_pass(pipeline, workers=fl.Threads(2)):
        assert process == os.getpid() and thread != threading.get_ident()
    assert os.getpid() not in {process for process, _ in one_pass(pipeline)}


@pytest.mark.parametrize("place", ["dataset", "stream", "order", "filter", "collate", "batch map"])
def test_auto_runs_no_user_code_in_this_process(place):
    here = os.getpid()

    def elsewhere(value):
        assert os.getpid() != here
        return value

    class Dataset:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return elsewhere([index + 1])

    pipeline = {
        "dataset": fl.source(Dataset()).unbatch(),
        "stream": fl.stream(lambda: elsewhere([1, 2, 3])),
        "order": fl.source(range(4), order=lambda epoch, rng: elsewhere([1, 2, 3])),
        "filter": fl.arrays(np.arange(4)).filter(elsewhere),
        "collate": fl.source(range(4)).filter(bool).batch(2, collate=elsewhere).unbatch(),
        "batch map": fl.source(range(4)).filter(bool).batch(2).map(elsewhere).unbatch(),
    }[place]
    assert one_pass(pipeline) == [1, 2, 3]


def test_the_workers_run_at_once_and_outlive_passes(tmp_path):
    def meet(_):
        (tmp_path / str(os.getpid())).touch()
        while len(os.listdir(tmp_path)) < 3:
            time.sleep(0.01)
        return os.getpid()

    with fl.Loader(fl.source(range(300)).map(meet), workers=3, timeout=30) as loader:
        first = set(loader)
        assert len(first) == 3
        assert set(loader) | set(loader) <= first


@EVERY_KIND
def test_each_pass_is_the_next_epoch(workers):
    passes = epochs(3, workers=workers)
    assert passes == epochs(3)
    assert all(sorted(samples) == list(range(100, 140)) for samples in passes)
    assert len(set(map(tuple, passes))) == 3


@EVERY_KIND
@pytest.mark.parametrize("frozen", [False, True])
def test_the_first_next_uses_up_the_epoch(workers, frozen):
    expected = epochs(6)
    with fl.Loader(SHUFFLED, seed=1, workers=workers, frozen=frozen) as loader:
        unused = iter(loader)
        older = iter(loader)
        assert next(older) == expected[0][0]
        assert list(loader) == expected[1]
        for _ in range(2):  # it must not look exhausted the second time either
            with pytest.raises(fl.FeedlineError, match="newer pass"):
                next(older)
        assert list(unused) == expected[2]
        assert list(unused) == []
        loader.set_epoch(0)
        assert list(loader) == expected[0]
        loader.set_epoch(4)
        assert [list(loader), list(loader)] == expected[4:]


def test_no_code_runs_for_a_pass_that_has_not_begun(tmp_path):
    with fl.Loader(fl.source(range(6)).map(noting(tmp_path)), workers=2) as loader:
        for done in (0, 6):
            iterator = iter(loader)
            assert len(loader) == 6
            time.sleep(0.3)
            assert calls(tmp_path) == done
            assert list(iterator) == list(range(6))
    assert calls(tmp_path) == 12


def test_frozen_takes_one_snapshot_and_prefetches_the_next_epoch(tmp_path):
    data = list(range(6))
    with fl.Loader(fl.source(data).map(noting(tmp_path)), workers=2, frozen=True) as loader:
        assert list(loader) == list(range(6))
        wait_until(lambda: calls(tmp_path) > 6, "the next epoch's prefetch")
        data[:] = [-1]
        assert len(loader) == 6
        assert list(loader) == list(loader) == list(range(6))


def test_frozen_gives_the_same_epochs_of_a_stream():
    stream = fl.stream(lambda shard: ((shard, np.random.rand()) for _ in range(50)), shards=range(3))
    pipeline = stream.shuffle(16).batch(8)
    assert fingerprint(epochs(3, pipeline, workers=2, frozen=True)) == fingerprint(epochs(3, pipeline))


def test_an_error_in_a_prefetched_epoch_waits_for_that_epoch():
    pipeline = fl.source([1, 2, 0], order=lambda epoch, rng: [epoch]).map(lambda x: 2 // x)
    with fl.Loader(pipeline, workers=2, frozen=True) as loader:
        assert [list(loader), list(loader)] == [[2], [1]]
        with pytest.raises(ZeroDivisionError):
            list(loader)


@pytest.mark.parametrize("workers", [fl.Threads(2), 2], ids=["threads", "processes"])
def test_work_goes_on_while_the_consumer_is_busy_up_to_prefetch_bytes(workers, tmp_path):
    pipeline = fl.source(range(100)).map(noting(tmp_path)).map(lambda x: np.full(1 << 20, x, np.uint8)).batch(1)
    with fl.Loader(pipeline, workers=workers, prefetch_bytes=8 << 20) as loader:
        iterator = iter(loader)
        next(iterator)
        wait_until(lambda: calls(tmp_path) >= 4, "prefetching")
        time.sleep(0.3)
        assert calls(tmp_path) <= 1 + 8 + 2  # what was taken, the bound, and one in the making on each worker
        assert [batch[0, -1] for batch in iterator] == list(range(1, 100))


@pytest.mark.parametrize("source", [fl.source(range(200)), fl.stream(lambda: range(200))], ids=["indexed", "stream"])
def test_prefetch_bytes_bounds_large_samples_that_are_not_batched(source, tmp_path):
    pipeline = source.map(noting(tmp_path)).map(lambda x: np.full(1 << 20, x, np.uint8))
    with fl.Loader(pipeline, workers=2, prefetch_bytes=4 << 20) as loader:
        iterator = iter(loader)
        next(iterator)
        time.sleep(0.4)
        assert calls(tmp_path) <= 16


def test_prefetch_bytes_holds_when_a_filter_suddenly_lets_everything_through(tmp_path):
    kept = fl.source(range(3400)).filter(lambda x: x == 0 or x >= 3000)
    pipeline = kept.map(noting(tmp_path)).map(lambda x: np.full(1 << 20, x % 9, np.uint8))
    with fl.Loader(pipeline, workers=2, prefetch_bytes=8 << 20) as loader:
        iterator = iter(loader)
        next(iterator), next(iterator)
        time.sleep(0.4)
        assert calls(tmp_path) <= 20


@pytest.mark.parametrize("budget", [0, 1])
def test_a_bound_smaller_than_one_batch_still_gives_every_batch(budget):
    pipeline = fl.stream(lambda shard: range(shard, 90, 3), shards=range(3)).filter(bool).batch(7).map(lambda x: -x)
    expected = one_pass(pipeline, workers=0)
    assert fingerprint(one_pass(pipeline, workers=2, prefetch_bytes=budget)) == fingerprint(expected)


def test_len_is_exact_or_a_type_error():
    ten = fl.source(range(10))
    for pipeline in (ten.batch(4), ten.batch(4, drop_last=True), ten.repeat().take(25), ten.take(0).batch(2)):
        with fl.Loader(pipeline, workers=0) as loader:
            assert len(loader) == sum(1 for _ in loader)
    for pipeline in (ten.filter(bool), ten.repeat(), ten.flat_map(range), fl.stream(lambda: range(3))):
        with pytest.raises(TypeError):
            len(fl.Loader(pipeline))


@EVERY_KIND
def test_a_closed_loader_refuses_and_never_looks_exhausted(workers):
    loader = fl.Loader(SHUFFLED, workers=workers)
    iterator = iter(loader)
    next(iterator)
    loader.close()
    loader.close()
    for stale in (iterator, iter(loader)):
        with pytest.raises(fl.FeedlineError, match="closed"):
            next(stale)


def test_an_iterator_keeps_its_loader_alive():
    iterator = iter(fl.Loader(SHUFFLED, seed=1, workers=2))
    assert [next(iterator), *iterator] == epochs(1)[0]


def test_two_loaders_over_one_pipeline_are_independent():
    with fl.Loader(SHUFFLED, seed=1, workers=1) as first, fl.Loader(SHUFFLED, seed=1, workers=2) as second:
        assert list(zip(first, second, strict=True)) == [(sample, sample) for sample in epochs(1)[0]]
        first.close()
        assert list(second) == epochs(2)[1]


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("workers", value) for value in (-1, 1.5, "many", None, True)),
        *(("timeout", value) for value in (0, -1, float("nan"), "5")),
        *(("seed", value) for value in (1.5, "1")),
        ("max_errors", -1),
        ("prefetch_bytes", -1),
        ("prefetch_bytes", "1GB"),
    ],
)
def test_a_bad_option_is_refused_by_name(option, value):
    with pytest.raises((TypeError, ValueError), match=option):
        fl.Loader(SHUFFLED, **{option: value})


def test_a_dataset_in_place_of_a_pipeline_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match=r"fl\.source"):
        fl.Loader([1, 2, 3])
