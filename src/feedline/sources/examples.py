"""`tf.train.Example` messages, parsed by protobuf into the columns that the user declared."""

import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import require
from feedline.sources.rows import Column
from feedline.sources.windows import Malformed

_LISTS = {bytes: "bytes_list", str: "bytes_list", float: "float_list", int: "int64_list"}
_TYPES = {"bytes_list": "bytes", "float_list": "float", "int64_list": "int"}
_DTYPES = {float: np.float32, int: np.int64}


@functools.cache
def _example_class() -> Any:
    """Built in a pool of its own, so that it can't clash with TensorFlow's and needs no generated code."""
    descriptors = require("google.protobuf.descriptor_pb2", "tfrecord")
    field = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    for number, (name, kind) in enumerate(zip(_TYPES, (field.TYPE_BYTES, field.TYPE_FLOAT, field.TYPE_INT64)), 1):
        file.message_type.add(name=name).field.add(name="value", number=1, type=kind, label=field.LABEL_REPEATED)
        feature.field.add(name=name, number=number, type_name=f".{name}", oneof_index=0)
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type=field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name=".Feature")
    features.field.add(name="feature", number=1, type_name=".Features.FeatureEntry", label=field.LABEL_REPEATED)
    file.message_type.add(name="Example").field.add(name="features", number=1, type_name=".Features")
    pool = require("google.protobuf.descriptor_pool", "tfrecord").DescriptorPool()
    pool.Add(file)
    return require("google.protobuf.message_factory", "tfrecord").GetMessageClass(pool.FindMessageTypeByName("Example"))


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

    def typed(self, values: list[Any]) -> Column:
        if self.kind in _DTYPES:
            return np.array(values, _DTYPES[self.kind])
        try:
            return values if self.kind is bytes else list(map(bytes.decode, values))
        except UnicodeDecodeError:
            raise Malformed(f"its feature {self.name!r} is not UTF-8 text. Declare it as bytes.") from None


class Features:
    def __init__(self, declared: Mapping[str, Any]) -> None:
        if not isinstance(declared, Mapping) or not declared:
            raise TypeError(f'features must be a dict such as {{"image": bytes, "label": int}}, not {declared!r}')
        self.features = [Feature.declared(name, annotation) for name, annotation in declared.items()]
        _example_class()

    def parse(self, payloads: list[bytes]) -> dict[str, Column]:
        parse = _example_class().FromString
        try:
            maps = [parse(payload).features.feature for payload in payloads]
        except Exception as error:
            raise Malformed("it is not a tf.train.Example. To get its bytes, leave out features=.") from error
        return {feature.name: list(map(feature.value, maps)) for feature in self.features}
