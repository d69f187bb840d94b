"""One tf.train.Example or SequenceExample, read by protobuf with no TensorFlow."""

import functools
from typing import Any

import numpy as np

from asyncpipe.core.errors import ArgumentTypeError, FormatError
from asyncpipe.formats.features import BYTES, FLOATS, INTEGERS, Feature, Features, check_features

_STORED = {FLOATS: np.float32, INTEGERS: np.int64}
_ASKED_AS = {BYTES: "bytes or str", FLOATS: "float", INTEGERS: "int"}


def parse_example(record: bytes, features: Features | None = None) -> dict[str, Any]:
    """The features of one serialised `tf.train.Example`.

    `features` is as for `read_tfrecord`. Without it every feature is given as it is stored: an
    int64 array, a float32 array or a list of bytes. A feature list of a `SequenceExample` is a
    list with one such value for each step.

    Raises `FormatError` for a record that is no Example, or does not fit `features`.

        ap.parse_example(record, {"label": int, "image": bytes})
    """
    if not isinstance(record, bytes | bytearray | memoryview):
        raise ArgumentTypeError(f"record must be bytes, not {type(record).__name__}")
    if features is not None:
        return parse_checked(bytes(record), check_features(features))
    example = _decode(bytes(record))
    parsed = {name: _stored(stored) for name, stored in sorted(example.context.entry.items())}
    for name, steps in sorted(example.lists.entry.items()):
        parsed[name] = [_stored(step) for step in steps.step]
    return parsed


def parse_checked(record: bytes, features: dict[str, Feature]) -> dict[str, Any]:
    example = _decode(record)
    present, parsed = example.context.entry, {}
    for name, feature in features.items():
        try:
            if name in present:
                parsed[name] = _value(present[name], feature)
            elif name in example.lists.entry:
                parsed[name] = [_value(step, feature) for step in example.lists.entry[name].step]
            elif feature.default is not None:
                parsed[name] = feature.fresh_default()
            else:
                names = sorted([*present, *example.lists.entry])[:30]
                raise FormatError(f"the record has only {names}. Feature(..., default=) fills gaps")
        except FormatError as error:
            raise FormatError(f"feature {name!r}: {error}") from None
    return parsed


def _stored(stored: Any, asked: str = BYTES) -> Any:
    kind = stored.WhichOneof("kind") or asked
    values = getattr(stored, kind).value
    return list(values) if kind == BYTES else np.array(values, _STORED[kind])


def _value(stored: Any, feature: Feature) -> Any:
    kind = stored.WhichOneof("kind")
    if kind not in (feature.kind, None):
        raise FormatError(f"it is stored as {kind}, so ask for {_ASKED_AS[kind]}")
    values = getattr(stored, feature.kind).value
    if feature.plain and not feature.shape and len(values) == 1 and feature.dtype.kind != "b":
        return values[0]
    if not values and feature.default is not None and not feature.fits(0):
        return feature.fresh_default()
    return feature.value(_stored(stored, feature.kind))


def _decode(record: bytes) -> Any:
    message, decode_error = schema()
    try:
        return message.FromString(record)
    except decode_error:
        raise FormatError("the record is not a tf.train.Example") from None


@functools.cache
def schema() -> tuple[Any, type[Exception]]:
    """The message class, in a pool of its own so that it cannot clash with TensorFlow's.

    An Example is, on the wire, a SequenceExample with no feature lists.
    """
    from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

    field: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def define(parent: Any, name: str, many: bool = False, /, **fields: int | str) -> Any:
        defined = parent.add(name=name)
        for number, (key, kind) in enumerate(fields.items(), 1):
            label = field.LABEL_REPEATED if many else field.LABEL_OPTIONAL
            typed = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            defined.field.add(name=key, number=number, label=label, **typed)
        return defined

    top = file.message_type
    define(top, "Bytes", True, value=field.TYPE_BYTES)
    define(top, "Floats", True, value=field.TYPE_FLOAT)
    define(top, "Integers", True, value=field.TYPE_INT64)
    feature = define(top, "Feature", bytes_list="Bytes", float_list="Floats", int64_list="Integers")
    feature.oneof_decl.add(name="kind")
    for choice in feature.field:
        choice.oneof_index = 0
    define(top, "Steps", True, step="Feature")
    for name, value in (("Context", "Feature"), ("Lists", "Steps")):
        mapping = define(top, name, True, entry="EntryEntry")
        entry = define(mapping.nested_type, "EntryEntry", key=field.TYPE_STRING, value=value)
        entry.options.map_entry = True
    define(top, "Example", context="Context", lists="Lists")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(
        pool.FindMessageTypeByName("Example")
    ), message.DecodeError
