"""Shared memory that is written once, and so travels as a handle and is never compared or copied.

A cache in memory keeps its records there. The pickle holds only a number. The memory itself is sent before the pickle,
and a worker that has it mapped from the last pass keeps that mapping.
"""

import itertools
from typing import Any

from feedline.ipc.memory import SharedMemory

_numbers = itertools.count(1)

mapped_here: dict[int, memoryview] = {}  # in a worker: those of the current snapshot


class Sealed:
    """Shared memory of `size` bytes. What a snapshot has seen of `view` must not be written again."""

    def __init__(self, size: int) -> None:
        self.memory, self.number = SharedMemory(size), next(_numbers)
        self.view = self.memory.view

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.number,)


def _arrived(number: int) -> Sealed:
    sealed = object.__new__(Sealed)
    sealed.number, sealed.view = number, mapped_here[number]
    return sealed
