"""`max_errors`: which of an element's failed samples are skipped, and which one is raised."""

import itertools
import logging

from feedline.data.failures import NOTHING, Failed, place

logger = logging.getLogger("feedline")


def judge(failed: Failed, max_errors: int, skipped: int, why_even: str) -> tuple[int, BaseException | None]:
    """How many of its first failures are skipped, which logs them, and the error to raise if that is not all.

    skipped: how many the pass has skipped so far.
    why_even: if ranks must take equal steps, so that no element may be lost whole, words that say why.
    """
    loses_step = bool(why_even) and max_errors > 0 and failed.value is NOTHING
    allowed = 0 if loses_step else max(0, max_errors - skipped)
    passed_over = list(itertools.takewhile(lambda failure: failure.skippable, failed.failures[:allowed]))
    for failure in passed_over:
        logger.warning("skipped a failure in %s:\n%s", place(failure.stage, failure.sample), failure.traceback)
    count = len(passed_over)
    if count == len(failed.failures):
        return count, None
    failure = failed.failures[count]
    if loses_step:
        return count, failure.surrender(f"skipping a whole step would leave this rank behind, {why_even}")
    if failure.skippable and max_errors:
        return count, failure.surrender(f"max_errors={max_errors} samples were skipped before this")
    return count, failure.surrender()
