"""Draws from the sampler when torch would, so that it meets the random generators in the same state."""

import json
from collections import deque
from collections.abc import Callable, Iterator, MutableSequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils import data

from feedline.errors import UsageError
from feedline.pipeline.flows import Feed
from feedline.pipeline.structure import own
from feedline.torch import randomness

_DEEP = 128  # batches to draw ahead where nobody can tell
_READ_AHEAD = 32  # batches that a prefetcher may hold, whose keys a state still has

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
class Tally:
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


class Keys:
    """`lead` is how many batches torch would have drawn beyond those that the consumer has asked for."""

    def __init__(self, sampler: Any, keys: Iterator[Any], lead: int, before_first: Callable[[], None]) -> None:
        self._keys, self._lead, self._before_first = keys, lead, before_first
        self._settled = _is_settled(sampler)
        self._free = len(sampler) - 1 if lead and self._settled else 0  # this many may be drawn at any time
        self._asked = 0
        self._feed = Feed()
        self._nudge: Callable[[], None] = lambda: None
        self.tally = Tally(latest=deque(maxlen=lead + _READ_AHEAD))

    def draw_lead(self) -> None:
        self._draw(self._asked + self._lead)

    def draw_again(self, old: Tally, position: int) -> None:
        """Draw as far as an earlier run had, and drop the keys of the batches that it had handed out."""
        elements, tally = self._feed.elements, self.tally
        while tally.drawn < position and not self._feed.ended:
            self._draw(min(position, tally.drawn + _DEEP))
            elements.clear()
        self._draw(old.drawn + old.ended)
        self._asked = position
        if tally.drawn == old.drawn:  # the training's own draws lay between these, so they can't be drawn again
            for back, keys in enumerate(reversed(old.latest), 1):
                elements[-back] = keys
                if back <= len(tally.latest):
                    tally.latest[-back] = keys

    def attach(self, feed: Feed, nudge: Callable[[], None]) -> None:
        """Hand what has been drawn to a pass. From now on the keys go straight there, and `nudge` tells it so."""
        early, self._feed, self._nudge = self._feed, feed, nudge
        feed.elements += early.elements
        feed.error, feed.ended = early.error, early.ended
        nudge()

    def advance(self) -> None:
        """The consumer asks for another batch."""
        self._asked += 1
        wanted = self._asked + self._lead
        if self._free and self.tally.drawn < self._asked + max(self._lead, _DEEP // 2):
            wanted = max(wanted, min(wanted + _DEEP, self._free))  # in groups, because waking the driver costs
        if self.tally.drawn < wanted and not self._feed.ended:
            self._draw(wanted)
            self._nudge()

    def _draw(self, wanted: int) -> None:
        feed, tally = self._feed, self.tally
        try:
            while tally.drawn < wanted and not feed.ended:
                feed.elements.append(self._next())
                tally.drawn += 1
        except StopIteration:
            feed.ended = tally.ended = True
        except Exception as error:
            feed.error, feed.ended = error, True
        except BaseException:  # an interrupted generator is dead, and must not look exhausted
            feed.error, feed.ended = UsageError("Ctrl-C broke off the sampler. Iterate again for the next pass."), True
            raise

    def _next(self) -> Any:
        tally = self.tally
        if not tally.drawn:
            self._before_first()
        keys = next(self._keys)
        if not tally.drawn:
            tally.first = randomness.digest(keys)
        if not self._settled:
            keys = own(keys)  # a sampler may fill one list again and again
            tally.latest.append(keys)
        return keys
