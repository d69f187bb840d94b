"""What a folder or a glob stands for: on disk, and among names that a service has listed."""

import fnmatch
import functools
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator

from asyncpipe.core import descriptors
from asyncpipe.storage.patterns import has_wildcard, matches

_SUFFIX = re.compile(r"\.\d*[a-z]\w*$", re.IGNORECASE)
# What people, tools and file managers leave beside data.
_COMPANION = re.compile(
    r"(readme|licen[cs]e|copying|citation|changelog)(\.(md|txt|rst|cff))?"
    r"|thumbs\.db|desktop\.ini|(md5|sha\d+)sums(\.txt)?|dataset_(info|infos|dict)\.json"
    r"|.*(\.(crc|md5|sha1|sha256|sha512|index)|_\$folder\$|\._copying_)",
    re.IGNORECASE,
)
# Cameras begin a name with an underscore for one colour space, as in _DSC0001.JPG.
_PHOTO = re.compile(
    r"_.*\.(jpe?g|png|tiff?|hei[cf]|hif|dng|cr[23]|nef|arw|raf|orf|rw2|pef)", re.IGNORECASE
)
_SYSTEM_FOLDERS = frozenset({"lost+found", "system volume information", "$recycle.bin"})


def has_suffix(name: str) -> bool:
    """True of `a.tar`, but not of `v1.0`."""
    return _SUFFIX.search(name) is not None


def is_data_file(name: str) -> bool:
    is_private = name.startswith(("_", ".")) and not _PHOTO.fullmatch(name)
    return not (is_private or _COMPANION.fullmatch(name))


def is_data_folder(name: str) -> bool:
    """As in Spark, `_day=1` is a partition, though `_temporary` is not."""
    is_private = name.startswith("_") and "=" not in name
    return not (is_private or name.startswith(".") or name.lower() in _SYSTEM_FOLDERS)


def select(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that a glob matches. One that is empty or ends with a slash means data files."""
    *above, last = pattern.split("/")
    if last == "**":
        above, last = [*above, "**"], "*"
    fits = re.compile(("" if last.startswith(".") else r"(?!\.)") + fnmatch.translate(last)).match

    @functools.cache
    def is_wanted(folder: str) -> bool:
        parts = folder.split("/") if folder else []
        return any(
            matches([*above, "*"], [*parts[:depth], "file"])
            and all(map(is_data_folder, parts[depth:]))
            for depth in range(len(parts) if last else 0, len(parts) + 1)
        )

    found = []
    for name in names:
        folder, _, base = name.rpartition("/")
        if is_wanted(folder) and ((base == last or fits(base)) if last else is_data_file(base)):
            found.append(name)
    return found


def on_disk(pattern: str) -> list[str]:
    """Like `select`, for local files. This blocks."""
    if os.altsep:
        pattern = pattern.replace(os.sep, os.altsep)
    folder = os.path.dirname(pattern)
    # A folder that exists is meant as it is spelled, brackets and all.
    while has_wildcard(folder) and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return list(_glob(folder, pattern[len(folder) :].lstrip("/").split("/")))


def _glob(folder: str, pattern: list[str]) -> Iterator[str]:
    part, *rest = pattern
    if pattern in ([""], ["**", ""]):
        for path, names in _walk(folder, only_data=True):
            yield from _joined(path, filter(is_data_file, names))
    elif part == "**":
        for path, names in _walk(folder, only_data=False):
            if len(rest) > 1:
                yield from _glob(path, rest)
            else:
                yield from _joined(path, select(rest[0] if rest else "*", names))
    elif not has_wildcard(part):
        path = os.path.join(folder, part)
        if rest:
            yield from _glob(path, rest)
        elif os.path.lexists(path) and not os.path.isdir(path):
            yield path
    elif rest:
        for name in select(part, [below.name for below in _scan(folder)[1]]):
            yield from _glob(os.path.join(folder, name), rest)
    else:
        yield from _joined(folder, select(part, _scan(folder)[0]))


def _joined(folder: str, names: Iterable[str]) -> Iterator[str]:
    return map(os.path.join(folder, "").__add__, names)


def _walk(top: str, *, only_data: bool) -> Iterator[tuple[str, list[str]]]:
    """Each folder at any depth with the names of its files, once however many links lead to it.

    Links come last, so a folder goes by its own name where it has one. A link that leads back to
    `top` or above it is not followed.
    """
    real_top = os.path.realpath(top)
    pending, seen = deque([(top, real_top)]), set()
    while pending:
        folder, real = pending.popleft()
        if real in seen:
            continue
        seen.add(real)
        names, folders = _scan(folder)
        yield folder, names
        for below in sorted(folders, key=lambda entry: entry.name):
            if below.name.startswith(".") or (only_data and not is_data_folder(below.name)):
                continue
            path = os.path.join(folder, below.name)
            if not below.is_symlink():
                pending.appendleft((path, os.path.join(real, below.name)))
            elif not real_top.startswith(os.path.join(target := os.path.realpath(path), "")):
                pending.append((path, target))


def _scan(folder: str) -> tuple[list[str], list[os.DirEntry[str]]]:
    """The names of the files, and the folders. A forbidden folder may hold data, so it raises."""
    names, folders = [], []
    try:
        with descriptors.retrying(lambda: os.scandir(folder or ".")) as entries:
            for entry in entries:
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    folders.append(entry)
                else:
                    names.append(entry.name)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except PermissionError:
        if _SYSTEM_FOLDERS.isdisjoint(folder.lower().replace(os.sep, "/").split("/")):
            raise
    return names, folders
