"""What the fuzzer knows of one parser, and what the checks of all parsers share."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import feedline as fl
from soak.cases import digest
from soak.fuzz.mutations import Mutation


class Sample(NamedTuple):
    """`check` is given `content` once as it is, and must not raise. On damage it may raise a `FeedlineError`."""

    content: bytes
    mutate: Mutation
    check: Callable[[bytes], object]


def read(pipeline: fl.Pipeline) -> list[Any]:
    with fl.Loader(pipeline, workers=0, seed=0) as loader:
        return list(loader)


def expect(found: Any, wanted: Any) -> None:
    assert digest(found) == digest(wanted), f"it gave other data: {_first_difference(found, wanted):.600}"


def _first_difference(found: Any, wanted: Any) -> str:
    if isinstance(found, list) and isinstance(wanted, list):
        for one, other in zip(found, wanted):
            if digest(one) != digest(other):
                return _first_difference(one, other)
        return f"{len(found)} values in place of {len(wanted)}"
    return f"{found!r:.280} in place of {wanted!r}"


def agreed(*ways: Callable[[], Any]) -> Any:
    """What all these ways of reading give. Each must refuse the data if another does."""
    results = []
    for way in ways:
        with contextlib.suppress(fl.DataError):
            if result := way():  # a stream of no records is empty, where a source with a length refuses
                results.append(result)
    if not results:
        return ways[0]()
    assert len(results) == len(ways), "one way of reading it refused it, and another did not"
    for result in results[1:]:
        expect(result, results[0])
    return results[0]
