"""A write whose process is killed or interrupted again and again, and is run anew until it ends.

Its workers are killed meanwhile. The folder must then hold the shards and feedline's three files, and nothing else.
"""

import contextlib
import json
import multiprocessing
import os
import random
import signal
import sys
import tarfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

import feedline as fl
from soak import files, stages
from soak.cases import Setting, any_workers, digest
from soak.faults import Saboteur

_BESIDE_SHARDS = {"_feedline.index", "_journal.feedline.json", "_manifest.feedline.json"}
_INTERRUPTED, _LOST_WORKERS = 3, 4  # exit codes


def _sample(number: int) -> dict[str, Any]:
    return {"id": stages.dawdle(number, 0.0003), "text": f"é{number}", "tokens": np.arange(number % 50, dtype=np.int32)}


def _is_kept(number: int) -> bool:
    return number % 4 != 1


@dataclass
class Write:
    folder: Path = field(repr=False)
    format: str
    count: int
    shard_size: int
    shuffled: bool
    filtered: bool
    workers: Any
    signals: list[signal.Signals]  # one for each run but the last
    history: list[str] = field(default_factory=list, repr=False)

    def _pipeline(self) -> fl.Pipeline:
        numbers = fl.source(range(self.count))
        if self.shuffled:
            numbers = numbers.shuffle()
        return (numbers.filter(_is_kept) if self.filtered else numbers).map(_sample)

    def _write(self) -> None:
        """The life of one run."""
        sys.unraisablehook = lambda stray: stray.exc_type is KeyboardInterrupt or sys.__unraisablehook__(stray)
        pipeline, code = self._pipeline(), 0
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            try:
                pipeline.write(
                    self.folder, self.format, shard_size=self.shard_size, workers=self.workers, progress=False
                )
            finally:
                signal.signal(signal.SIGINT, signal.SIG_IGN)
        except KeyboardInterrupt:
            code = _INTERRUPTED
        except fl.WorkerCrashError:
            code = _LOST_WORKERS
        except Exception as error:  # inside an import, Python may make another error of a Ctrl-C
            if not isinstance(error.__context__ or error.__cause__, KeyboardInterrupt):
                raise
            code = _INTERRUPTED
        os._exit(code)

    def play(self, rng: random.Random, tally: Counter[str]) -> None:
        for number in self.signals:
            self._run(rng, tally, number)
            with contextlib.suppress(fl.DataError, FileNotFoundError):  # but never only some of the samples
                self._check_samples()
        while self._run(rng, tally, None):
            pass
        self._check_samples()
        self._check_files()
        tally.update({"writes read back": 1})

    def _run(self, rng: random.Random, tally: Counter[str], number: signal.Signals | None) -> int:
        """Runs the write in a new process, sends that the signal on the way, and gives its exit code."""
        process = multiprocessing.get_context("fork").Process(target=self._write)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # until it is ready for one
        process.start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        allowed = {0}
        with Saboteur(random.Random(rng.random()), tally, False, process.pid) as saboteur:
            changes, listing = rng.choice([0, 1, 2, 4, 8, 30]), self._listing()
            while process.is_alive() and (changes > 0 or number is None):
                time.sleep(0.0005 if number else 0.01)
                if listing != (listing := self._listing()):
                    changes -= 1
                    saboteur.note_progress()
                    if number and self._is_finishing(listing):
                        break
            time.sleep(rng.choice([0, 0, rng.uniform(0, 0.01), rng.uniform(0, 0.1)]))
            if number and process.is_alive():
                os.kill(process.pid, number)
                tally[f"writer sent {number.name}"] += 1
                allowed.add(_INTERRUPTED if number == signal.SIGINT else -number)
            process.join()
        if len(saboteur.blows) >= 12 or any(blow.kind == "supervisor killed" for blow in saboteur.blows):
            allowed.add(_LOST_WORKERS)
        code = process.exitcode
        process.close()
        self.history.append(f"{number!r} left exit code {code} and {len(self._listing())} files")
        assert code in allowed, f"the write ended with exit code {code}"
        return code

    @staticmethod
    def _is_finishing(listing: set[str]) -> bool:
        """The last steps take only a moment, which would hardly ever be hit by chance."""
        return any("index" in name for name in listing)

    def _listing(self) -> set[str]:
        return set(os.listdir(self.folder)) if self.folder.exists() else set()

    def _check_samples(self) -> None:
        with fl.Loader(fl.load(self.folder), workers=0) as loader:
            found = list(loader)
        numbers = [sample["id"] for sample in found]
        wanted = [number for number in range(self.count) if not self.filtered or _is_kept(number)]
        assert (sorted(numbers) if self.shuffled else numbers) == wanted, f"the samples came as {numbers}"
        assert digest(found) == digest(list(map(_sample, numbers))), "a sample is not as it was written"

    def _check_files(self) -> None:
        shards = json.loads((self.folder / "_manifest.feedline.json").read_bytes())["shards"]
        assert not (odd := self._listing() ^ {*_BESIDE_SHARDS, *(name for name, *_ in shards)}), f"left behind: {odd}"
        for name, samples, _ in shards:
            assert _count(self.folder / name) == samples, f"other libraries find another number of samples in {name}"


def _count(shard: Path) -> int:
    if shard.suffix == ".parquet":
        return pq.ParquetFile(shard).read(use_threads=False).num_rows
    if shard.suffix == ".tfrecord":
        return len(list(files.tfrecord_payloads(shard.read_bytes())))
    with tarfile.open(shard) as archive:
        return len({name.partition(".")[0] for name in archive.getnames()})


def generate(rng: random.Random, setting: Setting) -> Write:
    return Write(
        setting.folder / "shards",
        format=rng.choice(["parquet", "tar", "tfrecord"]),
        count=rng.choice([10, 100, 300]),
        shard_size=rng.choice([7, 20, 64]),
        shuffled=rng.random() < 0.5,
        filtered=rng.random() < 0.3,
        workers=any_workers(rng),
        signals=rng.choices([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT], k=rng.randint(1, 4)),
    )
