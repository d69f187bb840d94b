"""From what the user wrote to files and globs, without a listing."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from asyncpipe.core.errors import ArgumentError
from asyncpipe.core.locations import is_hub, is_local, is_web
from asyncpipe.storage import cloud, folders, hub, local, zips
from asyncpipe.storage.config import File, Storage
from asyncpipe.storage.patterns import Size, expand_braces, has_wildcard, size_of

_FIXED = re.compile(r"[^*?[{]*")
_SUFFIX = re.compile(r"\.\d*[a-z]\w*(\.(gz|zst|bz2|xz))?$", re.IGNORECASE)
_SHARD_NUMBER = re.compile(r"[-_]\d{5,}$")
_MOST_LOOKED_UP = 16
_MANY_IN_A_FOLDER = 1000


class Glob(NamedTuple):
    """What only a listing can turn into files.

    A pattern that ends with a slash means the data files of a folder. One with neither that nor
    a wildcard means the file of that name if there is one, and otherwise the folder.
    """

    pattern: str
    storage: Storage
    root: str | None = None  # For `File.root`.
    group: str = ""  # Of the globs that share one, only one needs to match.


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
    return parse_all([text], storage)


def parse_all(texts: Sequence[str], storage: Storage) -> list[File | Glob]:
    """The same for several texts. A `File` among them stays as it is."""
    check_expansion(texts)
    entries: list[File | Glob] = []
    typed = []  # The places of plain names, any of which may be a folder's.
    for text in texts:
        if isinstance(text, File):
            entries.append(text)
            continue
        for entry in _expanded(text, storage):
            if isinstance(entry, File):
                typed.append((len(entries), entry))
            entries.append(entry)
    on_disk = _folders_among([file for _, file in typed if is_local(file)])
    for place, file in typed:
        root = str(file) if file.root is None else file.root
        if file in on_disk:
            entries[place] = Glob(file + "/", storage, root)
        elif len(typed) <= _MOST_LOOKED_UP and _may_be_a_folder(file):
            entries[place] = Glob(str(file), storage, root)
    return entries


def _expanded(text: str, storage: Storage) -> Sequence[File | Glob]:
    if not text:
        raise ArgumentError("a file's name cannot be empty")
    if is_web(text):  # HTTP has no listing, and a query belongs to the server.
        path, mark, query = text.partition("?")
        return _entries(path, expand_braces(path), storage, mark + query)
    if is_local(text):
        text = os.path.expanduser(local.path_of(text))
        if "{" in text and os.path.lexists(text):
            return [File(text.rstrip("/"), storage)]
        if has_wildcard(text) and os.path.isdir(text):
            return [File(text.rstrip("/"), storage)]
    names = expand_braces(text)
    if not is_local(text):
        names = list(map(_checked, names))
    return _entries(text if "{" in text else names[0], names, storage)


def _checked(name: str) -> str:
    """A whole bucket or repository is a folder."""
    path = hub.split(name).path if is_hub(name) else cloud.split(name)[1]
    return name if path else name.rstrip("/") + "/"


def _entries(text: str, names: list[str], storage: Storage, query: str = "") -> list[File | Glob]:
    if names == [text] and not needs_listing(text):
        return [File(text + query, storage)]
    root = _root(text)
    return [
        Glob(name + query, storage, root, _SUFFIX.sub("", name) if len(names) > 1 else "")
        if needs_listing(name)
        else File(name + query, storage, root)
        for name in names
    ]


def needs_listing(name: str) -> bool:
    if is_web(name):  # Only a zip can be listed there.
        inner = next(zips.splits(name), ("", "file"))[1]
        return inner[-1:] in ("", "/") or has_wildcard(inner)
    return name.endswith("/") or has_wildcard(name)


def _root(pattern: str) -> str:
    """The folder in which the first wildcard or brace stands."""
    folder, slash, _ = _FIXED.findall(pattern)[0].rpartition("/")
    return str(folder or slash)


def _may_be_a_folder(file: File) -> bool:
    """Only a request can tell, so it is made only for names that do not look like a file's."""
    if is_web(file) or (is_local(file) and not zips.may_be_member(file)):
        return False
    return not (folders.has_suffix(file) or _SHARD_NUMBER.search(file))


def _folders_among(paths: list[File]) -> set[str]:
    """A parent of many is listed instead, which is much quicker on a network's disk."""
    if len(paths) < _MANY_IN_A_FOLDER:
        return set(filter(os.path.isdir, paths))
    places = [os.path.split(str(path)) for path in paths]
    below: dict[str, set[str]] = {}
    for parent, count in Counter(parent for parent, _ in places).items():
        if count >= _MANY_IN_A_FOLDER:
            with suppress(OSError), os.scandir(parent or ".") as entries:
                below[parent] = {entry.name for entry in entries if entry.is_dir()}
    return {
        path
        for path, (parent, name) in zip(paths, places, strict=True)
        if (name in below[parent] if parent in below else os.path.isdir(path))
    }
