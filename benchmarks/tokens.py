"""Documents to batches of 8 x 2,048 packed tokens, as a language model trains on. The figures count documents.

Every contender shuffles, and gives "tokens", "segment_ids" and "positions". The files are in the page cache. The
tokenizer is GPT-2's, which is downloaded from Hugging Face on first use.
"""

import functools
import gzip
import itertools
import json
import os
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import CORES, Contender, Epochs, Target, Workload, grid
from benchmarks.support.batching import collate
from benchmarks.support.ours import feedline
from benchmarks.support.storage import FOLDER, kept

SHARDS = 4
ROW, BATCH = 2048, 8
ROW_GROUP = 10_000
WINDOW = 1000  # of the contenders that shuffle text through a buffer
AT_ONCE = 512  # texts for one call of the tokenizer


class Files:
    """Shards of `count` documents in all. `write` gets the path of each, and its documents' numbers."""

    def __init__(self, count: int, name: str, write: Callable[[np.ndarray, str], None]) -> None:
        shards = enumerate(np.array_split(np.arange(count), SHARDS))
        self.count = count
        self.paths = [kept(f"documents-{count}/{shard}-{name}", partial(write, numbers)) for shard, numbers in shards]

    def __len__(self) -> int:
        return self.count


class Tokenised(Files):
    """Parquet. Lengths are log-normal about a median, and a document's first token is its number."""

    def __init__(self, count: int, median: int) -> None:
        def write(numbers: np.ndarray, path: str) -> None:
            import pyarrow as pa
            import pyarrow.parquet as pq

            rng = np.random.default_rng(numbers[0])
            sizes = rng.lognormal(np.log(median), 0.8, len(numbers)).astype(int).clip(1, ROW)
            offsets = np.concatenate([[0], sizes.cumsum()])
            tokens = (rng.zipf(1.2, 1 << 20) % 50_257).astype(np.int32)[rng.integers(1 << 20, size=offsets[-1])]
            tokens[offsets[:-1]] = numbers
            table = pa.table({"tokens": pa.ListArray.from_arrays(offsets.astype(np.int32), tokens)})
            pq.write_table(table, path, row_group_size=ROW_GROUP)

        super().__init__(count, f"{median}.parquet", write)


class Compressed(Files):
    """Gzipped JSON Lines. A text is 200 to 2,000 characters of Python's own manual."""

    def __init__(self, count: int) -> None:
        def write(numbers: np.ndarray, path: str) -> None:
            from pydoc_data.topics import topics

            manual, rng = " ".join(" ".join(topics.values()).split()), random.Random(int(numbers[0]))
            starts = [rng.randrange(len(manual) - 2000) for _ in numbers]
            lines = [json.dumps({"text": manual[start : start + rng.randrange(200, 2000)]}) for start in starts]
            Path(path).write_bytes(gzip.compress("\n".join(lines).encode(), 1))

        super().__init__(count, "texts.jsonl.gz", write)


@functools.cache
def tokenizer() -> Any:
    """Each contender has a process for each core, so the tokenizer's own threads would only compete with those."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from tokenizers import Tokenizer

    return Tokenizer.from_file(
        kept("gpt2.json", lambda path: Tokenizer.from_pretrained("openai-community/gpt2").save(path))
    )


def encode(texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer().encode_batch_fast(texts)]


def encode_rows(loaded: Any, rows: list[dict[str, str]]) -> list[list[int]]:
    return [encoding.ids for encoding in loaded.encode_batch_fast([row["text"] for row in rows])]


def packed(documents: Iterable[np.ndarray]) -> Iterator[Any]:
    """Packing as people write it by hand. No document is longer than a row."""

    def rows() -> Iterator[dict[str, np.ndarray]]:
        row, used, segment = None, ROW, 0
        for tokens in documents:
            if used + len(tokens) > ROW:
                yield from [row] if row else ()
                row = {name: np.zeros(ROW, np.int32) for name in ("tokens", "segment_ids", "positions")}
                used = segment = 0
            span, used, segment = slice(used, used + len(tokens)), used + len(tokens), segment + 1
            row["tokens"][span] = tokens
            row["segment_ids"][span] = segment
            row["positions"][span] = steps[: len(tokens)]
        yield row

    steps, remaining = np.arange(ROW, dtype=np.int32), rows()
    while batch := list(itertools.islice(remaining, BATCH)):
        yield collate(batch)


def row_groups_by_hand(data: Tokenised, worker: int, workers: int) -> Iterator[Any]:
    """Shuffles the row groups, and the rows within each."""
    import pyarrow.parquet as pq

    def documents() -> Iterator[np.ndarray]:
        files = [pq.ParquetFile(path) for path in data.paths[worker::workers]]
        groups = [(file, number) for file in files for number in range(file.num_row_groups)]
        for file, number in random.sample(groups, len(groups)):
            lists = file.read_row_group(number, use_threads=False)["tokens"].chunk(0)
            values, offsets = lists.values.to_numpy(), lists.offsets.to_pylist()
            for row in np.random.default_rng().permutation(len(lists)).tolist():
                yield values[offsets[row] : offsets[row + 1]]

    return packed(documents())


def by_hand_in_torch(data: Tokenised, *, workers: int) -> Iterable[Any]:
    from benchmarks.peers.torch import stream

    return stream(partial(row_groups_by_hand, data), workers)


def with_datasets(data: Compressed, *, workers: int, at_once: int) -> Iterable[Any]:
    import datasets

    from benchmarks.peers.torch import stream

    texts = datasets.load_dataset(
        "json", data_files=data.paths, split="train", streaming=True, cache_dir=FOLDER / "datasets"
    )
    texts = texts.shuffle(0, buffer_size=WINDOW)
    tokens = texts.map(
        lambda batch: {"ids": encode(batch["text"])}, batched=True, batch_size=at_once, remove_columns="text"
    )
    # Inside a worker of torch's, it reads only that worker's files.
    return stream(lambda *_: packed(row["ids"] for row in tokens), workers)


def read_texts(path: str) -> Iterator[str]:
    with gzip.open(path) as file:
        for line in file:
            yield json.loads(line)["text"]


def read_tokens(path: str) -> Iterator[list[int]]:
    texts = read_texts(path)
    while some := list(itertools.islice(texts, AT_ONCE)):
        yield from encode(some)


def with_grain(data: Compressed, *, workers: int) -> Iterable[Any]:
    """Grain has no reader for JSON Lines. One endless iterator, as it starts its workers again for each."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()

    class Over(grain.DatasetIterator):
        def __init__(self, elements: Iterator[Any]) -> None:
            super().__init__()
            self.elements = elements

        def __next__(self) -> Any:
            return next(self.elements)

        def get_state(self) -> dict[str, Any]:
            return {}

        def set_state(self, state: dict[str, Any]) -> None:
            """Nothing is resumed here."""

    class Texts(grain.IterDataset):
        def __init__(self, paths: list[str]) -> None:
            super().__init__()
            self.paths = paths

        def set_slice(self, share: slice, sequential_slice: bool = False) -> None:
            self.paths = self.paths[share]

        def __iter__(self) -> Any:
            return Over(ids for _ in iter(int, 1) for path in self.paths for ids in read_tokens(path))

    texts = grain.experimental.WindowShuffleIterDataset(Texts(data.paths), window_size=WINDOW, seed=0)
    tokens = texts.map(lambda ids: {"tokens": np.array(ids, np.int32)})
    rows = grain.experimental.FirstFitPackIterDataset(tokens, length_struct={"tokens": ROW}, num_packing_bins=8)
    batches = iter(rows.batch(8).mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=16)))

    def epoch() -> Iterator[Any]:
        """As many documents as the files have, to which the last batch is cut."""
        left = len(data)
        while left > 0:
            batch = next(batches)
            batch = {name.removeprefix("tokens_"): np.asarray(array) for name, array in batch.items()}
            count = len(one_for_each_document(batch))
            if count > left:
                batch = {name: np.full((left, 1), name == "segment_ids") for name in batch}
            left -= count
            yield batch

    return Epochs(epoch)


def first_tokens(batch: dict[str, np.ndarray]) -> np.ndarray:
    return batch["tokens"][(batch["positions"] == 0) & (batch["segment_ids"] > 0)]


def one_for_each_document(batch: dict[str, np.ndarray]) -> np.ndarray:
    return np.zeros(batch["segment_ids"].max(axis=1).sum(), int)


def documents_in(batch: dict[str, np.ndarray]) -> Iterator[list[int]]:
    for tokens, segments, positions in zip(batch["tokens"], batch["segment_ids"], batch["positions"]):
        for number in range(1, segments.max() + 1):
            inside = segments == number
            assert positions[inside].tolist() == list(range(inside.sum())), "the positions don't count from 0"
            yield tokens[inside].tolist()


def check_parquet(data: Tokenised, batches: list[Any]) -> None:
    import pyarrow.parquet as pq

    written = pq.read_table(data.paths)["tokens"]
    for document in documents_in(batches[0]):
        assert document == written[document[0]].as_py(), f"document {document[0]} has other tokens"


def check_text(data: Compressed, batches: list[Any]) -> None:
    texts = {text for path in data.paths for text in read_texts(path)}
    for document in documents_in(batches[0]):
        assert tokenizer().decode(document) in texts, "a document doesn't decode to any text of the files"


def from_parquet(fl: Any, data: Tokenised) -> Any:
    return fl.parquet(data.paths).shuffle().pack(ROW).batch(8)


def from_text(fl: Any, data: Compressed) -> Any:
    """The peers' workers keep their tokenizer from epoch to epoch. For feedline's, that takes `per_worker`."""
    tokenize = partial(encode_rows, fl.per_worker(tokenizer))
    return fl.jsonl(data.paths).shuffle().map(tokenize, batch=AT_ONCE).pack(ROW).batch(8)


WORKLOADS = [
    Workload(
        "parquet",
        "Parquet, 120,000 documents of about 300 tokens",
        partial(Tokenised, 120_000, 220),
        [
            feedline(from_parquet),
            Contender("plain", lambda data: Epochs(partial(row_groups_by_hand, data, 0, 1)), role="plain"),
            Contender("torch", by_hand_in_torch, imports=["torch"], best=grid(workers=[CORES])),
        ],
        [Target(2, "torch")],
        ids=first_tokens,
        check=check_parquet,
        unit="documents",
    ),
    Workload(
        "text",
        "Gzipped JSON Lines, through GPT-2's tokenizer",
        partial(Compressed, 24_000),
        [
            feedline(from_text),
            Contender(
                "datasets",
                with_datasets,
                imports=["datasets", "torch"],
                best=grid(workers=[CORES], at_once=[AT_ONCE]),
                search=grid(workers=[CORES], at_once=[64, 128, 512, 1000]),
            ),
            Contender("grain", with_grain, imports=["grain"], best=grid(workers=[CORES]), works_ahead=True),
        ],
        [Target(1)],
        ids=one_for_each_document,
        expected=lambda data: np.zeros(len(data), int),
        check=check_text,
        unit="documents",
    ),
]
