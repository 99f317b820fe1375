"""`stats()`, the progress bar and the trace."""

import itertools
import json
import os
import sys
import time

import pytest
from support import wait_until

import feedline as fl
from feedline.engine.metrics import Metrics, Position, Work
from feedline.engine.stats import summarise
from feedline.torch.advice import WORDING

pytestmark = pytest.mark.usefixtures("warm_start")


def slow(x):
    time.sleep(0.4 if x == 13 else 0.004)
    return x


def stats_of(pipeline, **options):
    with fl.Loader(pipeline, **options) as loader:
        for _ in loader:
            pass
        return loader.stats()


@pytest.mark.parametrize("workers", [0, 2, fl.Threads(2)], ids=str)
def test_it_names_the_slow_stage_and_sample(workers):
    pipeline = fl.source(range(40)).shuffle().map(slow).filter(lambda x: x % 2).map(lambda x: 1 // (x - 3)).batch(4)
    stats = stats_of(pipeline, workers=workers, max_errors=1, seed=0)
    top = max(stats.stages, key=lambda stage: stage.seconds)
    assert top.name == "map(slow)" and top.seconds >= 0.55
    assert sum(stage.share for stage in stats.stages) == pytest.approx(1)
    assert (stats.slowest[0].sample, stats.slowest[0].stage) == (13, "map(slow)") and stats.slowest[0].seconds >= 0.39
    assert (stats.batches, stats.skipped, stats.restarts) == (5, 1, 0)
    assert stats.waited > 0.5 and stats.seconds >= 0.39
    assert "map(slow)" in str(stats) and str(stats).endswith(stats.advice)
    assert "<td" in stats._repr_html_() and "map(&lt;lambda&gt;)" in stats._repr_html_()


def test_a_slow_sample_is_found_among_calls_too_short_to_time():
    pipeline = fl.source(range(200_000)).map(lambda x: time.sleep(0.5) if x == 150_000 else None).batch(256)
    assert stats_of(pipeline, workers=1).slowest[0].sample == 150_000


def test_a_slow_consumer_does_not_wait_and_the_time_between_passes_is_left_out():
    with fl.Loader(fl.source(range(4)).map(abs), workers=1) as loader:
        assert "Nothing" in loader.stats().advice
        for _ in loader:
            time.sleep(0.05)
        stats = loader.stats()
        time.sleep(0.05)
        assert loader.stats().seconds == stats.seconds
        assert stats.seconds * (1 - stats.waited) >= 0.19
        assert sys.platform != "linux" or os.environ.get("FEEDLINE_PORTABLE") or stats.worker_bytes > 1e6
    assert loader.stats().batches == 4


@pytest.mark.filterwarnings("ignore:feedline")
def test_restarts_and_prefetched_bytes(tmp_path):
    def die_once(x):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return bytes(10**6)

    with fl.Loader(fl.source(range(5)).map(die_once), workers=1) as loader:
        batches = iter(loader)
        next(batches)
        wait_until(lambda: 4e6 <= loader.stats().prefetched_bytes < 6e6, "the prefetch")
        assert loader.stats().restarts == 1


@pytest.mark.parametrize(
    ("totals", "work", "words"),
    [
        ({"waited": 0.1}, {}, "your training step"),
        ({"workers": 0}, {}, 'workers="auto"'),
        ({"starting": 8}, {}, "starting the workers"),
        ({"starting": 8, "passes": 20}, {}, "frozen=True"),
        ({"receiving": 9}, {}, "moving results"),
        ({}, {"sending": 30}, "moving results"),
        ({}, {"is_stream": True}, "more shards"),
        ({}, {"cpu": 1}, "concurrency=N"),
        ({}, {"cpu": 1, "overlapped": {"map(f)"}}, "raise its concurrency"),
        ({}, {}, r"map(f), with 100% of the work, and it needs more CPU"),
    ],
)
def test_the_advice_follows_the_bottleneck(totals, work, words):
    metrics = Metrics()
    metrics.began(received := Position())
    received.count = 1000
    vars(metrics).update({"seconds": 10, "waited": 9, "workers": 1024, **totals})
    metrics.work["map(f)"] = Work(**{"is_stream": False, "seconds": 20, "cpu": 20, **work})
    assert words in summarise(metrics, None, 0).advice


@pytest.mark.parametrize(
    ("totals", "work", "words"),
    [
        ({"workers": 0}, {}, "num_workers"),
        ({"starting": 8, "passes": 20}, {}, "persistent_workers=True"),
        ({"receiving": 9}, {}, "batch_size"),
        ({}, {"cpu": 1}, "prefetch_factor"),
        ({}, {}, "make it cheaper"),
    ],
)
def test_a_data_loader_is_advised_in_its_own_terms(totals, work, words):
    metrics = Metrics()
    metrics.began(received := Position())
    received.count = 1000
    vars(metrics).update({"wording": WORDING, "seconds": 10, "waited": 9, "workers": 1024, **totals})
    metrics.work["map(f)"] = Work(**{"seconds": 20, "cpu": 20, **work})
    advice = summarise(metrics, None, 0).advice
    assert words in advice and not any(other in advice for other in (".cache", "frozen", " workers=", ".map("))


def test_the_bar_counts_each_pass(run_script):
    script = run_script("""
        import feedline as fl
        with fl.Loader(fl.source(range(20)).batch(4), progress=True) as loader:
            print(len(list(loader)), len(list(loader)))
    """)
    assert script.stdout.split() == ["5", "5"]
    assert "epoch 0: 100%" in script.stderr and "epoch 1: 100%" in script.stderr and "5/5" in script.stderr


def test_the_trace_is_whole_at_any_time_and_its_spans_do_not_overlap(tmp_path):
    path = tmp_path / "trace.json"
    with fl.Loader(fl.stream(lambda: range(12)).map(slow).batch(2), workers=2, trace=path) as loader:
        assert json.loads(path.read_text())["traceEvents"]
        list(loader)
    events = json.loads(path.read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert {"consumer", "reader 0", "worker 0"} <= set(tracks.values())
    spans = [event for event in events if event["ph"] == "X"]
    assert sorted(span["args"]["start"] for span in spans if span["name"] == "map(slow).batch(2)") == list(range(6))
    assert {"snapshot", "waiting"} <= {span["name"] for span in spans if tracks[span["tid"]] == "consumer"}
    for track in tracks:
        own = sorted((span["ts"], span["ts"] + span["dur"]) for span in spans if span["tid"] == track)
        assert all(one[1] <= following[0] for one, following in itertools.pairwise(own))


def test_overlapping_calls_are_timed_whole_and_lambdas_are_told_apart():
    waits = fl.source([0.3, 0.1, 0.5]).map(lambda x: x).map(lambda x: time.sleep(x), concurrency=3).batch(3)
    slowest = stats_of(waits, workers=1).slowest
    assert [(slow.sample, slow.stage) for slow in slowest[:2]] == [(2, "map(<lambda>) #2"), (0, "map(<lambda>) #2")]
    assert slowest[0].seconds >= 0.49


def test_filling_a_cache_counts_no_batches():
    assert stats_of(fl.source(range(100)).cache().batch(10), workers=0).batches == 10
