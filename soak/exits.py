"""A program that ends, in one of many ways, while its loader is starting or reading. Its workers are killed meanwhile.

It must end soon, with the exit code that it would have had without feedline. The round then looks for what it left.
"""

import contextlib
import itertools
import logging
import os
import pkgutil
import random
import signal
import subprocess
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import feedline as fl
from soak.cases import LONG_TIMEOUT, Setting
from soak.faults import Saboteur

_WEIGHTS = {"soak.pipelines:clean": 8, "soak.pipelines:forked": 8, "soak.remote:generate": 3}
_WEIGHTS |= {"soak.tables:generate": 2, "soak.dataloaders:generate": 1}
_SIGNALS = ["SIGKILL", "SIGTERM", "SIGINT"]
_ENDINGS = ["a return", "close()", "os._exit", "a reading daemon thread"]


@dataclass
class Exit:
    setting: Setting = field(repr=False)
    generator: str
    seed: int
    ending: str
    history: list[str] = field(default_factory=list, repr=False)

    def play(self, rng: random.Random, tally: Counter[str]) -> None:
        folder, errors = self.setting.folder, self.setting.folder / "errors"
        command = [
            sys.executable,
            "-m",
            __name__,
            self.generator,
            str(self.seed),
            self.ending,
            folder,
            self.setting.url,
        ]
        with errors.open("w") as file, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file) as program:
            self.history.append(program.stdout.readline().decode())  # its case, once it is about to make the loader
            with Saboteur(random.Random(rng.random()), tally, False, program.pid):
                seconds = 10 ** rng.uniform(-2.5, 0.3)
                while self.ending in _SIGNALS and _outlasts(program, seconds):
                    program.send_signal(signal.Signals[self.ending])
                    seconds = rng.choice([0.01, 1, 1])  # Ctrl-C may be lost in a finalizer, or be pressed twice
                program.wait()
        tally[f"program ended by {self.ending}"] += 1
        self.history.append(errors.read_text())
        allowed = [-signal.Signals[self.ending]] if self.ending in _SIGNALS else [0]
        if self.ending == "SIGINT":  # a library may make another error of it, as NumPy does during its import
            allowed.append(1)
        assert program.returncode in allowed, f"the program ended with exit code {program.returncode}"
        assert self.ending == "SIGINT" or not errors.read_text(), "the program printed an error"


def _outlasts(program: subprocess.Popen[bytes], seconds: float) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        program.wait(seconds)
    return program.returncode is None


def generate(rng: random.Random, setting: Setting) -> Exit:
    [generator] = rng.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
    return Exit(setting, generator, rng.randrange(10**6), rng.choice(_SIGNALS + _ENDINGS))


def _steps(loader: Any) -> Iterator[Any]:
    """Without end. What the batches are, and which errors are fair, is for the other kinds of round to judge."""
    while True:
        with contextlib.suppress(fl.FeedlineError, ZeroDivisionError):
            yield from loader
        yield None


def _program(generator: str, seed: str, ending: str, folder: str, url: str) -> object:
    """Gives what is to be alive when the interpreter exits."""
    warnings.simplefilter("ignore")
    logging.getLogger("feedline").disabled = True
    rng = random.Random(seed)
    case = pkgutil.resolve_name(generator)(rng, Setting(Path(folder), True, LONG_TIMEOUT, url))
    case.write_files()
    print(case, flush=True)
    steps = _steps(loader := case.loader())
    for _ in itertools.islice(steps, None if ending in _SIGNALS else rng.choice([1, 2, 5, 40])):
        pass
    if ending == "close()":
        loader.close()
    elif ending == "os._exit":
        os._exit(0)
    elif ending == "a reading daemon thread":
        threading.Thread(target=lambda: [None for _ in steps], daemon=True).start()
    return steps


if __name__ == "__main__":
    kept = _program(*sys.argv[1:])
