"""A round runs a few cases at once beside a saboteur, under a watchdog, and then looks for what they left."""

import contextlib
import gc
import logging
import os
import random
import shutil
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil

import feedline as fl
from soak import cases
from soak.consumer import Consumer
from soak.faults import Saboteur
from soak.stages import SHOW_STACKS
from tests.support import descendants, running, shared_memory

HANG = 40  # seconds without a batch

_ROUNDS_OF_A_SPAWNER = 40
_LOST = "interrupts lost in finalizers"


class Soak:
    def __init__(self, seed: int, hang: float = HANG) -> None:
        self.tally = Counter[str]()
        self._seed, self._hang, self._round = seed, hang, 0
        self._consumers: list[Consumer] = []
        self._seen: set[psutil.Process] = set()
        self._scratch = tempfile.TemporaryDirectory(prefix="soak-")
        self._began, self._failure = time.monotonic(), threading.Lock()

    def run(self, rounds: Iterator[int], is_done: Callable[[], bool]) -> None:
        warnings.filterwarnings("ignore", "feedline: ", RuntimeWarning)
        logging.getLogger("feedline").disabled = True
        threading.excepthook = sys.unraisablehook = self._stray_error
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        gc.freeze()  # which makes each round's collection cheap
        with self._scratch, self._failing():
            while not is_done():
                with self._leaving_nothing(spare_spawner=False), _warm_spawner():
                    for _ in range(_ROUNDS_OF_A_SPAWNER):
                        if not is_done():
                            self._round, self._began = next(rounds), time.monotonic()
                            # The last round may have cost the spawner its life. The next must be in the baseline.
                            with _warm_spawner(), self._leaving_nothing(spare_spawner=True):
                                self._play()

    def _play(self) -> None:
        rng = random.Random(f"{self._seed} {self._round}")
        count, leaves_stopped = rng.choice([1, 1, 2, 3]), rng.random() < 0.1
        timeout = cases.SHORT_TIMEOUT if leaves_stopped else 300
        saboteur = Saboteur(random.Random(rng.random()), faults := Counter[str](), leaves_stopped)
        with tempfile.TemporaryDirectory(dir=self._scratch.name) as scratch:
            self._consumers = []
            for number in range(count):
                (folder := Path(scratch, str(number))).mkdir()
                case = cases.generate(rng, folder, count == 1, timeout)
                if case.pace == "tuned":
                    saboteur.slow_down()
                self._consumers.append(Consumer(case, random.Random(rng.random()), saboteur))
            threads = [threading.Thread(target=self._consume, args=[other]) for other in self._consumers[1:]]
            with saboteur:
                for thread in threads:
                    thread.start()
                self._consume(self._consumers[0])
                for thread in threads:
                    thread.join()
            assert not list(Path(scratch).rglob("*.partial")), "a cache left a draft"
        self._seen, self._began = saboteur.seen, time.monotonic()
        self.tally += sum((each.tally for each in self._consumers), faults + Counter(rounds=1, pipelines=count))

    def _consume(self, consumer: Consumer) -> None:
        with self._failing(f"FAILED in case {self._consumers.index(consumer)}"):
            consumer.run()

    @contextlib.contextmanager
    def _leaving_nothing(self, spare_spawner: bool) -> Iterator[None]:
        before, lost = _holdings(), self.tally[_LOST]
        yield
        for kind in ("descriptors", "shared memory"):  # each such finalizer may have been about to release one
            before[kind] += self.tally[_LOST] - lost
        deadline = time.monotonic() + self._hang / 4
        while left := self._leftovers(before, spare_spawner):
            assert time.monotonic() < deadline, f"left behind: {left}"
            gc.collect()
            time.sleep(0.005)

    def _leftovers(self, before: Counter[str], spare_spawner: bool) -> list[object]:
        family = descendants()
        with contextlib.suppress(psutil.NoSuchProcess):
            spared = [process for process in family if spare_spawner and process.ppid() == os.getpid()][:1]
            family = running({*family, *self._seen} - {*spared})  # an orphan is no longer a descendant
        return [*family, *(_holdings() - before).items()]

    @contextlib.contextmanager
    def _failing(self, heading: str = "FAILED") -> Iterator[None]:
        try:
            yield
        except Exception:
            self._fail(f"{heading}\n{traceback.format_exc()}")

    def _stray_error(self, stray: Any) -> None:
        if stray.exc_type is KeyboardInterrupt:  # Python drops one that lands in a finalizer
            self.tally[_LOST] += 1
            self._consumers[0].history.append(f"an interrupt was lost in {traceback.format_tb(stray.exc_traceback)}")
        else:
            self._fail("".join(["FAILED in the background\n", *traceback.format_exception(stray.exc_value)]))

    def _watch(self) -> None:
        while True:
            time.sleep(self._hang / 20)
            moments = [moment for consumer in self._consumers if (moment := consumer.alive_at) is not None]
            if time.monotonic() - min(moments, default=self._began) > self._hang:
                for process in [psutil.Process(), *descendants()]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        print(f"\n{process}", file=sys.stderr, flush=True)
                        process.send_signal(SHOW_STACKS)
                    time.sleep(0.1)
                self._fail(f"FAILED by a hang: no batch for {self._hang:g} s. The stacks are above.")

    def _fail(self, why: str) -> NoReturn:
        """From any thread. The workers go with this process."""
        self._failure.acquire()  # for good: a second failure must not end the process in the middle of this
        stories = ("\n  ".join([repr(each.case), *list(each.history)]) for each in self._consumers)
        replay = f"python -m soak --seed {self._seed} --round {self._round}"
        print(why, *stories, f"Replay it with: {replay}", sep="\n", file=sys.stderr, flush=True)
        with contextlib.suppress(OSError):
            # Moved first, as the other loaders are still making files there.
            shutil.rmtree(Path(self._scratch.name).rename(f"{self._scratch.name}-failed"))
        os._exit(1)


@contextlib.contextmanager
def _warm_spawner() -> Iterator[None]:
    """While one loader is open, the others get their workers in milliseconds. This one has none of its own."""
    with fl.Loader(fl.source([]).map(abs), workers=1) as loader:
        list(loader)
        yield


def _holdings() -> Counter[str]:
    """The event loop of `async` maps lasts as long as the process, and so do its thread and three descriptors."""
    threads = Counter(thread.name for thread in threading.enumerate())
    descriptors = psutil.Process().num_fds() - 3 * threads.pop("feedline-async", 0)
    return threads + Counter({"descriptors": descriptors, "shared memory": len(shared_memory())})
