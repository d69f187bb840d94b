"""Files that are large enough for pyarrow and for threads, which must change nothing."""

import csv
import gzip
import random
import threading
from datetime import date, datetime
from decimal import Decimal

import pytest

import asyncpipe as ap
from asyncpipe.core.blocks import form_of
from asyncpipe.formats import csv_body
from asyncpipe.formats.base import MAX_RECORD_SIZE, Fault, Position, Records, Source, run_jobs
from asyncpipe.formats.csv_arrow import ArrowReader
from asyncpipe.formats.csv_values import Spelling, convert
from tests.formats.support import faults, parse, records
from tests.formats.test_csv import form
from tests.formats.test_reading import state_after
from tests.support import seeds, until_error

USUAL = {
    str: ["", "a", "Zoë", "x;y", 'say "hi"', "two\nlines", "two\r\nlines", " 007 ", "NA"],
    int: ["", "0", "-12", "007", "9223372036854775807"],
    float: ["", "1.5", "-0.25", "3", "1e-7", "0.1234567890123456789012"],
    bool: ["", "true", "False", "1", "no"],
    date: ["", "2024-02-29", "0001-01-01"],
    datetime: ["", "2024-01-31T13:05", "1969-12-31 23:59:59.25"],
    Decimal: ["", "0.10"],
}
UNUSUAL = [
    *["0x10", "0X1", "1_0", "+5", " 5", "5\t", " ", "1e5", "12.0", "9223372036854775808", "٣"],
    *["nan", "nan(1)", "-inf", "1e400", "1e" + "9" * 20, "1.234", "1,234", "NA", "null", "tRuE"],
    *["0000-01-01", "2023-02-29", "31.01.2024", "2024-01-31T10", "2024-01-31T10:00Z"],
    *["\ufeff5", "a\0b"],
]
BLANK_ROWS = [b"", b"  ", b";;"]
BAD_ROWS = [b"short", b";".join([b"1"] * 9), b'"x"y;1;1;1', b"\xff;1;1;1"]


def spell(cell, rng):
    if rng.random() < 0.1 or any(mark in cell for mark in ';"\r\n'):
        spaces = " " * (rng.random() < 0.02)
        return spaces + '"' + cell.replace('"', '""') + '"' + spaces
    return cell


@pytest.mark.parametrize("seed", seeds(20, 60))
def test_values_faults_and_positions_are_those_of_a_plain_model(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(csv_body, "_BULK_BYTES", rng.choice([1, 200]))
    monkeypatch.setattr(csv_body, "_BULK_BYTES_A_COLUMN", 0)
    monkeypatch.setattr(csv_body, "_MOST_OBJECTS", rng.choice([20, 1000]))
    types = {"a": str, **{name: rng.choice(list(USUAL)) for name in "bcd"}}
    wanted = rng.sample(list(types), rng.randint(1, 4))
    decimal, newline = rng.choice(".,"), rng.choice([b"\n", b"\r\n", b"\r"])
    trouble = rng.choice([0, 0.01, 0.1])

    def cell_of(kind):
        if rng.random() < trouble:
            return rng.choice(UNUSUAL)
        cell = rng.choice(USUAL[kind])
        return cell.replace(".", decimal) if kind in (float, Decimal) else cell

    def row_of(cells):
        row = {}
        for name in wanted:
            values, errors = convert([cells[name]], types[name], Spelling(decimal, True))
            if errors:
                return None
            row[name] = values[0]
        return row

    data, expected = b"a;b;c;d" + newline, []
    for _ in range(150):
        if rng.random() < trouble:
            raw, row = rng.choice(BLANK_ROWS + BAD_ROWS), None
        else:
            cells = {name: cell_of(kind) for name, kind in types.items()}
            raw, row = ";".join(spell(cell, rng) for cell in cells.values()).encode(), row_of(cells)
        before = len(data), len(data.splitlines()) + 1
        data += raw + newline
        if raw.strip(b"; "):
            after = len(data), len(data.splitlines())
            expected.append((raw + newline, before) if row is None else (row, after))

    options = {"delimiter": ";", "skip_lines": 0, "decimal": decimal, "day_first": True}
    cuts = rng.sample(range(len(data)), rng.randrange(4))
    events = parse(form(types=types, columns=wanted, **options), data, cuts)
    got = [(e.record, (e.offset, e.line)) if isinstance(e, Fault) else e for e in events]
    assert list(map(repr, got)) == list(map(repr, expected))  # So 1 is not 1.0, and nan is nan.


@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize("kind", [int, float, bool, date, datetime])
def test_a_spelling_reads_the_same_among_many_rows_as_alone(kind, decimal):
    reader = form(types={"v": kind}, decimal=decimal, day_first=True, skip_lines=0)
    for cell in UNUSUAL:
        top = f"v;key\n{cell};k\n".encode()
        alone, among = parse(reader, top), parse(reader, top + b";some longer key\n" * 300)
        assert repr(among[0]) == repr(alone[0])


def test_units_and_totals_are_found_among_many_rows():
    rows = b"".join(b"%d,5\n" % n for n in range(3000))
    data = b"id,load\n,kg\n" + rows + b'"Total",9\n' + rows
    for options in {}, {"types": {"id": int}}, {"columns": ["load"]}:
        events = parse(form(**options), data)
        found = [(fault.line, fault.cause.split()[6]) for fault in faults(events)]
        assert (found, len(records(events))) == ([(2, "units"), (3003, "totals,")], 6000)


def test_trouble_costs_only_the_cells_near_it_their_fast_path(monkeypatch):
    converted = []

    def watched(cells, kind, spelling):
        converted.extend([kind] * len(cells))
        return convert(cells, kind, spelling)

    monkeypatch.setattr(csv_body, "convert", watched)
    reader, rows = form(types={"n": int, "x": float}), b"123456,0.5\n" * 20_000
    assert len(faults(parse(reader, b"n,x\n" + rows + b"short\n" + rows))) == 1
    assert len(converted) < 2000
    converted.clear()
    assert len(faults(parse(reader, b"n,x\n" + rows + b"1,$12\n" + rows))) == 1
    assert set(converted) == {float}


def test_a_column_has_one_form_on_every_path():
    types = {"n": int, "x": float, "ok": bool, "day": date, "at": datetime, "text": str}
    row = b"1,0.5,yes,2024-01-31,2024-01-31T10:00,a\n"
    rows = row * 500
    data = b"n,x,ok,day,at,text\n" + rows + b"short\n" + rows + b"?" + row + rows
    source = Source(MAX_RECORD_SIZE)
    source.view, source.ended = memoryview(data), True
    outputs = run_jobs(form(types=types).parse(source, Position(), "url"))
    forms = [form_of(output.items) for output in outputs if isinstance(output, Records)]
    assert len(forms) > 3
    assert len(set(forms)) == 1
    assert None not in forms


def test_the_csv_module_keeps_its_limit():
    limit = csv.field_size_limit()
    cell = "x" * (limit + 1)
    assert records(parse(form(), f"a,b\n1,{cell}\n".encode())) == [{"a": "1", "b": cell}]
    assert csv.field_size_limit() == limit


def numbered_rows(count):
    return b"n,text\n" + b"".join(b'%d,"%s\n"\n' % (n, b"x" * 100) for n in range(count))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_large_file_is_parsed_on_threads_and_resumes_and_stops(write, monkeypatch, pack):
    threads, read = set(), ArrowReader.read

    def watched(self, text):
        threads.add(threading.current_thread().name)
        return read(self, text)

    monkeypatch.setattr(ArrowReader, "read", watched)
    pipe = ap.read_csv(write(pack(numbered_rows(60_000))), types={"n": int})
    assert [row["n"] for row in pipe] == list(range(60_000))
    assert threads == {"asyncpipe-worker"}
    rest = pipe.iterate(state=state_after(pipe, 31_000))
    assert [row["n"] for row in rest] == list(range(31_000, 60_000))
    with pipe.iterate(memory_limit=1 << 20) as run:
        got = [next(run) for _ in range(2000)]
        run.stop()
        got += run
        state = run.state_dict()
    assert len(got) < 60_000
    assert [row["n"] for row in [*got, *pipe.iterate(state=state)]] == list(range(60_000))


def test_rows_that_were_read_ahead_come_before_a_fault(write):
    data = numbered_rows(25_000)
    for content, cause in (data + b"short\n", "line 50002"), (gzip.compress(data)[:-4], "offset"):
        rows, error = until_error(ap.read_csv(write(content)), ap.FormatError)
        assert (len(rows), cause in str(error)) == (25_000, True)
