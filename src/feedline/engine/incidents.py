"""What the user is told when a worker is slow, stuck or dead. It only finds the words: `retries.py` decides.

Each loss of a worker is an error whose fields say where and how. If the job gets another try, that error is only the
`__cause__` of a warning.
"""

import logging
import warnings

from feedline.data.columns import has_failure
from feedline.data.failures import NOTHING, Failed, Failure, place
from feedline.engine.jobs import Job
from feedline.engine.wording import Wording
from feedline.errors import FeedlineError, ShippingError, StallError, WorkerCrashError
from feedline.tasks.task import Portion, Read
from feedline.workers.pool import Answer, Death, Progress, Stall, Worker

logger = logging.getLogger("feedline")

Loss = StallError | WorkerCrashError
_Culprit = tuple[str | None, object]  # a stage and a sample

_NOBODY: _Culprit = None, None
_IF_SLOW = "If it is only slow, raise the loader's timeout."
_DEADLOCKED = "deadlocked in a forked worker"
_WHY_FORKS_DEADLOCK = "A fork lacks the script's other threads, so it waits for ever for their locks and their pools."


def stall(job: Job, event: Stall, timeout: float, is_last: bool, wording: Wording) -> Loss:
    """For a worker that was killed for being stuck in this job. With `is_last`, the job gets no other try."""
    how, remedy = _no_progress(max(timeout, event.progress.patience)), _IF_SLOW
    if event.deadlocked:
        how, remedy = _DEADLOCKED, f"{_WHY_FORKS_DEADLOCK} {_use_clean_workers(wording)}"
    if not is_last:
        rest = f". Replacing {event.name} and trying once more."
    elif _is_replayable(job):
        rest = f", twice. {remedy}"
    else:
        rest = f". {remedy}"
    where, culprit = _locate(job, event.progress)
    return _loss(StallError, f"{where} {how}{rest}", how, event.stack, culprit)


def stalled_inline(culprit: tuple[str, object], seconds: float, stack: str) -> Loss:
    """For whoever watches `workers=0` from another thread."""
    how = _no_progress(seconds)
    return _loss(StallError, f"{place(*culprit)} {how}. {_IF_SLOW}", how, stack, culprit)


def crash(job: Job, death: Death, is_last: bool, wording: Wording) -> Loss:
    """For a worker that died in this job. With `is_last`, the job gets no other try."""
    if not is_last:
        rest = ". Replacing it."
    elif _is_replayable(job) or not death.progress.mark:
        rest = f", as were the workers that tried before. Run that with {wording.workers}=0 under a debugger, "
        rest += "or leave the sample out."
    else:
        rest = ". A stream can't be replayed."
    where, culprit = _locate(job, death.progress)
    return _loss(WorkerCrashError, f"{death.cause} in {where}{rest}", death.how, death.stack, culprit)


def idle_crash(death: Death) -> Loss:
    """For a worker that died with no job."""
    return _loss(WorkerCrashError, f"{death.cause}. Replacing it.", death.how, death.stack, _NOBODY)


def deadlock(job: Job, event: Stall) -> Loss:
    """For a fork that deadlocked early enough for clean workers to take over."""
    where, culprit = _locate(job, event.progress)
    return _loss(StallError, f"{where} {_DEADLOCKED}. {_WHY_FORKS_DEADLOCK}", _DEADLOCKED, event.stack, culprit)


def cannot_start_clean(cause: BaseException, refusal: ShippingError) -> BaseException:
    """The error that the forks met, saying also why clean workers are no way out."""
    text = f"clean workers can't take over from the forked ones either: {refusal}"
    if isinstance(cause, Loss):
        cause.args = (f"{cause}\n{text}",)
    else:
        cause.add_note(f"feedline: {text}")
    return cause


def failures_in(answer: Answer) -> list[Failure]:
    """All that went wrong in a task: with the task as a whole, with its samples, or with its stream."""
    if answer.error is not None:
        return [Failure("a task", NOTHING, answer.error, "")]
    result, failures = answer.result, []
    if has_failure(result.elements):
        failures = [failure for each in result.elements if type(each) is Failed for failure in each.failures]
        failures = [each for each in failures if isinstance(each, Failure)]  # and not an `Observation`
    if isinstance(result, Portion) and result.failure is not None:
        failures.append(result.failure)
    return failures


def log_slow(job: Job, progress: Progress, seconds: float, worker: Worker) -> None:
    logger.warning("%s has spent %g s in %s:\n%s", worker.name, seconds, _locate(job, progress)[0], worker.stack())


def log_split(job: Job, error: BaseException) -> None:
    if isinstance(error, ShippingError) or not isinstance(error, FeedlineError):  # a lost worker was warned of
        logger.warning("%d tasks that ran together are run again one by one, after %r", len(job.parts), error)


def warn_of_clean_start(cause: BaseException, wording: Wording) -> None:
    text = f"this loader now uses clean workers, as forked ones failed. {_use_clean_workers(wording)} The cause:"
    warn(cause, f"{text} {cause}")


def warn_of_second_try(failure: Failure, workers: int) -> None:
    warn(
        None,
        f'{place(failure.stage, failure.sample)} raised {failure.error!r}, while workers="auto" had {workers} workers. '
        "In case they were too many, its task is run once more, as are others that fail alike. With a fixed number, "
        "as in workers=4, no failed call is run again.",
    )


def warn(cause: BaseException | None, text: str = "") -> None:
    """A `RuntimeWarning` that says `text`, or else what its cause says."""
    warning = RuntimeWarning(f"feedline: {text or cause}")
    warning.__cause__ = cause
    try:
        warnings.warn(warning, stacklevel=1)
    except RuntimeWarning:  # a filter makes warnings errors, and this thread has nobody to raise one to
        logger.warning("%s", text or str(cause))


def _use_clean_workers(wording: Wording) -> str:
    return f"To start with clean workers, give {wording.clean_workers}."


def _no_progress(seconds: float) -> str:
    return f"made no progress for {seconds:g} s"


def _is_replayable(job: Job) -> bool:
    return not isinstance(job.task, Read) or job.snapshot.program.streams[job.task.stream].repeatable


def _locate(job: Job, progress: Progress) -> tuple[str, _Culprit]:
    """Words for where the worker was, and the culprit if a call of the user's code was under way."""
    if progress.patience:
        return "start-up (importing and unpickling your code)", _NOBODY
    found = job.snapshot.program.locate(job.task, progress.mark, progress.origin)
    return place(*found), found if progress.mark else _NOBODY


def _loss(kind: type[Loss], text: str, how: str, stack: str, culprit: _Culprit) -> Loss:
    loss = kind(f"{text} It was at:\n{stack}" if stack else text)
    loss.how, loss.stack, (loss.stage, loss.sample) = how, stack, culprit
    return loss
