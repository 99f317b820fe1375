"""What `state_dict` saves, and whether it fits the loader that it is given to. docs/distributed.md has the format."""

import hashlib
import itertools
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from feedline.engine.data_files import expect_splits_unchanged, files_of
from feedline.engine.metrics import Position
from feedline.errors import CheckpointError
from feedline.ops.remainder import Remainder
from feedline.plan.compiler import Plan
from feedline.plan.pipeline import Pipeline
from feedline.plan.resharding import step_size
from feedline.tasks.bookmarks import Bookmark, ResumeLog
from feedline.tasks.streams import StreamNode

if TYPE_CHECKING:
    from feedline.sources.digests import Digest, FileSet

FORMAT = 2  # format 1 has no digest of the files, and names them in its outline of the pipeline

_KIND = "feedline.Loader"
_LONGEST = 600  # characters of a description; the rest is a digest


def check_format(state: Any, kind: str, newest: int) -> None:
    if not isinstance(state, Mapping) or state.get("kind") != kind or type(state.get("format")) is not int:
        found = f"a state of {state['kind']}" if isinstance(state, Mapping) and "kind" in state else f"{state!r:.100}"
        raise CheckpointError(f"load_state_dict takes what {kind}'s state_dict() gave, not {found}")
    if not 1 <= state["format"] <= newest:
        raise CheckpointError(
            f"this state has format {state['format']}, and this feedline reads up to format {newest}: upgrade feedline"
        )


def saved_count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(value)
    return value


def damaged(error: Exception) -> CheckpointError:
    return CheckpointError(f"this state is damaged ({error!r}): load it just as state_dict() gave it")


def _short(text: str) -> str:
    if len(text) <= _LONGEST:
        return text
    return f"{text[:_LONGEST]}... {hashlib.blake2b(text.encode(errors='replace'), digest_size=8).hexdigest()}"


class Identity(NamedTuple):
    pipeline: str
    lengths: str
    rank: int
    world: int
    files: "FileSet | Digest | None"  # the files themselves, or in a state that was loaded, their digest
    format: int

    @classmethod
    def of(cls, pipeline: Pipeline, plan: Plan, state_format: int = FORMAT) -> Self:
        lengths = ", ".join("unknown" if length is None else str(length) for length in plan.lengths)
        outline, files = pipeline._outline(portable=state_format > 1), files_of(plan)
        expect_splits_unchanged(plan)
        return cls(_short(outline), _short(lengths), plan.shard_spec.rank, plan.shard_spec.world, files, state_format)

    def expect(self, found: "Identity") -> None:
        remedy = "Build the loader as it was, or begin the epoch anew with set_epoch(state['epoch'])."
        if self.pipeline != found.pipeline:
            same = len(list(itertools.takewhile(bool, map(operator.eq, self.pipeline, found.pipeline))))
            raise CheckpointError(
                f"the state is of a different pipeline:\n  saved: {self.pipeline}\n  this:  {found.pipeline}\n"
                f"         {' ' * same}^\n{remedy}"
            )
        if self.lengths != found.lengths:
            raise CheckpointError(
                f"the state is of data of a different length: {self.lengths} when it was saved, {found.lengths} now "
                f"(a stream has two numbers, its shards and its elements). {remedy}"
            )
        if self.files is not None and found.files is not None:
            from feedline.sources.digests import Digest, FileSet

            assert isinstance(found.files, FileSet)
            saved = self.files if isinstance(self.files, Digest) else self.files.digest
            if (change := found.files.change_since(saved)) is not None:
                raise CheckpointError(
                    f"the state is of other data: {change}, so going on could repeat some samples and lose others. "
                    "Restore the files, or begin the epoch anew with set_epoch(state['epoch'])."
                )


@dataclass(frozen=True)
class Checkpoint:
    identity: Identity
    seed: int
    epoch: int
    position: int = 0  # in this rank's pass
    skipped: int = 0  # samples, which count towards `max_errors`
    bookmark: Bookmark | None = None  # only a quick way to the position
    rest: Remainder | None = None  # if another number of ranks began the epoch

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": _KIND,
            **self.identity._asdict(),
            "files": None if self.identity.files is None else self.identity.files.to_json(),
            "seed": self.seed,
            "epoch": self.epoch,
            "position": self.position,
            "skipped": self.skipped,
            "bookmark": self.bookmark and self.bookmark.to_json(),
            "rest": self.rest and list(self.rest),
        }

    @classmethod
    def from_json(cls, state: Mapping[str, Any]) -> Self:
        check_format(state, _KIND, FORMAT)
        try:
            files = None
            if state["format"] > 1 and state["files"] is not None:
                from feedline.sources.digests import Digest

                files = Digest.from_json(state["files"])
            ranks = state["rank"], state["world"]
            identity = Identity(str(state["pipeline"]), str(state["lengths"]), *ranks, files, state["format"])
            numbers = [state[name] for name in ("seed", "epoch", "position", "skipped")]
            bookmark, rest = state["bookmark"], state["rest"] and Remainder(*state["rest"])
            for number in itertools.chain(ranks, numbers, rest or ()):
                saved_count(number)
            seed, epoch, position, skipped = numbers
            return cls(identity, seed, epoch, position, skipped, bookmark and Bookmark.from_json(bookmark), rest)
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(error) from None

    def fitted_to(self, pipeline: Pipeline, plan: Plan) -> "Checkpoint":
        """The same point of the job, for this rank."""
        saved, identity = self.identity, Identity.of(pipeline, plan)
        saved.expect(Identity.of(pipeline, plan, saved.format))
        if (saved.rank, saved.world) == (identity.rank, identity.world):
            return replace(self, identity=identity)
        if saved.world == identity.world or not (self.position or self.rest):
            alike = pipeline._traits.alike and saved.world == identity.world
            return replace(self, identity=identity, bookmark=self.bookmark if alike else None)
        if not plan.seekable:
            raise CheckpointError(
                f"the state is from the middle of an epoch of {saved.world} ranks, and this job has {identity.world}. "
                "Only a pipeline that can seek (no stream, filter, window, bucket or pack) can deal the rest anew: "
                f"resume with {saved.world} ranks, or from the end of an epoch."
            )
        done = self.position * step_size(pipeline)
        rest = (
            self.rest._replace(offset=self.rest.offset + done * saved.world)
            if self.rest
            else Remainder(saved.world, done)
        )
        return replace(self, identity=identity, position=0, bookmark=None, rest=rest)

    def start_in(self, plan: Plan, key: int) -> Bookmark:
        if self.bookmark is not None and self.bookmark.start + self.bookmark.skip == self.position:
            return self.bookmark
        return plan.stream.bookmark(ResumeLog(), key, self.position)


class Underway:
    """A pass that has begun. It holds no batch, and doesn't keep the pass alive."""

    def __init__(
        self, begun: Checkpoint, stream: StreamNode, key: int, resume_log: ResumeLog, received: Position
    ) -> None:
        self._begun, self._stream, self._key, self._resume_log, self._received = (
            begun,
            stream,
            key,
            resume_log,
            received,
        )
        self._set_aside_at: int | None = None

    def set_aside(self) -> None:
        """The user has turned to the next pass, unless more is taken from this one."""
        self._set_aside_at = self._received.count

    def checkpoint(self) -> Checkpoint | None:
        position = self._received.count
        if self._received.ended or position == self._set_aside_at:
            return None
        if position == self._begun.position:
            return self._begun
        bookmark = self._stream.bookmark(self._resume_log, self._key, position)
        return replace(self._begun, position=position, skipped=self._received.skipped, bookmark=bookmark)
