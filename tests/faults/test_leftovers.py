"""Promise 6: nothing is left behind, however the loader or the program ends.

`finish` and `nothing_left` check for processes, files and shared memory.
"""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from support import assert_gone, descendants, needs_fork, needs_signals, wait_until

import feedline as fl

pytestmark = pytest.mark.usefixtures("nothing_left", "either_start")

BUSY = """
import ctypes, os, signal, subprocess, sys, threading, time
import numpy as np, feedline as fl

def load(index):
    if index >= 4:
        os.write(1, b"stuck\\n")
        api = ctypes.pythonapi  # calls through it keep the interpreter lock
        api.PyThread_allocate_lock.restype = ctypes.c_void_p
        lock = ctypes.c_void_p(api.PyThread_allocate_lock())
        while True:
            api.PyThread_acquire_lock(lock, 1)
    return np.full(100_000, index)

loader = fl.Loader(fl.source(range(100)).map(load).batch(2), workers=2)
iterator = iter(loader)
batch = next(iterator)
os.write(1, b"pid %d\\n" % os.getpid())
"""


@pytest.mark.parametrize("ending", ["close", "drop", "drop in a cycle"])
def test_the_workers_and_threads_go_with_the_loader(ending):
    processes, threads = set(descendants()), set(threading.enumerate())
    holder = [fl.Loader(fl.source(range(10_000)).map(lambda x: np.full(9000, x)).batch(4), workers=2)]
    holder.append(iter(holder[0]))
    batch = next(holder[1])
    started = set(descendants()) - processes
    assert started
    if ending == "close":
        holder[0].close()
    elif ending == "drop":
        holder.clear()
    else:
        holder.append(holder)
        del holder
        gc.collect()
    assert_gone(started)
    wait_until(lambda: set(threading.enumerate()) <= threads, "the loader's threads to end")
    assert batch[:, -1].tolist() == [0, 1, 2, 3]


def test_a_program_that_the_users_code_started_goes_too():
    def start(_):
        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid

    with fl.Loader(fl.source([0]).map(start), workers=1) as loader:
        programs = [psutil.Process(pid) for pid in loader]
    assert_gone(programs)


def test_a_stream_that_is_broken_off_cleans_up(tmp_path):
    def read():
        (tmp_path / "scratch").touch()
        try:
            yield from range(10**9)
        finally:
            (tmp_path / "scratch").unlink()

    with fl.Loader(fl.stream(read), workers=1) as loader:
        for _ in loader:
            break
        wait_until(lambda: not os.listdir(tmp_path), "the generator's finally block", 5)


def test_no_code_runs_on_after_a_break(tmp_path):
    def load(sample):
        (tmp_path / str(sample)).touch()
        time.sleep(0.01)

    def has_stopped():
        count = len(os.listdir(tmp_path))
        time.sleep(0.3)
        return count == len(os.listdir(tmp_path))

    with fl.Loader(fl.source([0]).repeat().enumerate().map(load), workers=2) as loader:
        for _ in loader:
            break
        wait_until(has_stopped, "the workers to stop", 20)


def test_many_loaders_in_turn_leak_no_descriptors(run_script):
    script = run_script("""
        import psutil, feedline as fl
        counts = []
        with fl.Loader(fl.source([1]).map(lambda x: x), workers=1) as lasting:
            list(lasting)
            for _ in range(8):
                with fl.Loader(fl.source(range(9)).map(lambda x: x).batch(2), workers=1) as loader:
                    next(iter(loader))
                del loader
                counts.append(psutil.Process().num_handles() if psutil.WINDOWS else psutil.Process().num_fds())
        print(min(counts[5:]) - max(counts[:3]))
    """)
    assert int(script.stdout) <= 0


@pytest.mark.parametrize(
    ("ending", "code"),
    [("pass", 0), ("loader.close()", 0), ("del iterator, loader", 0), ("sys.exit(3)", 3), ("os._exit(4)", 4)],
)
def test_a_program_ends_silently_while_its_workers_are_stuck(start_script, ending, code):
    script = start_script(f"{BUSY}input()\n{ending}", how=["-X", "dev", "script.py"])
    script.wait_for("stuck")
    script.tell()
    assert script.finish(code).stderr == ""


def test_a_program_ends_while_its_threads_are_stuck(run_script):
    script = run_script("""
        import time, feedline as fl
        loader = fl.Loader(fl.source(range(9)).map(lambda x: x and time.sleep(1000)).batch(1), workers=fl.Threads(2))
        print(next(iter(loader)))
    """)
    assert (script.stdout, script.stderr) == ("[0]\n", "")


def test_nothing_is_left_when_the_parent_is_killed(start_script):
    script = start_script(BUSY + "input()")
    script.wait_for("stuck")
    parent = psutil.Process(int(script.wait_for("pid")))
    assert len(script.family) >= 2
    family = [parent, *script.family] if sys.platform == "linux" else []
    named = {region.path for process in family for region in process.memory_maps() if "/dev/shm/" in region.path}
    parent.kill()
    assert script.finish(code=None).stderr == ""
    assert not any(map(os.path.exists, named))


@pytest.mark.clean_only
def test_nothing_is_left_when_the_parent_is_killed_during_start_up(start_script, tmp_path):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    slow = "import os, time\nif 'IMPORTED' in os.environ: print('stuck'); time.sleep(1000)\ndef load(x): return x"
    (packages / "slow.py").write_text(slow)
    script = start_script("""
        import os, sys, feedline as fl
        sys.path.append(os.path.abspath("site-packages"))
        import slow
        os.environ["IMPORTED"] = "1"
        print("pid", os.getpid())
        list(fl.Loader(fl.source(range(9)).map(slow.load), workers=2))
    """)
    script.wait_for("stuck")
    psutil.Process(int(script.wait_for("pid"))).kill()
    assert script.family
    script.finish(code=None)


@needs_fork
def test_a_fork_that_outlives_the_killed_parent_does_not_keep_the_workers(start_script):
    script = start_script(BUSY + "input()\nif not os.fork():\n    os.write(1, b'fork\\n')\ntime.sleep(100)")
    script.wait_for("stuck")
    workers = set(script.family)
    script.tell()
    script.wait_for("fork")
    script.process.kill()
    assert_gone(workers)


@needs_signals
def test_ctrl_c_gives_one_traceback(start_script):
    script = start_script(
        BUSY + "signal.signal(signal.SIGINT, signal.default_int_handler)\nos.write(1, b'in\\n')\nlist(iterator)"
    )
    script.wait_for("stuck")
    script.wait_for("in")
    os.killpg(script.process.pid, signal.SIGINT)
    errors = script.finish(-signal.SIGINT).stderr
    assert errors.count("Traceback") == errors.count("KeyboardInterrupt") == 1


def test_after_ctrl_c_the_pass_goes_on_with_no_batch_lost(run_script):
    script = run_script("""
        import os, signal, threading, time, feedline as fl
        def load(index):
            while index == 10 and not os.path.exists("interrupted"):
                time.sleep(0.01)
            return index

        signal.signal(signal.SIGINT, signal.default_int_handler)
        loader = fl.Loader(fl.source(range(20)).map(load).batch(2), workers=2)
        iterator = iter(loader)
        batches = [next(iterator) for _ in range(5)]
        try:
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            next(iterator)
        except KeyboardInterrupt:
            open("interrupted", "w").close()
        print([int(x) for batch in [*batches, *iterator, *loader] for x in batch])
    """)
    assert (script.stdout, script.stderr) == (f"{[*range(20)] * 2}\n", "")


@needs_signals
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_the_loader_still_serves_a_script_that_handles_a_signal_to_the_whole_job(start_script, name, either_start):
    script = start_script(f"""
        import os, signal, feedline as fl
        signals = []
        signal.signal(signal.{name}, lambda *_: signals.append(1))
        loader = fl.Loader(fl.source(range(2000)).map(lambda x: (x, os.getpid())), workers=1, prefetch_bytes=1)
        iterator = iter(loader)
        samples = [next(iterator)]
        input("ready\\n")
        samples += [*iterator, *loader]
        print(len(signals), [x for x, _ in samples] == [*range(2000)] * 2, len({{pid for _, pid in samples}}))
    """)
    script.wait_for("ready")
    os.killpg(script.process.pid, getattr(signal, name))
    for process in script.family:  # as a cluster's scheduler does
        process.send_signal(getattr(signal, name))
    script.tell()
    script.finish()
    workers = 2 if either_start == "forked" else 1  # each pass has forks of its own
    assert (script.stdout, script.stderr) == (f"ready\n1 True {workers}\n", "")


@pytest.mark.clean_only
def test_a_worker_frees_the_large_dataset_of_the_pass_before():
    class Records:
        def __init__(self):
            self.rows, self.ring = [[row] for row in range(300_000)], self

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return gc.get_freeze_count() + len(gc.get_objects()), gc.isenabled()

    with fl.Loader(fl.source(Records()), workers=1) as loader:
        [(first, _)], _, [(third, collecting)] = (list(loader) for _ in range(3))
    assert third < first + 20_000 and collecting


@needs_signals
@pytest.mark.clean_only
def test_a_new_interpreter_survives_the_scripts_signals_while_it_starts(run_script, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        "import os, signal, sys\nif 'import work' in sys.orig_argv[-1]: os.kill(os.getpid(), signal.SIGUSR1)"
    )
    script = run_script(f"""
        import os, signal
        os.environ.update(FEEDLINE_PORTABLE="1", PYTHONPATH={str(site)!r})
        import feedline as fl
        with fl.Loader(fl.source([()]).map(lambda x: signal.pthread_sigmask(signal.SIG_BLOCK, x)), workers=1) as loader:
            print(list(loader), loader.stats().restarts)
    """)
    assert script.stdout == "[set()] 0\n"


@needs_signals
def test_closing_waits_for_a_child_that_is_slow_to_die(run_script):
    script = run_script("""
        import os, threading
        import psutil, feedline as fl

        loader = fl.Loader(fl.source(range(99)).map(abs), workers=1)
        next(iter(loader))
        [child], kill = psutil.Process().children(), os.killpg
        child.suspend()
        # As on a busy machine, where a killed process must first finish a read from disk.
        os.killpg = lambda pid, number: threading.Timer(1.2 * (pid == child.pid), kill, [pid, number]).start()
        loader.close()
        print(psutil.Process().children())
    """)
    assert script.stdout == "[]\n"
