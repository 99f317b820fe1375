"""Tables whose rows travel as columns. Plain lists say what each batch must hold, and `workers=0` in which order."""

import itertools
import random
from dataclasses import dataclass
from typing import Any

import feedline as fl
from soak import files
from soak.cases import Case, Epoch, Setting, any_workers, epochs_of, loader_options

_WRITERS = {"parquet": files.parquet, "csv": files.delimited, "jsonl": files.json_lines}
_DOCUMENT = 100  # a token is its row's id times this, plus its place


def _tokens(number: int) -> list[int]:
    return [number * _DOCUMENT + place for place in range(1 + number * 7 % 23)]


def _is_kept(row: Any) -> bool:
    return row["id"] % 3 != 1


def _packed(documents: list[list[int]], length: int, split: str) -> list[list[list[int]]]:
    """The segments of each row."""
    rows: list[list[list[int]]] = [[]]
    for document in documents:
        if split == "long" and length - sum(map(len, rows[-1])) < len(document) <= length:
            rows.append([])
        while document:
            if not (room := length - sum(map(len, rows[-1]))):
                rows.append([])
                continue
            rows[-1].append(document[:room])
            document = document[room:]
    return [row for row in rows if row]


@dataclass
class Table(Case):
    format: str
    sizes: list[int]  # the rows of each file
    shuffle_bytes: int | None  # None for no shuffle
    filtered: bool
    mapped: bool  # which takes the rows out of their columns
    pack: tuple[int, str] | None
    batch: int

    def _row(self, number: int) -> dict[str, Any]:
        row = {"id": number, "weight": number + 0.5, "text": f'row "{number}",' + "é\n" * (number % 3) + "end"}
        return row if self.format == "csv" else {**row, "tokens": _tokens(number)}

    def _pipeline(self) -> fl.Pipeline:
        columns = ["tokens"] if self.pack else list(self._row(0))
        options = {"shuffle_bytes": self.shuffle_bytes} if self.shuffle_bytes else {}
        rows = getattr(fl, self.format)(self.folder / f"*.{self.format}", columns, **options)
        if self.shuffle_bytes:
            rows = rows.shuffle()
        if self.filtered:
            rows = rows.filter(_is_kept)
        if self.mapped:
            rows = rows.map(lambda row: dict(row))
        if self.pack:
            return rows.pack(self.pack[0], pad=-1, split=self.pack[1]).batch(self.batch)
        return rows.batch(self.batch, pad=-1)

    def loader(self) -> fl.Loader:
        return fl.Loader(self._pipeline(), **self.options)

    def write_files(self) -> None:
        numbers = itertools.count()
        for place, size in enumerate(self.sizes):
            rows = [self._row(next(numbers)) for _ in range(size)]
            (self.folder / f"{place}.{self.format}").write_bytes(_WRITERS[self.format](rows))

    def expected(self) -> list[Epoch]:
        options = {name: self.options[name] for name in ("seed", "max_errors")}
        with fl.Loader(self._pipeline(), workers=0, **options) as loader:
            return epochs_of(loader, self.epochs, self._check_packed if self.pack else self._check_rows)

    def _check_order(self, found: list[int]) -> None:
        wanted = [number for number in range(sum(self.sizes)) if not self.filtered or _is_kept({"id": number})]
        assert (sorted(found) if self.shuffle_bytes else found) == wanted, f"the rows came as {found}"

    def _check_rows(self, batches: list[Any]) -> None:
        self._check_order([number for batch in batches for number in batch["id"].tolist()])
        assert all(len(batch["id"]) == self.batch for batch in batches[:-1]), "a batch is short"
        for batch in batches:
            rows = [self._row(number) for number in batch["id"].tolist()]
            wanted = {name: [row[name] for row in rows] for name in rows[0]}
            if "tokens" in wanted:
                longest = max(map(len, wanted["tokens"]))
                wanted["tokens"] = [tokens + [-1] * (longest - len(tokens)) for tokens in wanted["tokens"]]
            found = {name: column if isinstance(column, list) else column.tolist() for name, column in batch.items()}
            assert found == wanted, f"a batch should be {wanted}, but is {found}"

    def _check_packed(self, batches: list[Any]) -> None:
        assert self.pack is not None
        found = {name: [row for batch in batches for row in batch[name].tolist()] for name in batches[0]}
        order = [token // _DOCUMENT for row in found["tokens"] for token in row if token % _DOCUMENT == 0]
        self._check_order(order)
        wanted: dict[str, list[list[int]]] = {"tokens": [], "segment_ids": [], "positions": []}
        for row in _packed(list(map(_tokens, order)), *self.pack):
            cells = [(token, 1 + n, place) for n, segment in enumerate(row) for place, token in enumerate(segment)]
            cells += [(-1, 0, 0)] * (self.pack[0] - len(cells))
            for rows, values in zip(wanted.values(), zip(*cells)):
                rows.append(list(values))
        assert found == wanted, f"the packed rows should be {wanted}, but are {found}"


def generate(rng: random.Random, setting: Setting) -> Case:
    format = rng.choice(["parquet", "parquet", "csv", "jsonl"])
    pack = None
    if format != "csv" and rng.random() < 0.5:
        pack = rng.choice([8, 32, 100]), rng.choice(["long", "any"])
    return Table(
        setting.folder,
        loader_options(rng, setting, any_workers(rng)),
        epochs=rng.randint(1, 3),
        format=format,
        sizes=[rng.choice([3, 40, 150]) for _ in range(rng.randint(1, 5))],
        shuffle_bytes=rng.choice([None, 1, 20_000, 1 << 28]),
        filtered=not pack and rng.random() < 0.3,
        mapped=rng.random() < 0.3,
        pack=pack,
        batch=rng.choice([3, 8, 32]),
    )
