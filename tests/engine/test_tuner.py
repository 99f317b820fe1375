"""The tuner on simulated machines, and `workers="auto"` on this one."""

import atexit
import contextlib
import itertools
import math
import os
import time
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support import PATIENCE, descendants, fingerprint, wait_until

import feedline as fl
from feedline.engine import tuner
from feedline.engine.machine import cpu_share

CORES = [2, 3, 8, 32, 96, 256]
GB = 1 << 30


@dataclass
class World:
    cores: int
    cpu: float = 0.02  # seconds of each task
    wait: float = 0
    served: float = math.inf  # tasks a second that whatever they wait for can serve
    demand: float = math.inf  # tasks a second that the consumer can take
    memory: float = 512 * GB
    worker_bytes: float = 20 << 20

    def rate(self, workers):
        return min(workers / (self.cpu + self.wait), self.cores / self.cpu, self.served, self.demand)

    def machine(self, workers):
        return tuner.Machine(self.cores, self.memory - workers * self.worker_bytes, workers and self.worker_bytes)

    def measure(self, workers, noise):
        rate, alone = self.rate(workers), self.cpu + self.wait
        starved = rate < self.demand
        task = workers / rate if starved else alone
        computing = self.cpu / (task if rate == self.served else alone)
        waited = 1 - rate / self.demand
        return tuner.Measured(
            max(0.2, 2 * task), waited, rate * task, rate * task, task * noise(), min(1, computing * noise())
        )

    def run(self, seconds, setting=None):
        """The time and the setting after each step."""
        rng, now = np.random.default_rng(0), 0
        setting = setting or tuner.first_setting(self.machine(0))
        steps = [(now, setting)]
        while now < seconds:
            measured = self.measure(setting.workers, lambda: rng.uniform(0.97, 1.03))
            setting, now = tuner.tune(setting, measured, self.machine(setting.workers)), now + measured.seconds
            steps.append((now, setting))
        return steps


def sizes(steps, after=0):
    return [setting.workers for now, setting in steps if now >= after]


@pytest.mark.parametrize("cores", CORES)
@pytest.mark.parametrize("wait", [0, 0.002, 0.01, 0.06, 0.3])
def test_within_a_tenth_of_the_best_within_three_seconds(cores, wait):
    world = World(cores, wait=wait)
    best = max(world.rate(workers) for workers in range(1, 513))
    assert min(map(world.rate, sizes(world.run(60), after=3))) >= 0.9 * best


@pytest.mark.parametrize("cores", CORES)
def test_workers_that_compute_never_outnumber_the_cores(cores):
    assert set(sizes(World(cores).run(60))) == {cores}


@pytest.mark.parametrize("cores", CORES[:4])
def test_it_keeps_no_more_workers_than_what_they_wait_for_can_serve(cores):
    world = World(cores, cpu=0.001, wait=0.1, served=40 * cores)
    settled = sizes(world.run(600), after=5)
    assert min(map(world.rate, settled)) >= 0.9 * world.served
    assert np.mean(settled) < 2 * world.served * 0.101


@pytest.mark.parametrize("cores", CORES[2:])
def test_it_shrinks_for_a_slow_consumer_and_grows_again(cores):
    slow = World(cores, demand=75)
    steps = slow.run(10)
    assert min(map(slow.rate, sizes(steps))) == slow.demand
    assert set(sizes(steps, after=3)) <= {3, 4}
    assert set(sizes(World(cores).run(5, steps[-1][1]), after=0.5)) == {cores}


def test_a_consumer_that_changes_its_pace_does_not_churn_the_workers():
    setting, changes = None, 0
    for world in itertools.islice(itertools.cycle([World(16, demand=50), World(16)]), 200):
        steps = world.run(3, setting)
        setting, changes = steps[-1][1], changes + len(set(sizes(steps))) - 1
    assert changes <= 4


@pytest.mark.parametrize("cores", CORES)
def test_it_stays_inside_the_memory(cores):
    world = World(cores, wait=1, memory=3 * GB, worker_bytes=200 << 20)
    steps = world.run(60)
    assert max(sizes(steps)) * world.worker_bytes <= world.memory
    assert sizes(steps)[-1] >= 12
    tighter = replace(world, memory=GB)
    assert max(sizes(tighter.run(20, steps[-1][1]), after=0.1)) * world.worker_bytes <= GB


def test_the_prefetch_deepens_only_while_it_holds_workers_back_and_memory_allows():
    machine, held = tuner.Machine(8, 16 * GB, 1 << 20), tuner.Measured(0.2, 0.5, 3, 3, 0.01, 1, held_back=True)
    setting = tuner.first_setting(machine)
    assert tuner.tune(setting, held, machine).prefetch_bytes == 2 * tuner.PREFETCH
    assert tuner.tune(setting, held._replace(busy=8), machine).prefetch_bytes == tuner.PREFETCH
    assert tuner.tune(setting, held, machine._replace(free_bytes=GB / 2)).prefetch_bytes == tuner.PREFETCH
    assert tuner.tune(setting, held, machine._replace(free_bytes=-1)).prefetch_bytes == tuner.PREFETCH / 2


def take_until(batches, condition):
    deadline, taken = time.monotonic() + PATIENCE, []
    while not condition():
        assert time.monotonic() < deadline
        taken.append(next(batches))
    return taken


@pytest.mark.filterwarnings("error")
def test_the_pool_grows_and_shrinks_and_no_batch_changes(nothing_left):
    def pipeline(seconds):
        return fl.source(range(50_000)).shuffle().map(lambda x: time.sleep(seconds) or x + np.random.rand()).batch(4)

    with fl.Loader(pipeline(0.005), seed=1) as loader:
        batches = iter(loader)
        taken = take_until(batches, lambda: loader.stats().workers > cpu_share())
        taken += take_until(batches, lambda: time.sleep(0.1) or loader.stats().workers <= 2)
        wait_until(lambda: len(descendants()) <= 5, "the spare workers to go")
        taken += itertools.islice(batches, 100)
        assert loader.stats().restarts == 0
    assert fingerprint(taken) == fingerprint(
        list(itertools.islice(fl.Loader(pipeline(0), workers=0, seed=1), len(taken)))
    )


def test_shards_that_wait_get_more_readers():
    def read(shard):
        for _ in range(4):
            time.sleep(0.01)
            yield os.getpid()

    readers = set()
    with fl.Loader(fl.stream(read, shards=10**4)) as loader:
        take_until(map(readers.add, loader), lambda: len(readers) == 8)


@pytest.mark.skipif(cpu_share() < 2, reason="one core can't be shared")
def test_two_busy_loaders_share_the_cores():
    pipeline = fl.source(range(10**6)).map(lambda _: sum(range(100_000))).batch(2)
    with fl.Loader(pipeline) as first, fl.Loader(pipeline) as second:
        take_until(zip(first, second), lambda: 0 < first.stats().workers + second.stats().workers <= cpu_share() + 1)


@pytest.mark.skipif(cpu_share() > 4, reason="the server would refuse the first workers")
def test_growing_past_what_a_server_allows_fails_no_sample(tmp_path):
    def connect():
        for number in range(5):
            with contextlib.suppress(FileExistsError):
                (tmp_path / str(number)).mkdir()
                return [number]
        raise ConnectionError

    connection = fl.per_worker(connect)
    pipeline = fl.source(range(600)).map(lambda x: time.sleep(0.01) or (len(connection) and x)).batch(2)
    with fl.Loader(pipeline) as loader, pytest.warns(RuntimeWarning, match="ConnectionError.*run once more"):
        assert np.concatenate(list(loader)).tolist() == list(range(600))
    assert len(list(tmp_path.iterdir())) == 5


@pytest.mark.filterwarnings("ignore:feedline")
def test_a_worker_that_is_given_up_may_still_stall(monkeypatch):
    monkeypatch.setattr(tuner, "first_setting", lambda _: tuner.Setting(3, 3, GB))
    monkeypatch.setattr(tuner, "tune", lambda *_: tuner.Setting(1, 1, GB))
    pipeline = fl.source(range(400)).map(lambda x: time.sleep(PATIENCE if x == 2 else 0.1))
    with fl.Loader(pipeline, timeout=2.5) as loader, pytest.raises(fl.StallError, match="sample 2"):
        list(loader)


def test_a_worker_that_is_given_up_runs_its_exit_handlers(monkeypatch, tmp_path):
    monkeypatch.setattr(tuner, "first_setting", lambda _: tuner.Setting(2, 2, GB))
    monkeypatch.setattr(tuner, "tune", lambda *_: tuner.Setting(1, 1, GB))
    handler = fl.per_worker(lambda: [atexit.register((tmp_path / "left").touch)])
    with fl.Loader(fl.source(range(10**6)).map(lambda _: time.sleep(0.01) or len(handler))) as loader:
        take_until(iter(loader), (tmp_path / "left").exists)
        assert loader.stats().workers == 1
