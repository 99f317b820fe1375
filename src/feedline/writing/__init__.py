"""`pipeline.write(folder)` and `feedline.load(folder)`: samples go to shards that other libraries read too, and back.

Writing is an ordinary pass of a `Loader`. `writer.py` adds a batch to the pipeline whose collate function encodes its
samples as one shard and stores it, so that all of that happens in a worker. The caller's process gets only a few facts
about each shard, and notes them in the folder's journal with the loader's state. A killed run resumes from that state.
The manifest comes last, so a folder that has one is whole.

- `layout.py` takes samples apart into columns, and puts them together again.
- `formats.py` says what a format must do. `parquet.py`, `tar.py` and `tfrecord.py` each do it.
- `shards.py` runs in the workers. `folder.py` stores a file whole or not at all.
- `journal.py` and `manifest.py` are the two files beside the shards.
- `loading.py` reads a manifest, and builds a pipeline on the format's own source.
"""
