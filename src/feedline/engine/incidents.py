"""What the user is told when a worker is slow, stuck or dead, and what becomes of its job.

Each loss of a worker is an error whose fields say where and how. If the job gets another try, that error is only the
`__cause__` of a warning.
"""

import logging
import warnings
from typing import Any

from feedline.data.failures import Failed, Failure, place
from feedline.engine.scheduler import SLOW, Crashed, Slow, Stalled
from feedline.errors import ShippingError, StallError, WorkerCrashError
from feedline.tasks.program import Program
from feedline.tasks.task import Compute
from feedline.workers.pool import Answer, Progress, Worker

logger = logging.getLogger("feedline")

Loss = StallError | WorkerCrashError

_IF_SLOW = "If it is only slow, raise the loader's timeout."
_DEADLOCKED = "deadlocked in a forked worker"
_WHY_FORKS_DEADLOCK = "A fork lacks the script's other threads, so it waits for ever for their locks and their pools."


def slow(event: Slow, worker: Worker) -> None:
    logger.warning("%s has spent %g s in %s:\n%s", worker.name, SLOW, _place(event.job, event.progress), worker.stack())


def stalled(stall: Stalled, worker: Worker, timeout: float, for_torch: bool) -> None:
    job, progress = stall.job, stall.progress
    how, is_last = _no_progress(max(timeout, progress.patience)), stall.final and not _is_merged(job)
    remedy = _IF_SLOW
    if stall.deadlocked:
        how, remedy = _DEADLOCKED, f"{_WHY_FORKS_DEADLOCK} {_use_clean_workers(for_torch)}"
    tries = ", twice" if is_last and job.replayable else ""
    then = remedy if is_last else f"Replacing {worker.name} and trying once more."
    text = f"{_place(job, progress)} {how}{tries}. {then}"
    loss = _loss(StallError, text, how, worker.stack(), _culprit(job, progress))
    if not is_last:
        _warn(loss)
    return _fail(job, loss, progress) if stall.final else _take_care(job)


def stalled_inline(culprit: tuple[str, Any], seconds: float, stack: str) -> Loss:
    """For whoever watches `workers=0` from another thread."""
    how = _no_progress(seconds)
    return _loss(StallError, f"{place(*culprit)} {how}. {_IF_SLOW}", how, stack, culprit)


def crashed(crash: Crashed, for_torch: bool) -> None:
    death, job = crash.death, crash.job
    what = death.cause if job is None else f"{death.cause} in {_place(job, death.progress)}"
    if not (is_last := job is not None and crash.final and not _is_merged(job)):
        text = f"{what}. Replacing it."
    elif job is not None and (job.replayable or not death.progress.mark):
        remedy = (
            f"Run that with {'num_workers' if for_torch else 'workers'}=0 under a debugger, or leave the sample out."
        )
        text = f"{what}, as were the workers that tried before. {remedy}"
    else:
        text = f"{what}. A stream can't be replayed."
    loss = _loss(WorkerCrashError, text, death.how, death.stack, _culprit(job, death.progress))
    if not is_last:
        _warn(loss)
    if crash.final:
        _fail(job, loss, death.progress)
    elif job is not None and not death.from_outside:
        _take_care(job)


def deadlock(job: Any, progress: Progress, worker: Worker) -> Loss:
    text = f"{_place(job, progress)} {_DEADLOCKED}. {_WHY_FORKS_DEADLOCK}"
    return _loss(StallError, text, _DEADLOCKED, worker.stack(), _culprit(job, progress))


def started_clean(cause: BaseException, for_torch: bool) -> None:
    text = f"this loader now uses clean workers, as forked ones failed. {_use_clean_workers(for_torch)} The cause:"
    _warn(cause, f"{text} {cause}")


def cannot_start_clean(cause: BaseException, refusal: ShippingError) -> BaseException:
    cause.add_note(f"feedline: clean workers can't take over from the forked ones either: {refusal}")
    if isinstance(cause, Loss):
        cause.args = (f"{cause}\n{cause.__notes__.pop().removeprefix('feedline: ')}",)
    return cause


def errors_in(answer: Answer) -> list[BaseException]:
    """Those of the task as a whole, of its samples, and of its stream."""
    if answer.error is not None:
        return [answer.error]
    elements, failure = answer.result.elements, getattr(answer.result, "failure", None)
    failed_elements = [each for each in elements if isinstance(each, Failed)] if isinstance(elements, list) else []
    failures = [*(each for failed in failed_elements for each in failed.failures), *filter(None, [failure])]
    return [each.error for each in failures if isinstance(each, Failure)]  # and not an `Observation`


def _use_clean_workers(for_torch: bool) -> str:
    option = 'multiprocessing_context="spawn"' if for_torch else "a plain number as workers="
    return f"To start with clean workers, give {option}."


def _no_progress(seconds: float) -> str:
    return f"made no progress for {seconds:g} s"


def _loss(kind: type[Loss], text: str, how: str, stack: str, culprit: tuple[str | None, Any]) -> Loss:
    loss = kind(f"{text} It was at:\n{stack}" if stack else text)
    loss.how, loss.stack, (loss.stage, loss.sample) = how, stack, culprit
    return loss


def _take_care(job: Any) -> None:
    if isinstance(job.task, Compute):
        job.task = job.task._replace(serial=True)


def _place(job: Any, progress: Progress) -> str:
    if progress.patience:
        return "start-up (importing and unpickling your code)"
    return place(*job.snapshot.program.locate(job.task, progress.mark, progress.origin))


def _culprit(job: Any, progress: Progress) -> tuple[str | None, Any]:
    """The stage and the sample, if a call of the user's code was under way."""
    if job is None or not progress.mark or progress.patience:
        return None, None
    program: Program = job.snapshot.program
    return program.locate(job.task, progress.mark, progress.origin)


def _is_merged(job: Any) -> bool:
    return bool(getattr(job.task, "merged", False))


def _fail(job: Any, loss: Loss, progress: Progress) -> None:
    if loss.stage and job.snapshot.program.skips_calls and isinstance(job.task, Compute) and not _is_merged(job):
        known, call = (
            job.task.skipped_calls,
            (progress.mark, isinstance(loss, StallError), str(loss), loss.how, loss.stack),
        )
        job.again = all(mark != progress.mark for mark, *_ in known)
        job.parts, job.stalled = [job.task._replace(skipped_calls=(*known, call))], False
    job.answer = Answer(-1, error=loss)


def _warn(loss: BaseException, text: str = "") -> None:
    warning = RuntimeWarning(f"feedline: {text or loss}")
    warning.__cause__ = loss
    try:
        warnings.warn(warning, stacklevel=1)
    except RuntimeWarning:  # a filter makes warnings errors, and this thread has nobody to raise one to
        logger.warning("%s", text or str(loss))
