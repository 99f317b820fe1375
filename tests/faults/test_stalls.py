"""Promise 1: every wait ends in a batch, in the end of the pass, or in an error that says where it was stuck."""

import ctypes
import itertools
import logging
import os
import re
import signal
import threading
import time

import psutil
import pytest
from support import assert_gone, error_text, needs_signals, one_pass, wait_until

import feedline as fl

pytestmark = [
    pytest.mark.usefixtures("warm_start", "nothing_left", "either_start"),
    pytest.mark.filterwarnings("ignore:feedline:RuntimeWarning"),
]


def waiting_for(gate, stuck_sample):
    def download(sample):
        while sample == stuck_sample and not gate.exists():
            time.sleep(0.01)
        return sample

    return download


@pytest.mark.parametrize(
    ("how", "line"),
    [("deadlock", "lock.acquire()"), ("deadlock with the interpreter lock", "api.PyThread_acquire_lock(held, 1)")],
    ids=["deadlock", "with the interpreter lock"],
)
def test_a_sample_that_always_deadlocks_is_tried_twice_and_named_with_its_line(how, line, tmp_path):
    def decode(sample):
        if sample == 1013:
            (tmp_path / str(os.getpid())).touch()
            lock, api = threading.Lock(), ctypes.pythonapi  # calls through pythonapi keep the interpreter lock
            api.PyThread_allocate_lock.restype = ctypes.c_void_p
            held = ctypes.c_void_p(api.PyThread_allocate_lock())
            while how == "deadlock":
                lock.acquire()
            while True:
                api.PyThread_acquire_lock(held, 1)
        return sample

    data, received = list(range(1000, 1040)), []
    with fl.Loader(fl.source(data).map(decode).batch(4), workers=2, timeout=0.5) as loader:
        with pytest.raises(fl.StallError) as caught:
            for batch in loader:
                received += batch.tolist()
        assert received == data[:12]
        assert len(os.listdir(tmp_path)) == 2
        data[13] = 0
        assert [sample for batch in loader for sample in batch] == data
    text = error_text(caught.value)
    assert "map(decode)" in text and re.search(r"sample 13\b", text)
    assert "test_stalls.py" in text and line in text


@pytest.mark.parametrize("how", ["sleep", pytest.param("SIGSTOP", marks=needs_signals)])
def test_a_worker_that_stalls_once_is_killed_and_its_task_replayed(how, tmp_path):
    marker = tmp_path / "stalled"

    def load(sample):
        if sample == 5 and not marker.exists():
            marker.write_text(str(os.getpid()))
            time.sleep(1000) if how == "sleep" else os.kill(os.getpid(), signal.SIGSTOP)
        return sample

    with fl.Loader(fl.source(range(20)).map(load), workers=2, timeout=0.5) as loader:
        with pytest.warns(RuntimeWarning, match=r"sample 5\b"):
            assert list(loader) == list(range(20))
        assert_gone([child for child in psutil.Process().children(True) if child.pid == int(marker.read_text())])


def test_a_stalled_stream_is_an_error_with_its_line():
    def read():
        yield from range(3)
        threading.Event().wait()

    with pytest.raises(fl.StallError) as caught:
        one_pass(fl.stream(read), workers=1, timeout=0.5)
    assert "stream(read)" in str(caught.value) and "threading.Event().wait()" in error_text(caught.value)


def test_a_stalled_thread_is_an_error_with_its_line(tmp_path):
    pipeline = fl.source(range(9)).map(waiting_for(tmp_path / "gate", 5))
    try:
        with pytest.raises(fl.StallError, match=r"sample 5\b") as caught:
            one_pass(pipeline, workers=fl.Threads(2), timeout=0.3)
    finally:
        (tmp_path / "gate").touch()
    assert "in download" in error_text(caught.value)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("endless", [fl.source([1]).repeat(), fl.stream(itertools.count)], ids=["repeat", "stream"])
def test_a_filter_that_passes_nothing_of_an_endless_input_is_an_error(endless, workers):
    with pytest.raises((fl.StallError, fl.DataError), match="filter"):
        one_pass(endless.filter(lambda x: x < 0).batch(2), workers=workers, timeout=0.3)


def test_the_timeout_is_for_one_sample_not_for_a_batch(recwarn):
    pipeline = fl.source(range(30)).map(lambda x: time.sleep(0.05) or x).batch(30)
    assert one_pass(pipeline, workers=1, timeout=1)[0].tolist() == list(range(30))
    assert not recwarn.list


def test_a_slow_start_is_not_a_stall(recwarn):
    class Dataset(list):
        def __reduce__(self):
            return lambda: time.sleep(1) or [1, 2], ()

    assert one_pass(fl.source(Dataset([1, 2])).map(lambda x: -x), workers=1, timeout=0.5) == [-1, -2]
    assert not recwarn.list


def test_a_filter_is_not_stalled_by_the_start_of_its_workers():
    class Dataset(list):
        def __reduce__(self):
            return lambda: time.sleep(1) or [1, 2], ()

    pipeline = fl.source(Dataset([1, 2])).repeat().filter(lambda x: x > 1).take(3)
    assert one_pass(pipeline, workers=1, timeout=0.5) == [2, 2, 2]


def test_time_that_the_consumer_spends_elsewhere_never_counts(tmp_path, recwarn):
    pipeline = fl.source(range(3)).map(waiting_for(tmp_path / "gate", 1)).batch(1)
    with fl.Loader(pipeline, workers=1, timeout=1) as loader:
        iterator = iter(loader)
        assert next(iterator) == [0]
        time.sleep(1.5)
        (tmp_path / "gate").touch()
        assert list(iterator) == [[1], [2]]
    assert not recwarn.list


def test_a_slow_sample_is_logged_with_its_stack_and_then_arrives(tmp_path, monkeypatch, caplog):
    def open_the_gate(record):
        if re.search(r"sample 5\b", record.getMessage()):
            (tmp_path / "gate").touch()
        return True

    monkeypatch.setattr("feedline.engine.scheduler.SLOW", 0.3)
    monkeypatch.setattr(logging.getLogger("feedline"), "filters", [open_the_gate])
    pipeline = fl.source(range(9)).map(waiting_for(tmp_path / "gate", 5))
    assert one_pass(pipeline, workers=1, timeout=20) == list(range(9))
    [message] = [message for message in caplog.messages if re.search(r"sample 5\b", message)]
    assert "map(download)" in message and "in download" in message


def test_a_sample_stuck_in_an_abandoned_pass_does_not_hold_up_the_next(tmp_path):
    def load(sample):
        if sample == "stuck":
            (tmp_path / "began").touch()
            time.sleep(1000)
        return sample

    data = ["first", "stuck"]
    with fl.Loader(fl.source(data).map(load).batch(1, collate=list), workers=1, timeout=None) as loader:
        for _ in loader:
            wait_until((tmp_path / "began").exists, "the stuck sample")
            break
        data[1] = "second"
        assert list(loader) == [["first"], ["second"]]


def test_close_from_another_thread_ends_the_wait(tmp_path):
    def load(_):
        (tmp_path / "began").touch()
        time.sleep(1000)

    loader = fl.Loader(fl.source(range(9)).map(load), workers=2, timeout=None)
    closer = threading.Thread(target=lambda: wait_until((tmp_path / "began").exists, "a sample") and loader.close())
    closer.start()
    with pytest.raises(fl.FeedlineError, match="closed"):
        list(loader)
    closer.join()


def test_code_that_reads_the_terminal_fails_and_does_not_wait(start_script):
    script = start_script("""
        import feedline as fl
        try:
            list(fl.Loader(fl.source([1]).map(lambda x: input()), workers=1))
        except EOFError as error:
            print("refused", error)
    """)
    assert "EOF" in script.wait_for("refused")
    script.finish()
