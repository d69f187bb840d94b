"""The default transport. Importing this module takes a while, so it happens on a thread."""

import asyncio
import encodings.idna  # noqa: F401 (or the first connection would load it, on the loop)
import functools
import os
import socket
import ssl
import urllib.request
from collections.abc import Mapping
from typing import cast

import aiohttp
import certifi
from yarl import URL

from asyncpipe.core.errors import StorageError
from asyncpipe.core.threads import off_loop
from asyncpipe.storage.config import shown
from asyncpipe.storage.reply import BLOCK, Transient, described

_CA_FILES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_LONGEST_HEADER = 1 << 16  # Signed redirects outgrow the default.


class AiohttpTransport:
    """Made on a thread, and used on the loop."""

    def __init__(self) -> None:
        self._proxies = urllib.request.getproxies()
        self._session: aiohttp.ClientSession | None = None
        self._tls: ssl.SSLContext | None = None
        self._loading = asyncio.Lock()
        self._proxy = functools.lru_cache(256)(functools.partial(_proxy, self._proxies))

    async def send(self, url: str, headers: dict[str, str], *, foreign: bool) -> "_Response":
        if self._tls is None and url.startswith("https"):
            async with self._loading:
                self._tls = self._tls or await off_loop(_trust)
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, resolver=aiohttp.ThreadedResolver()),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=aiohttp.ClientTimeout(),
                auto_decompress=False,
                read_bufsize=BLOCK,
                max_field_size=_LONGEST_HEADER,
            )
        try:
            target = URL(url, encoded=True)
            proxy = self._proxy(target.scheme, target.raw_authority) if self._proxies else None
            response = await self._session.get(
                target, headers=headers, allow_redirects=False, proxy=proxy, ssl=self._tls or True
            )
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if _is_hopeless(error):
                raise StorageError(f"cannot read {shown(url)}: {described(error)}") from None
            raise Transient(described(error)) from None
        return _Response(response)

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()


class _Response:
    __slots__ = ("_broken", "_response", "headers", "status")

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self._broken = ""  # Why, once the connection has broken.
        self.status = response.status
        self.headers: Mapping[str, str] = response.headers

    async def read(self) -> bytes:
        content = self._response.content
        if not self._broken:
            try:
                return await content.read(BLOCK)
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
                self._broken = described(error)
        # While it holds an error, the stream withholds what arrived before the break. Without those
        # bytes, a connection that always breaks early would never make progress.
        content.set_exception(cast(BaseException, None))
        if block := content.read_nowait(BLOCK):
            return block
        raise Transient(self._broken)

    async def aclose(self) -> None:
        self._response.close()  # A body that arrived whole has already freed its connection.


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
