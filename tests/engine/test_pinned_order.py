"""The order, the draws, the states and the cache keys of pipelines stay as they were when `pinned.json` was written.

Users' saved states and caches depend on all of them, so a failure here is a fault in the code and not in the file.
To pin a new pipeline, add it below and run this file as a script, which adds what is missing and changes nothing else.
"""

import hashlib
import itertools
import json
import operator
import random
import re
import sys
import tempfile
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parent.parent))  # for a run as a script

from generated import build

import feedline as fl
from feedline.caching import code

FILE = Path(__file__).with_name("pinned.json")


def pins():
    """Not a global, which every pass of every later test would look through."""
    return json.loads(FILE.read_text())


def drawn(pipeline):
    """With draws from the element's own generator, and from the global one, whose seed depends on the task."""
    return pipeline.random_map(lambda x, rng: x + 100 * int(rng.integers(99))).map(
        lambda x: x + 10_000 * random.randrange(99)
    )


def numbers(count=60):
    return fl.source(range(count))


def stream():
    return fl.stream(lambda shard: range(shard, 90, 10), shards=10)


def odd(pipeline):
    return pipeline.filter(lambda x: x % 2)


# Each takes the function that shards a pipeline for one rank.
SHARDED = {
    "indexed": lambda part: drawn(part(drawn(numbers().shuffle()))).batch(2),
    "repeated": lambda part: drawn(part(numbers().shuffle()).shuffle().repeat(2)).batch(2),
    "endless input": lambda part: drawn(part(numbers(9).shuffle().repeat().repeat(2).take(50)).repeat(2)),
    "mixed": lambda part: drawn(fl.mix([part(numbers().shuffle()), part(drawn(numbers(40).shuffle()))], [2, 1])),
    "split": lambda part: part(drawn(numbers().split([0.7, 0.3], seed=3)[0])).enumerate().map(sum),
    "cached": lambda part: drawn(part(numbers().map(abs).cache().shuffle()).repeat(2)),
    "cached part": lambda part: drawn(part(numbers()).cache().shuffle()),
    "filtered": lambda part: drawn(part(odd(drawn(numbers())))).batch(2),
    "stream": lambda part: drawn(part(stream()).shuffle(5)).batch(2),
    "order": lambda part: drawn(part(fl.source(range(50), order=lambda epoch, rng: rng.permutation(50)))),
    "concat": lambda part: drawn(
        fl.concat([drawn(part(odd(numbers(20))).take(9)), drawn(part(stream())), drawn(part(numbers(9)))])
    ),
    "split by key": lambda part: drawn(part(stream().split([0.6, 0.4], key=abs)[0])),
}
SEEKABLE = ["indexed", "repeated", "endless input", "mixed", "split", "cached"]

# Of installed functions only, as the user's own count by their bytecode, which differs between Pythons.
CACHED = {
    "maps": lambda: numbers().map(abs).map(operator.neg, concurrency=2).filter(bool).flat_map(range).enumerate(),
    "slices": lambda: fl.concat([numbers().skip(2), numbers().take(5).repeat(2)]).shard(1, 2, tail="keep"),
    "splits": lambda: numbers().split([0.5, 0.5])[1].split([0.5, 0.5], key=abs)[0],
    "batches": lambda: numbers().batch(4, drop_last=True).unbatch().bucket(abs, [9], 3, collate=list),
    "packs": lambda: fl.stream(range, shards=[3, 4]).map(range).map(list).pack(4, split="any"),
    "checked": lambda: numbers().check(None),
    "twice": lambda: numbers().map(abs).cache().map(abs),
}


def plain(value):
    return json.loads(json.dumps(value, default=lambda array: array.tolist()))


def digest(value):
    return hashlib.sha256(json.dumps(plain(value)).encode()).hexdigest()[:16]


def loader_of(pipeline):
    return fl.Loader(pipeline, workers=0, seed=7, max_errors=10**6)


def observed(pipeline):
    """Two epochs with their failures, and the state in the middle of a third, with what comes after it."""
    with loader_of(pipeline) as loader:
        epochs = [(list(loader), [(error.stage, error.sample) for error in loader.errors]) for _ in range(2)]
        elements = iter(loader)
        list(itertools.islice(elements, len(epochs[0][0]) // 2))
        state = loader.state_dict()
        return {"epochs": digest(epochs), "state": plain(state), "rest": digest(list(elements))}


def resumed(pipeline, state):
    with loader_of(pipeline) as loader:
        loader.load_state_dict(state)
        return digest(list(loader))


def generated(recipe):
    source, count, operators = json.loads(recipe)
    return build(source, count, operators)[0].batch(2)


def sharded(name, tail, rank=1, world=3):
    return SHARDED[name](lambda pipeline: pipeline.shard(rank, world, tail=tail))


def cache_file(name, folder):
    with loader_of(CACHED[name]().cache(folder)) as loader:
        list(loader)
    [file] = Path(folder).glob("*.feedline")
    return file.name


def expect(pipeline, pinned):
    found = observed(pipeline)
    assert (found["epochs"], found["rest"]) == (pinned["epochs"], pinned["rest"])
    for field in ("lengths", "position", "bookmark"):
        assert found["state"][field] == pinned["state"][field]
    assert without_sizes(found["state"]["pipeline"]) == without_sizes(pinned["state"]["pipeline"])
    assert resumed(pipeline, pinned["state"]) == resumed(pipeline, found["state"]) == pinned["rest"]
    return found["state"]


def without_sizes(outline):
    """Since format 2, those of the last batches and takes may change."""
    return re.sub(r"(batch|take)\((\d+|n)", r"\1(", outline)


def test_generated_pipelines_give_and_resume_as_they_did():
    assert len(pins()["generated"]) >= 100
    for recipe, pinned in pins()["generated"].items():
        print(recipe)
        expect(generated(recipe), pinned)


@pytest.mark.parametrize("tail", ["drop", "keep"])
@pytest.mark.parametrize("name", SHARDED)
def test_sharded_pipelines_give_and_resume_as_they_did(name, tail):
    pinned = pins()["sharded"][f"{name}, {tail}"]
    newest = expect(sharded(name, tail), pinned)
    for state in (pinned["state"], newest) if name in SEEKABLE else ():
        assert resumed(sharded(name, tail, 0, 2), state) == pinned["rest of two ranks"]


@pytest.mark.parametrize("name", CACHED)
def test_caches_keep_their_keys(name, tmp_path):
    assert cache_file(name, tmp_path) == pins()["caches"][name]


@pytest.mark.parametrize("name", CACHED)
def test_no_name_from_inside_feedline_is_in_a_key(name, tmp_path, monkeypatch):
    named, installed = [], code._installed
    monkeypatch.setattr(code, "_installed", lambda *names: named.append(".".join(names)) or installed(*names))
    cache_file(name, tmp_path)
    assert named
    assert [each for each in named if each.startswith("feedline")] == []


def pin_what_is_missing():
    everything = pins()
    for recipe, pinned in everything["generated"].items():
        everything["generated"][recipe] = pinned or observed(generated(recipe))
    for name, tail in itertools.product(SHARDED, ["drop", "keep"]):
        found = observed(sharded(name, tail))
        if name in SEEKABLE:
            found["rest of two ranks"] = resumed(sharded(name, tail, 0, 2), found["state"])
        everything["sharded"].setdefault(f"{name}, {tail}", found)
    for name in CACHED:
        with tempfile.TemporaryDirectory() as folder:
            everything["caches"].setdefault(name, cache_file(name, folder))
    sections = []
    for section, entries in everything.items():
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
        sections.append(f'"{section}": {{\n{lines}\n}}')
    FILE.write_text("{" + ",\n".join(sections) + "}\n")


if __name__ == "__main__":
    pin_what_is_missing()
