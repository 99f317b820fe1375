"""The journal of a write: what its samples are made from, which shards are done, and the loader's state after them.

A later write to the folder compares itself with the journal. It goes on only if it would make the same samples, which
is judged as a cache judges it: by the operators, the user's code and values, and the files that these name or read.
The journal stays when the write is finished, so that the same write, run again, has nothing to do.
"""

import secrets
from dataclasses import dataclass, field
from typing import Any, Self

from feedline.caching.inputs import Inputs, InputWatch
from feedline.caching.key import Parts, differences, key_of
from feedline.caching.reads import Reads
from feedline.errors import FeedlineError
from feedline.ipc.interrupts import uninterrupted
from feedline.ops.cache import Cache
from feedline.plan.compiler import compile_plan
from feedline.plan.pipeline import Pipeline
from feedline.sources.index_file import Entry
from feedline.writing.folder import Folder
from feedline.writing.layout import Layout
from feedline.writing.manifest import JOURNAL, Manifest, Shard, parsed, store

# A store's client reads its credentials from these. They change from job to job, and decide no sample.
_CREDENTIAL_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "HF_TOKEN")
_CREDENTIAL_FOLDERS = ("/.aws/", "/.azure/", "/gcloud/", "/run/secrets/")


@dataclass
class Journal:
    """Of the write in one folder."""

    tag: str  # in the names of its shards
    seed: int
    shard_size: int
    manifest: Manifest
    entries: list[Entry] = field(default_factory=list)  # of the index, one for each shard
    state: dict[str, Any] | None = None
    key: str = ""  # this and the next two are set by `Origin.note_in`
    parts: Parts = field(default_factory=dict)
    inputs: Inputs | None = None
    owner: str | None = None  # stands for the job that saved it last

    @classmethod
    def read(cls, folder: Folder) -> Self | None:
        with parsed(folder, JOURNAL) as stored:
            if stored is None:
                return None
            stored["manifest"] = Manifest.from_json(stored["manifest"])
            stored["entries"] = [Entry(*entry) for entry in stored["entries"]]
            stored["inputs"] = Inputs(*stored["inputs"])
            return cls(**stored)

    def add(self, shard: Shard, layout: Layout, entry: Entry, state: dict[str, Any]) -> None:
        """One more shard is done, and `state` is the loader's after it."""
        with uninterrupted():  # with the shard and without its state, a resume would add it twice
            self.manifest.add(shard, layout)
            self.entries.append(entry)
            self.state = state

    def save(self, folder: Folder) -> None:
        """It raises if another job has saved a journal there since this one was read or saved."""
        with parsed(folder, JOURNAL) as stored:
            if (stored and stored["owner"]) != self.owner:
                raise FeedlineError(
                    f"another job has begun to write to {folder}, so this one stops. Write from one process, not from "
                    "each rank, or give each a folder of its own."
                )
        owner = secrets.token_hex(8)
        store(folder, JOURNAL, {**vars(self), "manifest": self.manifest.to_json(), "owner": owner})
        self.owner = owner


class Origin:
    """What a pipeline's samples are made from, as things stand now. A pass adds what its code opens to `reads`."""

    def __init__(self, pipeline: Pipeline, setup: object) -> None:
        stand_in = Cache("write", folder=None, version=None, sharded=False)
        self.key = key_of(stand_in, compile_plan(pipeline), setup)
        self.reads = Reads()
        self._watch = InputWatch(self.key.files)

    def change_since(self, journal: Journal) -> str | None:
        """Words for why the samples might be other than the journal's, or None if they would be the same."""
        if self.key.digest != journal.key:
            return f"this pipeline differs in {', '.join(differences(journal.parts, self.key.parts)[:3])}"
        if self.key.opaque:
            kind = self.key.opaque[0]
            return f"its code uses a {kind.__module__}.{kind.__qualname__}, in which a change can't be seen"
        return journal.inputs and journal.inputs.change(self._watch.named)

    def note_in(self, journal: Journal, folder: Folder) -> None:
        """Brings the journal up to date with all that has been read so far."""
        reads = Reads(**{name: found.copy() for name, found in vars(self.reads).items()})  # the pass goes on adding
        reads.written.add(folder.path(JOURNAL))  # workers that are threads see this process read it
        reads.written.update(path for path in reads.files if any(part in path for part in _CREDENTIAL_FOLDERS))
        for name in [name for name in reads.variables if name.startswith(_CREDENTIAL_VARIABLES)]:
            del reads.variables[name]
        journal.key, journal.parts = self.key.digest, self.key.parts
        journal.inputs = self._watch.inputs(reads, [journal.inputs] if journal.inputs else [])
