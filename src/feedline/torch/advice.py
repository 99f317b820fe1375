"""What a DataLoader's user is told.

The engine's messages name the options of `fl.Loader`, where this user needs the DataLoader's.
Warnings and statistics take their phrases from `WORDING`. An error may be made anywhere, in a worker too, so `reword`
changes it on its way out of the iterator.
"""

import re
import warnings

from feedline.engine import Wording
from feedline.errors import CheckpointError, FeedlineError, UsageError

WORDING = Wording(
    workers="num_workers",
    clean_workers='multiprocessing_context="spawn"',
    suggests_operators=False,
    no_workers="give num_workers, about one for each core",
    slow_start="if the dataset doesn't change between passes, give persistent_workers=True",
    moving="raise batch_size, and return a few tensors rather than many Python objects",
    stream="raise num_workers, and have each worker read only its own part, by get_worker_info()",
    waiting="raise num_workers, also beyond the number of cores, and prefetch_factor if some batches are much slower",
    few_workers="make it cheaper, or raise num_workers",
    computing="make it cheaper, or do it once beforehand and store the results",
)

_REWORDINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"workers=fl\.Threads\(n\) or workers=0|workers=0 or (workers=)?fl\.Threads\(n\)", "workers=0"),
        (r"(workers=)?fl\.Forked\(n\)", 'multiprocessing_context="fork"'),
        (r"(?<![\w.])workers=", "num_workers="),
        (r"fl\.Loader\((\.\.\., )?setup=\w*\)|\bsetup=\w*", "worker_init_fn"),
        (r"\bprefetch_bytes\b", "prefetch_factor"),
        (r"\b(in|of|rebuild) the pipeline\b", r"\1 the dataset"),
        (r"\bfrozen=True", "persistent_workers=True"),
    ]
]


def reword(error: BaseException) -> None:
    """Only feedline's own words change, and never the traceback or the message of the user's error."""
    if isinstance(error, FeedlineError) and error.args and isinstance(error.args[0], str):
        error.args = (_reworded(error.args[0]), *error.args[1:])
    notes = getattr(error, "__notes__", [])
    for number, note in enumerate(notes):
        if isinstance(note, str) and note.startswith("feedline: ") and not note.startswith("feedline: raised in"):
            notes[number] = _reworded(note)


def _reworded(text: str) -> str:
    lines = text.split("\n")
    for pattern, replacement in _REWORDINGS:
        lines = [line if line.startswith(" ") else pattern.sub(replacement, line) for line in lines]  # not a stack's
    return "\n".join(lines)


def unrepeatable(name: str, consequence: str) -> str:
    """For an iterable dataset that had to be read again, to resume or to replace a worker."""
    return (
        f"{name} gave other batches when it was read again, so {consequence}. Seed its shuffling, or give it "
        "state_dict() and load_state_dict()."
    )


def warn_of_other_batches(name: str) -> None:
    warn(unrepeatable(name, "this epoch may repeat or miss samples"))


def warn(text: str) -> None:
    warnings.warn(f"feedline: {text}", RuntimeWarning, stacklevel=2)


def ends_too_soon(name: str, position: int, where: str = "before that") -> CheckpointError:
    return CheckpointError(
        f"the state is from after batch {position}, but {name} now ends {where}. Resume with it as it was, or from "
        "the end of an epoch."
    )


def broken_off(what: str) -> UsageError:
    return UsageError(f"Ctrl-C broke off {what}. Iterate again for the next pass.")
