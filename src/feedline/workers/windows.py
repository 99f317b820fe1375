"""Starting and ending worker processes on Windows. Each is in a job object that dies with the user's process."""

import contextlib
import ctypes
import faulthandler
import msvcrt
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from ctypes import wintypes

from feedline.ipc.memory import SharedMemory, anonymous_file, attach
from feedline.workers.environment import Environment
from feedline.workers.serve import serve

assert sys.platform == "win32"

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = wintypes.HANDLE

_EXTENDED_LIMITS = 9
_KILL_ON_CLOSE = struct.pack("<16xI124x", 0x2000)  # a JOBOBJECT_EXTENDED_LIMIT_INFORMATION with that one flag
_SET_QUOTA_AND_TERMINATE = 0x0101
_NO_CRASH_DIALOG = 0x0003
_KILLED = (1, signal.SIGTERM, 9)  # the exit codes that taskkill, psutil and os.kill leave

_QUIET, _WANTED, _WRITTEN = range(3)  # the state of a request for a worker's stack


def _checked(result: int | None) -> wintypes.HANDLE:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return wintypes.HANDLE(result)


class Launcher:
    """There is no spawner here, so nothing is shared between loaders."""

    def acquire(self) -> None:
        """Nothing to start."""

    def release(self, for_good: bool) -> None:
        """Nothing to stop."""

    def launch(self, environment: Environment, imports: list[str]) -> "Child":
        return Child(environment)


def launcher() -> Launcher:
    return Launcher()


class Child:
    """A worker process. It has ended when `channel` closes, as no other process inherits the far end."""

    def __init__(self, environment: Environment) -> None:
        self.watched: list[socket.socket] = []
        self._log, self._request = anonymous_file(), SharedMemory(1)
        self._job = _checked(_kernel.CreateJobObjectW(None, None))
        _checked(_kernel.SetInformationJobObject(self._job, _EXTENDED_LIMITS, _KILL_ON_CLOSE, len(_KILL_ON_CLOSE)))
        self._process = self._start(environment, msvcrt.get_osfhandle(self._log))
        self.pid: int | None = self._process.pid
        # Until it is in the job it has been sent nothing, and leaves by itself when its input closes.
        if process := _kernel.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, self.pid):
            _kernel.AssignProcessToJobObject(self._job, wintypes.HANDLE(process))
            _kernel.CloseHandle(wintypes.HANDLE(process))
        self.channel, far = socket.socketpair()
        assert self._process.stdin is not None
        with far, contextlib.suppress(OSError), self._process.stdin:  # if it is dead already, `channel` will say so
            for end in (self.channel, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._process.stdin.write(far.share(self._process.pid))

    def _start(self, environment: Environment, log_handle: int) -> "subprocess.Popen[bytes]":
        command = environment.command(__name__, "work", log_handle, self._request.handle)
        variables = environment.variables
        if sys.prefix != sys.base_prefix:  # a venv's python.exe is only a launcher, with the real one as its child
            command[0] = sys._base_executable  # type: ignore[attr-defined]
            variables = {**variables, "__PYVENV_LAUNCHER__": sys.executable}
        os.set_handle_inheritable(log_handle, True)
        try:
            return subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.PIPE,
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [log_handle]}),
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # out of reach of Ctrl-C
            )
        finally:
            os.set_handle_inheritable(log_handle, False)

    def poll(self, timeout: float = 0) -> bool:
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return False
        return True

    def fate(self) -> tuple[str, bool]:
        """How it ended, and whether that came from outside."""
        if not self.poll(0.5):
            return "ended", True
        code = self._process.returncode
        if code == 0xC0000005:
            return "crashed with an access violation (SIGSEGV)", False
        return f"exited with code {code if code < 256 else hex(code)}", code in _KILLED

    def log(self) -> str:
        os.lseek(self._log, 0, os.SEEK_SET)
        return os.read(self._log, 1 << 20).decode(errors="replace").replace("\r\n", "\n")

    def dump_stack(self) -> str:
        self._request.view[0] = _WANTED
        deadline = time.monotonic() + 0.7
        while self._request.view[0] == _WANTED and time.monotonic() < deadline:
            time.sleep(0.02)
        text = self.log()
        self._request.view[0] = _QUIET
        return text

    def kill(self, stalled: bool = False) -> None:
        _kernel.TerminateJobObject(self._job, 1)
        self._process.kill()

    def close(self) -> None:
        self.poll(0.1)
        self.channel.close()
        _kernel.CloseHandle(self._job)
        self._job = wintypes.HANDLE()
        os.close(self._log)


def work(log_handle: int, request_name: str) -> None:
    _kernel.SetErrorMode(_NO_CRASH_DIALOG)
    signal.signal(signal.SIGBREAK, signal.SIG_IGN)
    os.set_handle_inheritable(log_handle, False)
    log = msvcrt.open_osfhandle(log_handle, 0)
    faulthandler.enable(log)
    try:
        channel, request = socket.fromshare(sys.stdin.buffer.read()), attach(request_name, 1)
    except (EOFError, ValueError):  # the loader has gone already
        os._exit(0)
    channel.set_inheritable(False)
    threading.Thread(target=_show_stack_on_request, args=(log, request), daemon=True).start()
    serve(channel, None)
    os._exit(0)


def _show_stack_on_request(log: int, request: memoryview) -> None:
    """No signal can ask for it here. If the interpreter lock keeps this thread from running, the timer does it."""
    while True:
        faulthandler.dump_traceback_later(0.6, file=log)
        if request[0] == _WANTED:
            faulthandler.dump_traceback(log)
            request[0] = _WRITTEN
        elif request[0] == _QUIET and os.lseek(log, 0, os.SEEK_END):
            os.ftruncate(log, os.lseek(log, 0, os.SEEK_SET))
        time.sleep(0.2)
