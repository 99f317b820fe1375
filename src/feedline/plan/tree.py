"""Walks pipelines and builds altered copies of them, for adapters and commands. It is not public.

To ask what a pipeline does, test its operator's class and read the fields, as in `isinstance(operator_of(p), Batch)`.
A label is only for people.
"""

from collections.abc import Iterator, Sequence

from feedline.ops.base import Operator
from feedline.plan.pipeline import Pipeline, Traits


def operator_of(pipeline: Pipeline) -> Operator:
    """The last operator, whose elements are the pipeline's."""
    return pipeline._operator


def inputs_of(pipeline: Pipeline) -> tuple[Pipeline, ...]:
    """The pipelines that the last operator reads. A source has none."""
    return pipeline._inputs


def traits_of(pipeline: Pipeline) -> Traits:
    """What is known of the pipeline's elements before any is made."""
    return pipeline._traits


def operators_in(pipeline: Pipeline) -> Iterator[Operator]:
    """All of the pipeline's operators, each after its inputs."""
    for each in pipeline._inputs:
        yield from operators_in(each)
    yield pipeline._operator


def followed_by(pipeline: Pipeline, operator: Operator) -> Pipeline:
    """A pipeline with one more operator.

    Args:
        pipeline: The operator's input.
        operator: It must leave the traits as they are.
    """
    return pipeline._then(operator)


def rebuilt(
    pipeline: Pipeline, operator: Operator | None = None, inputs: Sequence[Pipeline] | None = None, **traits: bool
) -> Pipeline:
    """A copy with another last operator, other inputs or other traits. What isn't given stays.

    Args:
        pipeline: The original.
        operator: In the place of its last one.
        inputs: In the place of those that its last operator reads.
        **traits: The fields of `Traits` to change.
    """
    inputs = pipeline._inputs if inputs is None else inputs
    return Pipeline(operator or pipeline._operator, tuple(inputs), pipeline._traits.changed(**traits))
