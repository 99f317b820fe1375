"""`fl.Forked`: workers that see all of the script, and what goes wrong only in a fork."""

import concurrent.futures
import dataclasses
import importlib.util
import itertools
import multiprocessing
import os
import signal
import socket
import socketserver
import tempfile
import threading
import time
import zipfile

import numpy as np
import psutil
import pytest
from support import assert_gone, error_text, fingerprint, needs_fork, one_pass

import feedline as fl
from feedline import linux

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore:.*use of fork")]
needs_linux = pytest.mark.skipif(not linux.AVAILABLE, reason="only Linux shows waits and reopens descriptors")

TWO = fl.Forked(2)


def test_the_batches_are_those_of_any_other_workers(nothing_left):
    rng = np.random.default_rng(0)
    pipeline = fl.source(range(60)).shuffle().map(lambda i: (i, rng.random(), np.random.rand(), np.full(9000, i)))
    pipeline = pipeline.filter(lambda row: row[0] % 7).batch(4)

    def epochs(workers):
        with fl.Loader(pipeline, workers=workers, seed=1) as loader:
            return fingerprint([list(loader), list(loader)])

    assert epochs(TWO) == epochs(0)


def test_each_pass_sees_what_no_pickle_could_carry_as_it_was_at_its_start(tmp_path):
    held = {"value": 1, "generator": (n for n in ())}

    def read(index):
        if index == 30 and not (tmp_path / "fuse").exists():
            (tmp_path / "fuse").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return held["value"]

    with fl.Loader(fl.source(range(40)).map(read), workers=TWO, prefetch_bytes=1) as loader:
        batches = iter(loader)
        first, held["value"] = next(batches), 2
        with pytest.warns(RuntimeWarning, match="Replacing"):
            assert [first, *batches] == [1] * 40
        assert list(loader) == [2] * 40


def test_kept_batches_stay_intact_while_later_passes_use_their_workers_buffers(nothing_left):
    def make(index):
        return np.full(50_000, index + 100 * epoch)

    kept = []
    with fl.Loader(fl.source(range(12)).map(make).batch(2), workers=TWO) as loader:
        for epoch in range(4):
            for step, batch in enumerate(loader):
                assert batch[:, -1].tolist() == [100 * epoch + 2 * step, 100 * epoch + 2 * step + 1]
                if step % 3 == 2:
                    kept.append((batch, batch.copy()))
    assert all(np.array_equal(*pair) for pair in kept)
    kept.clear()


def test_a_local_class_comes_back_as_itself_and_unchanged():
    @dataclasses.dataclass(slots=True)
    class Sample:
        index: int

    class Counted:
        count = 0

    def make(index):
        Counted.count += 1
        return Sample(index), Counted()

    pipeline = fl.source(range(6)).map(make).filter(lambda _: True).batch(2, collate=list).map(lambda pairs: pairs)
    pairs = list(itertools.chain.from_iterable(one_pass(pipeline, workers=TWO)))
    assert [(sample, type(counted)) for sample, counted in pairs] == [(Sample(index), Counted) for index in range(6)]
    assert Counted.count == 0


@pytest.fixture
def held_lock():
    """As if another thread of the script held it at the moment of the fork."""
    with (lock := threading.Lock()):
        yield lock


@needs_linux
def test_a_deadlock_before_the_first_batch_moves_the_loader_to_clean_workers(held_lock, nothing_left):
    @dataclasses.dataclass
    class Sample:
        value: int

    scale = [1]

    def read(index):
        with held_lock:
            return Sample(index * scale[0])

    with fl.Loader(fl.source(range(6)).map(read), workers=TWO) as loader:
        threading.Timer(0.5, scale.__setitem__, (0, 10)).start()
        with pytest.warns(RuntimeWarning, match=r"(?s)now uses clean workers.*map\(read\), on sample.*with held_lock"):
            assert list(loader) == [Sample(index) for index in range(6)]
        assert list(loader) == [Sample(10 * index) for index in range(6)]


@needs_linux
def test_if_clean_workers_cannot_take_over_both_causes_are_named():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(time.sleep, 0).result()
        time.sleep(0.1)  # for its thread to count as idle
        with pytest.raises(fl.StallError, match=r"(?s)deadlocked in a forked worker.*can't take over.*`pool"):
            one_pass(fl.source(range(4)).map(lambda index: pool.submit(abs, index).result()), workers=TWO)


@needs_linux
def test_a_later_deadlock_is_tried_once_more_and_then_raises(held_lock):
    def read(index):
        if index == 5:
            held_lock.acquire()
        return index

    with fl.Loader(fl.source(range(8)).map(read), workers=TWO) as loader:
        batches = iter(loader)
        with pytest.warns(RuntimeWarning, match="trying once more"), pytest.raises(fl.StallError) as caught:
            assert [next(batches) for _ in range(6)]
    assert caught.value.sample == 5
    assert all(words in str(caught.value) for words in ("deadlocked", "twice", "held_lock.acquire", "clean workers"))


@pytest.mark.filterwarnings("error:feedline")
def test_slow_work_is_no_deadlock():
    def slow(index):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(time.sleep, 1.4).result() if index else threading.Event().wait(1.4)

    assert one_pass(fl.source(range(2)).map(slow), workers=TWO) == [False, None]


def test_a_library_that_refuses_a_fork_gets_clean_workers():
    script = os.getpid()

    def read(index):
        if psutil.Process().cmdline() == psutil.Process(script).cmdline():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        return index

    with pytest.warns(RuntimeWarning, match="now uses clean workers.*CUDA"):
        assert one_pass(fl.source(range(6)).map(read), workers=TWO) == list(range(6))


@needs_linux
def test_workers_do_not_move_each_others_place_in_a_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for index in range(400):
            archive.writestr(str(index), bytes([index % 256]) * 20_000)
    with zipfile.ZipFile(tmp_path / "a.zip") as archive, tempfile.TemporaryFile(buffering=0) as scratch:
        scratch.write(bytes(range(200)))

        def read(index):
            scratch.seek(index % 200)
            return set(archive.read(str(index))), scratch.read(1)[0]

        found = one_pass(fl.source(range(400)).map(read), workers=TWO)
        assert found == [({index % 256}, index % 200) for index in range(400)]
        assert scratch.tell() == 200


@pytest.mark.parametrize("mode", ["w", "a", "w+", "a+"])
def test_a_log_keeps_every_line(tmp_path, mode):
    with open(tmp_path / "log", mode, buffering=1) as log:
        print("start", file=log)
        one_pass(fl.source(range(20)).map(lambda index: log.write(f"{index}\n")), workers=TWO)
        print("end", file=log)
    assert sorted((tmp_path / "log").read_text().split()) == sorted(["start", "end", *map(str, range(20))])


@pytest.fixture
def echo():
    class Echo(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                self.wfile.write(line)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        with socket.create_connection(server.server_address, 10) as connection:
            yield connection
        server.shutdown()


def test_several_workers_never_share_a_connection(echo):
    def ask(index):
        echo.sendall(b"%d\n" % index)
        return int(echo.recv(99))

    assert one_pass(fl.source(range(3)).map(ask), workers=fl.Forked(1)) == [0, 1, 2]
    for use in (ask, lambda _: echo.recv(99)):
        with pytest.raises(OSError) as caught:
            one_pass(fl.source(range(3)).map(use), workers=TWO)
        assert f"127.0.0.1:{echo.getpeername()[1]}" in error_text(caught.value)
    assert ask(7) == 7


def test_the_objects_of_multiprocessing_are_shared():
    context = multiprocessing.get_context("fork")
    count, queue = context.Value("i", 0), context.Queue()
    with context.Manager() as manager:
        squares = manager.dict({index: index**2 for index in range(200)})
        assert squares[3] == 9  # which opens the connection that workers must not use

        def read(index):
            with count.get_lock():
                count.value += 1
            queue.put(index)
            return squares[index]

        assert one_pass(fl.source(range(200)).map(read), workers=TWO) == [index**2 for index in range(200)]
    assert (count.value, sorted(queue.get(timeout=10) for _ in range(200))) == (200, list(range(200)))


def test_a_default_timeout_for_sockets_changes_nothing():
    ours, theirs = multiprocessing.Pipe()
    socket.setdefaulttimeout(0.05)
    try:
        with ours, theirs, fl.Loader(fl.source(range(8)).map(abs), workers=TWO, prefetch_bytes=1) as loader:
            assert [time.sleep(0.2 * (index == 1)) or index for index in loader] == list(range(8))
            assert os.get_blocking(ours.fileno())
    finally:
        socket.setdefaulttimeout(None)


def test_a_program_that_sets_the_terminal_is_not_stopped(run_script):
    script = run_script("""
        import os, pty, subprocess
        import feedline as fl

        pid, terminal = pty.fork()
        if not pid:
            quiet = fl.source([0]).map(lambda _: subprocess.call(["stty", "-echo"]))
            os._exit(sum(fl.Loader(quiet, workers=fl.Forked(1), timeout=10)))
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """)
    assert script.stdout == "0\n"


def test_a_killed_fork_server_is_an_error_and_the_next_pass_works():
    def read(index):
        if index == 3 and is_armed:
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    is_armed = True
    with fl.Loader(fl.source(range(6)).map(read), workers=TWO) as loader:
        with pytest.warns(RuntimeWarning), pytest.raises(fl.FeedlineError, match="no worker can be replaced"):
            list(loader)
        is_armed = False
        assert list(loader) == list(range(6))


def test_nothing_of_the_scripts_is_finalised_or_written_twice(run_script):
    script = run_script("""
        import atexit, gc, os, sys, tempfile
        import feedline as fl

        class Garbage:
            def __del__(self):
                os.write(1, b"finalised ")

        gc.disable()
        garbage = Garbage()
        garbage.itself = garbage
        del garbage
        folder = tempfile.TemporaryDirectory()
        atexit.register(os.write, 1, b"exited ")
        sys.stdout = open(1, "w", closefd=False)
        print("buffered", end=" ")
        try:
            with fl.Loader(fl.source(range(4)).map(lambda _: gc.collect()), workers=fl.Forked(2)) as loader:
                list(loader), list(loader)
        finally:
            os.write(1, b"unwound ")
        assert os.path.isdir(folder.name)
    """)
    assert sorted(script.stdout.split()) == ["buffered", "exited", "finalised", "unwound"]


@pytest.mark.parametrize("ending", ["ctrl-c", "sigkill"])
def test_workers_end_with_the_script(start_script, ending):
    script = start_script("""
        import time
        import feedline as fl

        list(fl.Loader(fl.source(range(4)).map(lambda _: print("asleep") or time.sleep(600)), workers=fl.Forked(2)))
    """)
    script.wait_for("asleep")
    assert len(script.family) >= 2
    os.killpg(script.process.pid, signal.SIGINT) if ending == "ctrl-c" else script.process.kill()
    assert_gone(script.family)
    assert script.finish(code=None).stderr.count("Traceback") == (ending == "ctrl-c")


@needs_linux
@pytest.mark.parametrize(
    ("library", "use"),
    [
        ("torch", "torch.set_num_threads(2) or int((torch.ones(1000, 1000) + 1).sum())"),
        ("jax", "int(jax.jit(lambda x: (x @ x).sum())(jax.numpy.ones((300, 300))))"),
        ("tensorflow", "int(tensorflow.function(lambda x: x * x + x)(tensorflow.ones((900, 900)))[0, 0])"),
        ("polars", "polars.DataFrame({'a': range(100_000)}).group_by('a').len().height"),
    ],
    ids=["torch", "jax", "tensorflow", "polars"],
)
def test_a_thread_pool_that_the_script_has_used(run_script, library, use):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    script = run_script(f"""
        import {library}
        import feedline as fl

        def compute(_):
            return {use}

        expected = compute(0)
        assert list(fl.Loader(fl.source(range(3)).map(compute), workers=fl.Forked(2))) == [expected] * 3
    """)
    assert "now uses clean workers" in script.stderr
