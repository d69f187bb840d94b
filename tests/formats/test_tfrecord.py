import random
import struct
import zlib

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.core.errors import FormatError, PipelineError
from asyncpipe.formats import example_bulk
from asyncpipe.formats.features import check_features
from asyncpipe.formats.tfrecord import TFRecord
from tests.formats.support import (
    check_any_cut,
    comparable,
    example_of,
    faults,
    field,
    masked_crc,
    parse,
    records,
    tfrecord_of,
)

FEATURES = {
    "label": int,
    "score": float,
    "flag": bool,
    "text": str,
    "blob": bytes,
    "small": np.uint8,
    "grid": ap.Feature(np.float64, shape=(2, 2)),
    "tokens": ap.Feature(np.int32, shape=(None,)),
    "wide": ap.Feature(np.float32, shape=(20,)),
    "boxes": ap.Feature(np.float32, shape=(None, 2)),
    "tags": ap.Feature(str, shape=(None,)),
    "rare": ap.Feature(int, shape=(2,), default=-1),
}


def random_example(rng):
    """A serialised Example, and what FEATURES should make of it."""

    def floats(count):
        return [rng.randrange(-99, 99) / 4 for _ in range(count)]

    stored = {
        "label": (int, [rng.choice([0, 127, 128, -1, 2**63 - 1, -(2**63)])]),
        "score": (float, floats(1)),
        "flag": (int, [rng.randrange(2)]),
        "text": (bytes, ["é".encode() * rng.randrange(100)]),
        "blob": (bytes, [rng.randbytes(rng.randrange(3))]),
        "small": (int, [rng.randrange(256)]),
        "grid": (float, floats(4)),
        "tokens": (int, [rng.randrange(-5, 70000) for _ in range(rng.randrange(4))]),
        "wide": (float, floats(20)),
        "boxes": (float, floats(2 * rng.randrange(3))),
        "tags": (bytes, [b"tag"] * rng.randrange(3)),
        "other": (bytes, [b"not asked for"]),
        **rng.choice([{}, {"rare": (int, [1, 2])}]),
    }
    values = {name: values for name, (_, values) in stored.items()}
    expected = {name: values[name][0] for name in ("label", "score", "flag", "blob")} | {
        "text": values["text"][0].decode(),
        "small": np.uint8(values["small"][0]),
        "grid": np.reshape(values["grid"], (2, 2)),
        "tokens": np.array(values["tokens"], np.int32),
        "wide": np.array(values["wide"], np.float32),
        "boxes": np.array(values["boxes"], np.float32).reshape(-1, 2),
        "tags": ["tag"] * len(values["tags"]),
        "rare": np.array(values.get("rare", [-1, -1])),
    }
    shuffled = dict(rng.sample(list(stored.items()), len(stored)))
    return example_of(shuffled), comparable(expected)


def in_bulk(payloads, features):
    stops = np.cumsum([len(payload) for payload in payloads])
    starts = np.concatenate(([0], stops[:-1]))
    block = example_bulk.parse(b"".join(payloads), starts, stops, check_features(features))
    return block and block.rows()


@pytest.mark.parametrize("seed", range(3))
def test_records_do_not_depend_on_blocks(seed):
    rng = random.Random(seed)
    payloads = [rng.randbytes(rng.choice([0, 1, 20, 260])) for _ in range(10)]
    assert records(check_any_cut(TFRecord(None), tfrecord_of(payloads), rng)) == payloads


@pytest.mark.parametrize("seed", range(5))
def test_both_parsers_give_the_features(seed):
    rng = random.Random(seed)
    payloads, expected = map(list, zip(*(random_example(rng) for _ in range(50)), strict=True))
    assert comparable([ap.parse_example(payload, FEATURES) for payload in payloads]) == expected
    assert comparable(in_bulk(payloads, FEATURES)) == expected


def test_examples_do_not_depend_on_blocks():
    rng = random.Random(0)
    payloads = [example_of({"n": (int, [i] * (i % 3))}) for i in range(70)]
    payloads[60] = example_of({"n": (float, [1.0])})
    form = TFRecord({"n": ap.Feature(int, shape=(None,))})
    events = check_any_cut(form, tfrecord_of(payloads), rng, every=97)
    assert len(records(events)) == 69
    assert "stored as float_list" in events[60].cause


def test_the_bulk_parser_agrees_with_protobuf_or_gives_up():
    rng, agreed = random.Random(0), 0
    features = {"a": ap.Feature(int, (None,)), "b": ap.Feature(bytes, default=b""), "c": float}
    good = example_of({"a": (int, [1, 300]), "b": (bytes, [b"xy"]), "c": (float, [2.0])})
    for _ in range(1500):
        changed = bytearray(good)
        changed[rng.randrange(len(good))] = rng.choice([0, 1, 2, 8, 10, 18, 26, 97, 98, 127])
        if (rows := in_bulk([good, bytes(changed), good], features)) is not None:
            assert comparable(rows[1]) == comparable(ap.parse_example(changed, features))
            agreed += 1
    assert 100 < agreed < 1400


def test_numbers_that_are_not_packed(write):
    unpacked = field(1, field(1, field(1, b"n") + field(2, field(3, b"\x08\x01\x08\x02"))))
    pipe = ap.read_tfrecord(
        write(tfrecord_of([unpacked] * 50)), features={"n": ap.Feature(int, [2])}
    )
    assert [row["n"].tolist() for row in pipe] == [[1, 2]] * 50


def test_defaults_are_not_shared():
    features = {"n": ap.Feature(int, (2,), default=[1, 2])}
    ap.parse_example(b"", features)["n"][0] = 9
    assert ap.parse_example(b"", features)["n"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"lable": int}, r"'lable': the record has only \['label', 'pair', 'raw'\]"),
        ({"label": float}, "stored as int64_list, so ask for int"),
        ({"label": np.int8}, "int8 cannot hold 300"),
        ({"pair": float}, r"2 values.*shape=\(None,\)"),
        ({"raw": str}, "not UTF-8"),
    ],
)
def test_a_feature_that_does_not_fit(write, features, message):
    payload = example_of(
        {"label": (int, [300]), "pair": (float, [1, 2]), "raw": (bytes, [b"\xff"])}
    )
    assert in_bulk([payload] * 3, features) is None
    with pytest.raises(FormatError, match=f"a.tfrecord, offset 0: .*{message}"):
        list(ap.read_tfrecord(write(tfrecord_of([payload]), "a.tfrecord"), features=features))


@pytest.mark.parametrize(
    "build",
    [
        lambda: ap.read_tfrecord("a", features=["label"]),
        lambda: ap.read_tfrecord("a", features={}),
        lambda: ap.read_tfrecord("a", features={"label": list}),
        lambda: ap.Feature(int, shape=3),
        lambda: ap.Feature(int, shape=(3, None)),
        lambda: ap.Feature(int, default=0.5),
        lambda: ap.Feature(int, (3,), default=[1, 2]),
        lambda: ap.Feature(bytes, default=1),
        lambda: ap.parse_example("text"),
        lambda: ap.parse_example(b"\xff\xff"),
    ],
)
def test_bad_arguments(build):
    with pytest.raises(PipelineError):
        build()


def test_every_changed_byte_is_found_and_skipping_advances():
    payloads = [b"record %d" % i for i in range(8)]
    data = tfrecord_of(payloads)
    for at in range(len(data)):
        damaged = bytearray(data)
        damaged[at] ^= 4
        events, (index, within) = parse(TFRecord(None), bytes(damaged)), divmod(at, 24)
        assert [(f.offset, f.last) for f in faults(events)] == [(24 * index, within < 12)]
        assert records(events) == payloads[:index] + (payloads[index + 1 :] if within >= 12 else [])


def test_a_cut_inside_a_record_is_a_fault():
    payloads = [b"record %d" % i for i in range(8)]
    for size in range(8 * 24):
        events = parse(TFRecord(None), tfrecord_of(payloads)[:size])
        assert records(events) == payloads[: size // 24]
        assert len(faults(events)) == (size % 24 > 0)


def test_a_length_that_claims_terabytes(write):
    length = struct.pack("<Q", 1 << 42)
    with pytest.raises(FormatError, match=r"4,398,046,511,104 bytes .*max_record_size"):
        list(ap.read_tfrecord(write(length + masked_crc(length) + b"x")))


def test_only_the_oversized_record_is_skipped():
    data = tfrecord_of([b"a", b"b" * 41, b"c" * 40])
    events = check_any_cut(TFRecord(None), data, random.Random(0), limit=40)
    assert records(events) == [b"a", b"c" * 40]


def test_a_length_that_looks_like_gzip(write):
    payloads = [bytes(0x088B1F)]
    assert list(ap.read_tfrecord(write(tfrecord_of(payloads)))) == payloads


def test_tensorflows_zlib_option(write):
    assert list(ap.read_tfrecord(write(zlib.compress(tfrecord_of([b"a", b"b"]))))) == [b"a", b"b"]


@pytest.mark.parametrize("name", ["example", "sequence_example"])
def test_conformance(conformance, name):
    path = conformance / "tfrecord" / f"{name}.tfrecord"
    rows = [ap.parse_example(record) for record in ap.read_tfrecord(path)]
    assert len(rows) == 4
    for i, row in enumerate(rows):
        assert row["x_float"].tolist() == list(range(10 * i, 10 * i + 10))
        assert row["x_int"].tolist() == list(range(100 * i, 100 * i + 100, 10))
        assert row["x_byte"] == [b"test str"]
        assert (len(row) > 3) == (name == "sequence_example")
    features = {"x_int": ap.Feature(int, (10,))}
    typed = [row["x_int"].tolist() for row in ap.read_tfrecord(path, features=features)]
    assert typed == [row["x_int"].tolist() for row in rows]
