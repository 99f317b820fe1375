import json

import pytest


def test_json_is_clean_whatever_the_code_prints_and_the_loader_s_options_count(cli, tmp_path):
    script = cli(
        """
        import atexit, os, time
        import feedline as fl

        print("from the script")
        atexit.register(print, "at exit")

        def load(i):
            os.write(1, b"from a worker\\n")
            time.sleep(0.002)
            return 1 // i

        loader = fl.Loader(fl.source(range(50)).map(load).repeat().batch(2), workers=1, max_errors=10**6)
        """,
        *("profile", "script.py:loader", "--json", "--seconds", "0.2", "--workers", "0,auto", "--trace", "trace.json"),
    )
    report = json.loads(script.stdout)
    assert all(text in script.stderr for text in ("from the script", "from a worker", "at exit"))
    assert [trial["workers"] for trial in report["throughput"]] == [0, "auto", 1]
    assert all(trial["batches_per_second"] > 0 < trial["start_seconds"] for trial in report["throughput"])
    assert (report["stats"]["workers"], report["stats"]["skipped"] > 0) == (1, True)
    assert "map(load)" in [stage["name"] for stage in report["stats"]["stages"]]
    assert "worker 0" in (tmp_path / "trace.json").read_text()


def test_the_text_has_both_tables_and_a_count_that_fails_gets_a_row(cli):
    script = cli(
        """
        import feedline as fl

        numbers = (number for number in [1])
        loader = fl.Loader(fl.source(range(5)).map(lambda i: numbers and i), workers=0)
        """,
        *("profile", "script.py:loader", "--seconds", "0.1", "--workers", "0,1"),
    )
    assert "consumer waited" in script.stdout
    inline, one = script.stdout.splitlines()[-2:]
    assert (inline.split()[0], "#" in inline) == ("0", True)
    assert one.split()[:3] == ["1", "failed:", "ShippingError:"]


STUCK_HERE = """
import itertools, os, time
import feedline as fl

HERE = os.getpid()

def sleep():
    time.sleep(600)

def ignore_ctrl_c():
    while True:
        try:
            time.sleep(600)
        except KeyboardInterrupt:
            pass

def hold_the_lock():
    sum(itertools.count())

def load(i):
    time.sleep(0.05)  # a batch takes longer than the timeout, which is for one sample
    if i == 14 and os.getpid() == HERE:
        {stall}()
    return i

loader = fl.Loader(fl.source(range(99)).map(load).batch(12), workers={workers}, timeout=0.5)
"""


def test_a_stall_without_workers_is_named_and_the_other_counts_are_reported(cli):
    source = STUCK_HERE.format(stall="sleep", workers=1)
    script = cli(source, "profile", "script.py:loader", "--json", "--seconds", "0.1", "--workers", "0")
    inline, one = json.loads(script.stdout)["throughput"]
    assert inline["error"].startswith("StallError: map(load), on sample 14 made no progress for 0.5 s")
    assert "time.sleep(600)" in inline["error"]
    assert one["batches_per_second"] > 0


@pytest.mark.parametrize("stall", ["ignore_ctrl_c", "hold_the_lock"])
def test_a_stall_that_does_not_give_way_ends_the_command_with_its_stack(cli, stall):
    script = cli(STUCK_HERE.format(stall=stall, workers=0), "profile", "script.py:loader", "--workers", "0", code=1)
    assert f" in {stall}\n" in script.stderr


def test_a_failing_sample_ends_it_with_the_line_at_fault(cli):
    source = "import feedline as fl\npipeline = fl.source([1, 0]).map(lambda x: 1 // x)"
    script = cli(source, "profile", "script.py:pipeline", code=1)
    assert "on sample 1" in script.stdout
    assert 'script.py", line 2' in script.stdout
