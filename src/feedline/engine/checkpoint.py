"""What `state_dict` saves, and whether it fits the loader that it is given to. docs/formats.md has the format.

A `Checkpoint` has three parts. Its `Identity` must match the loader's. Its `Order` is obeyed for the rest of the epoch,
whatever this release would choose. Its position is in steps of one rank; if the loader's steps are of another size, or
the job has other ranks, `fitted_to` turns it into a count of samples, from which `plan/resharding.py` goes on.
"""

import hashlib
import itertools
import logging
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from feedline.checksums import checksum_of, expect_unchanged
from feedline.engine.data_files import expect_splits_unchanged, files_of
from feedline.engine.metrics import Position
from feedline.errors import CheckpointError
from feedline.ops.remainder import under_steps
from feedline.order.blocks import NEWEST, Order
from feedline.plan.compiler import Plan
from feedline.plan.pipeline import Pipeline
from feedline.plan.resharding import (
    Remainder,
    can_deal_anew,
    ends_in_shard,
    outline_of_samples,
    remainder_of,
    step_size,
)
from feedline.tasks.bookmarks import Bookmark, ResumeLog
from feedline.tasks.sequential import SequentialNode

if TYPE_CHECKING:
    from feedline.sources.digests import Digest, FileSet

FORMAT = 2  # format 1 has no order and no digest of the files. Its outline names the files, and has all sizes.

_KIND = "feedline.Loader"
_LONGEST = 600  # characters of a description; the rest is a digest
_FIRST_ORDER = Order(1, dear=())
# What the checksum covers. The user may set the epoch and the position, and the rest is compared with the loader.
_COVERED = "format", "rank", "world", "step", "order", "seed", "skipped", "bookmark", "depth", "rest"
_LAST_POSITION = 2**62

logger = logging.getLogger("feedline")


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
    step: int = 1  # the samples in each of a rank's steps

    @classmethod
    def of(cls, pipeline: Pipeline, plan: Plan, state_format: int = FORMAT) -> Self:
        lengths = ", ".join("unknown" if length is None else str(length) for length in plan.lengths)
        outline = outline_of_samples(pipeline) if state_format > 1 else pipeline._outline(portable=False)
        expect_splits_unchanged(plan)
        rank, world, _ = plan.shard_spec
        return cls(_short(outline), _short(lengths), rank, world, files_of(plan), state_format, step_size(pipeline))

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
    order: Order
    seed: int
    epoch: int
    position: int = 0  # in steps of this rank, since the `rest` began if there is one
    skipped: int = 0  # samples, which count towards `max_errors`
    bookmark: Bookmark | None = None  # only a quick way to the position
    depth: int = 0  # at which the bookmark holds that of the samples
    rest: Remainder | None = None  # if a job of other sizes began the epoch

    @classmethod
    def first(cls, pipeline: Pipeline, plan: Plan, seed: int, epoch: int) -> Self:
        """That of an epoch's start."""
        return cls(Identity.of(pipeline, plan), plan.order, seed, epoch)

    def to_json(self) -> dict[str, Any]:
        state = {
            "kind": _KIND,
            **self.identity._asdict(),
            "files": None if self.identity.files is None else self.identity.files.to_json(),
            "order": {**self.order._asdict(), "dear": list(self.order.dear or ())},
            "seed": self.seed,
            "epoch": self.epoch,
            "position": self.position,
            "skipped": self.skipped,
            "bookmark": self.bookmark and self.bookmark.to_json(),
            "depth": self.depth,
            "rest": self.rest and self.rest.to_json(),
        }
        return {**state, "checksum": checksum_of([state[name] for name in _COVERED])}

    @classmethod
    def from_json(cls, state: Mapping[str, Any]) -> Self:
        check_format(state, _KIND, FORMAT)
        try:
            if saved_count(state["position"]) > _LAST_POSITION:
                raise ValueError(state["position"])
            files, order, step, depth = None, _FIRST_ORDER, 1, 0
            if state["format"] > 1:
                order, step, depth = (
                    _order_from(state["order"]),
                    saved_count(state["step"]),
                    saved_count(state["depth"]),
                )
                if state["files"] is not None:
                    from feedline.sources.digests import Digest

                    files = Digest.from_json(state["files"])
            rank, world, seed, epoch, position, skipped = (
                saved_count(state[name]) for name in ("rank", "world", "seed", "epoch", "position", "skipped")
            )
            identity = Identity(
                str(state["pipeline"]), str(state["lengths"]), rank, world, files, state["format"], step
            )
            bookmark = state["bookmark"] and Bookmark.from_json(state["bookmark"])
            rest = state["rest"] and Remainder.from_json(state["rest"])
            expect_unchanged(state, [state.get(name) for name in _COVERED])
            return cls(identity, order, seed, epoch, position, skipped, bookmark, depth, rest)
        except (KeyError, TypeError, ValueError) as error:
            raise damaged(error) from None

    def fitted_to(self, pipeline: Pipeline, plan: Plan) -> "Checkpoint":
        """The same point of the job, for this rank and its steps."""
        saved, identity = self.identity, Identity.of(pipeline, plan)
        saved.expect(identity if saved.format == FORMAT else Identity.of(pipeline, plan, saved.format))
        fitted = replace(self, identity=identity)
        if not (self.position or self.rest):
            return replace(fitted, order=plan.order, bookmark=None)
        is_resized = saved.format > 1 and saved.step != identity.step
        if is_resized and self.order.version == 1:
            raise CheckpointError("feedline 0.3 began this epoch, so its batch size can change only once it has ended")
        # Another rank's short cuts serve only where all ranks go through the same elements.
        is_own_or_alike = saved.rank == identity.rank or pipeline._traits.alike
        if saved.world == identity.world and not is_resized:
            rest = self.rest and (
                self.rest if is_own_or_alike or not self.rest.own else self.rest._replace(origin=None)
            )
            return replace(fitted, bookmark=self.bookmark if is_own_or_alike else None, rest=rest)
        done = self.position * (saved.step if is_resized else step_size(pipeline, self.order))
        rest = self.rest or Remainder(saved.world, 0)
        if not rest.own and (self.rest or can_deal_anew(pipeline, plan, self.order, saved.world)):
            rest = rest.after(done, saved.world, identity.world)._replace(origin=self._origin(plan))
        elif saved.world == identity.world:
            origin = self._origin(plan) if is_own_or_alike else None
            rest = Remainder(saved.world, rest.done + done, own=True, origin=origin)
        elif ends_in_shard(pipeline, self.order):
            rest = Remainder(saved.world, 0).after(rest.done + done, saved.world, identity.world)
        else:
            raise CheckpointError(
                f"the state is from the middle of an epoch of {saved.world} ranks, and this job has {identity.world}. "
                "The rest can be dealt anew only if the pipeline can seek (no stream, filter, window, bucket or pack), "
                "or if .shard comes after all of those: "
                f"resume with {saved.world} ranks, or from the end of an epoch."
            )
        return replace(fitted, position=0, bookmark=None, rest=rest)

    def _origin(self, plan: Plan) -> Bookmark | None:
        """The latest bookmark that there is of the samples, before any shard."""
        if plan.seekable:
            return None
        if self.bookmark is None or not self.position:
            return self.rest and self.rest.origin
        bookmark = self.bookmark
        for _ in range(self.depth):
            bookmark = bookmark.child()
        return bookmark

    def rest_of(self, pipeline: Pipeline, plan: Plan) -> Pipeline:
        """The pipeline that `position` counts the steps of."""
        return pipeline if self.rest is None else remainder_of(pipeline, self.rest, plan.shard_spec, self.order)

    def warn_of_replay(self, plan: Plan) -> None:
        has_short_cut = self.bookmark if self.position else self.rest and self.rest.origin
        if not (plan.seekable or plan.caches or has_short_cut):
            logger.warning(
                "resuming: this rank must make all of its pass again up to the saved place, as the state has no short "
                "cut for it. Where ranks read different data, give each the state that it saved itself."
            )

    def start_in(self, plan: Plan, seed: int) -> Bookmark:
        if self.bookmark is not None and self.bookmark.start + self.bookmark.skip == self.position:
            return self.bookmark
        return plan.root.bookmark(ResumeLog(), seed, self.position)


def _order_from(value: Mapping[str, Any]) -> Order:
    version, window_bytes = saved_count(value["version"]), value["window_bytes"]
    if not 1 <= version <= NEWEST.version:
        raise CheckpointError(f"this state has version {version} of the order, which is too new: upgrade feedline")
    return Order(version, window_bytes and saved_count(window_bytes), tuple(map(saved_count, value["dear"])))


class Underway:
    """A pass that has begun. It holds no batch, and doesn't keep the pass alive."""

    def __init__(
        self, begun: Checkpoint, root: SequentialNode, seed: int, resume_log: ResumeLog, received: Position
    ) -> None:
        self._begun, self._root, self._seed, self._resume_log, self._received = (
            begun,
            root,
            seed,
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
        bookmark = self._root.bookmark(self._resume_log, self._seed, position)
        depth = len(under_steps(self._root)) - 1
        return replace(self._begun, position=position, skipped=self._received.skipped, bookmark=bookmark, depth=depth)
