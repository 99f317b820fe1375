"""Pipelines that are made of several others."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from feedline.ops.concat import Concat
from feedline.ops.mix import Mix, normalised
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
    """A seeded blend of the elements of several pipelines. Nothing repeats.

    Args:
        pipelines: One or more. Each keeps its own order.
        weights: Each pipeline's share of the blend. They need not add up to 1.
        until: It ends when the "first" pipeline runs out, or when "all" have.
    """
    if until not in ("first", "all"):
        raise ValueError(f'until must be "first" or "all", not {until!r}')
    given = _pipeline_list("mix", pipelines)
    parts, shares = zip(*(pair for pair in zip(given, normalised(list(weights), len(given))) if pair[1]))
    endless = (all if until == "first" else any)(part._traits.endless for part in parts)
    # Shuffled, for the sake of skip and split: what comes first differs from epoch to epoch.
    traits = replace(_joint_traits(parts, endless), random=True, shuffled=True)
    identity = f"mix({[round(share, 9) for share in shares]}, until={until!r})"
    return Pipeline(Mix("mix", shares, until_first=until == "first", identity=identity), parts, traits)


def _pipeline_list(name: str, pipelines: Iterable[Pipeline]) -> tuple[Pipeline, ...]:
    parts = () if isinstance(pipelines, Pipeline) else tuple(pipelines)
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
