"""The key of a cache: a digest of all that comes before it.

Each operator gives one *part*, from its stable name and the user's arguments. The parts are stored beside the digest,
so that a message can say why a cache is filled anew. Stored caches are found by this key, so it must stay the same
from release to release; tests/engine/test_pinned_order.py pins it.
"""

import functools
from typing import Any, NamedTuple

import xxhash

from feedline.caching.fingerprint import Fingerprinter
from feedline.caching.named_files import NamedFiles
from feedline.caching.reach import as_called, is_own_function, reached_by
from feedline.ops.cache import Cache
from feedline.plan.compiler import Plan
from feedline.tasks.provenance import OperatorRecord

Parts = dict[str, str]  # a digest for each thing that went into a key, by words for it

_MOST_PARTS = 500


class Key(NamedTuple):
    """The digest by which a table is found, and what was learnt in making it."""

    digest: str
    parts: Parts  # only for saying why two keys differ
    files: NamedFiles  # their versions are no part of the digest, as only filling shows which of them are inputs
    opaque: list[type]  # of the objects whose state is no part of it either


def key_of(cache: Cache, upstream: Plan, setup: object) -> Key:
    """The key as it is now.

    Args:
        cache: The operator.
        upstream: The plan before it.
        setup: The loader's `setup`, which may change what the code does.
    """
    files = NamedFiles()
    for listing in upstream.files.listings:
        files.note([listing[row][0] for row in range(len(listing))], are_few=False)
    plain = Fingerprinter(files, keeps_random_state=False)
    of_streams = Fingerprinter(files, keeps_random_state=True)
    parts = {
        "the version": plain.digest(cache.version),
        "the rank": plain.digest([upstream.shard_spec.rank, upstream.shard_spec.world]),
        "the length of a source": plain.digest(list(upstream.lengths)),
        "setup": plain.digest(setup),
    }
    details = {}
    for number, operator in enumerate(upstream.operators, 1):
        fingerprinter = of_streams if operator.is_stream else plain
        name = f"{operator.name[:200]} (step {number})"
        methods = ["__call__"] if operator.input_count else ["__len__", "__getitem__", "__getitems__"]
        values = [as_called(value, methods) for value in operator.values]
        parts[name] = fingerprinter.digest([operator.input_count, values])
        for variable, value in _variables(operator).items():
            details[f"`{variable}` in {name}"] = fingerprinter.digest(value)
    for file in [*upstream.files.indexed, *upstream.files.streamed][:_MOST_PARTS]:
        details[file.name] = plain.digest([file.size, file.version])
    digest = xxhash.xxh3_128_hexdigest(ascii(parts).encode())[:24]
    return Key(digest, {**details, **parts}, files, plain.opaque + of_streams.opaque)


def _variables(operator: OperatorRecord) -> dict[str, Any]:
    """What the operator's functions reach, by name, so that a message can say which value has changed."""
    variables: dict[str, Any] = {}
    for value in operator.values:
        function, bound, keywords = value, (), None
        if type(value) is functools.partial:
            function, bound, keywords = value.func, value.args, value.keywords
        if is_own_function(function):
            variables.update(reached_by(function, *bound, keywords=keywords))
    return variables


def differences(old: Parts, new: Parts) -> list[str]:
    """The most telling first: what both have, but unlike."""
    changed = [name for name in new if name in old and old[name] != new[name]]
    changed = [name for name in changed if not any(other.endswith(f"` in {name}") for other in changed)]
    return changed + [name for name in new if name not in old] + [name for name in old if name not in new]
