"""What `check` has found, grouped by cause, as text and as JSON."""

import re
import textwrap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from feedline.cli.terminal import counted, plain, without_our_frames
from feedline.data.failures import NOTHING, Failure
from feedline.errors import StallError, WorkerCrashError
from feedline.introspection.modules import is_own_file

_CAUSES, _DETAILS, _NAMES, _WIDTH = 20, 3, 30, 200  # how many of each the text shows
_FRAME = re.compile(r'^  File ".*", line \d+.*$', re.MULTILINE)


class Finding(NamedTuple):
    """One thing that is wrong with one sample."""

    kind: str  # such as "error", "crash" or "shape"
    stage: str
    cause: str  # which many samples may share
    sample: Any  # None if no sample is to blame
    detail: str = ""
    traceback: str = ""


class Difference(NamedTuple):
    """Where the second pass was unlike the first."""

    sample: Any
    what: str


class Mismatch(NamedTuple):
    """A global of an installed library that has another value in a worker."""

    name: str
    script: str
    worker: str


@dataclass
class Cause:
    """The findings that have one cause."""

    kind: str
    stage: str
    cause: str
    traceback: str = ""  # of the first sample
    samples: list[tuple[Any, str]] = field(default_factory=list)  # with what is wrong with each

    def ordered(self) -> list[tuple[Any, str]]:
        by_index = all(type(sample) is int for sample, _ in self.samples)
        return sorted(self.samples) if by_index else self.samples

    def to_text(self) -> str:
        samples = [pair for pair in self.ordered() if pair[0] is not None]
        batches = all(type(sample) is list for sample, _ in samples)
        count = counted(len(samples), *(("batch", "es") if batches else ("sample",)))
        lines = [plain(f"{self.kind}: {self.cause}{f' ({count})' if samples else ''}")]
        detailed = [pair for pair in samples or self.samples if pair[1]][:_DETAILS]
        lines += (f"  {_cut(f'{name_of(sample)}: {detail}' if samples else detail)}" for sample, detail in detailed)
        if rest := samples[len(detailed) :]:
            names = ", ".join(_cut(_short(sample)) for sample, _ in rest[:_NAMES])
            more = f" and {len(rest) - _NAMES:,} more" if len(rest) > _NAMES else ""
            start = "also" if detailed else "batches" if batches else "samples" if len(rest) > 1 else "sample"
            lines += textwrap.wrap(f"{start} {names}{more}", 100, initial_indent="  ", subsequent_indent="    ")
        return "\n".join([*lines, *_last_frames(self.traceback)])


@dataclass
class Report:
    pipeline: str
    samples: int = 0  # that failed, or came as far as a batch
    complete: bool = False
    interrupted: bool = False
    repeats: bool | None = None
    difference: Difference | None = None  # the first
    notes: list[str] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)
    causes: dict[tuple[str, ...], Cause] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.causes and self.repeats is not False and not self.interrupted

    @property
    def count(self) -> int:
        return sum(len(cause.samples) for cause in self.causes.values())

    def add(self, *findings: Finding) -> None:
        """Errors have one cause if they come from one line."""
        for kind, stage, cause, sample, detail, traceback in findings:
            key = kind, stage, cause, *_FRAME.findall(traceback)[-1:]
            group = self.causes.setdefault(key, Cause(kind, stage, cause, traceback))
            group.samples.append((None if sample is NOTHING else sample, detail))

    def _bad_samples(self) -> int:
        samples = (sample for cause in self.causes.values() for sample, _ in cause.samples)
        return len({repr(sample) for sample in samples if sample is not None and type(sample) is not list})

    def to_json(self) -> dict[str, Any]:
        def problem(cause: Cause) -> dict[str, Any]:
            samples = [{"sample": as_json(sample), "detail": detail} for sample, detail in cause.ordered()]
            return {**vars(cause), "samples": samples}

        own = {name: value for name, value in vars(self).items() if name != "causes"}
        own["difference"] = self.difference and {**self.difference._asdict(), "sample": as_json(self.difference.sample)}
        own["mismatches"] = [mismatch._asdict() for mismatch in self.mismatches]
        problems = list(map(problem, self.causes.values()))
        return {"ok": self.ok, **own, "bad_samples": self._bad_samples(), "problems": problems}

    def to_text(self) -> str:
        causes = sorted(self.causes.values(), key=lambda cause: -len(cause.samples))
        blocks = [plain(self.pipeline), *(cause.to_text() for cause in causes[:_CAUSES])]
        blocks += self._mismatch_blocks()
        hidden = [f"There are {len(causes) - _CAUSES:,} more causes."] if len(causes) > _CAUSES else []
        if hidden or any(len(cause.samples) > _NAMES + _DETAILS for cause in causes):
            hidden.append("--json lists every sample.")
        return "\n\n".join([*blocks, "\n".join([*hidden, *map(plain, self.notes), *self._verdicts()])])

    def _mismatch_blocks(self) -> list[str]:
        if not self.mismatches:
            return []
        lines = ["These differ in a worker. If your script set one, set it in fl.Loader(setup=fn) too:"]
        for name, script, worker in self.mismatches[:_CAUSES]:
            lines.append(_cut(f"  {name} is {script} in the script, and {worker} in a worker"))
        if len(self.mismatches) > _CAUSES:
            lines.append(f"  and {len(self.mismatches) - _CAUSES:,} more, which --json lists")
        return ["\n".join(lines)]

    def _verdicts(self) -> list[str]:
        bad, read = self._bad_samples(), counted(self.samples, "sample")
        found = f"{bad:,} bad" if bad else "see above" if self.causes else "none is bad"
        lines = [f"Checked {read}{'' if self.complete else ', which is not all'}: {found}."]
        if self.difference is not None:
            sample, what = self.difference
            where = "" if sample is None else f" at {name_of(sample)}"
            lines.append(_cut(f"The results don't repeat. With the same seed, they first differ{where}: {what}."))
        elif self.repeats:
            lines.append("The results repeat.")
        return ["Interrupted.", *lines] if self.interrupted else lines


def finding_of(failure: Failure) -> Finding:
    error, stage, sample = failure.error, failure.stage, failure.sample
    if isinstance(error, StallError) and error.how:
        return Finding("stall", stage, f"{stage} {error.how}", sample, "", error.stack)
    if isinstance(error, WorkerCrashError) and error.how:
        return Finding("crash", stage, f"a worker {error.how} in {stage}", sample, "", error.stack)
    cause = f"{stage} raised {type(error).__name__}"
    return Finding("error", stage, cause, sample, str(error), without_our_frames(failure.traceback))


def as_json(sample: Any) -> Any:
    if isinstance(sample, (list, tuple)):
        return list(map(as_json, sample))
    if isinstance(sample, np.integer):
        return int(sample)
    return sample if sample is None or isinstance(sample, (int, str)) else repr(sample)


def name_of(sample: Any) -> str:
    return f"{'the batch of samples' if type(sample) is list else 'sample'} {_short(sample)}"


def _short(sample: Any) -> str:
    if type(sample) is list:
        return f"[{', '.join(map(_short, sample[:4]))}{', ...' if len(sample) > 4 else ''}]"
    return repr(sample)


def _cut(text: str) -> str:
    return plain(text if len(text) <= _WIDTH else f"{text[:_WIDTH]}...")


def _last_frames(traceback: str) -> list[str]:
    """The innermost call, and before it the innermost one of the user's own, each with its line of code."""
    frames = re.findall(r'^(  File "(.*)", line \d+.*(?:\n    (?![~^ ]*$).*)?)', traceback, re.MULTILINE)
    own = [frame for frame, file in frames if is_own_file(file)]
    return list(dict.fromkeys([*own[-1:], *(frame for frame, _ in frames[-1:])]))
