"""`tf.train.Example` and `SequenceExample` messages become the columns that the user declared.

Many small records are parsed together, by `messages.py`. Large ones are parsed singly, and so is any batch in which
something is amiss, as only that can say which record is at fault.
"""

import types
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.sources.byte_views import Malformed
from feedline.sources.messages import DTYPES, entries, flattened, message_class
from feedline.sources.rows import LARGE, Column

_LISTS = {bytes: "bytes_list", str: "bytes_list", float: "float_list", int: "int64_list"}
_TYPES = {"bytes_list": "bytes", "float_list": "float", "int64_list": "int"}
_FEW = 16  # records that are fewer, or large for each feature, are quicker parsed singly
_EMPTY_BYTES = 4  # of a SequenceExample with an empty context and no feature lists
_NO_EXAMPLE = "it is not a tf.train.Example. To get its bytes, leave out features=."


class Feature(NamedTuple):
    name: str
    kind: type
    depth: int  # 0 for one value, 1 for a list, 2 for a SequenceExample's feature list, which has a list for each step
    optional: bool

    @classmethod
    def declared(cls, name: str, annotation: Any) -> "Feature":
        is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
        choices = typing.get_args(annotation) if is_union else [annotation]
        wanted = [choice for choice in choices if choice is not types.NoneType]
        for kind in _LISTS:
            listed = types.GenericAlias(list, kind)
            for depth, form in enumerate([kind, listed, types.GenericAlias(list, listed)]):
                if isinstance(name, str) and wanted == [form]:
                    return cls(name, kind, depth, is_union)
        raise TypeError(
            f"features[{name!r}] must be bytes, str, int or float, a list of one such as list[float], a list of "
            f"lists for a SequenceExample, or any of these `| None`, not {annotation!r}"
        )

    def value(self, example: Any, found: Any) -> Any:
        """This feature of one example. `found` is the example's map of features, which is slow to reach."""
        if self.depth == 2:
            return self._steps(example)
        if self.name not in found:
            return self._missing(example)
        values = self._stored(found[self.name])
        if self.depth == 1:
            return self.typed(values)
        if len(values) == 1:
            return self.typed(values)[0]
        if self.optional and not values:
            return None
        raise Malformed(
            f"its feature {self.name!r} has {len(values)} values, not one. Declare it as list[{self.kind.__name__}]."
        )

    def _steps(self, example: Any) -> Any:
        """Numbers come as one array of (steps, values), unless the steps differ in length."""
        found = example.feature_lists.feature_list
        if self.name not in found:
            return self._missing(example)
        steps = list(map(self._stored, found[self.name].feature))
        lengths = set(map(len, steps))
        if _LISTS[self.kind] in DTYPES and len(lengths) <= 1:
            return np.reshape(self.typed(steps), (len(steps), max(lengths, default=0)))
        return list(map(self.typed, steps))

    def _stored(self, feature: Any) -> Any:
        stored = feature.WhichOneof("kind") or _LISTS[self.kind]
        if stored != _LISTS[self.kind]:
            raise Malformed(f"its feature {self.name!r} holds {_TYPES[stored]}, not {self.kind.__name__}")
        return getattr(feature, stored).value[:]

    def _missing(self, example: Any) -> Any:
        features, lists, kind = example.features.feature, example.feature_lists.feature_list, self.kind.__name__
        if self.name in lists:
            raise Malformed(
                f"it is a SequenceExample, and {self.name!r} is one of its feature lists, with a list for each step. "
                f"Declare it as list[list[{kind}]]."
            )
        if self.name in features:
            raise Malformed(
                f"its feature {self.name!r} is not a feature list of a SequenceExample. Declare it as list[{kind}]."
            )
        if not features and not lists and example.ByteSize() > _EMPTY_BYTES:
            raise Malformed(_NO_EXAMPLE)  # protobuf parses any other message as one with unknown fields
        if self.optional:
            return None
        others = f" and the feature lists {sorted(lists)} of a SequenceExample" if lists else ""
        raise Malformed(
            f"it has no feature {self.name!r}, only {sorted(features)}{others}. "
            "If it may be missing, declare it `| None`."
        )

    def column(self, stored: list[bytes]) -> Column | None:
        """This feature of many examples, from its message in each."""
        found = flattened(stored, _LISTS[self.kind])
        if found is None:
            return None
        values, counts = found
        if self.kind is str:
            values = self.typed(values)
        if self.depth == 0:
            return values if len(values) == len(counts) and counts.all() else None
        if isinstance(values, np.ndarray) and counts.min() == counts.max():
            return values.reshape(len(counts), counts[0])
        return [values[end - count : end] for end, count in zip(counts.cumsum().tolist(), counts.tolist())]

    def typed(self, values: Any) -> Column:
        if dtype := DTYPES.get(_LISTS[self.kind]):
            return np.array(values, dtype)
        try:
            return values if self.kind is bytes else list(map(bytes.decode, values))
        except UnicodeDecodeError:
            raise Malformed(f"its feature {self.name!r} is not UTF-8 text. Declare it as bytes.") from None


def _example(payload: bytes) -> Any:
    try:
        return message_class("Example").FromString(payload)
    except Exception as error:
        raise Malformed(_NO_EXAMPLE) from error


class Features:
    def __init__(self, declared: Mapping[str, Any]) -> None:
        if not isinstance(declared, Mapping) or not declared:
            raise TypeError(f'features must be a dict such as {{"image": bytes, "label": int}}, not {declared!r}')
        self.features = [Feature.declared(name, annotation) for name, annotation in declared.items()]
        message_class("Example")

    def parse(self, payloads: list[bytes]) -> dict[str, Column]:
        if len(payloads) >= _FEW and sum(map(len, payloads)) < LARGE * len(payloads) * len(self.features):
            columns = self._parse_together(payloads)
            if columns is not None:
                return columns
        rows = []
        for example in map(_example, payloads):
            found = example.features.feature
            rows.append([feature.value(example, found) for feature in self.features])
        return {feature.name: list(column) for feature, column in zip(self.features, zip(*rows))}

    def _parse_together(self, payloads: list[bytes]) -> dict[str, Column] | None:
        """None if anything is missing or amiss: the examples are then parsed singly, which says what."""
        if any(feature.depth == 2 for feature in self.features):
            return None
        stored = entries(payloads, [feature.name for feature in self.features])
        if stored is None:
            return None
        columns = {feature.name: feature.column(values) for feature, values in zip(self.features, stored)}
        return None if any(column is None for column in columns.values()) else typing.cast(Any, columns)
