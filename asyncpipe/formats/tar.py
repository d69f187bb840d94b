"""The members of a tar archive: ustar, GNU and PAX."""

import struct
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncpipe.core.errors import FormatError

BLOCK = 512
FILE = ord("0")
FILES = frozenset(b"0\x007")
LONG_NAME, PAX, SPARSE = b"LxS"
HARD_LINK, SYMBOLIC_LINK = b"12"
NO_CONTENT = frozenset(b"123456")  # Links, devices and directories, whatever size they state.

_FIELDS = struct.Struct("100s24x12s12x8sB100x6s82x155s12x")
_EIGHT_SPACES = 8 * ord(" ")
_HAS_CONTENT = ~np.isin(np.arange(256), list(NO_CONTENT))


class Members(NamedTuple):
    """Neighbours in the archive, as columns. `ends` are file offsets, past the padding."""

    names: list[str]
    kinds: list[int]
    contents: list[bytes]
    ends: list[int]

    def part(self, start: int, stop: int | None) -> "Members":
        cut = slice(start, stop)
        return Members(self.names[cut], self.kinds[cut], self.contents[cut], self.ends[cut])


def padded(size: int) -> int:
    return size + -size % BLOCK


def decode_name(raw: bytes) -> str:
    return raw.partition(b"\0")[0].decode(errors="surrogateescape")


def read_header(header: bytes) -> tuple[str, int, int]:
    """The name, kind and size that a header states."""
    name, size, checksum, kind, magic, prefix = _FIELDS.unpack(header)
    stated = _number(checksum) - _EIGHT_SPACES + sum(checksum)
    # The low half of Adler-32 is one more than the sum of the bytes, and is quicker than sum().
    if stated != (zlib.adler32(header) & 0xFFFF) - 1 and stated not in _exact_sums(header):
        raise FormatError("the header's checksum is wrong: this is damaged, or not a tar archive")
    if prefix[0] and magic == b"ustar\0":
        name = prefix.partition(b"\0")[0] + b"/" + name
    length = _number(size)
    if length < 0:
        raise FormatError(f"the header states no size, but {size!r}")
    return decode_name(name), kind, 0 if kind in NO_CONTENT else length


def _exact_sums(header: bytes) -> tuple[int, int]:
    return sum(header), sum(memoryview(header).cast("b"))  # Old programs add signed bytes.


def _number(field: bytes) -> int:
    """-1 if the field is no number."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        return -1


def amends(content: bytes) -> bool:
    """Whether an extended header may say more than times and owners."""
    return b" path=" in content or b" size=" in content or b" GNU.sparse" in content


def read_pax(content: bytes) -> tuple[str | None, int | None, bool]:
    """The name and size that an extended header gives the next member, and if that is sparse."""
    if not amends(content):
        return None, None, False
    fields, at = {}, 0
    try:
        while at < len(content) and content[at]:
            space = content.index(b" ", at)
            at += int(content[at:space])
            key, value = content[space + 1 : max(at - 1, 0)].split(b"=", 1)
            fields[key] = value
        size = abs(int(fields[b"size"])) if b"size" in fields else None
    except ValueError:
        raise FormatError("a PAX header is damaged") from None
    name = decode_name(fields[b"path"]) if b"path" in fields else None
    return name, size, any(key.startswith(b"GNU.sparse") for key in fields)


def scan(view: memoryview, offset: int) -> Members | None:
    """The members that lie whole in `view`, up to the first that needs `read_header`."""
    count = len(view) // BLOCK
    if count < 8:
        return None
    blocks = np.frombuffer(view, np.uint8, count * BLOCK).reshape(count, BLOCK)
    # Blocks with the magic word are headers for as long as each leads to the next.
    rows = np.flatnonzero(blocks[:, 257:261].view("S4") == b"usta")
    if not rows.size or rows[0]:
        return None
    headers = blocks.take(rows, axis=0)
    sizes = _octal(headers[:, 124:135]) * _HAS_CONTENT.take(headers[:, 156])
    following = rows + 1 + (sizes + (BLOCK - 1)) // BLOCK
    sound = _are_sound(headers) & (following <= count)
    sound[1:] &= following[:-1] == rows[1:]
    if not sound.all():
        whole = slice(sound.argmin())
        rows, headers, sizes, following = (
            rows[whole],
            headers[whole],
            sizes[whole],
            following[whole],
        )
    if not rows.size:
        return None
    data = bytes(view)  # Slices of bytes cost a third of what copies from a view do.
    starts = (rows + 1) * BLOCK
    spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
    contents = [data[start:stop] for start, stop in spans]
    ends = following * BLOCK + offset
    return Members(_names(headers), headers[:, 156].tolist(), contents, ends.tolist())


def _octal(digits: NDArray[np.uint8]) -> NDArray[np.int64]:
    # Floats are exact here, and quicker to multiply.
    weights = 8.0 ** np.arange(digits.shape[1] - 1, -1, -1)
    value: NDArray[np.int64] = np.einsum("ij,j->i", digits & 7, weights).astype(np.int64)
    return value


def _are_sound(headers: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Whether each header spells its numbers in the usual way and has the right checksum."""
    checksum = headers[:, 148:156]
    total = headers.sum(axis=1, dtype=np.uint16) - checksum.sum(axis=1, dtype=np.uint16)
    # Most programs write six digits, a NUL and a space; some write seven digits.
    digits = checksum >> 3 == 6
    stated = _octal(checksum[:, :7])
    sound: NDArray[np.bool_] = np.where(digits[:, 6], stated, stated >> 3) == total + _EIGHT_SPACES
    sound &= digits[:, :6].all(axis=1) & (digits[:, 6] | (checksum[:, 6] == 0))
    sound &= checksum[:, 7] & 0xDF == 0  # A NUL or a space.
    sound &= (headers[:, 124:135] >> 3 == 6).all(axis=1) & (headers[:, 135] & 0xDF == 0)
    return sound


def _names(headers: NDArray[np.uint8]) -> list[str]:
    raw = headers[:, :100].view("S100").ravel().tolist()
    names = b"\0".join(raw).decode(errors="surrogateescape").split("\0")
    if len(names) != len(raw):  # Something was left behind a name's closing NUL.
        names = [decode_name(name) for name in raw]
    for row in np.flatnonzero(headers[:, 345]).tolist():  # The name may have a prefix.
        names[row] = read_header(headers[row].tobytes())[0]
    return names
