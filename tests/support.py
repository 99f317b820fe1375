"""What the black-box tests share: scripts with a deadline, checks for leftovers, and comparison of batches."""

import contextlib
import dataclasses
import os
import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import pytest

import feedline as fl

WINDOWS = sys.platform == "win32"
PATIENCE = 60  # seconds: only a failing test waits this long, so it is generous enough for a loaded machine

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
needs_signals = pytest.mark.skipif(WINDOWS, reason="Windows has no POSIX signals or process groups")


def wait_until(condition, what, seconds=PATIENCE):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.01)
    return value


def running(processes):
    """Those that have not ended. A zombie has: in a container there may be nobody to reap an orphan."""
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            # Wine gives no time of creation for one that is on its way out, and soon uses its id again.
            if process.is_running() and process.create_time() > 0 and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def descendants(process=None):
    """The running processes below this one, without the console hosts that Windows adds."""
    try:
        children = (process or psutil.Process()).children(recursive=True)
    except psutil.NoSuchProcess:
        return []
    return [child for child in running(children) if not _is_console_host(child)]


def _is_console_host(process):
    try:
        return "conhost.exe" in process.cmdline()[0].lower()  # Wine can't tell a process's name
    except (psutil.Error, OSError, IndexError):
        return False


def assert_gone(processes, seconds=20):
    wait_until(lambda: not running(processes), f"the end of {[process.pid for process in processes]}", seconds)


def shared_memory():
    """The shared memory that this process has mapped or open, as (inode, name). Only Linux tells."""
    if sys.platform != "linux":
        return set()
    maps = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    held = {(int(fields[4]), fields[5]) for fields in maps if len(fields) == 6}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):  # one of them was the listing's own
            held.add((link.stat().st_ino, os.readlink(link)))
    return {(inode, name) for inode, name in held if name.startswith("/dev/shm/") or name.endswith("(deleted)")}


def one_pass(pipeline, **options):
    with fl.Loader(pipeline, **options) as loader:
        return list(loader)


def error_text(error):
    """What the user reads: the message and the notes."""
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


def fingerprint(value):
    """Plain data that is equal for two values only if their types, structure, shapes, dtypes and bytes are."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.str, value.shape, fingerprint(value.tolist()) if value.dtype.hasobject else value.tobytes()
    if dataclasses.is_dataclass(value):
        return type(value), [fingerprint(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        return type(value), [(key, fingerprint(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [fingerprint(item) for item in value]
    return type(value), value


class Script:
    """A user's program, running in a folder of its own and, on POSIX, in a session of its own.

    `how` gives the interpreter's arguments, such as ["-c", source]; the default is to run the source as script.py.
    """

    def __init__(self, folder, source, *arguments, how=None, env=None):
        self.folder, self.family = folder, set()
        self._temporary = folder / "temporary"
        self._temporary.mkdir(parents=True, exist_ok=True)
        script, source = folder / "script.py", textwrap.dedent(source)
        # Writing empties the file for a moment, in which a rival that is still starting would run nothing.
        if not script.exists() or script.read_text(encoding="utf-8") != source:
            script.write_text(source, encoding="utf-8")
        temporary = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self._temporary))
        self.process = psutil.Popen(
            [sys.executable, "-u", *(how or ["script.py"]), *map(str, arguments)],
            cwd=folder,
            env={**os.environ, "PYTHONIOENCODING": "utf-8", **temporary, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            start_new_session=not WINDOWS,
        )
        self._out, self._err = [], []
        self._readers = [
            threading.Thread(target=_collect, args=pair, daemon=True)
            for pair in ((self.process.stdout, self._out), (self.process.stderr, self._err))
        ]
        for reader in self._readers:
            reader.start()

    @property
    def stdout(self):
        return "".join(self._out)

    @property
    def stderr(self):
        return "".join(self._err)

    def __str__(self):
        return f"the script, which printed:\n{self.stdout}\n{self.stderr}"

    def look_for_family(self):
        self.family.update(descendants(self.process))
        return self.family

    def wait_for(self, start):
        """The rest of the first line of output that starts so."""

        def matches():
            ended = not self._readers[0].is_alive()
            found = [line for line in list(self._out) if line.startswith(start)]
            assert found or not ended, f"no line starts with {start!r} from {self}"
            return found

        line = wait_until(matches, self)[0]
        self.look_for_family()
        return line.removeprefix(start).strip()

    def tell(self, line=""):
        """Answer the script's `input()`."""
        print(line, file=self.process.stdin, flush=True)

    def finish(self, code=0, deadline=PATIENCE):
        """Wait for its end, check the exit code unless that is None, and check that it left no process or file."""
        self.process.stdin.close()
        end = time.monotonic() + deadline
        while self.process.poll() is None:
            assert time.monotonic() < end, f"waited {deadline} s for the end of {self}"
            self.look_for_family()
            self._readers[0].join(0.1) if self._readers[0].is_alive() else time.sleep(0.005)
        assert_gone(self.family)
        # A process that came too late to be seen still holds the pipes.
        wait_until(lambda: not any(reader.is_alive() for reader in self._readers), "its output to close", 20)
        assert code is None or self.process.returncode == code, f"exit code {self.process.returncode} from {self}"
        # TensorFlow removes AutoGraph's files at exit, which a worker that is killed in mid-task never reaches.
        files = [path for path in self._temporary.rglob("*") if path.is_file() and "__autograph" not in path.name]
        assert [path for path in files if path.suffix != ".pyc"] == []
        return self

    def kill(self):
        for process in running([*self.look_for_family(), self.process]):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(OSError):
            self.process.stdin.close()
        self.process.wait(PATIENCE)


def _collect(pipe, lines):
    with pipe:
        for line in pipe:
            lines.append(line)
