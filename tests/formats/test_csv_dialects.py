"""CSV and TSV as other programs write them, and the files that have two readings."""

import csv
import io
import random
import tracemalloc
from datetime import date

import pytest

import asyncpipe as ap
from asyncpipe.core.errors import FormatError
from asyncpipe.formats import csv_body
from tests.formats.support import check_any_cut, faults, parse, records
from tests.formats.test_csv import column, form, read
from tests.support import until_error

PLAIN_TSV = "id\ttext\n" + "0\tplain\n" * 100  # More than the rows that settle the layout.


def values(text, **options):
    return [list(row.values()) for row in read(text, **options)]


@pytest.mark.parametrize("kind", [int, float, bool, date])
@pytest.mark.parametrize("count", [1, 200])
def test_missing_values_are_none_in_typed_columns_alone(kind, count):
    spellings = ["NA", "N/A", "#N/A", "NULL", "None", "\\N", "?", "<NA>"] * count
    assert set(column(kind, *spellings)) == set(column(kind, *spellings, " nA ")) == {None}
    assert column(str, *spellings) == spellings


def test_nan_is_a_float_and_missing_in_any_other_column():
    assert repr(column(float, "NaN", "1") + column(int, "NaN", "1")) == "[nan, 1.0, None, 1]"


def test_lists_of_ids_do_not_suggest_decimal_commas():
    for tags in ["1,5", "3,12"], ["1,5", "3,4,7"]:
        text = "score\ttags\n" + "".join(f"3.800\t{each}\n" for each in tags)
        assert [row["score"] for row in read(text, types={"score": float})] == [3.8, 3.8]
    with pytest.raises(FormatError, match="decimal="):
        read("n\tprice\n3.800\t1,5\n2.600\t3,05\n", types={"n": float})


@pytest.mark.parametrize(
    "text",
    [
        "5.1,3.5,setosa\n4.9,3.0,setosa\n",
        "5,0,0,0\n0,0,0,255\n",
        "1,Ann\n2,Bob\n",
        "0,cat\n1,dog\n",
        "0,1\n0,2\n",
        "1999,Ann\n2001,Bob\n",
        "0,5;1,5\n2,5;NA\n3;4,25\n",
        "2024-01-31,x\n2024-02-01,y\n",
        "0.5\n0.25\n",
        "0.5,0.25\n",
    ],
)
def test_a_first_row_of_data_is_not_taken_for_the_header(text):
    with pytest.raises(FormatError, match=r"line 1: .*names=.*skip_lines="):
        read(text, delimiter=";" if ";" in text else None)
    assert len(read(text, skip_lines=0, delimiter=";")) == text.count("\n") - 1


@pytest.mark.parametrize(
    "header", ["land,2019,2020", ",0.25,0.5", "id,1/22/20,1/23/20", "land,count,0.5"]
)
def test_headers_with_numbers_in_them(header):
    assert list(read(f"{header}\nx,1,2\ny,3,4\n")[0]) == header.split(",")


def test_a_header_that_counts_or_that_the_user_names_is_one():
    assert read("0,1,2\n5,6,7.5\n") == [{"0": "5", "1": "6", "2": "7.5"}]
    assert list(read("0,1,2,3\n5,6,7,8\n")[0]) == [*"0123"]
    assert read("nm,400.5\nx,1.5\n", types={"400.5": float}) == [{"nm": "x", "400.5": 1.5}]


@pytest.mark.parametrize("text", ["tags\nred;big\n1;2\n3;4\n", "our tags\nred|big\n1|2\n3|4\n"])
def test_one_column_of_lists_is_not_taken_for_a_table_under_a_title(text):
    with pytest.raises(FormatError, match=r"line 1: .*may be a title.*skip_lines="):
        read(text)
    assert values(text, skip_lines=0) == [[line] for line in text.splitlines()[1:]]
    assert values(text, skip_lines=1) == values(text, columns=["red", "big"])


def test_a_title_above_semicolons_is_still_passed_over():
    assert read("Sales by shop\nshop;n\nnorth;1\n") == [{"shop": "north", "n": "1"}]


@pytest.mark.parametrize(
    ("text", "row"),
    [
        (",,v\np,0,1\n", {"": "p", ".1": "0", "v": "1"}),
        ("a,b,a,a.1,a\n1,2,3,4,5\n", {"a": "1", "b": "2", "a.2": "3", "a.1": "4", "a.3": "5"}),
        ("a,b,,\n1,2,note,\n3,4,,\n", {"a": "1", "b": "2", "": "note"}),
        ('"x","y"\n"Fiat",1,2\n"Audi",3,4\n', {"": "Fiat", "x": "1", "y": "2"}),
        ('"x" "y"\n"1" 0.5 "a b"\n"2" NA "c"\n', {"": "1", "x": "0.5", "y": "a b"}),
        ("x\ty\nTP53\t1\t2\nBRCA1\t3\t4\n", {"": "TP53", "x": "1", "y": "2"}),
    ],
)
def test_unnamed_and_repeated_columns(text, row):
    assert records(check_any_cut(form(), text.encode(), random.Random(0), every=5))[0] == row


def test_a_decimal_comma_is_not_taken_for_a_row_name():
    with pytest.raises(FormatError, match=r"line 2: .*needs quotes.*names="):
        read("name,price\nAnn,1,5\nBob,2,5\n")


@pytest.mark.parametrize(
    ("text", "cells"),
    [
        ('a,b\n1,"say \\"hi\\""\n2,"5\\""\n', ['say "hi"', '5"']),
        ('a,b\n1,"\\"C:\\data\\""\n2,"a\\\\"\n', ['"C:\\data"', "a\\"]),
        ("a,b\n1,Lee\\, Ann\n2,x\\\n", ["Lee, Ann", "x\\"]),
        ('a\tb\n1\t"\\"Hi\\" there"\n', ['"Hi" there']),
        # These are sound as they stand, so their backslashes are text.
        ('a,b\n1,"C:\\"\n2,"a\\\\b"\n', ["C:\\", "a\\\\b"]),
        ('a,b\n1,"{""a"": ""\\""x\\""""}"\n', ['{"a": "\\"x\\""}']),
        ("a,b\nC:\\,x\nD:\\,y\n", ["x", "y"]),
        ('a\tb\n1\t{"a": "\\"x\\""}\n', ['{"a": "\\"x\\""}']),
    ],
)
def test_backslashes_escape_only_where_the_rows_need_them_to(text, cells):
    events = check_any_cut(form(), text.encode(), random.Random(0), every=3)
    assert [row["b"] for row in records(events)] == cells and not faults(events)


@pytest.mark.parametrize("seed", range(2))
def test_what_the_csv_module_escapes_reads_back(seed, monkeypatch):
    monkeypatch.setattr(csv_body, "_BULK_BYTES", [1, 4096][seed % 2])
    monkeypatch.setattr(csv_body, "_BULK_BYTES_A_COLUMN", 0)
    rng = random.Random(seed)
    rows = [
        [str(i), *("".join(rng.choices('a,"\\\n', k=rng.randrange(4))) for _ in "ab")]
        for i in range(70)
    ]
    text = io.StringIO()
    writer = csv.writer(text, escapechar="\\", doublequote=False, quoting=csv.QUOTE_ALL)
    writer.writerows([["n", "a", "b"], *rows])
    events = check_any_cut(form(escaped=True), text.getvalue().encode(), rng, every=197)
    assert [list(row.values()) for row in records(events)] == values(text.getvalue()) == rows


def test_an_escape_after_the_first_rows_names_its_option():
    for row, cell in ('1,"say \\"hi\\""\n', 'say "hi"'), ("1,a\\,b\n", "a,b"):
        text = "a,b\n" + "0,x\n" * 100 + row
        with pytest.raises(FormatError, match=r"line 102: .*escaped=True"):
            read(text)
        assert read(text, escaped=True)[-1]["b"] == cell


@pytest.mark.parametrize("top", ["id\ttext\n", PLAIN_TSV], ids=["early", "late"])
def test_bare_quotes_in_tab_separated_sentences_are_text(top):
    cells = ['"Fine," she said.', "plain", '"So it began', 'a 5" disk', '"']
    text = top + "".join(f"1\t{cell}\n" for cell in cells)
    events = check_any_cut(form(), text.encode(), random.Random(0), every=61)
    assert [row["text"] for row in records(events)[-5:]] == cells and not faults(events)
    with pytest.raises(FormatError, match="quoted=False"):
        read(text, quoted=True)


def test_a_tab_separated_file_shows_whether_whole_cells_are_quoted():
    assert values('a\tb\n1\t"Wow."\n2\tsay "hi" now\n')[0] == ["1", '"Wow."']
    assert values('a\tb\n1\t"Wow."\n2\t"say ""hi"""\n') == [["1", "Wow."], ["2", 'say "hi"']]
    assert values(PLAIN_TSV + '1\t"two\nlines"\n')[-1] == ["1", "two\nlines"]


@pytest.mark.parametrize("top", ["id\ttext\n", PLAIN_TSV], ids=["early", "late"])
def test_quotes_do_not_merge_the_rows_of_a_tab_separated_file(top):
    text = top + '1\t"so it began\n2\tplain\n3\tand ended"\n4\tlast\n'
    (fault,) = faults(check_any_cut(form(), text.encode(), random.Random(0), every=61))
    assert fault.line == top.count("\n") + 1 and "quoted=False" in fault.cause
    assert [row[0] for row in values(text, quoted=False)[-4:]] == [*"1234"]
    assert [row[0] for row in values(text, quoted=True)[-2:]] == [*"14"]


@pytest.mark.parametrize("seed", range(12))
def test_untidy_tabs_and_escapes_do_not_depend_on_blocks_or_slabs(seed, monkeypatch):
    monkeypatch.setattr("asyncpipe.formats.csv._SAMPLE_LINES", 8)
    rng = random.Random(seed)
    pieces = [b"x\ty\n"] * 4 + [
        b'"q\nq"\t',
        b'""',
        b'"',
        b'\t"',
        b"\\",
        b" ",
        b"\r",
        b"\r\n",
        b"\n",
    ]
    data = b"a\tb\n" + b"1\t2\n" * 8 + b"".join(rng.choices(pieces, k=25))
    reader, limit = form(escaped=bool(seed % 2)), rng.choice([16, 1000])
    whole = check_any_cut(reader, data, rng, every=2, limit=limit)
    monkeypatch.setattr("asyncpipe.formats.csv_cutting.SLAB_BYTES", 2)
    monkeypatch.setattr("asyncpipe.formats.csv_cutting._BACKLOG_BYTES", 5)
    assert parse(reader, data, limit=limit) == whole


@pytest.mark.slow
@pytest.mark.parametrize("above", [0, 1, 101])
def test_a_stray_quote_costs_about_the_text_after_it(write, above):
    size = 12 << 20
    path = write((b"a,b\n" + b"1,2\n" * 100)[: 4 * above] + b'1,"oops\n' + b"1,2\n" * (size // 4))
    tracemalloc.start()
    try:
        rows, error = until_error(ap.read_csv(path), FormatError)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(rows) == max(0, above - 1) and f"line {above + 1}: a cell opens" in str(error)
    assert peak < size + (64 << 20)


@pytest.mark.parametrize("kind", [int, lambda cell: int(cell)], ids=["known", "function"])
def test_skipping_a_stray_quote_loses_only_its_row(write, kind):
    rows = [b"%d,%s\n" % (n, b'"oops' if n == 70 else b"x" * 500) for n in range(9000)]
    pipe = ap.read_csv(write(b"n,a\n" + b"".join(rows)), types={"n": kind}, on_error="skip")
    assert [row["n"] for row in pipe] == [n for n in range(9000) if n != 70]


@pytest.mark.parametrize(
    "text", ['[{"a": 1, "b": 2}]', '{"a": 1}\n{"a": 2}\n', "[1, 2, 3]\n", "[1,2]\n[3,4]\n"]
)
def test_json_is_not_read_as_a_table(text):
    with pytest.raises(FormatError, match=r"line 1: this is JSON.*read_json"):
        read(text)


def test_a_cache_follows_the_choice_of_quoting(write, tmp_path):
    path = write('a\tb\n1\t"Wow."\n2\tsay "hi" now\n')
    for quoted, cell in (None, '"Wow."'), (True, "Wow."):
        first, _ = ap.read_csv(path, quoted=quoted).cache(tmp_path / "cache")
        assert first["b"] == cell


@pytest.mark.parametrize("text", ["n,kg\n1,5\n2,6\nTotal,11\n", "a,b,c\nx,1,p\ny,2,q\nTotal,3,\n"])
def test_totals_below_only_two_rows(text):
    with pytest.raises(FormatError, match=r"line 4: .*row of totals"):
        read(text)


@pytest.mark.parametrize(
    "text",
    [
        "item,kg\nrice,5\nflour,6\nTotal,11\n",
        "item,kg,price\nrice,5.1,2\nflour,6.2,3\nTotal,11.3,2.5\n",
        "item;cost\nrent;1.200,50 \u20ac\nfood;-0,25 \u20ac\nTOTAL;1.200,25 \u20ac\n",
        'item,cost\nrent,"$1,200.50"\nfood,$300\nTotal:,"$1,500.50"\n',
    ],
)
def test_a_full_row_of_totals_is_known_by_its_sum(text):
    with pytest.raises(FormatError, match=r"line 4: .*row of totals"):
        read(text)
    assert len(read(text, types={"item": str})) == 3
