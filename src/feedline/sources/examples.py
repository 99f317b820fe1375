"""`tf.train.Example` messages become the columns that the user declared."""

import types
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.sources.messages import DTYPES, entries, flattened, message_class
from feedline.sources.rows import LARGE, Column
from feedline.sources.windows import Malformed

_LISTS = {bytes: "bytes_list", str: "bytes_list", float: "float_list", int: "int64_list"}
_TYPES = {"bytes_list": "bytes", "float_list": "float", "int64_list": "int"}
_FEW = 16  # records that are fewer, or large for each feature, are quicker parsed singly


class Feature(NamedTuple):
    name: str
    kind: type
    many: bool
    optional: bool

    @classmethod
    def declared(cls, name: str, annotation: Any) -> "Feature":
        is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
        choices = typing.get_args(annotation) if is_union else [annotation]
        wanted = [choice for choice in choices if choice is not types.NoneType]
        for kind in _LISTS:
            if isinstance(name, str) and wanted in ([kind], [types.GenericAlias(list, kind)]):
                return cls(name, kind, wanted != [kind], is_union)
        raise TypeError(
            f"features[{name!r}] must be bytes, str, int or float, a list of one such as list[float], "
            f"or any of these `| None`, not {annotation!r}"
        )

    def value(self, found: Any) -> Any:
        """This feature of one example, from the example's map of them."""
        if self.name not in found:
            if self.optional:
                return None
            raise Malformed(
                f"it has no feature {self.name!r}, only {sorted(found)}. If it may be missing, declare it `| None`."
            )
        stored = found[self.name].WhichOneof("kind") or _LISTS[self.kind]
        if stored != _LISTS[self.kind]:
            raise Malformed(f"its feature {self.name!r} holds {_TYPES[stored]}, not {self.kind.__name__}")
        values = getattr(found[self.name], stored).value[:]
        if not self.many and len(values) != 1:
            if self.optional and not values:
                return None
            raise Malformed(
                f"its feature {self.name!r} has {len(values)} values, not one. "
                f"Declare it as list[{self.kind.__name__}]."
            )
        return self.typed(values) if self.many else self.typed(values)[0]

    def column(self, stored: list[bytes]) -> Column | None:
        """This feature of many examples, from its message in each."""
        found = flattened(stored, _LISTS[self.kind])
        if found is None:
            return None
        values, counts = found
        if self.kind is str:
            values = self.typed(values)
        if not self.many:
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


def _feature_map(payload: bytes) -> Any:
    try:
        return message_class("Example").FromString(payload).features.feature
    except Exception as error:
        raise Malformed("it is not a tf.train.Example. To get its bytes, leave out features=.") from error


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
        rows = [[feature.value(found) for feature in self.features] for found in map(_feature_map, payloads)]
        return {feature.name: list(column) for feature, column in zip(self.features, zip(*rows))}

    def _parse_together(self, payloads: list[bytes]) -> dict[str, Column] | None:
        """None if anything is missing or amiss: the examples are then parsed singly, which says what."""
        stored = entries(payloads, [feature.name for feature in self.features])
        if stored is None:
            return None
        columns = {feature.name: feature.column(values) for feature, values in zip(self.features, stored)}
        return None if any(column is None for column in columns.values()) else typing.cast(Any, columns)
