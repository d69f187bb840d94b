"""How many elements to handle in one go: few at first, more while it stays quick."""

from time import perf_counter

MOST_ELEMENTS = 1 << 15
MOST_BYTES = 8 << 20
_GROWTH = 4
_CHUNK_SECONDS = 0.004


def resize(size: int, done: int, seconds: float, budget: float) -> int:
    """The next size, given that `done` of at most `size` elements took `seconds`."""
    fitting = int(done * budget / max(seconds, 1e-7))
    if seconds > budget:
        return max(1, fitting)
    return max(size, min(fitting, _GROWTH * done, MOST_ELEMENTS))


class Pace:
    """Sizes a source's chunks by how soon they are used up.

    So a slow consumer is never far behind its source, which keeps `stop()` prompt.
    """

    def __init__(self) -> None:
        self._size = 0
        self._since = 0.0

    def next_size(self, element_bytes: int = 1) -> int:
        now = perf_counter()
        size = resize(self._size, self._size, now - self._since, _CHUNK_SECONDS)
        self._size = max(1, self._size // 2, size)
        self._size = min(self._size, max(1, MOST_BYTES // max(1, element_bytes)))
        self._since = now
        return self._size
