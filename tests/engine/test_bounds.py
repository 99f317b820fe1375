"""What is made ahead stays within the budget, a long flat_map comes in parts, and no failure is passed over."""

import functools
import itertools
import os
import random
import time

import numpy as np
import pytest
from support import error_text, one_pass, wait_until

import feedline as fl

pytestmark = pytest.mark.usefixtures("warm_start")

MB = 1 << 20


def tally(path):
    with open(path, "ab") as file:
        file.write(b".")


def settled_count(path):
    """Once it has stopped rising."""
    count = -1
    while count != (count := wait_until(path.exists, "the first call") and path.stat().st_size):
        time.sleep(0.3)
    return count


@pytest.mark.parametrize("route", ["samples", "batches", "filtered", "stream", "stream to small", "objects"])
def test_the_prefetch_stays_within_twice_its_budget_when_samples_grow(route, tmp_path):
    small, made = 1200, tmp_path / "made"

    def load(index):
        if index >= small:
            tally(made)
        return np.full(MB // 8 if index >= small else 1, index)

    indices = fl.source(range(small + 160))
    stream = fl.stream(lambda: map(load, range(small + 160)))
    pipeline, numbers_of = {
        "samples": (indices.map(load), lambda sample: sample[:1]),
        "batches": (indices.map(load).batch(2), lambda batch: batch[:, 0]),
        "filtered": (indices.map(load).filter(len).batch(2), lambda batch: batch[:, 0]),
        "stream": (stream.batch(2), lambda batch: batch[:, 0]),
        "stream to small": (stream.map(lambda sample: sample[:1].copy()).filter(len), list),
        "objects": (indices.map(lambda index: functools.partial(list, load(index))), lambda held: held.args[0][:1]),
    }[route]
    with fl.Loader(pipeline, workers=2, prefetch_bytes=16 * MB) as loader:
        numbers = itertools.chain.from_iterable(map(numbers_of, loader))
        found = list(itertools.islice(numbers, small + 1))
        if route != "stream to small":  # whose results are small, so that all of them fit
            assert settled_count(made) <= 32
        assert [*found, *numbers] == list(range(small + 160))
    assert made.stat().st_size == 160  # each once


def frames(video, length=100):
    for frame in range(length if video % 3 else 2):
        yield np.full(16_384, 1000 * video + frame)


def first_numbers(pipeline, **options):
    return [number for batch in one_pass(pipeline.batch(7), **options) for number in batch[:, 0].tolist()]


@pytest.mark.parametrize("workers", [0, fl.Threads(2), 2], ids=str)
def test_a_long_generator_is_handed_on_in_parts_and_runs_once(workers, tmp_path):
    class Reader:
        """Two calls that overlapped would share `video`."""

        def __call__(self, video):
            self.video = video
            for frame in range(300):
                tally(tmp_path / "made")
                yield np.full(16_384, 1000 * (video if isinstance(workers, fl.Threads) else self.video) + frame)

    with fl.Loader(fl.source(range(4)).flat_map(Reader()).batch(4), workers=workers, prefetch_bytes=12 * MB) as loader:
        batches = iter(loader)
        found = next(batches)[:, 0].tolist()
        assert settled_count(tmp_path / "made") <= 2 * 12 * 8
        found += [number for batch in batches for number in batch[:, 0].tolist()]
    assert found == [1000 * video + frame for video in range(4) for frame in range(300)]
    assert (tmp_path / "made").stat().st_size == 1200


def test_parts_change_no_draw_and_no_state():
    def noisy(video):
        return (frame[: 16_384 if video > 400 else 1] + random.randrange(99) for frame in frames(video * (video > 400)))

    pipeline = (
        fl.source(range(408))  # by its end, tasks are merged
        .flat_map(noisy)
        .random_map(lambda frame, rng: frame + rng.integers(99) + random.randrange(99))
        .batch(6, collate=lambda group: [int(frame[0]) for frame in group])
    )
    expected = one_pass(pipeline, workers=0, seed=1)
    states = []
    for workers, budget in (0, None), (0, MB), (2, MB), (2, 20 * MB):
        with fl.Loader(pipeline, workers=workers, seed=1, prefetch_bytes=budget) as loader:
            taken = list(itertools.islice(loader, 170))
            states.append(loader.state_dict())
            loader.load_state_dict(states[-1])
            assert taken + list(loader) == expected
    assert all(state == states[0] for state in states)


@pytest.mark.filterwarnings("ignore:feedline")
@pytest.mark.parametrize("short", [0, 402], ids=["alone", "merged"])
def test_a_worker_that_dies_in_a_later_part_is_replaced(short, tmp_path):
    def read(video):
        for number, frame in enumerate(frames(video) if video >= short else ()):
            if (video, number) == (short + 1, 80) and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            yield frame

    videos = range(short, short + 6)
    found = first_numbers(fl.source(range(videos.stop)).flat_map(read), workers=2, prefetch_bytes=8 * MB)
    assert found == [frame[0] for video in videos for frame in frames(video)] and (tmp_path / "died").exists()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_long_generator_that_fails_keeps_what_it_has_handed_on(workers):
    def read(video):
        yield from frames(video, 64)
        if video == 1:
            raise ValueError("a broken frame")

    pipeline = fl.source(range(3)).flat_map(read)
    found = first_numbers(pipeline, workers=workers, prefetch_bytes=4 * MB, max_errors=1)
    assert found == [frame[0] for video in range(3) for frame in frames(video, 64)]


def test_a_generator_that_is_left_is_closed(tmp_path):
    def read(video):
        try:
            yield from frames(1, 10_000)
        finally:
            (tmp_path / "closed").touch()

    with fl.Loader(fl.source([0]).flat_map(read).take(3), workers=1, prefetch_bytes=MB) as loader:
        assert len(list(loader)) == 3
        wait_until((tmp_path / "closed").exists, "the generator to be closed")


class Flaky:
    """Fails the first time that it is read."""

    shape, failed = (8,), False

    def __len__(self):
        return 8

    def __getitem__(self, rows):
        if not self.failed:
            self.failed = True
            raise OSError("a hiccup")
        return np.arange(8)[rows]

    __getitems__ = __getitem__


@pytest.mark.parametrize("source", [fl.source, fl.arrays])
def test_a_read_that_fails_once_is_not_passed_over(source):
    with pytest.raises(OSError, match="a hiccup") as caught:
        one_pass(source(Flaky()).batch(4), workers=0)
    assert "could then be read" in error_text(caught.value)
    with fl.Loader(source(Flaky()).batch(4), workers=0, max_errors=1) as loader:
        assert np.concatenate(list(loader)).tolist() == list(range(8)) and len(loader.errors) == 1
