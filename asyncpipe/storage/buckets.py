"""Listing the objects of S3, Cloud Storage and Azure. Everything here blocks."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from asyncpipe.core.errors import StorageError
from asyncpipe.core.locations import shown
from asyncpipe.storage import cloud
from asyncpipe.storage.config import Storage
from asyncpipe.storage.folders import has_suffix, select
from asyncpipe.storage.patterns import has_wildcard, matches


class Buckets:
    """Opens each bucket once, for all the entries of one listing."""

    def __init__(self) -> None:
        self._stores: dict[tuple[str, Storage], Any] = {}

    def _store(self, root: str, storage: Storage) -> Any:
        if (root, storage) not in self._stores:
            self._stores[root, storage] = cloud.connect(root, storage, listing=True)
        return self._stores[root, storage]

    def has(self, location: str, storage: Storage) -> bool:
        """False if the name is free to be a folder's, as Azure's empty objects for folders are."""
        root, key = cloud.split(location)
        store = self._store(root, storage)
        try:
            return bool(store.head(key)["size"])
        except Exception as error:  # Any other failure is for whoever reads the object to report.
            return not isinstance(cloud.failure(location, error), FileNotFoundError)

    def matching(self, pattern: str, storage: Storage) -> list[str]:
        root, key = cloud.split(pattern)
        store = self._store(root, storage)
        try:
            keys = list(_walk(store, [], key.split("/")))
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
    prefix = "".join(f"{name}/" for name in folder)
    if pattern[0] in ("**", ""):
        objects = [item for page in store.list(prefix or None, chunk_size=1000) for item in page]
        parents = {item["path"].rpartition("/")[0] for item in objects}
        folders = {each for path in parents for each in accumulate(path.split("/"), "{}/{}".format)}
    else:
        level = store.list_with_delimiter(prefix or None)
        objects, folders = level["objects"], set(level["common_prefixes"])
        if len(pattern) > 1:
            names = [below.rpartition("/")[2] for below in folders]
            for name in [pattern[0]] if pattern[0] in names else names:
                if matches(pattern[:1], [name]):
                    yield from _walk(store, [*folder, name], pattern[1:])
    sizes = {item["path"][len(prefix) :]: item["size"] for item in objects}
    sizes.pop("", None)
    for name in select("/".join(pattern), sizes):
        key = prefix + name
        if sizes[name] or not (key in folders or _is_marker(store, key)):
            yield key


def _is_marker(store: Any, key: str) -> bool:
    """Whether an empty object stands for a folder, as consoles and Hadoop make them.

    obstore lists `a/` as `a`, and then finds no object of that name. A name with a suffix is
    spared the request, since data sets may hold thousands of empty label files.
    """
    if key.endswith("_$folder$"):
        return True
    if has_suffix(key):
        return False
    try:
        said = store.get(key).attributes
    except FileNotFoundError:
        return True
    return said.get("hdi_isfolder") == "true" or "x-directory" in said.get("Content-Type", "")
