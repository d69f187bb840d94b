"""Undoes a Content-Encoding that the server applied although none was asked for."""

import zlib

from asyncpipe.core.errors import StorageError
from asyncpipe.core.threads import off_loop
from asyncpipe.storage.config import shown
from asyncpipe.storage.reply import BLOCK, Reply, Transient

_ZLIB = frozenset({"gzip", "x-gzip", "deflate"})
# Any other word, such as "utf-8" or "aws-chunked", is a slip of the uploader's and changes nothing.
_KNOWN = _ZLIB | {"br", "compress", "zstd"}
_EITHER_HEADER = zlib.MAX_WBITS | 32


def codings(header: str) -> list[str]:
    return [name for name in map(str.strip, header.lower().split(",")) if name in _KNOWN]


class Inflated:
    """A body that inflates one block at a time, however much its input would give."""

    def __init__(self, file: str, reply: Reply) -> None:
        self._file = file
        self._reply = reply
        self._decoder = zlib.decompressobj(_EITHER_HEADER)
        self._input = b""
        self._inside = False  # A member has begun and not ended.

    async def read(self) -> bytes:
        if not _ZLIB.issuperset(codings(self._reply.encoding)):
            raise self._damaged("only gzip and deflate are understood")
        while True:
            data = self._input or await self._reply.body.read()
            if not data and not self._inside:
                return b""
            if block := await off_loop(self._inflate, data):
                return block
            if not data and self._inside:
                reason = "the compressed body is cut short"
                raise self._damaged(reason) if self._reply.framed else Transient(reason)

    def _inflate(self, data: bytes) -> bytes:
        decoder = self._decoder
        try:
            block = decoder.decompress(data, BLOCK)
        except zlib.error as error:
            raise self._damaged(str(error)) from None
        self._inside = not decoder.eof
        self._input = decoder.unused_data if decoder.eof else decoder.unconsumed_tail
        if decoder.eof:
            self._decoder = zlib.decompressobj(_EITHER_HEADER)
        return block

    def _damaged(self, reason: str) -> StorageError:
        encoding = self._reply.encoding
        return StorageError(f"{shown(self._file)} came with Content-Encoding {encoding}: {reason}")

    async def aclose(self) -> None:
        await self._reply.body.aclose()
