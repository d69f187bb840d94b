import cmath
import collections
import errno
import math
import subprocess
import sys
import threading
import types

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.cache import stores as cache_stores
from asyncpipe.cache.fingerprint import fingerprint
from tests.support import plain, run_with_states


@pytest.fixture(params=["memory", "disk"])
def place(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None


def test_only_a_complete_pass_counts(place):
    calls = []
    pipe = ap.range(50_000).map(lambda x: calls.append(x) or x, buffer_size=500).cache(place)
    assert list(pipe.take(3)) == [0, 1, 2]
    with pipe.iterate() as run:
        next(run)
        run.stop()
        assert len(list(run)) < 49_999
    assert not (place and list(place.glob("*")))
    calls.clear()
    assert list(pipe) == list(pipe) == list(range(50_000))
    assert len(calls) == 50_000


def test_its_input_runs_as_epoch_zero(place):
    source = ap.range(20).shuffle(seed=0)
    expected = list(source)
    assert list(source.cache(place).repeat(2).iterate(epoch=5)) == expected * 2


def test_editing_in_place_leaves_the_cache_alone(place):
    def edit(row):
        row["x"] += 1
        row["tags"].append("seen")
        return row

    pipe = ap.range(3).map(lambda i: {"x": np.full(2, i), "tags": []}).cache(place).map(edit)
    expected = [{"x": [i + 1] * 2, "tags": ["seen"]} for i in range(3)]
    assert [plain(list(pipe)) for _ in range(3)] == [expected] * 3


def test_resume_from_a_served_pass_with_or_without_the_cache(place):
    def make(folder, failing=5):
        source = ap.range(40).map(lambda x: x + 0 // (x - failing), on_error="skip")
        return source.cache(folder).shuffle(8, seed=0)

    pipe = make(place)
    list(pipe)
    items, states = run_with_states(pipe)
    elsewhere = place and place.with_name("other")
    for fresh in (pipe, make(elsewhere)):
        assert list(fresh.iterate(state=states[17])) == items[17:]
    with pytest.raises(ap.StateError, match="other elements"):
        list(make(place and place.with_name("third"), failing=30).iterate(state=states[17]))


def test_a_disk_cache_is_rebuilt_when_what_feeds_it_changes(tmp_path):
    folder = tmp_path / "cache"

    def scaled(factor, data=(1, 2), key=None):
        run = ap.from_iterable(data).map(lambda x: x * factor).cache(folder, key=key).iterate()
        return list(run), "built" if len(run.stats().stages) > 1 else "served"

    assert [scaled(2), scaled(2)] == [([2, 4], "built"), ([2, 4], "served")]
    assert scaled(3) == ([3, 6], "built")
    assert scaled(3, (1, 5)) == ([3, 15], "built")
    assert scaled(3, (1, 5), key="v2") == ([3, 15], "built")
    assert list(ap.from_iterable((1, 5)).map(lambda x: x + 3).cache(folder, key="v2")) == [4, 8]
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(
    "read",
    [
        lambda folder: ap.read_lines(folder / "0.txt"),
        lambda folder: ap.read_lines(folder / "*.txt"),
        lambda folder: ap.range(1).flat_map(lambda i: ap.read_lines(folder / f"{i}.txt")),
        lambda folder: ap.from_iterable([str(folder / "0.txt")]).fetch().map(bytes.decode),
    ],
)
def test_a_disk_cache_follows_its_files(tmp_path, read):
    def run():
        run = read(tmp_path).cache(tmp_path / "cache").iterate()
        return list(run), len(run.stats().stages) == 1

    (tmp_path / "0.txt").write_text("old")
    assert [run(), run()] == [(["old"], False), (["old"], True)]
    (tmp_path / "0.txt").write_text("newer")
    assert run() == (["newer"], False)


PROGRAM = """
import os, signal, sys
import asyncpipe as ap
{padding}
WORDS, OFFSET = {{"a", "b", "c"}}, {offset}
def helper(x):
    return x + OFFSET + len(WORDS)
def work(x):
    if x == 90_000 and "KILL" in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)
    return helper(x)
run = ap.range(100_000).map(work).cache(sys.argv[1]).iterate()
print(sum(run) - sum(range(100_000)), "built" if len(run.stats().stages) > 1 else "served")
"""


def test_across_processes_and_a_killed_writer(tmp_path, monkeypatch):
    def run(offset, padding=""):
        code = PROGRAM.format(offset=offset, padding=padding)
        command = [sys.executable, "-c", code, str(tmp_path)]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    with monkeypatch.context() as patch:
        patch.setenv("KILL", "1")
        assert run(0) == ""
    assert not list(tmp_path.glob("*.cache"))
    assert [run(0), run(0, "\n\n# moved"), run(1)] == [
        "300000 built",
        "300000 served",
        "400000 built",
    ]


def test_fingerprints_see_into_objects():
    class Scale:
        def __init__(self, weights):
            self.weights, self.lock, self.itself = weights, threading.Lock(), self

    assert fingerprint(Scale(np.ones(3))) == fingerprint(Scale(np.ones(3)))
    assert fingerprint(Scale(np.ones(3))) != fingerprint(Scale(np.zeros(3)))
    assert fingerprint(np.sin) != fingerprint(np.cos)
    assert fingerprint(str.upper) != fingerprint(str.lower)


def with_constant(n):
    class Config:
        length = n

    return lambda: Config.length


def with_property(n):
    class Config:
        length = property(lambda _: n)

    return Config()


def with_long_chain(n):
    pipe = ap.from_iterable([n])
    for _ in range(40):
        pipe = pipe.map(abs)
    return pipe


def with_cycle_through_a_set(n):
    owner = types.SimpleNamespace(n=n)
    owner.hooks = {lambda: owner}
    return owner


@pytest.mark.parametrize(
    "make",
    [
        with_constant,
        with_property,
        with_long_chain,
        with_cycle_through_a_set,
        lambda n: collections.defaultdict(lambda: n),
        lambda n: {"a": n}.values(),
        lambda n: types.MappingProxyType({"a": n}),
        lambda n: memoryview(bytes([n])),
        lambda n: (x + n for x in range(3)),
        lambda n: np.ma.array([5, 5], mask=[n, 0]),
        lambda n: (math.sqrt, cmath.sqrt)[n],
        lambda n: ap.range(3).map(abs, on_error=("raise", "skip")[n]),
    ],
)
def test_fingerprints_differ_exactly_when_the_output_may(make):
    assert fingerprint(make(0)) == fingerprint(make(0)) != fingerprint(make(1))


def test_a_disk_cache_follows_an_open_file(tmp_path):
    for text in ("old", "newer"):
        (tmp_path / "a.txt").write_text(text)
        with (tmp_path / "a.txt").open() as file:
            assert list(ap.from_iterable(file).cache(tmp_path / "cache")) == [text]


def test_splits_share_a_folder(tmp_path):
    def built(source):
        run = source.cache(tmp_path / "cache").iterate()
        list(run)
        return len(run.stats().stages) > 1

    for name in ("train-0", "val-0"):
        (tmp_path / name).write_text(name)
    splits = [ap.read_lines(tmp_path / name) for name in ("train-*", "val-*", "train-0", "val-0")]
    splits += [ap.from_iterable([1, 2]), ap.from_iterable([3])]
    assert [built(split) for split in splits * 2] == [True] * 6 + [False] * 6
    (tmp_path / "train-1").write_text("more")
    assert built(splits[0])
    assert len(list((tmp_path / "cache").iterdir())) == 6


SCRIPT = """
import enum, asyncpipe as ap, helpers
class Label(enum.Enum):
    CAT = 1
class Vectorizer:
    def __init__(self):
        self._stop_words_id = id(self)
vectorizer = Vectorizer()
run = ap.range(1).map(lambda x: vectorizer and (helpers.size(), Label.CAT)).cache("c").iterate()
[(size, label)] = run
print(size, label is Label.CAT, "built" if len(run.stats().stages) > 1 else "served")
"""


def test_a_scripts_modules_and_classes_across_processes(tmp_path):
    def run(size, unused=0):
        (tmp_path / "helpers.py").write_text(f"UNUSED = {unused}\ndef size(): return {size}")
        command = [sys.executable, "-B", "-c", SCRIPT]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    assert [run(1), run(1, 5), run(2)] == ["1 True built", "1 True served", "2 True built"]


def test_elements_that_only_pickle_by_value(place):
    pipe = ap.range(2).map(lambda n: lambda: n).cache(place)
    assert [[fn() for fn in pipe] for _ in range(2)] == [[0, 1]] * 2


def test_a_damaged_cache_is_an_error_once(tmp_path):
    pipe = ap.range(100).cache(tmp_path)
    list(pipe)
    [path] = tmp_path.iterdir()
    content = path.read_bytes()
    path.write_bytes(content[:50] + b"?" + content[51:])
    with pytest.raises(ap.FormatError, match="damaged"):
        list(pipe)
    assert list(pipe) == list(range(100))
    path.write_bytes(content[:-9])
    assert list(pipe) == list(range(100))
    path.write_bytes(content[:-4] + b"\3\0\0\0")
    with pytest.raises(ap.FormatError, match="format version 3"):
        list(pipe)


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache_stores.FileWriter, "write", full)
    assert list(ap.range(30_000).cache(tmp_path)) == list(range(30_000))
    assert "No space left" in caplog.text
    assert not list(tmp_path.iterdir())


def test_a_resume_does_not_depend_on_when_a_lane_that_may_skip_was_opened():
    def make(may_read, may_open):
        def lane(number):
            if number == 0:
                return ap.range(3).map(lambda x: may_read.wait() and x)
            may_open.wait()
            return ap.range(3).map(int, on_error="skip")

        return ap.range(2).interleave(lane, 1).cache()

    at_once, after_the_save, late = threading.Event(), threading.Event(), threading.Event()
    at_once.set()
    with make(at_once, after_the_save).iterate() as run:
        assert next(run) == 0
        state = run.state_dict()
        after_the_save.set()
    threading.Timer(0.2, late.set).start()
    assert list(make(late, at_once).iterate(state=state)) == [1, 2, 0, 1, 2]
