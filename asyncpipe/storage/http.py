"""HTTP as a back end: headers, redirects and statuses. A `Transport` moves the bytes."""

import base64
import inspect
import re
import string
import time
from collections.abc import Awaitable, Mapping
from typing import Protocol
from urllib.parse import quote, unquote_to_bytes, urljoin

from asyncpipe.calls.job import is_async
from asyncpipe.core.errors import StorageError
from asyncpipe.core.locations import shown
from asyncpipe.core.threads import off_loop
from asyncpipe.storage.config import File, Storage, checked_headers
from asyncpipe.storage.reply import Body, ByteRange, Reply, Route, Stamp, refusal

MOST_REDIRECTS = 10

_URL = re.compile(r"(https?://)(?:([^/?#]*)@)?([^/?#]+)([^#]*)", re.IGNORECASE)
_NEEDS_ESCAPE = re.compile(r"[^!-~]")
_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,19})-\d+/(?:(\d{1,19})|\*)")
# `RateLimit: "api";r=0;t=55`, or in an older draft `RateLimit: limit=9, remaining=0, reset=55`.
_USED_UP = re.compile(r"\b(?:r|remaining)\s*=\s*0\b")
_RESET = re.compile(r"\b(?:t|reset)\s*=\s*(\d{1,9})")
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

    def get(
        self, file: File, byte_range: ByteRange | None, unless: str, route: Route
    ) -> Awaitable[Reply]:
        # Each coroutine that waits with a request is more work for the garbage collector.
        if file.storage.headers:
            return self._get_with_headers(file, byte_range, unless, route)
        return self.request(file, file, {}, byte_range, unless, route)

    async def _get_with_headers(
        self, file: File, byte_range: ByteRange | None, unless: str, route: Route
    ) -> Reply:
        given = await headers_of(file.storage)
        return await self.request(file, file, given, byte_range, unless, route)

    async def request(
        self,
        file: File,
        url: str,
        given: dict[str, str],
        byte_range: ByteRange | None,
        unless: str,
        route: Route,
    ) -> Reply:
        """Reads `file` from `url`. Only that URL's origin is sent the `given` headers."""
        ours = {"accept-encoding": "identity"}
        if byte_range is not None:
            ours["range"] = (
                f"bytes={byte_range[0]}-{'' if byte_range[1] is None else byte_range[1] - 1}"
            )
        if unless:
            ours["if-none-match"] = unless
        first = _split(file, url)
        home, private = first[0], given | first[2] | ours
        is_shortcut = bool(route.url)
        origin, target, login = _split(file, route.url) if is_shortcut else first
        for hop in range(MOST_REDIRECTS + 1 + is_shortcut):
            url, headers = origin + target, (private if origin == home else ours) | login
            try:
                response = await self._transport.send(url, headers, foreign=origin != home)
            except BaseException:
                route.url = ""
                raise
            status = response.status
            if is_shortcut and not hop and not (200 <= status < 300 or status in (304, 416, 429)):
                route.url = ""  # Its signature has expired, most likely.
                await response.aclose()
                origin, target, login = first
                continue
            try:
                if status not in _REDIRECTS or "location" not in response.headers:
                    reply = _reply(file, response)
                    if hop:
                        route.url = "" if login or (origin, target) == first[:2] else url
                    return reply
            except BaseException:
                await response.aclose()
                raise
            await response.aclose()
            route.etag = response.headers.get("x-linked-etag", route.etag)
            origin, target, login = _split(file, response.headers["location"], url)
        raise StorageError(
            f"cannot read {shown(file)}: over {MOST_REDIRECTS} redirects. If the server needs "
            "cookies, pass Storage(client=httpx.AsyncClient())"
        )


async def headers_of(storage: Storage) -> dict[str, str]:
    """The user's headers for one request."""
    given = storage.headers
    if not callable(given):
        return dict(given or {})
    made = given() if is_async(given) else await off_loop(given)
    return checked_headers(await made if inspect.isawaitable(made) else made)


def origin_of(url: str) -> str:
    return _split(url, url)[0]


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
        raise refusal(file, status, f"HTTP status {status}", _delay(response.headers))
    start, length = None, header("content-length", "")
    # Some servers send a range with status 200.
    if (stated := header("content-range")) and (bounds := _CONTENT_RANGE.match(stated)):
        start, length = int(bounds[1]), bounds[2] or ""
    elif status == 206:
        raise StorageError(f"cannot read {shown(file)}: a 206 reply has no valid Content-Range")
    size = int(length) if length.isdecimal() and len(length) < 20 else None
    is_personal = bool(file.storage.headers or file.storage.client) and not _IMPERSONAL.issuperset(
        header("vary", "").lower().replace(",", " ").split()
    )
    return Reply(
        response,
        Stamp(header("etag", ""), header("last-modified", ""), size),
        start,
        start is not None or header("accept-ranges") == "bytes",
        header("content-encoding", ""),
        size is not None or "transfer-encoding" in response.headers,
        is_personal,
        header("link", ""),
    )


def _delay(headers: Mapping[str, str]) -> float:
    """The seconds that a refusal asks for. Retry-After, a number or a date, has precedence."""
    from email.utils import mktime_tz, parsedate_tz  # The transport has loaded it.

    if not (wait := headers.get("retry-after", "")):
        limits = re.split(r',\s*(?=")', headers.get("ratelimit", ""))
        resets = [_RESET.search(limit) for limit in limits if _USED_UP.search(limit)]
        return max((float(reset[1]) for reset in resets if reset), default=0.0)
    try:
        date = parsedate_tz(wait)
        return max(0.0, mktime_tz(date) - time.time() if date else float(wait))
    except (ValueError, OverflowError):
        return 0.0
