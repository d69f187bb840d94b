"""A disk cache refuses what it cannot see into, and minds nothing that has no say."""

import abc
import asyncio
import contextlib
import csv
import functools
import io
import json
import logging
import mmap
import multiprocessing
import os
import queue
import socket
import sqlite3
import struct
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tqdm import tqdm

import asyncpipe as ap
from asyncpipe.cache.fingerprint import fingerprint


def parquet(path):
    pq.write_table(pa.table({"a": [1]}), path)
    return pq.ParquetFile(path)


def replaced(path):
    file = path.open()
    path.with_name("new").write_text("new")
    os.replace(path.with_name("new"), path)
    return file


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_text("one\ntwo\n")
    return tmp_path / "data"


def holding(thing):
    return ap.range(2).map(lambda n: [n, thing][0])


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (parquet, "ParquetFile"),
        (lambda _: sqlite3.connect(":memory:"), "sqlite3.Connection"),
        (lambda _: socket.socket(), "socket"),
        (lambda _: csv.reader(["a,b"]), "csv.reader"),
        (lambda _: {queue.SimpleQueue()}, "SimpleQueue"),
        (lambda path: path.open("r+"), "open file .*data"),
        (lambda path: open(os.open(path, os.O_RDONLY)), "open file"),  # noqa: SIM115
        (replaced, "open file .*data"),
        (lambda _: tqdm(csv.reader([]), disable=True), "csv.reader"),
        (lambda _: [threading.Thread(args=[rows := csv.reader([])]), rows], "csv.reader"),
    ],
)
def test_a_handle_to_data_needs_a_key(path, tmp_path, make, name):
    with contextlib.ExitStack() as stack:
        thing = make(path)
        if hasattr(thing, "close"):
            stack.callback(thing.close)
        with pytest.raises(ap.ArgumentError, match=f"{name}.*key="):
            list(holding(thing).cache(tmp_path / "cache"))
        assert list(holding(thing).cache()) == [0, 1]
        for stages in 3, 1:
            run = holding(thing).cache(tmp_path / "cache", key="v1").iterate()
            assert (list(run), len(run.stats().stages)) == ([0, 1], stages)


def test_what_has_no_say_is_allowed(path):
    class Model(abc.ABC):
        make, load = staticmethod(len), classmethod(lambda cls: cls)

        @abc.abstractmethod
        def run(self): ...

    with (
        ThreadPoolExecutor() as pool,
        path.open("a") as log,
        tqdm(total=1, file=io.StringIO()) as bar,
        tqdm(range(3)) as loop_bar,
    ):
        pool.submit(int).result()
        with path.open() as closed:
            pass
        fingerprint(
            [threading.Lock(), threading.RLock(), threading.Event(), asyncio.Semaphore()],
            [multiprocessing.Lock(), logging.getLogger(), logging.StreamHandler(), sys.stderr],
            [sys.stdout.write, pool, log, closed, bar, loop_bar, ap.Storage(), ap.RateLimit(1)],
            [Model, functools.singledispatch(abs), functools.cache(abs), json.JSONDecoder()],
        )


def test_what_can_be_seen_is_hashed(path):
    with mmap.mmap(-1, 9) as memory:
        before = fingerprint(memory)
        assert fingerprint(memory) == before
        memory[8] = 1
        assert fingerprint(memory) != before
    assert fingerprint(struct.Struct("<i")) != fingerprint(struct.Struct(">i"))
    one, two = {1}, {2}
    assert fingerprint(weakref.ref(one)) != fingerprint(weakref.ref(two))
    with path.open() as file:
        before = fingerprint(file)
        next(file)
        assert fingerprint(file) != before
