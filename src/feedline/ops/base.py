"""What an operator is, and what it is told when it is lowered.

An operator is data: a frozen dataclass that holds the arguments of one call such as `.take(10)`. It doesn't know its
inputs; a `Pipeline` joins operators into a tree. At the start of every pass the compiler *lowers* that tree, inputs
first, into *nodes*, which are of two kinds:

- An `IndexedNode` computes elements from their positions, inside a worker's task. One over another fuses with it.
- A `SequentialNode` handles elements in order, beside the consumer. It never runs the user's code.

`as_indexed` turns a sequential node into an indexed one, and `Context.sequential` does the reverse. The latter ends a
*fragment*: a tree of fused nodes that the workers run as tasks.

Lowering is a pure function of the operator, its lowered inputs and a `Context`. It builds new nodes, and changes none.

To add an operator (`sample.py` is a short one with one input, and `zip.py` has several and both kinds of node):

1. Write its file here. Its indexed node subclasses `Moved` if it only picks positions, `MapNode` if it calls a
   function on each element, or `Combined` if it has several inputs. Its sequential node subclasses `UnarySequential` or
   `SequentialNode`, and says in `bookmark` how it resumes.
2. Go through the members of `Operator`. A random one needs `series`, and one that drops elements needs `cuts`.
3. Add a method to `Pipeline`, which checks the arguments and gives `_then` the `Traits` that change. One that lowers
   to a sequential node sets `indexed=False`. One whose number of elements depends on the data calls `_recounted`
   instead.
4. If it repeats or hides elements, or needs its input's exact length, give it a rule in `plan/observing.py`, since
   `feedline check` passes over the operators of that kind.
5. Add it to tests/generated.py. It is then tested with workers, shards and resumes, and in the soak.

A sequential node (`skip.py` has a short one) gets chunks of `(name, value)` items, where errors know a sample by its
name. It must see to three things, and nothing checks them for it:

- A value may be a `Failed` (`data/failures.py`). Each failure must go on once, in a `Failed` that is itself an item's
  value. Inside a tuple or a list, it would reach the user as data.
- Later stages may change a value in place, so one that is given twice needs a `copy_value`.
- The values of a chunk share buffers, so those that are held for long go through `sequential.detached`.

If the operator needs both order and the user's function, a `MapNode` makes the calls, under the sequential node.
"""

import abc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, NamedTuple

from feedline.order.blocks import Order
from feedline.order.ranks import WHOLE, ShardSpec
from feedline.tasks.block_cache import BlockCache
from feedline.tasks.fragment import Fragment
from feedline.tasks.indexed import Given, IndexedNode, Source
from feedline.tasks.parallel_map import ParallelMap
from feedline.tasks.provenance import DataFiles
from feedline.tasks.sequential import SequentialNode
from feedline.tasks.stages import Function

Node = IndexedNode | SequentialNode
UserObject = tuple[str, object]  # with the name that an error gives it, if it can't be sent to a worker


class Demand(NamedTuple):
    """What the operators further on will do with some elements. It travels from the consumer towards the sources."""

    group: int = 1  # how many they want together, as for a batch. This sets the size of tasks.
    read_only: bool = False  # they are only read, so a source may hand out what it holds and not a copy
    unbatches: int = 0  # how many levels of batching are undone again
    whole: bool = False  # none is left out for its position, so their order doesn't decide which ones are seen
    ranks: int = 1  # so many ranks each take every `ranks`th of them
    repeated: bool = False  # they are read for several laps
    split: bool = False  # a split by position is drawn from them
    outputs: int = 0  # before a flat_map: how many of its outputs are wanted together
    stacked: bool = False  # several become one array, which can't hold every null


class Context(NamedTuple):
    """All that an operator may know of the pipeline around it."""

    name: str  # its label in errors and statistics, with a number if an earlier operator has the same
    number: int = 0  # its place in its `series`, from 1
    group: int = 1  # how many elements of its input are wanted together
    demand: Demand = Demand()  # on its own elements
    shard_spec: ShardSpec = WHOLE  # this rank's share of the elements
    guessed: bool = False  # the length of an input is made up, because a cache in it has yet to be filled
    first_fragment: int = 0  # the number of the first fragment in its inputs
    first_stream: int = 0  # and of the first stream
    order: Order = Order()
    block_cache: BlockCache | None = None  # for all the sources of the plan
    dear: bool | None = None  # for a source: whether it was read as dear blocks, if a state says

    def sequential(self, node: Node) -> SequentialNode:
        """A sequential node with the same elements. An indexed node becomes a fragment, which the workers compute.

        Args:
            node: The operator's one input, or a node that it has built on that.
        """
        return self.all_sequential([node])[0]

    def all_sequential(self, nodes: Sequence[Node]) -> list[SequentialNode]:
        """As `stream`, for an operator with several inputs.

        Args:
            nodes: All of them. They come in one call, so that each new fragment gets its own number.
        """
        number = self.first_fragment
        for node in nodes:
            for each in sequential_nodes_in(node):
                number += isinstance(each, ParallelMap)
        converted: list[SequentialNode] = []
        for node in nodes:
            if isinstance(node, IndexedNode):
                node = ParallelMap(number, self.fragment(node))
                number += 1
            converted.append(node)
        return converted

    def fragment(self, node: IndexedNode, named: bool = True) -> Fragment:
        """The tasks that compute a node's elements.

        Args:
            node: The last of those that are fused.
            named: Results say which samples they are, for a later fragment to name in its errors.
        """
        size = max(self.group if node.single else node.per_task, node.least_positions)
        return Fragment(node, size, named=named, regrouped=self.group > 1, shard_spec=self.shard_spec)

    def aligned(self, node: Node) -> IndexedNode:
        """An indexed node with one element for each position. After a filter, a sequential node must count them first.

        Args:
            node: The operator's one input.
        """
        indexed = as_indexed(node)
        return indexed if indexed.aligned else Given(self.sequential(indexed))


@dataclass(frozen=True, eq=False)
class Operator:
    """A subclass adds its arguments as fields, and writes `lower`. The other members have defaults that suit most.

    Args:
        label: How the operator is printed, as in `take(10)`.
        identity: What a saved state knows it by, if not by its label. It names all that decides the order.
        portable: The identity without the names of files, which may move.
    """

    label: str
    _: KW_ONLY
    identity: str | None = None
    portable: str | None = None

    commutes: ClassVar[bool] = False  # a shuffle or a split may as well come before it
    only_moves: ClassVar[bool] = False  # it picks or reorders elements, and never looks at one
    keeps_strides: ClassVar[bool] = False  # neighbours in an input stay neighbours

    @abc.abstractmethod
    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        """The node that gives this operator's elements.

        Args:
            inputs: The node of each pipeline that it reads. `seekable_nodes` tells if they can be read by position.
            context: What it may know of the rest of the pipeline.
        """

    def state_name(self, portable: bool = True) -> str:
        """Saved states and cache keys hold this, so it must stay the same from release to release.

        Args:
            portable: Leave out the names of files. Only a state of format 1 has them.
        """
        if portable and self.portable is not None:
            return self.portable
        return self.identity or self.label

    def key_values(self) -> list[object]:
        """What a later cache's key takes from the operator: by default, its own fields.

        Stored caches are keyed by `state_name` and this list, so it holds only what the user gave. An object of
        feedline's own in it, or in a source's data, needs a `key_values` too, or its class's name would count.
        """
        return [value for field, value in vars(self).items() if field not in ("label", "identity", "portable")]

    def demand(self, downstream: Demand) -> Demand:
        """What it asks of its inputs.

        Args:
            downstream: What the next operator asks of it.
        """
        if (downstream.read_only or downstream.stacked) and not self.only_moves:
            return Demand(downstream.group, False, downstream.unbatches)
        return downstream

    def series(self, inputs: Sequence[Node]) -> str | None:
        """For a random operator, the name of its kind. It then gets a `Context.number` to seed itself with.

        Each kind is counted apart, so that adding an operator of one kind leaves the draws of the others alone.

        Args:
            inputs: As for `lower`.
        """
        return None

    def shard_spec(self, of_inputs: ShardSpec) -> ShardSpec:
        """This rank's share of the operator's elements.

        Args:
            of_inputs: Its share of the inputs' elements.
        """
        return of_inputs

    def ranks(self, downstream: int) -> int:
        """The `Demand.ranks` on its inputs. It passes that on if every so manyth of its elements is theirs too."""
        return downstream if self.takes() == 1 or self.keeps_strides else 1

    def with_index(self) -> "Operator | None":
        """For a source that streams only to spare counting its elements: the same source with an index."""
        return None

    def takes(self) -> int | None:
        """How many consecutive elements of its input make each of its own, if no other position matters.

        When the number of ranks changes in the middle of an epoch, the rest is dealt out before such operators.
        """
        return None

    def cuts(self) -> bool:
        """Whether it leaves out elements for their positions, as `take` does."""
        return False

    def shuffle_bytes(self) -> int:
        """For a source that is decoded in blocks: how much of that the user lets a process hold."""
        return 0

    def readers(self, of_inputs: Sequence[int]) -> int:
        """In how many places blocks are being read at one time, which then share the memory.

        Args:
            of_inputs: That number for each input.
        """
        return sum(of_inputs) + (self.shuffle_bytes() > 0)

    def owner(self) -> object:
        """The object that tells it from another operator with the same label, or None if the label is enough."""
        return None

    def user_objects(self, name: str) -> Sequence[UserObject]:
        """The user's functions that its nodes hold, so that an error can name one that can't be sent to a worker.

        Args:
            name: Its `Context.name`.
        """
        return ()

    def overlaps_calls(self) -> bool:
        """Whether several calls of its function run at a time in one worker."""
        return False

    def worker_setup(self) -> Callable[[int], None] | None:
        """What each worker must run, with its number, before its first task."""
        return None


@dataclass(frozen=True, eq=False)
class FunctionOperator(Operator):
    """An operator that calls one function of the user's on each element.

    Args:
        function: That function. Statistics tell two lambdas apart by it.
    """

    function: Function

    def owner(self) -> object:
        return self.function if "<lambda>" in self.label else None

    def user_objects(self, name: str) -> Sequence[UserObject]:
        return [(name, self.function)]


class Opened(NamedTuple):
    """A source's node, with what was found out about its data."""

    node: Node
    source: Source | None = None  # the node in it that holds indexed data
    lengths: Sequence[int | None] = ()  # a saved state is refused if these have changed
    files: DataFiles | None = None  # or if these have


@dataclass(frozen=True, eq=False)
class SourceOperator(Operator):
    """An operator without inputs. It looks at its data anew for each pass, so it writes `open` and not `lower`."""

    @abc.abstractmethod
    def open(self, context: Context) -> Opened:
        """The data as it is now.

        Args:
            context: As for `lower`.
        """

    def lower(self, inputs: Sequence[Node], context: Context) -> Node:
        return self.open(context).node

    def may_be_endless(self) -> bool:
        """Whether the user's code decides where it ends, so that it may have no end."""
        return False


def as_indexed(node: Node) -> IndexedNode:
    """An indexed node with the same elements, onto which a map or the like can be fused.

    Args:
        node: If it is a sequential node, its elements are sent along with each task, and so can be fetched only in
            order.
    """
    return node if isinstance(node, IndexedNode) else Given(node)


def seekable_nodes(nodes: Sequence[Node]) -> list[IndexedNode]:
    """The nodes, if every element of each can be computed from its position alone. Otherwise the list is empty.

    Args:
        nodes: An operator's inputs. They are all seekable if their pipelines have the trait `indexed`.
    """
    seekable = [node for node in nodes if isinstance(node, IndexedNode) and node.aligned and node.given is None]
    return seekable if len(seekable) == len(nodes) else []


def sequential_nodes_in(node: Node) -> Iterator[SequentialNode]:
    """Every sequential node that the node reads, at any depth, and the node itself if it is one.

    Args:
        node: Of either kind.
    """
    if isinstance(node, SequentialNode):
        for each in node.inputs:
            yield from sequential_nodes_in(each)
        yield node
    elif node.given is not None:
        yield from sequential_nodes_in(node.given.upstream)
