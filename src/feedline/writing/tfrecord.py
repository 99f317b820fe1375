"""Shards as TFRecord files of `tf.train.Example`s, with a feature for each leaf that is not None.

An array is a list of its numbers, or if it is `Leaf.is_raw`, its bytes. With two axes or more it has a second feature
for its shape. An Example's floats have 32 bits, so one of 64 is stored twice: rounded for TensorFlow, and as its bytes.
"""

import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.plan.pipeline import Pipeline
from feedline.sources.index_file import Entry, RecordCounter
from feedline.sources.messages import message_class
from feedline.sources.tfrecord import framed, tfrecord
from feedline.writing.formats import SHAPE, Contents, ShardFormat, expect_distinct
from feedline.writing.layout import Column, Layout, Leaf, named_leaves

_EXACT = ".float64"  # after a leaf's name: the feature with the bytes of its floats


class TFRecordShards(ShardFormat):
    name = "tfrecord"

    def encode(self, file: str, columns: Sequence[Column], positions: Sequence[int]) -> tuple[Contents, Entry]:
        expect_distinct(feature for name, leaf, _ in columns for feature in _features(name, leaf))
        records, counter = [], RecordCounter()
        for row in range(len(positions)):
            example = message_class("Example")()
            for name, leaf, values in columns:
                if values[row] is not None:
                    _add(example.features.feature, name, leaf, values[row])
            records.append(framed(example.SerializeToString(deterministic=True)))
            counter.add(records[-1])
        contents = b"".join(records)
        return contents, counter.entry(file, self.name, len(contents))

    def source(self, files: list[str], layout: Layout, largest: int, **options: Any) -> Pipeline:
        declared = {}
        for name, leaf in named_leaves(layout):
            for feature, kind in _features(name, leaf).items():
                declared[feature] = types.GenericAlias(list, kind) | None
        return tfrecord(files, declared, max_record_bytes=largest, **options)

    def value(self, row: Mapping[str, Any], name: str, leaf: Leaf) -> Any:
        stored = row[name]
        if stored is None:
            return None
        if _is_float64(leaf):
            [stored] = row[name + _EXACT] or [b""]  # a shard with only empty lists didn't know their type
        elif leaf.is_raw or not (leaf.is_numeric or leaf.ndim):
            [stored] = stored
        return leaf.restored(stored, row[name + SHAPE] if leaf.ndim > 1 else None)


def _is_float64(leaf: Leaf) -> bool:
    return leaf.is_numeric and np.dtype(leaf.dtype).name == "float64"


def _features(name: str, leaf: Leaf) -> dict[str, type]:
    """The features that hold a leaf, with the type of their values."""
    features: dict[str, type] = {name: bytes}
    if leaf.dtype in ("str", "json"):
        features[name] = str
    elif leaf.is_numeric and not leaf.is_raw:
        features[name] = float if np.dtype(leaf.dtype).kind == "f" else int
    if _is_float64(leaf):
        features[name + _EXACT] = bytes
    if leaf.ndim > 1:
        features[name + SHAPE] = int
    return features


def _add(features: Any, name: str, leaf: Leaf, value: Any) -> None:
    """Puts one value into an Example's map of features."""
    if not leaf.dtype:  # an empty list, which may have any type in other shards
        features[name].Clear()
        return
    if not leaf.is_numeric:
        texts = leaf.texts(value) if leaf.ndim else [value]
        encoded = [text.encode() if isinstance(text, str) else bytes(text) for text in texts]
        features[name].bytes_list.value.extend(encoded)
        return
    array = np.asarray(value, leaf.dtype)
    if leaf.is_raw:
        features[name].bytes_list.value.append(array.tobytes())
    elif array.dtype.kind == "f":
        features[name].float_list.value.extend(array.ravel().tolist())
    else:
        features[name].int64_list.value.extend(array.astype(np.int64).ravel().tolist())
    if _is_float64(leaf):
        features[name + _EXACT].bytes_list.value.append(array.tobytes())
    if leaf.ndim > 1:
        features[name + SHAPE].int64_list.value.extend(array.shape)
