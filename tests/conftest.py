import gc
import os
import re
import signal
import sys

import pytest

import feedline as fl

pytest.register_assert_rewrite("support")

from support import PATIENCE, Script, assert_gone, descendants, shared_memory, wait_until  # noqa: E402

# A shell starts its background jobs with Ctrl-C ignored, which the scripts under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    config.addinivalue_line("markers", "clean_only: `either_start` runs it with clean workers alone")


def pytest_generate_tests(metafunc):
    if "either_start" in metafunc.fixturenames:
        can_fork = hasattr(os, "fork") and not metafunc.definition.get_closest_marker("clean_only")
        metafunc.parametrize("either_start", ["clean", "forked"] if can_fork else ["clean"], indirect=True)


@pytest.fixture
def either_start(request, monkeypatch):
    """Runs a test again with `fl.Forked(n)` for each `workers=n`, also in its scripts, unless it is `clean_only`."""
    if request.param == "forked":
        construct = fl.Loader.__init__

        def construct_forked(loader, pipeline, *, workers=2, **options):
            construct(
                loader, pipeline, workers=fl.Forked(workers) if type(workers) is int and workers else workers, **options
            )

        monkeypatch.setattr(fl.Loader, "__init__", construct_forked)
    return request.param


@pytest.fixture
def start_script(tmp_path, request):
    """Starts source code as a `Script` in `tmp_path`. What still runs at the end of the test is killed."""
    scripts = []

    def start_script(source, *arguments, **options):
        if "either_start" in request.fixturenames and request.getfixturevalue("either_start") == "forked":
            source = re.sub(r"\bworkers=([1-9]\d*)", r"workers=fl.Forked(\1)", source)
        scripts.append(Script(tmp_path, source, *arguments, **options))
        return scripts[-1]

    yield start_script
    for script in scripts:
        script.kill()


@pytest.fixture
def run_script(start_script):
    """Runs source code to its end. It must exit with `code` before the deadline, and leave no process or file."""

    def run_script(source, *arguments, code=0, deadline=PATIENCE, **options):
        return start_script(source, *arguments, **options).finish(code, deadline)

    return run_script


@pytest.fixture
def nothing_left():
    """Checks that the test leaves this process with no new descendant and no new shared memory."""
    processes, memory = set(descendants()), shared_memory()

    def memory_is_free():
        if shared_memory() - memory:
            gc.collect()
        return not shared_memory() - memory

    yield
    if hasattr(sys, "last_value"):  # the test has failed, and pytest holds its variables
        return
    wait_until(memory_is_free, "shared memory to be freed", 3)
    assert_gone(set(descendants()) - processes)


@pytest.fixture(scope="module")
def warm_start():
    """Keeps a loader open, as the other loaders of a program then start their workers much sooner."""
    with fl.Loader(fl.source([0]).map(lambda x: x), workers=1) as loader:
        list(loader)
        yield
