"""A part as one compressed stream, since webdataset reads only the first member of a gzip file."""

import importlib
import sys
from typing import IO, Any

SUFFIXES = {"gzip": ".gz", "zstd": ".zst", "bz2": ".bz2", "xz": ".xz"}

_STEP = 1 << 20


def _compressor(codec: str) -> Any:
    load = importlib.import_module
    if codec == "bz2":
        return load("bz2").BZ2Compressor()
    if codec == "xz":
        return load("lzma").LZMACompressor()
    if codec == "zstd":
        zstd = load("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
        return zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag: 1})
    return load("isal.isal_zlib").compressobj(wbits=31)


class Deflater:
    """Compresses in steps of one size, so that the same rows always give the same bytes."""

    def __init__(self, file: IO[bytes], codec: str) -> None:
        self._file, self._compressor = file, _compressor(codec)
        self._waiting = bytearray()

    def write(self, data: bytes | memoryview) -> None:
        self._waiting += data
        while len(self._waiting) >= _STEP:
            self._file.write(self._compressor.compress(self._waiting[:_STEP]))
            del self._waiting[:_STEP]

    def flush(self) -> None:
        """Ends the stream."""
        self._file.write(self._compressor.compress(self._waiting) + self._compressor.flush())
