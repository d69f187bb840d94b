"""A finished folder is refused after a change, and only then."""

import os
import re
import subprocess
import sys
import threading
import types
from importlib.util import find_spec

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.writing import identity
from tests.storage.server import Server
from tests.writing.support import contents

PRELUDE = """
import argparse, collections, dataclasses, functools, os, random, sqlite3
import numpy as np
import asyncpipe as ap
"""
# Each program makes `pipe`, or `f` to map, and has N where it is to change.
PROGRAMS = {
    "helper": "def g(n): return n + N\ndef f(n): return g(n)",
    "in a comprehension": "g = lambda n: n + N\nf = lambda n: [g(each) for each in [n]]",
    "constant of a helper": "K = N\ndef g(n): return n + K\ndef f(n): return g(n)",
    "list": "table = [0] * 99 + [N]\nf = lambda n: table[-1]",
    "dict": "config = {'a': {'b': N}}\nf = lambda n: config['a']['b']",
    "array": "w = np.full(3, N)\nf = lambda n: w[n]",
    "arguments": "args = argparse.Namespace(k=N)\nf = lambda n: args.k",
    "default": "def f(n, k=[N]): return k",
    "partial": "f = functools.partial(lambda n, k: k, k=(N,))",
    "decorated": "@functools.cache\ndef g(n): return N\nf = lambda n: g(n)",
    "method": "class A:\n def g(self): return N\n def __call__(self, n): return self.g()\nf = A()",
    "slots": "@dataclasses.dataclass(slots=True)\nclass A: k: int\na = A(N)\nf = lambda n: a.k",
    "beside a connection": "class A:\n def get(self, n): return self.k\n"
    "a = A(); a.db = sqlite3.connect(':memory:'); a.k = N; f = a.get",
    "in a dict with one": "d = {'db': sqlite3.connect(':memory:'), 'k': N}\nf = lambda n: d['k']",
    "steps": "steps = [abs, lambda n: N]\nf = lambda n: [step(n) for step in steps]",
    "seed": "rng = random.Random(N)\nf = lambda n: rng.random()",
    "counter": "n = N\ndef f(_):\n global n\n n += 10\n return n",
    "url": "url = 'http://127.0.0.1:1/vN'\nf = lambda n: url",
    "environment": "os.environ['ASYNCPIPE_K'] = 'N'\nf = lambda n: os.getenv('ASYNCPIPE_K')",
    "module": "settings.k = N\nf = lambda n: settings.k",
    "per_worker": "k = N\nf = ap.per_worker(lambda index: lambda n: k)",
    "input_col": "pipe = ap.from_iterable([[0, 1, 2]]).map(str, input_col=N)",
    "pad_value": "pipe = ap.from_iterable([[1], []]).padded_batch(2, pad_value=N)",
    "keys": "pipe = ap.from_arrays({'aN': np.arange(3)})",
    "deque": "pipe = ap.from_iterable(collections.deque([N]))",
    "generator": "rows = [N]\ndef g(): yield from rows\npipe = ap.from_iterable(g)",
    "one-shot": "pipe = ap.from_iterable(each for each in [N])",
    "dataset": "class A:\n rows = [N]\n def __len__(self): return 1\n"
    " def __getitem__(self, at): return self.rows[at]\npipe = ap.from_iterable(A())",
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_change_in_what_the_functions_refer_to_is_refused(tmp_path, monkeypatch, program):
    monkeypatch.setenv("ASYNCPIPE_K", "")

    def pipeline(number):
        scope = {"__name__": "job", "settings": types.ModuleType("settings")}
        exec(PRELUDE + re.sub(r"N\b", number, program), scope)
        return scope["pipe"] if "pipe" in scope else ap.range(3).map(scope["f"])

    pipe = pipeline("1")
    files, before = pipe.write(tmp_path, "jsonl"), contents(tmp_path)
    assert pipe.write(tmp_path, "jsonl") == pipeline("1").write(tmp_path, "jsonl") == files
    with pytest.raises(ap.StateError, match="has changed"):
        pipeline("2").write(tmp_path, "jsonl")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("mapped", [False, True])
def test_the_same_pipeline_is_refused_once_its_list_has_been_edited(tmp_path, mapped):
    rows = list(range(1000))
    pipe = ap.from_iterable(rows).map(abs) if mapped else ap.from_iterable(rows)
    pipe.write(tmp_path, "jsonl")
    rows[7] = 0
    with pytest.raises(ap.StateError, match="other data"):
        pipe.write(tmp_path, "jsonl")


def test_a_librarys_object_that_holds_a_lock_counts_by_its_type(tmp_path):
    def write(started):
        metric = types.SimpleNamespace(lock=threading.Lock(), started=started)
        return ap.range(3).map(lambda n: metric and n).write(tmp_path, "jsonl")

    assert write(1.5) == write(2.5)


def test_a_record_of_calls_that_jobs_share_makes_no_other_job(tmp_path, caplog):
    def run():
        calls = []

        def note(n):
            calls.append(n)
            return n

        first = ap.range(3).map(note).write(tmp_path / "a", "jsonl")
        return first + ap.range(5).map(note).write(tmp_path / "b", "jsonl")

    assert run() == run() and not caplog.text


@pytest.mark.parametrize("is_small", [True, False])
def test_a_local_input_of_the_same_size_is_noticed(tmp_path, monkeypatch, is_small):
    monkeypatch.setattr(identity, "_MOST_HASHED_BYTES", 99 * is_small)
    pipe = ap.read_lines(path := tmp_path / "in.txt")
    path.write_text("a")
    files = pipe.write(tmp_path / "out", "jsonl")
    if is_small:
        os.utime(path, (1, 1))
    assert pipe.write(tmp_path / "out", "jsonl") == files
    path.write_text("b")
    os.utime(path, (2, 2))
    with pytest.raises(ap.StateError, match="input files have changed"):
        pipe.write(tmp_path / "out", "jsonl")


def test_a_remote_input_is_noticed_and_may_go(tmp_path):
    with Server() as server:
        pipe = ap.read_lines(server.put("/in.txt", b"a"))
        assert (files := pipe.write(tmp_path, "jsonl")) == pipe.write(tmp_path, "jsonl")
        server.put("/in.txt", b"b")
        with pytest.raises(ap.StateError, match="input files have changed"):
            pipe.write(tmp_path, "jsonl")
        server.objects.clear()
        assert pipe.write(tmp_path, "jsonl") == files


def test_an_hdf5_array_is_noticed(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "in.h5", "w") as file:
        pipe = ap.from_arrays(file.create_dataset("x", data=np.zeros(1000)))
        assert pipe.write(tmp_path / "out", "arrays") == pipe.write(tmp_path / "out", "arrays")
        file["x"][7] = 1
        with pytest.raises(ap.StateError, match="other data"):
            pipe.write(tmp_path / "out", "arrays")


@pytest.mark.parametrize("is_small", [True, False])
def test_a_memory_map_is_noticed_by_its_content_or_its_time(tmp_path, monkeypatch, is_small):
    monkeypatch.setattr(identity, "_MOST_HASHED_BYTES", 9999 * is_small)

    def write():
        return ap.from_arrays(np.load(path, "r")).write(tmp_path / "out", "arrays")

    np.save(path := tmp_path / "in.npy", np.zeros(1000))
    assert write() == write()
    np.load(path, "r+")[7] = 1
    os.utime(path, (2, 2))
    with pytest.raises(ap.StateError, match="another job"):
        write()


CLIENTS = """
import asyncio, io, logging, sqlite3, sys, threading
import aiohttp, httpx, torch, tqdm
import asyncpipe as ap

torch.manual_seed(int(sys.argv[2]))
model, seen = torch.nn.Linear(2, 1), set()
limit, bar = ap.RateLimit(1000), tqdm.tqdm(file=io.StringIO())
held = [httpx.Client(), sqlite3.connect(":memory:"), threading.Lock(), logging.getLogger()]

async def main():
    def predict(n):
        seen.add(str(n))
        return session and held and limit and bar is not None and model(torch.ones(2)).item()

    async with aiohttp.ClientSession() as session:
        await ap.range(3).map(predict).awrite(sys.argv[1], "jsonl")

asyncio.run(main())
"""


@pytest.mark.slow
@pytest.mark.skipif(not all(map(find_spec, ["torch", "httpx", "tqdm"])), reason="needs them")
def test_another_process_passes_with_its_own_clients_but_not_with_other_weights(tmp_path):
    def run(seed):
        command = [sys.executable, "-c", CLIENTS, tmp_path, seed]
        return subprocess.run(command, capture_output=True, text=True, timeout=120).stderr

    assert run("0") == run("0") == ""
    assert "since model has changed" in run("1")


def test_ranks_must_share_out_one_order(tmp_path):
    ap.range(10).shuffle(seed=0).shard(2, 0).write(tmp_path, "jsonl")
    with pytest.raises(ap.StateError, match="seeds before shard"):
        ap.range(10).shuffle(seed=1).shard(2, 1).write(tmp_path, "jsonl")
    ap.range(10).shuffle(seed=0).shard(2, 1).shuffle(3, seed=1).write(tmp_path, "jsonl")
    assert sorted(ap.read_jsonl(tmp_path)) == list(range(10))


def test_ranks_must_share_out_the_same_files(tmp_path):
    def write(rank):
        return ap.read_lines(f"{tmp_path}/*.txt").shard(2, rank).write(tmp_path / "out", "jsonl")

    for name in "bc":
        (tmp_path / f"{name}.txt").write_text(name)
    files = write(0)
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(ap.StateError, match="input files have changed"):
        write(1)
    for name in "abc":
        (tmp_path / f"{name}.txt").unlink()
    assert write(0) == files
