"""Combinations that each once went wrong."""

import threading
import time
import types
from pathlib import Path

import numpy as np
import pytest
from support import descendants, fingerprint, one_pass, shared_memory, wait_until

import feedline as fl
from feedline.engine import driver
from feedline.engine.driver import Driver
from feedline.engine.metrics import Metrics
from feedline.errors import UsageError


def listed(pipeline, **options):
    return [np.asarray(element).tolist() for element in one_pass(pipeline, **options)]


def test_what_per_worker_made_keeps_its_arrays_when_others_change():
    table, other = np.ones(10_000), types.SimpleNamespace(x=np.full(9000, 7.0))
    kept = fl.per_worker(lambda: types.SimpleNamespace(table=table))
    with fl.Loader(fl.source([0]).map(lambda _: (kept.table[0], other.x[0])), workers=1) as loader:
        assert list(loader) == [(1, 7)]
        other.x = np.full(11_000, 8.0)
        assert list(loader) == [(1, 8)]


def test_windows_on_one_array_are_shared_once():
    series = np.arange(6000.0)
    windows = [series[start : start + 4000] for start in range(2000)]
    pipeline = fl.source([0]).map(lambda _: (windows[1999][-1], np.shares_memory(windows[0], windows[1999])))
    assert one_pass(pipeline, workers=1) == [(5998, True)]


def test_arrays_of_objects_and_lists():
    ragged = np.fromiter([np.array([0, 1]), np.array([10, 11]), np.array([20])], object)
    for rows in (fl.arrays(ragged), fl.arrays(ragged).map(lambda row: row)):
        assert listed(rows.take(2).batch(2)) == [[[0, 1], [10, 11]]]
        assert listed(rows.batch(3, pad=-1)) == [[[0, 1], [10, 11], [20, -1]]]
    assert one_pass(fl.arrays([Path("a"), Path("b")]).batch(2)) == [[Path("a"), Path("b")]]
    laps = fl.arrays(np.array(range(50), object)).repeat(30).batch(5)
    assert fingerprint(one_pass(laps)) == fingerprint(one_pass(laps, workers=0))
    with pytest.raises(TypeError, match=r"numpy\.stack"):
        fl.arrays([np.ones(2), np.ones(2)], [0, 1])


def test_a_list_among_arrays_is_read_anew_in_each_pass():
    x, y = np.arange(3), [0, 1, 2]
    with fl.Loader(fl.arrays(x, y).batch(3)) as loader:
        list(loader)
        x[:], y[:] = [2, 1, 0], [2, 1, 0]
        assert np.array(list(loader)).tolist() == [[[2, 1, 0], [2, 1, 0]]]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_map_may_edit_its_sample_in_place(workers):
    def double(sample):
        sample["n"] *= 2
        sample["x"] *= 2
        return sample["n"] + sample["x"][0]

    data = [{"n": 1, "x": np.ones(2)}]
    assert listed(fl.source(data).map(double).repeat(6), workers=workers, frozen=True) == [4] * 6
    assert data[0]["n"] == data[0]["x"][0] == 1


def test_a_reused_buffer_in_one_part_of_a_concat():
    buffer = np.zeros(1)
    refilled = fl.source(range(4)).map(lambda index: buffer.fill(index) or buffer)
    assert listed(fl.concat([fl.source([np.array([9.0])]), refilled]).batch(5), workers=0) == [
        [[9], [0], [1], [2], [3]]
    ]


def test_no_flow_waits_for_the_consumers_reminder(monkeypatch):
    monkeypatch.setattr(Driver, "_wait_for_bell", lambda self, current: current.bell.get(timeout=30))
    pairs = fl.source([[1, 2]] * 64)
    assert len(one_pass(pairs.bucket(len, [3], 4))) == 16
    assert len(one_pass(pairs.pack(4).shuffle(5).repeat(3).batch(2))) == 48


def test_waits_that_make_no_progress_end():
    def retry(_):
        while True:
            try:
                __import__("no_such_module")
            except ImportError:
                time.sleep(0.02)

    with pytest.raises(fl.StallError, match="retry"), pytest.warns(RuntimeWarning):
        one_pass(fl.source([0]).map(retry), workers=1, timeout=0.5)
    with pytest.raises(fl.StallError, match="pack"):
        one_pass(fl.source([[]]).repeat().pack(4), workers=1, timeout=0.5)


def test_a_second_thread_on_one_iterator_is_refused(tmp_path):
    def slow(index):
        (tmp_path / "began").touch()
        wait_until((tmp_path / "go").exists, "the signal")
        return index

    with fl.Loader(fl.source(range(2)).map(lambda index: index and slow(index)), workers=0) as loader:
        iterator = iter(loader)
        next(iterator)
        first = threading.Thread(target=next, args=[iterator])
        first.start()
        wait_until((tmp_path / "began").exists, "the first thread")
        with pytest.raises(fl.FeedlineError, match="lock"):
            next(iterator)
        (tmp_path / "go").touch()
        first.join()


def test_many_streams_share_their_readers():
    streams = [fl.stream(lambda shard, n=n: [n * 10 + shard] * 3, shards=[0, 1]) for n in range(12)]
    blend, before = fl.mix([streams[0].take(1), *streams[1:]], [1] * 12, until="all"), len(descendants())
    with fl.Loader(blend, workers=2, seed=0) as loader:
        assert list(loader) == one_pass(blend, workers=0, seed=0)
        assert len(descendants()) - before <= 3


def test_an_iterator_that_is_kept_holds_no_shared_memory():
    before, data = shared_memory(), np.ones(100_000)
    with fl.Loader(fl.source(range(10**6)).map(lambda index: data[0]), workers=1) as loader:
        iterator = iter(loader)
        next(iterator)
    assert shared_memory() <= before


def test_batches_before_a_streams_error_arrive():
    def read():
        yield from [[1, 2]] * 60
        raise OSError("the disk has gone")

    received = []
    with pytest.raises(OSError, match="the disk"), fl.Loader(fl.stream(read).pack(4).batch(2)) as loader:
        for batch in loader:
            received.append(batch)
    assert len(received) == 15


def test_pack_pads_each_field_exactly():
    samples = fl.source([{"ids": np.array([1], np.uint16), "mask": [1]}])
    [row] = one_pass(samples.pack(2, pad={"ids": 9}), workers=0)
    assert (row["ids"].tolist(), row["mask"].tolist()) == ([1, 9], [1, 0])
    with pytest.raises(ValueError, match="doesn't fit"):
        one_pass(samples.pack(2, pad=-100), workers=0)


def test_the_switches_of_pillow_and_torch_reach_a_worker_that_imports_them_late(run_script):
    pytest.importorskip("PIL")
    pytest.importorskip("torch")
    script = run_script("""
        import PIL.ImageFile, torch, feedline as fl
        PIL.ImageFile.LOAD_TRUNCATED_IMAGES = True
        torch.set_default_dtype(torch.float64)

        def load(_):
            import PIL.ImageFile, torch
            return PIL.ImageFile.LOAD_TRUNCATED_IMAGES, torch.zeros(1).dtype, torch.rand(1).item()

        [inline], [in_worker] = (fl.Loader(fl.source([0]).map(load), workers=n, seed=1) for n in (0, 1))
        print(in_worker[:2], inline == in_worker)
    """)
    assert script.stdout == "(True, torch.float64) True\n"


def test_an_inline_task_that_ctrl_c_breaks_off_runs_again():
    calls = []

    def load(index):
        calls.append(index)
        if calls == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return index

    batches = iter(fl.Loader(fl.source(range(6)).map(load).batch(2, collate=list), workers=0))
    assert (next(batches), calls) == ([0, 1], [0, 1])
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert (list(batches), calls) == ([[2, 3], [4, 5]], [0, 1, 2, 3, 2, 3, 4, 5])


def test_an_inline_pipeline_that_iterates_over_its_own_loader_is_an_error():
    loader = fl.Loader(fl.source([0]).map(lambda _: list(loader)), workers=0)
    with pytest.raises(UsageError):
        list(loader)


def test_resuming_a_bare_stream_that_has_shrunk_is_an_error():
    data = list(range(10))
    loader = fl.Loader(fl.stream(lambda: data), workers=0)
    batches = iter(loader)
    assert [next(batches) for _ in range(7)] == data[:7]
    loader.load_state_dict(loader.state_dict())
    del data[3:]
    with pytest.raises(fl.CheckpointError, match="ends before"):
        list(loader)


@pytest.mark.parametrize("place", ["count_up_to", "prepared_since"], ids=["later", "first"])
def test_a_second_thread_is_refused_wherever_the_first_is_in_next(place, monkeypatch):
    """Let in, the two could get the same batch."""
    batches, outcomes = iter(fl.Loader(fl.source(range(9)), workers=0)), []
    original = getattr(Metrics, place)

    def take():
        try:
            outcomes.append(next(batches))
        except UsageError as error:
            outcomes.append(str(error))

    def let_another_thread_in(*arguments):
        monkeypatch.undo()
        thread = threading.Thread(target=take)
        thread.start()
        thread.join()
        original(*arguments)

    monkeypatch.setattr(Metrics, place, let_another_thread_in)
    assert list(batches) == list(range(9))
    assert outcomes == ["two threads can't take from one iterator at once: guard it with a lock"]


def test_a_new_pass_does_not_wait_for_ever_for_a_result_that_is_stuck_in_unpickling(tmp_path, monkeypatch):
    """Its snapshot overwrites the shared arrays, so it first waits for the abandoned pass's tasks to end."""
    monkeypatch.setattr(driver, "_LEAST_STALL", 0)
    taken, stuck, released = (tmp_path / name for name in ("taken", "stuck", "released"))
    table = np.ones(100_000)

    def wait_for(path):
        deadline = time.monotonic() + 20
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    def unpickle():
        stuck.touch()
        wait_for(released)

    class Sticky:
        def __reduce__(self):
            return unpickle, ()

    def load(sample):
        if not sample:
            return table[0]
        wait_for(taken)
        return Sticky()

    with fl.Loader(fl.source(range(2)).map(load), workers=1, timeout=0.5) as loader:
        first = iter(loader)
        assert next(first) == 1
        taken.touch()
        wait_until(stuck.exists, "the result to arrive")
        table += 1
        with pytest.raises(fl.StallError, match="unpickling or stacking a result"):
            next(iter(loader))
        released.touch()
