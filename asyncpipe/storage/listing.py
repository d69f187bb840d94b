"""From what the user wrote to the names of files."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from asyncpipe.core import descriptors
from asyncpipe.core.errors import ArgumentError, StorageError
from asyncpipe.core.locations import is_local, is_web, shown
from asyncpipe.storage import cloud, local
from asyncpipe.storage.config import File, Storage
from asyncpipe.storage.patterns import (
    Size,
    checked_glob,
    expand_braces,
    has_wildcard,
    matches,
    size_of,
)
from asyncpipe.storage.reply import NotFound


class Glob(NamedTuple):
    pattern: str
    storage: Storage


def check_expansion(texts: Iterable[str]) -> None:
    """Refuses patterns whose braces give too much between them, before any is expanded."""
    total = Size()
    for text in texts:
        if "{" in text and not isinstance(text, File):
            path, mark, query = text.partition("?") if is_web(text) else (text, "", "")
            if is_local(text) and os.path.lexists(os.path.expanduser(local.path_of(text))):
                continue
            if (size := size_of(path).times(Size(1, len(mark + query)))).names > 1:
                total = total.plus(size)


def parse(text: str, storage: Storage) -> Sequence[File | Glob]:
    """All that can be known without a listing."""
    if not text:
        raise ArgumentError("a file's name cannot be empty")
    check_expansion([text])
    if is_web(text):  # HTTP has no listing, and a query belongs to the server.
        path, mark, query = text.partition("?")
        return [File(name + mark + query, storage) for name in expand_braces(path)]
    if is_local(text):
        text = os.path.expanduser(local.path_of(text))
        if "{" in text and os.path.lexists(text):
            return [File(text, storage)]
    elif not cloud.split(text)[1].rpartition("/")[2]:
        raise ArgumentError(f"{text} names no object: for all below it, add /**")
    names = expand_braces(text)
    return [Glob(name, storage) if has_wildcard(name) else File(name, storage) for name in names]


def resolve(entries: Sequence[File | Glob]) -> list[File]:
    """The files of each entry, in order. This blocks."""
    files: list[File] = []
    stores: dict[tuple[str, Storage], Any] = {}
    listed: dict[Glob, list[File]] = {}
    repeated = Size()
    for entry in entries:
        if isinstance(entry, File):
            files.append(entry)
            continue
        if entry in listed:  # Braces such as {,}{,} give one glob many times.
            repeated = repeated.plus(Size(len(listed[entry])))
        else:
            listed[entry] = _matching(entry, stores)
        files += listed[entry]
    return files


def _matching(entry: Glob, stores: dict[tuple[str, Storage], Any]) -> list[File]:
    pattern, storage = entry
    if is_local(pattern):
        try:
            names = descriptors.retrying(_on_disk, pattern)
        except OSError as error:
            raise local.failure(pattern, error) from None
    else:
        names = _in_bucket(checked_glob(pattern), storage, stores)
    if not names:
        raise NotFound(f"no file matches {shown(pattern)}")
    return [File(name, storage) for name in sorted(set(names))]


def _on_disk(pattern: str) -> list[str]:
    if os.path.isfile(pattern):
        return [pattern]
    pattern = checked_glob(pattern)
    folder = os.path.dirname(pattern)
    while has_wildcard(folder) and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    # A folder that exists is meant as it is spelled, brackets and all.
    escaped = glob.escape(folder) + pattern[len(folder) :]
    descriptors.check()  # glob passes over a folder that it cannot open.
    names = {name for name in glob.iglob(escaped, recursive=True) if not os.path.isdir(name)}
    descriptors.check()
    return list(names)


def _in_bucket(pattern: str, storage: Storage, stores: dict[tuple[str, Storage], Any]) -> list[str]:
    root, key = cloud.split(pattern)
    if (root, storage) not in stores:
        stores[root, storage] = cloud.connect(root, storage, listing=True)
    try:
        keys = list(_walk(stores[root, storage], [], key.split("/")))
    except Exception as error:
        failure = cloud.failure(pattern, error)
        if not isinstance(failure, StorageError):
            failure = StorageError(f"cannot list {shown(pattern)}: {failure}")
        raise failure from None
    return [pattern] if key in keys else [f"{root}/{found}" for found in keys]


def _walk(store: Any, folder: list[str], pattern: list[str]) -> Iterator[str]:
    """One level at a time, so that folders which cannot match are never listed."""
    while len(pattern) > 1 and not has_wildcard(pattern[0]):
        folder, pattern = [*folder, pattern[0]], pattern[1:]
    prefix, depth = "/".join(folder) or None, len(folder)
    if pattern[0] == "**":
        objects = [item for page in store.list(prefix, chunk_size=1000) for item in page]
    else:
        level = store.list_with_delimiter(prefix)
        objects = level["objects"]
        if len(pattern) > 1:
            names = [below.rpartition("/")[2] for below in level["common_prefixes"]]
            for name in [pattern[0]] if pattern[0] in names else names:
                if matches(pattern[:1], [name]):
                    yield from _walk(store, [*folder, name], pattern[1:])
    # Consoles mark a folder with an empty object, which obstore lists without its closing slash.
    parents = {item["path"].rpartition("/")[0] for item in objects}
    for item in objects:
        key = item["path"]
        if (item["size"] or key not in parents) and matches(pattern, key.split("/")[depth:]):
            yield key
