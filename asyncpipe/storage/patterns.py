"""Brace ranges and lists, and the wildcards of a glob."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from itertools import chain, groupby, product
from typing import NamedTuple

from asyncpipe.core.errors import ArgumentError

MOST_NAMES = 1_000_000
MOST_CHARACTERS = 250_000_000  # Of all those names together.
MOST_DOUBLE_STARS = 4
MOST_LEVELS = 100
LONGEST_GLOB = 4096
LONGEST_PATTERN = 1_000_000
_DEEPEST = 16
_LONGEST_RANGE = 100

_RANGE = re.compile(r"(-?\d{1,30})\.\.(-?\d{1,30})(?:\.\.([1-9]\d{0,29}))?", re.ASCII)
_LETTERS = re.compile(r"([a-z])\.\.([a-z])|([A-Z])\.\.([A-Z])")
_PUNCTUATION = re.compile(r"[{},]")
_WILDCARD = re.compile(r"[*?[]")


def has_wildcard(pattern: str) -> bool:
    return _WILDCARD.search(pattern) is not None


def matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether a path's parts fit a glob's. As in a shell, no wildcard matches a leading dot."""
    reached = {0}  # The numbers of parts that the pattern so far can stand for.
    for place, glob in enumerate(pattern, 1):
        if glob != "**":
            reached = {at + 1 for at in reached if at < len(parts) and _fits(glob, parts[at])}
            continue
        deeper: set[int] = set()
        for at, part in enumerate(parts):
            if (at in reached or at in deeper) and not part.startswith("."):
                deeper.add(at + 1)
        reached = deeper if place == len(pattern) else reached | deeper
    return len(parts) in reached


def _fits(glob: str, part: str) -> bool:
    hidden = part.startswith(".") and not glob.startswith(".")
    return part == glob or (not hidden and fnmatch.fnmatchcase(part, glob))


def checked_glob(pattern: str) -> str:
    """The glob with `**/**` as `**`, which finds the same files without finding each many times."""
    if len(pattern) > LONGEST_GLOB:
        raise ArgumentError(f"a glob may be at most {LONGEST_GLOB:,} characters long")
    parts = pattern.split("/")
    parts = [b for a, b in zip(["", *parts], parts, strict=False) if not a == b == "**"]
    if parts.count("**") > MOST_DOUBLE_STARS or len(parts) > MOST_LEVELS:
        raise ArgumentError(
            f"a glob may have at most {MOST_LEVELS} levels of folders, and {MOST_DOUBLE_STARS} "
            "of them ** (one ** matches any depth)"
        )
    return "/".join(parts)


class Size(NamedTuple):
    """Of what braces would give. It is known before any name is made."""

    names: int = 0
    characters: int = 0

    def plus(self, other: "Size") -> "Size":
        return Size(self.names + other.names, self.characters + other.characters).checked()

    def times(self, other: "Size") -> "Size":
        """Of each of these names followed by each of the others."""
        characters = self.characters * other.names + other.characters * self.names
        return Size(self.names * other.names, characters).checked()

    def checked(self) -> "Size":
        if self.names > MOST_NAMES:
            raise _too_many(f"{MOST_NAMES:,} names")
        if self.characters > MOST_CHARACTERS:
            raise _too_many(f"{MOST_CHARACTERS:,} characters of names")
        return self


def _too_many(limit: str) -> ArgumentError:
    return ArgumentError(
        f"the braces of the file patterns give more than {limit}: "
        "check the range, or use a glob or a list of names"
    )


class _Choice(NamedTuple):
    """One place in a pattern. `options` is to be read once, after all sizes have been checked."""

    size: Size
    options: Iterable[str]


def expand_braces(pattern: str) -> list[str]:
    """`a{1..3}`, `a{08..10}`, `a{0..9..3}` and `a{x,y}` as in a shell. Other braces stay."""
    return list(_parse(pattern, 0).options) if "{" in pattern else [pattern]


def size_of(pattern: str) -> Size:
    return _parse(pattern, 0).size


def _parse(pattern: str, depth: int) -> _Choice:
    if "{" not in pattern:
        return _literal(pattern)
    if depth > _DEEPEST:
        raise ArgumentError(f"a file pattern may nest braces at most {_DEEPEST} deep")
    if len(pattern) > LONGEST_PATTERN:
        raise ArgumentError(
            f"a pattern with braces may have at most {LONGEST_PATTERN:,} characters"
        )
    choices: list[_Choice] = []
    size, done = Size(1), 0
    for start, *cuts in _groups(pattern):
        if start < done or (len(cuts) == 1 and cuts[0] - start > _LONGEST_RANGE):
            continue
        items = [pattern[a + 1 : b] for a, b in zip([start, *cuts], cuts, strict=False)]
        if choice := _sequence(items[0]) if len(items) == 1 else _alternatives(items, depth + 1):
            choices += _literal(pattern[done:start]), choice
            size = size.times(choices[-2].size).times(choice.size)
            done = cuts[-1] + 1
    choices.append(_literal(pattern[done:]))
    return _Choice(size.times(choices[-1].size), _combinations(choices))


def _literal(text: str) -> _Choice:
    return _Choice(Size(1, len(text)), (text,))


def _combinations(choices: list[_Choice]) -> Iterable[str]:
    # Neighbours that offer no choice are joined first, or each name would cost a step for each.
    places: list[list[str]] = []
    for is_fixed, run in groupby((list(c.options) for c in choices), lambda o: len(o) == 1):
        lists = list(run)
        places += [["".join(options[0] for options in lists)]] if is_fixed else lists
    yield from map("".join, product(*places))


def _groups(pattern: str) -> list[list[int]]:
    """Where each pair of braces opens, has its own commas, and closes."""
    unclosed: list[list[int]] = []
    groups = []
    for mark in _PUNCTUATION.finditer(pattern):
        if mark[0] == "{":
            unclosed.append([mark.start()])
        elif unclosed:
            unclosed[-1].append(mark.start())
            if mark[0] == "}":
                groups.append(unclosed.pop())
    return sorted(groups)


def _alternatives(items: list[str], depth: int) -> _Choice:
    size, options = Size(), []
    for item in items:
        choice = _parse(item, depth)
        size = size.plus(choice.size)
        options.append(choice.options)
    return _Choice(size, chain.from_iterable(options))


def _sequence(text: str) -> _Choice | None:
    if _LETTERS.fullmatch(text):
        codes = _between(ord(text[0]), ord(text[-1]), 1)
        return _Choice(Size(len(codes), len(codes)), map(chr, codes))
    if not (bounds := _RANGE.fullmatch(text)):
        return None
    first, last, step = bounds.groups("1")
    longest = max(len(first), len(last))
    width = longest if any(re.match(r"-?0\d", end) for end in (first, last)) else 0
    numbers = _between(int(first), int(last), int(step))
    size = Size(len(numbers), len(numbers) * longest)
    return _Choice(size, (str(number).zfill(width) for number in numbers))


def _between(first: int, last: int, step: int) -> range:
    Size(abs(last - first) // step + 1).checked()
    return range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
