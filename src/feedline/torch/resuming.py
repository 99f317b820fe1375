"""Which workers a pass gets, and where each begins: afresh, where the last pass left it, or where a state says."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

from torch.utils import data

from feedline.torch import format_1
from feedline.torch.checkpoint import Mark
from feedline.torch.dataset_state import OWN
from feedline.torch.dealing import Beginning, Place
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.progress import Opening
from feedline.torch.repeats import Repeats
from feedline.torch.replay import LOST, Record

logger = logging.getLogger("feedline")


def workers_for(loader: data.DataLoader[Any], start: Mark) -> int:
    """A stream's batches depend on the number of workers, so a resumed pass ends with as many as it had."""
    dataset, course = loader.dataset, start.course
    is_stream = isinstance(dataset, data.IterableDataset) and not isinstance(dataset, PipelineDataset)
    if not is_stream or course is None or not start.position:
        return loader.num_workers
    if course.is_of_format_1:
        return format_1.workers_of(course)
    if course.workers != loader.num_workers:
        logger.warning("the rest of this epoch is read with num_workers=%d, as its first part was", course.workers)
    return course.workers


def beginning_of(opening: Opening, workers: int, rested: list[Record] | None, repeats: Repeats) -> Beginning:
    """`rested` is where the last pass has left persistent workers."""
    start, position = opening.start, opening.start.position
    records = rested if rested and len(rested) == workers else _records_that_fit(start.workers, workers)
    if opening.course.is_of_format_1:
        repeats = format_1.Distinct()
    elif records is not None or position:
        repeats = Repeats(warns=False)  # a resumed worker tells of all its generators, also those that it never draws
    if records is not None:
        place, unwanted = Place(position, records, start.turn), 0
    elif opening.keys is None:  # only the number of a stream's batches is known, so they are read again and dropped
        place, unwanted = Place(0, [Record.at(0, {})] * workers, 0), position
    else:
        fresh = [Record.at(len(range(worker, position, workers)), {}) for worker in range(workers)]
        place, unwanted = Place(position, fresh, position % workers), 0
    keys_since = [_keys_since_anchor(opening, worker, record, workers) for worker, record in enumerate(place.records)]
    return Beginning(place, keys_since, unwanted, repeats)


def _records_that_fit(records: Sequence[Record] | None, workers: int) -> list[Record] | None:
    if not records:
        return None
    if len(records) != workers:
        if any(record.anchor.state.get(OWN) for record in records):
            _warn(f"the dataset's own state_dict() was saved in {len(records)} workers, and can't go to {workers}.")
        return None
    if lost := next(filter(None, (record.lost for record in records)), None):
        _warn(LOST.format(lost))
    return list(records)


def _keys_since_anchor(opening: Opening, worker: int, record: Record, workers: int) -> list[Any] | None:
    if opening.keys is None:
        return None
    return [opening.keys.passed[worker + workers * number] for number in range(record.anchor.made, record.made)]


def _warn(text: str) -> None:
    warnings.warn(f"feedline: {text}", RuntimeWarning, stacklevel=1)
