"""`concat`, `mix` and `zip`: the functions that make one pipeline of several.

As the methods of `Pipeline` do, each checks its arguments, makes an operator from `ops/`, and works out the traits.
"""

import builtins
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from feedline.ops.concat import Concat
from feedline.ops.mix import Mix, normalised
from feedline.ops.zip import Zip, ZipPart
from feedline.plan.pipeline import Pipeline, Traits


def concat(pipelines: Iterable[Pipeline]) -> Pipeline:
    """The elements of each pipeline, one pipeline after another.

    Args:
        pipelines: One or more. Only the last may be endless.
    """
    parts = _pipeline_list("concat", pipelines)
    traits = [part._traits for part in parts]
    if any(trait.endless for trait in traits[:-1]):
        raise ValueError("only the last pipeline of a concat may be endless. Use .take(n), or .repeat() after concat.")
    return Pipeline(Concat("concat"), parts, _joint_traits(parts, endless=traits[-1].endless))


def mix(pipelines: Iterable[Pipeline], weights: Iterable[float], until: Literal["first", "all"] = "first") -> Pipeline:
    """A seeded blend of the elements of several pipelines, which keeps to the weights over any stretch.

    No element is repeated. To oversample a pipeline, give it a `.repeat()`.

    Args:
        pipelines: One or more. Each keeps its own order.
        weights: Each pipeline's share of the blend. They need not add up to 1.
        until: It ends when the "first" pipeline runs out, or when "all" have.
    """
    if until not in ("first", "all"):
        raise ValueError(f'until must be "first" or "all", not {until!r}')
    given = _pipeline_list("mix", pipelines)
    weighted = builtins.zip(given, normalised(list(weights), len(given)))
    parts, shares = builtins.zip(*(pair for pair in weighted if pair[1]))
    endless = (all if until == "first" else any)(part._traits.endless for part in parts)
    # Shuffled, for the sake of skip and split: what comes first differs from epoch to epoch.
    traits = replace(_joint_traits(parts, endless), random=True, shuffled=True)
    identity = f"mix({[round(share, 9) for share in shares]}, until={until!r})"
    return Pipeline(Mix("mix", shares, until_first=until == "first", identity=identity), parts, traits)


def zip(*pipelines: Pipeline | Sequence[Pipeline] | Mapping[str, Pipeline]) -> Pipeline:
    """The elements at each position of several pipelines: `zip(a, b)` gives tuples, and `zip({"x": a, "y": b})` dicts.

    The parts must be equally long, or the pass raises a `DataError`. An endless part is read as far as the others go.
    The result has an index if all its parts have. A sample that `max_errors` skips takes its partners with it, and
    can't be skipped if its part is filtered or batched before the zip.

    Args:
        pipelines: One or more, or a list or a dict of them.
    """
    given: Any = pipelines
    if len(pipelines) == 1 and not isinstance(pipelines[0], Pipeline):
        given = pipelines[0]
    gives_dicts = isinstance(given, Mapping)
    parts = _pipeline_list("zip", given.values() if gives_dicts else given)
    names = list(given if gives_dicts else range(len(parts)))
    _expect_to_line_up(parts)
    traits = [part._traits for part in parts]
    described = tuple(ZipPart(name, trait.endless, trait.recounted) for name, trait in builtins.zip(names, traits))
    operator = Zip("zip", described, gives_dicts, identity=f"zip({names})" if gives_dicts else None)
    return Pipeline(operator, parts, _joint_traits(parts, endless=all(trait.endless for trait in traits)))


def _expect_to_line_up(parts: Sequence[Pipeline]) -> None:
    """Refuses parts of a zip that look as if they would stay in step, and would not."""
    if any(part._traits.sharded for part in parts):
        raise ValueError("the parts of a zip might be dealt to the ranks in different ways. Zip first, then shard.")
    earlier: set[Pipeline] = set()
    for part in parts:
        random = list(_random_pipelines_in(part))
        if shared := next((each for each in random if each in earlier), None):
            raise ValueError(
                f"two parts of this zip read {shared!r}, which would shuffle or draw differently for each, so their "
                "elements would not belong together. Zip first, then shuffle or draw. For parts that are meant to "
                "differ, write the random operator out for each."
            )
        earlier.update(random)


def _random_pipelines_in(pipeline: Pipeline) -> Iterator[Pipeline]:
    if pipeline._traits.random:
        yield pipeline
        for each in pipeline._inputs:
            yield from _random_pipelines_in(each)


def _pipeline_list(name: str, pipelines: Iterable[Pipeline]) -> tuple[Pipeline, ...]:
    parts = tuple(pipelines) if isinstance(pipelines, Iterable) and not isinstance(pipelines, Pipeline) else ()
    if not parts or not all(isinstance(part, Pipeline) for part in parts):
        raise TypeError(f"{name} takes a list of one or more pipelines, as in {name}([fl.source(a), fl.source(b)])")
    return parts


def _joint_traits(parts: Sequence[Pipeline], endless: bool) -> Traits:
    traits = [part._traits for part in parts]
    if len({trait.sharded for trait in traits}) > 1:
        raise ValueError(
            "only some of these pipelines are sharded, so every rank would get all of the others. Shard each of them, "
            "or only the whole."
        )
    even = any(trait.even for trait in traits)
    causes = [
        trait.uneven or ('tail="keep"' if trait.sharded and not (trait.even or trait.endless) else "")
        for trait in traits
    ]
    return Traits(
        recounted=any(trait.recounted for trait in traits),
        alike=all(trait.alike for trait in traits),
        sharded=any(trait.sharded for trait in traits),
        even=even,
        uneven=max(causes) if even and not endless else "",
        indexed=all(trait.indexed for trait in traits),
        endless=endless,
        shuffled=any(trait.shuffled for trait in traits),
        repeated=any(trait.repeated for trait in traits),
        random=any(trait.random for trait in traits),
    )
