"""What a worker process takes over from the user's process, and what it is denied.

It gets the environment variables, the working folder, `sys.path` and `sys.argv`, as they are when a pass begins. It is
denied the GPUs, of which each worker would reserve memory, and the thread pools of numerical libraries, since the
workers fill the cores already.
"""

import contextlib
import os
import subprocess
import sys
from typing import NamedTuple

_ONE_THREAD = (
    "OMP_NUM_THREADS OPENBLAS_NUM_THREADS MKL_NUM_THREADS VECLIB_MAXIMUM_THREADS NUMEXPR_NUM_THREADS "
    "OPENCV_FOR_THREADS_NUM RAYON_NUM_THREADS POLARS_MAX_THREADS TF_NUM_INTRAOP_THREADS TF_NUM_INTEROP_THREADS"
)
_FORCED = {
    **dict.fromkeys(_ONE_THREAD.split(), "1"),
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "-1" if sys.platform == "win32" else "",  # Windows drops an empty variable
    "HIP_VISIBLE_DEVICES": "-1",  # older releases of ROCm ignore an empty one
    "JAX_PLATFORMS": "cpu",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # or importing pyarrow starts a thread, and nothing can fork
}
# One hash seed for all workers and all runs, so that the order of a set of strings doesn't depend on them.
_UNLESS_SET = {"PYTHONHASHSEED": "0", "TF_CPP_MIN_LOG_LEVEL": "2"}


class Environment(NamedTuple):
    """The surroundings that a clean worker is to have."""

    variables: dict[str, str]
    folder: str
    path: list[str]
    argv: list[str]

    @classmethod
    def current(cls) -> "Environment":
        """Those of this process, with the variables that workers are given besides."""
        path = [entry for entry in sys.path if isinstance(entry, str)]
        return cls({**_UNLESS_SET, **os.environ, **_FORCED}, os.getcwd(), path, list(map(str, sys.argv)))

    def enter(self, previous: "Environment | None" = None) -> None:
        """Only what the user changed is changed, as libraries here may have set variables of their own."""
        before = previous.variables if previous else {}
        for name in before.keys() - self.variables.keys():
            os.environ.pop(name, None)
        for name, value in self.variables.items() - before.items():
            if name and "=" not in name:  # Windows keeps hidden ones that can't be set
                os.environ[name] = value
        with contextlib.suppress(OSError):
            os.chdir(self.folder)
        if previous is None or previous.path != self.path:
            sys.path[:] = self.path
        sys.argv[:] = self.argv

    def command(self, module: str, function: str, *arguments: object) -> list[str]:
        """Calls one of our functions in a new interpreter, which never sees the user's script."""
        start = f"import sys; sys.path[:] = {self.path!a}; from {module} import {function}; {function}(*{arguments!a})"
        flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        return [sys.executable, *flags, "-u", "-c", start]
