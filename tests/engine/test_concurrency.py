"""`map(fn, concurrency=N)`: calls overlap, and order, errors and stall reports stay as they are for any stage."""

import asyncio
import ctypes
import itertools
import random
import threading
import time

import numpy as np
import pytest
from support import PATIENCE, error_text, fingerprint, needs_signals, one_pass, wait_until

import feedline as fl

pytestmark = [pytest.mark.usefixtures("warm_start"), pytest.mark.filterwarnings("ignore:feedline:RuntimeWarning")]
ANY_WORKERS = pytest.mark.parametrize("workers", [0, 2, fl.Threads(2)], ids=str)


def both_kinds(function):
    """A plain and an `async def` function that take a moment, later samples less, and then call `function`."""

    def plain(x):
        time.sleep(0.001 * (3 - int(np.sum(x)) % 4))
        return function(x)

    async def awaiting(x):
        await asyncio.sleep(0.001 * (3 - int(np.sum(x)) % 4))
        return function(x)

    return pytest.mark.parametrize("fn", [plain, awaiting, lambda x: awaiting(x)], ids=["plain", "async", "lambda"])


SHAPES = {
    "samples": lambda overlapped: overlapped(fl.source(range(70))),
    "batched": lambda overlapped: overlapped(fl.source(range(300)).shuffle()).batch(4),
    "batches": lambda overlapped: overlapped(fl.source(range(70)).batch(4)),
    "filtered": lambda overlapped: overlapped(fl.source(range(300)).filter(lambda x: x % 3)).filter(bool).batch(4),
    "stream": lambda overlapped: overlapped(fl.stream(lambda: range(301))).batch(4, drop_last=True),
    "twice": lambda overlapped: overlapped(overlapped(fl.source(range(150))).random_map(lambda x, _: x + 1)).batch(4),
    "mixed": lambda overlapped: fl.mix([overlapped(fl.source(range(70))), fl.source(range(70))], [1, 1]).batch(4),
}


@both_kinds(lambda x: x * 2)
@pytest.mark.parametrize("shape", SHAPES)
def test_the_batches_are_those_of_a_plain_map(shape, fn):
    expected = fingerprint(one_pass(SHAPES[shape](lambda p: p.map(lambda x: x * 2)), workers=0, seed=1))
    pipeline = SHAPES[shape](lambda p: p.map(fn, concurrency=9))
    for workers in (0, 2):
        assert fingerprint(one_pass(pipeline, workers=workers, seed=1)) == expected


@pytest.mark.parametrize("workers", [0, 1, fl.Threads(1)], ids=str)
@pytest.mark.parametrize("kind", ["plain", "async"])
def test_just_as_many_calls_overlap_as_asked_even_across_batches(workers, kind):
    state = fl.per_worker(lambda: {"now": set(), "most": 0, "full": threading.Event()})

    def enter(x):
        state["now"].add(x)
        state["most"] = max(state["most"], len(state["now"]))
        if state["most"] >= 12:
            state["full"].set()

    def plain(x):
        enter(x)
        state["full"].wait(PATIENCE)
        time.sleep(0.001)
        state["now"].remove(x)
        return state["most"]

    async def awaiting(x):
        enter(x)
        while not state["full"].is_set():
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.001)
        state["now"].remove(x)
        return state["most"]

    pipeline = fl.source(range(200)).map(plain if kind == "plain" else awaiting, concurrency=12).batch(2)
    assert set(np.concatenate(one_pass(pipeline, workers=workers)).tolist()) == {12}


def test_an_async_function_needs_no_concurrency_and_keeps_its_loop_from_pass_to_pass():
    first_loop = fl.per_worker(lambda: [asyncio.get_running_loop()])

    class Ask:
        async def __call__(self, x):
            return first_loop[0] is asyncio.get_running_loop()

    with fl.Loader(fl.source(range(3)).map(Ask()), workers=1) as loader:
        assert list(loader) + list(loader) == [True] * 6


def test_the_draws_of_other_stages_do_not_depend_on_the_workers():
    def draw(x):
        return x + random.random()

    pipeline = fl.source(range(2000)).map(draw).map(abs, concurrency=8).map(draw).batch(2)
    batches = one_pass(pipeline, workers=0, seed=1)
    assert fingerprint(one_pass(pipeline, workers=2, seed=1)) == fingerprint(batches)
    assert len(set((np.concatenate(batches) - np.arange(2000)).round(9))) == 2000


@ANY_WORKERS
@both_kinds(lambda x: 1 // (x % 10 != 7) * x)
def test_errors_come_at_their_place_or_are_skipped(workers, fn):
    pipeline = fl.source(range(30)).map(lambda x: x * {9: None}.get(x, 1)).map(fn, concurrency=16).batch(3)
    with fl.Loader(pipeline, workers=workers) as loader:
        batches = iter(loader)
        assert [batch.tolist() for batch in itertools.islice(batches, 2)] == [[0, 1, 2], [3, 4, 5]]
        with pytest.raises(ZeroDivisionError) as caught:
            next(batches)
    assert "on sample 7" in error_text(caught.value) and "x % 10" in error_text(caught.value)
    with fl.Loader(pipeline, workers=workers, max_errors=4) as loader:
        assert len(np.concatenate(list(loader))) == 26
        assert [failure.sample for failure in loader.errors] == [7, 9, 17, 27]


@pytest.mark.parametrize("error", [SystemExit, StopIteration, asyncio.CancelledError])
def test_nothing_that_a_call_raises_passes_for_the_end(error):
    async def awaiting(x):
        raise error

    def plain(x):
        raise error

    for fn in (plain, awaiting):
        with pytest.raises(RuntimeError):
            one_pass(fl.source(range(3)).map(fn, concurrency=2), workers=0)


def stuck(x):
    while x == 21:
        time.sleep(0.01)  # stuck here


async def stuck_awaiting(x):
    while x == 21:
        await asyncio.sleep(0.01)  # stuck here


@pytest.mark.parametrize("fn", [stuck, stuck_awaiting])
def test_a_stall_names_its_sample_and_line(fn):
    with pytest.raises(fl.StallError, match=r"on sample 21 made no progress(.|\n)*stuck here") as caught:
        one_pass(fl.source(range(40)).map(fn, concurrency=16).batch(8), workers=1, timeout=0.7)
    assert caught.value.sample == 21


@needs_signals
def test_a_crash_is_blamed_on_the_call_that_crashed_not_on_the_one_awaited():
    def crash(x):
        if x == 5:
            ctypes.string_at(0)
        time.sleep(0.02)

    with pytest.raises(fl.WorkerCrashError, match=r"on sample 5(.|\n)*string_at"):
        one_pass(fl.source(range(16)).map(crash, concurrency=16).batch(8), workers=1)


def test_a_source_that_refills_one_array_gives_each_call_its_own():
    buffer = np.zeros(1)

    def fill(x):
        buffer[0] = x
        return buffer

    pipeline = fl.source(range(8)).map(fill).map(lambda array: time.sleep(0.01) or array[0], concurrency=8).batch(8)
    assert one_pass(pipeline, workers=0)[0].tolist() == list(range(8))


def test_its_threads_end_with_the_loader():
    one_pass(fl.source(range(20)).map(abs, concurrency=8), workers=0)
    wait_until(lambda: all(thread.name != "feedline-call" for thread in threading.enumerate()), "the threads' end")


@pytest.mark.parametrize("concurrency", [0, 10**6])
def test_bad_concurrency(concurrency):
    with pytest.raises(ValueError, match="concurrency"):
        fl.source([]).map(abs, concurrency=concurrency)


def test_an_async_function_that_runs_alone_draws_the_same_every_time():
    holder = fl.per_worker(lambda: [np.random.default_rng()])

    async def draw(x):
        return holder[0].random() + random.random()

    pipeline = fl.source(range(8)).map(draw).batch(2)
    assert fingerprint(one_pass(pipeline, workers=2, seed=1)) == fingerprint(one_pass(pipeline, workers=0, seed=1))
