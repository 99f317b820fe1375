"""`feedline index FILES`: the arguments and the report. `feedline.make_index` does the work."""

import argparse
import json
import logging
import sys

import feedline

_DESCRIPTION = "Count the records of shards, and write a small index beside them, which sources find by themselves."
_CANT_RUN, _INTERRUPTED = 2, 130


def main(arguments: list[str]) -> int:
    """The exit status: 0 if all went well, and 1 if the index was written but some files are damaged."""
    parser = argparse.ArgumentParser(prog="feedline index", description=_DESCRIPTION)
    add = parser.add_argument
    add("files", nargs="+", metavar="FILES", help="paths, globs, ranges or URLs, as a source takes them; or a folder")
    add("--format", help="tar, tfrecord, jsonl or parquet (default: as the names of the files tell)")
    add("--output", metavar="FILE", help="where to write it, if not beside the files. Give that to a source as index=")
    add("--storage-options", type=json.loads, metavar="JSON", help="for fsspec, as a source's storage_options")
    add("--skip-damaged", action="store_true", help="record damaged files as such, and go on")
    add("--max-record-bytes", type=int, default=argparse.SUPPRESS, metavar="N", help="as a source's max_record_bytes")
    options = parser.parse_args(arguments)
    logging.basicConfig(format="feedline: %(message)s")
    try:
        location, entries = feedline.make_index(**vars(options))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (feedline.FeedlineError, OSError, ValueError, ImportError) as error:
        print(f"feedline: {error}", file=sys.stderr)
        return _CANT_RUN
    damaged = [entry for entry in entries if entry.damage]
    for entry in damaged:
        print(f"damaged: {entry.damage}")
    records = sum(sum(entry.counts) for entry in entries)
    print(f"wrote {location}: {records:,} records in {len(entries) - len(damaged):,} files")
    return int(bool(damaged))
