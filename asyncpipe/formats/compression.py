"""gzip, zstd, bz2 and xz, known by their first bytes and inflated a bounded piece at a time."""

import importlib
import re
import sys
import zlib
from typing import Any

from asyncpipe.core.errors import FormatError

HEAD_SIZE = 12

MOST_OUTPUT = 1 << 20
_LONGEST_GZIP_HEADER = 128 << 10
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # The second is a skippable frame.
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
    rb"|(?P<xz>\xfd7zXZ\x00)"
)


def recognise(head: bytes) -> str | None:
    found = _MAGIC.match(head)
    return found.lastgroup if found else None


def _decompressor(codec: str) -> Any:
    load = importlib.import_module
    if codec == "bz2":
        return load("bz2").BZ2Decompressor()
    if codec == "xz":
        return load("lzma").LZMADecompressor()
    if codec == "zstd":
        zstd = load("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
        # Large text corpora are often written with --long=31.
        return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})
    isal = load("isal.igzip_lib")
    return isal.IgzipDecompressor(isal.DECOMP_GZIP if codec == "gzip" else isal.DECOMP_ZLIB)


def _stops_in_gzip_header(data: bytes | memoryview) -> bool:
    """ISA-L misreads the optional fields of a header that it is given in parts."""
    if len(data) > _LONGEST_GZIP_HEADER or (len(data) > 3 and not data[3]):  # It has none.
        return False
    probe = zlib.decompressobj(16 + zlib.MAX_WBITS)
    try:
        return not probe.decompress(data, 1) and not probe.eof
    except zlib.error:
        return False


class Inflater:
    """Reads one member or frame after another. `inflate` blocks, and releases the GIL."""

    def __init__(self, codec: str, most_output: int = MOST_OUTPUT) -> None:
        self._codec, self._most_output = codec, most_output
        self._member: Any = None
        self._input: bytes | memoryview = b""
        self._header = b""  # The start of a member, while that is too short to pass on.
        self._error: FormatError | None = None

    @property
    def hungry(self) -> bool:
        """Whether all that was fed has come out."""
        drained = self._member is None or self._member.needs_input
        return drained and not self._input and self._error is None

    def feed(self, block: bytes | memoryview) -> None:
        self._input, self._header = self._header + block if self._header else block, b""

    def inflate(self) -> bytes:
        """The next piece. A fault is raised only after what came before it has been returned."""
        if self._error is not None:
            raise self._error
        parts, room = [], self._most_output
        while room and not self.hungry:
            data, self._input = self._input, b""
            if self._member is None:
                if not data[0] and not (data := bytes(data).lstrip(b"\0")):  # Padding.
                    break
                if self._codec == "gzip" and _stops_in_gzip_header(data):
                    self._header = bytes(data)
                    break
                self._member = _decompressor(self._codec)
            try:
                parts.append(self._member.decompress(data, room))
            except Exception as error:  # Each library has a type of its own.
                self._error = FormatError(f"the {self._codec} data is damaged ({error})")
                break
            room -= len(parts[-1])
            if self._member.eof:
                self._input, self._member = self._member.unused_data, None
        return b"".join(parts)

    def finish(self) -> None:
        if self._member is not None or self._header:
            raise FormatError(f"the {self._codec} data is unfinished, so the file was cut short")
