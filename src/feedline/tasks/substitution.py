"""Makes a copy of a program whose sources read another form of the same data.

A snapshot has two uses for that: a long list is packed for worker processes to share, and arrays are copied for worker
threads. A compiled plan is never edited, so the nodes are copied, and they share all else with the originals.
"""

import copy
import dataclasses
from collections.abc import Mapping

from feedline.tasks.indexed import IndexedNode, Source
from feedline.tasks.program import Program


def with_sources(program: Program, substitutes: Mapping[Source, Source]) -> Program:
    """The program, with each of these sources replaced by its substitute."""
    if not substitutes:
        return program
    copies: dict[int, IndexedNode] = {id(old): new for old, new in substitutes.items()}

    def copied(node: IndexedNode) -> IndexedNode:
        if id(node) not in copies:
            twin = copies[id(node)] = copy.copy(node)
            for name, value in vars(node).items():
                if issubclass(type(value), IndexedNode):
                    setattr(twin, name, copied(value))
                elif name == "children":
                    setattr(twin, name, [copied(child) for child in value])
        return copies[id(node)]

    fragments = [dataclasses.replace(fragment, node=copied(fragment.node)) for fragment in program.fragments]
    sources = [substitutes.get(source, source) for source in program.sources]
    return dataclasses.replace(program, fragments=fragments, sources=sources)
