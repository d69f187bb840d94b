"""How many elements to handle in one go: few at first, more while it stays quick."""

from time import perf_counter

from asyncpipe.core.meter import Meter

MOST_ELEMENTS = 1 << 13  # More would fall out of the processor's cache between stages.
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

    def __init__(self, meter: Meter) -> None:
        self._notes = meter.notes  # Later rounds and lanes start where this one stands.
        self._size = 0
        self._since = 0.0

    def next_size(self, element_bytes: int = 1) -> int:
        now = perf_counter()
        if self._size:
            size = resize(self._size, self._size, now - self._since, _CHUNK_SECONDS)
            self._notes[Pace] = size = max(self._size // 2, size)
        else:
            size = self._notes.get(Pace, 1)
        self._size = min(size, max(1, MOST_BYTES // max(1, element_bytes)))
        self._since = now
        return self._size
