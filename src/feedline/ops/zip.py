"""`zip(a, b)`: the elements at one position of several inputs, as a tuple or a dict.

If every input is indexed, one task fetches the same positions from each. Otherwise a sequential node reads them in
step. No input is ever cut short, unless it is endless: lengths are compared at the start of a pass where they are
known, and otherwise when the first input ends.
"""

import contextlib
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from feedline.data.copying import copy_value
from feedline.data.failures import NOTHING, Failed, Failure
from feedline.errors import DataError
from feedline.ops.base import Context, Node, Operator, seekable_nodes
from feedline.order.permutation import Positions
from feedline.tasks.bookmarks import Bookmark, ResumeLog
from feedline.tasks.context import Item, TaskContext
from feedline.tasks.indexed import ENDLESS, Combined, Fetched, IndexedNode, Length
from feedline.tasks.observing import Observation
from feedline.tasks.sequential import Chunks, Runner, SequentialNode

_REMEDY = "Cut the longer with .take(n), or let the shorter go round with .repeat()."
_UNSKIPPABLE = (
    "feedline: skipping this failure would shift one part of a zip against the others. "
    "Zip first and then filter or batch, or catch the error in your function."
)


class ZipPart(NamedTuple):
    """What a zip knows of one of its inputs."""

    name: str | int  # its key in a dict, or its place in a tuple
    endless: bool
    recounted: bool  # the number of its elements depends on the data


@dataclass(frozen=True, eq=False)
class Zip(Operator):
    """It has one of `parts` for each input."""

    parts: tuple[ZipPart, ...]
    gives_dicts: bool
    stretches: bool = False  # only for an observer: an input that has ended gives its last element again

    only_moves = True

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        if self.stretches:
            return SequentialZip(context.all_sequential(inputs), self, None)
        lengths = {part.name: node.length for part, node in zip(self.parts, inputs) if not part.endless}
        known = {name: length for name, length in lengths.items() if length is not None}
        if len(set(known.values())) > 1 and not context.guessed:
            raise DataError(f"the parts of a zip must be equally long, but their lengths are {known}. {_REMEDY}")
        length = min(known.values(), default=None) if lengths else ENDLESS
        if nodes := seekable_nodes(inputs):
            return IndexedZip(nodes, self, length)
        return SequentialZip(context.all_sequential(inputs), self, length)

    def cuts(self) -> bool:
        return any(part.endless for part in self.parts)

    def key_values(self) -> list[object]:
        return []  # its identity has the keys of its dicts

    def join(self, values: Sequence[Any]) -> Any:
        """One element, from one of each input. If any of those has failed, so has this."""
        if Failed in map(type, values):
            return self._join_failed(values)
        if self.gives_dicts:
            return {part.name: value for part, value in zip(self.parts, values)}
        return tuple(values)

    def _join_failed(self, values: Sequence[Any]) -> Failed:
        # One finite input beside endless ones has no partners that it could lose.
        must_line_up = sum(not part.endless for part in self.parts) != 1
        failures: list[Failure] = []
        rest = list(values)
        for number, (part, value) in enumerate(zip(self.parts, values)):
            if type(value) is not Failed:
                continue
            rest[number] = value.value
            # A filter might have dropped the sample that failed, and a batch that lost one has a row too few.
            if must_line_up and (part.recounted or value.value is not NOTHING):
                failures += map(_unskippable, value.failures)
            else:
                failures += value.failures
        is_lost = any(value is NOTHING for value in rest)
        return Failed(NOTHING if is_lost else self.join(rest), failures)


def _unskippable(failure: Failure) -> Failure:
    if isinstance(failure, Observation):
        return failure
    return replace(failure, skippable=False, traceback=f"{failure.traceback}\n{_UNSKIPPABLE}")


class IndexedZip(Combined):
    """Errors name its samples as its first child does."""

    def __init__(self, children: Sequence[IndexedNode], operator: Zip, length: Length) -> None:
        super().__init__(children, length)
        self.operator = operator
        self.stable = children[-1].stable  # `fetch` copies the others' elements
        # A shuffle keeps to a few blocks of the first child that has any, and so to a few of each of the others.
        if stored := [child.blocks for child in children if child.blocks and child.length == length]:
            self.blocks = replace(
                stored[0],
                largest_bytes=sum(blocks.largest_bytes for blocks in stored),
                total_bytes=sum(blocks.total_bytes for blocks in stored),
                dear=any(blocks.dear for blocks in stored),
            )

    def fetch(self, positions: Positions, seed: int, context: TaskContext) -> Fetched:
        fetched = [child.fetch(positions, seed, context) for child in self.children]
        columns: list[Iterable[Any]] = [each.elements for each in fetched]
        for number, child in enumerate(self.children[:-1]):
            if not child.stable:  # a later child may run the same code, which may fill the same object again
                columns[number] = map(copy_value, columns[number])
        return Fetched(map(self.operator.join, zip(*columns)), fetched[0].samples)


class SequentialZip(SequentialNode):
    """Reads its children in step. Its position is that of each child, so it records no resume points."""

    def __init__(self, children: Sequence[SequentialNode], operator: Zip, length: Length) -> None:
        self.inputs, self.operator, self.length = children, operator, length
        self.finite = any(child.finite for child in children)

    def bookmark(self, log: ResumeLog, seed: int, count: int) -> Bookmark:
        return Bookmark(count, inner=[child.bookmark(log, seed, count) for child in self.inputs])

    def chunks(self, runner: Runner, seed: int, at: Bookmark) -> Chunks:
        parts, made = self.operator.parts, at.start
        latest: Sequence[Item] = ()
        held = [deque[Item]() for _ in self.inputs]
        ended: set[int] = set()
        with contextlib.ExitStack() as stack:
            sources = [
                stack.enter_context(contextlib.closing(child.resume(runner, seed, at.child(number))))
                for number, child in enumerate(self.inputs)
            ]
            while any(number not in ended for number, part in enumerate(parts) if not part.endless) or not ended:
                for number, source in enumerate(sources):
                    if held[number]:
                        continue
                    if (chunk := next(source, None)) is None:
                        ended.add(number)
                    else:
                        held[number] += chunk
                longer = [part.name for part, items in zip(parts, held) if items and not part.endless]
                if ended and longer and self.operator.stretches and latest:
                    for number in ended:
                        name, value = latest[number]
                        held[number] = deque([(name, copy_value(value))])
                elif ended and longer:
                    raise DataError(
                        f"the parts of a zip must be equally long, but part {parts[min(ended)].name!r} ended after "
                        f"{made:,} elements and part {longer[0]!r} has more. {_REMEDY}"
                    )
                rows = [[items.popleft() for items in held] for _ in range(min(map(len, held)))]
                if rows and self.operator.stretches:
                    latest = [(name, copy_value(value)) for name, value in rows[-1]]
                made += len(rows)
                yield list(map(self._joined, rows))

    def _joined(self, row: Sequence[Item]) -> Item:
        names, values = zip(*row)
        return names[0], self.operator.join(values)
