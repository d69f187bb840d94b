"""HTTP as a back end: headers, redirects and statuses. A `Transport` moves the bytes."""

import base64
import inspect
import re
import string
import time
from collections.abc import Mapping
from typing import Protocol
from urllib.parse import quote, unquote_to_bytes, urljoin

from asyncpipe.calls.job import is_async
from asyncpipe.core.errors import StorageError
from asyncpipe.core.locations import shown
from asyncpipe.core.threads import off_loop
from asyncpipe.storage.config import File, checked_headers
from asyncpipe.storage.reply import Body, ByteRange, Reply, Stamp, refusal

MOST_REDIRECTS = 10

_URL = re.compile(r"(https?://)(?:([^/?#]*)@)?([^/?#]+)([^#]*)", re.IGNORECASE)
_NEEDS_ESCAPE = re.compile(r"[^!-~]")
_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,19})-\d+/(?:(\d{1,19})|\*)")
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
_IMPERSONAL = frozenset({"accept-encoding", "origin"})


class Response(Body, Protocol):
    status: int
    headers: Mapping[str, str]  # Found by lower-case name.


class Transport(Protocol):
    """The seam for an HTTP library. It follows no redirect, decodes nothing and alters no URL.

    `send` and `Response.read` raise `Transient` where another attempt could help.
    """

    async def send(self, url: str, headers: dict[str, str], *, foreign: bool) -> Response:
        """One GET. `foreign` says that a redirect led here, so that no credentials may be added."""


class Http:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def get(self, file: File, byte_range: ByteRange | None, unless: str) -> Reply:
        ours = {"accept-encoding": "identity"}
        if byte_range is not None:
            ours["range"] = (
                f"bytes={byte_range[0]}-{'' if byte_range[1] is None else byte_range[1] - 1}"
            )
        if unless:
            ours["if-none-match"] = unless
        given = file.storage.headers
        if callable(given):
            made = given() if is_async(given) else await off_loop(given)
            given = checked_headers(await made if inspect.isawaitable(made) else made)
        home, target, login = _split(file, file)
        private = {**given, **login, **ours} if given else login | ours
        origin, headers = home, private
        for _ in range(MOST_REDIRECTS + 1):
            url = origin + target
            response = await self._transport.send(url, headers, foreign=origin != home)
            try:
                if response.status not in _REDIRECTS or "location" not in response.headers:
                    return _reply(file, response)
            except BaseException:
                await response.aclose()
                raise
            await response.aclose()
            origin, target, login = _split(file, response.headers["location"], url)
            headers = (private if origin == home else ours) | login
        raise StorageError(
            f"cannot read {shown(file)}: over {MOST_REDIRECTS} redirects. If the server needs "
            "cookies, pass Storage(client=httpx.AsyncClient())"
        )


def _split(file: str, url: str, base: str = "") -> tuple[str, str, dict[str, str]]:
    """The origin, the path and query as they were written, and the header for any password."""
    try:
        parts = _URL.match(url) or (base and _URL.match(urljoin(base, url)))
        if not parts:
            raise ValueError
        prefix, user, host, target = parts.groups()
        if not host.isascii():
            host = host.encode("idna").decode()
    except ValueError:
        subject = "it redirects to something that" if base else "it"
        raise StorageError(f"cannot read {shown(file)}: {subject} is not an HTTP URL") from None
    if _NEEDS_ESCAPE.search(target):
        target = quote(target, safe=string.punctuation, errors="surrogateescape")
    origin = (prefix + host).lower().removesuffix(":443" if len(prefix) == 8 else ":80")
    if not user:
        return origin, target, {}
    token = base64.b64encode(unquote_to_bytes(user if ":" in user else user + ":")).decode()
    return origin, target, {"authorization": f"Basic {token}"}


def _reply(file: File, response: Response) -> Reply:
    status, header = response.status, response.headers.get
    if not 200 <= status < 300 or status == 202:  # 202 is a page about the object, not the object.
        raise refusal(file, status, f"HTTP status {status}", _delay(header("retry-after", "")))
    start, length = None, header("content-length", "")
    if status == 206:
        if not (bounds := _CONTENT_RANGE.match(header("content-range", ""))):
            raise StorageError(f"cannot read {shown(file)}: a 206 reply has no valid Content-Range")
        start, length = int(bounds[1]), bounds[2] or ""
    size = int(length) if length.isdecimal() and len(length) < 20 else None
    varies = set(header("vary", "").lower().replace(",", " ").split())
    return Reply(
        response,
        Stamp(header("etag", ""), header("last-modified", ""), size),
        start,
        status == 206 or header("accept-ranges") == "bytes",
        header("content-encoding", ""),
        size is not None or "transfer-encoding" in response.headers,
        bool(file.storage.headers or file.storage.client) and not varies <= _IMPERSONAL,
    )


def _delay(retry_after: str) -> float:
    """The seconds that a Retry-After header asks for, as a number or as a date."""
    from email.utils import mktime_tz, parsedate_tz  # The transport has loaded it.

    try:
        date = parsedate_tz(retry_after)
        return max(0.0, mktime_tz(date) - time.time() if date else float(retry_after))
    except (ValueError, OverflowError):
        return 0.0
