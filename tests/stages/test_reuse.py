"""Code that reuses or clears what it gives works as in plain Python, or is refused."""

import collections
import contextlib
import io
import itertools
import os
import sqlite3
import threading
import time
import xml.etree.ElementTree as ET

import numpy as np
import pytest

import asyncpipe as ap
from tests.support import notes, plain, until_error

COUNT = 600


def in_array():
    buffer = np.zeros(3, int)

    def fill(n):
        buffer[:] = n
        return buffer

    return fill, lambda x: int(x[0])


def in_a_view():
    fill, _ = in_array()
    return lambda n: {"id": n, "pair": (fill(n)[1:], "text")}, lambda x: int(x["pair"][0][0])


def in_dict():
    row = {}
    return lambda n: row.update(n=n) or row, lambda x: int(x["n"])


def in_list():
    values = []
    return lambda n: values.clear() or values.append(n) or values, lambda x: int(x[0])


def in_a_ring():
    fills = itertools.cycle([in_array()[0] for _ in range(4)])
    return lambda n: next(fills)(n), lambda x: int(x[0])


def in_tensor():
    buffer = pytest.importorskip("torch").zeros(3)
    return lambda n: buffer.fill_(n).view(-1), lambda x: int(x[0])


BUFFERS = [in_array, in_a_view, in_dict, in_list, in_a_ring, in_tensor]


async def later(value):
    return value


async def each_of(fill, numbers):
    async for n in numbers:
        yield fill(n)


async def counting():
    for n in range(COUNT):
        yield n


class Dataset:
    def __init__(self, fill):
        self.fill = fill

    def __len__(self):
        return COUNT

    def __getitem__(self, n):
        return self.fill(n)


MAKERS = {
    "map": lambda fill: ap.range(COUNT).map(fill),
    "on the loop": lambda fill: ap.range(COUNT).map(fill, executor="loop"),
    "async map": lambda fill: ap.range(COUNT).map(lambda n: later(n)).map(fill, timeout=9),
    "generator": lambda fill: ap.from_iterable(lambda: map(fill, range(COUNT))),
    "async generator": lambda fill: ap.from_iterable(lambda: each_of(fill, counting())),
    "live": lambda fill: ap.from_iterable(each_of(fill, counting())),
    "filtered": lambda fill: ap.from_iterable(map(fill, range(-90, COUNT))).filter(after(90)),
    "dataset": lambda fill: ap.from_iterable(Dataset(fill)),
    "lane": lambda fill: ap.range(2).flat_map(lambda k: map(fill, range(300 * k, 300 * k + 300))),
    "list lanes": lambda fill: ap.range(COUNT).flat_map(lambda n: [fill(n)]),
    "interleave": lambda fill: ap.range(1).interleave(lambda _: map(fill, range(COUNT))),
    "apply": lambda fill: ap.range(COUNT).apply(lambda numbers: each_of(fill, numbers)),
}
HOLDERS = {
    "nothing": lambda pipe: pipe,
    "prefetch": lambda pipe: pipe.prefetch(),
    "batch": lambda pipe: pipe.batch(50, collate=list).unbatch(),
}


def after(count):
    calls = itertools.count()
    return lambda _: next(calls) >= count


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("buffer", BUFFERS)
def test_a_buffer_that_is_filled_again(buffer, maker, holder):
    fill, read = buffer()
    assert [read(x) for x in HOLDERS[holder](MAKERS[maker](fill))] == list(range(COUNT))


def test_a_buffer_in_a_worker_or_for_each_thread():
    fill, read = in_array()
    assert [*map(read, ap.range(5000).map(fill, executor="process"))] == list(range(5000))
    own = collections.defaultdict(lambda: in_array()[0])
    pipe = ap.range(5000).map(lambda n: own[threading.get_ident()](n), concurrency=12)
    assert [*map(read, list(pipe))] == list(range(5000))


def paragraphs():
    text = "".join(f"<p>{n}</p>" for n in range(COUNT))
    for _, element in ET.iterparse(io.StringIO(f"<r>{text}</r>")):
        if element.tag == "p":
            yield element
            element.clear()


def tens():
    return itertools.groupby(range(10 * COUNT), lambda n: n // 10)


def lazy_tens():
    return ((key, map(abs, group)) for key, group in tens())


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("as_lane", [False, True])
@pytest.mark.parametrize("options", [None, {}, {"executor": "thread"}])
@pytest.mark.parametrize(
    ("make", "read"),
    [
        (paragraphs, lambda element: element.text),
        (tens, lambda pair: list(pair[1])),
        (lazy_tens, lambda pair: list(pair[1])),
    ],
)
def test_elements_that_last_only_until_the_next_step(make, read, options, as_lane, holder):
    pipe = ap.range(1).flat_map(lambda _: make()) if as_lane else ap.from_iterable(make)
    if options is None:
        got = [read(x) for x in HOLDERS[holder](pipe)]
    else:
        got = list(HOLDERS[holder](pipe.map(read, **options)))
    assert got == [read(x) for x in make()]


class Sample:
    __slots__ = ("n",)

    def set(self, n):
        self.n = n
        return self


def test_an_object_that_cannot_be_copied_is_taken_singly_or_refused():
    source = ap.from_iterable(lambda: map(Sample().set, range(COUNT)))
    assert [x.n for x in source] == list(range(COUNT))
    assert plain(list(source.map(lambda x: x.n).batch(COUNT))) == [list(range(COUNT))]
    for pipe in source.batch(9), ap.range(COUNT).map(Sample().set, on_error="skip"):
        with pytest.raises(ap.ElementError, match="same Sample was given again"):
            list(pipe)


def test_a_buffer_that_changes_only_later_is_refused():
    fill, _ = in_array()
    pipe = ap.range(10**7).map(lambda n: fill(max(n, 100)))
    with pytest.raises(ap.ElementError, match="same ndarray"):
        collections.deque(pipe, maxlen=0)


@pytest.mark.parametrize("count", [1, 3, 500])
def test_what_is_not_reused_arrives_as_the_same_object(count):
    rows = [{"x": np.zeros(2), "sample": Sample()} for _ in range(count)]
    for pipe in (
        ap.from_iterable(rows).map(lambda row: row),
        ap.from_iterable(iter(rows)).map(lambda row: row),
        ap.range(1).flat_map(lambda _: rows),
    ):
        assert list(map(id, pipe)) == list(map(id, rows))
    samples = ap.range(count).map(lambda n: rows[n]["sample"])
    assert list(samples) == [row["sample"] for row in rows]


def test_editing_a_fresh_element_is_no_reuse():
    def rows():
        for n in range(5000):
            row = {"n": n}
            yield row

    edited = ap.from_iterable(rows).map(lambda row: row.update(seen=1) or row, executor="thread")
    assert list(edited) == [{"n": n, "seen": 1} for n in range(5000)]


def test_a_source_and_its_default_functions_share_a_thread_and_take_turns():
    events = []

    def note(name):
        return lambda x, *_: events.append((name, x, threading.get_ident())) or x + (name == "f")

    source = ap.from_iterable(lambda: map(note("source"), range(1, 300)))
    list(source.map(note("g")).filter(note("f")).random_map(note("h")).batch(7))
    assert [event[:2] for event in events] == [
        (name, x) for x in range(1, 300) for name in ("source", "g", "f", "h")
    ]
    assert len({event[2] for event in events}) == 1


def test_fused_stages_keep_their_own_errors_and_figures():
    def slow(x):
        time.sleep(0.004)
        return x

    source = ap.from_iterable(lambda: iter(range(200))).map(slow).filter(lambda x: x % 2)
    items, error = until_error(
        source.map(lambda x: x + 0 // (x - 151), name="last"), ArithmeticError
    )
    assert items == list(range(1, 151, 2))
    assert "in stage last, at element 75" in notes(error)
    with source.map(lambda x: 1 // (x % 5), on_error="skip").batch(50).iterate() as run:
        list(run)
    assert [(each.elements, each.skipped) for each in run.stats().stages] == [
        (200, 0), (200, 0), (100, 0), (80, 20), (2, 0),
    ]  # fmt: skip
    assert run.stats().bottleneck == "map(slow)"


def test_a_fused_lane_stays_on_the_thread_that_made_it_and_gives_that_back():
    def query(n):
        connection = sqlite3.connect(":memory:")
        return closing_after(connection, connection.execute("select ? union select 99", [n]))

    def closing_after(connection, cursor):
        with contextlib.closing(connection):
            yield from cursor

    assert list(ap.range(2).flat_map(query).map(max).repeat(3)) == [0, 99, 1, 99] * 3
    sources = [ap.from_iterable(lambda: iter([0])).map(lambda _: threading.get_ident())] * 200
    assert len(set(ap.concatenate(*sources))) < 50


def test_writes_reach_what_a_function_looks_up():
    groups = {0: [], 1: []}
    for n, group in ap.range(5000).map(lambda n: (n, groups[n % 2])):
        group.append(n)
    assert sorted(groups[0] + groups[1]) == list(range(5000))


def test_copies_keep_the_types_of_their_containers():
    fill, read = in_array()
    pair = collections.namedtuple("pair", "number parts")
    pipe = ap.range(COUNT).map(lambda n: pair(n, collections.defaultdict(list, x=fill(n))))
    got = [(type(x.parts), read(x.parts["x"])) for x in list(pipe)]
    assert got == [(collections.defaultdict, n) for n in range(COUNT)]


def test_records_that_refer_to_each_other():
    nodes = [{} for _ in range(30)]
    for node in nodes:
        node.update(enumerate(nodes))
    assert list(map(id, ap.range(30).map(nodes.__getitem__))) == list(map(id, nodes))


def test_a_loop_can_steer_os_walk(tmp_path):
    for number in range(100):
        (tmp_path / str(number) / "hidden").mkdir(parents=True)
    seen = 0
    for _, folders, _ in ap.from_iterable(os.walk(tmp_path)):
        folders[:] = [name for name in folders if name != "hidden"]
        seen += 1
    assert seen == 101


def test_slices_of_one_iterator_are_refused():
    numbers = iter(range(10 * COUNT))
    source = ap.from_iterable(itertools.islice(numbers, 10) for _ in range(COUNT))
    with pytest.raises(ap.ElementError, match="slices of one iterator"):
        list(source.prefetch())


async def test_a_service_whose_model_reuses_its_output_after_a_warm_up():
    fill, read = in_array()
    pipe = ap.requests().map(lambda n: fill(n) if n > 100 else np.full(3, n))
    async with pipe.serve() as service:
        answers = [await service(n) for n in range(300)]
    assert list(map(read, answers)) == list(range(300))
