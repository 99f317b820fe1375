"""A short soak, and proof that the soak notices each kind of failure."""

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


def test_a_short_soak(run_script):
    script = run_script("", "--seed", 0, "--seconds", 10, how=["-m", "soak"], env=ENV, deadline=110)
    counts = {name: int(count.replace(",", "")) for count, name in re.findall(r"([\d,]+)  (.*)", script.stdout)}
    assert counts["worker killed"] and counts["stopped and continued"] and counts["batches"], script
    assert script.stderr == ""


def test_a_short_look_at_memory_and_descriptors(run_script):
    script = run_script("", "--flat", "all", "--batches", 1000, "--epochs", 40, how=["-m", "soak"], env=ENV)
    assert script.stdout.count(": flat\n") == 2


@pytest.mark.parametrize(
    ("bug", "hang", "words"),
    [
        ("take(self)", 40, "should be"),
        ("threading.Event().wait()", 4, "take_with_a_bug"),
        ("os.dup(0)", 12, "left behind: [('descriptors'"),
    ],
    ids=["lost batch", "hang", "leak"],
)
def test_a_planted_bug_fails_the_soak_with_a_way_to_replay_it(run_script, bug, hang, words):
    script = run_script(PLANTED.format(bug), "--seed", 11, "--hang", hang, env=ENV, code=1)
    assert words in script.stderr
    assert re.search(r"python -m soak --seed 11 --round \d+\n", script.stderr)


def test_a_planted_leak_is_not_flat(run_script):
    bug = "kept.append(b'x' * 20_000)"
    script = run_script(PLANTED.format(bug), "--flat", "map", "--batches", 1000, "--epochs", 1, env=ENV, code=1)
    assert "GROWS" in script.stdout


def test_a_spawner_that_one_round_stopped_is_no_leak_of_the_next(run_script):
    """A loader stops a spawner that was killed while it owed a worker, and may end without needing another."""
    program = """
        import runpy
        from feedline.workers.posix import launcher
        from soak.rounds import Soak

        def play(self):
            if self._round % 2:
                launcher().acquire()
                launcher().release(True)
            else:
                launcher().stop()
            self.tally["interrupted"] += 1

        Soak._play = play
        runpy.run_module("soak", run_name="__main__")
    """
    assert "passed: 2 faults" in run_script(program, "--faults", 2, "--hang", 12, env=ENV).stdout
