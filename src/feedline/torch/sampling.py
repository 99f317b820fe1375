"""Draws from the sampler when torch would, so that it meets the random generators in the same state.

A sampler may share a generator with the training step. Its keys then depend on when they are drawn, so `KeyQueue`
keeps exactly torch's lead. Only torch's own samplers, which have done all their drawing by the first key, are read
further ahead.
"""

import json
from collections import deque
from collections.abc import Callable, Iterator, MutableSequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils import data

from feedline.data.copying import copy_value
from feedline.torch import advice, stored

READ_AHEAD = 32  # batches that a prefetcher may hold, whose keys a state still has

# After their first key, these touch nothing outside themselves until they are exhausted.
_SETTLED = (
    range,
    data.SequentialSampler,
    data.DistributedSampler,
    data.WeightedRandomSampler,
    data.SubsetRandomSampler,
)


def _is_settled(sampler: Any) -> bool:
    if type(sampler) is data.BatchSampler:
        return _is_settled(sampler.sampler)
    if type(sampler) is data.RandomSampler:
        one_permutation = not sampler.replacement and sampler.num_samples <= len(sampler.data_source)
        return sampler.generator is None or one_permutation
    return type(sampler) in _SETTLED


@dataclass
class KeyLog:
    """How far a sampler has been drawn."""

    drawn: int = 0
    ended: bool = False
    first: str | None = None  # a digest of the first batch's keys
    latest: MutableSequence[Any] = field(default_factory=list)  # if they may have come from a shared generator

    def ahead_of(self, position: int) -> list[Any]:
        """The keys that were drawn for later batches, if JSON can hold them as they are."""
        ahead = list(self.latest)[max(0, len(self.latest) - (self.drawn - position)) :]
        try:
            return ahead if json.loads(json.dumps(ahead)) == ahead else []
        except (TypeError, ValueError):
            return []


class KeyQueue:
    """`lead` is how many batches torch would have drawn beyond those that the consumer has asked for."""

    def __init__(self, sampler: Any, keys: Iterator[Any], lead: int, before_first: Callable[[], None]) -> None:
        self.drawn: deque[Any] = deque()  # for whoever makes the batches to take
        self.passed: dict[int, Any] = {}  # after a resume: those of earlier batches that are to be made again
        self.key_log = KeyLog(latest=deque(maxlen=lead + READ_AHEAD))
        self._keys, self._lead, self._before_first = keys, lead, before_first
        self._settled = _is_settled(sampler)
        self._free = len(sampler) - 1 if lead and self._settled else 0  # this many may be drawn at any time
        self._has_ended = False
        self._error: Exception | None = None

    def reach(self, asked: int) -> None:
        """The consumer has asked for this many batches."""
        self._draw(asked + self._lead)

    def draw_ahead(self, wanted: int) -> None:
        """Draw up to this many batches, as far as nobody can tell that it is early."""
        self._draw(min(wanted, self._free))

    def draw_again(self, old: KeyLog, position: int, first_to_redo: int) -> None:
        """Draw as far as an earlier run had, and set aside the keys of the batches that it had handed out."""
        key_log = self.key_log
        while key_log.drawn < position and not self._has_ended:
            self._draw(key_log.drawn + 1)
            if self.drawn and key_log.drawn > first_to_redo:
                self.passed[key_log.drawn - 1] = self.drawn[0]
            self.drawn.clear()
        if key_log.drawn < position and self._error is None:
            raise advice.ends_too_soon("the sampler", position, f"after {key_log.drawn}")
        self._draw(old.drawn + old.ended)
        if key_log.drawn == old.drawn:  # the training's own draws lay between these, so they can't be drawn again
            for back, keys in enumerate(reversed(old.latest), 1):
                self.drawn[-back] = keys
                if back <= len(key_log.latest):
                    key_log.latest[-back] = keys

    def raise_error(self) -> None:
        """The sampler's, if it has raised one. That comes at its place, after the batches before it."""
        error, self._error = self._error, None
        try:
            if error is not None:
                raise error
        finally:
            del error  # or it would hold itself, and the workers, through this frame

    def _draw(self, wanted: int) -> None:
        key_log = self.key_log
        try:
            while key_log.drawn < wanted and not self._has_ended:
                self.drawn.append(self._next())
                key_log.drawn += 1
        except StopIteration:
            self._has_ended = key_log.ended = True
        except Exception as error:
            self._error, self._has_ended = error, True
        except BaseException:  # an interrupted generator is dead, and must not look exhausted
            self._error = advice.broken_off("the sampler")
            self._has_ended = True
            raise

    def _next(self) -> Any:
        key_log = self.key_log
        if not key_log.drawn:
            self._before_first()
        keys = next(self._keys)
        if not key_log.drawn:
            key_log.first = stored.digest(keys)
        if not self._settled:
            keys = copy_value(keys)  # a sampler may fill one list again and again
            key_log.latest.append(keys)
        return keys
