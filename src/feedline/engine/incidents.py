"""What the user is told when a worker is slow, stuck or dead, and what becomes of its job."""

import logging
import warnings
from typing import Any

from feedline.engine.scheduler import SLOW, Crashed, Slow, Stalled
from feedline.errors import StallError, WorkerCrashError
from feedline.pipeline.tasks import Compute
from feedline.workers.crew import Answer, Progress, Worker

logger = logging.getLogger("feedline")


def slow(event: Slow, worker: Worker) -> None:
    logger.warning("%s has spent %g s in %s:\n%s", worker.name, SLOW, _place(event.job, event.progress), worker.stack())


def stalled(stall: Stalled, worker: Worker, timeout: float) -> None:
    job, seconds = stall.job, max(timeout, stall.progress.patience)
    what, stack = f"{_place(job, stall.progress)} made no progress for {seconds:g} s", worker.stack()
    if stall.final and not _is_merged(job):
        tries = ", twice" if job.replayable else ""
        error = StallError(f"{what}{tries}. If it is only slow, raise the loader's timeout.{_at(stack)}")
        return _fail(job, error, stall.progress)
    _warn(f"{what}. Replacing {worker.name} and trying once more.{_at(stack)}")
    return _fail(job, StallError(), stall.progress) if stall.final else _take_care(job)


def crashed(crash: Crashed) -> None:
    death, job = crash.death, crash.job
    what = death.cause if job is None else f"{death.cause} in {_place(job, death.progress)}"
    if job is None or not crash.final or _is_merged(job):
        _warn(f"{what}. Replacing it.{_at(death.stack)}")
        if crash.final:
            _fail(job, WorkerCrashError(), death.progress)
        elif job is not None and not death.from_outside:
            _take_care(job)
    elif job.replayable or not death.progress.mark:
        remedy = "Run that with workers=0 under a debugger, or leave the sample out."
        error = WorkerCrashError(f"{what}, as were the workers that tried before. {remedy}{_at(death.stack)}")
        _fail(job, error, death.progress)
    else:
        _fail(job, WorkerCrashError(f"{what}. A stream can't be replayed.{_at(death.stack)}"), death.progress)


def _take_care(job: Any) -> None:
    if isinstance(job.task, Compute):
        job.task = job.task._replace(careful=True)


def _place(job: Any, progress: Progress) -> str:
    if progress.patience:
        return "start-up (importing and unpickling your code)"
    place: str = job.snapshot.program.place(job.task, progress.mark, progress.origin)
    return place


def _is_merged(job: Any) -> bool:
    return bool(getattr(job.task, "merged", False))


def _at(stack: str) -> str:
    return f" It was at:\n{stack}" if stack else ""


def _fail(job: Any, error: StallError | WorkerCrashError, progress: Progress) -> None:
    if progress.mark and not progress.patience:
        error.stage, error.sample = job.snapshot.program.locate(job.task, progress.mark, progress.origin)
        if job.snapshot.program.shuns and isinstance(job.task, Compute) and not _is_merged(job):
            known, call = job.task.shunned, (progress.mark, isinstance(error, StallError), str(error))
            job.again = all(mark != progress.mark for mark, _, _ in known)
            job.parts, job.stalled = [job.task._replace(shunned=(*known, call))], False
    job.answer = Answer(-1, error=error)


def _warn(text: str) -> None:
    try:
        warnings.warn(f"feedline: {text}", RuntimeWarning, stacklevel=1)
    except RuntimeWarning:  # a filter makes warnings errors, and this thread has nobody to raise one to
        logger.warning("%s", text)
