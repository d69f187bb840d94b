import csv
import io
import json
import random
from datetime import UTC, date, datetime
from decimal import Decimal
from threading import current_thread

import pytest

import asyncpipe as ap
from asyncpipe.core.errors import FormatError, PipelineError
from tests.formats.support import check_any_cut, faults, parse, records

CLEAN = 'id,name,price\n1,Zoë,1.5\n2,"Lee, Ann",20\n'
ROWS = [{"id": "1", "name": "Zoë", "price": "1.5"}, {"id": "2", "name": "Lee, Ann", "price": "20"}]


def form(**options):
    return ap.read_csv("unused.csv", **options)._node._format


def read(text, **options):
    events = parse(form(**options), text.encode())
    if problems := faults(events):
        raise FormatError(f"line {problems[0].line}: {problems[0].cause}")
    return records(events)


def column(kind, *cells, **options):
    text = "key|value\n" + "".join(f"k|{cell}\n" for cell in cells)
    return [row["value"] for row in read(text, types={"value": kind}, **options)]


@pytest.mark.parametrize("seed", range(8))
def test_what_the_csv_module_writes_reads_back_however_it_is_cut(seed):
    rng = random.Random(seed)
    pieces = ["a", "é", " ", ",", ";", "\t", '"', "\r\n", "\n", "\u2028", *"\x1f\0"[: seed % 3]]
    rows = [
        {"n": str(i), **{key: "".join(rng.choices(pieces, k=rng.randrange(4))) for key in "ab"}}
        for i in range(8)
    ]
    text = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.DictWriter(text, ["a", "n", "b"], delimiter=",;\t|"[seed % 4], quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    assert records(check_any_cut(form(), text.getvalue().encode(), rng)) == rows


@pytest.mark.parametrize("seed", range(20))
def test_untidy_rows_do_not_depend_on_blocks(seed, monkeypatch):
    # With a short sample, most of the file goes through the blocks.
    monkeypatch.setattr("asyncpipe.formats.csv._SAMPLE_LINES", 8)
    rng = random.Random(seed)
    pieces = [b"x,y\n"] * 4 + [b'"q\nq",', b'""', b'"', b",", b" ", b"\r", b"\r\n", b"\n", b"\xff"]
    data = b"a,b\n" + b"1,2\n" * 8 + b"".join(rng.choices(pieces, k=30))
    events = check_any_cut(form(), data, rng, limit=rng.choice([12, 1000]))
    assert records(events)[:8] == [{"a": "1", "b": "2"}] * 8


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n\n" + CLEAN.replace("\n2", "\n\n   \n,,\n2") + ",,\n\n",
        "id;name;price\n1;Zoë;1.5\n2;Lee, Ann;20\n",
        "id\tname\tprice\n1\tZoë\t1.5\n2\tLee, Ann\t20\n",
        "sep=;\nid;name;price\n1;Zoë;1.5\n2;Lee, Ann;20\n",
        'id, name, price\n1, Zoë, 1.5\n2, "Lee, Ann", 20\n',
        CLEAN.replace("id,name,", " id ,name ,"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",\n").replace("price,", "price"),
        "Sales\n" + CLEAN,
        "Sales,,\n,,\n" + CLEAN,
        "Sales, 2024\n\n" + CLEAN,
        "Exported:,2024-01-31,\n,,\n" + CLEAN,
        "# Source: NOAA, station 4, 2024\n" + CLEAN,
        CLEAN.replace("\n", ",\n").replace("price,", "price\n"),
        "# Exported: today, by us\n# Source: x\n" + CLEAN,
        "Sales, 2024\nid;name;price\n1;Zoë;1.5\n2;Lee, Ann;20\n",
    ],
)
def test_files_as_people_save_them(text):
    assert records(check_any_cut(form(), text.encode(), random.Random(0), every=7)) == ROWS


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("text\nhello; world\nplain\nmore\n", [["hello; world"], ["plain"], ["more"]]),
        ('text\n"a, b"\n""\n', [["a, b"], [""]]),
        ('a,b\n5" disk,say "hi"\n', [['5" disk', 'say "hi"']]),
        ("a,b\n 007 , x\n", [[" 007 ", " x"]]),
        (",a\n0,x\n1,y\n", [["0", "x"], ["1", "y"]]),
        ("#id,a\n1,x\n", [["1", "x"]]),
        ("#id,a\nx,y,\nz,w,\n", [["x", "y"], ["z", "w"]]),
        ("# x,y\n1,2\n3,4\n", [["1", "2"], ["3", "4"]]),
        ("a,b\n\nx,y,\nz,w,\nu,v,\n", [["x", "y"], ["z", "w"], ["u", "v"]]),
        ("a,b\n\nx,NA\nz,1\n", [["x", "NA"], ["z", "1"]]),
        ("a,b\n", []),
        ("w,n\na,1\nb,2\nc,3\ntotal,4\n", [["a", "1"], ["b", "2"], ["c", "3"], ["total", "4"]]),
        ("a,b\nNA,NA\n1,2\n3,4\n", [["NA", "NA"], ["1", "2"], ["3", "4"]]),
    ],
)
def test_values_are_never_changed(text, rows):
    assert [list(row.values()) for row in read(text)] == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3\n", "line 3: '3' has the wrong number of cells: 1, where the header has 2"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2: '1,2,3' .* cells: 3"),
        ('a,b\n"x\ny",2\n3,4,5\n', "line 4: .* cells: 3"),
        ("a,b,c\n1,x,\n2,Lee, Ann,\n", "line 3: .* cells: 4"),
        ('a,b\n1,"open\n2,3\n', "line 2: .*quote"),
        ('"a"\tb\n1\t"Hi" she said\n', "line 2: .*quoted=False"),
        ("tags\nred;blue\nold;new\n", "line 1: 'tags' may be a title.*skip_lines="),
        ("Who,,What\nid,name,price\n1,x,2\n2,y,3\n", "line 1: .*unnamed.*skip_lines="),
        ("name;price, EUR\nx;1,5\n", "line 1: .*delimiter="),
        ("id,kg\n1,5\n2,6\n3,7\nTotal,18\n", "line 5: .*row of totals"),
        ("who,at,kg\na,x,5\nb,y,6\nc,z,7\nTOTAL,,18\n", "line 5: .*row of totals"),
        ("Loads\nid,load\n,kg\n1,5\n2,6\n", "line 3: .*row of units"),
        ("text\n\nhello, world\n\nwell, then\n", "line 1: 'text' may be a title"),
        ("Sales, north\n\nname,amount\nAnn,1\n", "line 1: 'Sales' may be a title.*line 3"),
        ("Saved:,2024-01-31\n,\nname,city\nAnn,Rome\n", "line 1: 'Saved:' may be a title"),
        ("# by hand, twice\nname,city\nAnn,Rome\n", "line 1: '# by hand' may be a title"),
        (",kg,n\n,mean,max\nitem,,\na,0.5,1\nb,2,3\n", "line 2: .*second header.*skip_lines="),
        ('""\n1\n', "line 1: the header names no column"),
        ("```csv\na,b\n1,2\n```\n", "line 4: .*code fence"),
    ],
)
def test_doubts_and_faults_name_the_line_and_the_cause(text, message):
    with pytest.raises(FormatError, match=message):
        read(text)


def test_the_options_that_errors_point_to():
    assert read("tags\nred;blue\n", skip_lines=0) == [{"tags": "red;blue"}]
    assert read('An "odd title\na;b\nx;y\n', skip_lines=1) == [{"a": "x", "b": "y"}]
    assert read("a;b, c\nx;1,5\n", delimiter=";") == [{"a": "x", "b, c": "1,5"}]
    assert read('a\tb\n1\t"Hi" there\n', quoted=False) == [{"a": "1", "b": '"Hi" there'}]
    assert len(read("id,kg\n1,5\n2,6\n3,7\nTotal,18\n", types={"id": str})) == 4
    assert read("a,b,a\n1,2,3\n", columns=["b"]) == [{"b": "2"}]
    assert read("a;a\n1;2\n", names=["x", "y"], skip_lines=1) == [{"x": "1", "y": "2"}]


def test_named_columns_match_in_any_letter_case():
    assert read("ID,Name\n1,x\n", types={"id": int}) == [{"id": 1, "Name": "x"}]
    assert read("ID,Name\n1,x\n", columns=["name"]) == [{"name": "x"}]
    with pytest.raises(FormatError, match=r"no column 'age', only \['ID', 'Name'\]"):
        read("ID,Name\n1,x\n", types={"age": int})


def test_spellings_of_values():
    assert column(int, "007", " 1 ", "12.0", "1.2E+01", "1,234,567", "") == [
        7,
        1,
        12,
        12,
        1234567,
        None,
    ]
    assert column(float, "1,234.5", "1,234", "1e3", "-inf") == [1234.5, 1234, 1000, float("-inf")]
    assert column(float, "1.234", "0,25", "1\u00a0234,5") == [1234, 0.25, 1234.5]
    assert column(float, "1,234", decimal=",") == [1.234]
    assert column(Decimal, "0.10") == [Decimal("0.10")]
    assert column(bool, "TRUE", "false", " Yes", "0") == [True, False, True, False]
    days = "2024-02-01", "2024/2/1", "01.02.2024", "1 Feb 2024", '"February 1, 2024"', "1-FEB-2024"
    assert set(column(date, *days)) == {date(2024, 2, 1)}
    assert column(date, "01/02/2024", "31/01/2024")[0] == date(2024, 2, 1)
    assert column(date, "01/02/2024", "1/31/2024")[0] == date(2024, 1, 2)
    assert column(date, "01/02/2024", day_first=True) == [date(2024, 2, 1)]
    moments = "2024-01-31T13:05", "1/31/2024 1:05 PM", "2024/01/31 13:05:00"
    assert set(column(datetime, *moments)) == {datetime(2024, 1, 31, 13, 5)}
    zoned = "2024-01-31T13:05:00.0Z", "2024-01-31 13:05 UTC", "2024-01-31 14:05:00 +0100"
    assert set(column(datetime, *zoned)) == {datetime(2024, 1, 31, 13, 5, tzinfo=UTC)}


@pytest.mark.parametrize("text", ["a|n\n1,50|1.200\n", "a;n\nx;1.200\n"])
def test_a_point_is_not_guessed_where_other_things_suggest_decimal_commas(text):
    with pytest.raises(FormatError, match=r"line 2: .*decimal="):
        read(text, types={"n": float})
    assert read(text, types={"n": float}, decimal=",")[0]["n"] == 1200
    assert read("a;n\n0.5;1.200\n", types={"n": float})[0]["n"] == 1.2


@pytest.mark.parametrize(
    ("kind", "cells", "message"),
    [
        (int, ["1.5"], "not a whole number"),
        (int, ["2024_01"], "not a number"),
        (int, ["1.000"], "decimal="),
        (int, ["1.23457E+11"], "lost digits"),
        (float, ["1,234"], "decimal="),
        (float, ["0,5", "1.5"], "'.' as its decimal mark"),
        (float, ["1", "$12"], "line 3: '.12' in column 'value' is not a number"),
        (bool, ["maybe"], "none of true"),
        (date, ["01/02/2024"], "day_first="),
        (date, ["31/01/2024", "01/31/2024"], "another order"),
        (date, ["45322"], "day count"),
        (date, ["1/2/24"], "four-digit year"),
        (date, ["2024-01-31 10:00"], "as datetime"),
        (datetime, ["2024-01-31 10.30"], "unusual time"),
        (datetime, ["2024-01-31 10:30.5"], "unusual time"),
        (datetime, ["2024-01-31+01:00"], "not a date"),
    ],
)
def test_values_that_are_not_guessed(kind, cells, message):
    with pytest.raises(FormatError, match=message):
        column(kind, *cells)


def test_a_function_as_a_type_runs_off_the_loop_and_keeps_its_error(write):
    threads = set()

    def label(text):
        threads.add(current_thread().name)
        return {"cat": 0}[text]

    got = []
    with pytest.raises(KeyError) as caught:
        got.extend(ap.read_csv(write("a,b\ncat,1\ndog,2\n", "x.csv"), types={"a": label}))
    assert (got, threads) == ([{"a": 0, "b": "1"}], {"asyncpipe-worker"})
    assert "x.csv, line 3, 'dog' in column 'a'" in caught.value.__notes__[0]


def test_only_bad_rows_are_skipped(write):
    seen = []
    path = write(b'a,b\n1,x\n2\nbad,y\n3,"z" z\n4,\xff\n5,w\n')
    pipe = ap.read_csv(path, types={"a": int}, on_error=lambda error, row: seen.append(row))
    assert [row["a"] for row in pipe] == [1, 5]
    assert seen == [b"2\n", b"bad,y\n", b'3,"z" z\n', b"4,\xff\n"]


def test_large_cells_and_wide_rows(write):
    cell = 'line "one"\n' * 200_000
    quoted = cell.replace('"', '""')
    assert list(ap.read_csv(write(f'a,b\n1,"{quoted}"\n2,x\n'))) == [
        {"a": "1", "b": cell},
        {"a": "2", "b": "x"},
    ]
    names = [f"column {i}" for i in range(40_000)]
    path = write(",".join(names) + "\n" + ",".join(names) + "\n")
    assert list(ap.read_csv(path)) == [dict(zip(names, names, strict=True))]


def test_an_open_quote_is_refused_at_the_limit(write):
    path = write("a,b\n" + "1,2\n" * 100 + '3,"open\n' + "4,5\n" * 10_000)
    with pytest.raises(FormatError, match=r"line 102: .*never closed.*max_record_size"):
        list(ap.read_csv(path, max_record_size=1000))


def test_what_a_spreadsheet_saves_as_unicode_text(write):
    path = write("id\tname\tprice\r\n1\tZoë\t1.5\r\n2\tLee, Ann\t20\r\n".encode("utf-16"))
    assert list(ap.read_csv(path, encoding="utf-16")) == ROWS
    with pytest.raises(FormatError, match=r"line 1: .*encoding='utf-16'"):
        list(ap.read_csv(path))


@pytest.mark.parametrize(
    "options",
    [
        {"types": [int]},
        {"types": {"a": "int"}},
        {"columns": "a"},
        {"columns": []},
        {"names": ["a", "a"]},
        {"delimiter": "::"},
        {"delimiter": '"'},
        {"skip_lines": -1},
        {"decimal": ";"},
        {"on_error": "ignore"},
        {"max_record_size": 0},
    ],
)
def test_bad_arguments_fail_when_built(options):
    with pytest.raises(PipelineError, match=next(iter(options))):
        ap.read_csv("a.csv", **options)


def test_conformance(conformance):
    paths = sorted((conformance / "csv").glob("*.csv"))
    assert paths
    for path in paths:
        assert list(ap.read_csv(path)) == json.loads(path.with_suffix(".json").read_bytes()), path
