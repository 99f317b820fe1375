"""The worker's side of an observed pass, which is how `feedline check` sees every sample.

An `Observer` travels to the workers with the program. It is shown each sample as that enters its first batch, and each
element that the consumer would get. What it returns is its *note* on that value.

Notes reach the consumer in order, and without any help from the operators on the way, because an `Observation` rides
among the failures of its element: every operator hands those on. The consumer of an observed pass then gets an
`Observed` in the place of each element, and no sample's error is raised. `plan/observing.py` has the rules of lowering.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar, cast

from feedline.data.copying import copy_value
from feedline.data.failures import NOTHING, Failed, Failure

Note = TypeVar("Note")
Note_co = TypeVar("Note_co", covariant=True)

Join = Callable[[list[Any], list[Any]], Any]  # makes a batch of some values, whose names it is told too

OUTPUT = -1  # the place at which finished elements are observed


class Observer(Protocol[Note_co]):
    """Looks at values in the worker that made them. It must neither change nor keep them."""

    def sample(self, name: Any, value: Any, is_stacked: bool, pad: Any) -> Note_co:
        """A sample that is about to be batched: stacked, perhaps with `pad`, or else given to the user's function."""

    def output(self, name: Any, value: Any, is_joined: bool) -> Note_co:
        """A finished element. If it `is_joined`, its samples have been shown already, and `name` lists them."""


@dataclass(slots=True)
class Observation(Generic[Note]):
    """The notes on the samples of one batch, or on one finished element."""

    place: int  # tells the pipeline's batching operators from each other, and from OUTPUT
    stage: str
    notes: list[Note]
    of_samples: bool = True  # and not of a batch whose samples have been shown
    pad: Any = None  # what their batch is filled up with

    def riding(self) -> Failed:
        """As the only failure of an element that has no value yet."""
        return Failed(NOTHING, [cast(Failure, self)])


class BrokenShard(Failure):
    """A stream's generator raised, so the rest of its shard can't be read."""


class Observed(NamedTuple, Generic[Note]):
    """What an observed pass gives in the place of one element."""

    observations: list[Observation[Note]]
    failures: list[Failure]

    @classmethod
    def of(cls, element: Failed) -> Self:
        riders: Sequence[object] = element.failures
        return cls(
            [each for each in riders if isinstance(each, Observation)],
            [each for each in riders if isinstance(each, Failure)],
        )


@dataclass(frozen=True)
class Tap:
    """Shows an observer the samples of one batching operator.

    Args:
        observer: What looks at them.
        place: As in `Observation`.
        whole_sizes: With `drop_last`, the sizes of the batches that go on. A shorter one is observed, and then dropped.
    """

    observer: Observer[Any]
    place: int
    whole_sizes: Sequence[int] = ()

    def batch(
        self, stage: str, samples: Sequence[Any], elements: Iterable[Any], is_stacked: bool, pad: Any, join: Join
    ) -> Failed:
        """What `join` makes of the elements, with the observation. `samples` are their names.

        All of them are made before any is joined, or those after one that doesn't fit would never be seen.
        """
        notes, failures, values, names = [], [], [], []
        for name, element in zip(samples, elements):
            if type(element) is Failed:
                failures += element.failures
                element = element.value
            if element is NOTHING:
                continue
            try:
                notes.append(self.observer.sample(name, element, is_stacked, pad))
                values.append(copy_value(element))  # the user's code may fill the same array again for the next
                names.append(name)
            except Exception as error:
                failures.append(Failure.of(error, stage, name))
        batch = Failed(NOTHING, failures).holding(Observation(self.place, stage, notes, pad=pad).riding())
        if not values or (self.whole_sizes and len(values) not in self.whole_sizes):
            return batch
        return batch.holding(join(values, names))


def observe_output(observer: Observer[Any], name: Any, value: Any, is_joined: bool) -> Failed:
    """The observation of a finished element, which takes its place."""
    return Observation(OUTPUT, "the output", [observer.output(name, value, is_joined)], not is_joined).riding()
