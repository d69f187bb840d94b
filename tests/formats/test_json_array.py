import gzip
import json
import pickle
import random
import re
import tracemalloc
from collections import deque
from functools import partial

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.core.errors import FormatError
from asyncpipe.formats import json_array, json_positions
from asyncpipe.formats.base import Position, parse_bytes
from asyncpipe.formats.json_array import JsonArray
from asyncpipe.formats.json_ends import EndFinder
from tests.formats.support import check_any_cut, faults, parse, records
from tests.formats.test_reading import state_after

FORM = JsonArray("utf-8")


def value(rng, depth=0):
    text = "".join(rng.choices(["a", "é", '"', "\\", "\\\\", "\n", *",[]{}:"], k=rng.randrange(5)))
    kind = rng.randrange(5 if depth < 2 else 3)
    if kind < 3:
        return [text, text, rng.choice([None, True, -1.5, 10**30, float("inf")])][kind]
    parts = [value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return parts if kind == 3 else {f"{text}{i}": part for i, part in enumerate(parts)}


@pytest.mark.parametrize("seed", range(16))
def test_what_json_writes_reads_back_however_it_is_cut(seed):
    rng = random.Random(seed)
    values = [value(rng) for _ in range(seed % 8)]
    text = json.dumps(values, indent=rng.choice([None, 1]), ensure_ascii=seed % 2)
    text = rng.choice(["", "\ufeff", "\n "]) + text + rng.choice(["", "\n\n"])
    data = text.replace("\n", rng.choice(["\n", "\r\n"])).encode()
    assert records(check_any_cut(FORM, data, rng)) == values


@pytest.mark.parametrize("seed", range(40))
def test_damage_does_not_depend_on_blocks_and_is_never_passed_over(seed):
    rng = random.Random(seed)
    data = bytearray(json.dumps([value(rng) for _ in range(5)], indent=seed % 2 or None).encode())
    data[(at := rng.randrange(len(data))) : at + 1] = rng.choice([b"", *map(str.encode, '",]}[x')])
    events = check_any_cut(FORM, bytes(data), rng, every=3, limit=rng.choice([14, 1000]))
    if not faults(events):
        assert records(events) == json.loads(data.replace(b",]", b"]").replace(b",\n]", b"]"))


SHAPES = {
    "objects": lambda inner, rng: {"a": inner},
    "lists": lambda inner, rng: [inner],
    "strings": lambda inner, rng: rng.choice([str(inner), inner, ", ", '", ', 'a", "b', "\\"]),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("seed", range(30))
def test_guessing_where_values_end_changes_nothing(seed, shape, monkeypatch):
    rng = random.Random(seed)
    # What stands between the records also stands inside some of them.
    inner = [1] * 9 + [[{"a": 1}, {"a": 2}], [[1], [2]], ["a", "b"], float("inf"), "x" * 90]
    values = [shape(rng.choice(inner), rng) for _ in range(30)]
    data = json.dumps(values, indent=[None, 0][seed % 2]).encode()
    old, new = rng.choice([(b"", b""), (b",", b""), (b"1", b'"'), (b",", b"],"), (b"1", b"")])
    at = rng.randrange(len(data))
    data = data[:at] + data[at:].replace(old, new, 1)
    form, cuts, limit = [FORM, FORM.for_batches()][seed % 3 == 0], range(0, len(data), 70), 80
    guessed = parse(form, data, cuts, limit=limit)
    monkeypatch.setattr(json_array, "_MOST_WRONG_GUESSES", 0)
    assert guessed == parse(form, data, cuts, limit=limit) == parse(form, data, limit=limit)


@pytest.mark.parametrize("shape", [dict, lambda row: list(row.values()), str])
def test_alike_values_are_not_scanned_byte_by_byte(monkeypatch, shape):
    scanned, find = [], EndFinder.find
    monkeypatch.setattr(
        EndFinder, "find", lambda *args: scanned.append(len(args[1])) or find(*args)
    )
    values = list(map(shape, rows(6000)))
    data = json.dumps(values, indent=2).encode()
    assert records(parse(FORM, data, range(0, len(data), 100_000))) == values
    assert sum(scanned) < len(data) / 10


def test_a_bad_or_large_value_costs_only_itself():
    data = b'[1,\n{"a": oops},\n"caf\xe9",\n,\n"' + b"x" * 40 + b'",\n2,\n]'
    events = check_any_cut(FORM, data, random.Random(0), limit=20)
    assert records(events) == [1, 2]
    assert [fault.line for fault in faults(events)[:3]] == [2, 3, 4]
    assert "max_record_size" in faults(events)[3].cause


def test_parts_of_a_record_are_never_taken_for_records():
    *events, fault = parse(FORM, b'[{"a": 1}, "a": "b, c", "d": [], 5}, {"a": 3}]')
    assert (records(events), fault.last) == ([{"a": 1}], True)


def test_a_cut_anywhere_is_a_fault_and_never_a_shorter_value():
    data = b'[123, "abc", {"a": [4]}]'
    for size in range(1, len(data)):
        *events, fault = parse(FORM, data[:size])
        assert "cut short" in fault.cause
        assert records(events) == json.loads(data)[: data[:size].count(b",")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n{"a": 2}\n', "line 1: .*read_jsonl"),
        ('{"data": [1]}', "line 1: .*under a key"),
        ("[1]\n[2]\n", "line 2: more text follows"),
        ("[1}", "offset 3: .*closes nothing"),
        ("```json\n[1]\n```", "line 1: .*code fence"),
        ("[\n1,\n// two\n2]", "line 3: .*no comments"),
        ("[1, {'a': 1}]", "offset 4: .*double quotes"),
        ("[1]".encode("utf-16"), "line 1: .*encoding='utf-16'"),
        ("[" * 100_000 + "]" * 100_000, "offset 1: .*nested too deeply"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_errors_name_the_file_the_place_and_the_cause(write, content, message):
    with pytest.raises(FormatError, match=f"rows.json, {message}"):
        list(ap.read_json(write(content, "rows.json")))


def test_empty_files_and_other_encodings(write):
    for content in "", "\ufeff", " [ ]\n":
        assert list(ap.read_json(write(content))) == []
    assert list(ap.read_json(write('["é"]'.encode("utf-16")), encoding="utf-16")) == ["é"]


def rows(count):
    return [{"id": i, "text": f'say "{i}": \\', "score": i / 4} for i in range(count)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_large_file_resumes(write, pack):
    pipe = ap.read_json(write(pack(json.dumps(rows(9000)).encode())))
    for given in 1, 5000, 9000:
        assert list(pipe.iterate(state=state_after(pipe, given))) == rows(9000)[given:]


@pytest.mark.parametrize("odd", [{}, {"score": 7}, {"score": float("inf")}, {"text": ["a"]}])
def test_batches_are_made_from_columns_and_equal_those_of_rows(write, odd):
    data = rows(6000)
    data[5000] |= odd
    text = json.dumps(data).encode()
    blocks = [output.items for output in parse_bytes(FORM.for_batches(), text, Position())]
    assert not any(isinstance(block, list) for block in blocks)
    assert repr(records(parse(FORM.for_batches(), text, range(0, len(text), 9000)))) == repr(data)
    if "text" not in odd:
        ours, plain = ap.read_json(write(text)).batch(500), ap.from_iterable(data).batch(500)
        assert repr(list(ours)) == repr(list(plain))


@pytest.mark.slow
def test_memory_does_not_follow_the_size_of_the_array(write):
    path = write(json.dumps(["x" * 1000] * 40_000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in ap.read_json(path).iterate(memory_limit=4 << 20)) == 40_000
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_positions_are_found_only_when_asked_for_and_hold_little_text(monkeypatch):
    monkeypatch.setattr(json_positions, "_MOST_PUT_OFF", 3)
    monkeypatch.setattr(json_positions, "_put_off", deque())
    found, ends_in = [], json_positions.ends_in
    monkeypatch.setattr(json_positions, "ends_in", lambda *args: found.append(1) or ends_in(*args))
    data = json.dumps(rows(3000), indent=1).encode()
    outputs = partial(parse_bytes, FORM, data, Position(), 10_000)
    assert sum(len(output.items) for output in outputs()) == 3000 and not found
    kept = list(outputs())
    waiting = [output for output in kept if not isinstance(output.ends, np.ndarray)]
    assert len(found) == len(waiting) - 3 > 10
    ends = np.concatenate([pickle.loads(pickle.dumps(output.ends)) for output in kept])
    assert ends[:-1].tolist() == [each.start() + 1 for each in re.finditer(b"},", data)]
    lines = np.concatenate([output.lines for output in kept])
    assert lines[:-1].tolist() == list(range(5, 5 * 3000, 5))
