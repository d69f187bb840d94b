"""What a remote back end gives the reader: the reply to one request, or a kind of failure."""

from collections.abc import Awaitable
from typing import NamedTuple, Protocol

from asyncpipe.core.errors import StorageError
from asyncpipe.core.locations import digest, scrubbed, shown
from asyncpipe.storage.config import File

BLOCK = 512 << 10

ByteRange = tuple[int, int | None]  # The first byte, and the one past the last or None for all.


class NotFound(StorageError, FileNotFoundError):
    """There is no such file or object."""


class Forbidden(StorageError, PermissionError):
    """The file may not be read with these credentials."""


class Transient(Exception):
    """Another attempt may succeed, after `delay` seconds if the server asked for that."""

    def __init__(self, reason: str, delay: float = 0.0) -> None:
        super().__init__(reason)
        self.delay = delay


class Unchanged(Exception):
    """The object still has the entity tag that the request named."""


class BadRange(Exception):
    """The object ends before the range begins."""


class Unproven(str):
    """A version that may stay the same when the content changes."""


class Stamp(NamedTuple):
    """What a server says about an object's version. Any part may be missing."""

    etag: str
    modified: str
    size: int | None

    @property
    def trusted(self) -> bool:
        """Whether a change of content would show here."""
        return bool(self.etag or self.modified)

    @property
    def version(self) -> str:
        return digest(_bare(self.etag)) if self.etag else digest(self.modified, self.size)

    def matches(self, other: "Stamp") -> bool:
        if self.size != other.size and None not in (self.size, other.size):
            return False
        if self.etag and other.etag:
            return _bare(self.etag) == _bare(other.etag)
        return self.modified == other.modified and (bool(self.modified) or self.etag == other.etag)


def _bare(etag: str) -> str:
    """Servers mark the tag of a reply that they compress, though the content is the same."""
    return etag.removeprefix("W/").strip('"').removesuffix("-gzip")


class Body(Protocol):
    async def read(self) -> bytes:
        """What has arrived, up to about `BLOCK` bytes; empty at the end."""

    async def aclose(self) -> None:
        """May be called more than once."""


class Content(Body, Protocol):
    """The content of one version of a file."""

    @property
    def version(self) -> str: ...

    @property
    def size(self) -> int | None: ...


class Reply(NamedTuple):
    body: Body
    stamp: Stamp
    start: int | None  # Where the body begins, if it is a range.
    ranged: bool  # The server says that it serves ranges.
    encoding: str = ""
    framed: bool = True  # A broken connection cannot pass for the end of the body.
    personal: bool = False  # Other request headers may get other content from the same URL.
    link: str = ""  # The Link header, which names the next page of a listing.

    @property
    def can_confirm_end(self) -> bool:
        return self.ranged and self.stamp.trusted


class Route:
    """Where the redirects for a file last led, so that further requests can go straight there."""

    url = ""
    etag = ""  # The file's hash, if a redirect of the Hub's told it.


class Backend(Protocol):
    def get(
        self, file: File, byte_range: ByteRange | None, unless: str, route: Route, /
    ) -> Awaitable[Reply]:
        """One attempt. `unless` is an entity tag, or empty."""


def refusal(file: str, status: int, reason: str, delay: float = 0.0) -> Exception:
    """What an HTTP status other than success means."""
    if status == 304:
        return Unchanged()
    if status == 416:
        return BadRange()
    if status in (408, 429) or (status >= 500 and status != 501):
        return Transient(reason, delay)
    kind = {401: Forbidden, 403: Forbidden, 404: NotFound, 410: NotFound}.get(status, StorageError)
    return kind(f"cannot read {shown(file)}: {reason}")


def described(error: BaseException) -> str:
    text = scrubbed(str(error))
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def changed(file: str) -> StorageError:
    return StorageError(f"{shown(file)} changed while it was being read")


def too_large(file: File) -> StorageError:
    return StorageError(
        f"{shown(file)} is larger than the limit of {file.storage.max_object_size} bytes for "
        "one object: raise it with Storage(max_object_size=...)"
    )
