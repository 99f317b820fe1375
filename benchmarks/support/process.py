"""The outside of a contender's process: requests with a deadline, and an end that leaves nothing running."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[2]
POLL_SECONDS = 0.25
EXIT_SECONDS = 5
QUIET_SECONDS = 2

# No library reports home or looks for updates, and no client of S3 looks for an instance's credentials.
VARIABLES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class SubjectError(Exception):
    """The process raised, died or hung. The message is one line, and a note holds the details."""


def wait_until_quiet() -> None:
    """A contender goes on prefetching after its turn, and that must not be on the next one's clock."""
    deadline = time.monotonic() + QUIET_SECONDS
    while sum(psutil.cpu_percent(0.05, percpu=True)) > 25 and time.monotonic() < deadline:
        pass


class SubjectProcess:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._channel, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (closed by close)
        # Not multiprocessing.Process, which would impose its start method on the peers' own workers.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.support.subject", str(theirs.fileno())],
                cwd=ROOT,
                env=os.environ | VARIABLES,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )

    def ask(self, request: str, *arguments: Any) -> Any:
        """Calls a method of the `Subject` in the process."""
        try:
            self._channel.send((request, arguments))
            self._wait_for_answer()
            answer, traceback = self._channel.recv()
        except (EOFError, ConnectionError):
            raise self._give_up("died") from None
        if traceback:
            # Notes follow the exception's own line, which is the first one after the frames that isn't indented.
            lines = traceback.splitlines()
            raise self._give_up(next(line for line in lines[1:] if not line.startswith(" ")), traceback)
        return answer

    def close(self) -> None:
        if self._channel.closed:
            return
        self._channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._log.close()

    def _wait_for_answer(self) -> None:
        deadline = time.monotonic() + self._timeout
        # Forked workers inherit the channel, so the process can die without closing it.
        while not self._channel.poll(POLL_SECONDS):
            if self._process.poll() is not None:
                raise EOFError
            if time.monotonic() > deadline:
                raise self._give_up(f"no answer in {self._timeout:g} s")

    def _give_up(self, reason: str, traceback: str = "") -> SubjectError:
        error = SubjectError(reason)
        self._log.seek(0)
        error.add_note(self._log.read()[-2000:] + traceback)
        self.close()
        return error
