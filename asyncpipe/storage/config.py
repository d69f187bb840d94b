"""How files are reached."""

from __future__ import annotations

import os
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple
from urllib.parse import unquote

from asyncpipe.core import checks
from asyncpipe.core.errors import ArgumentError, ArgumentTypeError
from asyncpipe.core.locations import is_web, shown

if TYPE_CHECKING:
    import httpx

    from asyncpipe.storage.zips import Member

Headers = Mapping[str, str]

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")
_OUR_HEADERS = frozenset({"range", "if-range", "if-none-match", "accept-encoding"})


@dataclass(frozen=True, kw_only=True, eq=False)
class Storage:
    """How files are reached. Give it to `list_files`, a reader or `fetch` as `storage=`.

        storage = Storage(headers={"Authorization": "Bearer ..."}, cache_dir="~/.cache/shards")

    Args:
        headers: HTTP headers, or a function (plain or async) that gives them for each request.
        client: your own `httpx.AsyncClient`, for its auth, proxies or transport. It stays open.
        retries: how many attempts in a row may fail without bringing a new byte.
        timeout: seconds that a server may stay silent; None waits for ever.
        cache_dir: where to keep copies of remote files.
        cache_size: the most bytes kept there.
        revalidate: whether to ask the server if a copy is current, each time that it is opened.
        parallel_ranges: the most extra connections that a run uses for large objects.
        max_object_size: the most bytes that `fetch` accepts for one object.
        options: keyword arguments for the object store, such as `endpoint` and `region`.

    Raises:
        ArgumentError: a number is out of range, a header is malformed, or `cache_dir` is a URL.
        ArgumentTypeError: an argument has the wrong type.
    """

    headers: Headers | Callable[[], Headers | Awaitable[Headers]] | None = field(
        default=None, repr=False
    )
    client: httpx.AsyncClient | None = field(default=None, repr=False)
    retries: int = 8
    timeout: float | None = 30.0
    cache_dir: str | os.PathLike[str] | None = None
    cache_size: int = 10 << 30
    revalidate: bool = True
    parallel_ranges: int = 32
    max_object_size: int = 256 << 20
    options: Mapping[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        checks.integer("retries", self.retries, 0)
        checks.integer("cache_size", self.cache_size)
        checks.integer("parallel_ranges", self.parallel_ranges, 0)
        checks.integer("max_object_size", self.max_object_size)
        checks.flag("revalidate", self.revalidate)
        if self.timeout is not None:
            checks.number("timeout", self.timeout)
        if self.client is not None and not hasattr(self.client, "aclose"):
            _refuse("client", "an httpx.AsyncClient", self.client)
        if self.headers is not None and not callable(self.headers):
            object.__setattr__(self, "headers", checked_headers(self.headers))
        if self.options is not None:
            if not isinstance(self.options, Mapping):
                _refuse("options", "a dict", self.options)
            object.__setattr__(self, "options", dict(self.options))
        if self.cache_dir is not None:
            if not isinstance(self.cache_dir, str | os.PathLike):
                _refuse("cache_dir", "a path", self.cache_dir)
            if "://" in (folder := os.fspath(self.cache_dir)):
                raise ArgumentError(f"cache_dir must be a local folder, not {shown(folder)}")
            object.__setattr__(self, "cache_dir", os.path.abspath(os.path.expanduser(folder)))


def _refuse(name: str, wanted: str, value: object) -> None:
    raise ArgumentTypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def checked_headers(headers: Any) -> dict[str, str]:
    """The headers under lower-case names. No message shows a value, which may be a secret."""
    if not isinstance(headers, Mapping):
        _refuse("headers", "a dict, or a function that returns one", headers)
    for name, value in headers.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise ArgumentError("a header's name must be one word, such as 'Authorization'")
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
            raise ArgumentError(f"the header {name} must be one line of ASCII text, as a str")
        if name.lower() in _OUR_HEADERS:
            raise ArgumentError(f"leave out the header {name}: asyncpipe sets it to resume reads")
    return {name.lower(): value.strip() for name, value in headers.items()}


DEFAULT = Storage()


def checked_storage(storage: Any) -> Storage | None:
    if storage is not None and not isinstance(storage, Storage):
        _refuse("storage", "an asyncpipe.Storage", storage)
    checked: Storage | None = storage
    return checked


class Pin(NamedTuple):
    """The commit of the Hub that a file was listed in, and the hash of its content if known."""

    commit: str
    oid: str = ""


class File(str):
    """The path or URL of one file, with the `Storage` that reaches it. Never read as a pattern.

    It is a `str`. `list_files` and `write` give them, and you can make one of a `location`:

        ap.read_csv(ap.File("https://example.org/sales[2024].csv", storage))

    Attributes:
        storage: how the file is reached.
        root: the folder that it was found in, as the user named it. For a pattern, that is the
            folder in which the first wildcard or brace stands. None for a file named in full.
    """

    storage: Storage = DEFAULT
    root: str | None = None
    # What a listing learned, which spares worker processes from asking again.
    member: Member | None = None
    archive = ""  # The zip that holds the member.
    pin: Pin | None = None

    def __new__(
        cls,
        location: str | os.PathLike[str],
        storage: Storage | None = None,
        root: str | None = None,
    ) -> File:
        file = super().__new__(cls, os.fspath(location))
        if isinstance(location, File):
            vars(file).update(vars(location))
        if storage is not None:
            file.storage = storage
        if root is not None:
            file.root = root
        return file

    @property
    def relative(self) -> str:
        """The path below `root`, such as `cat/1.jpg`. Without a root, the file's own name."""
        if self.root is None:
            path = shown(self).rpartition("/")[2]
        else:
            path = shown(self)[len(shown(self.root)) :].lstrip("/")
        return unquote(path) if is_web(self) else path

    def open(self) -> BinaryIO:
        """A blocking, seekable binary file, for libraries such as PyAV and h5py.

            with file.open() as stream, av.open(stream) as video:
                first = next(video.decode(video=0))

        A remote file is read by ranges, with the storage's retries and cache. Its reads block,
        so call this in a plain function, not in an async one.

        Raises:
            StorageError: the file cannot be read, here or at any later read.
        """
        from asyncpipe.storage.blocking import open_blocking  # It is built on this module.

        return open_blocking(self)

    def __repr__(self) -> str:
        return f"File({shown(self)!r})"
