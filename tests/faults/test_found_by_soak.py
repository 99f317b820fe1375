"""Each kind of fault that the soak has found, made to happen every time."""

import contextlib
import gc
import itertools
import json
import logging
import os
import signal
import sys
import threading
import time
import weakref

import psutil
import pytest
from support import fingerprint, one_pass, wait_until

import feedline as fl
from feedline.errors import UsageError
from feedline.sources.files import each
from feedline.sources.retries import retried

pytestmark = pytest.mark.usefixtures("warm_start", "nothing_left")


@pytest.mark.parametrize("workers", [1, 2, fl.Threads(1)], ids=str)
def test_a_slow_shard_loses_nothing_to_the_reads_of_the_one_before_it(workers):
    def read(shard):
        for position in range(3 + shard % 3):
            time.sleep(0.004)
            yield shard * 10 + position

    pipeline = fl.stream(read, shards=20).batch(1)
    assert fingerprint(one_pass(pipeline, workers=workers)) == fingerprint(one_pass(pipeline, workers=0))


def next_with_ctrl_c(batches, where, passed):
    """Sends Ctrl-C at the first place that is not in `passed`, of those in `where` at which Python can raise it."""

    def watch(frame, event, _):
        if event not in ("call", "c_return") or not (where(frame.f_code) or where(frame.f_back.f_code)):
            return
        if (place := (frame.f_code, frame.f_lasti, frame.f_back.f_code, frame.f_back.f_lasti)) not in passed:
            passed.add(place)
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)
    try:
        return next(batches)
    finally:
        sys.setprofile(None)


def outcomes(loader, take=next):
    found, batches = [], iter(loader)
    while True:
        try:
            found.append(fingerprint(take(batches)))
        except KeyboardInterrupt:
            continue
        except ZeroDivisionError as error:
            found.append(len(error.__notes__))
        except StopIteration:
            return found, [error.sample for error in loader.errors], json.dumps(loader.state_dict())


def in_files(*names):
    endings = tuple(os.sep + name for name in names)
    return lambda code: code.co_filename.endswith(endings)


@pytest.mark.parametrize("options", [{}, {"max_errors": 2}, {"frozen": True}], ids=str)
def test_ctrl_c_anywhere_in_next_loses_no_batch_error_or_epoch(options, caplog):
    caplog.set_level(logging.ERROR)
    pipeline = fl.source(range(24)).shuffle().map(lambda x: 60 // (x % 6)).batch(2)
    where, passed = in_files("loader.py", "consumer.py", "failures.py", "engine.py", "driver.py", "metrics.py"), set()
    inline = fl.Loader(pipeline, workers=0, seed=1, **options)
    with fl.Loader(pipeline, workers=1, seed=1, **options) as loader:
        for _ in range(2):
            assert outcomes(loader, lambda batches: next_with_ctrl_c(batches, where, passed)) == outcomes(inline)
    assert len(passed) > 50


@pytest.mark.parametrize("source", [fl.source(range(6)), fl.stream(lambda: range(6))], ids=["source", "stream"])
def test_ctrl_c_anywhere_in_an_inline_turn_loses_nothing_or_breaks_the_pass_off(source):
    where = in_files("driver.py", "dispatcher.py", "scheduler.py", "inline.py", "passes.py", "reorder_buffer.py")
    loader, passed, ends = fl.Loader(source.map(abs).batch(2, collate=list), workers=0), set(), set()
    expected, before = [[0, 1], [2, 3], [4, 5]], -1
    while before < (before := len(passed)):
        batches, found = iter(loader), []
        while True:
            try:
                found.append(next_with_ctrl_c(batches, where, passed) if len(passed) == before else next(batches))
            except KeyboardInterrupt:
                continue
            except (StopIteration, UsageError) as end:
                assert found == (expected if type(end) is StopIteration else expected[: len(found)])
                ends.add(type(end))
                break
    assert found == expected and len(passed) > 100 and len(ends) == 2


@pytest.mark.parametrize("workers", [0, 1, fl.Threads(1)], ids=str)
def test_ctrl_c_while_threads_start_leaves_none(workers):
    before, passed = set(threading.enumerate()), set()
    pipeline = fl.source(range(4)).map(abs, concurrency=2)
    for count in itertools.count():
        with fl.Loader(pipeline, workers=workers) as loader:
            try:
                next_with_ctrl_c(iter(loader), lambda code: code is threading.Thread.start.__code__, passed)
                break
            except KeyboardInterrupt:
                assert count < 100
    assert passed
    wait_until(lambda: set(threading.enumerate()) <= before, "the threads to end", 10)


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors")
def test_ctrl_c_while_files_and_shared_memory_are_made_leaves_none(tmp_path):
    makers, passed = {"memory_file", "anonymous_file", "attach", "unnamed_file"}, set()
    descriptors = psutil.Process().num_fds()
    with fl.Loader(fl.source(range(4)).map(abs).cache(tmp_path, "1"), workers=1, seed=0) as loader:
        found = outcomes(loader, lambda batches: next_with_ctrl_c(batches, lambda c: c.co_name in makers, passed))
    assert found[0] == fingerprint([0, 1, 2, 3])[1]
    assert len(passed) > 10
    gc.collect()
    wait_until(lambda: psutil.Process().num_fds() <= descriptors, "the descriptors to close", 10)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dropped_loader_closes_wherever_ctrl_c_lands_in_its_finalizer(workers, monkeypatch):
    lost, before, passed = [], set(threading.enumerate()), set()
    monkeypatch.setattr(sys, "unraisablehook", lambda stray: lost.append(stray.exc_type))
    where = in_files("engine.py", "driver.py", "dispatcher.py", "inline.py", "executor.py", "overlap.py")
    for count in itertools.count(1):
        loaders = [fl.Loader(fl.source(range(4)).map(abs, concurrency=2), workers=workers)]
        assert list(loaders[0]) == [0, 1, 2, 3]
        next_with_ctrl_c(iter(loaders.clear, 0), where, passed)
        wait_until(lambda: set(threading.enumerate()) <= before, "its threads to end", 10)
        if len(passed) < count:
            break
    assert len(lost) > 5
    assert set(lost) == {KeyboardInterrupt}


@pytest.mark.filterwarnings("ignore:feedline")
def test_a_loader_that_is_dropped_after_a_crash_goes():
    def crash(_):
        time.sleep(0.11)  # for the driver to see it at one mark
        os._exit(1)

    for _ in range(3):
        loader = fl.Loader(fl.source([0]).map(crash), workers=1)
        with contextlib.suppress(fl.WorkerCrashError):
            list(loader)
        alive = weakref.ref(loader)
        del loader
        wait_until(lambda: gc.collect() >= 0 and alive() is None, "the loader to go", 5)  # noqa: B023


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_while_a_file_is_read_leaves_it_closed(tmp_path):
    (path := tmp_path / "lines.txt").write_text("a\nb\n")
    passed = set()
    for count in itertools.count(1):
        with fl.Loader(fl.lines(path), workers=0) as loader, contextlib.suppress(KeyboardInterrupt):
            next_with_ctrl_c(iter(loader), in_files("files.py"), passed)
        if len(passed) < count:
            break
    gc.collect()
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


def test_a_worker_that_dies_as_it_makes_the_folder_for_blocks_leaves_none(start_script, tmp_path):
    script = start_script("""
        import os
        from feedline.sources.shard_cache import TemporaryCache

        def make_and_die(*arguments, make=os.mkdir):
            make(*arguments)
            os._exit(3)

        os.mkdir = make_and_die
        TemporaryCache("name", 100).get(["key"], lambda: [b"block"], 1)
    """)
    script.finish(3)
    wait_until(lambda: not os.listdir(tmp_path / "temporary"), "the folder to be removed")


def test_the_next_write_removes_the_draft_of_an_index_that_a_kill_has_left(run_script, tmp_path):
    program = """
        import os, sys
        import feedline as fl

        if sys.argv[1] == "die":
            os.replace = lambda old, new, replace=os.replace: os._exit(3) if "index" in new else replace(old, new)
        fl.source(range(4)).write("out", "tar", workers=0, progress=False)
    """
    run_script(program, "die", code=3)
    assert list(tmp_path.glob("out/.*"))
    run_script(program, "live")
    assert not list(tmp_path.glob("out/.*"))


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and counts descriptors")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_while_a_fork_looks_at_the_sockets_leaves_no_copy_of_one():
    passed, descriptors = set(), psutil.Process().num_fds()
    for count in itertools.count(1):
        with fl.Loader(fl.source([0]).map(abs), workers=fl.Forked(1)) as loader, contextlib.suppress(KeyboardInterrupt):
            next_with_ctrl_c(iter(loader), lambda code: code.co_name == "_server_of", passed)
        if len(passed) < count:
            break
    assert len(passed) > 3
    gc.collect()
    wait_until(lambda: psutil.Process().num_fds() <= descriptors, "the descriptors to close", 10)


def test_requests_that_overlap_neither_need_the_main_thread_nor_hold_up_the_exit(run_script):
    script = run_script("""
        import threading
        from feedline.sources.files import each

        def request(number):
            return 1 / number if number < 3 else threading.Event().wait()

        def train():
            threading.main_thread().join()
            print(each(request, [1, 2], at_once=True))
            try:
                each(request, [0, 3], at_once=True)
            except ZeroDivisionError:
                print("failed")

        threading.Thread(target=train).start()
    """)
    assert script.stdout == "[1.0, 0.5]\nfailed\n"


def test_a_request_that_nobody_waits_for_is_not_made_again():
    began = threading.Event()

    def refused():
        began.set()
        raise ConnectionRefusedError

    def request(number):
        if number:
            return retried(refused, "a file", timeout=300)
        began.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        each(request, [0, 1], at_once=True)
    wait_until(lambda: "feedline-request" not in {one.name for one in threading.enumerate()}, "it to give up", 30)


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors")
def test_a_socket_that_another_thread_closes_while_a_pass_begins_leaves_no_descriptor(run_script):
    run_script("""
        import os, socket, sys
        import psutil
        import feedline as fl

        number = socket.socket().detach()

        def reuse_its_number(frame, event, _):
            if event == "call" and frame.f_code.co_name == "_server_of" and frame.f_locals["number"] == number:
                with open("taken", "w") as file:
                    os.dup2(file.fileno(), number)

        with fl.Loader(fl.source([-1]).map(abs), workers=fl.Forked(1)) as loader:
            sys.setprofile(reuse_its_number)
            assert list(loader) == [1]
        assert [file.fd for file in psutil.Process().open_files() if file.path.endswith("taken")] == [number]
    """)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_a_fork_cuts_nothing_that_has_only_the_number_of_a_closed_connection(run_script):
    run_script("""
        import os, socket
        import feedline as fl

        server = socket.create_server(("127.0.0.1", 0))
        number = socket.create_connection(server.getsockname()).detach()
        near, far = socket.socketpair()
        os.register_at_fork(before=lambda: os.dup2(near.fileno(), number))  # as another thread might

        with fl.Loader(fl.source([b"a"]).map(lambda data: os.write(number, data)), workers=fl.Forked(2)) as loader:
            assert list(loader) == [1]
        assert far.recv(1) == b"a"
    """)
