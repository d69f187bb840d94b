import gzip
import json
import math
import random
import tarfile

import pytest

import asyncpipe as ap
from asyncpipe.core.errors import ArgumentError, FormatError
from asyncpipe.formats.jsonl import JsonLines
from asyncpipe.formats.text import Lines
from tests.formats.support import check_any_cut, faults, parse, records, tar_of


@pytest.mark.parametrize("seed", range(20))
def test_lines_do_not_depend_on_blocks(seed):
    rng = random.Random(seed)
    pieces = ["a", " ", "é", "\u2028", "\x85", "\x0c", "\rb", "😀", "\0"]
    lines = ["".join(rng.choices(pieces, k=rng.randrange(5))) for _ in range(12)] + ["last"]
    text = "".join(line + rng.choice(["\n", "\r\n"]) for line in lines)
    text = rng.choice(["", "\ufeff"]) + rng.choice([text, text.rstrip()])
    events = check_any_cut(Lines("utf-8"), text.encode(), rng)
    assert records(events) == lines
    assert [line for _, (_, line) in events] == list(range(1, 14))


@pytest.mark.parametrize("seed", range(40))
def test_jsonl_does_not_depend_on_blocks(seed):
    rng = random.Random(seed)
    good = ['{"a": "é\\n"}', "[1, 2]", '"\u2028"', "-1.5", "null", "true", str(10**30), ""]
    odd = [" ", ' {"a": 1} ', "Infinity", '"\\ud800"', "{} {}", '{"a":', "[{}", ",{}]", "1e", "x"]
    lines = rng.choices(good, k=10) + rng.choices(odd, k=seed % 4)
    rng.shuffle(lines)
    data = rng.choice(["\n", "\r\n"]).join(lines).encode()
    expected, bad = [], []
    for number, line in enumerate(lines, 1):
        try:
            expected += [json.loads(line)] if line.strip() else []
        except ValueError:
            bad.append(number)
    events = check_any_cut(JsonLines("utf-8"), data, rng)
    assert records(events) == expected
    assert [fault.line for fault in faults(events)] == bad


def test_a_split_value_and_a_doubled_line_do_not_cancel_out():
    events = parse(JsonLines("utf-8"), b'0\n[{}\n,{}]\n{} {}\n{"a": 1}\n')
    assert records(events) == [0, {"a": 1}]


def test_the_size_limit_does_not_depend_on_blocks():
    data = b"ok\n" + b"x" * 8 + b"\n" + b"y" * 9 + b"\n\xff\nend\n" + b"z" * 30
    events = check_any_cut(Lines("utf-8"), data, random.Random(0), limit=8)
    assert records(events) == ["ok", "x" * 8, "end"]
    assert [fault.line for fault in faults(events)] == [3, 4, 6]


def test_a_record_larger_than_a_block(write):
    rows = [{"a": 1}, {"a": "x" * 3_000_000}, {"a": 2}]
    assert list(ap.read_jsonl(write("\n".join(map(json.dumps, rows))))) == rows


def test_what_python_writes_for_nan(write):
    assert math.isnan(list(ap.read_jsonl(write('{"a": 1}\n{"a": NaN}\n')))[1]["a"])


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize("read", [ap.read_lines, ap.read_jsonl, ap.read_csv])
def test_an_empty_file_has_no_records(write, read, content):
    assert list(read(write(content))) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"a": 1},\n{"a": 2}\n]\n', "line 1: .* one JSON array"),
        ('{"a": 1}\n// note\n', "line 2: .* no comments"),
        ('```json\n{"a": 1}\n```\n', "line 1: .* code fence"),
        ('{"a": 1}\r{"a": 2}\r', "line 1: .* CR alone"),
        ('{"a": 1}\n{"a": ', "line 2: .* not JSON"),
        ("1\n" + "[" * 100_000 + "]" * 100_000 + "\n", "line 2: .* nested too deeply"),
        (b'1\n2\n"caf\xe9"\n', "line 3: .*encoding='cp1252'"),
    ],
    ids=lambda value: value[:12],
)
def test_errors_name_the_file_the_line_and_the_cause(write, content, message):
    with pytest.raises(FormatError, match=f"rows.jsonl, {message}"):
        list(ap.read_jsonl(write(content, "rows.jsonl")))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32-be", "cp1252", "shift_jis", "utf-8-sig"])
def test_other_encodings(write, encoding):
    lines = [f"§ {i}" for i in range(3000)]
    pipe = ap.read_lines(write("\r\n".join(lines).encode(encoding)), encoding=encoding)
    with pipe.iterate() as run:
        first = [next(run) for _ in range(1234)]
        state = run.state_dict()
    assert first + list(pipe.iterate(state=state)) == lines


def test_an_undecodable_line_in_another_encoding(write):
    path = write(b"caf\xe9\nbad \x81\nend\n")
    with pytest.raises(FormatError, match="line 2: this is not cp1252 text"):
        list(ap.read_lines(path, encoding="cp1252"))
    assert list(ap.read_lines(path, encoding="cp1252", on_error="skip")) == ["café", "end"]


@pytest.mark.parametrize("encoding", ["utf-9", "hex", None])
def test_a_bad_encoding_fails_when_built(encoding):
    with pytest.raises(ArgumentError, match="text encoding"):
        ap.read_lines("a.txt", encoding=encoding)


@pytest.mark.parametrize("read", [ap.read_lines, ap.read_jsonl, ap.read_json, ap.read_csv])
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_an_archive_is_not_read_as_text(write, read, format):
    archive = tar_of([("a.txt", b"1\n2\n")], format, mtime=0.5)
    for content in archive, archive[:4096], gzip.compress(archive):
        path = write(content)
        with pytest.raises(FormatError, match=r"line 1: .* a tar archive.*read_webdataset"):
            list(read([path, path]))
        assert list(read(path, on_error="skip")) == []
    with pytest.raises(FormatError, match="read_parquet"):
        list(read(write(b"PAR1\x15\x04\n\0")))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '[{"a": 1}, {"a": 2}]'),
        ("a.json", '\ufeff[{"a": 1}]\r\n\r\n'),
        ("a.json", '["one", "two"]\n'),
        ("a.txt", ' [ {"a": 1}]\n'),
    ],
)
def test_an_array_on_one_line_is_not_taken_for_one_record(write, name, content):
    path = write(content, name)
    for files in path, [path, path]:
        with pytest.raises(FormatError, match=r"line 1: .*one JSON array.*read_json\b"):
            list(ap.read_jsonl(files))


def test_lists_may_still_be_records(write):
    assert list(ap.read_jsonl(write('[{"a": 1}]\n', "a.jsonl"))) == [[{"a": 1}]]
    assert list(ap.read_jsonl(write("[1, 2]", "a.jsonl"))) == [[1, 2]]
    events = check_any_cut(JsonLines("utf-8"), b"[{}]\r\n\r\n\n[{}]\n3", random.Random(0))
    assert [(value, line) for value, (_, line) in events] == [([{}], 1), ([{}], 4), (3, 5)]
