"""Which workers a pass gets, and where each begins: afresh, where the last pass left it, or where a state says."""

import logging
from collections.abc import Sequence
from typing import Any

from torch.utils import data

from feedline.torch import format_1
from feedline.torch.advice import warn
from feedline.torch.attribute_watch import LOST
from feedline.torch.checkpoint import SavePoint
from feedline.torch.checkpointer import Opening
from feedline.torch.dataset_state import OWN
from feedline.torch.duplicates import DuplicateWatch
from feedline.torch.parallel import Beginning, Cursor
from feedline.torch.pipelines import PipelineDataset
from feedline.torch.replay import WorkerRecord

logger = logging.getLogger("feedline")


def workers_for(loader: data.DataLoader[object], start: SavePoint) -> int:
    """A stream's batches depend on the number of workers, so a resumed pass ends with as many as it had."""
    dataset, pass_record = loader.dataset, start.pass_record
    is_stream = isinstance(dataset, data.IterableDataset) and not isinstance(dataset, PipelineDataset)
    if not is_stream or pass_record is None or not start.position:
        return loader.num_workers
    if pass_record.is_of_format_1:
        return format_1.workers_of(pass_record)
    if pass_record.workers != loader.num_workers:
        logger.warning("the rest of this epoch is read with num_workers=%d, as its first part was", pass_record.workers)
    return pass_record.workers


def beginning_of(
    opening: Opening, workers: int, rested: list[WorkerRecord] | None, duplicates: DuplicateWatch
) -> Beginning:
    """`rested` is where the last pass has left persistent workers."""
    start, position = opening.start, opening.start.position
    records = rested if rested and len(rested) == workers else _records_that_fit(start.workers, workers)
    if opening.pass_record.is_of_format_1:
        duplicates = format_1.Distinct()
    elif records is not None or position:  # a resumed worker tells of all its generators, drawn or not
        duplicates = DuplicateWatch(warns=False)
    if records is not None:
        cursor, unwanted = Cursor(position, records, start.turn), 0
    elif opening.keys is None:  # only the number of a stream's batches is known, so they are read again and dropped
        cursor, unwanted = Cursor(0, [WorkerRecord.at(0, {})] * workers, 0), position
    else:
        fresh = [WorkerRecord.at(len(range(worker, position, workers)), {}) for worker in range(workers)]
        cursor, unwanted = Cursor(position, fresh, position % workers), 0
    keys_since = [_keys_to_redo(opening, worker, record, workers) for worker, record in enumerate(cursor.records)]
    return Beginning(cursor, keys_since, unwanted, duplicates)


def _records_that_fit(records: Sequence[WorkerRecord] | None, workers: int) -> list[WorkerRecord] | None:
    if not records:
        return None
    if len(records) != workers:
        if any(record.restore_point.state.get(OWN) for record in records):
            warn(f"the dataset's own state_dict() was saved in {len(records)} workers, and can't go to {workers}.")
        return None
    if lost := next(filter(None, (record.lost for record in records)), None):
        warn(LOST.format(lost))
    return list(records)


def _keys_to_redo(opening: Opening, worker: int, record: WorkerRecord, workers: int) -> list[Any] | None:
    if opening.keys is None:
        return None
    return [opening.keys.passed[worker + workers * number] for number in range(record.restore_point.made, record.made)]
