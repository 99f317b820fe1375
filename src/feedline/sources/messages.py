"""The protobuf messages of `tf.train.Example`, and a way to parse many of them with a few calls.

Reaching into a message from Python costs far more than parsing it. But protobuf merges messages that are laid end to
end, so under a schema that repeats only the innermost fields, a whole batch parses into flat lists. A mark is laid
after each message to tell where its values end. That is six times as quick for a record of 40 numbers, three times for
one of 128 tokens, and 1.4 times for a small image with its label.
"""

import functools
import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import require

DTYPES = {"float_list": np.float32, "int64_list": np.int64}

_KINDS = {"bytes_list": "TYPE_BYTES", "float_list": "TYPE_FLOAT", "int64_list": "TYPE_INT64"}
# Data that happens to equal its mark only makes the marks too many, which is noticed.
_MARKS: dict[str, Any] = {"bytes_list": b"\xff", "float_list": -1.2345678 * 2**-100, "int64_list": -0x5BD1E995_27D4EB2F}
_MARK_KEY = b"\xff"  # a real key is UTF-8


@functools.cache
def _pool() -> Any:
    """One of our own, so that it can't clash with TensorFlow's and needs no generated code."""
    descriptors = require("google.protobuf.descriptor_pb2", "tfrecord")
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    add, repeated = file.message_type.add, {"label": "LABEL_REPEATED"}
    for name, kind in _KINDS.items():
        add(name=name, field=[{"name": "value", "number": 1, "type": kind, **repeated}])
    lists = [{"name": name, "number": number, "type_name": name} for number, name in enumerate(_KINDS, 1)]
    add(name="Feature", field=[{**field, "oneof_index": 0} for field in lists], oneof_decl=[{"name": "kind"}])
    add(name="FeatureList", field=[{"name": "feature", "number": 1, "type_name": "Feature", **repeated}])
    key, value = {"name": "key", "number": 1}, {"name": "value", "number": 2}
    for name, field_name in ("Feature", "feature"), ("FeatureList", "feature_list"):
        entry = [{**key, "type": "TYPE_STRING"}, {**value, "type_name": name}]
        add(
            name=f"{name}s",
            field=[{"name": field_name, "number": 1, "type_name": f"{name}Entry", **repeated}],
            nested_type=[{"name": f"{name}Entry", "field": entry, "options": {"map_entry": True}}],
        )
    # This also parses a SequenceExample, whose context is stored as an Example's features are.
    add(
        name="Example",
        field=[
            {"name": "features", "number": 1, "type_name": "Features"},
            {"name": "feature_lists", "number": 2, "type_name": "FeatureLists"},
        ],
    )

    add(name="FlatFeature", field=lists)
    add(name="FlatEntry", field=[{**field, "type": "TYPE_BYTES", **repeated} for field in (key, value)])
    add(name="FlatFeatures", field=[{"name": "feature", "number": 1, "type_name": "FlatEntry"}])
    add(name="FlatExample", field=[{"name": "features", "number": 1, "type_name": "FlatFeatures"}])
    pool = require("google.protobuf.descriptor_pool", "tfrecord").DescriptorPool()
    pool.Add(file)
    return pool


@functools.cache
def message_class(name: str) -> Any:
    return require("google.protobuf.message_factory", "tfrecord").GetMessageClass(_pool().FindMessageTypeByName(name))


@functools.cache
def _mark(kind: str | None) -> Any:
    if kind is None:
        entry = {"key": [_MARK_KEY], "value": [_MARK_KEY]}
        return message_class("FlatExample")(features={"feature": entry}).SerializeToString()
    return message_class("FlatFeature")(**{kind: {"value": [_MARKS[kind]]}}).SerializeToString()


def _merged(name: str, messages: list[bytes], mark: bytes) -> Any:
    try:
        return message_class(name).FromString(mark.join([*messages, b""]))
    except require("google.protobuf.message", "tfrecord").DecodeError:
        return None


def entries(examples: list[bytes], names: list[str]) -> list[list[bytes]] | None:
    """For each name, its Feature message in each example. None unless each example has each name once."""
    if (merged := _merged("FlatExample", examples, _mark(None))) is None:
        return None
    keys, values = merged.features.feature.key[:], merged.features.feature.value[:]
    wanted, count = [*(name.encode() for name in names), _MARK_KEY], len(examples)
    if len(keys) != len(values) or keys.count(_MARK_KEY) != count:
        return None
    first = {key: place for place, key in enumerate(keys[: keys.index(_MARK_KEY) + 1])}
    if keys == list(first) * count and all(key in first for key in wanted):
        *stored, marks = (values[first[key] :: len(first)] for key in wanted)
    elif (places := _places(keys, wanted, count)) is not None:
        *stored, marks = (list(map(values.__getitem__, column)) for column in places.T.tolist())
    else:
        return None
    return stored if marks == [_MARK_KEY] * count else None


def _places(keys: list[bytes], wanted: list[bytes], count: int) -> NDArray[np.intp] | None:
    """Where each example has each wanted key, for the writers that put the keys of each in another order."""
    numbers = dict(zip(wanted, itertools.count()))
    found = np.fromiter(map(numbers.get, keys, itertools.repeat(-1)), np.int32, len(keys))
    kept = np.flatnonzero(found >= 0)
    if len(kept) != count * len(wanted):
        return None
    places = kept.reshape(count, -1)
    ordered = np.take_along_axis(places, found[places].argsort(), 1)
    is_sound = (found[ordered] == np.arange(len(wanted))).all() and (ordered[:, -1] == places[:, -1]).all()
    return ordered if is_sound else None


def flattened(features: list[bytes], kind: str) -> tuple[Any, NDArray[np.intp]] | None:
    """The values of these Feature messages, and how many each has. None unless they are all of this kind."""
    merged = _merged("FlatFeature", features, _mark(kind))
    if merged is None or len(merged.ListFields()) != 1:
        return None
    stored, count = getattr(merged, kind).value, len(features)
    if kind in DTYPES:
        values: Any = np.asarray(stored, DTYPES[kind])
        is_mark = values == DTYPES[kind](_MARKS[kind])
    else:
        values = stored[:]
        if len(values) == 2 * count and values[1::2] == [_MARKS[kind]] * count and _MARKS[kind] not in values[::2]:
            return values[::2], np.ones(count, np.intp)
        is_mark = np.fromiter(map(_MARKS[kind].__eq__, values), np.bool_, len(values))
    ends = np.flatnonzero(is_mark)
    if len(ends) != count:
        return None
    counts = ends.copy()
    counts[1:] -= ends[:-1] + 1
    return values[~is_mark] if kind in DTYPES else list(itertools.compress(values, (~is_mark).tolist())), counts
