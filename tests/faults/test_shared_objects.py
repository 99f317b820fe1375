"""What processes share in a plain program, clean workers share too: both ways, and with a replacement worker."""

import contextlib
import ctypes
import mmap
import multiprocessing
import os
import queue
import sys
import threading
import types
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import psutil
import pytest
from support import PATIENCE, error_text, needs_fork, one_pass, wait_until

import feedline as fl
from feedline.snapshot import capture
from feedline.snapshot.lending import Lender

pytestmark = [pytest.mark.usefixtures("warm_start"), pytest.mark.filterwarnings("ignore:feedline.*Replacing")]

COUNT = 40


@pytest.fixture(params=[name for name in ("fork", "spawn") if name in multiprocessing.get_all_start_methods()])
def context(request):
    return multiprocessing.get_context(request.param)


def each_sample(function, count=COUNT, **options):
    return one_pass(fl.source(range(count)).map(function), workers=2, timeout=PATIENCE, **options)


def die_once(folder):
    with contextlib.suppress(FileExistsError):
        (folder / "died").touch(exist_ok=False)
        os._exit(1)


def lender_threads():
    return [thread for thread in threading.enumerate() if thread.name == "feedline-lender"]


def test_values_and_arrays_are_shared_both_ways(context):
    class Point(ctypes.Structure):
        _fields_ = (("x", ctypes.c_int), ("pair", ctypes.c_double * 2))

    total, scale, point = context.Value("i", 0), context.RawValue("i", 1), context.Value(Point)
    seen, text = context.Array("i", COUNT), context.Array("c", b"old")

    def visit(index):
        with total.get_lock():
            total.value += 1
            point.x += 2
        seen[index] = index * scale.value
        return text.value

    with fl.Loader(fl.source(range(COUNT)).map(visit), workers=2) as loader:
        assert set(loader) == {b"old"}
        assert (total.value, point.x, seen[:]) == (COUNT, 2 * COUNT, list(range(COUNT)))
        scale.value, text.value = 3, b"new"
        assert set(loader) == {b"new"}
        assert (total.value, seen[:]) == (2 * COUNT, list(range(0, 3 * COUNT, 3)))


def test_arrays_over_shared_memory_are_shared(context):
    memory = SharedMemory(create=True, size=8 * COUNT + 64)
    try:
        arrays = [
            np.ctypeslib.as_array(context.Array("d", COUNT).get_obj()),
            np.frombuffer(context.RawArray("d", 4 * COUNT)).reshape(COUNT, 4)[::-1, 2],
            np.frombuffer(context.RawArray(ctypes.c_double * COUNT, 2)[1]),
            np.ndarray(COUNT, np.float64, memory.buf, offset=64),
        ]

        def fill(index):
            memory.buf[index] += 1
            for array in arrays:
                array[index] += index

        arrays[0][:] = 100
        each_sample(fill)
        arrays[0] -= 100
        assert [array.tolist() for array in arrays] == [list(range(COUNT))] * len(arrays)
        assert bytes(memory.buf[:COUNT]) == b"\1" * COUNT
    finally:
        arrays = None
        memory.unlink()


def test_a_lock_keeps_out_workers_and_this_process(context):
    lock, inside, started = context.Lock(), context.RawValue("i", 0), context.Event()

    def enter(index):
        refused = index == 0 and not lock.acquire(timeout=0.01)
        if refused:
            started.set()
        with lock:
            inside.value += 1
            os.getcwd()
            alone = inside.value == 1
            inside.value -= 1
        return alone, refused

    lock.acquire()
    threading.Thread(target=lambda: started.wait(PATIENCE) and lock.release()).start()
    alone, refused = zip(*each_sample(enter, 200))
    assert all(alone) and any(refused)
    assert lock.acquire(False)


@pytest.mark.parametrize("kind", ["Lock", "RLock", "BoundedSemaphore", "Condition"])
def test_a_worker_that_dies_with_a_lock_holds_up_nobody(kind, context, tmp_path):
    lock, seen = getattr(context, kind)(), context.RawArray("b", COUNT)

    def visit(index):
        with lock:
            if index == 7:
                die_once(tmp_path)
            seen[index] = 1
        return index

    assert each_sample(visit) == list(range(COUNT))
    assert (tmp_path / "died").exists() and all(seen)
    assert lock.acquire(timeout=PATIENCE)


def test_a_semaphore_that_counts_is_not_given_back(context):
    tickets = context.Semaphore(5)
    assert sum(each_sample(lambda _: tickets.acquire(False))) == 5
    wait_until(lambda: not lender_threads(), "the lender to end", 10)
    assert not tickets.acquire(False)


def test_conditions_and_barriers_meet_this_process(context):
    condition, turn, barrier = context.Condition(), context.RawValue("i", 0), context.Barrier(2)

    def wait_for_turn(_):
        barrier.wait()
        with condition:
            return condition.wait_for(lambda: turn.value, PATIENCE)

    def give_turn():
        barrier.wait()
        with condition:
            turn.value = 9
            condition.notify_all()

    threading.Thread(target=give_turn, daemon=True).start()
    assert each_sample(wait_for_turn, 1) == [9]


def test_a_wait_that_never_ends_is_a_stall_that_leaves_the_event_usable(context):
    never = context.Event()
    with pytest.raises(fl.StallError) as caught:
        one_pass(fl.source([0]).map(lambda _: never.wait()), workers=1, timeout=1)
    assert "never.wait()" in error_text(caught.value)
    never.set()


@pytest.mark.parametrize("kind", ["Queue", "JoinableQueue", "SimpleQueue"])
def test_what_a_worker_has_put_arrives_after_its_end(kind, context, tmp_path):
    jobs, reports = getattr(context, kind)(), getattr(context, kind)()
    for job in range(COUNT):
        jobs.put(job)

    def report(index):
        reports.put((index, bytes(10_000)))  # in all, more than a pipe holds
        if index == COUNT - 1 and not (tmp_path / "died").exists():
            reports.put((COUNT, b""))
            die_once(tmp_path)

    assert sorted(each_sample(lambda _: jobs.get())) == list(range(COUNT))
    each_sample(report)
    assert not reports.empty()
    missing = set(range(COUNT + 1))
    while missing:
        missing.discard(reports.get()[0])


def test_a_bounded_queue_is_full_and_empty_for_workers(context):
    bounded = context.JoinableQueue(1)

    def probe(_):
        with pytest.raises(queue.Empty):
            bounded.get(timeout=0.01)
        bounded.put_nowait("one")
        with pytest.raises(queue.Full):
            bounded.put("two", timeout=0.01)
        item = bounded.get()
        bounded.task_done()
        return item

    assert each_sample(probe, 1) == ["one"]
    bounded.join()


def test_a_pipe_reaches_a_replacement_worker_and_ends_with_the_loader(context, tmp_path):
    ours, theirs = context.Pipe()

    def echo(_):
        die_once(tmp_path)
        theirs.send(theirs.recv() + 1)

    ours.send(1)
    each_sample(echo, 1)
    theirs.close()
    assert ours.recv() == 2
    with pytest.raises((EOFError, BrokenPipeError)):
        ours.poll(PATIENCE) and ours.recv()


def test_a_script_with_a_manager_and_unread_items_ends_and_leaves_nothing(run_script):
    script = run_script("""
        import dataclasses, multiprocessing as mp, os, psutil, feedline as fl

        @dataclasses.dataclass
        class Note:
            index: int

        class Cached:
            def __init__(self):
                self.manager = mp.Manager()
                self.cache, self.lock, self.notes = self.manager.dict(), self.manager.Lock(), mp.Queue()
                self.cache["nested"] = self.manager.list()

            def __len__(self):
                return 8

            def __getitem__(self, index):
                with self.lock:
                    if self.cache.setdefault("first to die", os.getpid()) == os.getpid():
                        os._exit(1)
                self.cache["nested"].append(index)
                self.cache[index] = Note(index)
                self.notes.put((Note(index), bytes(100_000)))
                return index

        if __name__ == "__main__":
            data = Cached()
            with fl.Loader(fl.source(data), workers=2) as loader:
                assert list(loader) == list(range(8))
                family = [psutil.Process(), *psutil.Process().children(recursive=True)]
                assert os.name == "nt" or not any(process.net_connections("inet") for process in family)
            assert sorted(data.cache["nested"]) == list(range(8)) and data.cache[3] == Note(3)
            print(type(data.notes.get()[0]) is Note)
    """)
    assert (script.stdout.strip(), "Traceback" in script.stderr) == ("True", False)


def test_shared_objects_in_a_module_of_the_users_are_not_made_anew(run_script, tmp_path):
    (tmp_path / "tally.py").write_text(
        "import multiprocessing, numpy\n"
        "TOTAL = multiprocessing.Value('i', 0)\n"
        "STATE = {'seen': numpy.frombuffer(multiprocessing.RawArray('d', 9))}\n"
        "def count(index):\n"
        "    STATE['seen'][index] = 1\n"
        "    with TOTAL.get_lock():\n"
        "        TOTAL.value += 1\n"
    )
    script = run_script("""
        import feedline as fl, tally
        list(fl.Loader(fl.source(range(9)).map(tally.count), workers=2))
        print(tally.TOTAL.value, tally.STATE["seen"].sum())
    """)
    assert script.stdout.split() == ["9", "9.0"]


@pytest.mark.skipif(sys.platform == "win32", reason="it counts descriptors")
def test_passes_do_not_pile_up_descriptors_or_threads(context):
    value, (_, end) = context.Value("i"), context.Pipe()
    memory = SharedMemory(create=True, size=8)
    memory.unlink()
    pipeline = fl.source([0]).map(lambda _: (value.value, end, memory) and psutil.Process().num_fds())
    with fl.Loader(pipeline, workers=1) as loader:
        counts = [(*loader, len(lender_threads())) for _ in range(12)]
    assert max(counts[6:]) <= max(counts[:6])
    wait_until(lambda: not lender_threads(), "the lender to end", 10)


def test_a_walk_that_sends_nothing_starts_nothing(context):
    wait_until(lambda: not lender_threads(), "earlier lenders to end", 10)
    total, reports = context.Value("i", 0), context.Queue()
    assert one_pass(fl.source([0]).map(lambda _: (total.value, reports.empty(), lender_threads())), workers=0) == [
        (0, True, [])
    ]


@pytest.mark.parametrize("kind", ["value", "array", "queue"])
def test_for_another_machine_a_shared_object_is_refused_by_name(kind, context):
    makers = {
        "value": lambda: context.Value("i"),
        "array": lambda: np.frombuffer(context.RawArray("d", 4)),
        "queue": context.Queue,
    }
    dataset = types.SimpleNamespace(shared=makers[kind]())
    with pytest.raises(fl.ShippingError, match=r"dataset\.shared.*this machine"), Lender(remote=True).lending():
        capture.pack(dataset, [("dataset", dataset)])


@needs_fork
def test_memory_that_only_a_fork_inherits_is_refused_by_name():
    counts = np.frombuffer(mmap.mmap(-1, 64))
    with pytest.raises(fl.ShippingError, match=r"`counts`.*RawArray"):
        each_sample(lambda index: counts[0])


def test_an_attribute_of_a_base_class_that_cannot_travel_is_named():
    class Base:
        rows = (row for row in ())

    class Dataset(Base, list):
        pass

    with pytest.raises(fl.ShippingError, match=r"\.rows"):
        one_pass(fl.source(Dataset([1])), workers=1)


def test_an_open_npz(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", **{f"row{index}": np.full(3, index) for index in range(COUNT)})
    with np.load(tmp_path / "a.npz") as archive:
        rows = each_sample(lambda index: archive[f"row{index}"] + archive.f.row1)
        assert [row.tolist() for row in rows] == [[index + 1] * 3 for index in range(COUNT)]
        assert archive["row2"].tolist() == [2] * 3


def test_windows_over_a_memmap_see_the_file_and_not_a_copy(tmp_path):
    np.arange(9000).tofile(tmp_path / "tokens")
    tokens = np.memmap(tmp_path / "tokens", int, "r")
    views = [
        np.lib.stride_tricks.sliding_window_view(tokens, 9)[::8],
        np.lib.stride_tricks.as_strided(tokens, (100, 9), (8 * tokens.itemsize, tokens.itemsize)),
        np.frombuffer(tokens, int).reshape(-1, 8),
    ]

    def read_after_a_change(_):
        np.memmap(tmp_path / "tokens", int, "r+")[17] = -1
        return [view[2, :3].tolist() for view in views]

    assert each_sample(read_after_a_change, 1) == [[[16, -1, 18]] * 3]
