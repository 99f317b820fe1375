"""Draws from the sampler when torch would, so that it meets the random generators in the same state."""

from collections.abc import Iterator
from typing import Any

from torch.utils import data

from feedline.errors import UsageError
from feedline.pipeline.flows import Feed
from feedline.pipeline.structure import own

_DEEP = 128  # batches to draw ahead where nobody can tell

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


class Keys:
    """`lead` is how many batches torch would have drawn beyond those that the consumer has asked for."""

    def __init__(self, sampler: Any, keys: Iterator[Any], lead: int) -> None:
        self._keys, self._lead = keys, lead
        self._free = len(sampler) - 1 if lead and _is_settled(sampler) else 0  # this many may be drawn at any time
        self._asked = self._drawn = 0
        self._feed = Feed()
        self._draw(lead)

    def attach(self, feed: Feed) -> None:
        """Hand what has been drawn to a pass. From now on the keys go straight there."""
        early, self._feed = self._feed, feed
        feed.elements += early.elements
        feed.error, feed.ended = early.error, early.ended

    def advance(self) -> bool:
        """The consumer asks for another batch. Says whether there is news for the pass."""
        self._asked += 1
        wanted = self._asked + self._lead
        if self._drawn < self._asked + max(self._lead, _DEEP // 2):  # in groups, because waking the driver costs
            wanted = max(wanted, min(wanted + _DEEP, self._free))
        if self._drawn >= wanted or self._feed.ended:
            return False
        self._draw(wanted)
        return True

    def _draw(self, wanted: int) -> None:
        feed = self._feed
        try:
            while self._drawn < wanted:
                keys = next(self._keys)
                feed.elements.append(keys if self._free else own(keys))  # a sampler may fill one list again and again
                self._drawn += 1
        except StopIteration:
            feed.ended = True
        except Exception as error:
            feed.error, feed.ended = error, True
        except BaseException:  # an interrupted generator is dead, and must not look exhausted
            feed.error, feed.ended = UsageError("Ctrl-C broke off the sampler. Iterate again for the next pass."), True
            raise
