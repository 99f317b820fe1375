"""A short soak and a short run of the fuzzer, and proof that they notice each kind of failure."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the soak reads /proc")

ROOT = Path(__file__).parents[1]
ENV = {"PYTHONPATH": f"{ROOT}:{ROOT / 'src'}"}

PLANTED = """
    import os, runpy, threading
    from feedline.engine.consumer import Consumer

    def take_with_a_bug(self, take=Consumer._take, kept=[]):
        if self._driver.workers and self.position:
            {}
        return take(self)

    Consumer._take = take_with_a_bug
    runpy.run_module("soak", run_name="__main__")
"""


def summary_of(script):
    """Each row of the table, as its numbers by the kind of round."""
    kinds, *rows = (re.split(r" {2,}", line.strip()) for line in script.stdout.splitlines() if "  " in line)
    return {name: dict(zip(kinds, (int(each.replace(",", "")) for each in counts))) for name, *counts in rows}


@pytest.mark.parametrize("kind", ["clean", "forked", "torch", "tables", "store", "writes", "exits"])
def test_a_short_soak(run_script, kind):
    if kind == "torch" and not importlib.util.find_spec("torch"):
        pytest.skip("it needs torch")
    script = run_script("", "--kind", kind, "--rounds", 1, how=["-m", "soak"], env=ENV, deadline=110)
    summary = summary_of(script)
    assert summary["rounds"][kind] == 1
    assert any(name.startswith(("passes", "writes read back", "program ended")) for name in summary)


def test_a_short_fuzz(run_script):
    targets = "tar tfrecord example delimited json_lines index shard_cache disk_cache written state image audio video"
    script = run_script("", *targets.split(), "--inputs", 24, how=["-m", "soak.fuzz"], env=ENV, deadline=110)
    assert re.findall(r"(\w+) +24 inputs", script.stdout) == targets.split()


def test_the_fuzzer_finds_a_check_that_is_missing(run_script):
    program = """
        import runpy
        from feedline.writing import manifest

        manifest.expect_unchanged = lambda *_: None
        runpy.run_module("soak.fuzz", run_name="__main__")
    """
    script = run_script(program, "written", "--inputs", 48, env=ENV, code=1)
    assert re.search(r"FAILED: python -m soak.fuzz written --seed 0 --first \d+ --inputs 1\n", script.stderr)


def test_a_short_look_at_memory_and_descriptors(run_script):
    script = run_script("", "--flat", "all", "--batches", 1000, "--epochs", 40, how=["-m", "soak"], env=ENV)
    assert script.stdout.count(": flat\n") == 2


@pytest.mark.parametrize(
    ("bug", "hang", "words"),
    [
        ("take(self)", 40, "should be"),
        ("threading.Event().wait()", 4, "take_with_a_bug"),
        ("os.dup(0)", 12, "left behind: ["),
    ],
    ids=["lost batch", "hang", "leak"],
)
def test_a_planted_bug_fails_the_soak_with_a_way_to_replay_it(run_script, bug, hang, words):
    script = run_script(PLANTED.format(bug), "--kind", "clean", "--failures", 1, "--hang", hang, env=ENV, code=1)
    assert words in script.stderr
    assert re.search(r"python -m soak --seed 0 --kind clean --round \d+\n", script.stderr)


def test_the_soak_goes_on_after_a_failure_and_sees_what_outlives_a_program(run_script):
    program = """
        import runpy, subprocess
        from soak.rounds import Shift

        def play(self, rng, folder):
            assert self._round != 0, "planted"
            if self._round == 2:
                subprocess.run("sleep 100 &", shell=True)

        Shift._play = play
        runpy.run_module("soak", run_name="__main__")
    """
    script = run_script(program, "--kind", "clean", "--rounds", 3, "--hang", 12, env=ENV, code=1)
    assert re.findall(r"--round (\d)", script.stdout) == ["0", "2"]
    assert "planted" in script.stderr and "sleep" in script.stderr


def test_a_planted_leak_is_not_flat(run_script):
    bug = "kept.append(b'x' * 20_000)"
    script = run_script(PLANTED.format(bug), "--flat", "map", "--batches", 1000, "--epochs", 1, env=ENV, code=1)
    assert "GROWS" in script.stdout


def test_a_spawner_that_one_round_stopped_is_no_leak_of_the_next(run_script):
    """A loader stops a spawner that was killed while it owed a worker, and may end without needing another."""
    program = """
        import runpy
        from feedline.workers.posix import launcher
        from soak.rounds import Shift

        def play(self, rng, folder):
            if self._round % 2:
                launcher().acquire()
                launcher().release(True)
            else:
                launcher().stop()

        Shift._play = play
        runpy.run_module("soak", run_name="__main__")
    """
    assert summary_of(run_script(program, "--kind", "clean", "--rounds", 2, env=ENV))["rounds"]["clean"] == 2
