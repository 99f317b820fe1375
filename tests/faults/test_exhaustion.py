"""Running out of memory, descriptors or disk is an error with a remedy. Each script lowers only its own limits."""

import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")

PRELUDE = """
import contextlib, errno, gc, json, os, resource, warnings
from resource import RLIMIT_AS, RLIMIT_FSIZE, RLIMIT_NOFILE
import numpy as np
import psutil
import feedline as fl

MB = 1 << 20
warnings.simplefilter("ignore")
list(fl.Loader(fl.arrays(np.arange(2)), workers=0))  # its imports are not what is to fail

@contextlib.contextmanager
def limit(kind, value, pid=0):
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (value, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, kind, before)

def memory_plus(spare, pid=None):
    return psutil.Process(pid).memory_info().vms + spare

def limiting_the_worker(kind, value):
    def lower(sample):
        resource.setrlimit(kind, (value(), resource.getrlimit(kind)[1]))
        return sample
    return lower

def outcome(pipeline, **options):
    try:
        with fl.Loader(pipeline, **{"workers": 1, **options}) as loader:
            return f"{len(list(loader))} batches"
    except Exception as error:
        return "\\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])

def expect(found, *words):
    assert all(word in found for word in words), found

def warm_spawner():
    loader = fl.Loader(fl.source([0]).map(abs), workers=1)
    list(loader)
    return loader
"""


@pytest.fixture
def check(run_script):
    return lambda source: run_script(PRELUDE + textwrap.dedent(source))


def test_descriptors_run_out_at_each_step_of_starting(check):
    script = check("""
        pipeline = fl.source(range(8)).map(lambda x: np.full(5000, x)).filter(len).map(np.negative).batch(2)
        me, found = psutil.Process(), []
        held = me.num_fds()
        while "4 batches" not in found:
            with limit(RLIMIT_NOFILE, held - 1 + len(found)):
                found.append(outcome(pipeline))
            gc.collect()
            assert (me.num_fds(), me.children()) == (held, []), found
        for error in found[:-1]:
            expect(error, "OSError", "out of file descriptors", "ulimit -n")
        print(len(found))
    """)
    assert int(script.stdout) > 5
    assert script.stderr == ""


def test_descriptors_run_out_in_a_worker(check):
    script = check("""
        keeper, lower = warm_spawner(), limiting_the_worker(RLIMIT_NOFILE, lambda: 3)
        source = fl.source(range(40))
        opening = source.map(lower).map(lambda _: open("script.py"))
        sending = source.map(lower).map(lambda _: np.zeros(MB)).batch(2)
        receiving = fl.stream(lambda: (np.zeros(2000 << n) for n in range(9))).map(lower).map(len)
        for pipeline in (opening, sending, receiving):
            expect(outcome(pipeline), "OSError", "out of file descriptors", "ulimit -n")
    """)
    assert script.stderr == ""


def test_memory_runs_out_in_the_script(check):
    script = check("""
        with limit(RLIMIT_AS, memory_plus(MB)):
            expect(outcome(fl.arrays(np.arange(4)), workers=fl.Threads(1)), "out of threads or of memory", "ulimit")
        with limit(RLIMIT_AS, memory_plus(MB)):
            expect(outcome(fl.source([0]).map(abs)), "out of ", "ulimit")
        assert psutil.Process().children() == []

        keeper, table = warm_spawner(), np.zeros((400, MB), np.uint8)
        results = fl.source(range(4)).map(lambda _: np.zeros(140 * MB, np.uint8))
        for pipeline, workers in [(fl.source(table).map(len), 1), (results, 1), (results.cache(), 1), (results, 0)]:
            with limit(RLIMIT_AS, memory_plus(100 * MB)):
                expect(outcome(pipeline, workers=workers), "out of memory", "fewer workers")
        expect(outcome(fl.source(range(4)).map(abs)), "4 batches")
    """)
    assert script.stderr == ""


def test_memory_runs_out_in_a_worker(check):
    script = check("""
        keeper = warm_spawner()
        source = fl.source(range(40)).map(limiting_the_worker(RLIMIT_AS, lambda: memory_plus(30 * MB)))
        expect(outcome(source.map(lambda _: np.zeros(100 * MB))), "MemoryError", "sample 0", "out of memory")
        expect(outcome(source.map(lambda _: np.zeros(MB)).batch(20)), "batch(20)", "out of memory")
        expect(outcome(source.map(lambda _: bytes(20 * MB))), "out of memory")

        [spawner] = psutil.Process().children()
        with limit(RLIMIT_AS, memory_plus(20 * MB, spawner.pid), spawner.pid):
            expect(outcome(fl.source(np.zeros((50, MB), np.uint8)).map(len)), "can't map", "out of memory")
    """)
    assert script.stderr == ""


def test_a_cache_that_does_not_fit_leaves_nothing_and_is_filled_later(check):
    check("""
        keeper, cached = warm_spawner(), fl.source(range(400)).map(lambda _: np.zeros(100)).cache("cache", "1")
        with limit(RLIMIT_FSIZE, 200_000):
            expect(outcome(cached.batch(100), workers=0), "OSError", "the cache in ", "ulimit -f")
        assert os.listdir("cache") == []
        expect(outcome(cached.batch(100)), "4 batches")

        def write(_):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        expect(outcome(fl.source([0]).map(write)), "No space left", "out of disk space", "another disk")
    """)


def test_a_trace_that_does_not_fit_ends_whole_and_says_so(check):
    script = check("""
        with limit(RLIMIT_FSIZE, 5000):
            expect(outcome(fl.source(range(200)).map(abs), workers=0, trace="trace.json"), "200 batches")
        with open("trace.json") as file:
            assert len(json.load(file)["traceEvents"]) > 10
    """)
    [line] = script.stderr.splitlines()
    assert "trace.json ends here" in line
    assert "ulimit -f" in line
