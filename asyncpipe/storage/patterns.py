"""Brace ranges and lists, and the wildcards of a glob."""

import fnmatch
import re
from collections.abc import Sequence
from itertools import product
from math import prod

from asyncpipe.core.errors import ArgumentError

MOST_NAMES = 1_000_000
_DEEPEST = 16

_RANGE = re.compile(r"(-?\d{1,30})\.\.(-?\d{1,30})(?:\.\.([1-9]\d{0,29}))?", re.ASCII)
_LETTERS = re.compile(r"([a-z])\.\.([a-z])|([A-Z])\.\.([A-Z])")
_PUNCTUATION = re.compile(r"[{},]")
_WILDCARD = re.compile(r"[*?[]")


def has_wildcard(pattern: str) -> bool:
    return _WILDCARD.search(pattern) is not None


def matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether a path's parts fit a glob's. As in a shell, no wildcard matches a leading dot."""
    if not pattern or not parts:
        return not pattern and not parts
    hidden = parts[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        deeper = not hidden and (len(pattern) == len(parts) == 1 or matches(pattern, parts[1:]))
        return deeper or matches(pattern[1:], parts)
    fits = parts[0] == pattern[0] or (not hidden and fnmatch.fnmatchcase(parts[0], pattern[0]))
    return fits and matches(pattern[1:], parts[1:])


def expand_braces(pattern: str, depth: int = 0) -> list[str]:
    """`a{1..3}`, `a{08..10}`, `a{0..9..3}` and `a{x,y}` as in a shell. Other braces stay."""
    if "{" not in pattern:
        return [pattern]
    if depth > _DEEPEST:
        raise ArgumentError(f"a file pattern may nest braces at most {_DEEPEST} deep")
    choices: list[list[str]] = []
    done = 0
    for start, *cuts in _groups(pattern):
        if start < done:
            continue
        items = [pattern[a + 1 : b] for a, b in zip([start, *cuts], cuts, strict=False)]
        names = _sequence(items[0]) if len(items) == 1 else _alternatives(items, depth + 1)
        if names:
            choices += [pattern[done:start]], names
            done = cuts[-1] + 1
            check_count(prod(map(len, choices)))
    return list(map("".join, product(*choices, [pattern[done:]])))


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


def _alternatives(items: list[str], depth: int) -> list[str]:
    names: list[str] = []
    for item in items:
        names += expand_braces(item, depth)
        check_count(len(names))
    return names


def _sequence(text: str) -> list[str]:
    if _LETTERS.fullmatch(text):
        return [chr(code) for code in _between(ord(text[0]), ord(text[-1]), 1)]
    if not (bounds := _RANGE.fullmatch(text)):
        return []
    first, last, step = bounds.groups("1")
    padded = any(re.match(r"-?0\d", end) for end in (first, last))
    width = max(len(first), len(last)) if padded else 0
    return [str(number).zfill(width) for number in _between(int(first), int(last), int(step))]


def _between(first: int, last: int, step: int) -> range:
    check_count(abs(last - first) // step + 1)
    return range(first, last + 1, step) if first <= last else range(first, last - 1, -step)


def check_count(count: int) -> None:
    if count > MOST_NAMES:
        raise ArgumentError(
            f"the braces of a file pattern give more than {MOST_NAMES:,} names: "
            "check the range, or use a glob or a list of names"
        )
