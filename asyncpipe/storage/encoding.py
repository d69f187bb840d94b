"""Undoes a Content-Encoding that the server applied although none was asked for."""

from asyncpipe.core.errors import FormatError, StorageError
from asyncpipe.core.locations import shown
from asyncpipe.core.threads import off_loop
from asyncpipe.formats.compression import Inflater
from asyncpipe.storage.reply import BLOCK, Reply, Transient

_CODECS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "zlib", "zstd": "zstd"}
# Any other word, such as "utf-8" or "aws-chunked", is a slip of the uploader's and changes nothing.
_KNOWN = {*_CODECS, "br", "compress"}


def codings(header: str) -> list[str]:
    """The encodings that a header names, outermost first."""
    return [name for name in map(str.strip, header.lower().split(",")) if name in _KNOWN][::-1]


class Inflated:
    """A body that inflates a piece at a time, however much its input would give."""

    def __init__(self, file: str, reply: Reply, coding: str) -> None:
        self._file = file
        self._reply = reply
        self._coding = coding
        self._inflater = Inflater(_CODECS.get(coding, ""))
        self._piece = b""
        self._given = 0

    async def read(self) -> bytes:
        if self._coding not in _CODECS:
            raise self._unreadable("only gzip, deflate and zstd are understood")
        inflater, ended = self._inflater, False
        try:
            while self._given >= len(self._piece):
                if inflater.hungry:
                    inflater.feed(data := await self._reply.body.read())
                    if ended := not data:
                        inflater.finish()
                        return b""
                self._piece, self._given = await off_loop(inflater.inflate), 0
        except FormatError as error:
            if ended and not self._reply.framed:
                raise Transient(str(error)) from None
            raise self._unreadable(str(error)) from None
        self._given += BLOCK
        return self._piece[self._given - BLOCK : self._given]

    def _unreadable(self, reason: str) -> StorageError:
        return StorageError(f"{shown(self._file)} has Content-Encoding {self._coding}: {reason}")

    async def aclose(self) -> None:
        await self._reply.body.aclose()
