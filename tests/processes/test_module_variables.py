"""A worker sees what the parent has set in the user's modules, as a thread would."""

import importlib
import sys
import textwrap
import uuid

import numpy as np
import pytest

import asyncpipe as ap
from asyncpipe.calls.processes import module_variables

SETTINGS = """
    import argparse, numpy as np
    SIZE = 1
    VOCABULARY = {}
    MEANS = np.zeros(2)
    args = argparse.Namespace(size=1)
    resize = abs

    class Defaults:
        size = 1

        class Inner:
            size = 1

    def configure(size):
        global SIZE
        SIZE = size

    def size():
        return SIZE
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Makes a package of `settings` and `work`, and gives those two."""
    name = f"p{uuid.uuid4().hex}"

    def make(work):
        (folder := tmp_path / name).mkdir()
        for module, source in {"__init__": "", "settings": SETTINGS, "work": work}.items():
            (folder / f"{module}.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)
        return [importlib.import_module(f"{name}.{each}") for each in ("settings", "work")]

    yield make
    for module in [each for each in sys.modules if each.startswith(name)]:
        del sys.modules[module]


def in_worker(fn):
    [result] = ap.range(1).map(fn, executor="process", concurrency=1)
    return result


@pytest.mark.parametrize(
    ("change", "read"),
    [
        ("settings.SIZE = 2", "settings.SIZE"),
        ("settings.configure(2)", "settings.size()"),
        ("settings.VOCABULARY['a'] = 2", "VOCABULARY.get('a', 0)"),
        ("settings.MEANS += 1", "settings.MEANS.sum()"),
        ("settings.args.size = 2", "settings.args.size"),
        ("settings.Defaults.size = 2", "Child().size"),
        ("settings.Defaults.Inner.size = 2", "settings.Defaults.Inner.size"),
        ("settings.resize = np.square", "settings.resize(-2) // 2"),
        ("settings.ADDED = 2", "settings.ADDED"),
        ("settings.SIZE = 2", "decorated()"),
        ("settings.SIZE = 2", "Child().prop"),
        ("settings.SIZE = 2", "TABLE['size']()"),
        ("settings.SIZE = 2", "imports_late()"),
        ("work.Holder()", "HELD"),
    ],
)
def test_a_change_in_the_parent_arrives(package, change, read):
    settings, work = package(f"""
        import functools
        from . import settings
        from .settings import VOCABULARY
        TABLE, HELD = {{"size": settings.size}}, 1

        class Child(settings.Defaults):
            prop = property(lambda self: settings.SIZE)

        class Holder:
            def __init__(self):
                global HELD
                HELD = 2

        @functools.cache
        def decorated():
            return settings.SIZE

        def imports_late():
            from .settings import SIZE
            return SIZE

        def fn(_):
            return {read}
    """)
    exec(change, {"settings": settings, "work": work, "np": np})
    assert in_worker(work.fn) == work.fn(0) == 2


@pytest.mark.parametrize(
    "build",
    [
        lambda data: ap.range(1).map(data.__getitem__, executor="process"),
        lambda data: ap.range(1).map(lambda i: data[i], executor="process", seed=0),
        lambda data: ap.range(1).map(ap.per_worker(lambda _: data.__getitem__), executor="process"),
        lambda data: ap.from_iterable(data).prefetch(executor="process"),
        lambda data: ap.range(1).interleave(lambda i: [data[i]], executor="process"),
    ],
    ids=["method", "closure", "per_worker", "prefetch", "lane"],
)
def test_each_pass_has_the_values_of_its_time(package, build):
    settings, work = package("""
        from . import settings
        class Data:
            def __len__(self):
                return 1
            def __getitem__(self, index):
                return [settings.SIZE][index]
    """)
    pipe = build(work.Data())
    for settings.SIZE in (5, 6, 1):
        assert list(pipe) == [settings.SIZE]


def test_a_module_can_be_given_an_object_of_the_script(run_script, tmp_path):
    (tmp_path / "work.py").write_text("RULE = None\ndef fn(x):\n    return RULE.apply(x)\n")
    script = """
        import work
        class Rule:
            def apply(self, x):
                return x + 10
        work.RULE = Rule()
        print(list(ap.range(2).map(work.fn, executor="process")))
    """
    assert run_script(script) == "[10, 11]"


def test_what_the_function_sets_up_for_itself_stays_its_own(package):
    _, work = package("""
        import os, threading
        is_ready, lock, owner = False, None, None

        class Lazy:
            is_ready, lock = False, None

        def fn(_):
            global is_ready, lock, owner
            if not is_ready:
                is_ready, lock, owner = True, threading.Lock(), os.getpid()
            if not Lazy.is_ready:
                Lazy.is_ready, Lazy.lock = True, threading.Lock()
            with lock, Lazy.lock:
                return owner == os.getpid()
    """)
    assert work.fn(0) and in_worker(work.fn)


def test_what_is_unchanged_or_cannot_be_sent_stays_the_same_object(package):
    _, work = package("""
        import random, sqlite3, numpy as np
        from random import random as draw
        from numpy.random import rand
        MISSING, connection, state = object(), sqlite3.connect(":memory:"), []
        TABLE = {"count": lambda: len(state)}

        def fn(_, default=MISSING):
            state.append(0)
            draws = {(random.seed(1), np.random.seed(1), draw(), rand()) for _ in range(2)}
            count = connection.execute("select 1").fetchone()[0]
            return default is MISSING, len(draws), count, TABLE["count"]()
    """)
    assert in_worker(work.fn) == (True, 1, 1, 1)
    work.connection.close()


def test_a_module_that_only_shares_a_name_with_an_attribute_is_not_imported(run_script, tmp_path):
    (tmp_path / "model.py").write_text("size = 1\n")
    script = """
        import model, sys, types
        options = types.SimpleNamespace(model=types.SimpleNamespace(size=3))
        def fn(_):
            return options.model.size, "model" in sys.modules
        print(*ap.range(1).map(fn, executor="process"))
    """
    assert run_script(script) == "(3, False)"


def test_a_value_over_the_limit_is_left_to_the_import(package, monkeypatch):
    settings, work = package("from . import settings\nfn = lambda _: len(settings.MEANS)")
    monkeypatch.setattr(module_variables, "MOST_BYTES", 10_000)
    for settings.MEANS in (np.zeros(2000), [0.5] * 2000):
        assert in_worker(work.fn) == 2
    settings.MEANS = np.zeros(1000)
    assert in_worker(work.fn) == 1000
