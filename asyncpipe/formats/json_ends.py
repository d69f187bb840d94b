"""Where the values of a JSON array end, which streaming needs and no JSON library reports."""

import re
from contextlib import suppress

import msgspec
import numpy as np

from asyncpipe.formats.text import LF, Offsets

_QUOTE, _COMMA, _BACKSLASH, _OPEN, _CLOSE = b'",\\{}'
_CASE_BIT = 0x20  # With it, [ becomes { and ] becomes }.
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1
_NEAR_END = 16 << 10
_UNDECODED = msgspec.json.Decoder(msgspec.Raw)
_JOINT = re.compile(
    rb'\},\s{0,32}\{\s{0,32}"[^"\0]{0,32}"'  # Two objects, up to the first key of the second.
    rb'|\],\s{0,32}\[|",\s{0,32}"'
)


def joint_at(data: bytes, end: int) -> bytes | None:
    """What stands around the comma at `end`, if it is between two objects, lists or strings."""
    found = _JOINT.match(data, end - 1) if end else None
    return found and found[0]


def last_joint(data: memoryview, joint: bytes) -> int:
    """The place of its comma, or 0 if there is none."""
    near_end = max(0, len(data) - _NEAR_END)
    for start in dict.fromkeys([near_end, 0]):
        if (found := bytes(data[start:]).rfind(joint)) >= 0:
            return start + found + 1
    return 0


def ends_in(array: bytes, joint: bytes, count: int) -> Offsets:
    """Where the `count` values of a sound array end.

    Mostly that is at the commas of the joints, which are quicker to find than by `EndFinder`.
    It is so if the text has as many values with line breaks in their place. A line break in a
    string, or between two values that are inside another, is no JSON.
    """
    codes, places = np.frombuffer(array, np.uint8).copy(), max(0, len(array) - len(joint) + 1)
    closers = np.flatnonzero(codes[:places] == joint[0])
    texts = np.ndarray(places, f"S{len(joint)}", array, strides=(1,))  # One starts at every byte.
    ends: Offsets = np.append(closers[texts[closers] == joint] + 1, len(array) - 1)
    codes[ends] = LF
    with suppress(ValueError, RecursionError):
        if len(ends) == count == len(_UNDECODED.decode_lines(codes[1:].data)):
            return ends
    return EndFinder().find(array[1:]) + 1


def count_line_breaks(text: bytes) -> int:
    """Several times quicker than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == LF)) if LF in text else 0


def line_breaks_before(text: bytes | bytearray, places: Offsets) -> Offsets:
    """Counted in a bitmap, since indented JSON has too many to list them all."""
    if LF not in text:
        return np.zeros_like(places)
    bitmap = np.packbits(np.frombuffer(text, np.uint8) == LF, bitorder="little")
    words = np.frombuffer(bitmap.tobytes() + bytes(8), "<u8", len(bitmap) // 8 + 1)
    word, bit = np.divmod(places, 64)
    up_to_word_end = np.bitwise_count(words).cumsum(dtype=np.intp).take(word)
    counts: Offsets = up_to_word_end - np.bitwise_count(words.take(word) >> bit.astype(np.uint64))
    return counts


class EndFinder:
    """Follows strings and nesting through the blocks of an array, from just past its `[` or a `,`.

    It checks nothing: the decoder does that.
    """

    def __init__(self) -> None:
        self.is_closed = False  # The last end that was found is the array's own.
        self._depth = 0
        self._in_string = False
        self._is_escaped = False  # The last block ended with a backslash that escapes a byte.

    def find(self, data: bytes) -> Offsets:
        """The places in this block of the commas between values, and of the closing bracket."""
        codes = np.frombuffer(self._without_double_backslashes(data), np.uint8)
        folded = codes | _CASE_BIT
        is_quote = codes == _QUOTE
        if _BACKSLASH in data:
            is_quote[1:] &= codes[:-1] != _BACKSLASH
        is_mark = is_quote | (codes == _COMMA) | (folded == _OPEN) | (folded == _CLOSE)
        places = np.flatnonzero(is_mark)
        if not places.size:
            return places
        marks = codes.take(places)
        are_quotes = marks == _QUOTE
        in_string = np.logical_xor.accumulate(are_quotes) ^ self._in_string
        self._in_string = bool(in_string[-1])
        structure = np.flatnonzero(~(in_string | are_quotes))
        marks = marks.take(structure)
        depths = _DEPTH_CHANGE.take(marks).cumsum(dtype=np.int32) + self._depth
        is_end = (depths == 0) & (marks == _COMMA)
        if depths.size and depths.min() < 0:
            closing = int((depths < 0).argmax())
            self.is_closed, is_end[closing], is_end[closing + 1 :] = True, True, False
        elif depths.size:
            self._depth = int(depths[-1])
        ends: Offsets = places.take(structure[is_end])
        return ends

    def _without_double_backslashes(self, data: bytes) -> bytes:
        """Text of the same length, in which any quote that follows a backslash is escaped."""
        if self._is_escaped:
            data = b"_" + data[1:]
        if _BACKSLASH in data:
            is_backslash = np.frombuffer(data, np.uint8) == _BACKSLASH
            if (is_backslash[1:] & is_backslash[:-1]).any():
                data = data.replace(b"\\\\", b"__")
        self._is_escaped = data[-1] == _BACKSLASH
        return data
