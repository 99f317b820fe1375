"""`Pipeline.write`: decides whether a folder may be written to, runs the pass, and keeps the journal as it goes."""

import contextlib
import math
import time
from collections.abc import Mapping
from typing import Any

from feedline.arguments import whole_number
from feedline.bars import PlainBar
from feedline.caching.reads import Reads, recorded
from feedline.data.structure import size_of
from feedline.engine import Loader
from feedline.errors import DataError
from feedline.ops.base import Demand
from feedline.ops.batch import Batch
from feedline.ops.stream import StreamSource
from feedline.plan.compiler import Plan
from feedline.plan.pipeline import Pipeline
from feedline.plan.tree import operator_of, operators_in, rebuilt, traits_of
from feedline.sources.files import Location, Options
from feedline.sources.index_file import INDEX_NAME, write_index
from feedline.writing.folder import Folder, final_name
from feedline.writing.journal import Journal, Origin
from feedline.writing.layout import Leaf
from feedline.writing.loading import source_of
from feedline.writing.manifest import FORMATS, JOURNAL, MANIFEST, Manifest, store, tag_of
from feedline.writing.shards import ShardWriter

# For a shard size that the user leaves open. None depends on the machine, so the shards are the same on any.
_SHARD_BYTES = 64 << 20  # of samples, which a worker holds while it makes the shard
_WEIGHED = 16  # samples
_FEWEST_SHARDS = 16  # so that small data is still shared among workers, unless that takes shards below the next
_FEWEST_SAMPLES, _MOST_SAMPLES = 256, 100_000
_STREAM_SAMPLES = 1024

_TASK_SAMPLES = 64
# The journal grows with the shards and the files read. It is saved after each shard only while that costs no more than:
_SAVING_SECONDS, _SAVING_SHARE = 3, 0.05


def write(
    pipeline: Pipeline,
    location: Location,
    format: str,
    shard_size: int | None,
    progress: bool,
    force: bool,
    storage_options: Options,
    options: Mapping[str, Any],
) -> Pipeline:
    """`Pipeline.write` explains the arguments. `options` are those for the loader."""
    if format not in FORMATS:
        raise ValueError(f"format must be one of {list(FORMATS)}, not {format!r}")
    if str(location).startswith(("http://", "https://")):
        raise ValueError("a web server can't be written to. Write to a path or to a store's URL, such as s3://...")
    if traits_of(pipeline).endless:
        raise ValueError(f"{pipeline!r} never ends, so it can't be written. Put .take(n) before .write().")
    if shard_size is not None:
        shard_size = whole_number("shard_size", shard_size, least=1)
    Loader(pipeline, **options).close()  # it refuses wrong options before anything is stored

    folder, origin = Folder(location, storage_options), Origin(pipeline, options["setup"])
    earlier, sizes = Journal.read(folder), folder.sizes()
    if earlier is not None and earlier.manifest.shards:
        journal, is_finished = earlier, MANIFEST in sizes
        _expect_same_write(journal, folder, origin, (format, options["seed"], shard_size), is_finished, force)
        journal.manifest.expect_shards_in(folder, sizes)
        if is_finished:
            return source_of(journal.manifest, folder)
    else:
        # A write that failed before its first shard was noted has nothing worth keeping.
        _expect_no_other_data(folder, sizes, format, earlier.tag if earlier else None, may_have_index=False)
        if earlier is not None:
            _remove_leftovers(earlier, folder, sizes)
        shard_size = shard_size or _shard_size(pipeline, origin.reads, options)
        journal = Journal(origin.key.digest[:8], options["seed"], shard_size, Manifest(format, Leaf(), []))
        journal.owner = earlier.owner if earlier else None
        folder.make()

    _write_shards(pipeline, journal, folder, origin, options, progress)
    _finish(journal, folder)
    return source_of(journal.manifest, folder)


def _expect_same_write(
    journal: Journal, folder: Folder, origin: Origin, asked: tuple[str, int, int | None], is_finished: bool, force: bool
) -> None:
    """`asked` is this write's format, seed and shard size."""
    remedy = "Write to another folder, or delete this one."
    found = journal.manifest.format, journal.seed, journal.shard_size
    for name, new, old in zip(("format", "seed", "shard_size"), asked, found):
        if new is not None and new != old:
            raise FileExistsError(f"{folder} holds shards that were written with {name}={old!r}. {remedy}")
    change = origin.change_since(journal)
    if change is not None and is_finished:
        raise FileExistsError(
            f"{folder} holds the shards of an earlier write, and {change}. {remedy} feedline.load reads it as it is."
        )
    if change is not None and not force:
        raise FileExistsError(
            f"{folder} holds the first shards of an earlier write, and {change}, so going on might mix unlike samples. "
            f"{remedy} If those shards would come out the same now, go on with force=True."
        )


def _expect_no_other_data(
    folder: Folder, sizes: Mapping[str, int], format: str, tag: str | None, may_have_index: bool
) -> None:
    """Other files may lie beside the shards, but none that this write would replace, or a reader take for a shard."""
    for name in sorted(sizes):
        if tag is not None and tag_of(name) == tag:
            continue
        looks_like_shard = name.endswith(f".{format}") or tag_of(name) is not None
        if looks_like_shard or name == MANIFEST or (name == INDEX_NAME and not may_have_index):
            raise FileExistsError(f"{folder} holds {name}, which is no part of this write. Write to another folder.")


def _remove_leftovers(journal: Journal, folder: Folder, sizes: Mapping[str, int]) -> None:
    """The drafts of this write, and those of its shards that a killed run stored and no later one wrote again."""
    kept, beside_shards = {shard.name for shard in journal.manifest.shards}, {JOURNAL, MANIFEST, INDEX_NAME}
    for name in sizes.keys() - kept - beside_shards:
        if tag_of(final_name(name)) == journal.tag or final_name(name) in beside_shards:
            folder.remove(name)


class _ShardBatch(Batch):
    """Before a filter or after a stream, tasks are as large as the batch. A shard is far too large for that."""

    def demand(self, downstream: Demand) -> Demand:
        return super().demand(downstream)._replace(group=min(self.size, _TASK_SAMPLES))


class _RecordingLoader(Loader):
    """It notes in `reads` what the user's code opens."""

    def __init__(self, pipeline: Pipeline, reads: Reads, options: Mapping[str, Any]) -> None:
        self._reads = reads
        super().__init__(pipeline, **options)

    def _compile(self, *arguments: Any, **keywords: Any) -> Plan:
        return recorded(super()._compile(*arguments, **keywords), self._reads)


def _shard_size(pipeline: Pipeline, reads: Reads, options: Mapping[str, Any]) -> int:
    """How many samples make a shard, by the size of the first few."""
    if any(isinstance(operator, StreamSource) for operator in operators_in(pipeline)):
        return _STREAM_SAMPLES  # reading some beforehand might use them up, as from a queue
    with _RecordingLoader(pipeline.take(_WEIGHED), reads, options) as loader:
        sizes = list(map(size_of, loader))
    size = min(_SHARD_BYTES * len(sizes) // max(1, sum(sizes)), _MOST_SAMPLES)
    if (length := _length(pipeline)) is not None:
        size = min(size, max(math.ceil(length / _FEWEST_SHARDS), _FEWEST_SAMPLES))
    return max(1, size)


def _length(pipeline: Pipeline) -> int | None:
    try:
        return len(pipeline)
    except TypeError:
        return None


def _write_shards(
    pipeline: Pipeline, journal: Journal, folder: Folder, origin: Origin, options: Mapping[str, Any], progress: bool
) -> None:
    """Runs what is left of the pass. However it ends, the journal then holds each shard that has been reported."""
    began, spent_saving = time.monotonic(), 0.0

    def save() -> None:
        nonlocal spent_saving
        before = time.monotonic()
        origin.note_in(journal, folder)
        journal.save(folder)
        spent_saving += time.monotonic() - before

    manifest = journal.manifest
    writer = ShardWriter(folder, manifest.format, journal.tag, journal.shard_size)
    shards = pipeline.enumerate().batch(journal.shard_size, collate=writer)
    shards = rebuilt(shards, _ShardBatch(**vars(operator_of(shards))))
    done = sum(shard.samples for shard in manifest.shards)
    bar = PlainBar(desc=f"writing {folder}", total=_length(pipeline), initial=done, unit="sample", disable=not progress)
    with bar, _RecordingLoader(shards, origin.reads, options) as loader:
        if journal.state is not None:
            loader.load_state_dict(journal.state)
        save()
        try:
            for shard, layout, entry in loader:
                journal.add(shard, layout, entry, loader.state_dict())
                bar.update(shard.samples)
                if spent_saving < _SAVING_SECONDS + _SAVING_SHARE * (time.monotonic() - began):
                    save()
        except BaseException:
            with contextlib.suppress(Exception):  # the first error is the one to tell
                save()
            raise
        save()


def _finish(journal: Journal, folder: Folder) -> None:
    manifest, sizes = journal.manifest, folder.sizes()
    if not manifest.shards:
        raise DataError(f"the pipeline has no samples to write to {folder}")
    manifest.expect_shards_in(folder, sizes)
    _expect_no_other_data(folder, sizes, manifest.format, journal.tag, may_have_index=True)
    _remove_leftovers(journal, folder, sizes)
    write_index(folder.location, journal.entries, folder.options)
    store(folder, MANIFEST, manifest.to_json())
