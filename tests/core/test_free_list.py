from hypothesis import given
from hypothesis import strategies as st

from asyncpipe.core.free_list import FreeList


@given(st.lists(st.integers(-9, 12).filter(bool)))
def test_it_gives_the_lowest_run_that_fits(steps):
    """A positive step takes that many places, and a negative one gives some run back."""
    free, places, held = FreeList(5, 40), bytearray(b"x" * 5 + b"." * 40), []
    for step in steps:
        if step > 0:
            lowest = places.find(b"." * step)
            assert free.take(step) == (None if lowest < 0 else lowest)
            if lowest >= 0:
                places[lowest : lowest + step] = b"x" * step
                held.append((lowest, step))
        elif held:
            offset, size = held.pop(step % len(held))
            free.give_back(offset, size)
            places[offset : offset + size] = b"." * size
        assert free.is_all_free == (not held)
