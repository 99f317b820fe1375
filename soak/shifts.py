"""Runs one shift of each kind after another, each in a fork of this process, and goes on when one fails.

This process adopts whatever a shift orphans, so it also sees what outlives a program. It starts no thread.
"""

import contextlib
import ctypes
import json
import math
import os
import select
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil

from soak import server
from soak.faults import adopt_orphans
from soak.rounds import FAILED, Shift
from tests.support import descendants

_SHIFT_SECONDS = 40  # after which it begins no other round
_SET_PDEATHSIG = 1
# How the names of faults begin. The tally also counts other things.
_FAULTS = ("worker", "supervisor", "stopped", "left stopped", "interrupted", "store", "writer", "program ended by SIG")


def _fork() -> int:
    """The child is killed when this process ends."""
    sys.stdout.flush()
    if not (pid := os.fork()):
        ctypes.CDLL(None).prctl(_SET_PDEATHSIG, signal.SIGKILL)
    return pid


@dataclass
class Soak:
    """It ends when the first of its limits is reached.

    Args:
        seed: With a kind and a round's number, it decides the cases.
        kinds: Of rounds.
        first: The number of each kind's first round.
        repeats: Play only that round, again and again.
        seconds: A limit on the whole run.
        rounds: A limit for each kind.
        failures: A limit on the rounds that fail.
        hang: The seconds without a batch that count as a hang.
    """

    seed: int
    kinds: list[str]
    first: int
    repeats: bool
    seconds: float
    rounds: float
    failures: float
    hang: float
    tallies: dict[str, Counter[str]] = field(default_factory=dict)
    replays: list[str] = field(default_factory=list)  # a command for each failure

    def run(self) -> None:
        began = time.monotonic()
        self.tallies = {kind: Counter() for kind in self.kinds}
        adopt_orphans()
        self._scratch, holder = Path(tempfile.mkdtemp(prefix="soak-")).resolve(), server.reserve_port()
        self._url, soak = f"http://127.0.0.1:{holder.getsockname()[1]}", os.getpid()
        if not (pid := _fork()):
            server.serve(holder, self._scratch)
        self._server = psutil.Process(pid)
        try:
            while (left := began + self.seconds - time.monotonic()) > 0 and len(self.replays) < self.failures:
                if not (kinds := [kind for kind in self.kinds if self._played(kind) < self.rounds]):
                    break
                kind = min(kinds, key=lambda kind: self.tallies[kind]["seconds"])
                self._run_shift(kind, min(_SHIFT_SECONDS, self.seconds / len(self.kinds), left))
                so_far = f"{self._played(kind)} {kind} rounds so far, and {len(self.replays)} failures in all"
                print(f"after {time.monotonic() - began:.0f} s: {so_far}", flush=True)
        finally:
            if os.getpid() == soak:  # a shift leaves through here too, so that it exits as any program does
                _kill(descendants())
                shutil.rmtree(self._scratch, ignore_errors=True)
            holder.close()

    def _played(self, kind: str) -> int:
        return self.tallies[kind]["rounds"] + self.tallies[kind]["FAILED"]

    def _run_shift(self, kind: str, seconds: float) -> None:
        began, tally, temporary = time.monotonic(), self.tallies[kind], tempfile.mkdtemp(dir=self._scratch)
        reading, writing = os.pipe()
        if not (pid := _fork()):
            os.close(reading)
            os.environ["TMPDIR"] = tempfile.tempdir = temporary
            with open(writing, "w", buffering=1) as pipe:
                shift = Shift(self.seed, kind, self.hang, self._scratch, self._url)
                shift.run(self._rounds(kind, seconds, pipe), lambda counts: print(json.dumps(counts), file=pipe))
            sys.exit(0)
        os.close(writing)
        first = self.first + (0 if self.repeats else self._played(kind))
        number, code = self._follow(pid, reading, tally, first)
        left = self._leftovers(temporary)
        tally["seconds"] += math.ceil(time.monotonic() - began)
        if code or left:
            if code != FAILED:
                print(
                    f"FAILED: a shift from round {first} on exited with code {code}, and left {left}", file=sys.stderr
                )
            tally["FAILED"] += 1
            self.replays.append(f"python -m soak --seed {self.seed} --kind {kind} --round {number}")
            print(f"Replay it with: {self.replays[-1]}\n", file=sys.stderr, flush=True)

    def _rounds(self, kind: str, seconds: float, pipe: IO[str]) -> Iterator[int]:
        """In the shift. It tells of each round that it begins."""
        played, deadline = self._played(kind), time.monotonic() + seconds
        while played < self.rounds and time.monotonic() < deadline:
            number = self.first + (0 if self.repeats else played)
            print(number, file=pipe)
            yield number
            played += 1

    def _follow(self, pid: int, pipe: int, tally: Counter[str], number: int) -> tuple[int, int]:
        """Waits for the shift to end, and gives the last round that it began and its exit code."""
        heard_at, text, code = time.monotonic(), b"", None
        while True:
            if select.select([pipe], [], [], 0.05)[0] and (more := os.read(pipe, 1 << 16)):
                *lines, text = (text + more).split(b"\n")
                heard_at = time.monotonic()
                for message in map(json.loads, lines):
                    if isinstance(message, int):
                        number = message
                    else:
                        tally.update(message)
            elif code is not None:
                os.close(pipe)
                return number, code
            else:
                code = _reap().get(pid)
                time.sleep(0.01)
                if code is None and time.monotonic() - heard_at > 4 * self.hang:  # as when it hangs on its way out
                    os.kill(pid, signal.SIGKILL)

    def _leftovers(self, temporary: str) -> list[object]:
        """The processes and files that a shift has left, which are then removed."""
        deadline = time.monotonic() + self.hang / 4
        while (processes := set(descendants()) - {self._server}) and time.monotonic() < deadline:
            time.sleep(0.02)
        left: list[object] = [*map(str, processes), *(name for name in os.listdir(temporary) if "feedline" in name)]
        _kill(list(processes))
        _reap()
        return left

    def summary(self) -> str:
        total = sum(self.tallies.values(), Counter[str]())
        faults = sorted(name for name in total if name.startswith(_FAULTS))
        names = dict.fromkeys(["seconds", "rounds", "FAILED", *faults, *sorted(total)])
        width = max(map(len, names))
        lines = [" " * width + "".join(f"{kind:>10}" for kind in [*self.kinds, "all"])]
        for name in names:
            lines.append(name.ljust(width) + "".join(f"{each[name]:>10,}" for each in [*self.tallies.values(), total]))
        verdict = f"FAILED in {len(self.replays)} rounds" if self.replays else "passed"
        count = sum(total[name] for name in faults)
        return "\n".join([*lines, *self.replays, f"{verdict}: {count:,} faults, with seed {self.seed}"])


def _reap() -> dict[int, int]:
    """The exit codes of the children that have ended, adopted ones too."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=10)
