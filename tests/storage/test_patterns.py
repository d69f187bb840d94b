import random
import shutil
import subprocess

import pytest

import asyncpipe as ap
from asyncpipe.core.errors import ArgumentError
from asyncpipe.storage.names import check_expansion
from asyncpipe.storage.patterns import expand_braces, matches


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("a{08..10}", "a08 a09 a10"),
        ("{3..1}", "3 2 1"),
        ("{0..10..5}", "0 5 10"),
        ("{a..c}", "a b c"),
        ("{x,y}{1,2}", "x1 x2 y1 y2"),
        ("a{,b{1..2}}", "a ab1 ab2"),
        ("{name}{}{a,b", "{name}{}{a,b"),
        ("{v{1,2}}", "{v1} {v2}"),
    ],
)
def test_braces(pattern, names):
    assert expand_braces(pattern) == names.split()


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_braces_agree_with_bash():
    rng = random.Random(0)

    def pattern(depth):
        if not depth:
            return rng.choice(["a", "-", "{1..3}", "{09..11}", "{2..-1}", "{c..a}", "{1..9..4}"])
        return rng.choice(["{%s,%s}", "%s_%s", "x%s{%s,}"]) % (pattern(depth - 1), pattern(0))

    patterns = ["f" + pattern(rng.randrange(4)) for _ in range(100)]
    script = "".join(f"echo {text}\n" for text in patterns)
    lines = subprocess.check_output(["bash"], input=script, text=True).splitlines()
    assert [expand_braces(text) for text in patterns] == [line.split() for line in lines]


@pytest.mark.parametrize(
    "pattern",
    ["{0..99999999999999999999}", "{1..1001}{1..1000}", "{a,b}" * 99, "{a," * 99 + "}" * 99],
)
def test_an_explosion_is_refused(pattern):
    with pytest.raises(ArgumentError, match=r"1,000,000|deep"):
        expand_braces(pattern)


@pytest.mark.parametrize(
    "texts",
    [
        ["{1..999999}" + "x" * 1000],
        ["http://127.0.0.1/{1..999999}?" + "x" * 1000],
        ["{1..900000}"] * 1000,
        ["{,}" * 30],
        ["{" + "{1..999999}," * 1000 + "}"],
        ["{a}" * 400_000],
    ],
    ids=["long names", "long query", "many patterns", "empty", "nested", "long pattern"],
)
def test_the_size_is_refused_before_any_name_is_made(texts):
    with pytest.raises(ArgumentError, match=r"(1|250),000,000"):
        check_expansion(texts)


def test_long_patterns_that_give_little_are_quick():
    assert expand_braces("{" * 100_000 + "}" * 100_000) == ["{" * 100_000 + "}" * 100_000]
    assert expand_braces("{1..1}" * 30_000 + "{1..2000}")[-1] == "1" * 30_000 + "2000"
    assert not matches(["**", "a"] * 30 + ["b"], ["a"] * 2000)


def test_limits_of_globs(tmp_path):
    folder = tmp_path.joinpath(*"a" * 20)
    folder.mkdir(parents=True)
    for name in range(9):
        (folder / str(name)).touch()
    assert len(list(ap.list_files(f"{tmp_path}/{'**/' * 40}*"))) == 9
    for pattern in "**/a/" * 5 + "*", "*/" * 1500 + "*", "[" * 5000, "**/*" + "{,}" * 17:
        with pytest.raises(ArgumentError, match=r"at most|more than"):
            list(ap.list_files(f"{tmp_path}/{pattern}"))
