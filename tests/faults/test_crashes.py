"""A dead worker is replaced and its work replayed; a sample that keeps killing workers is named."""

import faulthandler
import os
import re
import time

import numpy as np
import psutil
import pytest
from support import WINDOWS, assert_gone, error_text, fingerprint, needs_fork, one_pass

import feedline as fl

pytestmark = [
    pytest.mark.usefixtures("warm_start", "nothing_left", "either_start"),
    pytest.mark.filterwarnings("ignore:feedline:RuntimeWarning"),
]


def killer(marker):
    """A function that kills a worker, as the system would, the first time that any process calls it."""
    here = os.getpid()

    def kill_once(pid=None):
        if (pid or os.getpid()) != here and not marker.exists():
            marker.touch()
            psutil.Process(pid).kill()

    return kill_once


@pytest.mark.parametrize("stage", ["sample", "filtered sample", "batch after a filter", "sample of a stream"])
def test_a_killed_worker_is_replaced_with_a_warning_and_the_bytes_are_the_same(stage, tmp_path):
    kill_once = killer(tmp_path / "killed")

    def augment(x):
        noise = np.random.rand(100)
        if np.any(x == 21):
            kill_once()
        return np.add.outer(x, noise)

    data = fl.source(range(60)).shuffle()
    pipeline = {
        "sample": data.map(augment).batch(4),
        "filtered sample": data.map(augment).filter(lambda x: x[0] % 1 < 0.8).batch(4),
        "batch after a filter": data.filter(bool).batch(4).map(augment),
        "sample of a stream": fl.stream(lambda: range(600)).map(augment).batch(4),
    }[stage]
    with pytest.warns(RuntimeWarning, match="worker"):
        batches = one_pass(pipeline, workers=2, seed=0)
    assert fingerprint(batches) == fingerprint(one_pass(pipeline, workers=0, seed=0))


@pytest.mark.clean_only
def test_a_worker_killed_while_it_unpickles_the_dataset_is_replaced(tmp_path):
    kill_once = killer(tmp_path / "killed")

    class Dataset(list):
        def __reduce__(self):
            return lambda: kill_once() or [1, 2, 3], ()

    with pytest.warns(RuntimeWarning):
        assert one_pass(fl.source(Dataset([1, 2, 3])).map(lambda x: -x), workers=1) == [-1, -2, -3]


def test_a_worker_killed_halfway_through_a_message_is_replayed(tmp_path):
    kill_once = killer(tmp_path / "killed")

    def arrive(index, pid):
        if index == 20:  # nothing is read meanwhile, so the worker gets stuck in the middle of a later message
            time.sleep(0.2)
            kill_once(pid)
        return index

    class Arrival(int):
        def __reduce__(self):
            return arrive, (int(self), os.getpid())

    pipeline = fl.source(range(60)).map(lambda x: (Arrival(x), bytes([x]) * 300_000)).batch(1, collate=list)
    with pytest.warns(RuntimeWarning):
        batches = one_pass(pipeline, workers=1)
    assert [batch == [(x, bytes([x]) * 300_000)] for x, batch in enumerate(batches)] == [True] * 60


def test_workers_killed_between_passes_leave_kept_batches_intact():
    pipeline = fl.source(range(32)).map(lambda x: (np.full(50_000, x), os.getpid())).batch(4)
    with fl.Loader(pipeline, workers=2) as loader:
        kept = list(loader)
        workers = [psutil.Process(pid) for pid in {int(pids[0]) for _, pids in kept}]
        for worker in workers:
            worker.kill()
        assert_gone(workers)
        kept += loader
    rows = np.concatenate([rows for rows, _ in kept])
    assert (rows == np.arange(64)[:, None] % 32).all()


def test_any_process_of_the_loader_may_be_killed_at_any_moment(run_script):
    script = run_script("""
        import contextlib, random, threading, time, warnings
        import numpy as np, psutil, feedline as fl

        def load(index):
            time.sleep(0.001)
            return np.random.rand(2000), str(index) * 5000

        def digest(loader):
            return [(rows.tobytes(), list(texts)) for rows, texts in loader]

        def kill_some():
            luck = random.Random(0)
            for pause in [0.01, 0.05, 0.1, 0.3, 0.02, 0.3, 0.01, 0.2]:
                time.sleep(pause)
                with contextlib.suppress(psutil.Error, OSError):
                    while not (victims := [p for p in psutil.Process().children(True) if "-c" in p.cmdline()]):
                        time.sleep(0.001)
                    luck.choice(victims).kill()

        warnings.simplefilter("ignore")
        pipeline = fl.source(range(100)).shuffle().map(load).batch(5)
        expected = digest(fl.Loader(pipeline, workers=0, seed=0))
        with fl.Loader(pipeline, workers=3, seed=0) as loader:
            storm = threading.Thread(target=kill_some, daemon=True)
            storm.start()
            while storm.is_alive():
                loader.set_epoch(0)
                assert digest(loader) == expected
        print("the same")
    """)
    assert script.stdout == "the same\n"


@pytest.mark.parametrize(
    ("crash", "fate"),
    [
        ("segfault", "(?i)SIGSEGV|access violation|0xC0000005|code 3" if WINDOWS else "SIGSEGV"),
        ("exit", "code 7"),
        ("exit quietly", "code 0"),
    ],
    ids=["segfault", "exit", "exit quietly"],
)
def test_a_sample_that_always_kills_its_worker_is_named_at_its_place(crash, fate):
    def decode(sample):
        if sample == 1013 and crash == "segfault":
            faulthandler._sigsegv()
        if sample == 1013:
            os._exit(7 if crash == "exit" else 0)
        return sample

    data, received = list(range(1000, 1040)), []
    with fl.Loader(fl.source(data).map(decode).batch(4), workers=2) as loader:
        with pytest.raises(fl.WorkerCrashError) as caught:
            for batch in loader:
                received += batch.tolist()
        assert received == data[:12]
        data[13] = 0
        assert np.concatenate(list(loader)).tolist() == data
    text = error_text(caught.value)
    assert "map(decode)" in text and re.search(r"sample 13\b", text) and re.search(fate, text)
    assert crash != "segfault" or ("test_crashes.py" in text and "faulthandler._sigsegv()" in text)


def test_a_sample_that_always_gets_its_worker_killed_is_named():
    pipeline = fl.source(range(9)).map(lambda x: psutil.Process().kill() if x == 5 else x)
    with pytest.raises(fl.WorkerCrashError, match=r"sample 5\b"):
        one_pass(pipeline, workers=1)


@pytest.mark.clean_only
def test_a_dataset_that_kills_every_worker_at_start_up_is_an_error():
    class Dataset(list):
        def __reduce__(self):
            return os._exit, (9,)

    with pytest.raises(fl.WorkerCrashError, match="code 9"):
        one_pass(fl.source(Dataset(range(100))).map(lambda x: x), workers=2)


@pytest.mark.parametrize("when", ["reading", "idle"])
def test_the_death_of_a_streams_reader_is_an_error_not_the_end(when, tmp_path):
    kill_once = killer(tmp_path / "killed")

    def read():
        for index in range(100_000):
            if index == 300 and when == "reading":
                kill_once()
            yield index, os.getpid()

    received = []
    with fl.Loader(fl.stream(read), workers=2, prefetch_bytes=1) as loader:
        with pytest.raises(fl.WorkerCrashError, match=r"stream\(read\)"):
            for index, reader in loader:
                received.append(index)
                if when == "idle":
                    kill_once(reader)
        assert received == list(range(len(received)))
        assert next(iter(loader))[0] == 0


@needs_fork
def test_a_death_is_noticed_while_a_child_of_the_worker_holds_its_channel(tmp_path):
    kill_once = killer(tmp_path / "killed")

    def load(sample):
        if not (tmp_path / "killed").exists():
            if not os.fork():
                time.sleep(100)
                os._exit(0)
            kill_once()
        return sample

    with pytest.warns(RuntimeWarning, match="SIGKILL"):
        assert one_pass(fl.source(range(5)).map(load), workers=1, timeout=None) == list(range(5))


@pytest.mark.filterwarnings("error")
def test_replay_works_when_warnings_are_errors(tmp_path):
    kill_once = killer(tmp_path / "killed")
    assert one_pass(fl.source(range(5)).map(lambda x: kill_once() or x), workers=1) == list(range(5))


@pytest.mark.filterwarnings("ignore:feedline")
def test_a_death_while_large_pickles_are_being_sent_is_replayed(tmp_path):
    def length(text):
        if (number := int(text[:5])) % 150 == 99 and not (tmp_path / str(number)).exists():
            (tmp_path / str(number)).touch()
            os._exit(1)
        return number

    texts = fl.stream(lambda: (f"{number:05}" * 4000 for number in range(1200)))
    assert np.concatenate(one_pass(texts.map(length).batch(16), workers=2)).tolist() == list(range(1200))
