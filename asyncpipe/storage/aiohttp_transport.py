"""The default transport. Importing this module takes a while, so it happens on a thread."""

import asyncio
import encodings.idna  # noqa: F401 (or the first connection would load it, on the loop)
import functools
import os
import socket
import ssl
import urllib.request
from collections.abc import Callable, Mapping
from typing import cast

import aiohttp
import certifi
from yarl import URL

from asyncpipe.core import descriptors
from asyncpipe.core.errors import StorageError
from asyncpipe.core.locations import shown
from asyncpipe.core.threads import off_loop
from asyncpipe.storage.reply import BLOCK, Transient, described

_CA_FILES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_MOST_IDLE = 1024
_LONGEST_HEADER = 1 << 16  # Signed redirects outgrow the default.


class _Host:
    """The connections to one origin. aiohttp can close idle ones only with their whole session."""

    def __init__(self) -> None:
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, resolver=aiohttp.ThreadedResolver()),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            max_field_size=_LONGEST_HEADER,
        )
        self.busy = self.idle = 0  # Connections. Servers close some, so `idle` is an upper bound.
        self.is_retired = False


class AiohttpTransport:
    """Made on a thread, and used on the loop."""

    def __init__(self) -> None:
        self.block_size = BLOCK
        self._proxies = urllib.request.getproxies()
        self._hosts: dict[tuple[str, str], _Host] = {}  # The least recently used first.
        self._retired: set[_Host] = set()  # To be closed once their requests have ended.
        self._idle = 0
        self._most_idle = min(descriptors.limit() // 16, _MOST_IDLE)
        self._tls: ssl.SSLContext | None = None
        self._loading = asyncio.Lock()
        self._proxy = functools.lru_cache(256)(functools.partial(_proxy, self._proxies))

    async def send(self, url: str, headers: dict[str, str], *, foreign: bool) -> "_Response":
        block_size = min(BLOCK, self.block_size)
        if self._tls is None and url.startswith("https"):
            async with self._loading:
                self._tls = self._tls or await off_loop(_trust)
        try:
            target = URL(url, encoded=True)
            origin = target.scheme, target.raw_authority
            proxy = self._proxy(*origin) if self._proxies else None
            host = self._enter(origin)
            try:
                if self._retired:
                    await self._close([old for old in self._retired if not old.busy])
                response = await host.session.get(
                    target,
                    headers=headers,
                    allow_redirects=False,
                    proxy=proxy,
                    ssl=self._tls or True,
                    read_bufsize=block_size,
                )
            except BaseException:
                self._leave(host)
                raise
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if _is_hopeless(error):
                _check_descriptors()
                raise StorageError(f"cannot read {shown(url)}: {described(error)}") from None
            raise Transient(described(error)) from None
        return _Response(response, block_size, functools.partial(self._leave, host))

    def _enter(self, origin: tuple[str, str]) -> _Host:
        known = self._hosts.pop(origin, None)
        host = self._hosts[origin] = known or _Host()
        host.busy += 1
        if host.idle:
            host.idle -= 1
            self._idle -= 1
        elif self._idle > self._most_idle:
            self._retire_idle()
        return host

    def _retire_idle(self) -> None:
        """URLs of many hosts would otherwise each leave a connection open."""
        for origin, host in list(self._hosts.items()):
            if self._idle <= self._most_idle // 2:
                return
            if host.idle:
                self._idle -= host.idle
                host.is_retired = True
                self._retired.add(self._hosts.pop(origin))

    def _leave(self, host: _Host) -> None:
        host.busy -= 1
        if not host.is_retired:
            host.idle += 1
            self._idle += 1

    async def _close(self, hosts: list[_Host]) -> None:
        for host in hosts:
            await host.session.close()
            self._retired.discard(host)

    async def close(self) -> None:
        await self._close([*self._hosts.values(), *self._retired])


class _Response:
    __slots__ = ("_block_size", "_broken", "_on_close", "_response", "headers", "status")

    def __init__(
        self, response: aiohttp.ClientResponse, block_size: int, on_close: Callable[[], None]
    ) -> None:
        self._block_size = block_size
        self._on_close: Callable[[], None] | None = on_close
        self._response = response
        self._broken = ""  # Why, once the connection has broken.
        self.status = response.status
        self.headers: Mapping[str, str] = response.headers

    async def read(self) -> bytes:
        content = self._response.content
        if not self._broken:
            try:
                return await content.read(self._block_size)
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
                self._broken = described(error)
        # While it holds an error, the stream withholds what arrived before the break. Without those
        # bytes, a connection that always breaks early would never make progress.
        content.set_exception(cast(BaseException, None))
        if block := content.read_nowait(self._block_size):
            return block
        raise Transient(self._broken)

    async def aclose(self) -> None:
        self._response.close()  # A body that arrived whole has already freed its connection.
        if self._on_close is not None:
            self._on_close()
            self._on_close = None


def _check_descriptors() -> None:
    """A resolver that cannot open its files or sockets says that the host is unknown."""
    try:
        descriptors.check()
    except OSError as error:
        raise Transient(described(error)) from error


def _is_hopeless(error: Exception) -> bool:
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return error.os_error.errno == socket.EAI_NONAME
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return error.status in (401, 403, 407)
    return isinstance(error, ValueError)  # A bad URL, or a certificate that does not verify.


def _proxy(proxies: dict[str, str], scheme: str, host: str) -> str | None:
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass_environment(host, proxies):  # type: ignore[attr-defined]
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _trust() -> ssl.SSLContext:
    bundle = next(filter(None, map(os.environ.get, _CA_FILES)), None)
    try:
        return _load_certificates(bundle, os.environ.get("SSL_CERT_DIR") or None)
    except OSError as error:
        raise StorageError(f"cannot load the CA certificates in {bundle}: {error}") from None


@functools.cache
def _load_certificates(bundle: str | None, folder: str | None) -> ssl.SSLContext:
    if bundle and os.path.isdir(bundle):
        bundle, folder = None, bundle
    context = ssl.create_default_context(cafile=bundle, capath=folder)
    if not bundle and not folder:
        context.load_verify_locations(certifi.where())  # Some Pythons come with no certificates.
    return context
