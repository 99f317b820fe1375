"""`feedline run`: becomes the user's program, with `feedline.torch.install()` called as soon as that imports torch.

Launchers start the real work in new interpreters: torchrun, Lightning's DDP, `multiprocessing`'s spawn. So the request
travels in the environment, where `startup/sitecustomize.py` finds it in each of them.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

_STARTUP = Path(__file__).with_name("startup")


def command_for(program: list[str], is_module: bool) -> list[str] | None:
    if is_module:
        return [sys.executable, "-m", *program]
    name = program[0]
    # A virtual environment's commands are found even if it isn't activated.
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    if not name.endswith(".py") and (found := shutil.which(name, path=search)):
        return [found, *program[1:]]
    return [sys.executable, *program] if os.path.exists(name) else None


def run(command: list[str], max_errors: int, progress: bool, trace: str | None) -> int:
    options = {"max_errors": max_errors, "progress": progress, "trace": trace and os.path.abspath(trace)}
    search = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    variables = {**os.environ, "FEEDLINE_RUN": json.dumps(options), "PYTHONPATH": os.pathsep.join(search)}
    if sys.platform != "win32":  # there it would hand the console back while the program runs
        os.execve(command[0], command, variables)
    return subprocess.call(command, env=variables)
