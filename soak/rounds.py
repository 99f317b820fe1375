"""A round runs a few cases at once beside a saboteur, under a watchdog, and then looks for what they left.

A shift is some rounds of one kind, in one process. It ends at its first failure, since nothing in that process can be
trusted afterwards. `shifts.py` then begins the next.
"""

import contextlib
import gc
import io
import logging
import os
import pkgutil
import random
import re
import shutil
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import psutil

import feedline as fl
from soak import cases, server
from soak.consumer import Consumer
from soak.faults import Saboteur, adopt_orphans
from soak.stages import SHOW_STACKS
from tests.support import descendants, running, shared_memory

# What generates the cases of each kind. A shift imports only its own, as torch and pyarrow change what a fork meets.
KINDS = {
    "clean": "soak.pipelines:clean",
    "forked": "soak.pipelines:forked",
    "torch": "soak.dataloaders:generate",
    "tables": "soak.tables:generate",
    "store": "soak.remote:generate",
    "writes": "soak.writes:generate",
    "exits": "soak.exits:generate",
}
_IN_OTHER_PROCESSES = ("writes", "exits")  # these play themselves, and each has a spawner of its own
HANG = 150  # seconds without a batch. feedline itself gives a worker two minutes to start.
FAILED = 86  # the exit code of a shift that has explained its failure


class Shift:
    """The store at `url` serves the folder `scratch`."""

    def __init__(self, seed: int, kind: str, hang: float, scratch: Path, url: str) -> None:
        self._seed, self._kind, self._hang, self._scratch, self._url = seed, kind, hang, scratch, url
        self._generate = pkgutil.resolve_name(KINDS[kind])
        self._round, self._tally = 0, Counter[str]()
        self._lost_interrupts = 0
        self._consumers: list[Consumer] = []
        self._stories: list[tuple[object, Iterable[str]]] = []  # each case, and its last events
        self._seen: set[psutil.Process] = set()
        self._began, self._failure = time.monotonic(), threading.Lock()

    def run(self, rounds: Iterable[int], report: Callable[[Counter[str]], None]) -> None:
        """`report` is given the tally of each round that passes."""
        warnings.filterwarnings("ignore", "feedline: ", RuntimeWarning)
        warnings.filterwarnings("ignore", "This DataLoader will create")
        logging.getLogger("feedline").disabled = True
        threading.excepthook = sys.unraisablehook = self._stray_error
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        if self._kind in _IN_OTHER_PROCESSES:
            adopt_orphans()
        with self._failing():
            self._start_what_lasts()
            gc.freeze()  # which makes each round's collection cheap
            with self._leaving_nothing(spare_spawner=False), self._warm_spawner():
                for self._round in rounds:
                    self._began, self._tally = time.monotonic(), Counter(rounds=1)
                    # The last round may have cost the spawner its life. The next must be in the baseline.
                    with self._warm_spawner(), self._leaving_nothing(spare_spawner=True):
                        folder = Path(tempfile.mkdtemp(dir=self._scratch))
                        self._play(random.Random(f"{self._seed} {self._round}"), folder)
                        self._began = time.monotonic()
                        shutil.rmtree(folder, ignore_errors=True)  # a download may still be adding to a cache
                    report(self._tally)

    def _start_what_lasts(self) -> None:
        """fsspec's event loop, and the pipe through which pyarrow hears of Ctrl-C, last as long as the process."""
        if self._kind == "tables":
            pkgutil.resolve_name("pyarrow.csv:read_csv")(io.BytesIO(b"name\n"))
        if self._kind == "store":
            with contextlib.suppress(FileNotFoundError):
                len(fl.lines(f"{self._url}/nothing"))

    @contextlib.contextmanager
    def _warm_spawner(self) -> Iterator[None]:
        """While one loader is open, the others get their workers in milliseconds. This one has none of its own."""
        with contextlib.ExitStack() as stack:
            if self._kind not in _IN_OTHER_PROCESSES:
                list(stack.enter_context(fl.Loader(fl.source([]).map(abs), workers=1)))
            yield

    def _play(self, rng: random.Random, folder: Path) -> None:
        if self._kind in _IN_OTHER_PROCESSES:
            program = self._generate(rng, self._setting(folder, True, cases.LONG_TIMEOUT))
            self._stories = [(program, program.history)]
            program.play(rng, self._tally)
        else:
            self._read(rng, folder)

    def _setting(self, folder: Path, is_alone: bool, timeout: float) -> cases.Setting:
        return cases.Setting(folder, is_alone, timeout, f"{self._url}/{folder.relative_to(self._scratch)}")

    def _read(self, rng: random.Random, scratch: Path) -> None:
        count, leaves_stopped = rng.choice([1, 1, 2, 3]), rng.random() < 0.1
        timeout = cases.SHORT_TIMEOUT if leaves_stopped else cases.LONG_TIMEOUT
        saboteur = Saboteur(random.Random(rng.random()), faults := Counter[str](), leaves_stopped)
        self._consumers, self._stories = [], []
        for number in range(count):
            (folder := scratch / str(number)).mkdir()
            case = self._generate(rng, self._setting(folder, count == 1, timeout))
            if case.is_tuned:
                saboteur.slow_down()
            self._stories.append((case, ()))
            self._consumers.append(consumer := Consumer(case, random.Random(rng.random()), saboteur))
            self._stories[-1] = case, consumer.history
        threads = [threading.Thread(target=self._consume, args=[other]) for other in self._consumers[1:]]
        with saboteur:
            for thread in threads:
                thread.start()
            self._consume(self._consumers[0])
            for thread in threads:
                thread.join()
        assert not list(scratch.glob("*/cache/*.partial")), "a cache left a draft"
        self._seen = saboteur.seen
        self._tally += sum((each.tally for each in self._consumers), faults + Counter(pipelines=count))
        for log in scratch.glob(f"*/{server.LOG}"):
            self._tally.update(log.read_text().splitlines())

    def _consume(self, consumer: Consumer) -> None:
        with self._failing(f"FAILED in case {self._consumers.index(consumer)}"):
            consumer.run()

    @contextlib.contextmanager
    def _leaving_nothing(self, spare_spawner: bool) -> Iterator[None]:
        before, lost = _holdings(), self._lost_interrupts
        yield
        deadline = time.monotonic() + self._hang / 4
        while True:
            processes, held = self._processes(spare_spawner), _holdings() - before
            # Each finalizer that was interrupted may have been about to release a descriptor and a buffer.
            if not processes and held.total() <= 2 * (self._lost_interrupts - lost):
                return
            assert time.monotonic() < deadline, f"left behind: {[*processes, *held.items()]}"
            gc.collect()
            time.sleep(0.01)

    def _processes(self, spare_spawner: bool) -> list[psutil.Process]:
        family = running({*descendants(), *self._seen})  # an orphan is no longer a descendant
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in family:
                if spare_spawner and process.ppid() == os.getpid() and "spawner" in " ".join(process.cmdline()):
                    return [other for other in family if other != process]
        return family

    @contextlib.contextmanager
    def _failing(self, heading: str = "FAILED") -> Iterator[None]:
        try:
            yield
        except Exception:
            self._fail(f"{heading}\n{traceback.format_exc()}")

    def _stray_error(self, stray: Any) -> None:
        if stray.exc_type is KeyboardInterrupt:  # Python drops one that lands in a finalizer
            self._tally["interrupts lost in finalizers"] += 1
            self._lost_interrupts += 1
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
        stories = ("\n  ".join([repr(case), *list(history)]) for case, history in self._stories)
        print(why, *stories, sep="\n", file=sys.stderr, flush=True)
        os._exit(FAILED)


def _holdings() -> Counter[str]:
    """Threads, descriptors, shared memory and temporary files, by name."""
    held = Counter(f"thread {thread.name}" for thread in threading.enumerate())
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # one of them was the listing's own
            held["descriptor " + re.sub(r":\[\d+\]", "", os.readlink(f"/proc/self/fd/{number}"))] += 1
    # The event loop of `async` maps lasts as long as the process, and so do its thread and three descriptors.
    if held.pop("thread feedline-async", 0):
        held -= Counter({"descriptor socket": 2, "descriptor anon_inode:[eventpoll]": 1})
    held.update(f"shared memory {name.strip()}" for _, name in shared_memory())
    held.update(f"temporary {name}" for name in os.listdir(tempfile.gettempdir()) if "feedline" in name)
    return held
