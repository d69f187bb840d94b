"""The transport for the user's own httpx client."""

import contextvars
import logging
import ssl
from collections.abc import AsyncGenerator, Mapping
from typing import cast

import httpx

from asyncpipe.core.errors import StorageError
from asyncpipe.core.locations import shown
from asyncpipe.storage.reply import BLOCK, Transient, described

_sending = contextvars.ContextVar("asyncpipe_sending", default=False)


def _hide_secrets(record: logging.LogRecord) -> bool:
    """httpx logs each request's whole URL. Only the records of our requests are altered."""
    if _sending.get() and isinstance(record.args, tuple):
        record.args = tuple(shown(str(a)) if isinstance(a, httpx.URL) else a for a in record.args)
    return True


logging.getLogger("httpx").addFilter(_hide_secrets)


class HttpxTransport:
    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client

    async def send(self, url: str, headers: dict[str, str], *, foreign: bool) -> "_Response":
        client = self._client
        token = _sending.set(True)
        try:
            # A bare request has none of the client's headers, cookies and parameters.
            build = httpx.Request if foreign else client.build_request
            response = await client.send(
                build("GET", url, headers=headers),
                auth=None if foreign else httpx.USE_CLIENT_DEFAULT,
                follow_redirects=False,
                stream=True,
            )
        except (httpx.TransportError, httpx.InvalidURL) as error:
            if _is_hopeless(error):
                raise StorageError(f"cannot read {shown(url)}: {described(error)}") from None
            raise Transient(described(error)) from None
        finally:
            _sending.reset(token)
        return _Response(response)


class _Response:
    def __init__(self, response: httpx.Response) -> None:
        self.status = response.status_code
        self.headers: Mapping[str, str] = response.headers
        self._response = response
        self._blocks = self._receive()

    async def _receive(self) -> AsyncGenerator[bytes, None]:
        length, received, last = self.headers.get("content-length"), 0, b""
        async for data in cast(httpx.AsyncByteStream, self._response.stream):
            received += len(data)
            for start in range(0, len(data), BLOCK):
                if str(received) == length and start + BLOCK >= len(data):
                    last = data[start:]  # Held until httpx sees the end, and keeps the connection.
                else:
                    yield data[start : start + BLOCK]
        yield last

    async def read(self) -> bytes:
        try:
            return await anext(self._blocks, b"")
        except httpx.TransportError as error:
            raise Transient(described(error)) from None

    async def aclose(self) -> None:
        await self._response.aclose()
        await self._blocks.aclose()


def _is_hopeless(error: BaseException | None) -> bool:
    hopeless = httpx.InvalidURL, httpx.UnsupportedProtocol, ssl.SSLCertVerificationError
    return error is not None and (
        isinstance(error, hopeless) or _is_hopeless(error.__cause__ or error.__context__)
    )
