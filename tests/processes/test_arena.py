import mmap
import os
import random
import sys

import numpy as np
import pytest

from asyncpipe.calls.processes import arena

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")

SIZE = 1 << 20


@pytest.fixture
def shared(monkeypatch):
    monkeypatch.setattr(arena, "capacity", lambda: SIZE)
    descriptor, memory = arena.create()
    yield descriptor, arena.Outbox(memory, 1), arena.Inbox(memory, 1)
    os.close(descriptor)


def cross(outbox, inbox, size, value):
    while inbox.freed:
        outbox.returned.append(inbox.freed.popleft())
    if slot := outbox.take(size, (size,), np.uint8):
        slot.data[:] = value
        slot.sent = True
        return inbox.keep(*slot.extent)[:size]
    return None


@pytest.mark.parametrize("seed", range(5))
def test_nothing_that_is_held_is_overwritten_and_all_room_comes_back(shared, seed):
    _, outbox, inbox = shared
    rng, held = random.Random(seed), []
    for step in range(1000):
        held.append((step % 256, cross(outbox, inbox, rng.randint(1, SIZE // 8), step % 256)[::7]))
        while held and rng.random() < 0.49:
            value, view = held.pop(rng.randrange(len(held)))
            assert (view == value).all()
            del view
    assert all((view == value).all() for value, view in held)
    held.clear()
    assert cross(outbox, inbox, SIZE, 1) is not None


def test_a_slot_that_was_never_sent_goes_back(shared):
    _, outbox, _ = shared
    slot = outbox.take(SIZE, (SIZE,), np.uint8)
    assert outbox.take(1, (1,), np.uint8) is None
    del slot
    assert outbox.take(SIZE, (SIZE,), np.uint8) is not None


def test_after_the_sender_has_gone_only_held_pages_cost_memory(shared):
    descriptor, outbox, inbox = shared
    views = [cross(outbox, inbox, 4 * mmap.PAGESIZE, value) for value in range(8)]
    kept = views[5]
    del views
    inbox.close()
    assert os.fstat(descriptor).st_blocks * 512 == kept.nbytes
    assert (kept == 5).all()
    del kept
    assert os.fstat(descriptor).st_blocks == 0
